//! The settings that decide who gets which positions.

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// How an epoch ends when its rows do not fill the last batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Last {
    /// Every row comes, so the last batches may be short.
    Keep,
    /// The rows that fill no batch are left out.
    Drop,
    /// The last batches are filled with copies, which are false in `__real`.
    Pad,
}

/// A resumed run may change it. Under `global_batch` it is the same on every world: one rank takes
/// the whole step, and the real ranks each take a slice of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Division {
    pub world: u64,
    pub batch: u64,
    pub last: Last,
    /// Only under `global_batch`, which it divides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lanes: Option<u64>,
}

impl Division {
    /// The rows of a full step, over all ranks.
    pub fn rows(&self) -> u64 {
        self.world * self.batch
    }
}

pub(super) fn cannot_keep(rows: u64, world: u64) -> Error {
    Error::setting(format!("{rows} rows cannot give {world} ranks the same number of batches with every row once and no batch empty"))
        .with_help("pass --last pad to fill the last batches, or --last drop to leave the odd rows out")
}
