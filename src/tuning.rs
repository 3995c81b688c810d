//! The fixed sizes of work, which tests shrink, and the faults that tests inject.
//!
//! The order of rows follows from these sizes and the data, never from `memory` or `threads`.
//! Changing a default changes every shuffle, so it takes a new version of the stored formats.

use crate::error::{Error, Result};
use crate::memory::{KIB, MIB};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tuning {
    /// A run that is permuted in memory, and a window of an epoch.
    pub run_bytes: usize,
    /// The unit that is checksummed, read, and dealt to windows.
    pub block_bytes: usize,
    /// The rows that a join, aggregate or window holds at once.
    pub part_bytes: usize,
    /// The stored bytes that one thread reads in a row.
    pub partition_bytes: usize,
    /// A shuffled snapshot of more windows than this is stored in volumes.
    pub large_windows: usize,
    /// Stored rows stay in memory only up to this.
    pub resident_bytes: usize,
    /// Off, only the rules that a plan cannot run without are applied.
    pub optimizes: bool,
    pub fail_reservation: u64,
    pub fail_spill_write: u64,
    /// Pretends to be a later release, to a cluster.
    pub later_protocol: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            run_bytes: 16 * MIB,
            block_bytes: 32 * KIB,
            part_bytes: 12 * MIB,
            partition_bytes: 32 * MIB,
            large_windows: 4096,
            resident_bytes: usize::MAX,
            optimizes: true,
            fail_reservation: 0,
            fail_spill_write: 0,
            later_protocol: 0,
        }
    }
}

impl Tuning {
    /// Parses `name=number,…`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut tuning = Self::default();
        for pair in text.split(',') {
            let wrong = || Error::setting(format!("tuning cannot take \"{pair}\""));
            let (name, value) = pair.split_once('=').ok_or_else(wrong)?;
            let value: u32 = value.parse().map_err(|_| wrong())?;
            let size = (value as usize).clamp(1, 256 * MIB);
            match name {
                "run_bytes" => tuning.run_bytes = size,
                "block_bytes" => tuning.block_bytes = size,
                "part_bytes" => tuning.part_bytes = size,
                "partition_bytes" | "piece_bytes" => tuning.partition_bytes = size,
                "large_windows" => tuning.large_windows = size,
                "resident_bytes" => tuning.resident_bytes = value as usize,
                "optimizes" => tuning.optimizes = value != 0,
                "fail_reservation" => tuning.fail_reservation = value.into(),
                "fail_spill_write" => tuning.fail_spill_write = value.into(),
                "later_protocol" => tuning.later_protocol = value.into(),
                _ => return Err(wrong()),
            }
        }
        Ok(tuning)
    }

    /// The sizes that decide the order of rows.
    pub fn order_key(&self) -> [usize; 4] {
        [self.run_bytes, self.block_bytes, self.part_bytes, self.partition_bytes]
    }
}
