//! What an epoch does with a snapshot's rows, besides shuffling them.

use std::ops::Range;
use std::sync::Arc;

use super::skipped::SkippedRows;
use super::tags::number_of;
use super::{Arrangement, StoredRun};
use crate::epoch::{PackMode, bucket};
use crate::error::{Error, Result};
use crate::random::Rng;
use crate::tuning::Tuning;

#[derive(Clone, Default)]
pub(crate) struct EpochRules {
    /// The seed and the epoch.
    pub key: [u64; 2],
    /// `None` for windows as large as a run.
    pub window_size: Option<WindowSize>,
    pub buckets: Option<Buckets>,
    /// For rows that each epoch packs: how, and to what length.
    pub packing: Option<(PackMode, u32)>,
    pub skipped: Option<Arc<SkippedRows>>,
}

impl EpochRules {
    /// The tokens of a position under `concat`, and otherwise 1.
    pub(super) fn unit(&self) -> u64 {
        self.packing.filter(|it| it.0 == PackMode::Concat).map_or(1, |it| it.1.into())
    }

    /// Whether the rows' tags must be read to know how many positions they make.
    pub(super) fn counts_by_tags(&self, arrangement: Arrangement) -> bool {
        self.packing.is_some_and(|it| it.0 == PackMode::Split || arrangement.weight.is_some())
    }
}

/// Windows that are small enough for one rank to hold one for each lane of each view.
#[derive(Clone, Copy)]
pub(crate) struct WindowSize {
    bytes: usize,
    lanes: usize,
}

impl WindowSize {
    /// `None` if there is only one window in hand. Under `split`, `length` is that of a sequence.
    pub fn new(lanes: u64, views: usize, length: Option<usize>, tuning: &Tuning) -> Option<Self> {
        /// A window's last sequence is seldom full, so it must have several.
        const SEQUENCES: usize = 8;
        let lanes = lanes as usize;
        // With one lane, a window is all that a view has in hand, and must sample it well.
        let least = tuning.block_bytes * if lanes > 1 { 2 } else { 16 };
        let least = least.max(length.unwrap_or(0) * SEQUENCES * size_of::<u32>());
        let bytes = (2 * tuning.run_bytes / (lanes * views)).max(least).min(tuning.run_bytes);
        (lanes * views > 1).then_some(Self { bytes, lanes })
    }

    pub(super) fn windows(self, runs: &[StoredRun]) -> usize {
        /// A lane also reads the windows at its ends, which its neighbours have a part in.
        const LEAST_FOR_A_LANE: usize = 4;
        let footprint: usize = runs.iter().map(StoredRun::footprint).sum();
        let halves = (2 * footprint / self.bytes).min(LEAST_FOR_A_LANE * self.lanes);
        let least = footprint.div_ceil(self.bytes).max(if self.lanes > 1 { halves } else { 1 });
        // Otherwise several lanes would go on to their next windows in the same step.
        let shares_factor = |count: usize| {
            (2..=self.lanes).any(|it| [count, self.lanes].iter().all(|n| n % it == 0))
        };
        let count = (least..).find(|&count| !shares_factor(count)).unwrap_or(least);
        count.min(runs.iter().map(|run| run.blocks.len()).sum()).max(1)
    }
}

/// How bucketed rows are cut into batches.
#[derive(Clone, Copy)]
pub(crate) struct Buckets {
    pub batch: usize,
    pub max_tokens: Option<u64>,
    /// The sizes are those of numbers, and not lengths.
    pub by_number: bool,
    /// What `pad` does to a length: cuts or pads it to `fixed`, or rounds it up to `multiple`.
    pub fixed: Option<u64>,
    pub multiple: u64,
}

impl Buckets {
    /// What a row of that size takes of `max_tokens`.
    pub fn tokens(&self, size: u64) -> f64 {
        let rounded = || size.div_ceil(self.multiple).saturating_mul(self.multiple);
        if self.by_number { number_of(size) } else { self.fixed.unwrap_or_else(rounded) as f64 }
    }

    /// The batches of a window that starts at `position`, as ranges of its `sorted` sizes.
    pub(super) fn batches(
        &self,
        sorted: impl ExactSizeIterator<Item = u64>,
        position: u64,
        rng: Rng,
    ) -> Result<Vec<Range<usize>>> {
        let Some(budget) = self.max_tokens else {
            return Ok(bucket::by_rows(sorted.len(), position, self.batch, rng));
        };
        let mut lengths: Vec<_> = sorted.map(|size| self.tokens(size)).collect();
        let [least, most] = [lengths.first(), lengths.last()].map(|it| it.copied().unwrap_or(0.0));
        if self.by_number && (least < 0.0 || most > budget as f64) {
            let number = if least < 0.0 { least } else { most };
            return Err(Error::data(format!(
                "max_tokens is {budget}, so the column of bucket_by must be from 0 to that, and a row has {number}"
            ))
            .with_help("filter such rows out with WHERE, or raise max_tokens"));
        } else if most > budget as f64 {
            let cure =
                format!("raise max_tokens, or cut the list with a slice such as x[:{budget}]");
            let what = format!("a row has {most} tokens, and max_tokens is {budget}");
            return Err(Error::data(what).with_help(cure));
        }
        lengths.iter_mut().filter(|length| **length == 0.0).for_each(|length| *length = 1.0);
        Ok(bucket::by_tokens(&lengths, budget, rng))
    }
}
