//! What a client knows of the rows in the shuffle: where each task's are, and how to make them
//! again.
//!
//! Ballista recomputes lost output within a job. It cannot across jobs, and a build needs several,
//! since the sizes that one stage measures decide what the next is.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Weak};

use super::request::{Locations, LostExecutors, Uploaded};
use super::shuffle_files::Location;
use crate::error::{Error, Result};
use crate::rows::{PartId, RemotePart, Response, Run};

/// An executor that is lost more often than this is alive, and cannot be reached.
const MOST_LOSSES: usize = 3;

pub(super) enum Recipe {
    /// The client's own runs, end to end.
    Upload(Vec<Arc<Run>>),
    Stage(SentStage),
}

pub(super) struct SentStage {
    pub label: &'static str,
    /// As one block, so that it can spill.
    pub message: Arc<Run>,
    pub broadcasts: Vec<(usize, Uploaded)>,
    /// What it and they read.
    pub inputs: Vec<PartId>,
}

struct StageRecord {
    /// `None` once no other stage can come to need it.
    recipe: Option<Arc<Recipe>>,
    tasks: usize,
    /// For each task with rows in the shuffle: a hash of them, and where they are, if anywhere.
    outputs: BTreeMap<u32, (u64, Option<Location>)>,
    /// Its files are needed for as long as this lives.
    lease: Weak<()>,
    has_files: bool,
}

#[derive(Default)]
pub(super) struct ShuffleLineage {
    stages: BTreeMap<u32, StageRecord>,
    next: u32,
    losses: HashMap<String, usize>,
}

impl ShuffleLineage {
    pub fn next_number(&mut self) -> u32 {
        self.next += 1;
        self.next
    }

    pub fn add(&mut self, stage: u32, recipe: Recipe, tasks: usize) -> Arc<()> {
        let (recipe, outputs, lease) = (Some(Arc::new(recipe)), BTreeMap::new(), Weak::new());
        self.stages.insert(stage, StageRecord { recipe, tasks, outputs, lease, has_files: false });
        self.lease(stage)
    }

    pub fn lease(&mut self, stage: u32) -> Arc<()> {
        let Some(record) = self.stages.get_mut(&stage) else { return Arc::default() };
        let lease = record.lease.upgrade().unwrap_or_default();
        record.lease = Arc::downgrade(&lease);
        lease
    }

    /// For a stage that is about to run, and so to write files.
    pub fn start(&mut self, stage: u32) -> Result<Arc<Recipe>> {
        let record = self.record(stage)?;
        record.has_files = true;
        record.recipe.clone().ok_or_else(forgotten)
    }

    fn record(&mut self, stage: u32) -> Result<&mut StageRecord> {
        self.stages.get_mut(&stage).ok_or_else(forgotten)
    }

    pub fn note_output(
        &mut self,
        stage: u32,
        task: usize,
        output: Option<(Location, u64)>,
    ) -> Result<()> {
        let outputs = &mut self.record(stage)?.outputs;
        match (outputs.get(&(task as u32)), output) {
            (None, None) => {}
            (known, Some((location, digest))) if known.is_none_or(|it| it.0 == digest) => {
                outputs.insert(task as u32, (digest, Some(location)));
            }
            _ => {
                return Err(Error::state("an executor was lost, and a task that made its rows again gave others")
                    .with_help("run it again; only a query without uuid() and the like can outlast such a loss"));
            }
        }
        Ok(())
    }

    /// Where `parts` are, or else the tasks of each stage that must first run again.
    pub fn locate(&self, parts: &[PartId]) -> Result<Locations, BTreeMap<u32, BTreeSet<usize>>> {
        let (mut locations, mut missing) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for part in parts {
            let (stage, tasks) = match *part {
                PartId::Shuffled(stage, task) => (stage, task..task + 1),
                PartId::Uploaded(stage) => {
                    (stage, 0..self.stages.get(&stage).map_or(1, |it| it.tasks as u32))
                }
                _ => continue,
            };
            for task in tasks {
                match self.stages.get(&stage).and_then(|it| it.outputs.get(&task)?.1.clone()) {
                    Some(location) => locations.push(((stage, task), location)),
                    None => _ = missing.entry(stage).or_default().insert(task as usize),
                }
            }
        }
        if missing.is_empty() { Ok(locations) } else { Err(missing) }
    }

    pub fn lose(&mut self, lost: LostExecutors) -> Result<()> {
        for output in self.stages.values_mut().flat_map(|it| it.outputs.values_mut()) {
            output.1.take_if(|location| lost.contains_key(&location.address));
        }
        for (address, cause) in lost {
            let losses = self.losses.entry(address.clone()).or_default();
            *losses += 1;
            if *losses > MOST_LOSSES {
                return Err(Error::io(format_args!("fetch rows from the executor {address}"), cause)
                    .with_help("the scheduler and every executor must reach it there: check its --listen and --advertise, its disk, and any firewall"));
            }
        }
        Ok(())
    }

    /// The stages whose files are to be removed: those that nothing reads any more, or `all`.
    pub fn take_unused(&mut self, all: bool) -> Vec<u32> {
        let unused = self.stages.iter_mut();
        let unused = unused.filter(|(_, it)| it.has_files && (all || it.lease.strong_count() == 0));
        let forget_files = |(&stage, record): (&u32, &mut StageRecord)| {
            record.outputs.values_mut().for_each(|output| output.1 = None);
            record.has_files = false;
            stage
        };
        unused.map(forget_files).collect()
    }

    /// For a stage that no other can come to need.
    pub fn forget_recipe(&mut self, stage: u32) {
        self.stages.entry(stage).and_modify(|it| it.recipe = None);
    }

    pub fn has_outputs(&self, stage: u32) -> bool {
        self.stages.get(&stage).is_some_and(|it| !it.outputs.is_empty())
    }
}

fn forgotten() -> Error {
    Error::internal("a stage has been forgotten")
}

/// A part of the shuffle, as the client has it, which never reads one.
pub(super) struct LeasedPart {
    pub id: PartId,
    pub _lease: Arc<()>,
}

impl RemotePart for LeasedPart {
    fn id(&self) -> PartId {
        self.id
    }

    fn file(&self) -> Option<(&Path, u64)> {
        None
    }

    fn request(&self, _: Range<u64>) -> Result<Response> {
        Err(self.damaged("a client cannot read the shuffle"))
    }

    fn damaged(&self, detail: &str) -> Error {
        Error::internal(detail)
    }
}
