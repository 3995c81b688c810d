//! `log1p` and `expm1`, which stay exact near 0.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};

use crate::error::Result;
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::signature::{Parameter, Takes, Timing, parameter};
use crate::functions::{fitted, lists};

const NUMBER: &[Parameter] = &[parameter("x", Takes::Expression, "A number, or lists of numbers.")];

pub(crate) const LOG1P: Definition = Definition {
    name: "log1p",
    timing: Timing::Once,
    parameters: NUMBER,
    about: "ln(1 + x), as float64. It is −∞ at −1, and NaN below that.",
    example: "SELECT log1p(0) AS y;\n-- y: [0.0]",
    build: |_| Ok(Arc::new(OfFloat(f64::ln_1p))),
};

pub(crate) const EXPM1: Definition = Definition {
    name: "expm1",
    timing: Timing::Once,
    parameters: NUMBER,
    about: "exp(x) − 1, as float64. It undoes `log1p`.",
    example: "SELECT round(expm1(log1p(7))) AS y;\n-- y: [7.0]",
    build: |_| Ok(Arc::new(OfFloat(f64::exp_m1))),
};

struct OfFloat(fn(f64) -> f64);

impl Kernel for OfFloat {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        fitted::check_numeric(&arguments[0])?;
        Ok(lists::around(&arguments[0], DataType::Float64))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        lists::map(&arguments[0], &mut |values| {
            let numbers = cast(values, &DataType::Float64)?;
            Ok(Arc::new(numbers.as_primitive::<Float64Type>().unary::<_, Float64Type>(self.0)))
        })
    }
}
