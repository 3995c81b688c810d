//! Values as bytes that are equal when the values are, whatever their width, and sort as they do.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Float64Array, Int64Array, UInt64Array,
};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast, cast_with_options, is_not_null};
use arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Error, Result};

const SIGN: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum KeyType {
    Signed,
    Unsigned,
    Float,
    Text,
    Bytes,
    /// Of a column that holds only nulls. It goes with any other.
    Nothing,
}

impl KeyType {
    pub const ALL: [Self; 6] =
        [Self::Signed, Self::Unsigned, Self::Float, Self::Text, Self::Bytes, Self::Nothing];

    pub fn of(data_type: &DataType) -> Result<Self> {
        use DataType::*;
        Ok(match data_type {
            UInt64 => Self::Unsigned,
            Boolean | Date32 | Timestamp(..) => Self::Signed,
            // Warehouses export ids as these, and `row_number() - 1` is one.
            Decimal32(_, 0) | Decimal64(_, 0) | Decimal128(_, 0) => Self::Signed,
            other if other.is_integer() => Self::Signed,
            other if other.is_floating() => Self::Float,
            Utf8 => Self::Text,
            Binary | FixedSizeBinary(_) => Self::Bytes,
            Null => Self::Nothing,
            other => {
                return Err(Error::spec(format!("it cannot take a value of type {other}"))
                    .with_help("cast the value to an integer or to text"));
            }
        })
    }

    pub fn name(self) -> &'static str {
        ["int64", "uint64", "float64", "string", "binary", "null"][self as usize]
    }

    pub fn data_type(self) -> DataType {
        match self {
            Self::Signed => DataType::Int64,
            Self::Unsigned => DataType::UInt64,
            Self::Float => DataType::Float64,
            Self::Text | Self::Nothing => DataType::Utf8,
            Self::Bytes => DataType::Binary,
        }
    }

    /// Whether a value of one type can equal a value of the other.
    pub fn meets(self, other: Self) -> bool {
        use KeyType::{Nothing, Signed, Unsigned};
        self == other
            || matches!((self, other), (Nothing, _) | (_, Nothing))
            || matches!((self, other), (Signed, Unsigned) | (Unsigned, Signed))
    }

    /// Null where the value is, or where this type cannot hold an integer. For a decimal, that is
    /// an error.
    pub fn encode(self, values: &dyn Array) -> Result<BinaryArray> {
        if self == Self::Nothing {
            return Ok(BinaryArray::new_null(values.len()));
        }
        let Some(numbers) = self.as_numbers(values)? else {
            return Ok(cast(&self.convert(values)?, &DataType::Binary)?.as_binary().clone());
        };
        let bits = Vec::from_iter(numbers.values().iter().map(|bits| bits.to_be()));
        let offsets = OffsetBuffer::from_repeated_length(size_of::<u64>(), bits.len());
        Ok(BinaryArray::try_new(offsets, Buffer::from_vec(bits), numbers.nulls().cloned())?)
    }

    /// If its keys have eight bytes: what [`Self::encode`] gives, read as big-endian numbers.
    pub fn as_numbers(self, values: &dyn Array) -> Result<Option<UInt64Array>> {
        let converted = || self.convert(values);
        Ok(Some(match self {
            Self::Signed => converted()?.as_primitive::<Int64Type>().unary(|it| it as u64 ^ SIGN),
            Self::Unsigned => converted()?.as_primitive::<UInt64Type>().clone(),
            Self::Float => (converted()?.as_primitive::<Float64Type>())
                .unary(|it| u64::from_be_bytes(float_key(it))),
            Self::Text | Self::Bytes | Self::Nothing => return Ok(None),
        }))
    }

    fn convert(self, values: &dyn Array) -> Result<ArrayRef> {
        let options = CastOptions { safe: !values.data_type().is_decimal(), ..Default::default() };
        Ok(cast_with_options(values, &self.data_type(), &options)?)
    }

    /// The values that `keys`, none of them null, were made from.
    pub fn decode(self, keys: &BinaryArray) -> Result<ArrayRef> {
        let keys_in_turn = (0..keys.len()).map(|row| keys.value(row));
        Ok(match self {
            Self::Signed => Arc::new(Int64Array::from_iter_values(
                keys_in_turn.map(|key| (bits_of(key) ^ SIGN) as i64),
            )),
            Self::Unsigned => Arc::new(UInt64Array::from_iter_values(keys_in_turn.map(bits_of))),
            Self::Float => Arc::new(Float64Array::from_iter_values(keys_in_turn.map(float_of))),
            _ => cast(keys, &self.data_type())?,
        })
    }
}

/// What a date or a time counts. As keys, only those of one unit can be compared.
pub(super) fn time_unit(data_type: &DataType) -> Option<&'static str> {
    match data_type {
        DataType::Date32 => Some("days"),
        DataType::Timestamp(unit, _) => {
            Some(["seconds", "milliseconds", "microseconds", "nanoseconds"][*unit as usize])
        }
        _ => None,
    }
}

/// Refuses to compare times of one unit, which `what` has, with those of another.
pub(super) fn check_units(
    what: impl std::fmt::Display,
    has: Option<&str>,
    given: Option<&str>,
) -> Result<()> {
    let Some((has, given)) = has.zip(given).filter(|(has, given)| has != given) else {
        return Ok(());
    };
    let cure = match has {
        "days" => "x::DATE".into(),
        unit => format!(
            "to_timestamp_{}(x)",
            unit.strip_suffix("econds").filter(|it| it.len() > 1).unwrap_or(unit)
        ),
    };
    Err(Error::spec(format_args!("{what} has times whose unit is {has}, and is given {given}"))
        .with_help(format_args!("convert them, as in {cure}")))
}

fn bits_of(key: &[u8]) -> u64 {
    key.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

/// One bit pattern for both zeros, and one for every NaN.
fn canonical_bits(number: f64) -> u64 {
    if number.is_nan() { 0x7ff8 << 48 } else { (number + 0.0).to_bits() }
}

pub(super) fn float_key(number: f64) -> [u8; 8] {
    let bits = canonical_bits(number);
    (if bits & SIGN == 0 { bits ^ SIGN } else { !bits }).to_be_bytes()
}

pub(super) fn float_of(key: &[u8]) -> f64 {
    let bits = bits_of(key);
    f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN })
}

/// Replaces each of `hashes` with the documented hash of its row's value, seeded by it.
pub(super) fn chain_hashes(values: &dyn Array, hashes: &mut [u64]) -> Result<()> {
    /// No text is this byte alone.
    const NULL: &[u8] = &[0xff];
    let key_type = KeyType::of(values.data_type())?;
    for (key, hash) in key_type.encode(values)?.iter().zip(hashes) {
        let bits = match (key, key_type) {
            (Some(key), KeyType::Signed) => bits_of(key) ^ SIGN,
            (Some(key), KeyType::Unsigned) => bits_of(key),
            (Some(key), KeyType::Float) => float_of(key).to_bits(),
            _ => {
                *hash = xxh3_64_with_seed(key.unwrap_or(NULL), *hash);
                continue;
            }
        };
        *hash = xxh3_64_with_seed(&bits.to_le_bytes(), *hash);
    }
    Ok(())
}

/// False for null and NaN.
pub(super) fn is_present(values: &dyn Array) -> Result<BooleanArray> {
    if !values.data_type().is_floating() {
        return Ok(is_not_null(values)?);
    }
    let numbers = cast(values, &DataType::Float64)?;
    Ok(numbers
        .as_primitive::<Float64Type>()
        .iter()
        .map(|it| Some(it.is_some_and(|it| !it.is_nan())))
        .collect())
}

/// One value, for a message.
pub(super) fn show(values: &dyn Array, row: usize) -> String {
    const MOST_CHARACTERS: usize = 200;
    let text = arrow::util::display::array_value_to_string(values, row).unwrap_or_default();
    let text: String = text.chars().take(MOST_CHARACTERS).collect();
    if values.data_type() == &DataType::Utf8 { format!("'{text}'") } else { text }
}
