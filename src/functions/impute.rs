//! `impute`: a typical value in place of a missing one.

use std::sync::Arc;

use arrow::array::{ArrayRef, Scalar};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;

use super::definition::Definition;
use super::fitted::{self, FitMethod, FittedState, Learned};
use super::kernel::{Kernel, Need};
use super::keys::{self, KeyType};
use super::lists;
use super::loadable::not_ready;
use super::signature::{Takes, Timing, parameter};
use crate::error::Result;

pub(super) const DEFINITION: Definition = Definition {
    name: "impute",
    timing: Timing::Fitted,
    parameters: &[
        parameter("x", Takes::Expression, "A value, or lists of values."),
        parameter(
            "with",
            Takes::Default("'median'"),
            "`median` or `mean`, of the finite numbers; or `mode`, the commonest value and the least of those that tie.",
        ),
        fitted::NAME,
    ],
    about: "x, with what was learned in place of each null and NaN.\n\n`mode` keeps the type, which may be \
            text. The others give float32 for float32, and else float64. The median is exact. If \
            there was nothing to learn from, x stays as it is.",
    example: "SELECT impute(age) AS age FROM (VALUES (20), (NULL), (90), (30)) t(age);\n-- age: [20.0, 30.0, 90.0, 30.0]",
    build: |site| {
        let methods =
            [("median", FitMethod::Median), ("mean", FitMethod::Mean), ("mode", FitMethod::Mode)];
        let method = site.choice("with", &methods)?;
        Ok(Arc::new(Impute(FittedState::of(site, method)?, method)))
    },
};

struct Impute(Arc<FittedState>, FitMethod);

impl Kernel for Impute {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        if self.1 != FitMethod::Mode {
            return fitted::float_type(&arguments[0]).map_err(|error| {
                error.with_help("cast the value to a number, or pass with => 'mode'")
            });
        }
        let leaf = lists::leaf_type(&arguments[0]);
        KeyType::of(leaf).map(|_| lists::around(&arguments[0], leaf.clone()))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let typical = match self.0.learned()? {
            Learned::Boundaries(median) => median.first().copied(),
            Learned::Moments { count, mean, .. } => (*count > 0).then_some(*mean),
            _ => return self.with_mode(&arguments[0]),
        };
        fitted::map_floats(&arguments[0], |number| {
            number.filter(|it| !it.is_nan()).or(typical).or(number)
        })
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Fitted(Arc::clone(&self.0)))
    }
}

impl Impute {
    fn with_mode(&self, values: &ArrayRef) -> Result<ArrayRef> {
        let mode = self.0.commonest.get().ok_or_else(not_ready)?;
        lists::map(values, &mut |values| {
            if mode.is_empty() || values.data_type().is_null() {
                return Ok(Arc::clone(values));
            }
            let mode = cast_with_options(
                mode,
                values.data_type(),
                &CastOptions { safe: false, ..Default::default() },
            )?;
            Ok(zip(&keys::is_present(values)?, values, &Scalar::new(mode))?)
        })
    }
}
