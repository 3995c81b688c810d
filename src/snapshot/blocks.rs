//! The blocks of many runs, as one series.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::StoredRun;
use crate::rows::Run;
use crate::tuning::Tuning;

/// Finds blocks by a number that runs through all the runs.
#[derive(Deserialize, Serialize)]
pub(super) struct BlockIndex {
    runs: Vec<StoredRun>,
    firsts: Vec<u32>,
}

impl BlockIndex {
    pub fn new<'a>(runs: impl Iterator<Item = &'a StoredRun>) -> Self {
        let runs: Vec<_> = runs.cloned().collect();
        let firsts = runs
            .iter()
            .scan(0, |next, run| Some(std::mem::replace(next, *next + run.blocks.len() as u32)));
        Self { firsts: firsts.collect(), runs }
    }

    pub fn runs(&self) -> &[StoredRun] {
        &self.runs
    }

    pub fn find(&self, block: u32) -> (&StoredRun, Range<usize>) {
        let run = self.firsts.partition_point(|&first| first <= block) - 1;
        let within = self.runs[run].blocks.start + (block - self.firsts[run]) as usize;
        (&self.runs[run], within..within + 1)
    }

    /// Neighbouring `blocks` of one run become one span.
    pub fn spans(
        &self,
        blocks: &[u32],
        which: impl Fn(&StoredRun) -> Option<&Arc<Run>>,
    ) -> Vec<(&Run, Range<usize>)> {
        let stretches = self.stretches(blocks);
        stretches.filter_map(|(_, run, blocks)| Some((&**which(run)?, blocks))).collect()
    }

    /// Each stretch of neighbours in `blocks`: its first block's number, its run, and its place
    /// there.
    pub fn stretches<'a>(
        &'a self,
        blocks: &[u32],
    ) -> impl Iterator<Item = (u32, &'a StoredRun, Range<usize>)> {
        let follows = |a: &u32, b: &u32| a + 1 == *b && self.firsts.binary_search(b).is_err();
        blocks.chunk_by(follows).map(|stretch| {
            let (run, first) = self.find(stretch[0]);
            (stretch[0], run, first.start..first.start + stretch.len())
        })
    }
}

pub(super) fn window_count(runs: &[StoredRun], tuning: &Tuning) -> usize {
    let footprint: usize = runs.iter().map(StoredRun::footprint).sum();
    // No more than the runs, so that the many groups of a section with one run stay in one window.
    footprint.div_ceil(tuning.run_bytes).clamp(1, runs.len().max(1))
}
