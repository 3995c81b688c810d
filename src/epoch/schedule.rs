//! Shares the positions of an epoch among ranks and steps. Every rank works out the same answer.

use std::ops::Range;

use super::division::{Division, Last, cannot_keep};
use super::lanes::GlobalSteps;
use super::positions::Positions;
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) struct Batching<'a> {
    /// Ranks take batches in turn, to keep an order. Otherwise each takes one stretch.
    pub in_turn: bool,
    /// Under a token budget, the position at which each batch ends.
    pub ends: Option<&'a [u64]>,
    /// Under `global_batch`: the lanes in use, which are the division's or one, and the ranks that
    /// share each step.
    pub lanes: u64,
    pub ranks: u64,
}

/// One batch of one rank.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub positions: Vec<Range<u64>>,
    /// So many of the first rows are real. The positions repeat, up to `rows`.
    pub real: usize,
    pub rows: usize,
}

/// Counts the positions that are left to deliver from 0, and cuts that count into batches.
pub(crate) struct Schedule {
    left: Positions,
    cut: StepCut,
    /// Under `pad`, batches are filled up to this.
    min_rows: u64,
    pub steps: u64,
    /// Rows that no rank gets.
    pub dropped: u64,
}

enum StepCut {
    ByRank(RankBatches),
    /// With the ranks that share each step.
    Global(GlobalSteps, u64),
}

impl Schedule {
    pub fn new(left: Vec<Range<u64>>, division: Division, batching: Batching) -> Result<Self> {
        let (left, Batching { lanes, ranks, .. }) = (Positions::new(left), batching);
        let (steps, taken, batch, cut) = if division.lanes.is_some() {
            let cut = GlobalSteps::new(left.total(), division, lanes, ranks)?;
            let steps = cut.count();
            (steps, cut.start_of(steps), division.batch / ranks, StepCut::Global(cut, ranks))
        } else {
            let cut = RankBatches::new(&left, division, batching)?;
            let steps = cut.steps;
            (steps, cut.start_of(steps * division.world), division.batch, StepCut::ByRank(cut))
        };
        let min_rows =
            if division.last == Last::Pad && batching.ends.is_none() { batch } else { 1 };
        Ok(Self { dropped: left.total() - taken, left, cut, min_rows, steps })
    }

    pub fn step(&self, rank: u64, step: u64) -> Step {
        let (counts, real) = match &self.cut {
            StepCut::ByRank(cut) => {
                let Range { start, end } = cut.batch(rank, step);
                // A rank with nothing left still takes its step, on copies of the row before.
                (std::iter::once(start - u64::from(start == end)..end).collect(), end - start)
            }
            StepCut::Global(cut, ranks) => cut.slice(step, rank, *ranks),
        };
        Step {
            positions: self.positions(counts),
            real: real as usize,
            rows: real.max(self.min_rows) as usize,
        }
    }

    /// Whether a batch has a little of several stretches, each of which goes on in the next.
    pub fn has_lanes(&self) -> bool {
        matches!(&self.cut, StepCut::Global(cut, _) if cut.lanes() > 1)
    }

    /// Where there are no lanes, the positions that `rank` goes through, from `step` on.
    pub fn stretch(&self, rank: u64, step: u64) -> Vec<Range<u64>> {
        self.positions([match &self.cut {
            StepCut::ByRank(cut) => cut.stretch(rank, step, self.steps),
            StepCut::Global(cut, _) => cut.start_of(step)..cut.start_of(self.steps),
        }])
    }

    /// The positions that no rank has had once all have taken `steps` steps.
    pub fn left_after(&self, steps: u64) -> Vec<Range<u64>> {
        self.positions(match &self.cut {
            StepCut::ByRank(cut) => cut.left_after(steps, self.left.total()),
            StepCut::Global(cut, _) => cut.left_after(steps, self.left.total()),
        })
    }

    fn positions(&self, counts: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
        counts.into_iter().flat_map(|counts| self.left.at(counts)).collect()
    }
}

/// Cuts a count of positions into the batches of each rank.
struct RankBatches {
    division: Division,
    /// So many batches are full, and then one ends at each of `later_ends`.
    full_batches: u64,
    later_ends: Vec<u64>,
    /// For so many steps, each rank has a stretch of its own.
    stretch_steps: u64,
    steps: u64,
}

impl RankBatches {
    fn new(left: &Positions, division: Division, batching: Batching) -> Result<Self> {
        let (full_batches, later_ends) = match batching.ends {
            Some(ends) => (0, level(listed_ends(left.ranges(), ends), division)?),
            None => even_ends(left.total(), division)?,
        };
        let steps = (full_batches + later_ends.len() as u64) / division.world;
        let stretch_steps = match batching {
            Batching { in_turn: true, .. } => 0,
            Batching { ends: Some(_), .. } => steps.saturating_sub(1),
            _ => full_batches / division.world,
        };
        Ok(Self { division, full_batches, later_ends, stretch_steps, steps })
    }

    fn batch(&self, rank: u64, step: u64) -> Range<u64> {
        let batch = match step < self.stretch_steps {
            true => rank * self.stretch_steps + step,
            false => step * self.division.world + rank,
        };
        self.start_of(batch)..self.start_of(batch + 1)
    }

    fn stretch(&self, rank: u64, step: u64, end: u64) -> Range<u64> {
        let (first, end) = match self.stretch_steps {
            0 => (step * self.division.world, end * self.division.world),
            steps => (rank * steps + step.min(steps), (rank + 1) * steps),
        };
        self.start_of(first)..self.start_of(end)
    }

    fn left_after(&self, steps: u64, total: u64) -> Vec<Range<u64>> {
        let world = self.division.world;
        let stretches = (0..world)
            .filter(|_| steps < self.stretch_steps)
            .map(|rank| self.stretch(rank, steps, self.steps));
        let rest = self.start_of(steps.max(self.stretch_steps).min(self.steps) * world);
        stretches.chain(std::iter::once(rest..total)).collect()
    }

    fn start_of(&self, batch: u64) -> u64 {
        match batch.checked_sub(self.full_batches + 1) {
            Some(later) => self.later_ends[later as usize],
            None => batch * self.division.batch,
        }
    }
}

/// Full batches for as long as all ranks can have one, and then the rest shared evenly.
fn even_ends(total: u64, division: Division) -> Result<(u64, Vec<u64>)> {
    let Division { world, batch, last, .. } = division;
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
