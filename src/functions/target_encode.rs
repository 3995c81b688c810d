//! `target_encode`: a value as the mean label of its rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{DataType, Float64Type, Int64Type};

use super::definition::Definition;
use super::fitted::{self, FitMethod, FittedState, Learned, smoothed};
use super::kernel::{Kernel, Need};
use super::keys::KeyType;
use super::loadable::not_ready;
use super::signature::{Takes, Timing, parameter};
use crate::error::{Error, Result};

pub(super) const DEFINITION: Definition = Definition {
    name: "target_encode",
    timing: Timing::Fitted,
    parameters: &[
        parameter("x", Takes::Expression, "A value. Null counts as one."),
        parameter(
            "y",
            Takes::Expression,
            "The label, a number or a boolean. Null, NaN and infinities are not learned from.",
        ),
        parameter(
            "folds",
            Takes::Default("5"),
            "How many folds the rows are drawn into, once from the seed.",
        ),
        parameter(
            "smoothing",
            Takes::Default("20"),
            "How many rows' worth of the mean of all labels each value starts with.",
        ),
        parameter(
            "fold",
            Takes::MaybeExpression,
            "Each row's fold, in place of a draw: `user_id % 5` keeps a user's rows together.",
        ),
        fitted::NAME,
    ],
    about: "The float64 (sum + smoothing × mean) / (count + smoothing), from the labels of the rows that have x, and the mean of all labels.\n\n\
            While it learns, a row's sum and count are those of the other folds, so its own label is not in them. Each call then \
            stores the rows once more, as a window does. Once loaded it goes by all the rows of training, reads no label, and gives \
            the mean for an unseen value.",
    example: "SELECT target_encode(city, y, smoothing => 1, fold => id) AS city
FROM (VALUES (0, 'Oslo', 1), (1, 'Oslo', 0), (2, 'Lima', 1), (3, 'Bern', 0)) t(id, city, y);
-- city: [0.25, 0.75, 0.5, 0.5]",
    build: |site| {
        let (folds, smoothing) =
            (site.count("folds", 2..=1 << 32)?, site.number("smoothing", 0.0..=1e15)?);
        let draws = !site.is_given("fold") && !site.shared.loads_targets();
        let state = FittedState::of(site, FitMethod::TargetEncode { smoothing })?;
        Ok(Arc::new(TargetEncode {
            state,
            folds,
            smoothing,
            draws,
            is_loaded: site.shared.loads_targets(),
        }))
    },
};

struct TargetEncode {
    state: Arc<FittedState>,
    folds: u64,
    smoothing: f64,
    draws: bool,
    is_loaded: bool,
}

impl Kernel for TargetEncode {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        if arguments.iter().any(DataType::is_nested) {
            return Err(Error::spec("it takes one value and one label for each row")
                .with_help("unnest the list first"));
        }
        KeyType::of(&arguments[0])?;
        arguments.get(1).map_or(Ok(()), fitted::check_numeric).map(|()| DataType::Float64)
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let &Learned::Targets { mean, nulls, .. } = self.state.learned()? else {
            return Err(not_ready());
        };
        let encoded = |count, sum| smoothed(count, sum, mean, self.smoothing);
        Ok(Arc::new(match arguments {
            [values] if self.is_loaded => {
                let (bits, is_valid) = self.state.ids(values, mean.to_bits() as i64)?;
                let number = |(row, bits): (usize, i64)| match is_valid
                    .as_ref()
                    .is_none_or(|it| it.is_valid(row))
                {
                    true => f64::from_bits(bits as u64),
                    false => encoded(nulls.0, nulls.1),
                };
                Float64Array::from_iter_values(bits.into_iter().enumerate().map(number))
            }
            // The plan has put the totals of the other folds in place of the arguments.
            [sums, counts] => {
                let rows = sums
                    .as_primitive::<Float64Type>()
                    .iter()
                    .zip(counts.as_primitive::<Int64Type>().values());
                Float64Array::from_iter_values(
                    rows.map(|(sum, &count)| encoded(count as u64, sum.unwrap_or(0.0))),
                )
            }
            _ => return Err(not_ready()),
        }))
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Fitted(Arc::clone(&self.state)))
    }

    fn draws(&self) -> bool {
        self.draws
    }

    fn folds(&self) -> Option<u64> {
        Some(self.folds)
    }
}
