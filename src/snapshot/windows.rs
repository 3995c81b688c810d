//! One epoch's view of a snapshot: a row for each position, a window at a time.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Arrangement, Snapshot, StoredRun, tag_codec};
use crate::epoch::{bucket, deal};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::random::Rng;
use crate::rows::{LoadedRows, Run};
use crate::task::TaskContext;
use crate::tuning::Tuning;

/// How bucketed rows are cut into batches.
#[derive(Clone, Copy)]
pub(crate) struct Buckets {
    pub batch: usize,
    pub max_tokens: Option<u64>,
    /// What `pad` does to a length: cuts or pads it to `fixed`, or rounds it up to `multiple`.
    pub fixed: Option<u64>,
    pub multiple: u64,
}

impl Buckets {
    fn padded(&self, length: u64) -> u64 {
        self.fixed.unwrap_or_else(|| length.div_ceil(self.multiple).saturating_mul(self.multiple))
    }
}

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

    fn find(&self, block: u32) -> (&StoredRun, Range<usize>) {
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

pub(crate) struct Windows {
    snapshot: Arc<Snapshot>,
    index: BlockIndex,
    /// The blocks of each window. Empty for an ordered snapshot, whose windows are its blocks.
    hands: Vec<Vec<u32>>,
    /// The position at which each window ends.
    ends: Vec<u64>,
    buckets: Option<Buckets>,
    key: [u64; 2],
    _memory: Reservation,
}

impl Windows {
    pub fn new(
        snapshot: &Arc<Snapshot>,
        seed: u64,
        epoch: u64,
        buckets: Option<Buckets>,
        context: &TaskContext,
    ) -> Result<Self> {
        let blocks: usize = snapshot.stored_runs().map(|run| run.blocks.len()).sum();
        let memory = context.pool.reserve(
            Kind::Shuffle,
            blocks * size_of::<u64>(),
            "the order of an epoch's blocks",
        )?;
        let index = BlockIndex::new(snapshot.stored_runs());
        let rows_of = |block: u32| {
            let (run, blocks) = index.find(block);
            run.rows.rows_in(blocks) as u64
        };
        let mut hands = Vec::new();
        let mut ends: Vec<u64> = if snapshot.arrangement == Arrangement::Ordered {
            (0..blocks as u32).map(rows_of).collect()
        } else {
            let mut first = 0;
            for (number, runs) in snapshot.sections.iter().enumerate() {
                let counts = runs.iter().map(|run| run.blocks.len());
                let mut dealt = deal(
                    counts.clone(),
                    window_count(runs, &context.tuning),
                    Rng::new("deal", &[seed, epoch, number as u64]),
                );
                dealt.iter_mut().flatten().for_each(|block| *block += first);
                hands.append(&mut dealt);
                first += counts.sum::<usize>() as u32;
            }
            hands.iter().map(|hand| hand.iter().copied().map(rows_of).sum()).collect()
        };
        (1..ends.len()).for_each(|window| ends[window] += ends[window - 1]);
        Ok(Self {
            snapshot: Arc::clone(snapshot),
            index,
            hands,
            ends,
            buckets,
            key: [seed, epoch],
            _memory: memory,
        })
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The windows up to the last that has rows.
    pub fn count(&self) -> usize {
        self.snapshot.rows().checked_sub(1).map_or(0, |last| self.containing(last) + 1)
    }

    pub fn containing(&self, position: u64) -> usize {
        self.ends.partition_point(|&end| end <= position)
    }

    pub fn positions(&self, window: usize) -> Range<u64> {
        window.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[window]
    }

    fn rng(&self, purpose: &str, window: usize) -> Rng {
        Rng::new(purpose, &[self.key[0], self.key[1], window as u64])
    }

    /// The stretches of blocks that make up `windows`.
    pub(super) fn stretches(&self, windows: &[usize]) -> Vec<(u32, &Run, Range<usize>)> {
        let mut blocks = Vec::new();
        for &window in windows {
            match self.hands.get(window) {
                Some(hand) => blocks.extend(hand),
                None => blocks.push(window as u32),
            }
        }
        blocks.sort_unstable();
        self.index
            .stretches(&blocks)
            .map(|(first, run, blocks)| (first, &*run.rows, blocks))
            .collect()
    }

    /// Reads a window, with its rows in the order of their positions.
    pub fn load(&self, window: usize, context: &TaskContext) -> Result<LoadedRows> {
        let stretches = self.stretches(&[window]).into_iter();
        self.load_from(
            window,
            &stretches.map(|(_, run, blocks)| (run, blocks)).collect::<Vec<_>>(),
            context,
        )
    }

    /// `spans` are the window's blocks, or copies of them.
    pub(super) fn load_from(
        &self,
        window: usize,
        spans: &[(&Run, Range<usize>)],
        context: &TaskContext,
    ) -> Result<LoadedRows> {
        let Snapshot { codec, arrangement, .. } = &*self.snapshot;
        let mut loaded =
            LoadedRows::read(codec, spans, Kind::Shuffle, "a window of the snapshot", context)?;
        if *arrangement == Arrangement::Ordered {
            return Ok(loaded);
        }
        self.rng("window", window).shuffle(&mut loaded.starts);
        if !arrangement.is_tagged() {
            return Ok(loaded);
        }
        let _memory = context.pool.reserve(
            Kind::Shuffle,
            loaded.starts.len() * 32,
            "sorting a window of the snapshot",
        )?;
        let mut tagged: Vec<_> =
            loaded.starts.iter().map(|&start| (codec.tag(loaded.row_at(start)), start)).collect();
        tagged.sort_by_key(|&(tag, _)| tag);
        let ranges = match self.buckets {
            Some(buckets) => {
                self.batches(window, tagged.iter().map(|&(length, _)| length), buckets)?
            }
            None => std::iter::once(0..tagged.len()).collect(),
        };
        loaded.starts =
            ranges.into_iter().flat_map(|range| &tagged[range]).map(|&(_, start)| start).collect();
        Ok(loaded)
    }

    fn batches(
        &self,
        window: usize,
        sorted: impl ExactSizeIterator<Item = u64>,
        buckets: Buckets,
    ) -> Result<Vec<Range<usize>>> {
        let rng = self.rng("buckets", window);
        let Some(budget) = buckets.max_tokens else {
            return Ok(bucket::by_rows(
                sorted.len(),
                self.positions(window).start,
                buckets.batch,
                rng,
            ));
        };
        let lengths: Vec<_> = sorted.map(|length| buckets.padded(length)).collect();
        match lengths.last().filter(|&&longest| longest > budget) {
            Some(longest) => {
                Err(Error::data(format!("a row has {longest} tokens, and max_tokens is {budget}"))
                    .with_help(format!(
                        "raise max_tokens, or cut the list with a slice such as x[:{budget}]"
                    )))
            }
            None => Ok(bucket::by_tokens(&lengths, budget, rng)),
        }
    }

    /// Under a token budget, the position at which each batch ends. Only the lengths are read.
    pub fn batch_ends(&self, threads: usize, context: &TaskContext) -> Result<Option<Vec<u64>>> {
        let Some(buckets) = self.buckets.filter(|buckets| buckets.max_tokens.is_some()) else {
            return Ok(None);
        };
        let codec = tag_codec()?;
        let ends = context.threads(threads).map(self.hands.len(), |window, threads| {
            let context = &context.with_cancel(threads.cancel.clone());
            let spans = self.index.spans(&self.hands[window], |run| run.tags.as_ref());
            let loaded = LoadedRows::read(
                &codec,
                &spans,
                Kind::Shuffle,
                "the lengths of a window",
                context,
            )?;
            let mut lengths: Vec<_> =
                loaded.rows(0..loaded.starts.len()).map(|row| codec.tag(row)).collect();
            lengths.sort_unstable();
            let mut end = self.positions(window).start;
            let ends =
                self.batches(window, lengths.into_iter(), buckets)?.into_iter().map(|rows| {
                    end += rows.len() as u64;
                    end
                });
            Ok(ends.collect::<Vec<_>>())
        })?;
        Ok(Some(ends.concat()))
    }
}
