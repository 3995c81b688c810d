//! Many windows of a snapshot in an object store, copied to the spill disk together.
//!
//! One window is a little of every run. Neighbouring windows have neighbouring blocks, so fetching
//! them at once turns many small requests into a few large ones.

use std::sync::OnceLock;

use super::Snapshot;
use super::window::LoadedWindow;
use super::windows::Windows;
use crate::error::Result;
use crate::rows::Run;
use crate::task::TaskContext;

impl Snapshot {
    pub fn is_in_a_store(&self) -> bool {
        self.runs().any(|run| is_in_a_store(run))
    }
}

/// The shards that this process has built are read from its own copy.
fn is_in_a_store(run: &Run) -> bool {
    run.remote_range(0..0).is_some_and(|(part, _)| part.path().is_none())
}

pub(crate) struct Download {
    /// In rising order.
    windows: Vec<usize>,
    /// Each stretch of blocks, after the number of its first.
    copies: OnceLock<Result<Vec<(u32, Run)>>>,
}

impl Download {
    pub fn new(windows: Vec<usize>) -> Self {
        Self { windows, copies: OnceLock::new() }
    }

    pub fn has(&self, window: usize) -> bool {
        self.windows.binary_search(&window).is_ok()
    }

    /// The first caller downloads, and the others wait for it.
    pub fn fetch(&self, all: &Windows, context: &TaskContext) -> Result<&[(u32, Run)]> {
        let copies = self.copies.get_or_init(|| {
            let stretches = all.stretches(&self.windows).into_iter();
            let stretches = stretches.filter(|(_, run, _)| is_in_a_store(run));
            let (firsts, spans): (Vec<_>, Vec<_>) =
                stretches.map(|(first, run, blocks)| (first, (run, blocks))).unzip();
            Ok(firsts.into_iter().zip(Run::download(&spans, context)?).collect())
        });
        copies.as_deref().map_err(Clone::clone)
    }

    /// As [`Windows::load`], for a window that this [`has`](Self::has).
    pub fn load(
        &self,
        window: usize,
        all: &Windows,
        context: &TaskContext,
    ) -> Result<LoadedWindow> {
        let copies = self.fetch(all, context)?;
        let spans = all.stretches(&[window]).into_iter().map(|(first, run, blocks)| {
            let copy = || &copies[copies.partition_point(|copy| copy.0 <= first) - 1].1;
            (if is_in_a_store(run) { copy() } else { run }, blocks)
        });
        all.load_from(window, &spans.collect::<Vec<_>>(), context)
    }
}
