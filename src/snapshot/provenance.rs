//! Which of the query's rows each stored row is.
//!
//! Runs are permuted and mixed with no seed, so their names and sizes are enough to do it again,
//! and to undo it. A row goes by its number: its partition's in the high bits, and its own in that
//! partition in the low ones. Its place counts through all partitions.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::epoch::deal;
use crate::error::Result;
use crate::random::Rng;
use crate::task::Threads;

const ROW_BITS: u32 = 40;

pub(super) fn number(partition: usize, row: u64) -> u64 {
    (partition as u64) << ROW_BITS | row
}

pub(crate) fn partition_and_row(number: u64) -> (usize, u64) {
    ((number >> ROW_BITS) as usize, number & ((1 << ROW_BITS) - 1))
}

/// How a run was made. A shard does not know its partition or group, which its reader fills in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum RunOrigin {
    /// From the rows of a partition, from one on; permuted by a name, unless they keep their order.
    Written(usize, u64, Option<[usize; 2]>),
    /// As one window of a group of runs.
    Mixed(usize, usize),
}

impl Default for RunOrigin {
    fn default() -> Self {
        Self::Written(0, 0, None)
    }
}

pub(super) fn run_permutation([number, run]: [usize; 2]) -> Rng {
    Rng::new("run", &[0, number as u64, run as u64])
}

pub(super) fn mixed_permutation([pass, group]: [u64; 2], window: usize) -> Rng {
    Rng::new("mixed run", &[pass, group, window as u64])
}

pub(super) fn deal_group(
    run_blocks: impl Iterator<Item = usize>,
    windows: usize,
    name: [u64; 2],
) -> Vec<Vec<u32>> {
    deal(run_blocks, windows, Rng::new("mix", &name))
}

/// A run's origin, its rows and its blocks, which have as many rows as each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct RunShape(pub(super) RunOrigin, pub(super) u32, pub(super) u32);

/// Runs that were mixed with each other.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct MixedGroup {
    pub name: [u64; 2],
    pub windows: usize,
    /// Each with the blocks of it that went in.
    pub runs: Vec<(RunShape, Range<usize>)>,
}

impl MixedGroup {
    /// The blocks of each window, numbered through the runs in turn.
    pub fn deal(&self) -> Vec<Vec<u32>> {
        deal_group(self.runs.iter().map(|it| it.1.len()), self.windows, self.name)
    }

    /// For each block, its run and its rows there.
    fn blocks(&self) -> Vec<(RunShape, Range<u32>)> {
        let of_run = |&(run, ref blocks): &(RunShape, Range<usize>)| {
            let start = move |block: usize| (block * run.1 as usize / run.2 as usize) as u32;
            blocks.clone().map(move |block| (run, start(block)..start(block + 1)))
        };
        self.runs.iter().flat_map(of_run).collect()
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Provenance {
    /// How many rows the query gave in each partition.
    pub partitions: Vec<u64>,
    /// A group has only runs that were written, or that earlier groups made.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) groups: Vec<MixedGroup>,
}

/// Converts between the numbers of rows and their places.
pub(crate) struct PlaceIndex(Vec<u64>);

impl PlaceIndex {
    pub fn new(partitions: &[u64]) -> Self {
        let ends = partitions.iter().scan(0, |end, rows| {
            *end += rows;
            Some(*end)
        });
        Self([0].into_iter().chain(ends).collect())
    }

    pub fn rows(&self) -> u64 {
        self.0[self.0.len() - 1]
    }

    pub fn place(&self, number: u64) -> u64 {
        let (partition, row) = partition_and_row(number);
        self.0[partition] + row
    }

    pub fn number(&self, place: u64) -> u64 {
        let partition = self.0.partition_point(|&start| start <= place) - 1;
        number(partition, place - self.0[partition])
    }
}

impl Provenance {
    /// For each row of a run, which of the rows that it was made from it is.
    fn order(&self, origin: RunOrigin, rows: u32) -> Vec<u32> {
        let mut order: Vec<_> = (0..rows).collect();
        match origin {
            RunOrigin::Written(_, _, None) => {}
            RunOrigin::Written(_, _, Some(name)) => run_permutation(name).shuffle(&mut order),
            RunOrigin::Mixed(group, window) => {
                mixed_permutation(self.groups[group].name, window).shuffle(&mut order)
            }
        }
        order
    }

    /// The number of each of `rows`, which are given by their runs and their indexes there.
    pub(super) fn numbers(&self, rows: &[(RunShape, u32)], threads: &Threads) -> Result<Vec<u64>> {
        let mut waiting = BTreeMap::<RunShape, Vec<(usize, u32)>>::new();
        for (slot, &(run, index)) in rows.iter().enumerate() {
            waiting.entry(run).or_default().push((slot, index));
        }
        let unpermute = |runs: BTreeMap<RunShape, Vec<(usize, u32)>>| {
            let runs = Vec::from_iter(runs);
            threads.map(runs.len(), |run, _| {
                let (RunShape(origin, count, _), rows) = &runs[run];
                let order = self.order(*origin, *count);
                let rows = rows.iter().map(|&(slot, index)| (slot, order[index as usize]));
                Ok((*origin, rows.collect::<Vec<_>>()))
            })
        };
        for (number, group) in self.groups.iter().enumerate().rev() {
            let own = waiting.split_off(&RunShape(RunOrigin::Mixed(number, 0), 0, 0));
            if own.is_empty() {
                continue;
            }
            let (hands, blocks) = (group.deal(), group.blocks());
            for (origin, rows) in unpermute(own)? {
                let RunOrigin::Mixed(_, window) = origin else { continue };
                let hand: Vec<_> = hands[window].iter().map(|&it| &blocks[it as usize]).collect();
                let ends = hand.iter().scan(0, |end, (_, rows)| {
                    *end += rows.len() as u32;
                    Some(*end)
                });
                let ends: Vec<_> = ends.collect();
                for (slot, index) in rows {
                    let block = ends.partition_point(|&end| end <= index);
                    let (run, rows) = hand[block];
                    waiting.entry(*run).or_default().push((slot, rows.end - (ends[block] - index)));
                }
            }
        }
        let mut numbers = vec![0; rows.len()];
        for (origin, rows) in unpermute(waiting)? {
            let RunOrigin::Written(partition, first, _) = origin else { continue };
            for (slot, index) in rows {
                numbers[slot] = number(partition, first + u64::from(index));
            }
        }
        Ok(numbers)
    }

    /// The inverse of [`numbers`](Self::numbers): the indexes that the rows with the sorted
    /// `numbers` have in `runs`, and in all that those were made from.
    pub(super) fn indexes(
        &self,
        runs: impl Iterator<Item = RunShape>,
        numbers: &[u64],
        threads: &Threads,
    ) -> Result<BTreeMap<RunOrigin, Vec<u32>>> {
        let permute = |runs: Vec<(RunOrigin, u32, Vec<u32>)>| {
            let runs: Vec<_> = runs.into_iter().filter(|it| !it.2.is_empty()).collect();
            threads.map(runs.len(), |run, _| {
                let (origin, count, rows) = &runs[run];
                let mut is_wanted = vec![false; *count as usize];
                rows.iter().for_each(|&row| is_wanted[row as usize] = true);
                let found = (0..).zip(self.order(*origin, *count));
                let found = found.filter(|&(_, row)| is_wanted[row as usize]);
                Ok((*origin, found.map(|(index, _)| index).collect::<Vec<u32>>()))
            })
        };
        let mixed = self.groups.iter().flat_map(|group| group.runs.iter().map(|it| it.0));
        let written = std::collections::BTreeSet::from_iter(runs.chain(mixed)).into_iter();
        let written = written.filter_map(|RunShape(origin, count, _)| {
            let RunOrigin::Written(partition, first, _) = origin else { return None };
            let start = number(partition, first);
            let own = within(numbers, start..start + u64::from(count));
            Some((origin, count, own.iter().map(|number| (number - start) as u32).collect()))
        });
        let mut found = BTreeMap::from_iter(permute(written.collect())?);
        for (number, group) in self.groups.iter().enumerate() {
            if group.runs.iter().all(|(run, _)| !found.contains_key(&run.0)) {
                continue;
            }
            let blocks = group.blocks();
            let of_window = |(window, hand): (usize, Vec<u32>)| {
                let (mut count, mut own) = (0, Vec::new());
                for (run, rows) in hand.into_iter().map(|block| &blocks[block as usize]) {
                    let inside = found.get(&run.0).map_or(&[][..], |all| within(all, rows.clone()));
                    own.extend(inside.iter().map(|index| count + index - rows.start));
                    count += rows.len() as u32;
                }
                (RunOrigin::Mixed(number, window), count, own)
            };
            let windows = group.deal().into_iter().enumerate().map(of_window).collect();
            found.extend(permute(windows)?);
        }
        Ok(found)
    }
}

/// Those of `sorted` that lie in `range`.
pub(super) fn within<T: Ord>(sorted: &[T], range: Range<T>) -> &[T] {
    let [start, end] = [range.start, range.end].map(|at| sorted.partition_point(|it| *it < at));
    &sorted[start..end]
}
