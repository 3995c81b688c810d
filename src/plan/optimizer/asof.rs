//! Keeps an as-of join a `LEFT` join. Into the right side of an inner one DataFusion would push
//! filters, and so change which row is the nearest.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::optimizer::OptimizerConfig;

use super::rule::Rewritten;
use crate::query::AsOfTerms;

pub(super) fn as_left_join(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let LogicalPlan::Join(join) = &plan else { return Ok(Transformed::no(plan)) };
    if AsOfTerms::of(join).transpose()?.is_none() || join.join_type != JoinType::Inner {
        return Ok(Transformed::no(plan));
    }
    let columns = |plan: &LogicalPlan| plan.schema().columns().into_iter().map(Expr::Column);
    let name = config.alias_generator().next("__matched");
    let marked = columns(&join.right).chain([lit(true).alias(&name)]);
    let right =
        Arc::new(LogicalPlanBuilder::from(Arc::clone(&join.right)).project(marked)?.build()?);
    let left = LogicalPlan::Join(Join { right, join_type: JoinType::Left, ..join.clone() });
    let matched = Expr::Column(Column::new_unqualified(name)).is_not_null();
    let kept = LogicalPlanBuilder::from(left.recompute_schema()?).filter(matched)?;
    Ok(Transformed::yes(kept.project(columns(&plan))?.build()?))
}

pub(super) fn has_one(plan: &LogicalPlan) -> bool {
    let is_one = |step: &LogicalPlan| matches!(step, LogicalPlan::Join(join) if AsOfTerms::of(join).is_some());
    plan.exists(|step| Ok(is_one(step))).unwrap_or(true)
}
