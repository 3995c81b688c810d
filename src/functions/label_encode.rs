//! `label_encode`: class numbers, in sorted order.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::definition::Definition;
use super::fitted::{self, FitMethod, FittedState};
use super::kernel::{Kernel, Need};
use super::signature::{Takes, Timing, parameter};
use super::{keys, lists};
use crate::error::{Error, Result};

pub(super) const DEFINITION: Definition = Definition {
    name: "label_encode",
    timing: Timing::Fitted,
    parameters: &[parameter("x", Takes::Expression, "A value, or lists of values."), fitted::NAME],
    about: "An int64 class number for each value: 0, 1, … in sorted order, which for text is that of \
            its UTF-8 bytes. An unseen value is an error, and a null stays null.",
    example: "SELECT label_encode(pet) AS label
FROM (VALUES ('dog'), ('cat'), ('eel'), ('dog')) t(pet);
-- label: [1, 0, 2, 1]",
    build: |site| Ok(Arc::new(LabelEncode(FittedState::of(site, FitMethod::LabelEncode)?))),
};

struct LabelEncode(Arc<FittedState>);

impl Kernel for LabelEncode {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        fitted::id_type(&arguments[0])
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        lists::map(&arguments[0], &mut |values| {
            let (ids, nulls) = self.0.ids(values, -1)?;
            let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
            match (0..ids.len()).find(|&row| ids[row] < 0 && is_valid(row)) {
                Some(row) => Err(Error::data(format!(
                    "{} is not among the labels that \"{}\" was fitted on",
                    keys::show(values, row),
                    self.0.name
                ))
                .with_help(
                    "filter such rows out, or use categorify, which has an id for unseen values",
                )),
                None => Ok(fitted::id_array(ids, nulls)),
            }
        })
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Fitted(Arc::clone(&self.0)))
    }
}
