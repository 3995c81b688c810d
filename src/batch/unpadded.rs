//! A batch of the query's own rows, for a program that writes them to a table.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;

use super::batcher::Batcher;
use super::draft::Draft;
use super::fill::Fill;
use super::tally::Tally;
use super::tensor::Batch;
use crate::error::Result;
use crate::memory::Pool;
use crate::rows::{batch_of, schema_of};

impl Batcher {
    pub fn unpadded_schema(&self) -> SchemaRef {
        schema_of(self.columns.iter().map(|(column, plain)| (column.name.as_str(), plain.clone())))
    }

    /// Its one tensor is an Arrow IPC stream of the first `real` of `rows`, but for the `skipped`.
    pub fn make_unpadded(
        &self,
        rows: &RecordBatch,
        (real, skipped): (usize, &[usize]),
        pool: &Arc<Pool>,
    ) -> Result<(Batch, Tally)> {
        let (mut draft, mut tally) =
            (Draft::new(&self.names, &[], rows.num_rows()), Tally::new(real));
        let schema = self.unpadded_schema();
        let rows = batch_of(&schema, rows.columns().to_vec(), rows.num_rows())?;
        let is_real = |row| Some(row < real && skipped.binary_search(&row).is_err());
        let rows = filter_record_batch(
            &rows,
            &BooleanArray::from_iter((0..rows.num_rows()).map(is_real)),
        )?;
        let mut writer = StreamWriter::try_new(Vec::new(), &schema)?;
        writer.write(&rows)?;
        let bytes = writer.into_inner()?;
        draft.fill(0, &[bytes.len()], Fill::Bytes(Buffer::from_vec(bytes)));
        Ok((draft.finish(real, &mut tally, pool)?, tally))
    }
}
