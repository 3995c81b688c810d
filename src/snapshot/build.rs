//! Writes a relation as a snapshot.

use serde::{Deserialize, Serialize};

use super::arrangement::RowOrder;
use super::blocks::window_count;
use super::mix::Mixer;
use super::provenance::Provenance;
use super::shards::{PartitionKeys, ShardCache};
use super::writer::RunWriter;
use super::{Snapshot, StoredRun, TaskRuns};
use crate::error::Result;
use crate::monitor::StageTimer;
use crate::query::Relation;
use crate::rows::Target;
use crate::task::{Driver, Stage, TaskContext, register_stage};

/// Each of these is called on a snapshot with no rows, and gives one like it. `rows` has the stored
/// columns and, if grouped, its sort keys after them.
impl Snapshot {
    /// Every run depends on its place in the whole.
    pub fn build(&self, rows: Relation, target: &Target, driver: &Driver) -> Result<Self> {
        let (_stage, writer) = (self.enter(driver), RunWriter::new(self, target));
        let (sections, partitions) = match self.arrangement.order {
            RowOrder::Grouped => {
                let sections = driver.run_one(&WriteGroups { rows, writer })?;
                let rows = sections.iter().flatten().map(|run| u64::from(run.shape().1)).sum();
                (sections, vec![rows])
            }
            _ => {
                let numbers = (0..rows.partitions).collect();
                let all = TaskRuns::joined(driver.run(&WriteRuns { rows, numbers, writer })?);
                (vec![all.runs], all.partitions)
            }
        };
        let mut mixer = Mixer::new(self, target, None, driver);
        let sections = sections.into_iter().map(|section| mixer.mix_evenly(section));
        let snapshot = self.with_sections(sections.collect::<Result<Vec<_>>>()?);
        Ok(snapshot.with_provenance(Provenance { partitions, groups: mixer.groups }))
    }

    /// The runs of a file do not depend on the other files. The rows are the same whether they go
    /// to `target` or, where there are any, come from and go to `shards`.
    pub fn build_by_file(
        &self,
        rows: Relation,
        target: &Target,
        shards: Option<(&ShardCache, &PartitionKeys)>,
        driver: &Driver,
    ) -> Result<Self> {
        let (_stage, numbers) = (self.enter(driver), rows.numbers_in_files());
        let runs = match shards {
            None => {
                driver.run(&WriteRuns { rows, numbers, writer: RunWriter::new(self, target) })?
            }
            Some((shards, keys)) => {
                let write = |partition: usize, target: &Target, context: &TaskContext| {
                    let writer = RunWriter::new(self, target);
                    writer.partition(&rows, partition, numbers[partition], context)
                };
                let all =
                    shards.obtain_partitions(keys, self, &write, &driver.context)?.into_iter();
                all.zip(numbers).map(|(own, it)| own.completed(it, self.arrangement)).collect()
            }
        };
        let TaskRuns { mut runs, partitions } = TaskRuns::joined(runs);
        let windows = window_count(&runs, driver.tuning());
        let mut mixer = Mixer::new(self, target, shards.map(|it| it.0), driver);
        if mixer.is_needed(&runs, windows) {
            runs = mixer.mix_neighbours(runs, windows)?;
        }
        Ok(self
            .with_sections([runs])
            .with_provenance(Provenance { partitions, groups: mixer.groups }))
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
}

#[derive(Deserialize, Serialize)]
struct WriteGroups {
    rows: Relation,
    writer: RunWriter,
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
}
