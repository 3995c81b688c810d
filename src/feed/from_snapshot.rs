//! Batches from the snapshot. Workers share the few windows that are in use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::downloads::Downloads;
use super::share::{Share, WindowRows, WindowSlot, WindowSpan};
use super::{Effort, Feed, Gathered, Job, JobRows, Task};
use crate::epoch::{Cursor, Step};
use crate::error::Result;
use crate::memory::Kind;
use crate::snapshot::Arrangement;
use crate::task::TaskContext;

pub(crate) struct SnapshotFeed {
    share: Arc<Share>,
    step: u64,
    /// The windows that later jobs may need.
    slots: BTreeMap<usize, Arc<WindowSlot>>,
    /// The positions that this rank takes without a gap, within which windows are read ahead.
    stretch: Vec<Range<u64>>,
    windows_ahead: usize,
    most_windows: usize,
    downloads: Option<Downloads>,
}

impl SnapshotFeed {
    pub fn new(share: &Arc<Share>, start: Cursor, effort: Effort, context: &TaskContext) -> Self {
        // An ordered snapshot is read in sequence, which the system reads ahead by itself.
        let reads_ahead = effort.reads_ahead
            && effort.threads > 1
            && share.windows.snapshot().arrangement != Arrangement::Ordered;
        let room = (context.pool.budget().pool_bytes / 3 / context.tuning.run_bytes)
            .saturating_sub(1)
            .max(1);
        let step = start.step - share.first_step;
        Self {
            share: Arc::clone(share),
            step,
            slots: BTreeMap::new(),
            stretch: share.schedule.stretch(share.rank, step.min(share.schedule.steps)),
            windows_ahead: if reads_ahead { effort.threads.div_ceil(2).min(room) } else { 0 },
            most_windows: room + 1,
            downloads: (share.windows.snapshot().is_in_a_store())
                .then(|| Downloads::new(share, step, effort.reads_ahead, context)),
        }
    }

    fn slot(&mut self, window: usize) -> Arc<WindowSlot> {
        Arc::clone(self.slots.entry(window).or_insert_with(|| {
            let download = self.downloads.as_ref().and_then(|downloads| downloads.holding(window));
            Arc::new(WindowSlot { window, download, loaded: OnceLock::new() })
        }))
    }
}

impl Feed for SnapshotFeed {
    fn next(&mut self, _: &TaskContext) -> Result<Option<Job>> {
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
        let gather = Box::new(move |context: &TaskContext| gather(share, step, parts, context));
        let step = self.share.first_step + self.step;
        Ok(Some(Job { gather, next: Cursor { step, ..Cursor::default() } }))
    }

    /// This is asked before the batch that enters a window is claimed. A thread that would wait for
    /// that window reads the next instead.
    fn read_ahead(&mut self) -> Option<Task<()>> {
        let share = Arc::clone(&self.share);
        if self.windows_ahead == 0 || self.step >= share.schedule.steps {
            return None;
        }
        let positions = share.schedule.step(share.rank, self.step).positions;
        let [first, last] = [positions.first()?.start, positions.last()?.end - 1]
            .map(|position| share.windows.containing(position));
        self.slots.retain(|&window, _| window >= first);
        if self.slots.len() >= self.most_windows
            || self.slots.range(last + 1..).count() >= self.windows_ahead
        {
            return None;
        }
        let after = share.windows.positions(*self.slots.last_key_value()?.0).end;
        let start = self.stretch.iter().find(|range| range.end > after)?.start.max(after);
        self.downloads.iter_mut().for_each(|downloads| downloads.reach(self.step));
        let slot = self.slot(share.windows.containing(start));
        // If it fails, the job that needs the window meets the error.
        Some(Box::new(move |context| _ = slot.load(&share, context)))
    }
}

fn gather(
    share: Arc<Share>,
    step: Step,
    parts: Vec<WindowSpan>,
    context: &TaskContext,
) -> Result<Gathered> {
    let what = format_args!("a batch of {} rows", step.rows);
    let memory = context.pool.reserve(Kind::Prefetch, step.rows * size_of::<&[u8]>(), what)?;
    for (loaded, (slot, _)) in parts.iter().enumerate() {
        slot.load(&share, context).map_err(|error| match loaded {
            // The windows only pile up because the batch is so large, so say what it would need.
            2.. if error.kind() == crate::ErrorKind::Memory => {
                let snapshot = share.windows.snapshot();
                let row_bytes = (snapshot.bytes() / snapshot.rows().max(1)) as usize;
                context.pool.refusal(4 * row_bytes * step.rows, 0, &what)
            }
            _ => error,
        })?;
    }
    let rows = JobRows::Stored(WindowRows { share, parts, count: step.rows });
    Ok(Gathered { rows, positions: step.positions, real: step.real, memory })
}
