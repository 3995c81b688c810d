//! The crate's errors as the package's exceptions.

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

pub fn raise(error: Error) -> PyErr {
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
