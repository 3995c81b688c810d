//! `len`, which takes text and lists alike.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::DataType;

use super::text::{check_text, texts};
use crate::error::Result;
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::signature::{Takes, Timing, parameter};

pub(crate) const DEFINITION: Definition = Definition {
    name: "len",
    timing: Timing::Once,
    parameters: &[parameter("x", Takes::Expression, "Text, a list or a map.")],
    about: "How many characters or items it has.",
    example: "SELECT len('añb') + len([{a: 1}]) AS n;\n-- n: [4]",
    build: |_| Ok(Arc::new(Length)),
};

struct Length;

fn has_items(data_type: &DataType) -> bool {
    data_type.is_list() || matches!(data_type, DataType::Map(..))
}

impl Kernel for Length {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        if !has_items(&arguments[0]) {
            check_text(&arguments[0])?;
        }
        Ok(DataType::Int64)
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        if has_items(arguments[0].data_type()) {
            return Ok(cast(&length(&arguments[0])?, &DataType::Int64)?);
        }
        let texts = texts(&arguments[0])?;
        let counts = texts.iter().map(|text| Some(text?.chars().count() as i64));
        Ok(Arc::new(Int64Array::from_iter(counts)))
    }
}
