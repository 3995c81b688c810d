//! What a loader and a transform are both made from.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyString;
use sql_loader::{Builder, Monitor};

use crate::function::Function;
use crate::stream;
use crate::table::Table;
use crate::value::value_of;

type Named<'py> = Vec<(String, Bound<'py, PyAny>)>;

/// The spec, which is SQL if it is a `str` and otherwise a path; then parameters, settings, their
/// defaults, tables and functions. A table is a [`Table`], a path, or a stream's source and
/// version.
pub type Given<'py> =
    (Bound<'py, PyAny>, Named<'py>, Named<'py>, Named<'py>, Named<'py>, Named<'py>);

/// What it gives takes in the tables, which needs no GIL.
pub fn builder(
    (spec, params, settings, defaults, tables, functions): Given,
    monitor: &Monitor,
) -> PyResult<impl FnOnce() -> Builder + Send + use<>> {
    let mut builder = sql_loader::Loader::builder().monitor(monitor);
    builder = match spec.cast::<PyString>() {
        Ok(sql) => builder.spec(sql.to_str()?),
        Err(_) => builder.spec_file(spec.extract::<PathBuf>()?),
    };
    for (name, value) in params {
        builder = builder.param(&name, value_of(&format!("the parameter {name:?}"), &value)?);
    }
    for (name, value) in settings {
        builder = builder.set(&name, value_of(&name, &value)?);
    }
    for (name, value) in defaults {
        builder = builder.set_default(&name, value_of(&name, &value)?);
    }
    for (name, function) in functions {
        builder = builder.foreign_function(&name, Arc::new(Function::new(&function)?));
    }
    let mut in_memory = Vec::new();
    for (name, table) in tables {
        if let Ok(table) = table.cast::<Table>() {
            in_memory.push((name, table.get().rows()));
        } else if let Ok(path) = table.cast::<PyString>() {
            builder = builder.table_path(&name, path.to_str()?);
        } else {
            let (source, version): (Bound<PyAny>, String) = table.extract()?;
            builder = builder.table_provider(&name, stream::provider(&source)?, version);
        }
    }
    Ok(move || {
        let add =
            |builder: sql_loader::Builder, (name, rows): (String, _)| builder.table(&name, rows);
        in_memory.into_iter().fold(builder, add)
    })
}
