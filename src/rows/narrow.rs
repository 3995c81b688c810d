//! Whole numbers stored in fewer bytes than their type has, where all are known to be small.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, ListArray, PrimitiveArray};
use arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, DataType, FieldRef, Int32Type, Int64Type, UInt8Type,
    UInt16Type, UInt32Type,
};

use super::malformed;
use crate::error::{Error, Result};

/// `plain` with its numbers in `bytes` each, if it is signed numbers, or lists of them, that
/// shrink.
pub(super) fn narrow_type(plain: &DataType, bytes: u8) -> Option<DataType> {
    use DataType::*;
    let item = |item: &FieldRef| {
        let narrow = narrow_type(item.data_type(), bytes)?;
        Some(Arc::new(item.as_ref().clone().with_data_type(narrow)))
    };
    match (plain, bytes) {
        (List(field), _) => Some(List(item(field)?)),
        (FixedSizeList(field, size), _) => Some(FixedSizeList(item(field)?, *size)),
        (Int32 | Int64, 1) => Some(UInt8),
        (Int32 | Int64, 2) => Some(UInt16),
        (Int64, 4) => Some(UInt32),
        _ => None,
    }
}

/// From a type to its [`narrow_type`], or back.
pub(super) fn resize(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    macro_rules! among {
        ($($wide:ident $narrow:ident),*) => {$(
            if (array.data_type(), to) == (&$wide::DATA_TYPE, &$narrow::DATA_TYPE) {
                check_width(array, size_of::<<$narrow as ArrowPrimitiveType>::Native>())?;
                return Ok(converted::<$wide, $narrow>(array.as_primitive()));
            } else if (array.data_type(), to) == (&$narrow::DATA_TYPE, &$wide::DATA_TYPE) {
                return Ok(converted::<$narrow, $wide>(array.as_primitive()));
            }
        )*};
    }
    among!(Int64Type UInt32Type, Int64Type UInt16Type, Int64Type UInt8Type);
    among!(Int32Type UInt16Type, Int32Type UInt8Type);
    let nulls = array.nulls().cloned();
    Ok(match to {
        DataType::List(item) => {
            // A slice of a list still has all the items of the whole.
            let (lists, offsets) = (array.as_list::<i32>(), array.as_list::<i32>().offsets());
            let (first, last) = (offsets[0] as usize, offsets[lists.len()] as usize);
            let items = resize(&lists.values().slice(first, last - first), item.data_type())?;
            let offsets = match first {
                0 => offsets.clone(),
                _ => arrow::buffer::OffsetBuffer::from_lengths(offsets.lengths()),
            };
            Arc::new(ListArray::try_new(Arc::clone(item), offsets, items, nulls)?)
        }
        DataType::FixedSizeList(item, size) => {
            let items = resize(array.as_fixed_size_list().values(), item.data_type())?;
            let (item, len) = (Arc::clone(item), array.len());
            Arc::new(FixedSizeListArray::try_new_with_length(item, *size, items, nulls, len)?)
        }
        _ => return Err(malformed()),
    })
}

fn converted<From: ArrowPrimitiveType, To: ArrowPrimitiveType>(
    array: &PrimitiveArray<From>,
) -> ArrayRef {
    Arc::new(array.unary::<_, To>(|value| To::Native::usize_as(value.as_usize())))
}

/// Fails unless every number of `array`, which is Int32 or Int64, fits in `bytes` unsigned.
pub(super) fn check_width(array: &dyn Array, bytes: usize) -> Result<()> {
    fn all_fit<T: ArrowPrimitiveType>(array: &PrimitiveArray<T>, bytes: usize) -> bool {
        let fits = |bits: usize| bits >> (8 * bytes) == 0;
        // What lies under a null is arbitrary, so only the slower second look can refuse.
        fits(array.values().iter().fold(0, |bits, value| bits | value.as_usize()))
            || array.iter().flatten().all(|value| fits(value.as_usize()))
    }
    let fits = match array.as_primitive_opt::<Int32Type>() {
        Some(array) => all_fit(array, bytes),
        None => all_fit(array.as_primitive::<Int64Type>(), bytes),
    };
    // The widths of tokens and of a vocabulary's ids are ours, and cannot be wrong.
    fits.then_some(()).ok_or_else(|| {
        Error::data("a Parquet file has a value outside the range that its own statistics give")
            .with_help(
                "write the file again, or select its whole numbers as x + 0, which trusts none",
            )
    })
}
