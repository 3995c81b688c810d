//! Rows as partitions that can each be run alone.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

use super::row_wise::RowWise;
use crate::error::{Error, Result};
use crate::rows::{
    CHUNK_BYTES, CHUNK_ROWS, batch_bytes, batch_of, chunk_ranges, nullable, row_bytes,
};
use crate::task::TaskContext;
use crate::wire;

/// Takes the record batches of a partition, in order.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(RecordBatch) -> Flow;

/// Whether rows are to go on coming. It is a `Result` only so that `?` passes a halt up.
pub(crate) type Flow = Result<(), Halt>;

/// Takes a relation that is about to be read whole, and gives the same chunks: from the cache, if
/// keeping them there pays.
pub(crate) type Reuse<'a> = &'a dyn Fn(Relation) -> Result<Relation>;

pub(crate) enum Halt {
    /// The sink has all the rows that it wants.
    Enough,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// For whoever owns the sink, to whom an early end is no failure.
pub(crate) fn settle(flow: Flow) -> Result<()> {
    match flow {
        Ok(()) | Err(Halt::Enough) => Ok(()),
        Err(Halt::Failed(error)) => Err(error),
    }
}

/// A plain value, so that a stage can hold it. It must give the same rows each time that it runs.
#[typetag::serde]
pub(crate) trait Operator: Send + Sync {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow;
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Relation {
    #[serde(with = "wire::schema")]
    pub schema: SchemaRef,
    pub partitions: usize,
    /// A guess, to choose the small side of a join.
    pub estimated_bytes: u64,
    /// The footprint of the join tables that stay in memory for as long as this relation lives.
    pub pinned_bytes: usize,
    /// For a snapshot: the bytes that hold each column's whole numbers, where that is known.
    pub widths: Vec<u8>,
    /// No operator passes this on by itself, so it is never out of date.
    #[serde(skip)]
    pub row_wise: Option<RowWise>,
    #[serde(with = "wire::shared")]
    operator: Arc<dyn Operator>,
}

impl Relation {
    pub fn new(
        schema: &SchemaRef,
        partitions: usize,
        estimated_bytes: u64,
        operator: impl Operator + 'static,
    ) -> Self {
        Self {
            schema: nullable(schema),
            partitions,
            estimated_bytes,
            pinned_bytes: 0,
            widths: Vec::new(),
            row_wise: None,
            operator: Arc::new(operator),
        }
    }

    /// A relation with the same partitions, which `operator` makes from this one's.
    pub fn then<O: Operator + 'static>(
        self,
        schema: &SchemaRef,
        operator: impl FnOnce(Self) -> O,
    ) -> Self {
        let (partitions, bytes, pinned_bytes) =
            (self.partitions, self.estimated_bytes, self.pinned_bytes);
        Self { pinned_bytes, ..Self::new(schema, partitions, bytes, operator(self)) }
    }

    /// As [`then`](Self::then), with the same columns.
    pub fn pipe<O: Operator + 'static>(self, operator: impl FnOnce(Self) -> O) -> Self {
        let schema = Arc::clone(&self.schema);
        self.then(&schema, operator)
    }

    /// For each partition, its number within its file if it has one, and else its own.
    pub fn numbers_in_files(&self) -> Vec<usize> {
        let Some(row_wise) = &self.row_wise else { return (0..self.partitions).collect() };
        let scans = row_wise.scans.iter().map(|(_, scan)| scan);
        scans.flat_map(|scan| (0..scan.partitions()).map(|it| scan.number_in_file(it))).collect()
    }

    /// Gives `sink` the rows of a partition, in chunks that are never empty and seldom large.
    pub fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.operator.run(partition, context, &mut |batch| {
            context.cancel.check()?;
            let rows = batch.num_rows();
            if rows == 0 {
                return Ok(());
            }
            let batch = match Arc::ptr_eq(batch.schema_ref(), &self.schema) {
                true => batch,
                false => batch_of(&self.schema, batch.columns().to_vec(), rows)?,
            };
            if rows <= CHUNK_ROWS && batch_bytes(&batch) <= 2 * CHUNK_BYTES {
                return sink(batch);
            }
            let sizes = row_bytes(batch.columns(), rows);
            let chunks = chunk_ranges(sizes.iter().map(|&size| size as usize));
            chunks.into_iter().try_for_each(|chunk| sink(batch.slice(chunk.start, chunk.len())))
        })
    }

    /// Also gives `sink` the number of each chunk's first row, which no other row has.
    pub fn run_numbered(
        &self,
        partition: usize,
        context: &TaskContext,
        mut sink: impl FnMut(RecordBatch, u64) -> Flow,
    ) -> Flow {
        let mut next = (partition as u64) << 40;
        self.run(partition, context, &mut |batch| {
            let first = next;
            next += batch.num_rows() as u64;
            sink(batch, first)
        })
    }

    /// Gives `take` every chunk of a partition.
    pub fn read(
        &self,
        partition: usize,
        context: &TaskContext,
        mut take: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        settle(self.run(partition, context, &mut |batch| Ok(take(batch)?)))
    }

    /// Reads every partition in turn, on this thread.
    pub fn read_all(
        &self,
        context: &TaskContext,
        mut take: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        (0..self.partitions).try_for_each(|partition| self.read(partition, context, &mut take))
    }
}
