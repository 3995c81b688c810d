//! SQL's order of values, where Arrow's differs: both zeros are equal, and so are all NaNs, which
//! are greater than any number.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Float64Array, PrimitiveArray, make_array,
};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Float16Type, Float32Type, Float64Type, Int32Type,
    Int64Type, UInt64Type,
};
use half::f16;

use crate::error::Result;

pub(super) fn has_floats(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
            has_floats(item.data_type())
        }
        Struct(fields) => fields.iter().any(|field| has_floats(field.data_type())),
        other => other.is_floating(),
    }
}

/// `array` with one zero and one NaN, at any depth. Arrow then compares it as SQL does.
pub(crate) fn canonical(array: &ArrayRef) -> Result<ArrayRef> {
    macro_rules! floats {
        ($type:ty, $float:ty, $zero:expr) => {
            replaced::<$type>(
                array,
                |x| if x.is_nan() { <$float>::NAN } else { x + $zero },
                |x| x.to_bits().into(),
            )
        };
    }
    Ok(match array.data_type() {
        DataType::Float16 => floats!(Float16Type, f16, f16::ZERO),
        DataType::Float32 => floats!(Float32Type, f32, 0.0),
        DataType::Float64 => floats!(Float64Type, f64, 0.0),
        nested if has_floats(nested) => {
            let data = array.to_data();
            let children = (data.child_data().iter())
                .map(|child| Ok(canonical(&make_array(child.clone()))?.to_data()))
                .collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => Arc::clone(array),
    })
}

pub(super) fn all_canonical(arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    arrays.iter().map(canonical).collect()
}

fn replaced<T: ArrowPrimitiveType>(
    array: &ArrayRef,
    change: impl Fn(T::Native) -> T::Native,
    bits: impl Fn(T::Native) -> u64,
) -> ArrayRef {
    let floats: &PrimitiveArray<T> = array.as_primitive();
    match floats.values().iter().fold(0, |differ, &x| differ | (bits(change(x)) ^ bits(x))) {
        0 => Arc::clone(array),
        _ => Arc::new(floats.unary::<_, T>(change)),
    }
}

/// Whether [`ordinals`] takes this type.
pub(super) fn has_ordinals(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Interval(_) | Decimal256(..) => false,
        other => other.is_primitive() || matches!(other, Boolean | Null),
    }
}

/// Whole numbers that are ordered as the values are. Integers, decimals and times keep their own.
pub(super) fn ordinals(array: &ArrayRef) -> Result<Decimal128Array> {
    use DataType::*;
    Ok(match array.data_type() {
        Decimal128(..) => array.as_primitive::<Decimal128Type>().clone(),
        Decimal32(_, scale) | Decimal64(_, scale) => {
            ordinals(&cast(array, &Decimal128(38, *scale))?)?
        }
        UInt64 => array.as_primitive::<UInt64Type>().unary(i128::from),
        Date32 | Time32(_) => cast(array, &Int32)?.as_primitive::<Int32Type>().unary(i128::from),
        float if float.is_floating() => {
            cast(array, &Float64)?.as_primitive::<Float64Type>().unary(float_ordinal)
        }
        _ => cast(array, &Int64)?.as_primitive::<Int64Type>().unary(i128::from),
    })
}

/// The numbers that have these ordinals. `None` if one does not fit the type.
pub(super) fn from_ordinals(ordinals: Decimal128Array, data_type: &DataType) -> Option<ArrayRef> {
    use DataType::*;
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    if data_type.is_floating() {
        return cast(&Float64Array::from_unary(&ordinals, float_of), data_type).ok();
    }
    let scale = match data_type {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) => *scale,
        _ => 0,
    };
    ordinals.validate_decimal_precision(38).ok()?;
    cast_with_options(&ordinals.with_data_type(Decimal128(38, scale)), data_type, &strict).ok()
}

pub(super) fn float_ordinal(number: f64) -> i128 {
    let bits = if number.is_nan() { f64::NAN } else { number.abs() }.to_bits();
    if number < 0.0 { -i128::from(bits) } else { bits.into() }
}

pub(super) fn float_of(ordinal: i128) -> f64 {
    let size = f64::from_bits(ordinal.unsigned_abs() as u64);
    if ordinal < 0 { -size } else { size }
}
