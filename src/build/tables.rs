//! The tables that functions read, which each process that runs them loads for itself.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::functions::fitted::Learned;
use crate::functions::{MemoryBudget, Need};
use crate::plan::{NeedNode, Plan};
use crate::query::Relation;
use crate::task::{Driver, LocalRunner, Stage, TaskContext, register_stage};

/// A process's copy of a plan, and what its functions have loaded.
pub(crate) struct FunctionTables {
    pub plan: Arc<Plan>,
    threads: usize,
    loaded: Mutex<LoadedTables>,
}

#[derive(Default)]
struct LoadedTables {
    nodes: BTreeSet<usize>,
    budget: Option<MemoryBudget>,
}

scoped_tls::scoped_thread_local!(pub(crate) static FUNCTION_TABLES: Arc<FunctionTables>);

impl FunctionTables {
    pub fn new(plan: &Arc<Plan>, threads: usize) -> Arc<Self> {
        Arc::new(Self { plan: Arc::clone(plan), threads, loaded: Mutex::default() })
    }
}

#[derive(Deserialize, Serialize)]
pub(super) enum TableContents {
    Learned(Learned),
    /// Of its view, if it has one.
    Rows(Option<Relation>),
}

/// The tables of the process that is reading a message.
fn own_tables() -> Arc<FunctionTables> {
    FUNCTION_TABLES.with(Arc::clone)
}

/// The stage that is broadcast for one of the plan's needs.
#[derive(Deserialize, Serialize)]
pub(super) struct LoadTable {
    #[serde(skip, default = "own_tables")]
    pub tables: Arc<FunctionTables>,
    pub node: usize,
    pub contents: TableContents,
}

register_stage!(LoadTable);

impl Stage for LoadTable {
    type Output = ();

    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, context: &TaskContext) -> Result<Self::Output> {
        let _stage = context.monitor.enter("loading tables");
        let (all, mut loaded) = (&self.tables.plan.needs.nodes, self.tables.loaded.lock());
        let takes_memory =
            |node: &NeedNode| node.view.is_some() || matches!(node.need, Need::Fitted(_));
        let waiting = (0..all.len())
            .filter(|node| !loaded.nodes.contains(node) && takes_memory(&all[*node]))
            .count();
        let budget =
            loaded.budget.get_or_insert_with(|| MemoryBudget::new(&context.pool, &context.tuning));
        let driver = Driver::new(LocalRunner::new(self.tables.threads), context);
        budget.share(waiting, |budget| match (&all[self.node].need, &self.contents) {
            (Need::Fitted(state), TableContents::Learned(learned)) => {
                state.set_learned(learned.clone());
                state.index(budget, &driver)
            }
            (Need::Loaded(table), TableContents::Rows(rows)) => {
                table.load(rows.clone(), budget, &driver)
            }
            _ => Err(Error::internal("a function was sent what another needs")),
        })?;
        loaded.nodes.insert(self.node);
        Ok(())
    }
}
