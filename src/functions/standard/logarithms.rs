//! `log1p` and `expm1`, which stay exact near 0.

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type};

use crate::error::Result;
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::signature::{Parameter, Takes, Timing, parameter};
use crate::functions::{fitted, lists};

const COUNTS: u32 = 4096;
const NUMBER: &[Parameter] = &[parameter("x", Takes::Expression, "A number, or lists of numbers.")];

pub(crate) const LOG1P: Definition = Definition {
    name: "log1p",
    timing: Timing::Once,
    parameters: NUMBER,
    about: "ln(1 + x), as float64. It is −∞ at −1, and NaN below that.",
    example: "SELECT log1p(0) AS y;\n-- y: [0.0]",
    build: |_| Ok(Arc::new(OfFloat::new(f64::ln_1p))),
};

pub(crate) const EXPM1: Definition = Definition {
    name: "expm1",
    timing: Timing::Once,
    parameters: NUMBER,
    about: "exp(x) − 1, as float64. It undoes `log1p`.",
    example: "SELECT round(expm1(log1p(7))) AS y;\n-- y: [7.0]",
    build: |_| Ok(Arc::new(OfFloat::new(f64::exp_m1))),
};

struct OfFloat {
    function: fn(f64) -> f64,
    /// Its results for the counts from 0, which are most of what it is given.
    of_counts: OnceLock<Vec<f64>>,
}

impl OfFloat {
    fn new(function: fn(f64) -> f64) -> Self {
        Self { function, of_counts: OnceLock::new() }
    }
}

impl Kernel for OfFloat {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        fitted::check_numeric(&arguments[0])?;
        Ok(lists::around(&arguments[0], DataType::Float64))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let of_counts = &self
            .of_counts
            .get_or_init(|| (0..COUNTS).map(f64::from).map(self.function).collect())[..];
        lists::map(&arguments[0], &mut |values| {
            let of_count = |count: i64| {
                let known = usize::try_from(count).ok().and_then(|count| of_counts.get(count));
                known.copied().unwrap_or_else(|| (self.function)(count as f64))
            };
            if let Some(counts) = values.as_primitive_opt::<Int64Type>() {
                return Ok(Arc::new(counts.unary::<_, Float64Type>(of_count)));
            } else if let Some(counts) = values.as_primitive_opt::<Int32Type>() {
                return Ok(Arc::new(counts.unary::<_, Float64Type>(|it| of_count(it.into()))));
            }
            let numbers = cast(values, &DataType::Float64)?;
            let results = numbers.as_primitive::<Float64Type>().unary::<_, Float64Type>(|number| {
                let count = number as u32;
                // By their bits, since the result for -0.0 has its sign.
                match of_counts.get(count as usize) {
                    Some(&result) if f64::from(count).to_bits() == number.to_bits() => result,
                    _ => (self.function)(number),
                }
            });
            Ok(Arc::new(results))
        })
    }
}
