//! Where stages run.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::TaskContext;
use super::stage::{AnyStage, Stage, TaskOutput};
use crate::batch::Cuts;
use crate::error::{Error, Result};
use crate::monitor::StageTimer;
use crate::tuning::Tuning;

pub(crate) trait Runner: Send + Sync {
    /// Runs every task of `stage`, and gives their outputs in order.
    fn run(&self, stage: &dyn AnyStage, context: &TaskContext) -> Result<Vec<Box<dyn TaskOutput>>>;

    /// Has each process run the one task of `stage` before it runs any task of a later stage. That
    /// is how a process gets the tables that functions read. `id` is for [`Self::has_broadcast`].
    fn broadcast(&self, id: usize, stage: &dyn AnyStage, context: &TaskContext) -> Result<()>;

    fn has_broadcast(&self, id: usize) -> bool;

    /// What the tasks that ran in other processes have cut, which this one's plan has not counted.
    fn cuts_elsewhere(&self) -> Cuts {
        Cuts::default()
    }
}

/// Runs tasks on the threads of this process.
pub(crate) struct LocalRunner {
    threads: usize,
    broadcasts: Mutex<BTreeSet<usize>>,
}

impl LocalRunner {
    pub fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { threads, broadcasts: Mutex::default() })
    }
}

impl Runner for LocalRunner {
    fn run(&self, stage: &dyn AnyStage, context: &TaskContext) -> Result<Vec<Box<dyn TaskOutput>>> {
        let counter = context.monitor.count_tasks(stage.task_count(), 0);
        context.threads(self.threads).map(stage.task_count(), |task, threads| {
            let context = context.with_cancel(threads.cancel.clone());
            stage.run_task(task, &context).inspect(|_| counter.add_one())
        })
    }

    fn broadcast(&self, id: usize, stage: &dyn AnyStage, context: &TaskContext) -> Result<()> {
        stage.run_task(0, context)?;
        self.broadcasts.lock().insert(id);
        Ok(())
    }

    fn has_broadcast(&self, id: usize) -> bool {
        self.broadcasts.lock().contains(&id)
    }
}

/// Runs a build's stages one after another. The outputs of each decide what the next is.
///
/// Code that has a driver reads no rows itself, since they may lie on other machines.
pub(crate) struct Driver {
    pub runner: Arc<dyn Runner>,
    pub context: TaskContext,
}

impl Driver {
    pub fn new(runner: Arc<dyn Runner>, context: &TaskContext) -> Self {
        Self { runner, context: context.clone() }
    }

    pub fn run<S: Stage>(&self, stage: &S) -> Result<Vec<S::Output>> {
        let typed = |output: Box<dyn TaskOutput>| match (output as Box<dyn Any>).downcast() {
            Ok(output) => Ok(*output),
            Err(_) => Err(Error::internal("a task gave the output of another stage")),
        };
        self.runner.run(stage, &self.context)?.into_iter().map(typed).collect()
    }

    /// For a stage with one task.
    pub fn run_one<S: Stage>(&self, stage: &S) -> Result<S::Output> {
        self.run(stage)?.pop().ok_or_else(|| Error::internal("a stage has no task"))
    }

    pub fn tuning(&self) -> &Tuning {
        &self.context.tuning
    }

    /// Shows `label` as the loader's progress until the result is dropped.
    pub fn enter(&self, label: &'static str) -> StageTimer {
        self.context.monitor.enter(label)
    }
}
