//! Makes an epoch's batches on worker threads, ahead of the caller and in order.
//!
//! A [`Feed`] hands out one job for each batch: from the snapshot, from those of an interleave's
//! views, or straight from the query's partitions. A worker gathers the job's rows, computes the
//! late columns, and fills the tensors.

mod downloads;
mod from_partitions;
mod from_snapshot;
mod from_views;
mod gather;
mod late;
mod numbers;
mod queue;
mod share;
mod streaming;
mod workers;

use std::ops::Range;

use arrow::array::RecordBatch;

use crate::batch::{Batch, Tally};
use crate::epoch::Cursor;
use crate::error::Result;
use crate::memory::Reservation;
use crate::task::TaskContext;
pub(crate) use from_partitions::{PartitionFeed, StreamedRows};
pub(crate) use from_snapshot::SnapshotFeed;
pub(crate) use from_views::{ViewFeed, ViewShare};
pub(crate) use gather::Gatherer;
use gather::WindowRows;
pub(crate) use late::{FailedRows, LateColumns};
pub(crate) use queue::{Queue, Taken};
pub(crate) use share::Share;
pub(crate) use streaming::streaming_shuffle;
pub(crate) use workers::{Timers, run};

pub(crate) trait Feed: Send {
    /// The next batch's job, or `None` at the end of the epoch.
    fn next(&mut self, context: &TaskContext) -> Result<Option<Job>>;

    /// Reading that should start before the next batch is made. It gives no batch itself.
    fn read_ahead(&mut self) -> Option<Task<()>> {
        None
    }
}

type Task<T> = Box<dyn FnOnce(&TaskContext) -> T + Send>;

pub(crate) struct Job {
    gather: Task<Result<Gathered>>,
    /// The batch after this one.
    next: Cursor,
}

impl Job {
    fn of_windows(
        mut rows: WindowRows,
        positions: Vec<Range<u64>>,
        real: usize,
        next: Cursor,
    ) -> Self {
        let gather = Box::new(move |context: &TaskContext| {
            let memory = rows.load(context)?;
            let (real, mut skipped) = (real.min(rows.count()), rows.skipped());
            skipped.retain(|&row| row < real);
            Ok(Gathered { rows: JobRows::Stored(rows), positions, real, skipped, memory })
        });
        Self { gather, next }
    }
}

/// The stored columns of one batch.
pub(crate) struct Gathered {
    rows: JobRows,
    /// The rows' positions in the epoch, from which their random draws follow.
    pub positions: Vec<Range<u64>>,
    /// The rows after these only fill the batch up.
    pub real: usize,
    /// Those before them that stand in for rows of `skip_rows`.
    skipped: Vec<usize>,
    memory: Reservation,
}

enum JobRows {
    Decoded(RecordBatch),
    Stored(WindowRows),
}

pub(crate) struct Made {
    pub batch: Batch,
    pub tally: Tally,
    pub real: usize,
    pub skipped: Vec<usize>,
    /// Those of them on which a late column failed.
    pub failed: FailedRows,
    pub next: Cursor,
}

/// How much may be in hand at once. It is lowered until the work fits in memory.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub threads: usize,
    pub reads_ahead: bool,
}
