//! Functions in another language, such as the `functions` of the Python package.

use std::error::Error as Cause;
use std::fmt::{self, Debug};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use crate::error::{Error, ErrorKind};

/// What the Python package gives [`Builder::foreign_function`](crate::Builder::foreign_function).
#[doc(hidden)]
pub trait ForeignFunction: Debug + Send + Sync {
    fn is_late(&self) -> bool;

    /// Whether it takes a seed.
    fn draws(&self) -> bool;

    /// What a cache knows it by, beside its name.
    fn version(&self) -> Option<&str>;

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType, ForeignFailure>;

    /// The result is to have a value of the type `returns` for each row.
    fn call(
        &self,
        arguments: &[ArrayRef],
        returns: &DataType,
        seed: Option<u64>,
    ) -> Result<ArrayRef, ForeignFailure>;
}

#[doc(hidden)]
#[derive(Debug)]
pub struct ForeignFailure {
    /// `Data` if it failed on its rows.
    pub kind: ErrorKind,
    pub message: String,
    pub help: Option<String>,
    /// The caller's own exception, which the error's chain of sources leads to.
    pub cause: Option<Box<dyn Cause + Send + Sync>>,
}

impl fmt::Display for ForeignFailure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Cause for ForeignFailure {
    fn source(&self) -> Option<&(dyn Cause + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

impl ForeignFailure {
    /// Whether `error` is that of such a function, on its rows.
    pub(crate) fn is_behind(error: &Error) -> bool {
        error.kind() == ErrorKind::Data && error.source().is_some_and(|it| it.is::<Self>())
    }
}

impl From<ForeignFailure> for Error {
    fn from(mut failure: ForeignFailure) -> Self {
        let error = Self::new(failure.kind, std::mem::take(&mut failure.message));
        failure.help.take().into_iter().fold(error, Self::with_help).caused_by(Box::new(failure))
    }
}
