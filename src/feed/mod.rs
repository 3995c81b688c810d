//! Makes an epoch's batches on worker threads, ahead of the caller and in order.
//!
//! A [`Feed`] hands out one job for each batch: from the snapshot, or straight from the query's
//! pieces. A worker gathers the job's rows, computes the late columns, and fills the tensors.

mod downloads;
mod from_pieces;
mod from_snapshot;
mod queue;
mod streaming;
mod workers;

use std::ops::Range;

use arrow::array::RecordBatch;

use crate::batch::{Batch, Tally};
use crate::epoch::Cursor;
use crate::error::Result;
use crate::memory::Reservation;
use crate::work::Work;
pub(crate) use from_pieces::{PieceFeed, Pieces};
pub(crate) use from_snapshot::{Share, SnapshotFeed};
pub(crate) use queue::{Queue, Taken};
pub(crate) use streaming::streaming_shuffle;
pub(crate) use workers::{Effort, Timers, run};

pub(crate) trait Feed: Send {
    /// The next batch's job, or `None` at the end of the epoch.
    fn next(&mut self, work: &Work) -> Result<Option<Job>>;
}

type Task<T> = Box<dyn FnOnce(&Work) -> T + Send>;

pub(crate) struct Job {
    gather: Task<Result<Gathered>>,
    /// Reading ahead, to be done once the batch is in the queue.
    afterwards: Option<Task<()>>,
    /// The batch after this one.
    next: Cursor,
}

/// The stored columns of one batch.
pub(crate) struct Gathered {
    pub rows: RecordBatch,
    /// The rows' positions in the epoch, from which their random draws follow.
    pub positions: Vec<Range<u64>>,
    /// The rows after these only fill the batch up.
    pub real: usize,
    memory: Reservation,
}

pub(crate) struct Made {
    pub batch: Batch,
    pub tally: Tally,
    pub real: usize,
    pub next: Cursor,
}
