//! How a scan is divided.

use serde::{Deserialize, Serialize};

/// How a scan is divided into partitions. It depends on the files and the filter alone.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) enum Partitioning {
    /// Partitions that are cheap to read: about this many stored bytes, never less than a row
    /// group.
    Whole { stored_bytes: usize },
    /// As `Whole`, but each lies within one file or run of small ones, so that it stays the same
    /// when other files come and go.
    ByFile { stored_bytes: usize },
    /// Partitions of about this many decoded bytes, even inside a row group, for the streaming
    /// shuffle.
    Slices { decoded_bytes: usize },
    /// For the progressive shuffle: slices that lie as those of `ByFile` do. Only the columns that
    /// are read count.
    SlicesByFile { decoded_bytes: usize },
}

impl Partitioning {
    /// For a table whose stored and decoded bytes are the same.
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::Whole { stored_bytes } | Self::ByFile { stored_bytes } => stored_bytes,
            Self::Slices { decoded_bytes } | Self::SlicesByFile { decoded_bytes } => decoded_bytes,
        }
    }

    pub(super) fn slices(self) -> bool {
        matches!(self, Self::Slices { .. } | Self::SlicesByFile { .. })
    }

    pub(super) fn is_by_file(self) -> bool {
        matches!(self, Self::ByFile { .. } | Self::SlicesByFile { .. })
    }
}
