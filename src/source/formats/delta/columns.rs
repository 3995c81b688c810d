//! A Delta table's columns, under the names that queries use and those that its files do.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use arrow::error::ArrowError;
use serde_json::Value as Json;

use super::actions::{TableMetadata, unsupported};
use crate::error::{Error, Result};
use crate::source::schema;

pub(super) struct DeltaColumns {
    pub logical: Fields,
    pub physical: Fields,
    /// Those whose values are in the log.
    pub partitions: Vec<usize>,
    /// Those of a type that cannot be read, with its name.
    pub unreadable: Vec<(String, String)>,
}

impl DeltaColumns {
    pub fn new(metadata: &TableMetadata, table: &str) -> Result<Self> {
        let damaged = || Error::data(format!("the schema in the log of '{table}' cannot be read"));
        let mode = metadata
            .configuration
            .as_ref()
            .and_then(|it| it.get("delta.columnMapping.mode")?.as_deref());
        let is_mapped = match mode.unwrap_or("none").to_ascii_lowercase().as_str() {
            "none" => false,
            "name" => true,
            other => return Err(unsupported(table, format_args!("columnMapping by {other}"))),
        };
        let schema: Json = serde_json::from_str(&metadata.schema_string).map_err(|_| damaged())?;
        let (mut logical, mut physical, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
        for column in schema["fields"].as_array().ok_or_else(damaged)? {
            let mut unknown = None;
            let named = field(column, false, &mut unknown).ok_or_else(damaged)?;
            physical.push(field(column, is_mapped, &mut unknown).ok_or_else(damaged)?);
            let is_partition = metadata.partition_columns.contains(named.name());
            if is_partition && *named.data_type() == DataType::Binary {
                unknown = Some("a partition of bytes".into());
            }
            unreadable.extend(unknown.map(|it| (named.name().clone(), it)));
            logical.push(named);
        }
        let place =
            |name: &String| logical.iter().position(|it| it.name().eq_ignore_ascii_case(name));
        let partitions = metadata
            .partition_columns
            .iter()
            .map(place)
            .collect::<Option<_>>()
            .ok_or_else(damaged)?;
        Ok(Self { logical: logical.into(), physical: physical.into(), partitions, unreadable })
    }
}

fn field(json: &Json, is_physical: bool, unknown: &mut Option<String>) -> Option<Field> {
    let name = if is_physical {
        &json["metadata"]["delta.columnMapping.physicalName"]
    } else {
        &json["name"]
    };
    Some(Field::new(name.as_str()?, data_type(&json["type"], is_physical, unknown)?, true))
}

fn data_type(json: &Json, is_physical: bool, unknown: &mut Option<String>) -> Option<DataType> {
    let mut inner = |key: &str| data_type(&json[key], is_physical, unknown);
    Some(match json.as_str().or(json["type"].as_str())? {
        "array" => DataType::List(schema::item(inner("elementType")?)),
        "map" => schema::map(inner("keyType")?, inner("valueType")?),
        "struct" => {
            let fields =
                json["fields"].as_array()?.iter().map(|it| field(it, is_physical, unknown));
            DataType::Struct(fields.collect::<Option<_>>()?)
        }
        "boolean" => DataType::Boolean,
        "byte" => DataType::Int8,
        "short" => DataType::Int16,
        "integer" => DataType::Int32,
        "long" => DataType::Int64,
        "float" => DataType::Float32,
        "double" => DataType::Float64,
        "string" => DataType::Utf8,
        "binary" => DataType::Binary,
        "date" => DataType::Date32,
        "timestamp" => DataType::Timestamp(TimeUnit::Microsecond, Some(schema::UTC.into())),
        "timestamp_ntz" => DataType::Timestamp(TimeUnit::Microsecond, None),
        "void" => DataType::Null,
        other => decimal(other).unwrap_or_else(|| {
            *unknown = Some(other.into());
            DataType::Binary
        }),
    })
}

fn decimal(name: &str) -> Option<DataType> {
    let (precision, scale) = name.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
    let (precision, scale) = (precision.trim().parse().ok()?, scale.trim().parse().ok()?);
    ((1..=38).contains(&precision) && (0..=precision as i8).contains(&scale))
        .then_some(DataType::Decimal128(precision, scale))
}

/// `array` as `to`, which differs from its type only in the names of fields.
pub(super) fn renamed(array: ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    fn of_data(data: ArrayData, to: &DataType) -> Result<ArrayData, ArrowError> {
        let inner = match to {
            _ if data.data_type() == to => return Ok(data),
            DataType::Struct(fields) => fields.to_vec(),
            DataType::List(item) | DataType::Map(item, _) => vec![Arc::clone(item)],
            _ => Vec::new(),
        };
        let children = data.child_data().iter().zip(inner);
        let children = children.map(|(child, field)| of_data(child.clone(), field.data_type()));
        let children = children.collect::<Result<_, _>>()?;
        data.into_builder().data_type(to.clone()).child_data(children).build()
    }
    match array.data_type() == to {
        true => Ok(array),
        false => of_data(array.to_data(), to).map(make_array),
    }
}
