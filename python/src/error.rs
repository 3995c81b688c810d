//! The crate's errors as the package's exceptions.

use std::fmt;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use sql_loader::{Error, ErrorKind};

pyo3::import_exception!(sql_loader._errors, SpecError);
pyo3::import_exception!(sql_loader._errors, SettingError);
pyo3::import_exception!(sql_loader._errors, DataError);
pyo3::import_exception!(sql_loader._errors, MemoryLimitError);
pyo3::import_exception!(sql_loader._errors, StorageError);
pyo3::import_exception!(sql_loader._errors, StateError);
pyo3::import_exception!(sql_loader._errors, ClosedError);
pyo3::import_exception!(sql_loader._errors, InternalError);
pyo3::import_exception!(sql_loader._errors, Misuse);

/// An exception of the caller's code. It can be shown without the GIL.
pub struct Raised(pub Py<PyBaseException>);

impl fmt::Debug for Raised {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a Python exception")
    }
}

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Raised {}

/// An exception of the caller's own code becomes its `__cause__`.
pub fn raise(error: Error) -> PyErr {
    let mut causes = std::iter::successors(std::error::Error::source(&error), |it| it.source());
    let raised = of_kind(&error);
    if let Some(Raised(cause)) = causes.find_map(|cause| cause.downcast_ref()) {
        Python::attach(|py| {
            raised.set_cause(py, Some(PyErr::from_value(cause.bind(py).clone().into_any())))
        });
    }
    raised
}

fn of_kind(error: &Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Spec => SpecError::new_err(message),
        ErrorKind::Setting => SettingError::new_err(message),
        ErrorKind::Data => DataError::new_err(message),
        ErrorKind::Memory => MemoryLimitError::new_err(message),
        ErrorKind::Io => StorageError::new_err(message),
        ErrorKind::State => StateError::new_err(message),
        ErrorKind::Closed => ClosedError::new_err(message),
        _ => InternalError::new_err(message),
    }
}
