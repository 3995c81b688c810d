//! `median` and `percentile_cont`, from the ordinals of their values.

use arrow::array::{ArrayRef, Decimal128Array};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::AggregateFunctionParams;

use super::order::{float_of, float_ordinal, from_ordinals, has_ordinals};
use crate::error::{Error, Result};

#[derive(Clone)]
pub(super) struct Quantile {
    fraction: f64,
    data_type: DataType,
}

impl Quantile {
    /// `None` unless `name` is one of the two, and gives a type that has ordinals.
    pub fn new(
        name: &str,
        call: &AggregateFunctionParams,
        data_type: &DataType,
    ) -> Result<Option<Self>> {
        let fraction = match (name, call.args.get(1)) {
            ("median", _) => 0.5,
            ("percentile_cont", Some(Expr::Literal(ScalarValue::Float64(Some(fraction)), _)))
                if (0.0..=1.0).contains(fraction) =>
            {
                let descends = call.order_by.first().is_some_and(|key| !key.asc);
                if descends { 1.0 - fraction } else { *fraction }
            }
            ("percentile_cont", _) => {
                return Err(Error::spec("a percentile must be a constant from 0 to 1")
                    .with_help("write quantile_cont(x, 0.9) for the 90th"));
            }
            _ => return Ok(None),
        };
        Ok(has_ordinals(data_type).then(|| Self { fraction, data_type: data_type.clone() }))
    }

    /// The ordinal of the result for `count` values. `at` gives the one at a rank, from 0.
    pub fn of(
        &self,
        count: usize,
        mut at: impl FnMut(usize) -> Result<i128>,
    ) -> Result<Option<i128>> {
        let Some(last) = count.checked_sub(1) else { return Ok(None) };
        let rank = self.fraction * last as f64;
        let (low, weight) = (at(rank as usize)?, rank.fract());
        let high = if weight == 0.0 { low } else { at(rank as usize + 1)? };
        if low == high || !self.data_type.is_floating() {
            return Ok(Some(low.midpoint(high)));
        }
        let (low, high) = (float_of(low), float_of(high));
        Ok(Some(float_ordinal(match (high - low).is_finite() && weight != 0.5 {
            true => low + (high - low) * weight,
            false => low * (1.0 - weight) + high * weight,
        })))
    }

    pub fn values(&self, ordinals: Vec<Option<i128>>) -> Result<ArrayRef> {
        from_ordinals(Decimal128Array::from(ordinals), &self.data_type)
            .ok_or_else(|| Error::internal("a quantile does not fit the type of its values"))
    }
}
