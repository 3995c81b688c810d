//! Keeps one download of a rank's windows ahead of the one in use.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::thread::JoinHandle;

use super::share::Share;
use crate::snapshot::Download;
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
    planned: VecDeque<(u64, Arc<Download>)>,
    next_step: u64,
    next_bytes: u64,
    most_bytes: u64,
    reads_ahead: bool,
    reader: Option<JoinHandle<()>>,
    context: TaskContext,
}

impl Downloads {
    pub fn new(share: &Arc<Share>, step: u64, reads_ahead: bool, context: &TaskContext) -> Self {
        let window_bytes = context.tuning.run_bytes as u64;
        let most_bytes = (share.windows.snapshot().bytes() / SHARE_DIVISOR)
            .clamp(4 * FIRST_WINDOWS * window_bytes, MOST_WINDOWS * window_bytes)
            .min(context.pool.spill.max_bytes().unwrap_or(u64::MAX) / 4);
        Self {
            share: Arc::clone(share),
            planned: VecDeque::new(),
            next_step: step,
            next_bytes: most_bytes.min(FIRST_WINDOWS * window_bytes),
            most_bytes,
            reads_ahead,
            reader: None,
            context: context.child(),
        }
    }

    /// Lets go of the downloads that only earlier steps needed, and starts the next.
    pub fn reach(&mut self, step: u64) {
        self.planned.retain(|(end, _)| *end > step);
        while self.planned.len() < 1 + usize::from(self.reads_ahead)
            && self.next_step < self.share.schedule.steps
        {
            let download = self.plan_next();
            self.planned.push_back((self.next_step, Arc::clone(&download)));
            let (share, context, before) =
                (Arc::clone(&self.share), self.context.clone(), self.reader.take());
            // If this fails, or does not start, the job that needs the download meets it.
            let reader = thread().spawn(move || {
                before.map(JoinHandle::join);
                let _ = guarded(|| download.fetch(&share.windows, &context).map(drop));
            });
            self.reader = reader.ok();
        }
    }

    pub fn holding(&self, window: usize) -> Option<Arc<Download>> {
        self.planned.iter().map(|(_, download)| download).find(|it| it.has(window)).cloned()
    }

    fn plan_next(&mut self) -> Arc<Download> {
        let Share { windows: all, schedule, rank, .. } = &*self.share;
        let (mut windows, mut bytes) = (BTreeSet::new(), 0);
        while self.next_step < schedule.steps {
            let positions = schedule.step(*rank, self.next_step).positions.into_iter();
            let new: Vec<_> = positions
                .flat_map(|range| all.covering(&range))
                .filter(|&window| !windows.contains(&window) && self.holding(window).is_none())
                .collect();
            // It ends only where a new window starts, so that none is fetched twice.
            if bytes >= self.next_bytes.max(1) && !new.is_empty() {
                break;
            }
            for window in new {
                bytes += all.bytes(window);
                windows.insert(window);
            }
            self.next_step += 1;
        }
        self.next_bytes = self.most_bytes.min(2 * self.next_bytes);
        Arc::new(Download::new(windows.into_iter().collect()))
    }
}

impl Drop for Downloads {
    fn drop(&mut self) {
        self.context.cancel.cancel();
        self.reader.take().map(JoinHandle::join);
    }
}
