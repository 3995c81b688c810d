//! A rank's share of an epoch, and the windows of it that are in memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;

use crate::epoch::Schedule;
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::{Codec, LoadedRows};
use crate::snapshot::{Download, Windows};
use crate::task::TaskContext;

/// One rank's part of one epoch, or of one round of it.
pub(crate) struct Share {
    pub windows: Windows,
    pub schedule: Schedule,
    pub rank: u64,
    /// The steps of the epoch that come before those of `schedule`.
    pub first_step: u64,
    /// The columns to deliver, which are all but the tag.
    pub columns: Vec<usize>,
    pub bytes_read: Arc<AtomicU64>,
}

/// A window that the first thread to need it loads.
pub(super) struct WindowSlot {
    pub window: usize,
    pub download: Option<Arc<Download>>,
    pub loaded: OnceLock<Result<LoadedRows>>,
}

impl WindowSlot {
    pub fn load(&self, share: &Share, context: &TaskContext) -> Result<&LoadedRows> {
        let loaded = self.loaded.get_or_init(|| {
            let loaded = match &self.download {
                Some(download) => download.load(self.window, &share.windows, context)?,
                None => share.windows.load(self.window, context)?,
            };
            share.bytes_read.fetch_add(loaded.bytes() as u64, Ordering::Relaxed);
            Ok(loaded)
        });
        loaded.as_ref().map_err(Clone::clone)
    }
}

/// Some rows of a window.
pub(super) type WindowSpan = (Arc<WindowSlot>, Range<usize>);

/// The rows of one batch, in windows that are loaded.
pub(super) struct WindowRows {
    pub share: Arc<Share>,
    pub parts: Vec<WindowSpan>,
    /// More than the parts have, if the batch is filled up with repeats.
    pub count: usize,
}

impl WindowRows {
    pub fn codec(&self) -> &Codec {
        &self.share.windows.snapshot().codec
    }

    pub fn rows(&self) -> Vec<&[u8]> {
        let mut rows = Vec::with_capacity(self.count);
        for (slot, range) in &self.parts {
            if let Some(Ok(window)) = slot.loaded.get() {
                rows.extend(window.rows(range.clone()));
            }
        }
        for repeated in 0..self.count - rows.len() {
            rows.push(rows[repeated]);
        }
        rows
    }

    /// Lets go of the windows.
    pub fn decode(self, memory: &mut Reservation) -> Result<RecordBatch> {
        let (rows, columns) = (self.rows(), &self.share.columns);
        let bytes = rows.iter().map(|row| row.len()).sum();
        memory.grow(bytes, format_args!("a batch of {} rows", self.count))?;
        let decoded = self.codec().decode(&rows)?;
        Ok(if decoded.num_columns() > columns.len() { decoded.project(columns)? } else { decoded })
    }
}
