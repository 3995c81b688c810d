//! Shares the positions of an epoch among ranks and steps. Every rank works out the same answer.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// How an epoch ends when its rows do not fill the last batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Last {
    /// Every row comes, so the last batches may be short.
    Keep,
    /// The rows that fill no batch are left out.
    Drop,
    /// The last batches are filled with copies, which are false in `__real`.
    Pad,
}

/// The settings that decide who gets which positions. A resumed run may change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Division {
    pub world: u64,
    pub batch: u64,
    pub last: Last,
}

#[derive(Clone, Copy)]
pub(crate) struct Batching<'a> {
    /// Ranks take batches in turn, to keep an order. Otherwise each takes one stretch.
    pub in_turn: bool,
    /// Under a token budget, the position at which each batch ends.
    pub ends: Option<&'a [u64]>,
}

/// One batch of one rank.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub positions: Vec<Range<u64>>,
    /// The rows that are real. After them the positions repeat, up to `rows`.
    pub real: usize,
    pub rows: usize,
}

/// Counts the positions that are left to deliver from 0, and cuts that count into batches.
pub(crate) struct Schedule {
    left: Vec<Range<u64>>,
    /// The count at which each range of `left` ends.
    left_ends: Vec<u64>,
    division: Division,
    /// So many batches are full, and then one ends at each of `later_ends`.
    full_batches: u64,
    later_ends: Vec<u64>,
    /// For so many steps, each rank has a stretch of its own.
    stretch_steps: u64,
    /// Under `pad`, batches are filled up to this.
    min_rows: u64,
    pub steps: u64,
    /// Rows that no rank gets.
    pub dropped: u64,
}

impl Schedule {
    pub fn new(mut left: Vec<Range<u64>>, division: Division, batching: Batching) -> Result<Self> {
        left.retain(|range| !range.is_empty());
        let mut total = 0;
        let left_ends = (left.iter())
            .map(|range| {
                total += range.end - range.start;
                total
            })
            .collect();
        let (full_batches, later_ends) = match batching.ends {
            Some(ends) => (0, level(listed_ends(&left, ends), division)?),
            None => even_ends(total, division)?,
        };
        let steps = (full_batches + later_ends.len() as u64) / division.world;
        let stretch_steps = match batching {
            Batching { in_turn: true, .. } => 0,
            Batching { ends: Some(_), .. } => steps.saturating_sub(1),
            _ => full_batches / division.world,
        };
        let min_rows = match division.last {
            Last::Pad if batching.ends.is_none() => division.batch,
            _ => 1,
        };
        let dropped = total - later_ends.last().copied().unwrap_or(full_batches * division.batch);
        Ok(Self {
            left,
            left_ends,
            division,
            full_batches,
            later_ends,
            stretch_steps,
            min_rows,
            steps,
            dropped,
        })
    }

    pub fn step(&self, rank: u64, step: u64) -> Step {
        let batch = match step < self.stretch_steps {
            true => rank * self.stretch_steps + step,
            false => step * self.division.world + rank,
        };
        let counts = self.start_of(batch)..self.start_of(batch + 1);
        let real = counts.end - counts.start;
        // A rank with nothing left still takes its step, on copies of the row before.
        let counts = if real == 0 { counts.end - 1..counts.end } else { counts };
        Step {
            positions: self.positions(counts),
            real: real as usize,
            rows: real.max(self.min_rows) as usize,
        }
    }

    /// The positions that `rank` takes in one stretch, from `step` on.
    pub fn stretch(&self, rank: u64, step: u64) -> Vec<Range<u64>> {
        match self.stretch_steps {
            0 => self.positions(
                self.start_of(step * self.division.world)
                    ..self.start_of(self.steps * self.division.world),
            ),
            steps => self.positions(
                self.start_of(rank * steps + step.min(steps))..self.start_of((rank + 1) * steps),
            ),
        }
    }

    /// The positions that no rank has had once all have taken `steps` steps.
    pub fn left_after(&self, steps: u64) -> Vec<Range<u64>> {
        let world = self.division.world;
        let stretches = (0..world)
            .filter(|_| steps < self.stretch_steps)
            .flat_map(|rank| self.stretch(rank, steps));
        let rest = self.start_of(steps.max(self.stretch_steps).min(self.steps) * world);
        stretches.chain(self.positions(rest..self.left_ends.last().copied().unwrap_or(0))).collect()
    }

    fn start_of(&self, batch: u64) -> u64 {
        match batch.checked_sub(self.full_batches + 1) {
            Some(later) => self.later_ends[later as usize],
            None => batch * self.division.batch,
        }
    }

    fn positions(&self, counts: Range<u64>) -> Vec<Range<u64>> {
        let first = self.left_ends.partition_point(|&end| end <= counts.start);
        let overlaps =
            self.left[first..].iter().zip(&self.left_ends[first..]).map(|(range, &end)| {
                let start = end - (range.end - range.start);
                let position = |count: u64| range.start + count.clamp(start, end) - start;
                position(counts.start)..position(counts.end)
            });
        overlaps.take_while(|range| !range.is_empty()).collect()
    }
}

/// Full batches for as long as all ranks can have one, and then the rest shared evenly.
fn even_ends(total: u64, division: Division) -> Result<(u64, Vec<u64>)> {
    let Division { world, batch, last } = division;
    let (mut full_steps, rest) = (total / (world * batch), total % (world * batch));
    let short_steps = match last {
        _ if rest == 0 => 0,
        Last::Drop => 0,
        Last::Pad => 1,
        Last::Keep if rest >= world => 1,
        // Too few to go round, so the last full step is shared out with them.
        Last::Keep if full_steps > 0 && batch > 1 => {
            full_steps -= 1;
            2
        }
        Last::Keep => return Err(cannot_keep(total, world)),
    };
    let start = full_steps * world * batch;
    let (parts, rows) = (short_steps * world, total - start);
    Ok((
        full_steps * world,
        (1..=parts).map(|part| start + part * (rows / parts) + part.min(rows % parts)).collect(),
    ))
}

/// Where the listed batches end, counted over the positions that are left.
fn listed_ends(left: &[Range<u64>], ends: &[u64]) -> Vec<u64> {
    let (mut counts, mut before) = (Vec::new(), 0);
    for range in left {
        let inside = &ends[ends.partition_point(|&end| end <= range.start)
            ..ends.partition_point(|&end| end < range.end)];
        counts.extend(inside.iter().chain([&range.end]).map(|end| before + end - range.start));
        before += range.end - range.start;
    }
    counts
}

/// Makes the number of batches a multiple of the number of ranks.
fn level(mut ends: Vec<u64>, division: Division) -> Result<Vec<u64>> {
    let (world, total) = (division.world as usize, ends.last().copied().unwrap_or(0));
    let wanted = ends.len().next_multiple_of(world);
    match division.last {
        Last::Drop => ends.truncate(ends.len() / world * world),
        Last::Pad => ends.resize(wanted, total),
        Last::Keep if total < wanted as u64 => return Err(cannot_keep(total, division.world)),
        Last::Keep => {
            while ends.len() < wanted {
                let start = |index: usize| index.checked_sub(1).map_or(0, |before| ends[before]);
                let halves = (0..ends.len()).rev().filter(|&index| ends[index] - start(index) > 1);
                let halves: Vec<_> = halves
                    .map(|index| start(index).midpoint(ends[index]))
                    .take(wanted - ends.len())
                    .collect();
                ends.extend(halves);
                ends.sort_unstable();
            }
        }
    }
    Ok(ends)
}

fn cannot_keep(rows: u64, world: u64) -> Error {
    Error::setting(format!("{rows} rows cannot give {world} ranks the same number of batches with every row once and no batch empty"))
        .with_help("pass --last pad to fill the last batches, or --last drop to leave the odd rows out")
}
