//! A snapshot that is read while it is built.
//!
//! The partitions are built in an order that is spread evenly over the source. An eighth of each
//! run's blocks are early. The first epoch is a series of rounds, each with the early blocks of the
//! next partitions, and then one with all the other blocks. Those are a uniform sample of the
//! whole, so from there on it is a global shuffle.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::blocks::window_count;
use super::mix::Mixer;
use super::provenance::Provenance;
use super::shards::{PartitionKeys, ShardCache};
use super::writer::RunWriter;
use super::{Snapshot, StoredRun, TaskRuns};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::query::Relation;
use crate::random::Rng;
use crate::rows::Target;
use crate::task::{Driver, TaskContext};

/// One block in so many is early.
const EARLY_DIVISOR: usize = 8;
/// A round draws on at least so many partitions.
const LEAST_PLACES: usize = 8;

pub(crate) struct GrowingSnapshot {
    like: Snapshot,
    seed: u64,
    /// The partitions, as they are to be built.
    order: Vec<usize>,
    built: Mutex<Vec<Option<TaskRuns>>>,
    has_grown: Condvar,
    /// The runs of the last round, once all are built and mixed.
    late: OnceLock<Vec<StoredRun>>,
}

impl GrowingSnapshot {
    /// Its rows will have the columns of `like`.
    pub fn new(like: &Snapshot, partitions: usize, seed: u64) -> Self {
        Self {
            like: like.with_sections([]),
            seed,
            order: spread(0..partitions, &mut Rng::new("progressive", &[seed])),
            built: Mutex::new(vec![None; partitions]),
            has_grown: Condvar::new(),
            late: OnceLock::new(),
        }
    }

    /// Builds what is still missing, and gives the snapshot of the later epochs. It can be called
    /// again after a failure. `rows` may be left out if `shards` has every partition.
    pub fn finish(
        &self,
        rows: Option<&Relation>,
        shards: Option<(&ShardCache, &PartitionKeys)>,
        threads: usize,
        driver: &Driver,
    ) -> Result<Snapshot> {
        let (_stage, context) = (driver.enter("shuffling"), &driver.context);
        let (target, numbers) =
            (&Target::Temporary(Kind::Shuffle), rows.map(Relation::numbers_in_files));
        let write = |partition: usize, target: &Target, context: &TaskContext| {
            let (rows, numbers) = rows.zip(numbers.as_ref()).ok_or_else(|| {
                Error::state("a shard of the snapshot is damaged or gone")
                    .with_help("run it again, which builds it anew")
            })?;
            RunWriter::new(&self.like, target).partition(
                rows,
                partition,
                numbers[partition],
                context,
            )
        };
        let take = |partition: usize, runs: TaskRuns| {
            self.built.lock()[partition] = Some(runs.of_partition(partition));
            self.has_grown.notify_all();
        };
        let mut missing = self.order.clone();
        missing.retain(|&partition| self.built.lock()[partition].is_none());
        if let Some((shards, keys)) = shards {
            shards.obtain(&keys.keys, &missing, &self.like, &write, &take, context)?;
            shards.record_files(keys, context)?;
        } else {
            let counter =
                context.monitor.count_tasks(self.order.len(), self.order.len() - missing.len());
            context.threads(threads).map(missing.len(), |index, threads| {
                let context = &context.with_cancel(threads.cancel.clone());
                take(missing[index], write(missing[index], target, context)?);
                counter.add_one();
                Ok(())
            })?;
        }

        let mut turns: Vec<_> = self.order.iter().copied().zip(0..).collect();
        turns.sort_unstable();
        let (mut whole, mut early, mut late) = (Vec::new(), Vec::new(), Vec::new());
        let mut partitions = Vec::new();
        for (partition, turn) in turns {
            let built = self.built.lock()[partition].clone().unwrap_or_default();
            partitions.extend(built.partitions);
            for run in &built.runs {
                let [before, own, after] = self.split(run, turn);
                whole.push(run.clone());
                early.extend(own);
                late.extend(before.into_iter().chain(after));
            }
        }
        let mut mixer = Mixer::new(&self.like, target, shards.map(|it| it.0), driver);
        let windows = window_count(&whole, driver.tuning());
        if mixer.is_needed(&whole, windows, 1.0) {
            // Apart, so that the last round can be read without the early rows.
            (early, late) =
                (mixer.mix_neighbours(early, windows)?, mixer.mix_neighbours(late, windows)?);
            whole = [&early[..], &late].concat();
        }
        let _ = self.late.set(late);
        self.has_grown.notify_all();
        let provenance = Provenance { partitions, groups: mixer.groups };
        Ok(self.like.with_sections([whole]).with_provenance(provenance))
    }

    /// The blocks before a run's early ones, those, and the rest. `turn` is its partition's.
    fn split(&self, run: &StoredRun, turn: usize) -> [Option<StoredRun>; 3] {
        let blocks = run.blocks.len();
        let count = match blocks / EARLY_DIVISOR {
            _ if self.order.len() <= LEAST_PLACES => 0,
            0 => (blocks + turn % EARLY_DIVISOR) / EARLY_DIVISOR,
            count => count,
        };
        let mut rng = Rng::new("early blocks", &[self.seed, blocks as u64]);
        let start = if count > 0 { rng.below(blocks - count + 1) } else { 0 };
        [0..start, start..start + count, start + count..blocks]
            .map(|blocks| (!blocks.is_empty()).then(|| StoredRun { blocks, ..run.clone() }))
    }

    /// The rounds of the first epoch up to `last`, as sections, and whether no more follow. While
    /// it waits for rows, it keeps calling `wait`.
    pub fn rounds(
        &self,
        last: usize,
        wait: &mut dyn FnMut() -> Result<()>,
    ) -> Result<(Snapshot, bool)> {
        let (mut sections, mut turn, count) = (Vec::new(), 0, self.order.len());
        while turn < count {
            // Each is a quarter of all before it, so the build must keep only a little ahead.
            let (wanted, mut places) = (LEAST_PLACES.max(turn / 4), Vec::new());
            while turn < count && (places.len() < wanted || count - turn < LEAST_PLACES) {
                let partition = self.order[turn];
                let runs = self.wait_for(|built| built[partition].clone(), wait)?.runs;
                let early = runs.iter().filter_map(|run| self.split(run, turn)[1].take());
                places.extend(
                    Some((partition, early.collect::<Vec<_>>())).filter(|it| !it.1.is_empty()),
                );
                turn += 1;
            }
            places.sort_by_key(|(partition, _)| *partition);
            let runs: Vec<_> = places.into_iter().flat_map(|(_, runs)| runs).collect();
            sections.extend((!runs.is_empty()).then_some(runs));
            if sections.len() > last {
                return Ok((self.like.with_sections(sections), false));
            }
        }
        sections.push(self.wait_for(|_| self.late.get().cloned(), wait)?);
        Ok((self.like.with_sections(sections), true))
    }

    fn wait_for<T>(
        &self,
        look: impl Fn(&[Option<TaskRuns>]) -> Option<T>,
        wait: &mut dyn FnMut() -> Result<()>,
    ) -> Result<T> {
        loop {
            if let Some(found) = look(&self.built.lock()) {
                return Ok(found);
            }
            wait()?;
            let mut built = self.built.lock();
            if look(&built).is_none() {
                self.has_grown.wait_for(&mut built, Duration::from_millis(20));
            }
        }
    }
}

/// An order of which every start is spread evenly: the halves take turns, as do their halves.
fn spread(range: std::ops::Range<usize>, rng: &mut Rng) -> Vec<usize> {
    if range.len() < 2 {
        return range.collect();
    }
    let middle = range.start + (range.len() + rng.below(2)) / 2;
    let mut halves = [range.start..middle, middle..range.end].map(|half| spread(half, rng));
    halves.rotate_left(rng.below(2));
    let turns =
        (0..range.len().div_ceil(2)).flat_map(|turn| halves.iter().map(move |it| it.get(turn)));
    turns.flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_start_of_the_order_is_spread_evenly() {
        for count in [0, 1, 2, 9, 64, 100, 1001] {
            let mut order = spread(0..count, &mut Rng::new("test", &[count as u64]));
            for taken in [8, 32].into_iter().filter(|&taken| 2 * taken <= count) {
                let mut start = order[..taken].to_vec();
                start.sort_unstable();
                let stretch = |index: usize| {
                    (index * count / taken).saturating_sub(3)..(index + 1) * count / taken + 3
                };
                assert!(start.iter().enumerate().all(|(index, it)| stretch(index).contains(it)));
            }
            order.sort_unstable();
            assert_eq!(order, Vec::from_iter(0..count));
        }
    }
}
