//! Mapping a function of one value through lists, to any depth.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, ListArray, make_array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, FieldRef};

use crate::error::{Error, Result};
use crate::rows::compact;

pub(super) fn item(data_type: DataType) -> FieldRef {
    Arc::new(Field::new_list_field(data_type, true))
}

/// The type of the values inside any lists.
pub(crate) fn leaf_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::List(item) | DataType::FixedSizeList(item, _) => leaf_type(item.data_type()),
        leaf => leaf,
    }
}

/// The lists of `data_type`, around `leaf`.
pub(super) fn around(data_type: &DataType, leaf: DataType) -> DataType {
    match data_type {
        DataType::List(inner) => DataType::List(item(around(inner.data_type(), leaf))),
        DataType::FixedSizeList(inner, size) => {
            DataType::FixedSizeList(item(around(inner.data_type(), leaf)), *size)
        }
        _ => leaf,
    }
}

/// The lists of `array`, around what `change` gives for their values.
pub(super) fn map(
    array: &ArrayRef,
    change: &mut dyn FnMut(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let nulls = array.nulls().cloned();
    Ok(match array.data_type() {
        DataType::List(_) => {
            let (offsets, values) = compact(array)?;
            let values = map(&values, change)?;
            Arc::new(ListArray::try_new(item(values.data_type().clone()), offsets, values, nulls)?)
        }
        &DataType::FixedSizeList(_, size) => {
            let inherited = nulls.as_ref().map(|nulls| nulls.expand(size as usize));
            let values = with_nulls(array.as_fixed_size_list().values(), inherited.as_ref())?;
            let values = map(&values, change)?;
            let item = item(values.data_type().clone());
            Arc::new(FixedSizeListArray::try_new_with_length(
                item,
                size,
                values,
                nulls,
                array.len(),
            )?)
        }
        _ => change(array)?,
    })
}

/// The values inside any lists.
pub(super) fn leaves(array: &ArrayRef) -> Result<ArrayRef> {
    let mut found = Arc::clone(array);
    map(array, &mut |values| {
        found = Arc::clone(values);
        Ok(Arc::clone(values))
    })?;
    Ok(found)
}

fn with_nulls(array: &ArrayRef, nulls: Option<&NullBuffer>) -> Result<ArrayRef> {
    if nulls.is_none() || array.data_type().is_null() {
        return Ok(Arc::clone(array));
    }
    let nulls = NullBuffer::union(array.nulls(), nulls);
    Ok(make_array(array.to_data().into_builder().nulls(nulls).build()?))
}

/// Offsets for lists of these lengths, which must together be few enough for Arrow.
pub(super) fn offsets(lengths: Vec<usize>) -> Result<OffsetBuffer<i32>> {
    if lengths.iter().sum::<usize>() > i32::MAX as usize {
        return Err(Error::data("it would give more than 2^31 values at once")
            .with_help("make the lists shorter"));
    }
    Ok(OffsetBuffer::from_lengths(lengths))
}
