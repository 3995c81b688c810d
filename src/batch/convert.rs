//! From an Arrow type to a dtype, and from an array's values to that dtype's bytes.

use arrow::array::{Array, AsArray};
use arrow::buffer::Buffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type};
use half::{bf16, f16};

use super::dtype::DType;
use crate::error::{Error, Result};
use crate::value::Value;

/// The dtype of a column of single values. `float` narrows the floats that are wider than it.
pub(super) fn dtype_of(data_type: &DataType, float: Option<DType>) -> Option<DType> {
    use DataType::*;
    let dtype = match data_type {
        Boolean => DType::Bool,
        Int8 => DType::I8,
        Int16 => DType::I16,
        Int32 | Date32 | Date64 => DType::I32,
        Int64 | Timestamp(..) | Time32(_) | Time64(_) | Duration(_) | Null => DType::I64,
        UInt8 => DType::U8,
        UInt16 => DType::U16,
        UInt32 => DType::U32,
        UInt64 => DType::U64,
        Float16 => DType::F16,
        Float32 => DType::F32,
        Float64 | Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => DType::F64,
        _ => return None,
    };
    let is_float = matches!(dtype, DType::F16 | DType::F32 | DType::F64);
    Some(float.filter(|float| is_float && float.size() <= dtype.size()).unwrap_or(dtype))
}

/// Whether a stored value of `data_type` is already an element of `dtype`.
pub(super) fn needs_no_conversion(data_type: &DataType, dtype: DType) -> bool {
    use DataType::*;
    let is_bare = data_type.is_integer()
        || data_type.is_floating()
        || matches!(data_type, Boolean | Date32 | Timestamp(..) | Time64(_) | Duration(_));
    is_bare && dtype_of(data_type, None) == Some(dtype)
}

/// The values of `array` as elements of `dtype`. What lies under a null is unspecified.
pub(super) fn values_of(array: &dyn Array, dtype: DType) -> Result<Buffer> {
    use DataType::*;
    Ok(match (array.data_type(), dtype) {
        (Boolean, _) => {
            Buffer::from_vec(array.as_boolean().values().iter().map(u8::from).collect::<Vec<_>>())
        }
        (Null, _) => Buffer::from_vec(vec![0i64; array.len()]),
        (Int64, _) => array.as_primitive::<Int64Type>().values().inner().clone(),
        (Date64, _) => {
            const DAY_MILLISECONDS: i64 = 86_400_000;
            let milliseconds = cast(array, &Int64)?;
            let days = milliseconds
                .as_primitive::<Int64Type>()
                .values()
                .iter()
                .map(|time| time.div_euclid(DAY_MILLISECONDS) as i32);
            Buffer::from_vec(days.collect::<Vec<_>>())
        }
        (Time32(_), _) => {
            let narrow = cast(array, &Int32)?;
            Buffer::from_vec(
                narrow
                    .as_primitive::<Int32Type>()
                    .values()
                    .iter()
                    .map(|&time| i64::from(time))
                    .collect::<Vec<_>>(),
            )
        }
        (Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..), _)
        | (Float64, DType::F32 | DType::F16 | DType::BF16)
        | (Float32, DType::F16 | DType::BF16)
        | (Float16, DType::BF16) => narrowed(&cast(array, &Float64)?, dtype)?,
        _ => array.to_data().buffers()[0].clone(),
    })
}

fn narrowed(doubles: &dyn Array, dtype: DType) -> Result<Buffer> {
    fn convert<T: arrow::datatypes::ArrowNativeType>(
        doubles: &dyn Array,
        dtype: DType,
        narrow: impl Fn(f64) -> (T, bool),
    ) -> Result<Buffer> {
        let values = doubles.as_primitive::<Float64Type>().values();
        let overflows = |&(index, &value): &(usize, &f64)| {
            value.is_finite() && !narrow(value).1 && doubles.is_valid(index)
        };
        match values.iter().enumerate().find(overflows) {
            Some((_, value)) => Err(Error::data(format!("{value} is too large for {dtype}"))
                .with_help("scale the column down, or choose a wider --float")),
            None => Ok(Buffer::from_vec(
                values.iter().map(|&value| narrow(value).0).collect::<Vec<_>>(),
            )),
        }
    }
    match dtype {
        DType::F32 => convert(doubles, dtype, |value| (value as f32, (value as f32).is_finite())),
        DType::F16 => convert(doubles, dtype, |value| {
            (f16::from_f64(value), f16::from_f64(value).is_finite())
        }),
        DType::BF16 => convert(doubles, dtype, |value| {
            (bf16::from_f64(value).to_bits(), bf16::from_f64(value).is_finite())
        }),
        _ => Ok(doubles.as_primitive::<Float64Type>().values().inner().clone()),
    }
}

/// `value` as one element of `dtype`, if that can hold it.
pub(super) fn element_of(value: &Value, dtype: DType) -> Option<Vec<u8>> {
    let whole = || {
        let exact =
            value.as_float().filter(|float| float.fract() == 0.0).map(|float| float as i128);
        value.as_int().or(exact).or(value.as_bool().map(i128::from))
    };
    let bits = 8 * dtype.size() as u32;
    let range = match dtype {
        DType::Bool => 0..2,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 0..1 << bits,
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => -(1 << (bits - 1))..1 << (bits - 1),
        _ => {
            return narrowed(&arrow::array::Float64Array::from(vec![value.as_float()?]), dtype)
                .ok()
                .map(|bytes| bytes.to_vec());
        }
    };
    whole()
        .filter(|whole| range.contains(whole))
        .map(|whole| whole.to_le_bytes()[..dtype.size()].to_vec())
}
