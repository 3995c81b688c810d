//! Arguments that must be text.

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::error::{Error, Result};

pub(super) fn check_text(argument: &DataType) -> Result<()> {
    match argument {
        DataType::Utf8 | DataType::Null => Ok(()),
        other => Err(Error::spec(format!("it takes text, not {other}"))
            .with_help("cast the value, as in x::TEXT")),
    }
}

pub(super) fn texts(argument: &ArrayRef) -> Result<StringArray> {
    Ok(cast(argument, &DataType::Utf8)?.as_string().clone())
}
