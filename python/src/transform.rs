//! A spec that is planned for serving.

use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde_json::json;
use sql_loader::Monitor;

use crate::arguments::{self, Given};
use crate::batch::Layout;
use crate::error::{ClosedError, raise};
use crate::owned::Owned;
use crate::table::Table;
use crate::{request, wait};

#[pyclass(frozen, module = "sql_loader._native")]
pub struct Transform {
    own: Owned<sql_loader::Transform>,
    layout: OnceLock<Layout>,
}

impl Transform {
    fn get(&self) -> PyResult<&sql_loader::Transform> {
        self.own
            .get()
            .ok_or_else(|| ClosedError::new_err("this transform belongs to the parent process"))
    }
}

#[pymethods]
impl Transform {
    #[new]
    fn new(given: Given, input: Option<String>, show: &Bound<PyAny>) -> PyResult<Self> {
        let monitor = Monitor::default();
        let builder = arguments::builder(given, &monitor)?;
        let own = wait::run(&monitor, show, move || builder().transform(input.as_deref()))?;
        Ok(Self { own: Owned::new(own), layout: OnceLock::new() })
    }

    /// `rows` are a list of dicts, a [`Table`], or a path.
    fn apply<'py>(&self, rows: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let (py, own) = (rows.py(), self.get()?);
        let batch = if let Ok(rows) = rows.cast::<PyList>() {
            let request = request::batch_of(&Vec::from_iter(rows), &own.columns())?;
            py.detach(|| own.apply(&request))
        } else if let Ok(table) = rows.cast::<Table>() {
            let table = table.get();
            py.detach(|| own.apply(&table.whole()?))
        } else {
            let path: PathBuf = rows.extract()?;
            py.detach(|| own.apply_file(path))
        };
        let batch = batch.map_err(raise)?;
        let layout = match self.layout.get() {
            Some(layout) => layout,
            None => {
                let layout = Layout::of(py, &batch, own.tensors())?;
                self.layout.get_or_init(|| layout)
            }
        };
        layout.dict(py, batch)
    }

    /// The name and the type of each column that a request needs.
    fn columns(&self) -> PyResult<Vec<(String, String)>> {
        let columns = self.get()?.columns();
        Ok(columns
            .fields()
            .iter()
            .map(|it| (it.name().clone(), it.data_type().to_string()))
            .collect())
    }

    fn tensors(&self) -> PyResult<String> {
        Ok(json!(self.get()?.tensors()).to_string())
    }

    fn take_warnings(&self) -> PyResult<Vec<String>> {
        Ok(self.get()?.monitor().take_warnings())
    }
}
