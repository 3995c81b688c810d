//! What the functions that take a file's bytes share.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;

use crate::error::{Error, ErrorKind, Result};
use crate::functions::signature::{Parameter, Takes, parameter};
use crate::functions::{keys, lists};
use crate::rows::batch_of;

pub(super) const ID: Parameter = parameter(
    "id",
    Takes::MaybeExpression,
    "What an error calls the row. Default: the table's `path`, `file_name`, `url`, `id` or `key` column. With none, the error gives the MD5 of the bytes.",
);

pub(super) fn check_bytes(argument: &DataType) -> Result<()> {
    match lists::leaf_type(argument) {
        DataType::Binary | DataType::FixedSizeBinary(_) | DataType::Null => Ok(()),
        leaf => Err(Error::spec(format!("it takes a file's bytes, not {leaf}")).with_help(
            "read files with read_files('folder'), or take a struct's field, as in image.bytes",
        )),
    }
}

/// For each file inside any lists, the row that it is in.
pub(super) fn rows_of_files(files: &ArrayRef) -> Result<Vec<usize>> {
    let mut rows = Vec::new();
    for row in 0..files.len() {
        rows.extend(std::iter::repeat_n(row, lists::leaves(&files.slice(row, 1))?.len()));
    }
    Ok(rows)
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("it cannot be decoded: {cause}"))
}

/// Runs a decoder of another crate, some of which panic on damaged input.
pub(super) fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    let decoded = catch_unwind(AssertUnwindSafe(decode));
    decoded.unwrap_or_else(|_| Err(Error::data("its contents contradict each other")))
}

/// Says which file `error` is of. `kind` is `image` or `audio`.
pub(super) fn in_file(
    error: Error,
    kind: &str,
    file: &[u8],
    id: Option<(&ArrayRef, usize)>,
) -> Error {
    let name = match id.filter(|(ids, row)| ids.is_valid(*row)) {
        Some((ids, row)) => keys::show(ids, row),
        None => format!("whose md5 is '{}'", md5(file).unwrap_or_default()),
    };
    let error = error.within(format_args!("the {kind} {name}"));
    match error.kind() {
        ErrorKind::Data if error.help().is_none() => error.with_help(format!(
            "mend it, leave such rows out with WHERE {kind}_info(…).ok or, if the call is late, set on_error to skip"
        )),
        _ => error,
    }
}

/// As SQL's `md5` gives it, so that the user can find the row.
fn md5(bytes: &[u8]) -> Option<String> {
    use datafusion::common::{DFSchema, ScalarValue};
    use datafusion::logical_expr::{execution_props::ExecutionProps, lit};
    let call = datafusion::functions::crypto::md5()
        .call(vec![lit(ScalarValue::Binary(Some(bytes.into())))]);
    let call =
        crate::query::Exprs::compile(&[call], &DFSchema::empty(), &ExecutionProps::new()).ok()?;
    let one_row = batch_of(DFSchema::empty().inner(), Vec::new(), 1).ok()?;
    arrow::util::display::array_value_to_string(&call.columns(&one_row, 0..).ok()?[0], 0).ok()
}
