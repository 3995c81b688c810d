//! `standardize`: zero mean and unit variance.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};

use super::definition::Definition;
use super::fitted::{self, FitMethod, FittedState, Learned};
use super::kernel::{Kernel, Need};
use super::lists;
use super::loadable::not_ready;
use super::signature::{Takes, Timing, parameter};
use crate::error::Result;

pub(super) const DEFINITION: Definition = Definition {
    name: "standardize",
    timing: Timing::Fitted,
    parameters: &[
        parameter("x", Takes::Expression, "A number, or lists of numbers."),
        fitted::NAME,
    ],
    about: "(x − mean) / population deviation, or 0 if the column is constant. It is float32 for \
            float32, and else float64.\n\nNulls, NaN and infinities are not learned from, and stay \
            as they are. `coalesce(standardize(x), 0)` fills nulls with the mean.",
    example: "SELECT standardize(age) AS age FROM (VALUES (20), (40), (20), (40)) t(age);
-- age: [-1.0, 1.0, -1.0, 1.0]",
    build: |site| Ok(Arc::new(Standardize(FittedState::of(site, FitMethod::Standardize)?))),
};

struct Standardize(Arc<FittedState>);

impl Kernel for Standardize {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        fitted::float_type(&arguments[0])
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let &Learned::Moments { mean, deviation, .. } = self.0.learned()? else {
            return Err(not_ready());
        };
        let scale = |number: f64| match number.is_finite() {
            true if deviation == 0.0 => 0.0,
            true => (number - mean) / deviation,
            false => number,
        };
        lists::map(&arguments[0], &mut |values| {
            let numbers = cast(values, &DataType::Float64)?;
            let scaled = numbers.as_primitive::<Float64Type>().unary::<_, Float64Type>(scale);
            Ok(cast(&scaled, &fitted::float_for(values.data_type()))?)
        })
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Fitted(Arc::clone(&self.0)))
    }
}
