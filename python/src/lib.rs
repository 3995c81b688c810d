//! The native half of the `sql_loader` package. It gives NumPy arrays, and knows no framework.

#![warn(clippy::undocumented_unsafe_blocks)]

mod arguments;
mod batch;
mod callback;
mod error;
mod function;
mod import;
mod loader;
mod owned;
mod request;
mod stream;
mod table;
mod transform;
mod value;
mod wait;

use pyo3::prelude::*;
use sql_loader::Setting;

/// Each setting's name, default and help.
#[pyfunction]
fn settings() -> Vec<(&'static str, &'static str, &'static str)> {
    Setting::ALL.iter().map(|setting| (setting.name, setting.default, setting.help)).collect()
}

/// The cores that this process may use, within its container's quota.
#[pyfunction]
fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Arrow's decoders panic on some damaged files. That becomes an exception, so it is not printed
/// too. The extension has its own copy of Rust's runtime, and so no other one is affected.
fn silence_panics() {
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::env::var_os("SQL_LOADER_BACKTRACE").is_some() {
            usual_hook(panic);
        }
    }));
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::callback::{end_callbacks, forget_callbacks};
    #[pymodule_export]
    use super::loader::{Epoch, Loader};
    #[pymodule_export]
    use super::table::Table;
    #[pymodule_export]
    use super::transform::Transform;
    #[pymodule_export]
    use super::{cores, settings};
    use pyo3::prelude::*;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        super::silence_panics();
        Ok(())
    }
}
