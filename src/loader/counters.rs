//! What a loader counts as it delivers batches.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;

use crate::bad_rows::BadRow;
use crate::batch::{Census, Cuts};
use crate::epoch::Segment;
use crate::feed::Timers;
use crate::memory::show_bytes;

pub(super) const MAKING_BATCHES: &str = "making batches";

pub(super) struct Counters {
    pub timers: Timers,
    pub dropped_rows: Arc<AtomicU64>,
    pub snapshot_bytes_read: Arc<AtomicU64>,
    /// A pass has gone by without a snapshot.
    pub streamed: AtomicBool,
    pub counts: Mutex<DeliveryCounts>,
    pub late_failures: Mutex<LateFailures>,
    /// Each batch that the caller holds has a reference.
    pub holder: Arc<()>,
    pub started: Instant,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            timers: Timers::default(),
            dropped_rows: Arc::default(),
            snapshot_bytes_read: Arc::default(),
            streamed: AtomicBool::default(),
            counts: Mutex::default(),
            late_failures: Mutex::default(),
            holder: Arc::new(()),
            started: Instant::now(),
        }
    }
}

impl Counters {
    pub fn note_wait(&self, stage: &'static str, time: Duration) {
        let stage = if stage.is_empty() { MAKING_BATCHES } else { stage };
        *self.counts.lock().waited_seconds.entry(stage).or_default() += time.as_secs_f64();
    }

    pub fn held_batches(&self) -> usize {
        Arc::strong_count(&self.holder) - 1
    }
}

#[derive(Default)]
pub(super) struct DeliveryCounts {
    pub rows: u64,
    pub batches: u64,
    pub added_rows: u64,
    pub skipped_rows: u64,
    pub truncated_rows: u64,
    pub cut_by_pad: u64,
    pub cuts: Cuts,
    pub padded_slots: u64,
    pub filled_slots: u64,
    pub list_lengths: BTreeMap<String, BTreeMap<usize, u64>>,
    /// By the tensor's number.
    pub census: HashMap<usize, Census>,
    pub first_batch: Option<Duration>,
    pub waited_seconds: BTreeMap<&'static str, f64>,
    pub snapshot_bytes: u64,
    pub cache_hit: bool,
    /// Built here, and found.
    pub shards: [u64; 2],
    pub warned_of_hoarding: bool,
    pub warned_of_pack: bool,
}

/// The rows on which late functions have failed, in the batches that were delivered.
#[derive(Default)]
pub(super) struct LateFailures {
    /// A row counts each time that it comes.
    pub count: u64,
    pub listed: usize,
    /// Those whose files are yet to be looked up, which takes too long to do while training.
    pub steps: Vec<FailedStep>,
    pub found: Vec<BadRow>,
    pub places: HashSet<u64>,
}

pub(super) struct FailedStep {
    pub epoch: u64,
    /// The step counts from the end of these.
    pub earlier: Vec<Segment>,
    pub step: u64,
    /// Each with its place in the batch.
    pub reasons: Vec<(usize, String)>,
}

/// What [`Loader::close`](crate::Loader::close) could not release. Its `Display` says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Closed {
    /// Batches that the caller still holds. They stay valid.
    pub held_batches: usize,
    /// Their bytes, which go back to the system when they are dropped.
    pub held_bytes: usize,
    /// Bytes in memory or spill files that anything else still holds.
    pub other_bytes: usize,
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let held = show_bytes(self.held_bytes as u64);
        match self.held_batches {
            0 if self.other_bytes == 0 => return f.write_str("everything was released"),
            0 => f.write_str("no batch is held")?,
            1 => write!(
                f,
                "1 batch of {held} is still held by the caller, and is freed when dropped"
            )?,
            count => write!(
                f,
                "{count} batches of {held} in all are still held by the caller, and are freed when dropped"
            )?,
        }
        match self.other_bytes {
            0 => Ok(()),
            bytes => {
                write!(f, "; {} is held by work that is still ending", show_bytes(bytes as u64))
            }
        }
    }
}
