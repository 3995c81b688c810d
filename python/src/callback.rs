//! Calling Python from the loader's threads, and passing Arrow arrays to and fro.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use sql_loader::arrow::array::ArrayData;
use sql_loader::arrow::datatypes::DataType;
use sql_loader::arrow::error::ArrowError;
use sql_loader::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi};
use sql_loader::{ErrorKind, ForeignFailure};

use crate::error::{DataError, Misuse, Raised};
use crate::import::without_struct_offsets;

/// How long an exit waits for the calls under way.
const EXIT_WAIT: Duration = Duration::from_secs(5);

static CALLS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Runs `job` with the GIL.
pub fn call<T>(job: impl FnOnce(Python) -> PyResult<T>) -> Result<T, ForeignFailure> {
    struct UnderWay;
    impl Drop for UnderWay {
        fn drop(&mut self) {
            CALLS.fetch_sub(1, Ordering::SeqCst);
        }
    }
    CALLS.fetch_add(1, Ordering::SeqCst);
    let _under_way = UnderWay;
    if IS_EXITING.load(Ordering::SeqCst) {
        let message = "Python is exiting".into();
        return Err(ForeignFailure { kind: ErrorKind::Closed, message, help: None, cause: None });
    }
    Python::attach(|py| job(py).map_err(|error| failure(py, error)))
}

fn failure(py: Python, error: PyErr) -> ForeignFailure {
    if error.is_instance_of::<Misuse>(py) {
        let (message, help) =
            error.value(py).getattr("args").and_then(|it| it.extract()).unwrap_or_default();
        let cause = error.cause(py).map(|cause| Box::new(Raised(cause.into_value(py))) as _);
        return ForeignFailure { kind: ErrorKind::Spec, message, help, cause };
    }
    let (message, cause) = (error.to_string(), Box::new(Raised(error.into_value(py))));
    ForeignFailure { kind: ErrorKind::Data, message, help: None, cause: Some(cause) }
}

/// Python ends any thread that asks for the GIL while it shuts down, which Rust cannot survive.
#[pyfunction]
pub fn end_callbacks(py: Python) {
    IS_EXITING.store(true, Ordering::SeqCst);
    let started = Instant::now();
    py.detach(|| {
        while CALLS.load(Ordering::SeqCst) > 0 && started.elapsed() < EXIT_WAIT {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

/// A forked child has none of the threads that were calling.
#[pyfunction]
pub fn forget_callbacks() {
    CALLS.store(0, Ordering::SeqCst);
}

pub fn unreadable(cause: ArrowError) -> PyErr {
    DataError::new_err(cause.to_string())
}

pub type Capsule<'py> = Bound<'py, PyCapsule>;

pub fn export_type<'py>(py: Python<'py>, data_type: &DataType) -> PyResult<Capsule<'py>> {
    let schema = FFI_ArrowSchema::try_from(data_type).map_err(unreadable)?;
    PyCapsule::new_with_value(py, schema, c"arrow_schema")
}

/// As `__arrow_c_array__` gives it.
pub fn export_array<'py>(
    py: Python<'py>,
    data: &ArrayData,
) -> PyResult<(Capsule<'py>, Capsule<'py>)> {
    let array = PyCapsule::new_with_value(py, FFI_ArrowArray::new(data), c"arrow_array")?;
    Ok((export_type(py, data.data_type())?, array))
}

pub fn import_schema<'a>(capsule: &'a Capsule) -> PyResult<&'a FFI_ArrowSchema> {
    let schema = capsule.pointer_checked(Some(c"arrow_schema"))?;
    // SAFETY: by Arrow's protocol, a capsule of this name holds a valid schema for as long as it
    // lives, and the reference lives no longer.
    Ok(unsafe { schema.cast().as_ref() })
}

pub fn import_array((schema, array): &(Capsule, Capsule)) -> PyResult<ArrayData> {
    let (schema, array) = (import_schema(schema)?, array.pointer_checked(Some(c"arrow_array"))?);
    // SAFETY: by Arrow's protocol, a capsule of this name holds a valid array of that schema.
    // `from_raw` moves it out and leaves a released one, which the capsule's destructor skips.
    let data = unsafe { from_ffi(FFI_ArrowArray::from_raw(array.as_ptr().cast()), schema) };
    data.and_then(without_struct_offsets).map_err(unreadable)
}
