//! A request that comes as dicts, as a record batch. Each column's type in training leads the way.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyMapping, PyString};
use sql_loader::arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Float64Array, Int64Array, ListArray, MapArray,
    RecordBatch, RecordBatchOptions, StringArray, StructArray, UInt64Array, new_null_array,
};
use sql_loader::arrow::buffer::{NullBuffer, OffsetBuffer};
use sql_loader::arrow::datatypes::{DataType, Field, Fields, Schema};

use crate::callback::unreadable;
use crate::error::DataError;

/// `None` for a null.
type Cell<'py> = Option<Bound<'py, PyAny>>;

pub fn batch_of(rows: &[Bound<PyAny>], trained: &Schema) -> PyResult<RecordBatch> {
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for field in trained.fields() {
        let name = field.name();
        let of_row = |(number, row)| {
            member(row, name)?.map(cell).ok_or_else(|| {
                DataError::new_err(format!(
                    "row {number} of the request has no column {name:?}\n\
                     help: add it, with None for a null, or choose with tensors only the outputs that do not read it"
                ))
            })
        };
        let cells = rows.iter().enumerate().map(of_row).collect::<PyResult<Vec<_>>>()?;
        let column = column(&cells, field.data_type()).map_err(|given| {
            DataError::new_err(format!(
                "the request's column {name:?} was {} in training, and is now given {given}\nhelp: give it that type",
                field.data_type()
            ))
        })?;
        fields.push(Field::new(name, column.data_type().clone(), true));
        columns.push(column);
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
    RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &options)
        .map_err(unreadable)
}

/// In any letter case, if no key has it exactly.
fn member<'py>(row: &Bound<'py, PyAny>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    if let Ok(dict) = row.cast::<PyDict>()
        && let Some(value) = dict.get_item(name)?
    {
        return Ok(Some(value));
    }
    let row = row.cast::<PyMapping>().map_err(|_| {
        DataError::new_err(format!("a row of a request is a dict, not {}", shown(row)))
    })?;
    let is_it = |key: &Bound<PyAny>| {
        key.extract::<String>().is_ok_and(|key| key.to_lowercase() == name.to_lowercase())
    };
    match &Vec::from_iter(row.keys()?.iter().filter(is_it))[..] {
        [only] => row.get_item(only).map(Some),
        _ => Ok(row.get_item(name).ok()),
    }
}

fn cell(value: Bound<PyAny>) -> Cell {
    let is_plain =
        value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyString>();
    let is_missing = || value.get_type().name().is_ok_and(|it| it == "NAType" || it == "NaTType");
    (is_plain || !value.is_none() && !is_missing()).then_some(value)
}

fn shown(value: &Bound<PyAny>) -> String {
    let (kind, text) =
        (value.get_type().name(), value.repr().map(|it| it.to_string()).unwrap_or_default());
    format!(
        "the {} {}",
        kind.map(|it| it.to_string()).unwrap_or_default(),
        String::from_iter(text.chars().take(60))
    )
}

fn is_bool(value: &Bound<PyAny>) -> bool {
    value.is_instance_of::<PyBool>()
        || !value.is_instance_of::<PyFloat>()
            && value.get_type().name().is_ok_and(|it| it == "bool" || it == "bool_")
}

/// pandas says null as NaN in a column of any type.
fn is_nan(value: &Bound<PyAny>) -> bool {
    value.cast::<PyFloat>().is_ok_and(|it| it.value().is_nan())
}

/// An error describes the value that does not fit.
fn each<'py, T, A: FromIterator<Option<T>>>(
    cells: &[Cell<'py>],
    read: impl Fn(&Bound<'py, PyAny>) -> Option<T>,
) -> Result<A, String> {
    let one = |cell: &Cell<'py>| {
        let Some(value) = cell else { return Ok(None) };
        read(value).map(Some).or(is_nan(value).then_some(None)).ok_or_else(|| shown(value))
    };
    cells.iter().map(one).collect()
}

fn whole<T: TryFrom<i128>>(value: &Bound<PyAny>) -> Option<T> {
    let of_float = || {
        value
            .cast::<PyFloat>()
            .ok()
            .map(|it| it.value())
            .filter(|it| it.fract() == 0.0 && it.abs() < 2f64.powi(53))
    };
    let number = value.extract::<i128>().ok().or_else(|| of_float().map(|it| it as i128));
    number.filter(|_| !is_bool(value))?.try_into().ok()
}

/// Of a type that the loader can turn into `trained` with no guess.
fn column(cells: &[Cell], trained: &DataType) -> Result<ArrayRef, String> {
    let failed =
        |cause: sql_loader::arrow::error::ArrowError| format!("values that do not fit: {cause}");
    let field = |name: &str, values: &ArrayRef| Field::new(name, values.data_type().clone(), true);
    Ok(match trained {
        _ if cells.iter().all(Option::is_none) => new_null_array(trained, cells.len()),
        DataType::Boolean => Arc::new(each::<_, BooleanArray>(cells, |it| {
            it.is_truthy().ok().filter(|_| is_bool(it))
        })?),
        DataType::UInt64 => Arc::new(each::<u64, UInt64Array>(cells, whole)?),
        whole_type if whole_type.is_integer() => Arc::new(each::<i64, Int64Array>(cells, whole)?),
        float if float.is_floating() => Arc::new(each::<f64, Float64Array>(cells, |it| {
            it.extract().ok().filter(|_| !is_bool(it))
        })?),
        DataType::Utf8 => Arc::new(each::<String, StringArray>(cells, |it| it.extract().ok())?),
        DataType::Binary | DataType::FixedSizeBinary(_) => {
            Arc::new(each::<_, BinaryArray>(cells, |it| {
                it.cast::<PyBytes>().ok().map(|it| it.as_bytes().to_vec())
            })?)
        }
        decimal if decimal.is_decimal() => Arc::new(each::<_, StringArray>(cells, |it| {
            Some(it.str().ok()?.to_string()).filter(|_| !is_nan(it))
        })?),
        time if time.is_temporal() => {
            let text = |it: &Bound<PyAny>| {
                if it.get_type().name().is_ok_and(|name| name == "datetime64") {
                    return it.str().ok()?.extract().ok();
                }
                it.extract::<String>().or_else(|_| it.call_method0("isoformat")?.extract()).ok()
            };
            Arc::new(each::<_, StringArray>(cells, text)?)
        }
        DataType::List(item) | DataType::FixedSizeList(item, _) => {
            let (offsets, nulls, items) = flattened(cells, |it| {
                let is_list = !(it.is_instance_of::<PyString>()
                    || it.is_instance_of::<PyBytes>()
                    || it.is_instance_of::<PyDict>());
                is_list.then(|| it.clone())
            })?;
            let items = column(&items, item.data_type())?;
            Arc::new(
                ListArray::try_new(field("item", &items).into(), offsets, items, Some(nulls))
                    .map_err(failed)?,
            )
        }
        DataType::Struct(fields) => {
            // A key may be left out, as in JSON, but one with only other keys is something else.
            let fits = |row: &&Bound<PyMapping>| {
                let has = |field: &Arc<Field>| matches!(member(row, field.name()), Ok(Some(_)));
                row.is_empty().unwrap_or(false) || fields.iter().any(has)
            };
            let rows: Vec<_> = each(cells, |it| it.cast::<PyMapping>().ok().filter(fits).cloned())?;
            let own = |field: &Arc<Field>| {
                let cells = rows.iter().map(|row| cell(member(row.as_ref()?, field.name()).ok()??));
                column(&Vec::from_iter(cells), field.data_type())
            };
            let columns = fields.iter().map(own).collect::<Result<Vec<_>, _>>()?;
            let fields = Fields::from_iter(
                fields.iter().zip(&columns).map(|(own, values)| field(own.name(), values)),
            );
            let nulls = NullBuffer::from_iter(rows.iter().map(Option::is_some));
            Arc::new(StructArray::try_new(fields, columns, Some(nulls)).map_err(failed)?)
        }
        DataType::Map(entries, _) => {
            let DataType::Struct(pair) = entries.data_type() else { return Err("a map".into()) };
            let (offsets, nulls, items) =
                flattened(cells, |it| it.call_method0("items").ok().or(Some(it.clone())))?;
            let part = |at: usize| {
                column(
                    &Vec::from_iter(items.iter().map(|it| cell(it.as_ref()?.get_item(at).ok()?))),
                    pair[at].data_type(),
                )
            };
            let (keys, values) = (part(0)?, part(1)?);
            let pair = Fields::from(vec![
                field(pair[0].name(), &keys).with_nullable(false),
                field(pair[1].name(), &values),
            ]);
            let entries = Field::new(entries.name(), DataType::Struct(pair.clone()), false);
            let pairs = StructArray::try_new(pair, vec![keys, values], None).map_err(failed)?;
            Arc::new(
                MapArray::try_new(entries.into(), offsets, pairs, Some(nulls), false)
                    .map_err(failed)?,
            )
        }
        _ => return Err(cells.iter().flatten().map(shown).take(1).collect()),
    })
}

/// `iterable` gives what has the items of a value, if that can be a list.
fn flattened<'py>(
    cells: &[Cell<'py>],
    iterable: impl Fn(&Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>>,
) -> Result<(OffsetBuffer<i32>, NullBuffer, Vec<Cell<'py>>), String> {
    let lists: Vec<Option<Vec<_>>> =
        each(cells, |it| iterable(it)?.try_iter().ok()?.map(|item| item.ok().map(cell)).collect())?;
    let offsets =
        OffsetBuffer::from_lengths(lists.iter().map(|list| list.as_ref().map_or(0, Vec::len)));
    let nulls = NullBuffer::from_iter(lists.iter().map(Option::is_some));
    Ok((offsets, nulls, lists.into_iter().flatten().flatten().collect()))
}
