//! Keeps one download of a rank's windows ahead of the one in use.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::thread::JoinHandle;

use super::gather::Gatherer;
use super::share::Share;
use crate::error::Result;
use crate::rows::LocalCache;
use crate::snapshot::{Download, EpochWindow};
use crate::task::{TaskContext, guarded, thread};

/// The first download is this many windows, so that training starts soon. Each later one doubles.
const FIRST_WINDOWS: u64 = 4;
/// One part in this many of the snapshot is 1 MiB of each run, which is enough for a request.
const SHARE_DIVISOR: u64 = 16;
/// Bounds the spill disk that downloads take, which is up to three of them.
const MOST_WINDOWS: u64 = 256;

pub(super) struct Downloads {
    share: Arc<Share>,
    /// Each with the step before which its windows are used.
    planned: VecDeque<(u64, Vec<Arc<Download>>)>,
    kept: Option<Arc<LocalCache>>,
    next_step: u64,
    next_bytes: u64,
    most_bytes: u64,
    reads_ahead: bool,
    reader: Option<JoinHandle<()>>,
    context: TaskContext,
}

impl Downloads {
    pub fn new(
        share: &Arc<Share>,
        gatherer: &Gatherer,
        step: u64,
        reads_ahead: bool,
        context: &TaskContext,
    ) -> Self {
        let (window_bytes, snapshot) = (context.tuning.run_bytes as u64, share.order.snapshot());
        // A whole window of a volume is a few large requests by itself.
        let is_coarse = snapshot.is_large() && !share.schedule.has_lanes();
        let most_bytes = if is_coarse { 0 } else { snapshot.bytes() / SHARE_DIVISOR }
            .clamp(4 * FIRST_WINDOWS * window_bytes, MOST_WINDOWS * window_bytes)
            .min(context.pool.spill.max_bytes().unwrap_or(u64::MAX) / 4);
        Self {
            share: Arc::clone(share),
            planned: VecDeque::new(),
            kept: gatherer.local_cache.clone(),
            next_step: step,
            next_bytes: most_bytes.min(if is_coarse {
                window_bytes / 2
            } else {
                FIRST_WINDOWS * window_bytes
            }),
            most_bytes,
            reads_ahead,
            reader: None,
            context: context.child(),
        }
    }

    /// Lets go of the downloads that only earlier steps needed, and starts the next.
    pub fn reach(&mut self, step: u64) -> Result<()> {
        self.planned.retain(|(end, _)| *end > step);
        while self.planned.len() < 1 + usize::from(self.reads_ahead)
            && self.next_step < self.share.schedule.steps
        {
            let downloads = self.plan_next()?;
            self.planned.push_back((self.next_step, downloads.clone()));
            let (context, before) = (self.context.clone(), self.reader.take());
            // If this fails, or does not start, the job that needs the download meets it.
            let reader = thread().spawn(move || {
                before.map(JoinHandle::join);
                let _ =
                    guarded(|| downloads.iter().try_for_each(|it| it.fetch(&context).map(drop)));
            });
            self.reader = reader.ok();
        }
        Ok(())
    }

    pub fn holding(&self, window: &EpochWindow) -> Option<Arc<Download>> {
        self.planned.iter().flat_map(|(_, downloads)| downloads).find(|it| it.has(window)).cloned()
    }

    fn plan_next(&mut self) -> Result<Vec<Arc<Download>>> {
        let Share { order, schedule, rank, .. } = &*self.share;
        let (mut windows, mut bytes, mut step) = (BTreeMap::new(), 0, self.next_step);
        while step < schedule.steps {
            let mut new = Vec::new();
            for range in schedule.step(*rank, step).positions {
                for part in order.parts(&range, &self.context) {
                    let is_new = |it: &EpochWindow| {
                        !windows.contains_key(&it.id()) && self.holding(it).is_none()
                    };
                    new.extend(Some(part?.0).filter(is_new));
                }
            }
            // It ends only where a new window starts, so that none is fetched twice.
            if bytes >= self.next_bytes.max(1) && !new.is_empty() {
                break;
            }
            for window in new {
                bytes += window.bytes();
                windows.insert(window.id(), window);
            }
            step += 1;
        }
        (self.next_step, self.next_bytes) = (step, self.most_bytes.min(2 * self.next_bytes));
        Ok(Download::of_each_volume(&Vec::from_iter(windows.into_values()), self.kept.as_ref()))
    }
}

impl Drop for Downloads {
    fn drop(&mut self) {
        self.context.cancel.cancel();
        self.reader.take().map(JoinHandle::join);
    }
}
