//! Writes a relation as a snapshot.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arrangement::RowOrder;
use super::blocks::window_count;
use super::mix::{Mixer, TOLERATED_ODDS};
use super::provenance::Provenance;
use super::shards::{PartitionKeys, ShardCache, ShardWriter};
use super::writer::RunWriter;
use super::{Snapshot, StoredRun, TaskRuns};
use crate::error::Result;
use crate::memory::Kind;
use crate::monitor::StageTimer;
use crate::query::Relation;
use crate::rows::{Run, Target};
use crate::task::{Driver, Stage, TaskContext, register_stage};

/// Each of these is called on a snapshot with no rows, and gives one like it. `rows` has the stored
/// columns and, if grouped, its sort keys after them.
impl Snapshot {
    /// Every run depends on its place in the whole. It never has volumes.
    pub fn build(&self, rows: Relation, target: &Target, driver: &Driver) -> Result<Self> {
        self.write(rows, target, driver)?.mixed_evenly(1.0, target, driver)
    }

    /// As [`build`](Self::build), but a large one is left for [`into_volumes`](Self::into_volumes).
    pub fn build_any_size(&self, rows: Relation, target: &Target, driver: &Driver) -> Result<Self> {
        match self.write(rows, target, driver)? {
            large if large.needs_volumes(driver.tuning()) => Ok(large),
            small => small.mixed_evenly(TOLERATED_ODDS, target, driver),
        }
    }

    fn write(&self, rows: Relation, target: &Target, driver: &Driver) -> Result<Self> {
        let (_stage, writer, tuning) =
            (self.enter(driver), RunWriter::new(self, target), driver.tuning());
        let windows = rows.estimated_bytes / tuning.run_bytes as u64;
        let will_mix = !self.arrangement.is_ordered()
            && windows > (tuning.run_bytes / tuning.block_bytes) as u64;
        let is_kept = matches!(target, Target::File(_)) && !will_mix;
        let (sections, partitions) = match self.arrangement.order {
            RowOrder::Grouped => {
                let sections = driver.run_one(&WriteGroups { rows, writer, is_kept })?;
                let rows = sections.iter().flatten().map(|run| u64::from(run.shape().1)).sum();
                (sections, vec![rows])
            }
            _ => {
                let numbers = (0..rows.partitions).collect();
                let all =
                    TaskRuns::joined(driver.run(&WriteRuns { rows, numbers, writer, is_kept })?);
                (vec![all.runs], all.partitions)
            }
        };
        Ok(self
            .with_sections(sections)
            .with_provenance(Provenance { partitions, groups: Vec::new() }))
    }

    fn mixed_evenly(mut self, most_odds: f64, target: &Target, driver: &Driver) -> Result<Self> {
        let unmixed = std::mem::take(&mut self.sections).into_iter();
        let mut mixer = Mixer::new(&self, target, None, driver);
        let mut sections =
            unmixed.map(|it| mixer.mix_evenly(it, most_odds)).collect::<Result<Vec<_>>>()?;
        // On a cluster, rows that were expected to be mixed are still in its shuffle.
        let is_astray = |run: &&mut StoredRun| {
            matches!(target, Target::File(_)) && run.rows.stored_at().is_none()
        };
        let astray: Vec<_> = sections.iter_mut().flatten().filter(is_astray).collect();
        let copies =
            driver.run(&KeepRuns { runs: astray.iter().map(|run| (**run).clone()).collect() })?;
        astray.into_iter().zip(copies).for_each(|(run, copy)| *run = copy);
        let partitions = self.provenance(&driver.context)?.partitions.clone();
        Ok(self
            .with_sections(sections)
            .with_provenance(Provenance { partitions, groups: mixer.groups }))
    }

    /// The runs of a file do not depend on the other files. The rows are the same whether they go
    /// to `target` or, where there are any, come from and go to `shards`. A large one is left for
    /// [`into_volumes`](Self::into_volumes).
    pub fn build_by_file(
        &self,
        rows: Relation,
        target: &Target,
        shards: Option<(&ShardCache, &PartitionKeys)>,
        driver: &Driver,
    ) -> Result<Self> {
        let (_stage, numbers) = (self.enter(driver), rows.numbers_in_files());
        let (writer, is_kept) = (RunWriter::new(self, target), matches!(target, Target::File(_)));
        let stage = WriteRuns { rows, numbers: numbers.clone(), writer, is_kept };
        let runs = match shards {
            None => driver.run(&stage)?,
            Some((shards, keys)) => {
                let all =
                    shards.obtain_partitions(keys, self, Arc::new(stage), driver)?.into_iter();
                all.zip(numbers).map(|(own, it)| own.completed(it, self.arrangement)).collect()
            }
        };
        let TaskRuns { runs, partitions } = TaskRuns::joined(runs);
        let (windows, mut built) =
            (window_count(&runs, driver.tuning()), self.with_sections([runs]));
        let (mut mixer, is_large) = (
            Mixer::new(self, target, shards.map(|it| it.0), driver),
            built.needs_volumes(driver.tuning()),
        );
        if let Some(runs) =
            built.sections.pop_if(|it| !is_large && mixer.is_needed(it, windows, TOLERATED_ODDS))
        {
            built.sections.push(mixer.mix_neighbours(runs, windows)?);
        }
        Ok(built.with_provenance(Provenance { partitions, groups: mixer.groups }))
    }

    fn enter(&self, driver: &Driver) -> StageTimer {
        driver.enter(if self.arrangement.is_ordered() { "storing rows" } else { "shuffling" })
    }
}

#[derive(Deserialize, Serialize)]
struct WriteRuns {
    rows: Relation,
    /// For each partition, what its permutations follow from.
    numbers: Vec<usize>,
    writer: RunWriter,
    is_kept: bool,
}

register_stage!(WriteRuns);

impl Stage for WriteRuns {
    type Output = TaskRuns;

    fn tasks(&self) -> usize {
        self.rows.partitions
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        self.writer.partition(&self.rows, task, self.numbers[task], context)
    }

    fn is_final(&self) -> bool {
        self.is_kept
    }
}

#[typetag::serde]
impl ShardWriter for WriteRuns {
    fn write(&self, task: usize, target: &Target, context: &TaskContext) -> Result<TaskRuns> {
        let writer = RunWriter { target: target.clone(), ..self.writer.clone() };
        writer.partition(&self.rows, task, self.numbers[task], context)
    }
}

#[derive(Deserialize, Serialize)]
struct WriteGroups {
    rows: Relation,
    writer: RunWriter,
    is_kept: bool,
}

register_stage!(WriteGroups);

impl Stage for WriteGroups {
    type Output = Vec<Vec<StoredRun>>;

    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, context: &TaskContext) -> Result<Self::Output> {
        self.writer.groups(&self.rows, context)
    }

    fn is_final(&self) -> bool {
        self.is_kept
    }
}

/// A task copies a run as it is.
#[derive(Deserialize, Serialize)]
struct KeepRuns {
    runs: Vec<StoredRun>,
}

register_stage!(KeepRuns);

impl Stage for KeepRuns {
    type Output = StoredRun;

    fn tasks(&self) -> usize {
        self.runs.len()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        self.runs[task].try_map(|run| Run::copy(run, Kind::Shuffle, context))
    }

    fn is_final(&self) -> bool {
        true
    }
}
