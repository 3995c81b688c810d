//! Accumulators in place of DataFusion's, whose sums wrap around, and whose grouped `min` and `max`
//! lose infinities and are led astray by NaN.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, AsArray, BooleanArray, BooleanBufferBuilder,
    Decimal128Array, PrimitiveArray,
};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Float16Type, Float32Type, Float64Type, Int64Type,
    UInt64Type,
};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

use super::order::{from_ordinals, ordinals};
use crate::error::Error;

pub(super) fn overflow() -> Error {
    Error::data("a sum overflows its type").with_help("cast its values to DOUBLE or DECIMAL(38, 0)")
}

/// For the built-in function `name`, where it gives `data_type`.
pub(super) fn grouped(name: &str, data_type: &DataType) -> Option<Box<dyn GroupsAccumulator>> {
    fn sum<T: ArrowPrimitiveType>(
        data_type: &DataType,
        add: impl Fn(T::Native, T::Native) -> Option<T::Native> + Send + 'static,
    ) -> Box<dyn GroupsAccumulator> {
        Folds::<T, _>::boxed(data_type, true, add)
    }
    fn extreme<T: ArrowPrimitiveType>(name: &str) -> Box<dyn GroupsAccumulator> {
        let is_max = name == "max";
        Folds::<T, _>::boxed(&T::DATA_TYPE, false, move |kept, next| {
            Some(if next.is_gt(kept) == is_max { next } else { kept })
        })
    }
    Some(match (name, data_type) {
        ("sum", DataType::Int64) => sum::<Int64Type>(data_type, i64::checked_add),
        ("sum", DataType::UInt64) => sum::<UInt64Type>(data_type, u64::checked_add),
        ("sum", DataType::Decimal128(..)) => sum::<Decimal128Type>(data_type, i128::checked_add),
        ("min" | "max", DataType::Float16) => extreme::<Float16Type>(name),
        ("min" | "max", DataType::Float32) => extreme::<Float32Type>(name),
        ("min" | "max", DataType::Float64) => extreme::<Float64Type>(name),
        _ => return None,
    })
}

/// As [`grouped`], for one group.
pub(super) fn single(name: &str, data_type: &DataType) -> Option<Box<dyn Accumulator>> {
    let is_exact = data_type.is_integer() || matches!(data_type, DataType::Decimal128(..));
    (name == "sum" && is_exact)
        .then(|| Box::new(ExactSum { sum: 0, count: 0, data_type: data_type.clone() }) as _)
}

/// One value for each group, which is also its state. `step` gives `None` on overflow.
struct Folds<T: ArrowPrimitiveType, F> {
    values: Vec<T::Native>,
    seen: BooleanBufferBuilder,
    data_type: DataType,
    /// Whether a first value can be folded into zero, as any other is.
    starts_from_zero: bool,
    step: F,
}

impl<T, F> Folds<T, F>
where
    T: ArrowPrimitiveType,
    F: Fn(T::Native, T::Native) -> Option<T::Native> + Send + 'static,
{
    fn boxed(data_type: &DataType, starts_from_zero: bool, step: F) -> Box<dyn GroupsAccumulator> {
        let (seen, data_type) = (BooleanBufferBuilder::new(0), data_type.clone());
        Box::new(Self { values: Vec::new(), seen, data_type, starts_from_zero, step })
    }
}

impl<T, F> GroupsAccumulator for Folds<T, F>
where
    T: ArrowPrimitiveType,
    F: Fn(T::Native, T::Native) -> Option<T::Native> + Send + 'static,
{
    fn update_batch(
        &mut self,
        arguments: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.values.resize(count, T::Native::ZERO);
        self.seen.resize(count);
        let values = arguments[0].as_primitive::<T>();
        let filter = filter.map(|passes| NullBuffer::new(passes.values().clone()));
        let wanted = NullBuffer::union(values.nulls(), filter.as_ref());
        if self.starts_from_zero && wanted.as_ref().is_none_or(|it| it.null_count() == 0) {
            for (&group, &value) in groups.iter().zip(values.values()) {
                self.values[group] = (self.step)(self.values[group], value).ok_or_else(overflow)?;
            }
            // With few groups, setting a bit would wait each time for the last write to its byte.
            if count > groups.len() || (0..count).any(|group| !self.seen.get_bit(group)) {
                groups.iter().for_each(|&group| self.seen.set_bit(group, true));
            }
            return Ok(());
        }
        for (row, (&group, &value)) in groups.iter().zip(values.values()).enumerate() {
            if wanted.as_ref().is_some_and(|wanted| wanted.is_null(row)) {
                continue;
            }
            self.values[group] = match self.seen.get_bit(group) {
                true => (self.step)(self.values[group], value).ok_or_else(overflow)?,
                false => {
                    self.seen.set_bit(group, true);
                    value
                }
            };
        }
        Ok(())
    }

    fn evaluate(&mut self, _all: EmitTo) -> Result<ArrayRef> {
        let (values, nulls) = (std::mem::take(&mut self.values), self.seen.finish().into());
        let values = PrimitiveArray::<T>::new(values.into(), Some(nulls));
        Ok(Arc::new(values.with_data_type(self.data_type.clone())))
    }

    fn state(&mut self, all: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(all)?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.update_batch(states, groups, None, count)
    }

    fn convert_to_state(&self, _: &[ArrayRef], _: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        Err(Error::internal("our aggregates make no state for each row").into())
    }

    fn size(&self) -> usize {
        self.values.capacity() * size_of::<T::Native>() + self.seen.capacity() / 8
    }
}

#[derive(Debug)]
struct ExactSum {
    sum: i128,
    count: usize,
    data_type: DataType,
}

impl ExactSum {
    /// Gives how many values there were.
    fn add(&mut self, values: &ArrayRef, sign: i128) -> Result<usize> {
        let values = ordinals(values)?;
        let sum = values.iter().flatten().try_fold(self.sum, |sum, it| sum.checked_add(sign * it));
        self.sum = sum.ok_or_else(overflow)?;
        Ok(values.len() - values.null_count())
    }
}

impl Accumulator for ExactSum {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.count += self.add(&arguments[0], 1)?;
        Ok(())
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.count -= self.add(&arguments[0], -1)?;
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let sum = Decimal128Array::from(vec![(self.count > 0).then_some(self.sum)]);
        ScalarValue::try_from_array(&from_ordinals(sum, &self.data_type).ok_or_else(overflow)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
