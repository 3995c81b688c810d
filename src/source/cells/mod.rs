//! Values written as text: what type they show, and the arrays that they fill.

mod datetime;
mod evidence;
mod number;
mod short_number;

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, BooleanBufferBuilder, Decimal128Array, Float32Array, Float64Array,
    Int64Array, NullBufferBuilder, StringArray, UInt64Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::rows::CHUNK_BYTES;
use datetime::{DAY_NANOSECONDS, DateTime, iso_date, time_of_day};
pub(super) use evidence::{Context, Doubt, Evidence};
pub(super) use number::DecimalMark;
use number::{Number, small_int};
pub(super) use short_number::CellText;
use short_number::ShortNumber;

/// How a column spells its numbers and dates.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct Style {
    pub mark: DecimalMark,
    /// `None` takes only dates that leave no doubt.
    pub day_first: Option<bool>,
    pub date_format: Option<String>,
}

/// The words for "no value" in a column that is not text.
pub(super) fn is_missing(value: &[u8]) -> bool {
    const WORDS: [&str; 10] = ["na", "n/a", "null", "none", "nan", "#n/a", "<na>", "\\n", "?", "-"];
    const SPREADSHEET_ERRORS: [&str; 6] =
        ["#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"];
    match value {
        [b'#', _, _, _, _, ..] => SPREADSHEET_ERRORS.iter().any(|word| word.as_bytes() == value),
        _ => {
            value.len() <= 4 && WORDS.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(value))
        }
    }
}

/// Whether it is a number with a currency, a unit or an accountant's minus beside it, such as `$5`,
/// `5%`, `5 kg`, `(5)` or `5-`.
pub(super) fn is_quantity(value: &[u8]) -> bool {
    const MOST_BYTES: usize = 24;
    let is_part = |byte: &u8| byte.is_ascii_digit() || b".,-".contains(byte);
    let Some(start) = value.iter().take(4).position(is_part).filter(|_| value.len() <= MOST_BYTES)
    else {
        return false;
    };
    let (before, rest) = value.split_at(start);
    let (number, after) = rest.split_at(rest.iter().take_while(|byte| is_part(byte)).count());
    let is_sign = |text: &[u8]| {
        ["$", "€", "£", "¥", "₹", "%"].iter().any(|sign| sign.as_bytes() == text.trim_ascii())
    };
    let is_unit = matches!(
        after,
        [b' ', unit @ ..] if unit.len() <= 3 && unit.iter().all(u8::is_ascii_alphabetic)
    );
    let has_unit = match (before, after) {
        (b"(", b")") => true,
        (b"", b"") => number.iter().position(|&byte| byte == b'-') == Some(number.len() - 1),
        (b"", _) => is_sign(after) || is_unit,
        _ => is_sign(before) && after.is_empty(),
    };
    has_unit && number.iter().any(u8::is_ascii_digit)
}

fn boolean(value: &[u8]) -> Option<bool> {
    let is_among =
        |words: [&str; 4]| words.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(value));
    match () {
        _ if value.len() > 5 => None,
        _ if is_among(["true", "yes", "t", "y"]) => Some(true),
        _ => is_among(["false", "no", "f", "n"]).then_some(false),
    }
}

/// Builds an array from texts.
pub(super) struct Cells {
    data_type: DataType,
    style: Style,
    values: Values,
    nulls: NullBufferBuilder,
}

enum Values {
    Boolean(BooleanBufferBuilder),
    /// With the least and the most that the type holds.
    Int(Vec<i64>, i64, i64),
    UInt64(Vec<u64>),
    Float32(Vec<f32>),
    Float64(Vec<f64>),
    Decimal(Vec<i128>, u8, i8),
    /// With the nanoseconds in a unit.
    DateTime(Vec<i64>, i128),
    Text(Vec<i32>, Vec<u8>),
}

impl Cells {
    pub fn new(data_type: &DataType, style: Style) -> Result<Self> {
        let int = |least: i64, most: i64| Values::Int(Vec::new(), least, most);
        let values = match data_type {
            DataType::Boolean => Values::Boolean(BooleanBufferBuilder::new(0)),
            DataType::Int8 => int(i8::MIN.into(), i8::MAX.into()),
            DataType::Int16 => int(i16::MIN.into(), i16::MAX.into()),
            DataType::Int32 => int(i32::MIN.into(), i32::MAX.into()),
            DataType::Int64 => int(i64::MIN, i64::MAX),
            DataType::UInt8 => int(0, u8::MAX.into()),
            DataType::UInt16 => int(0, u16::MAX.into()),
            DataType::UInt32 => int(0, u32::MAX.into()),
            DataType::UInt64 => Values::UInt64(Vec::new()),
            DataType::Float32 => Values::Float32(Vec::new()),
            DataType::Float64 => Values::Float64(Vec::new()),
            DataType::Decimal128(precision, scale) => {
                Values::Decimal(Vec::new(), *precision, *scale)
            }
            DataType::Date32 => Values::DateTime(Vec::new(), DAY_NANOSECONDS),
            DataType::Timestamp(unit, _) | DataType::Time64(unit) => {
                Values::DateTime(Vec::new(), if *unit == TimeUnit::Nanosecond { 1 } else { 1000 })
            }
            DataType::Utf8 => Values::Text(vec![0], Vec::new()),
            other => {
                return Err(Error::spec(format!("a field of text cannot be read as {other}"))
                    .with_help("read it as TEXT, and take it apart with string_to_array"));
            }
        };
        Ok(Self { data_type: data_type.clone(), style, values, nulls: NullBufferBuilder::new(0) })
    }

    pub fn is_text(&self) -> bool {
        matches!(self.values, Values::Text(..))
    }

    pub fn len(&self) -> usize {
        self.nulls.len()
    }

    pub fn push_null(&mut self) {
        self.nulls.append_null();
        match &mut self.values {
            Values::Boolean(values) => values.append(false),
            Values::Int(values, ..) | Values::DateTime(values, _) => values.push(0),
            Values::UInt64(values) => values.push(0),
            Values::Float32(values) => values.push(0.0),
            Values::Float64(values) => values.push(0.0),
            Values::Decimal(values, ..) => values.push(0),
            Values::Text(offsets, bytes) => offsets.push(bytes.len() as i32),
        }
    }

    /// Adds `texts` up to the first that is null or unusual, and says how many that were. A column
    /// of text takes all, so those must be UTF-8.
    #[inline(always)]
    pub fn push_usual<'a>(&mut self, texts: impl Iterator<Item = CellText<'a>>) -> usize {
        #[inline(always)]
        fn extend<T>(values: &mut Vec<T>, more: impl Iterator<Item = T>) -> usize {
            let before = values.len();
            more.for_each(|value| values.push(value));
            values.len() - before
        }
        let mark = self.style.mark;
        let count = match &mut self.values {
            &mut Values::Int(ref mut values, least, most) => {
                let parse = |text: CellText| {
                    ShortNumber::parse(text)
                        .map_or_else(|| small_int(text.bytes()), ShortNumber::to_int)
                        .filter(|it| (least..=most).contains(it))
                };
                extend(values, texts.map_while(parse))
            }
            Values::Float64(values) => {
                let divide = |a, b| f64::from(a) / f64::from(b);
                extend(values, texts.map_while(|text| plain_float(text, mark, divide)))
            }
            Values::Float32(values) => {
                let divide = |a, b| a as f32 / b as f32;
                extend(values, texts.map_while(|text| plain_float(text, mark, divide)))
            }
            Values::DateTime(values, DAY_NANOSECONDS) if self.style.date_format.is_none() => {
                extend(values, texts.map_while(|text| iso_date(text.bytes()).map(i64::from)))
            }
            Values::Text(offsets, bytes) => {
                let append = |text: CellText| {
                    let end = i32::try_from(bytes.len() + text.len).ok()?;
                    bytes.extend_from_slice(text.bytes());
                    Some(end)
                };
                extend(offsets, texts.map_while(append))
            }
            _ => 0,
        };
        self.nulls.append_n_non_nulls(count);
        count
    }

    /// Gives false, and adds nothing, if the type does not hold the value exactly.
    pub fn push(&mut self, value: &[u8]) -> bool {
        let is_sound = !self.is_text() || value.is_ascii() || str::from_utf8(value).is_ok();
        if is_sound && self.push_usual(std::iter::once(CellText::alone(value))) == 1 {
            return true;
        } else if self.is_text() {
            return false;
        }
        if self.push_unusual(value.trim_ascii()).is_some() {
            self.nulls.append_non_null();
        } else if value.trim_ascii().is_empty() || is_missing(value.trim_ascii()) {
            self.push_null();
        } else {
            return false;
        }
        true
    }

    /// Adds a float that is not a number, where the text `NaN` would add a null.
    pub fn push_nan(&mut self) -> bool {
        match &mut self.values {
            Values::Float32(values) => values.push(f32::NAN),
            Values::Float64(values) => values.push(f64::NAN),
            _ => return self.push(b"NaN"),
        }
        self.nulls.append_non_null();
        true
    }

    fn push_unusual(&mut self, value: &[u8]) -> Option<()> {
        let number = || Number::parse(value, self.style.mark);
        match &mut self.values {
            Values::Boolean(values) => values.append(match value {
                b"0" | b"1" => value == b"1",
                _ => boolean(value)?,
            }),
            Values::Int(values, least, most) => {
                let value = number()?.to_scaled(0)?.try_into().ok();
                values.push(value.filter(|it| (*least..=*most).contains(it))?);
            }
            Values::UInt64(values) => values.push(number()?.to_scaled(0)?.try_into().ok()?),
            Values::Float64(values) => values.push(number()?.to_float()?),
            Values::Float32(values) => {
                let number = number()?;
                let (wide, narrow) = (number.to_float()?, number.as_str().parse::<f32>().ok()?);
                values.push((narrow.is_finite() == wide.is_finite()).then_some(narrow)?);
            }
            Values::Decimal(values, precision, scale) => {
                let value = number()?.to_scaled(*scale)?;
                values.push((value.abs() < 10i128.pow((*precision).into())).then_some(value)?);
            }
            Values::DateTime(values, unit) => {
                let nanoseconds = match self.data_type {
                    DataType::Time64(_) => time_of_day(value)?.into(),
                    _ => self.style.since_1970(value)?,
                };
                values.push(
                    (nanoseconds % *unit == 0).then_some(nanoseconds / *unit)?.try_into().ok()?,
                );
            }
            Values::Text(..) => return None,
        }
        Some(())
    }

    /// Takes the values so far, and starts again with room for as many.
    pub fn finish(&mut self) -> Result<ArrayRef> {
        let nulls = self.nulls.finish();
        let array: ArrayRef = match &mut self.values {
            Values::Boolean(values) => Arc::new(BooleanArray::new(values.finish(), nulls)),
            Values::Int(values, ..) | Values::DateTime(values, _) => {
                Arc::new(Int64Array::new(take_fitted(values).into(), nulls))
            }
            Values::UInt64(values) => Arc::new(UInt64Array::new(take_fitted(values).into(), nulls)),
            Values::Float32(values) => {
                Arc::new(Float32Array::new(take_fitted(values).into(), nulls))
            }
            Values::Float64(values) => {
                Arc::new(Float64Array::new(take_fitted(values).into(), nulls))
            }
            Values::Decimal(values, ..) => {
                let array = Decimal128Array::new(take_fitted(values).into(), nulls);
                Arc::new(array.with_data_type(self.data_type.clone()))
            }
            Values::Text(offsets, bytes) => {
                let ends = OffsetBuffer::new(take_fitted(offsets).into());
                offsets.push(0);
                Arc::new(StringArray::try_new(ends, take_fitted(bytes).into(), nulls)?)
            }
        };
        Ok(if *array.data_type() == self.data_type {
            array
        } else {
            cast(&array, &self.data_type)?
        })
    }
}

impl Style {
    fn since_1970(&self, value: &[u8]) -> Option<i128> {
        let by_format = self.date_format.as_ref().and_then(|it| DateTime::parse_as(value, it));
        let datetime = by_format.or_else(|| DateTime::parse(value))?;
        let days = match self.day_first {
            Some(true) => datetime.day_first,
            Some(false) => datetime.month_first,
            None if datetime.is_dotted => datetime.day_first,
            None => datetime
                .day_first
                .filter(|_| datetime.day_first == datetime.month_first && !datetime.has_short_year),
        };
        Some(i128::from(days?) * DAY_NANOSECONDS + i128::from(datetime.nanoseconds.unwrap_or(0)))
    }
}

#[inline(always)]
fn plain_float<F: std::str::FromStr + Into<f64> + Copy>(
    text: CellText,
    mark: DecimalMark,
    divide: impl Fn(u32, i32) -> F,
) -> Option<F> {
    if mark == DecimalMark::Comma {
        return None;
    } else if let Some((dividend, divisor)) = ShortNumber::parse(text).map(ShortNumber::to_ratio) {
        return Some(divide(dividend, divisor));
    }
    str::from_utf8(text.bytes()).ok()?.parse().ok().filter(|value: &F| (*value).into().is_finite())
}

pub(super) fn take_fitted<T>(values: &mut Vec<T>) -> Vec<T> {
    let room = (values.len() + values.len() / 8).min(CHUNK_BYTES / size_of::<T>());
    let mut taken = std::mem::replace(values, Vec::with_capacity(room));
    taken.shrink_to_fit();
    taken
}
