//! A date or a coarse time plus an interval that is known only row by row.
//!
//! The sum keeps the time's type, so Arrow would drop whatever part of the interval is finer.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, IntervalMonthDayNanoType, IntervalUnit, Schema, TimeUnit};
use arrow::temporal_conversions::NANOSECONDS_IN_DAY;

use super::step::{ExprNode, ExprStep};
use crate::error::{Error, Result};

/// `operand`, which fails on a part that `other` is too coarse for, if it is an interval.
pub(super) fn checked(operand: &ExprNode, other: &ExprNode, schema: &Schema) -> Result<ExprNode> {
    let is_interval =
        matches!(operand.data_type(schema)?, DataType::Interval(_) | DataType::Duration(_));
    let (nanoseconds, unit, time) = match other.data_type(schema)? {
        DataType::Date32 if is_interval => (NANOSECONDS_IN_DAY, "a day", "a date"),
        DataType::Timestamp(TimeUnit::Second, _) if is_interval => {
            (1_000_000_000, "a second", "a time in seconds")
        }
        DataType::Timestamp(TimeUnit::Millisecond, _) if is_interval => {
            (1_000_000, "a millisecond", "a time in milliseconds")
        }
        _ => return Ok(Arc::clone(operand)),
    };
    ExprStep::around("whole", operand, schema, move |values: &ArrayRef| {
        let intervals = cast(values, &DataType::Interval(IntervalUnit::MonthDayNano))?;
        let mut intervals = intervals.as_primitive::<IntervalMonthDayNanoType>().iter().flatten();
        if intervals.any(|interval| interval.nanoseconds % nanoseconds != 0) {
            return Err(Error::data(format!(
                "an interval has a part of {unit}, which would be lost in its sum with {time}"
            ))
            .with_help("cast the time first, as in day::TIMESTAMP + delay"));
        }
        Ok(Arc::clone(values))
    })
}
