//! Shuffles runs among themselves, until neighbours in the source share a window no more often
//! than chance. That takes a pass when there are more windows than a run has blocks.

use std::hash::Hash;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::blocks::{BlockIndex, window_count};
use super::cache_files::{CacheFiles, PART};
use super::provenance::{MixedGroup, RunOrigin, deal_group, mixed_permutation};
use super::shards::{ShardCache, ShardWriter};
use super::writer::RunWriter;
use super::{Snapshot, StoredRun, TaskRuns};
use crate::chunking::groups_by_size;
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::rows::{LoadedRows, Run, RunReader, Target};
use crate::task::{Driver, Memo, Stage, TaskContext, register_stage};
use crate::tuning::Tuning;

const MAX_PASSES: u64 = 4;
/// Up to here a pass is spared: neighbours then share a window so many times as often as chance,
/// where a shuffle's score allows 2.
pub(crate) const TOLERATED_ODDS: f64 = 1.8;

/// Runs to be mixed with each other, and the name that their permutations follow from.
pub(super) type NamedGroup = ([u64; 2], Vec<StoredRun>);

/// Groups that each take every so-manyth run, which needs the fewest passes.
pub(super) fn strided(runs: Vec<StoredRun>, count: usize, pass: u64) -> Vec<NamedGroup> {
    let count = count.min(runs.len());
    let mut groups = Vec::from_iter((0..count as u64).map(|number| ([pass, number], Vec::new())));
    runs.into_iter().enumerate().for_each(|(index, run)| groups[index % count].1.push(run));
    groups
}

/// Where mixed runs go.
#[derive(Deserialize, Serialize)]
pub(super) enum Destination {
    NextPass,
    Snapshot,
    /// With the cache, and its key there.
    Volume(PathBuf, u128),
}

pub(super) struct Mixer<'a> {
    /// Has the columns of the runs.
    like: &'a Snapshot,
    target: &'a Target,
    shards: Option<&'a ShardCache>,
    driver: &'a Driver,
    /// What it has mixed so far.
    pub groups: Vec<MixedGroup>,
}

impl<'a> Mixer<'a> {
    /// `shards` take the new runs in place of `target`.
    pub fn new(
        like: &'a Snapshot,
        target: &'a Target,
        shards: Option<&'a ShardCache>,
        driver: &'a Driver,
    ) -> Self {
        Self { like, target, shards, driver, groups: Vec::new() }
    }

    /// Whether an epoch of so many `windows` needs `runs` mixed.
    pub fn is_needed(&self, runs: &[StoredRun], windows: usize, most_odds: f64) -> bool {
        !self.like.arrangement.is_ordered()
            && chance_of_sharing_a_block(runs) * windows as f64 > most_odds
    }

    fn blocks_per_run(&self) -> usize {
        let tuning = self.driver.tuning();
        (tuning.run_bytes / tuning.block_bytes).max(2)
    }

    pub fn mix_evenly(
        &mut self,
        mut runs: Vec<StoredRun>,
        most_odds: f64,
    ) -> Result<Vec<StoredRun>> {
        let mut together = 1.0;
        for pass in 1..=MAX_PASSES {
            let windows = window_count(&runs, self.driver.tuning());
            together *= chance_of_sharing_a_block(&runs);
            if self.like.arrangement.is_ordered() || together * windows as f64 <= most_odds {
                break;
            }
            let _stage = self.driver.enter("shuffling again");
            let count = windows.div_ceil(self.blocks_per_run());
            let is_last = pass == MAX_PASSES || together * count as f64 <= most_odds;
            for group in strided(std::mem::take(&mut runs), count, pass) {
                let to = if is_last { Destination::Snapshot } else { Destination::NextPass };
                let group = self.enlist(group);
                runs.extend(
                    self.run(vec![(group, to)], self.driver.tuning().block_bytes)?.concat(),
                );
            }
        }
        Ok(runs)
    }

    /// In groups of neighbours, so that a file that comes or goes leaves the other groups as they
    /// were. An epoch of so many `windows` will have these runs, and perhaps others.
    pub fn mix_neighbours(
        &mut self,
        mut runs: Vec<StoredRun>,
        windows: usize,
    ) -> Result<Vec<StoredRun>> {
        if runs.is_empty() {
            return Ok(runs);
        }
        let (_stage, tuning) = (self.driver.enter("shuffling again"), self.driver.tuning());
        let (mut together, mut least) = (chance_of_sharing_a_block(&runs), tuning.run_bytes as u64);
        for pass in 1..=MAX_PASSES {
            least = least.saturating_mul((self.blocks_per_run() as u64 / 4).max(2));
            let sizes: Vec<_> = runs.iter().map(|run| run.footprint() as u64).collect();
            let total = sizes.iter().sum::<u64>() as f64;
            let mut unmixed = std::mem::take(&mut runs).into_iter();
            for group in groups_by_size(sizes.iter().copied(), least, least.saturating_mul(4)) {
                let share = sizes[group.clone()].iter().sum::<u64>() as f64 / total;
                let group: Vec<_> = unmixed.by_ref().take(group.len()).collect();
                // Two rows meet in a new run if they shared a block, or else by chance.
                together += share / window_count(&group, tuning) as f64;
                let blocks = group.iter().map(|run| run.blocks.len() as u64).sum();
                runs.extend(self.mix_group(([pass, blocks], group))?);
            }
            together = together.min(1.0) * chance_of_sharing_a_block(&runs);
            if together * windows as f64 <= 1.0 {
                break;
            }
        }
        Ok(runs)
    }

    /// The old runs are freed before the next group starts.
    fn mix_group(&mut self, group: NamedGroup) -> Result<Vec<StoredRun>> {
        let (mut hash, block_bytes) = (Xxh3::new(), self.driver.tuning().block_bytes);
        group.0.hash(&mut hash);
        for run in &group.1 {
            let place = run.in_shard.map(|it| (it.key, it.starts[0].unwrap_or(0), it.starts[1]));
            (place, &run.blocks).hash(&mut hash);
        }
        let group = self.enlist(group);
        let Some(shards) = self.shards else {
            return Ok(self.run(vec![(group, Destination::Snapshot)], block_bytes)?.concat());
        };
        let key = |window: usize| {
            let mut hash = hash.clone();
            window.hash(&mut hash);
            hash.digest128()
        };
        let (keys, number) = (Vec::from_iter((0..group.windows).map(key)), group.number);
        let stage = Arc::new(self.stage(vec![(group, Destination::Snapshot)], block_bytes));
        let mixed = shards.obtain_all(&keys, self.like, stage, self.driver)?;
        let runs = mixed.into_iter().flat_map(|task| task.runs).enumerate();
        // A shard may be of a build in which its group had another number.
        Ok(runs
            .map(|(at, run)| StoredRun { origin: RunOrigin::Mixed(number, at), ..run })
            .collect())
    }

    /// Gives the group its number, and its place in the provenance.
    pub fn enlist(&mut self, (name, runs): NamedGroup) -> MixingGroup {
        let (number, windows) = (self.groups.len(), window_count(&runs, self.driver.tuning()));
        let shapes = runs.iter().map(|run| (run.shape(), run.blocks.clone())).collect();
        self.groups.push(MixedGroup { name, windows, runs: shapes });
        MixingGroup { number, name, windows, index: BlockIndex::new(runs.iter()) }
    }

    fn stage(&self, groups: Vec<(MixingGroup, Destination)>, block_bytes: usize) -> MixRuns {
        let (writer, (hands, cache)) = (RunWriter::new(self.like, self.target), Default::default());
        let is_kept = matches!(self.target, Target::File(_))
            && groups.iter().all(|it| matches!(it.1, Destination::Snapshot));
        MixRuns { groups, block_bytes, writer, is_kept, hands, cache }
    }

    /// Gives the new runs of each group, and frees the old.
    pub fn run(
        &self,
        groups: Vec<(MixingGroup, Destination)>,
        block_bytes: usize,
    ) -> Result<Vec<Vec<StoredRun>>> {
        let stage = self.stage(groups, block_bytes);
        let mut mixed = self.driver.run(&stage)?.into_iter();
        let of_group = |(group, _): (MixingGroup, _)| {
            let old = group.index.runs().iter().flat_map(StoredRun::parts).flatten();
            old.cloned().for_each(Run::discard);
            mixed.by_ref().take(group.windows).collect()
        };
        Ok(stage.groups.into_iter().map(of_group).collect())
    }
}

#[derive(Deserialize, Serialize)]
pub(super) struct MixingGroup {
    number: usize,
    name: [u64; 2],
    windows: usize,
    index: BlockIndex,
}

/// A task permutes one window of a group's blocks into a new run.
#[derive(Deserialize, Serialize)]
struct MixRuns {
    groups: Vec<(MixingGroup, Destination)>,
    block_bytes: usize,
    writer: RunWriter,
    is_kept: bool,
    /// The blocks of each window of each group.
    #[serde(skip)]
    hands: Memo<(Vec<Vec<Vec<u32>>>, Reservation)>,
    #[serde(skip)]
    cache: Memo<CacheFiles>,
}

register_stage!(MixRuns);

impl Stage for MixRuns {
    type Output = StoredRun;

    fn tasks(&self) -> usize {
        self.groups.iter().map(|(group, _)| group.windows).sum()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let (mut group, mut window) = (0, task);
        while let Some(rest) = window.checked_sub(self.groups[group].0.windows) {
            (group, window) = (group + 1, rest);
        }
        let Destination::Volume(cache, key) = &self.groups[group].1 else {
            return self.mix(group, window, &self.writer.target, context);
        };
        let files =
            self.cache.get_or_make(|| CacheFiles::open(cache, 0, &context.pool))?.volume(*key);
        let run = self.mix(group, window, &Target::default(), context)?;
        let parts: Vec<_> = run.parts().into_iter().flatten().cloned().collect();
        let (len, mut reader) =
            (parts.iter().map(|it| it.bytes() as u64).sum(), RunReader::new(parts));
        let (name, part, mut end) =
            (files.companion(window as u64, PART), files.part(window as u64), 0);
        files
            .dir
            .replace(&name, len, &context.cancel, |out| reader.fill(out, context).map(drop))?;
        run.try_map(|own| {
            end += own.bytes() as u64;
            own.moved_to(&part, end - own.bytes() as u64, &context.pool)
        })
    }

    fn is_final(&self) -> bool {
        self.is_kept
    }
}

#[typetag::serde]
impl ShardWriter for MixRuns {
    fn write(&self, window: usize, target: &Target, context: &TaskContext) -> Result<TaskRuns> {
        let run =
            StoredRun { origin: RunOrigin::default(), ..self.mix(0, window, target, context)? };
        Ok(TaskRuns { runs: vec![run], partitions: Vec::new() })
    }
}

impl MixRuns {
    fn mix(
        &self,
        group: usize,
        window: usize,
        target: &Target,
        context: &TaskContext,
    ) -> Result<StoredRun> {
        let all = self.hands.get_or_make(|| {
            let groups = self.groups.iter().map(|(group, _)| {
                (group.index.runs().iter().map(|run| run.blocks.len()), group.windows, group.name)
            });
            let blocks = groups.clone().flat_map(|it| it.0).sum::<usize>();
            let memory =
                context.pool.reserve(Kind::Shuffle, blocks * size_of::<u32>(), "mixing")?;
            Ok((
                groups.map(|(sizes, windows, name)| deal_group(sizes, windows, name)).collect(),
                memory,
            ))
        })?;
        let (hand, MixingGroup { number, name, index, .. }) =
            (&all.0[group][window], &self.groups[group].0);
        let writer = RunWriter { target: target.clone(), ..self.writer.clone() };
        let permuted = |codec, part: fn(&StoredRun) -> Option<&Arc<Run>>| {
            let (spans, what) = (index.spans(hand, part), "a window of the shuffle");
            let mut loaded = LoadedRows::read(codec, &spans, Kind::Shuffle, what, context)?;
            mixed_permutation(*name, window).shuffle(&mut loaded.starts);
            Ok::<_, crate::Error>(loaded)
        };
        let loaded = permuted(&writer.codec, |run| Some(&run.rows))?;
        let row = |index: usize| loaded.row_at(loaded.starts[index]);
        let sizes = Tuning { block_bytes: self.block_bytes, ..context.tuning };
        let cuts = Run::even_cuts(loaded.starts.len(), loaded.bytes(), &sizes);
        context.monitor.add_rows(loaded.starts.len());
        let mut run =
            writer.with_tags(Run::write(row, &cuts, &writer.target, context)?, row, context)?;
        drop(loaded);
        let codec = writer.arrangement.number_codec()?;
        let numbers = permuted(&codec, |run| run.numbers.as_ref())?;
        if !numbers.starts.is_empty() {
            let row = |index: usize| numbers.row_at(numbers.starts[index]);
            run.numbers = Some(writer.beside(&run.rows, row, context)?);
        }
        Ok(StoredRun { origin: RunOrigin::Mixed(*number, window), ..run })
    }
}

/// For two rows of one run.
pub(super) fn chance_of_sharing_a_block(runs: &[StoredRun]) -> f64 {
    let (mut sum, mut total) = (0.0, 0.0);
    for StoredRun { rows: run, .. } in runs {
        let (rows, blocks) = (run.rows_in(run.all()) as f64, run.all().len() as f64);
        sum += rows * (rows / blocks - 1.0) / (rows - 1.0).max(1.0);
        total += rows;
    }
    sum / f64::max(total, 1.0)
}
