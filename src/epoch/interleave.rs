//! Which positions of which views make each step of an interleave.
//!
//! The rows that are taken of a view, in the order of steps and lanes, are cut into passes. Each
//! lane gets one stretch of a pass, just as long as what it takes before the pass ends. So a pass
//! ends for all lanes at once, and a rank reads only its own stretches. When the shares or the
//! division change, what is left of the pass is cut into stretches again, so no step depends on a
//! later one's settings.

use std::iter::once;
use std::ops::Range;

use super::division::Division;
use super::phase::Phase;
use super::positions::Positions;
use super::shares::Shares;
use crate::error::Result;

/// A view with no more rows than so many steps have is not worth cutting into stretches.
const FEW_STEPS: u64 = 4;

/// How many positions each pass over a view has. One is 0 only if a later one is not.
pub(crate) trait PassLengths {
    fn length(&self, view: usize, pass: u64) -> Result<u64>;

    /// Whether all passes over a view have one length.
    fn are_equal(&self) -> bool;
}

/// Positions of one pass over a view, which one lane takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PassSlice {
    pub view: usize,
    pub lane: usize,
    pub pass: u64,
    pub positions: Range<u64>,
}

/// Gives one rank's batches, one after another.
pub(crate) struct Interleaver {
    /// From each step on, the division and the shares. The next to start is the last.
    coming: Vec<(u64, Division, Vec<u64>)>,
    phase: Phase,
    phase_start: u64,
    division: Division,
    views: Vec<ViewCursor>,
    step: u64,
    /// The rank, and how many there are.
    place: [u64; 2],
}

struct ViewCursor {
    /// Those of its first pass.
    rows: u64,
    pass: u64,
    /// What that pass had to give when it began, or when the phase did.
    left: Positions,
    /// The rows that the phase has taken of the view before those.
    first: u64,
    /// For each lane: the count in `left` at which its stretch starts, and which of the rows that
    /// it takes in the phase are there. Empty until it is needed.
    stretches: Vec<(u64, Range<u64>)>,
    /// The rows that each of this rank's lanes has taken in the phase. Empty until it is needed.
    taken: Vec<u64>,
}

impl Interleaver {
    /// Starts at `step`. `divisions` say from which step on each was in force, and the last is that
    /// of `place`, from `step` or before.
    pub fn new(
        shares: &Shares,
        divisions: &[(u64, Division)],
        step: u64,
        place: [u64; 2],
        lengths: &dyn PassLengths,
    ) -> Result<Self> {
        let starts = shares.0.iter().map(|it| it.0).chain(divisions.iter().map(|it| it.0));
        let mut starts: Vec<_> = starts.collect();
        starts.sort_unstable();
        starts.dedup();
        let in_force = |start: u64| {
            let division = divisions[divisions.partition_point(|it| it.0 <= start) - 1].1;
            let own = &shares.0[shares.0.partition_point(|it| it.0 <= start) - 1].1;
            (start, division, own.clone())
        };
        let (_, division, first) = in_force(0);
        let view = |view: usize| {
            let left = match shares.ever_has(view) {
                true => whole_pass(view, 0, lengths)?,
                false => Positions::new([]),
            };
            let (rows, stretches, taken) = (left.total(), Vec::new(), Vec::new());
            Ok(ViewCursor { rows, pass: 0, left, first: 0, stretches, taken })
        };
        let mut all = Self {
            coming: starts[1..].iter().rev().map(|&start| in_force(start)).collect(),
            phase: phase_of(0, division, &first),
            phase_start: 0,
            division,
            views: (0..first.len()).map(view).collect::<Result<_>>()?,
            step,
            place,
        };
        all.enter_phases(lengths).map(|()| all)
    }

    /// Goes on to the phase that the next step is in.
    fn enter_phases(&mut self, lengths: &dyn PassLengths) -> Result<()> {
        while let Some((start, division, shares)) = self.coming.pop_if(|it| it.0 <= self.step) {
            for (view, cursor) in self.views.iter_mut().enumerate() {
                if self.phase.has(view) {
                    cursor.end_phase(view, &self.phase, start - self.phase_start, lengths)?;
                }
            }
            (self.phase, self.phase_start) = (phase_of(start, division, &shares), start);
            self.division = division;
        }
        Ok(())
    }

    /// The rows of the next batch, in their order.
    pub fn next(&mut self, lengths: &dyn PassLengths) -> Result<Vec<PassSlice>> {
        self.enter_phases(lengths)?;
        let ([rank, ranks], rows) = (self.place, self.division.rows());
        let (batch, width) = (rows / ranks, rows / self.phase.lanes() as u64);
        let (from, to) = (rank * batch, (rank + 1) * batch);
        let lanes = (from / width) as usize..to.div_ceil(width) as usize;
        let (mut slices, step) = (Vec::new(), self.step - self.phase_start);
        for (view, cursor) in self.views.iter_mut().enumerate() {
            if self.phase.has(view) {
                cursor.take(view, &self.phase, step, lanes.clone(), lengths, &mut slices)?;
            }
        }
        self.step += 1;
        slices.sort_by_key(|slice| slice.lane);
        // The first and the last lane may be shared with a neighbour.
        let mut end = lanes.start as u64 * width;
        slices.retain_mut(|PassSlice { positions, .. }| {
            let start = end;
            end += positions.end - positions.start;
            let position = |slot: u64| positions.start + slot.clamp(start, end) - start;
            *positions = position(from)..position(to);
            !positions.is_empty()
        });
        Ok(slices)
    }
}

fn phase_of(start: u64, division: Division, shares: &[u64]) -> Phase {
    let lanes = division.lanes.unwrap_or(division.world);
    Phase::new(start, lanes, division.rows() / lanes, shares)
}

fn whole_pass(view: usize, pass: u64, lengths: &dyn PassLengths) -> Result<Positions> {
    Ok(Positions::new(once(0..lengths.length(view, pass)?)))
}

impl ViewCursor {
    /// Whether all lanes take from the front of `left`.
    fn is_shared(&self, phase: &Phase) -> bool {
        self.rows <= FEW_STEPS * phase.rows || phase.lanes() == 1
    }

    fn end(&self) -> u64 {
        self.first + self.left.total()
    }

    /// Goes to the pass of the row that the phase takes after so many `rows` of the view.
    fn reach(&mut self, view: usize, rows: u64, lengths: &dyn PassLengths) -> Result<()> {
        while rows >= self.end() {
            (self.first, self.pass) = (self.end(), self.pass + 1);
            if lengths.are_equal() {
                let length = lengths.length(view, self.pass)?;
                let passes = (rows - self.first) / length;
                (self.first, self.pass) = (self.first + passes * length, self.pass + passes);
            }
            self.left = whole_pass(view, self.pass, lengths)?;
            self.stretches.clear();
        }
        Ok(())
    }

    fn cut_stretches(&mut self, view: usize, phase: &Phase) {
        if self.stretches.is_empty() {
            let [from, to] = [self.first, self.end()].map(|it| phase.split_among_lanes(view, it));
            let stretches = from.into_iter().zip(to).scan(0, |end, (from, to)| {
                Some((std::mem::replace(end, *end + to - from), from..to))
            });
            self.stretches = stretches.collect();
        }
    }

    /// Adds what `lanes` take of the view in `step` of the phase.
    fn take(
        &mut self,
        view: usize,
        phase: &Phase,
        step: u64,
        lanes: Range<usize>,
        lengths: &dyn PassLengths,
        slices: &mut Vec<PassSlice>,
    ) -> Result<()> {
        let rows_of = phase.rows_in(view, step);
        let mut wanted: Vec<_> = lanes.clone().map(&rows_of).collect();
        let mut give = |cursor: &Self, lane: usize, counts: Range<u64>| {
            let slice = |positions| PassSlice { view, lane, pass: cursor.pass, positions };
            slices.extend(cursor.left.at(counts).map(slice));
        };
        if self.is_shared(phase) {
            let mut next = phase.before(view, step) + (0..lanes.start).map(&rows_of).sum::<u64>();
            for (lane, wanted) in lanes.zip(wanted) {
                let end = next + wanted;
                while next < end {
                    self.reach(view, next, lengths)?;
                    let to = end.min(self.end());
                    give(self, lane, next - self.first..to - self.first);
                    next = to;
                }
            }
            return Ok(());
        }
        if self.taken.is_empty() {
            self.reach(view, phase.before(view, step), lengths)?;
            self.taken = lanes.clone().map(|lane| phase.of_lane_before(view, lane, step)).collect();
        }
        while wanted.iter().any(|&rows| rows > 0) {
            self.cut_stretches(view, phase);
            for (own, lane) in lanes.clone().enumerate() {
                let ((start, rows), taken) = (&self.stretches[lane], self.taken[own]);
                let (from, count) = (start + taken - rows.start, wanted[own].min(rows.end - taken));
                give(self, lane, from..from + count);
                (self.taken[own], wanted[own]) = (taken + count, wanted[own] - count);
            }
            if wanted.iter().any(|&rows| rows > 0) {
                self.reach(view, self.end(), lengths)?;
            }
        }
        Ok(())
    }

    /// Leaves what no lane has taken in the phase's `steps` to the next.
    fn end_phase(
        &mut self,
        view: usize,
        phase: &Phase,
        steps: u64,
        lengths: &dyn PassLengths,
    ) -> Result<()> {
        let rows = phase.before(view, steps);
        self.reach(view, rows, lengths)?;
        let (mut untaken, mut end) = (Vec::new(), rows - self.first);
        if !self.is_shared(phase) {
            self.cut_stretches(view, phase);
            for (lane, (start, rows)) in self.stretches.iter().enumerate() {
                end = start + rows.end - rows.start;
                untaken.push(start + phase.of_lane_before(view, lane, steps) - rows.start..end);
            }
        }
        untaken.push(end..self.left.total());
        self.left = Positions::new(untaken.into_iter().flat_map(|counts| self.left.at(counts)));
        (self.first, self.stretches, self.taken) = (0, Vec::new(), Vec::new());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::epoch::{Last, lanes_for};
    use crate::random::Rng;

    /// Passes that are longer by up to `varies`.
    struct Views {
        rows: Vec<u64>,
        varies: u64,
    }

    impl PassLengths for Views {
        fn length(&self, view: usize, pass: u64) -> Result<u64> {
            Ok(self.rows[view] + pass % (self.varies + 1))
        }

        fn are_equal(&self) -> bool {
            self.varies == 0
        }
    }

    fn rows_of(slices: Vec<PassSlice>) -> Vec<(usize, u64, u64)> {
        let rows = |slice: PassSlice| {
            slice.positions.map(move |position| (slice.view, slice.pass, position))
        };
        slices.into_iter().flat_map(rows).collect()
    }

    #[test]
    fn steps_have_the_shares_and_passes_are_whole_wherever_a_rank_starts() {
        const STEPS: u64 = 60;
        for seed in 0..150 {
            let mut rng = Rng::new("test", &[seed]);
            let mut pick = |choices: &[u64]| choices[rng.below(choices.len())];
            let count = pick(&[1, 2, 3, 9]) as usize;
            let rows = (0..count).map(|_| pick(&[1, 5, 60, 200, 333, 5000])).collect();
            let views = Views { rows, varies: pick(&[0, 0, 3]) };
            let mut drawn = [0, 7, 31].map(|step| {
                let shares = (0..count).map(|_| pick(&[0, 1, 30, 70, 333]) as f64);
                (step, shares.collect::<Vec<_>>())
            });
            drawn.iter_mut().for_each(|it| it.1[pick(&[0, 1, 2]) as usize % count] += 1.0);
            let shares = Shares::new(Vec::new(), drawn.to_vec());
            let is_global = pick(&[0, 1]) == 1;
            let divisions = [0, pick(&[5, 7, 40])].map(|start| {
                let (world, batch, last) = (pick(&[1, 2, 3, 6]), pick(&[1, 4, 8]), Last::Keep);
                let rows = world * batch;
                let global = Division { world: 1, batch: rows, last, lanes: Some(lanes_for(rows)) };
                (
                    start,
                    if is_global { global } else { Division { world, batch, last, lanes: None } },
                )
            });

            let mut seen = vec![(0, Vec::new()); count];
            let mut running: Vec<Interleaver> = Vec::new();
            for step in 0..STEPS {
                let known = &divisions[..divisions.partition_point(|it| it.0 <= step)];
                let (start, division) = known[known.len() - 1];
                let ranks = if is_global { pick(&[1, division.batch]) } else { division.world };
                let open =
                    |rank, ranks| Interleaver::new(&shares, known, step, [rank, ranks], &views);
                if step == start {
                    let world = division.world;
                    running = (0..world).map(|rank| open(rank, world).unwrap()).collect();
                }
                let next = |it: &mut Interleaver| rows_of(it.next(&views).unwrap());
                let batches: Vec<_> = running.iter_mut().map(next).collect();
                if step % 6 == 0 {
                    let afresh = (0..ranks).flat_map(|rank| next(&mut open(rank, ranks).unwrap()));
                    assert_eq!(afresh.collect::<Vec<_>>(), batches.concat(), "seed {seed}");
                }
                let now = &drawn[drawn.partition_point(|it| it.0 <= step) - 1].1;
                for batch in batches.iter().chain([&batches.concat()]) {
                    for (view, share) in now.iter().enumerate() {
                        let due = batch.len() as f64 * share / now.iter().sum::<f64>();
                        let rows = batch.iter().filter(|row| row.0 == view).count();
                        assert!((rows as f64 - due).abs() < 1.0, "seed {seed}, step {step}");
                    }
                }
                assert_eq!(batches.concat().len() as u64, division.rows());
                for (view, pass, position) in batches.concat() {
                    let (current, positions) = &mut seen[view];
                    if pass != *current {
                        positions.sort_unstable();
                        let length = views.length(view, *current).unwrap();
                        assert_eq!((pass, &*positions), (*current + 1, &Vec::from_iter(0..length)));
                        (*current, *positions) = (pass, Vec::new());
                    }
                    assert!(!positions.contains(&position), "seed {seed}, step {step}");
                    positions.push(position);
                }
            }
        }
    }

    #[test]
    fn a_rare_view_has_its_share_over_a_billion_steps() {
        let phase = Phase::new(0, 64, 16, &[999_999, 1]);
        assert!(phase.before(1, 1_000_000_000).abs_diff(1_024_000) < 40);
        assert!(phase.of_lane_before(1, 5, 1_000_000_000).abs_diff(16_000) < 400);
    }
}
