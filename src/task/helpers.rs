//! Threads that help with one call of a slow function, while the loader has some to spare.
//!
//! A file of some tens of MiB is one partition, and a batch of images may be all that fits in
//! memory. Either would keep one thread busy for long, and the others idle.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::threads::{Threads, thread};
use crate::error::Result;

pub(crate) struct HelperThreads {
    most: usize,
    /// The threads that are in the function, whether they called it or help.
    busy: AtomicUsize,
}

impl HelperThreads {
    pub fn new(threads: &Threads) -> Self {
        Self { most: threads.affordable(), busy: AtomicUsize::new(0) }
    }

    /// Runs `job` for each of `items`, with a scratch value for each thread. An item that fails
    /// beside others is run again, alone and in order, so the error does not depend on the threads.
    pub fn for_each<Item: Send, Scratch: Default>(
        &self,
        items: &mut [Item],
        job: impl Fn(&mut Item, &mut Scratch) -> Result<()> + Sync,
    ) -> Result<()> {
        let idle = self.most.saturating_sub(self.busy.fetch_add(1, Relaxed) + 1);
        let helpers = idle.min(items.len().saturating_sub(1));
        let (waiting, failed) = (Mutex::new(items.iter_mut().enumerate()), Mutex::new(Vec::new()));
        let take_items = |is_helper: bool| {
            let mut scratch = Scratch::default();
            while !(is_helper && self.busy.load(Relaxed) > self.most) {
                let Some((place, item)) = waiting.lock().next() else { break };
                if job(item, &mut scratch).is_err() {
                    return failed.lock().push((place, item));
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..helpers {
                let _ = thread().spawn_scoped(scope, || {
                    self.busy.fetch_add(1, Relaxed);
                    take_items(true);
                    self.busy.fetch_sub(1, Relaxed);
                });
            }
            if helpers > 0 {
                take_items(false);
            }
        });
        let (mut failed, mut scratch) = (failed.into_inner(), Scratch::default());
        failed.sort_by_key(|(place, _)| *place);
        let mut rest = failed.into_iter().chain(waiting.into_inner());
        let result = rest.try_for_each(|(_, item)| job(item, &mut scratch));
        self.busy.fetch_sub(1, Relaxed);
        result
    }
}
