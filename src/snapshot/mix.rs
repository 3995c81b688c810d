//! Shuffles runs among themselves, until neighbours in the source share a window no more often
//! than chance. That takes a pass when there are more windows than a run has blocks.

use std::hash::Hash;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::blocks::{BlockIndex, window_count};
use super::provenance::{MixedGroup, RunOrigin, mixed_permutation};
use super::shards::ShardCache;
use super::writer::RunWriter;
use super::{Snapshot, StoredRun, TaskRuns};
use crate::chunking::groups_by_size;
use crate::error::Result;
use crate::memory::Kind;
use crate::rows::{LoadedRows, Run, Target};
use crate::task::{Driver, Stage, TaskContext, register_stage};

const MAX_PASSES: u64 = 4;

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
    pub fn is_needed(&self, runs: &[StoredRun], windows: usize) -> bool {
        !self.like.arrangement.is_ordered()
            && chance_of_sharing_a_block(runs) * windows as f64 > 1.0
    }

    fn blocks_per_run(&self) -> usize {
        let tuning = self.driver.tuning();
        (tuning.run_bytes / tuning.block_bytes).max(2)
    }

    /// In groups that each take every so-manyth run, which needs the fewest passes.
    pub fn mix_evenly(&mut self, mut runs: Vec<StoredRun>) -> Result<Vec<StoredRun>> {
        let mut together = 1.0;
        for pass in 1..=MAX_PASSES {
            let windows = window_count(&runs, self.driver.tuning());
            together *= chance_of_sharing_a_block(&runs);
            if self.like.arrangement.is_ordered() || together * windows as f64 <= 1.0 {
                break;
            }
            let _stage = self.driver.enter("shuffling again");
            let count = windows.div_ceil(self.blocks_per_run()).min(runs.len());
            let mut groups = vec![Vec::new(); count];
            runs.drain(..).enumerate().for_each(|(index, run)| groups[index % count].push(run));
            for (number, group) in groups.into_iter().enumerate() {
                runs.extend(self.mix_group(group, [pass, number as u64])?);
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
                runs.extend(self.mix_group(group, [pass, blocks])?);
            }
            together = together.min(1.0) * chance_of_sharing_a_block(&runs);
            if together * windows as f64 <= 1.0 {
                break;
            }
        }
        Ok(runs)
    }

    /// The old runs are freed before the next group starts. The permutations follow from `name`.
    fn mix_group(&mut self, runs: Vec<StoredRun>, name: [u64; 2]) -> Result<Vec<StoredRun>> {
        let group = MixedGroup {
            name,
            windows: window_count(&runs, self.driver.tuning()),
            runs: runs.iter().map(|run| (run.shape(), run.blocks.clone())).collect(),
        };
        let mut mixed = self.write_group(runs, &group)?;
        for (window, run) in mixed.iter_mut().enumerate() {
            run.origin = RunOrigin::Mixed(self.groups.len(), window);
        }
        self.groups.push(group);
        Ok(mixed)
    }

    fn write_group(&self, runs: Vec<StoredRun>, group: &MixedGroup) -> Result<Vec<StoredRun>> {
        let (name, count) = (group.name, group.windows);
        let stage = MixRuns {
            index: BlockIndex::new(runs.iter()),
            windows: group.deal(),
            name,
            writer: RunWriter::new(self.like, self.target),
        };
        let Some(shards) = self.shards else {
            let mixed = self.driver.run(&stage)?;
            runs.iter().flat_map(StoredRun::parts).flatten().cloned().for_each(Run::discard);
            return Ok(mixed);
        };
        let mut hash = Xxh3::new();
        name.hash(&mut hash);
        for run in &runs {
            let place = run.in_shard.map(|it| (it.key, it.starts[0].unwrap_or(0), it.starts[1]));
            (place, &run.blocks).hash(&mut hash);
        }
        let key = |window: usize| {
            let mut hash = hash.clone();
            window.hash(&mut hash);
            hash.digest128()
        };
        let keys: Vec<_> = (0..count).map(key).collect();
        let write = |window, target: &Target, context: &TaskContext| {
            let run = stage.write(window, &RunWriter::new(self.like, target), context)?;
            Ok(TaskRuns { runs: vec![run], partitions: Vec::new() })
        };
        let mixed = shards.obtain_all(&keys, self.like, &write, &self.driver.context)?;
        Ok(mixed.into_iter().flat_map(|task| task.runs).collect())
    }
}

/// A task permutes one window of blocks into a new run.
#[derive(Deserialize, Serialize)]
struct MixRuns {
    index: BlockIndex,
    windows: Vec<Vec<u32>>,
    name: [u64; 2],
    writer: RunWriter,
}

register_stage!(MixRuns);

impl Stage for MixRuns {
    type Output = StoredRun;

    fn tasks(&self) -> usize {
        self.windows.len()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        self.write(task, &self.writer, context)
    }
}

impl MixRuns {
    fn write(&self, task: usize, writer: &RunWriter, context: &TaskContext) -> Result<StoredRun> {
        let permuted = |codec, part: fn(&StoredRun) -> Option<&Arc<Run>>| {
            let (spans, what) =
                (self.index.spans(&self.windows[task], part), "a window of the shuffle");
            let mut loaded = LoadedRows::read(codec, &spans, Kind::Shuffle, what, context)?;
            mixed_permutation(self.name, task).shuffle(&mut loaded.starts);
            Ok::<_, crate::Error>(loaded)
        };
        let loaded = permuted(&writer.codec, |run| Some(&run.rows))?;
        let row = |index: usize| loaded.row_at(loaded.starts[index]);
        let cuts = Run::even_cuts(loaded.starts.len(), loaded.bytes(), &context.tuning);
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
        Ok(run)
    }
}

/// For two rows of one run.
fn chance_of_sharing_a_block(runs: &[StoredRun]) -> f64 {
    let (mut sum, mut total) = (0.0, 0.0);
    for StoredRun { rows: run, .. } in runs {
        let (rows, blocks) = (run.rows_in(run.all()) as f64, run.all().len() as f64);
        sum += rows * (rows / blocks - 1.0) / (rows - 1.0).max(1.0);
        total += rows;
    }
    sum / f64::max(total, 1.0)
}
