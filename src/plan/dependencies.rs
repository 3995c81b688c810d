//! Hides from the planner which columns are keys.
//!
//! It adds the columns that a key determines to a `GROUP BY` of that key, and takes a window over
//! a key to have no peers. But it still trusts a key after `unnest`, and takes a cast of one for
//! it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, FunctionalDependencies};
use datafusion::error::Result;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Distinct, LogicalPlan};
use sqlparser::ast::TableFactor;

#[derive(Debug, Default)]
pub(super) struct HideKeys {
    /// Leaves those of a single `GROUP BY`, for a query that selects a column that one determines.
    pub keeps_sound: AtomicBool,
    pub has_hidden: AtomicBool,
    /// The next call is for the table that this one asked DataFusion to plan.
    is_delegating: AtomicBool,
}

impl RelationPlanner for HideKeys {
    fn plan_relation(
        &self,
        table: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if self.is_delegating.fetch_not(Ordering::Relaxed) {
            return Ok(RelationPlanning::Original(Box::new(table)));
        }
        let mut plan = context.plan(table)?;
        if has_keys(&plan) && !(self.keeps_sound.load(Ordering::Relaxed) && is_sound(&plan)?) {
            self.has_hidden.store(true, Ordering::Relaxed);
            plan = without_keys(plan)?.data;
        }
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }
}

fn has_keys(plan: &LogicalPlan) -> bool {
    !plan.schema().functional_dependencies().is_empty()
}

fn is_sound(plan: &LogicalPlan) -> Result<bool> {
    let misleads = |step: &LogicalPlan| {
        Ok(matches!(step, LogicalPlan::Unnest(_) | LogicalPlan::Aggregate(_))
            && has_keys(step.inputs()[0]))
    };
    Ok(!plan.exists(misleads)?)
}

fn without_keys(mut plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let schema: &mut DFSchemaRef = match &mut plan {
        LogicalPlan::Projection(step) => &mut step.schema,
        LogicalPlan::SubqueryAlias(step) => &mut step.schema,
        LogicalPlan::Aggregate(step) => &mut step.schema,
        LogicalPlan::Window(step) => &mut step.schema,
        LogicalPlan::Join(step) => &mut step.schema,
        LogicalPlan::Union(step) => &mut step.schema,
        LogicalPlan::Unnest(step) => &mut step.schema,
        LogicalPlan::Distinct(Distinct::On(step)) => &mut step.schema,
        _ => return plan.map_children(without_keys),
    };
    *schema = Arc::new(
        schema.as_ref().clone().with_functional_dependencies(FunctionalDependencies::empty())?,
    );
    Ok(Transformed::yes(plan))
}
