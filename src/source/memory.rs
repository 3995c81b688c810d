//! Record batches of the caller's own. Their memory is the caller's too.

use std::hash::Hasher;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::StreamWriter;
use xxhash_rust::xxh3::Xxh3;

use super::chunk::Batches;
use super::partitioning::Partitioning;
use super::table::{RowFilter, Scan, Table};
use super::tensor::{shaped_batch, shaped_schema};
use crate::error::Result;
use crate::memory::show_bytes;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, batch_bytes, batch_of, plain_schema};
use crate::task::CancelToken;

#[derive(Debug)]
pub(crate) struct MemoryTable {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
}

impl MemoryTable {
    pub fn new(schema: &Schema, batches: Vec<RecordBatch>) -> Result<Self> {
        Ok(Self { schema: plain_schema(&shaped_schema(schema)?)?, batches })
    }

    fn bytes(&self) -> u64 {
        self.batches.iter().map(|batch| batch_bytes(batch) as u64).sum()
    }

    fn chunks(&self) -> impl Iterator<Item = RecordBatch> {
        self.batches.iter().flat_map(|batch| {
            let rows = batch.num_rows();
            let step = (CHUNK_BYTES * rows / batch_bytes(batch).max(1)).clamp(1, CHUNK_ROWS);
            (0..rows).step_by(step).map(move |start| batch.slice(start, step.min(rows - start)))
        })
    }
}

impl Table for MemoryTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn rows(&self) -> Option<u64> {
        Some(self.batches.iter().map(|batch| batch.num_rows() as u64).sum())
    }

    fn scan(
        &self,
        columns: &[usize],
        _: RowFilter,
        partitioning: Partitioning,
    ) -> Result<Box<dyn Scan>> {
        let (mut partitions, mut filled) = (Vec::<Vec<RecordBatch>>::new(), 0);
        for chunk in self.chunks() {
            match partitions.last_mut() {
                Some(last) if filled < partitioning.bytes() => last.push(chunk.project(columns)?),
                _ => {
                    partitions.push(vec![chunk.project(columns)?]);
                    filled = 0;
                }
            }
            filled += batch_bytes(&chunk);
        }
        Ok(Box::new(MemoryScan { partitions, bytes: self.bytes() }))
    }

    fn describe(&self) -> Vec<String> {
        vec![format!("{} in memory", show_bytes(self.bytes()))]
    }

    /// A hash of the contents.
    fn version(&self) -> Result<Option<String>> {
        let mut writer = StreamWriter::try_new(HashWriter(Xxh3::new()), &self.schema)?;
        for chunk in self.chunks() {
            let chunk = shaped_batch(chunk)?;
            writer.write(&batch_of(&self.schema, chunk.columns().to_vec(), chunk.num_rows())?)?;
        }
        Ok(Some(writer.into_inner()?.0.finish().to_string()))
    }
}

struct HashWriter(Xxh3);

impl std::io::Write for HashWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct MemoryScan {
    partitions: Vec<Vec<RecordBatch>>,
    bytes: u64,
}

impl Scan for MemoryScan {
    fn partitions(&self) -> usize {
        self.partitions.len()
    }

    fn estimated_bytes(&self) -> u64 {
        self.bytes
    }

    fn open(&self, partition: usize, _: &CancelToken) -> Result<Batches> {
        Ok(Box::new(self.partitions[partition].clone().into_iter().map(shaped_batch)))
    }
}
