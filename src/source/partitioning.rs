//! How a scan is divided.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

/// How a scan is divided into partitions. It depends on the files and the filter alone.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) enum Partitioning {
    /// Partitions that are cheap to read: about this many stored bytes, never less than a row
    /// group.
    Whole { stored_bytes: usize },
    /// Partitions of about this many decoded bytes, even inside a row group, for the streaming
    /// shuffle.
    Slices { decoded_bytes: usize },
}

impl Partitioning {
    /// For a table whose stored and decoded bytes are the same.
    pub(super) fn bytes(self) -> usize {
        let (Self::Whole { stored_bytes: bytes } | Self::Slices { decoded_bytes: bytes }) = self;
        bytes
    }
}
