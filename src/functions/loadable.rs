//! Something that a function loads before it runs, such as a table or a tokenizer.

use datafusion::logical_expr::LogicalPlan;

use super::store::MemoryBudget;
use crate::error::{Error, Result};
use crate::query::Relation;
use crate::task::Driver;

pub(crate) trait Loadable: Send + Sync {
    /// What `describe` calls it.
    fn label(&self) -> String;

    /// The query whose rows `load` takes.
    fn view(&self) -> Option<&LogicalPlan> {
        None
    }

    /// Each process that runs the function does this for itself, so `driver` runs its stages there.
    fn load(&self, rows: Option<Relation>, budget: &MemoryBudget, driver: &Driver) -> Result<()>;
}

/// What a kernel says when the planner tries it on constants. The planner then leaves the call be.
pub(super) fn not_ready() -> Error {
    Error::internal("a function ran before what it needs was loaded")
}
