//! Many windows of a snapshot in an object store, copied to the spill disk together.
//!
//! One window is a little of every run. Neighbouring windows have neighbouring blocks, so fetching
//! them at once turns many small requests into a few large ones.

use std::sync::{Arc, OnceLock};

use super::window::LoadedWindow;
use super::windows::{EpochWindow, Windows};
use super::{Snapshot, Volume};
use crate::error::Result;
use crate::rows::{LocalCache, Run};
use crate::task::TaskContext;

impl Snapshot {
    pub fn is_in_a_store(&self) -> bool {
        self.runs().any(|run| is_in_a_store(run))
            || self.volumes.iter().flatten().next().is_some_and(Volume::is_in_a_store)
    }
}

/// The shards that this process has built are read from its own copy.
fn is_in_a_store(run: &Run) -> bool {
    run.remote_range(0..0).is_some_and(|(part, _)| part.file().is_none())
}

pub(crate) struct Download {
    of: Arc<Windows>,
    /// In rising order.
    windows: Vec<usize>,
    kept: Option<Arc<LocalCache>>,
    /// Each stretch of blocks, after the number of its first.
    copies: OnceLock<Result<Vec<(u32, Run)>>>,
}

impl Download {
    /// One for each volume of `windows`, which are in rising order.
    pub fn of_each_volume(
        windows: &[EpochWindow],
        kept: Option<&Arc<LocalCache>>,
    ) -> Vec<Arc<Self>> {
        let download = |own: &[EpochWindow]| {
            let (of, windows) = (Arc::clone(&own[0].of), own.iter().map(|it| it.number).collect());
            Arc::new(Self { of, windows, kept: kept.cloned(), copies: OnceLock::new() })
        };
        windows.chunk_by(|a, b| a.id().0 == b.id().0).map(download).collect()
    }

    pub fn has(&self, window: &EpochWindow) -> bool {
        Arc::ptr_eq(&self.of, &window.of) && self.windows.binary_search(&window.number).is_ok()
    }

    /// The first caller downloads, and the others wait for it.
    pub fn fetch(&self, context: &TaskContext) -> Result<&[(u32, Run)]> {
        let copies = self.copies.get_or_init(|| {
            let stretches = self.of.stretches(&self.windows).into_iter();
            let stretches = stretches.filter(|(_, run, _)| is_in_a_store(run));
            let (firsts, spans): (Vec<_>, Vec<_>) =
                stretches.map(|(first, run, blocks)| (first, (run, blocks))).unzip();
            Ok(firsts
                .into_iter()
                .zip(Run::download(&spans, self.kept.as_deref(), context)?)
                .collect())
        });
        copies.as_deref().map_err(Clone::clone)
    }

    /// As [`EpochWindow::load`], for one that this [`has`](Self::has).
    pub fn load(&self, window: &EpochWindow, context: &TaskContext) -> Result<LoadedWindow> {
        let copies = self.fetch(context)?;
        let spans = self.of.stretches(&[window.number]).into_iter().map(|(first, run, blocks)| {
            let copy = || &copies[copies.partition_point(|copy| copy.0 <= first) - 1].1;
            (if is_in_a_store(run) { copy() } else { run }, blocks)
        });
        self.of.load_from(window.number, &spans.collect::<Vec<_>>(), context)
    }
}
