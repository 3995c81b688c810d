//! Gives a request's columns the types that they had in training, or says why it cannot.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};

use super::conform::conform;
use super::tensor::shaped_batch;
use crate::error::{Error, Result};

/// The place among `given` of the column `name`, in any letter case if none has it exactly.
pub(crate) fn place_of(name: &str, given: &Schema) -> Result<usize> {
    let names = || given.fields().iter().map(|field| field.name());
    let places = |is_it: &dyn Fn(&str) -> bool| {
        Vec::from_iter(names().enumerate().filter(|it| is_it(it.1)).map(|it| it.0))
    };
    let mut found = places(&|own| own == name);
    if found.is_empty() {
        found = places(&|own| own.to_lowercase() == name.to_lowercase());
    }
    match found[..] {
        [only] => Ok(only),
        [] => Err(Error::data(format!("the request has no column \"{name}\""))
            .with_help("add it, or choose with tensors only the outputs that do not read it")),
        _ => Err(Error::data(format!("the request has the column \"{name}\" twice"))),
    }
}

/// A column of `request` for each field of `trained`.
pub(crate) fn as_trained(request: &RecordBatch, trained: &Schema) -> Result<Vec<ArrayRef>> {
    let (request, own) = (shaped_batch(request.clone())?, request.schema());
    let column = |(at, field): (usize, &Arc<Field>)| {
        let is_in_place =
            own.fields().len() == trained.fields().len() && own.field(at).name() == field.name();
        let given = request.column(if is_in_place { at } else { place_of(field.name(), &own)? });
        converted(given, field.data_type()).map_err(|cause| {
            Error::data(format!("the request's column \"{}\" was {} in training, and {cause}", field.name(), field.data_type()))
                .with_help("give it that type; a CSV file is best passed by its path, so that no type is guessed")
        })
    };
    trained.fields().iter().enumerate().map(column).collect()
}

fn converted(given: &ArrayRef, to: &DataType) -> Result<ArrayRef, String> {
    let from = given.data_type();
    if from != to && given.logical_null_count() < given.len() && !is_alike(from, to) {
        return Err(format!("is now {from}"));
    }
    let converted = conform(given, to).map_err(|cause| format!("does not fit: {cause}"))?;
    if may_round(from, to)
        && conform(&converted, from).ok().is_none_or(|back| back != Arc::clone(given))
    {
        return Err("has a value that this type would round".into());
    }
    let has_lost_digits = |floats: ArrayRef| {
        floats.as_primitive::<Float64Type>().iter().flatten().any(|it| it.abs() >= 2f64.powi(53))
    };
    if from.is_floating()
        && to.is_integer()
        && conform(given, &DataType::Float64).is_ok_and(has_lost_digits)
    {
        return Err("has a float so large that its last digits are lost".into());
    }
    Ok(converted)
}

fn inner(data_type: &DataType) -> Option<&DataType> {
    use DataType::*;
    match data_type {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _)
        | Map(item, _) => Some(item.data_type()),
        _ => None,
    }
}

/// Whether a value of `from` means one of `to`. A number is never text, since `007` was not 7.
fn is_alike(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let is_day = |it: &DataType| matches!(it, Date32 | Date64 | Timestamp(..));
    match (from, to) {
        (Null, _) => true,
        (Dictionary(_, values), _) => is_alike(values, to),
        (Struct(own), Struct(fields)) => fields.iter().all(|field| {
            own.find(field.name())
                .is_none_or(|(_, own)| is_alike(own.data_type(), field.data_type()))
        }),
        _ if from.is_nested() || to.is_nested() => {
            inner(from).zip(inner(to)).is_some_and(|(from, to)| is_alike(from, to))
        }
        // JSON has no other way to say a time or a decimal.
        _ if from.is_string() => to.is_string() || to.is_temporal() || to.is_decimal(),
        _ => {
            from.is_numeric() && to.is_numeric()
                || is_day(from) && is_day(to)
                || from.is_binary() && to.is_binary()
                || std::mem::discriminant(from) == std::mem::discriminant(to)
        }
    }
}

/// pandas keeps whole numbers as floats once one is null, so those are taken if they are whole.
fn may_round(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Struct(own), DataType::Struct(fields)) => fields.iter().any(|field| {
            own.find(field.name())
                .is_some_and(|(_, own)| may_round(own.data_type(), field.data_type()))
        }),
        (DataType::Timestamp(..), DataType::Date32) => true,
        _ => match inner(from).zip(inner(to)) {
            Some((from, to)) => may_round(from, to),
            None => (from.is_floating() || from.is_decimal()) && to.is_integer(),
        },
    }
}
