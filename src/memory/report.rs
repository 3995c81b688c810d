//! What a caller is told about a loader's memory.

use serde::Serialize;

use super::budget::Budget;

/// Bytes in use now, and the most there have been.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// In use now.
    pub current_bytes: usize,
    /// The most in use at one time.
    pub peak_bytes: usize,
}

impl Usage {
    pub(super) fn add(&mut self, bytes: usize) {
        self.current_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.current_bytes);
    }
}

/// Where a loader's memory is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The limit and its division.
    pub budget: Budget,
    /// Everything that counts against the pool: all the kinds below but `held`.
    pub total: Usage,
    /// File metadata, pages and decoded rows.
    pub readers: Usage,
    /// Joins, aggregates, windows and sorts.
    pub query: Usage,
    /// The snapshot while it is in memory, the runs being written, and the windows being read.
    pub shuffle: Usage,
    /// Batches being made or waiting for the caller.
    pub prefetch: Usage,
    /// Buffers kept to be used again. They are freed when anything else needs the room.
    pub spare: Usage,
    /// Batches that the caller holds.
    pub held: Usage,
    /// Bytes in spill files.
    pub spill: Usage,
    /// Bytes written to spill files in all.
    pub spilled_bytes: u64,
}
