//! Python's values as parameters and settings.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use sql_loader::Value;

use crate::error::SettingError;

const MAX_DEPTH: usize = 32;

/// `name` is for the message.
pub fn value_of(name: &str, object: &Bound<PyAny>) -> PyResult<Value> {
    convert(name, object, 0)
}

fn convert(name: &str, object: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
    let wrong = |problem: &str| SettingError::new_err(format!("{name} {problem}"));
    let inner = |item: &Bound<PyAny>| convert(name, item, depth + 1);
    if depth > MAX_DEPTH {
        return Err(wrong(&format!("is nested more than {MAX_DEPTH} deep")));
    }
    Ok(if object.is_none() {
        Value::Null
    } else if object.is_instance_of::<PyBool>() {
        Value::Bool(object.extract()?)
    } else if object.is_instance_of::<PyInt>() {
        Value::Int(object.extract().map_err(|_| wrong("is too large a number"))?)
    } else if object.is_instance_of::<PyFloat>() {
        Value::Float(object.extract()?)
    } else if object.is_instance_of::<PyString>() {
        Value::Text(object.extract().map_err(|_| wrong("is not valid Unicode"))?)
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        Value::List(object.try_iter()?.map(|item| inner(&item?)).collect::<PyResult<_>>()?)
    } else if let Ok(fields) = object.cast::<PyDict>() {
        let field = |(key, item): (Bound<PyAny>, Bound<PyAny>)| {
            Ok((key.extract().map_err(|_| wrong("has a key that is not text"))?, inner(&item)?))
        };
        Value::Struct(fields.copy()?.iter().map(field).collect::<PyResult<_>>()?)
    } else if object.hasattr("__fspath__")? {
        let path = object.extract::<PathBuf>()?.into_os_string().into_string();
        Value::Text(path.map_err(|_| wrong("is not valid Unicode"))?)
    } else if object.hasattr("isoformat")? {
        // As text, a date or time takes the type that its use in the spec asks for.
        inner(&object.call_method0("isoformat")?)?
    } else if object.hasattr("tolist")? && !is_numpy_time(object) {
        inner(&object.call_method0("tolist")?)?
    } else {
        return Err(wrong(&format!(
            "cannot be of type {}\nhelp: pass None, a bool, number, str, path or date, or a list or dict of those",
            object.get_type().name()?
        )));
    })
}

/// NumPy's `tolist` turns nanosecond times into bare numbers.
fn is_numpy_time(object: &Bound<PyAny>) -> bool {
    let kind = object.getattr("dtype").and_then(|dtype| dtype.getattr("kind")?.extract::<char>());
    matches!(kind, Ok('m' | 'M'))
}
