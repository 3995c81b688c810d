//! Batches from the snapshot. Workers share the few windows that are in use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::downloads::Downloads;
use super::gather::{Gatherer, WindowRows, WindowSlot};
use super::share::Share;
use super::{Effort, Feed, Job, Task};
use crate::epoch::Cursor;
use crate::error::Result;
use crate::snapshot::{EpochWindow, WindowId};
use crate::task::TaskContext;

pub(crate) struct SnapshotFeed {
    share: Arc<Share>,
    gatherer: Arc<Gatherer>,
    step: u64,
    /// The windows that later jobs may need.
    slots: BTreeMap<WindowId, Arc<WindowSlot>>,
    /// The positions that this rank takes without a gap, within which windows are read ahead.
    stretch: Vec<Range<u64>>,
    windows_ahead: usize,
    most_windows: usize,
    downloads: Option<Downloads>,
    context: TaskContext,
}

impl SnapshotFeed {
    pub fn new(
        share: &Arc<Share>,
        gatherer: &Arc<Gatherer>,
        start: Cursor,
        effort: Effort,
        context: &TaskContext,
    ) -> Self {
        // An ordered snapshot is read in sequence, which the system reads ahead by itself. The
        // windows of lanes are small, and each job that needs one reads it.
        let reads_ahead = effort.reads_ahead
            && effort.threads > 1
            && !share.schedule.has_lanes()
            && !share.order.snapshot().arrangement.is_ordered();
        let room = (context.pool.budget().pool_bytes / 3 / context.tuning.run_bytes)
            .saturating_sub(1)
            .max(1);
        let step = start.step - share.first_step;
        Self {
            share: Arc::clone(share),
            gatherer: Arc::clone(gatherer),
            step,
            slots: BTreeMap::new(),
            stretch: share.schedule.stretch(share.rank, step.min(share.schedule.steps)),
            windows_ahead: if reads_ahead { effort.threads.div_ceil(2).min(room) } else { 0 },
            most_windows: room + 1,
            downloads: (share.order.snapshot().is_in_a_store())
                .then(|| Downloads::new(share, gatherer, step, effort.reads_ahead, context)),
            context: context.clone(),
        }
    }

    fn slot(&mut self, window: EpochWindow) -> Arc<WindowSlot> {
        Arc::clone(self.slots.entry(window.id()).or_insert_with(|| {
            let download = self.downloads.as_ref().and_then(|downloads| downloads.holding(&window));
            WindowSlot::new(window, download)
        }))
    }

    fn reach(&mut self) -> Result<()> {
        self.downloads.as_mut().map_or(Ok(()), |downloads| downloads.reach(self.step))
    }
}

impl Feed for SnapshotFeed {
    fn next(&mut self, context: &TaskContext) -> Result<Option<Job>> {
        let share = Arc::clone(&self.share);
        if self.step >= share.schedule.steps {
            return Ok(None);
        }
        let step = share.schedule.step(share.rank, self.step);
        self.reach()?;
        self.step += 1;
        let (mut rows, mut lasts) = (WindowRows::new(&self.gatherer, step.rows), Vec::new());
        for range in &step.positions {
            rows.push(&share.order, range, context, |window| self.slot(window))?;
            lasts.extend(rows.last_slot().map(|slot| slot.window.id()));
        }
        match lasts.last() {
            Some(last) if !share.schedule.has_lanes() => {
                self.slots.retain(|window, _| window >= last)
            }
            _ if self.slots.len() > lasts.len() => self.slots.retain(|it, _| lasts.contains(it)),
            _ => {}
        }
        let next = Cursor { step: share.first_step + self.step, ..Cursor::default() };
        Ok(Some(Job::of_windows(rows, step.positions, step.real, next)))
    }

    /// This is asked before the batch that enters a window is claimed. A thread that would wait for
    /// that window reads the next instead.
    fn read_ahead(&mut self) -> Option<Task<()>> {
        let share = Arc::clone(&self.share);
        if self.windows_ahead == 0 || self.step >= share.schedule.steps {
            return None;
        }
        let positions = share.schedule.step(share.rank, self.step).positions;
        let first = share.order.parts(positions.first()?, &self.context).next()?.ok()?.0.id();
        let last = share.order.parts(positions.last()?, &self.context).last()?.ok()?.0.id();
        self.slots.retain(|&window, _| window >= first);
        if self.slots.len() >= self.most_windows
            || self.slots.range((last.0, last.1 + 1)..).count() >= self.windows_ahead
        {
            return None;
        }
        let (&newest, slot) = self.slots.last_key_value()?;
        let after = slot.window.positions().end;
        let range = self.stretch.iter().find(|range| range.end > after)?;
        // Under `concat`, the newest window's last sequence goes on in the next.
        let coming = range.start.max(after.saturating_sub(1))..range.end;
        let windows =
            share.order.parts(&coming, &self.context).map_while(|part| Some(part.ok()?.0));
        let window = { windows }.find(|window| window.id() > newest)?;
        self.reach().ok()?;
        let (slot, gatherer) = (self.slot(window), Arc::clone(&self.gatherer));
        // If it fails, the job that needs the window meets the error.
        Some(Box::new(move |context| _ = slot.load(&gatherer, context)))
    }
}
