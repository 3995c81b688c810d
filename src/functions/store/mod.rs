//! Tables that are written once and then read at random: in memory while there is budget, and in
//! spill files after that. Where an entry lies never changes what is read.

mod index;
mod record_log;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::memory::{MIB, Pool};
use crate::tuning::Tuning;
pub(super) use index::KeyIndex;
pub(super) use record_log::{RecordAddress, RecordLog};

/// The memory that a loader's vocabularies and lookup tables may still take, and keep.
#[derive(Clone)]
pub(crate) struct MemoryBudget(Arc<AtomicUsize>);

impl MemoryBudget {
    pub fn new(pool: &Pool, tuning: &Tuning) -> Self {
        /// What one thread of the query or of an epoch needs beside them.
        const WORKING_BYTES: usize = 56 * MIB;
        let spare = pool.free_bytes().saturating_sub(WORKING_BYTES);
        Self(Arc::new((spare / 2).min(tuning.resident_bytes).into()))
    }

    /// Runs `job` with one part in `parts` of this budget, and takes back what it leaves.
    pub fn share<T>(&self, parts: usize, job: impl FnOnce(&Self) -> T) -> T {
        let part = Self(Arc::new(self.take(self.left() / parts.max(1)).into()));
        let result = job(&part);
        self.0.fetch_add(part.take(usize::MAX), Ordering::Relaxed);
        result
    }

    fn left(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Takes `bytes`, or what is left. Tables are loaded one at a time.
    fn take(&self, bytes: usize) -> usize {
        let taken = bytes.min(self.left());
        self.0.fetch_sub(taken, Ordering::Relaxed);
        taken
    }
}
