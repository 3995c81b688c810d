//! `quantile_bucket`: buckets that hold equally many values.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};

use super::definition::Definition;
use super::fitted::{self, FitMethod, FittedState, Learned};
use super::kernel::{Kernel, Need};
use super::lists;
use super::loadable::not_ready;
use super::signature::{Takes, Timing, parameter};
use crate::error::Result;

pub(super) const DEFINITION: Definition = Definition {
    name: "quantile_bucket",
    timing: Timing::Fitted,
    parameters: &[
        parameter("x", Takes::Expression, "A number, or lists of numbers."),
        parameter("n", Takes::Constant, "How many buckets, up to 65,536."),
        fitted::NAME,
    ],
    about: "An int64 from 0 to n − 1: how many of the n − 1 boundaries lie below x.\n\nThe quantiles \
            are exact. Of N finite values in order, boundary k is the one at ⌈k × N / n⌉, counted \
            from 1. Equal values share a bucket. A null or NaN gives null.",
    example: "SELECT quantile_bucket(price, 3) AS price
FROM (VALUES (5), (900), (1), (70), (8), (20)) t(price);
-- price: [0, 2, 0, 2, 1, 1]",
    build: |site| {
        let n = site.count("n", 1..=1 << 16)?;
        Ok(Arc::new(QuantileBucket(FittedState::of(site, FitMethod::QuantileBucket { n })?)))
    },
};

struct QuantileBucket(Arc<FittedState>);

impl Kernel for QuantileBucket {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        fitted::check_numeric(&arguments[0])?;
        Ok(lists::around(&arguments[0], DataType::Int64))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let Learned::Boundaries(boundaries) = self.0.learned()? else { return Err(not_ready()) };
        let bucket = |number: f64| {
            (!number.is_nan()).then(|| boundaries.partition_point(|&bound| bound < number) as i64)
        };
        lists::map(&arguments[0], &mut |values| {
            let numbers = cast(values, &DataType::Float64)?;
            Ok(Arc::new(numbers.as_primitive::<Float64Type>().unary_opt::<_, Int64Type>(bucket)))
        })
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Fitted(Arc::clone(&self.0)))
    }
}
