//! Batches from the snapshot. Workers share the few windows that are in use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::downloads::Downloads;
use super::{Effort, Feed, Gathered, Job};
use crate::epoch::{Cursor, Schedule, Step};
use crate::error::Result;
use crate::memory::Kind;
use crate::rows::Loaded;
use crate::snapshot::{Arrangement, Download, Windows};
use crate::work::Work;

/// One rank's part of one epoch.
pub(crate) struct Share {
    pub windows: Windows,
    pub schedule: Schedule,
    pub rank: u64,
    /// The columns to deliver, which are all but the tag.
    pub columns: Vec<usize>,
    pub bytes_read: Arc<AtomicU64>,
}

/// A window that the first thread to need it loads.
struct Slot {
    window: usize,
    download: Option<Arc<Download>>,
    loaded: OnceLock<Result<Loaded>>,
}

impl Slot {
    fn load(&self, share: &Share, work: &Work) -> Result<&Loaded> {
        let loaded = self.loaded.get_or_init(|| {
            let loaded = match &self.download {
                Some(download) => download.load(self.window, &share.windows, work)?,
                None => share.windows.load(self.window, work)?,
            };
            share.bytes_read.fetch_add(loaded.bytes() as u64, Ordering::Relaxed);
            Ok(loaded)
        });
        loaded.as_ref().map_err(Clone::clone)
    }
}

pub(crate) struct SnapshotFeed {
    share: Arc<Share>,
    step: u64,
    /// The windows that later jobs may need.
    slots: BTreeMap<usize, Arc<Slot>>,
    /// The positions that this rank takes without a gap, within which windows are read ahead.
    stretch: Vec<Range<u64>>,
    windows_ahead: usize,
    downloads: Option<Downloads>,
}

impl SnapshotFeed {
    pub fn new(share: &Arc<Share>, start: Cursor, effort: Effort, work: &Work) -> Self {
        // An ordered snapshot is read in sequence, which the system reads ahead by itself.
        let reads_ahead = effort.reads_ahead
            && effort.threads > 1
            && share.windows.snapshot().arrangement != Arrangement::Ordered;
        let room =
            (work.pool.budget().pool_bytes / 3 / work.tuning.run_bytes).saturating_sub(1).max(1);
        Self {
            share: Arc::clone(share),
            step: start.step,
            slots: BTreeMap::new(),
            stretch: share.schedule.stretch(share.rank, start.step.min(share.schedule.steps)),
            windows_ahead: if reads_ahead { effort.threads.div_ceil(2).min(room) } else { 0 },
            downloads: (share.windows.snapshot().is_in_a_store())
                .then(|| Downloads::new(share, start.step, effort.reads_ahead, work)),
        }
    }

    fn slot(&mut self, window: usize) -> Arc<Slot> {
        Arc::clone(self.slots.entry(window).or_insert_with(|| {
            let download = self.downloads.as_ref().and_then(|downloads| downloads.holding(window));
            Arc::new(Slot { window, download, loaded: OnceLock::new() })
        }))
    }

    fn next_to_read_ahead(&mut self) -> Option<Arc<Slot>> {
        let (&last, _) =
            self.slots.last_key_value().filter(|_| self.slots.len() <= self.windows_ahead)?;
        let after = self.share.windows.positions(last).end;
        let range = self.stretch.iter().find(|range| range.end > after)?;
        Some(self.slot(self.share.windows.containing(range.start.max(after))))
    }
}

impl Feed for SnapshotFeed {
    fn next(&mut self, _: &Work) -> Result<Option<Job>> {
        let share = Arc::clone(&self.share);
        if self.step >= share.schedule.steps {
            return Ok(None);
        }
        let step = share.schedule.step(share.rank, self.step);
        self.downloads.iter_mut().for_each(|downloads| downloads.reach(self.step));
        self.step += 1;
        let mut parts = Vec::new();
        for range in &step.positions {
            for window in
                share.windows.containing(range.start)..=share.windows.containing(range.end - 1)
            {
                let within = share.windows.positions(window);
                let [start, end] = [range.start, range.end]
                    .map(|at| (at.clamp(within.start, within.end) - within.start) as usize);
                parts.push((self.slot(window), start..end));
            }
        }
        if let Some((last, _)) = parts.last() {
            self.slots.retain(|&window, _| window >= last.window);
        }
        let afterwards = self.next_to_read_ahead().map(|slot| {
            let share = Arc::clone(&share);
            // If it fails, the job that needs the window meets the error.
            Box::new(move |work: &Work| _ = slot.load(&share, work)) as _
        });
        let gather = Box::new(move |work: &Work| gather(&share, step, &parts, work));
        Ok(Some(Job { gather, afterwards, next: Cursor { step: self.step, ..Cursor::default() } }))
    }
}

fn gather(
    share: &Share,
    step: Step,
    parts: &[(Arc<Slot>, Range<usize>)],
    work: &Work,
) -> Result<Gathered> {
    let what = format_args!("a batch of {} rows", step.rows);
    let mut memory = work.pool.reserve(Kind::Prefetch, step.rows * size_of::<&[u8]>(), what)?;
    let mut rows = Vec::with_capacity(step.rows);
    for (loaded, (slot, range)) in parts.iter().enumerate() {
        let window = slot.load(share, work).map_err(|error| match loaded {
            // The windows only pile up because the batch is so large, so say what it would need.
            2.. if error.kind() == crate::ErrorKind::Memory => {
                let bytes = rows.iter().map(|row: &&[u8]| row.len()).sum::<usize>()
                    / rows.len().max(1)
                    * step.rows;
                work.pool.refusal(4 * bytes, 0, &what)
            }
            _ => error,
        });
        rows.extend(window?.rows(range.clone()));
    }
    for repeated in 0..step.rows - rows.len() {
        rows.push(rows[repeated]);
    }
    memory.grow(rows.iter().map(|row| row.len()).sum(), what)?;
    let mut rows = share.windows.snapshot().codec.decode(&rows)?;
    if rows.num_columns() > share.columns.len() {
        rows = rows.project(&share.columns)?;
    }
    Ok(Gathered { rows, positions: step.positions, real: step.real, memory })
}
