//! `min_max`: numbers scaled to the range of training.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::definition::Definition;
use super::fitted::{self, FitMethod, FittedState, Learned};
use super::kernel::{Kernel, Need};
use super::loadable::not_ready;
use super::signature::{Takes, Timing, parameter};
use crate::error::Result;

pub(super) const DEFINITION: Definition = Definition {
    name: "min_max",
    timing: Timing::Fitted,
    parameters: &[
        parameter("x", Takes::Expression, "A number, or lists of numbers."),
        fitted::NAME,
    ],
    about: "(x − least) / (greatest − least), or 0 if the column is constant. It is float32 for float32, \
            and else float64.\n\nA value outside the range that was learned falls outside [0, 1]. Nulls, \
            NaN and infinities are not learned from, and stay as they are.",
    example: "SELECT min_max(age) AS age FROM (VALUES (20), (60), (30)) t(age);\n-- age: [0.0, 1.0, 0.25]",
    build: |site| Ok(Arc::new(MinMax(FittedState::of(site, FitMethod::MinMax)?))),
};

struct MinMax(Arc<FittedState>);

impl Kernel for MinMax {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        fitted::float_type(&arguments[0])
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let Learned::Boundaries(ends) = self.0.learned()? else { return Err(not_ready()) };
        fitted::map_floats(&arguments[0], |number| {
            number.map(|number| match ends[..] {
                _ if !number.is_finite() => number,
                // In halves, which are exact, so that the widest range does not overflow.
                [least, greatest] if least < greatest => {
                    (number / 2.0 - least / 2.0) / (greatest / 2.0 - least / 2.0)
                }
                _ => 0.0,
            })
        })
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Fitted(Arc::clone(&self.0)))
    }
}
