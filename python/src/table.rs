//! A table of the caller's, taken through the Arrow C stream interface.

use std::io::Cursor;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyType};
use sql_loader::arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use sql_loader::arrow::compute::concat_batches;
use sql_loader::arrow::datatypes::SchemaRef;
use sql_loader::arrow::error::ArrowError;
use sql_loader::arrow::ipc::reader::StreamReader;
use sql_loader::arrow::ipc::writer::StreamWriter;

use crate::callback::unreadable;
use crate::import::Stream;

/// A stream can be read only once, so its batches are kept, with no copy.
#[pyclass(frozen, module = "sql_loader._native")]
pub struct Table {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
}

impl Table {
    fn drain(py: Python, mut rows: impl RecordBatchReader + Send) -> PyResult<Self> {
        let mut batches = Vec::new();
        // The producer may need the GIL on threads of its own.
        while let Some(batch) = py.detach(|| rows.next()) {
            py.check_signals()?;
            batches.push(batch.map_err(unreadable)?);
        }
        Ok(Self { schema: rows.schema(), batches })
    }

    pub fn rows(&self) -> impl RecordBatchReader + Send + use<> {
        RecordBatchIterator::new(self.batches.clone().into_iter().map(Ok), self.schema.clone())
    }

    pub fn whole(&self) -> Result<RecordBatch, ArrowError> {
        concat_batches(&self.schema, &self.batches)
    }

    fn to_ipc(&self) -> Result<Vec<u8>, ArrowError> {
        let mut writer = StreamWriter::try_new(Vec::new(), &self.schema)?;
        self.batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.into_inner()
    }
}

#[pymethods]
impl Table {
    /// From what `__arrow_c_stream__` gave, or from the bytes of a pickle.
    #[new]
    fn new(source: &Bound<PyAny>) -> PyResult<Self> {
        let py = source.py();
        if let Ok(ipc) = source.cast::<PyBytes>() {
            let rows = StreamReader::try_new(Cursor::new(ipc.as_bytes()), None);
            return Self::drain(py, rows.map_err(unreadable)?);
        }
        Self::drain(py, Stream::take(source.cast::<PyCapsule>()?)?.map_err(unreadable)?)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyType>, (Vec<u8>,))> {
        Ok((py.get_type::<Self>(), (py.detach(|| self.to_ipc()).map_err(unreadable)?,)))
    }
}
