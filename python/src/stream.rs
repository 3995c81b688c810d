//! A table that a callable gives as a stream, through its `Source` of `_streams.py`.

use std::sync::Arc;

use pyo3::prelude::*;
use sql_loader::ForeignFailure;
use sql_loader::arrow::array::RecordBatch;
use sql_loader::arrow::datatypes::{Schema, SchemaRef};
use sql_loader::datafusion::catalog::TableProvider;
use sql_loader::datafusion::catalog::streaming::StreamingTable;
use sql_loader::datafusion::error::DataFusionError;
use sql_loader::datafusion::execution::{SendableRecordBatchStream, TaskContext};
use sql_loader::datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use sql_loader::datafusion::physical_plan::streaming::PartitionStream;

use crate::callback::{self, import_array, import_schema, unreadable};
use crate::error::raise;
use crate::import::as_batch;

#[derive(Debug)]
struct Source {
    object: Py<PyAny>,
    schema: SchemaRef,
}

pub fn provider(object: &Bound<PyAny>) -> PyResult<Arc<dyn TableProvider>> {
    let schema = Schema::try_from(import_schema(object.call_method0("schema")?.cast()?)?);
    let schema = Arc::new(schema.map_err(unreadable)?);
    let source = Source { object: object.clone().unbind(), schema: Arc::clone(&schema) };
    let table = StreamingTable::try_new(schema, vec![Arc::new(source)]);
    Ok(Arc::new(table.map_err(|error| raise(error.into()))?))
}

fn next_batch(
    batches: &Py<PyAny>,
    schema: &SchemaRef,
) -> Result<Option<RecordBatch>, ForeignFailure> {
    callback::call(|py| {
        let Some(batch) = batches.bind(py).try_iter()?.next().transpose()? else { return Ok(None) };
        as_batch(import_array(&batch.extract()?)?, schema).map(Some).map_err(unreadable)
    })
}

impl PartitionStream for Source {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// It blocks, which is as it should be: one of the loader's own threads polls it.
    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = Arc::clone(&self.schema);
        let mut opened = Some(callback::call(|py| self.object.call_method0(py, "batches")));
        let mut next = move || {
            let batches = opened.take().transpose()?;
            let batch = batches.as_ref().map_or(Ok(None), |it| next_batch(it, &schema))?;
            opened = batches.map(Ok);
            Ok(batch)
        };
        let failed =
            |failure: ForeignFailure| DataFusionError::from(sql_loader::Error::from(failure));
        let batches = std::iter::from_fn(move || next().map_err(failed).transpose());
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.schema),
            futures::stream::iter(batches),
        ))
    }
}
