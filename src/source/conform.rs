//! Giving a file's array the table's type, without changing a value.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, ListArray, MapArray, StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;

use super::schema::match_names;

pub(super) fn conform(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    use DataType::*;
    let nulls = array.nulls().cloned();
    Ok(match (array.data_type(), to) {
        (from, _) if from == to => Arc::clone(array),
        _ if array.logical_null_count() == array.len() => new_null_array(to, array.len()),
        (Dictionary(_, values), _) => conform(&cast(array, values)?, to)?,
        (RunEndEncoded(_, values), _) => conform(&cast(array, values.data_type())?, to)?,
        (List(_), List(item)) => {
            let list = array.as_list::<i32>();
            let values = conform(list.values(), item.data_type())?;
            Arc::new(ListArray::try_new(Arc::clone(item), list.offsets().clone(), values, nulls)?)
        }
        (LargeList(own) | ListView(own) | LargeListView(own) | FixedSizeList(own, _), List(_)) => {
            conform(&cast(array, &List(Arc::clone(own)))?, to)?
        }
        (FixedSizeList(..), FixedSizeList(item, size)) => {
            let values = conform(array.as_fixed_size_list().values(), item.data_type())?;
            let (item, len) = (Arc::clone(item), array.len());
            Arc::new(FixedSizeListArray::try_new_with_length(item, *size, values, nulls, len)?)
        }
        (Struct(own), Struct(fields)) => {
            let column =
                |(field, place): (&Arc<arrow::datatypes::Field>, Option<usize>)| match place {
                    Some(place) => conform(array.as_struct().column(place), field.data_type()),
                    None => Ok(new_null_array(field.data_type(), array.len())),
                };
            let columns = fields.iter().zip(match_names(fields, own)).map(column);
            let columns = columns.collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, array.len())?)
        }
        (Map(..), Map(entries, _)) => {
            let (map, Struct(pair)) = (array.as_map(), entries.data_type()) else {
                return cast(array, to);
            };
            let keys = conform(map.keys(), pair[0].data_type())?;
            let values = conform(map.values(), pair[1].data_type())?;
            let pairs = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
            Arc::new(MapArray::try_new(
                Arc::clone(entries),
                map.offsets().clone(),
                pairs,
                nulls,
                false,
            )?)
        }
        (from @ (Int64 | UInt64), Float64) => {
            let floats = cast(array, to)?;
            if cast(&floats, from).ok().is_none_or(|back| back != Arc::clone(array)) {
                let cause = "it holds a whole number that a float would round";
                return Err(ArrowError::CastError(cause.into()));
            }
            floats
        }
        _ => cast(array, to)?,
    })
}

/// Fails where a value does not fit, in place of making it null.
fn cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })
}
