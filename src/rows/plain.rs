//! The types that rows are stored as.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};

use crate::error::{Error, Result};

/// The type that stores the same values as `data_type` with no views, dictionaries or wide offsets.
pub(crate) fn plain_type(data_type: &DataType) -> Result<DataType> {
    use DataType::*;
    let plain = |field: &FieldRef| -> Result<FieldRef> {
        Ok(Arc::new(field.as_ref().clone().with_data_type(plain_type(field.data_type())?)))
    };
    Ok(match data_type {
        LargeUtf8 | Utf8View => Utf8,
        LargeBinary | BinaryView => Binary,
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => List(plain(item)?),
        FixedSizeList(item, size) => FixedSizeList(plain(item)?, *size),
        Map(entry, sorted) => Map(plain(entry)?, *sorted),
        Struct(fields) => Struct(fields.iter().map(plain).collect::<Result<_>>()?),
        Dictionary(_, values) => plain_type(values)?,
        RunEndEncoded(_, values) => plain_type(values.data_type())?,
        Union(..) => {
            return Err(Error::spec("a column of a union type cannot be stored")
                .with_help("take one of its members with union_extract"));
        }
        other => other.clone(),
    })
}

/// The names of `schema`, with plain types that may be null.
pub(crate) fn plain_schema(schema: &Schema) -> Result<SchemaRef> {
    let plain =
        |field: &FieldRef| Ok(Field::new(field.name(), plain_type(field.data_type())?, true));
    Ok(Arc::new(Schema::new(schema.fields().iter().map(plain).collect::<Result<Vec<_>>>()?)))
}
