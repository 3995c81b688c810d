//! `global_batch`: steps whose rows do not depend on the number of ranks.
//!
//! The epoch is cut into lanes, and a step has the next few rows of each, lane after lane. A rank
//! takes a slice of the step, and so reads only the lanes that its slice touches.

use std::ops::Range;

use super::division::{Division, Last, cannot_keep};
use crate::error::Result;

/// Up to so many ranks, each is to read little more than its share.
const MOST_RANKS: u64 = 64;
pub(crate) const MOST_LANES: u64 = 256;

/// The lanes for steps of `rows`. Changing the rule changes the order of every such run.
pub(crate) fn lanes_for(rows: u64) -> u64 {
    let divisors = |most: u64| (1..=most).filter(move |&it| rows.is_multiple_of(it));
    // What the unluckiest rank of any world reads, in hundredths of its share.
    let worst = |lanes: u64| {
        let read = |world: u64| {
            let touched = |rank: u64| ((rank + 1) * lanes).div_ceil(world) - rank * lanes / world;
            100 * world * (0..world).map(touched).max().unwrap_or(0) / lanes
        };
        divisors(MOST_RANKS).map(read).max().unwrap_or(0)
    };
    let least = divisors(MOST_RANKS).next_back().unwrap_or(1);
    // Under twice its share, to leave room for the windows at a lane's ends.
    let enough = divisors(MOST_LANES).filter(|&lanes| lanes >= least);
    enough.min_by_key(|&lanes| worst(lanes).max(180)).unwrap_or(1)
}

/// Cuts a count of positions into steps.
pub(super) struct GlobalSteps {
    rows: u64,
    lanes: u64,
    /// So many steps are full, and then one ends at each of `later_ends`.
    full: u64,
    later_ends: Vec<u64>,
    pads: bool,
}

impl GlobalSteps {
    pub fn new(total: u64, division: Division, lanes: u64, ranks: u64) -> Result<Self> {
        let rows = division.batch;
        let (mut full, rest) = (total / rows, total % rows);
        let later_ends = match division.last {
            _ if rest == 0 => Vec::new(),
            Last::Drop => Vec::new(),
            // Too few to go round on some world, so the last full step is shared out with them.
            Last::Keep if rest < rows / 2 && full > 0 => {
                full -= 1;
                vec![total - (rows + rest) / 2, total]
            }
            Last::Keep | Last::Pad => vec![total],
        };
        let steps = Self { rows, lanes, full, later_ends, pads: division.last == Last::Pad };
        let is_short = |step| steps.start_of(step + 1) - steps.start_of(step) < ranks;
        if division.last == Last::Keep && (full..steps.count()).any(is_short) {
            return Err(cannot_keep(total, ranks));
        }
        Ok(steps)
    }

    pub fn count(&self) -> u64 {
        self.full + self.later_ends.len() as u64
    }

    pub fn lanes(&self) -> u64 {
        self.lanes
    }

    /// How many positions come before `step`.
    pub fn start_of(&self, step: u64) -> u64 {
        match step.checked_sub(self.full + 1) {
            Some(later) => self.later_ends[later as usize],
            None => step * self.rows,
        }
    }

    /// What `rank` of `ranks` takes of `step`, and how many of those are real. If they are fewer
    /// than a padded batch has, they repeat.
    pub fn slice(&self, step: u64, rank: u64, ranks: u64) -> (Vec<Range<u64>>, u64) {
        let (start, width) = (self.start_of(step), self.rows / self.lanes);
        let real = self.start_of(step + 1) - start;
        let rows = if self.pads { self.rows } else { real };
        let [from, to] = [rank, rank + 1].map(|it| it * (rows / ranks) + it.min(rows % ranks));
        if step >= self.full {
            // The step is padded before it is sliced, so that every world has the same copies.
            let (first, count) = (from % real, (to - from).min(real));
            let laps = [first..real.min(first + count), 0..(first + count).saturating_sub(real)];
            let laps = laps.into_iter().filter(|lap| !lap.is_empty());
            let counts = laps.map(|lap| start + lap.start..start + lap.end);
            return (counts.collect(), real.clamp(from, to) - from);
        }
        let of_lane = |lane: u64| {
            let first = (lane * self.full + step) * width;
            let within = |slot: u64| slot.clamp(lane * width, (lane + 1) * width) - lane * width;
            first + within(from)..first + within(to)
        };
        ((from / width..to.div_ceil(width)).map(of_lane).collect(), to - from)
    }

    /// What is left of `total` after `steps` steps.
    pub fn left_after(&self, steps: u64, total: u64) -> Vec<Range<u64>> {
        let (width, taken) = (self.rows / self.lanes, steps.min(self.full));
        let of_lane =
            |lane: u64| (lane * self.full + taken) * width..(lane + 1) * self.full * width;
        let rest = self.start_of(steps.clamp(self.full, self.count()))..total;
        (0..self.lanes).map(of_lane).chain([rest]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rank_of_up_to_64_touches_lanes_worth_much_more_than_its_share() {
        for rows in (1..=2048).chain([3072, 3840, 5040, 65_536, 1 << 30]) {
            let lanes = lanes_for(rows);
            let division = Division { world: 1, batch: rows, last: Last::Drop, lanes: Some(lanes) };
            let steps = GlobalSteps::new(rows, division, lanes, 1).unwrap();
            for world in (1..=64).filter(|&world| rows.is_multiple_of(world)) {
                let most =
                    (0..world).map(|rank| steps.slice(0, rank, world).0.len()).max().unwrap();
                // A size such as 17 × 19 has no divisor that suits both of those worlds.
                let shares = if rows.is_multiple_of(8) { 2 } else { 3 };
                assert!(
                    most as u64 * world < shares * lanes,
                    "{rows} rows, {lanes} lanes, {world} ranks"
                );
            }
        }
        assert_eq!([8, 64, 192, 1024].map(lanes_for), [8, 64, 64, 64]);
    }
}
