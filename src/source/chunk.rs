//! Cutting batches to size.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, MutableArrayData, RecordBatch, RecordBatchOptions, make_array,
};
use arrow::datatypes::{Fields, SchemaRef};
use arrow::error::ArrowError;

use crate::error::Result;
use crate::rows::{CHUNK_BYTES, decoded_batch_bytes};

/// Takes the next batch of bounded size from `batch`, whose first `done` rows are already taken.
pub(super) fn next_chunk(
    batch: &RecordBatch,
    done: usize,
    most_rows: usize,
) -> Result<RecordBatch, ArrowError> {
    let mut rows = (batch.num_rows() - done).min(most_rows);
    while rows > 1 && decoded_batch_bytes(batch, done..done + rows) > 2 * CHUNK_BYTES {
        rows /= 2;
    }
    if rows == batch.num_rows() {
        return Ok(batch.clone());
    }
    let columns = batch.columns().iter().map(|column| copy(column, done..done + rows));
    with_rows(batch.schema(), columns.collect::<Result<_, _>>()?, rows)
}

/// A slice would keep the whole array alive.
fn copy(array: &ArrayRef, rows: Range<usize>) -> Result<ArrayRef, ArrowError> {
    let data = array.to_data();
    let mut copy = MutableArrayData::new(vec![&data], false, rows.len());
    copy.try_extend(0, rows.start, rows.end)?;
    Ok(make_array(copy.freeze()))
}

pub(super) fn with_column(
    batch: &RecordBatch,
    name: &str,
    column: ArrayRef,
) -> Result<RecordBatch, ArrowError> {
    let field = Arc::new(arrow::datatypes::Field::new(name, column.data_type().clone(), true));
    let fields: Fields = batch.schema_ref().fields().iter().cloned().chain([field]).collect();
    let schema = Arc::new(arrow::datatypes::Schema::new(fields));
    with_rows(schema, [batch.columns(), &[column]].concat(), batch.num_rows())
}

/// A batch that knows its length even with no columns.
pub(super) fn with_rows(
    schema: SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch, ArrowError> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema, columns, &options)
}

/// The batches that `next` gives, up to its first error.
pub(super) fn until_error(
    next: impl FnMut() -> Result<Option<RecordBatch>> + Send,
) -> impl Iterator<Item = Result<RecordBatch>> + Send {
    let mut next = Some(next);
    std::iter::from_fn(move || {
        let batch = next.as_mut()?().transpose();
        if !matches!(batch, Some(Ok(_))) {
            next = None;
        }
        batch
    })
}

/// Rows in order, up to the first error.
pub(crate) type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;
