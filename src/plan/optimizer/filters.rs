//! Which filters DataFusion may push down.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection};
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::barrier;
use super::rule::{Rewritten, size};

/// How much a filter may grow as it takes in the expressions that it reads. Views that each read a
/// column of the last twice would double it at each.
const MOST_NODES: usize = 200;

pub(super) fn push_down(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let push = |plan| PushDownFilter::new().rewrite(plan, config);
    let (mut input, mut conjuncts) = match plan {
        LogicalPlan::Join(ref join) if join.filter.as_ref().is_some_and(Expr::is_volatile) => {
            return Ok(Transformed::no(plan));
        }
        LogicalPlan::Filter(filter) => (filter.input, split_conjunction_owned(filter.predicate)),
        other => return push(other),
    };
    while let LogicalPlan::Filter(inner) = &*input {
        let own = split_conjunction_owned(inner.predicate.clone());
        conjuncts.retain(|conjunct| !own.contains(conjunct));
        (conjuncts, input) = ([own, conjuncts].concat(), Arc::clone(&inner.input));
    }
    let (moving, staying): (Vec<_>, Vec<_>) =
        conjuncts.into_iter().partition(|it| may_pass(it, &input));
    let mut plan = match conjunction(moving) {
        Some(predicate) => push(LogicalPlan::Filter(Filter::try_new(predicate, input)?))?.data,
        None => Arc::unwrap_or_clone(input),
    };
    if let Some(predicate) = conjunction(staying) {
        plan = LogicalPlan::Filter(Filter::try_new(predicate, Arc::new(plan))?);
    }
    Ok(Transformed::yes(plan))
}

fn may_pass(conjunct: &Expr, step: &LogicalPlan) -> bool {
    match step {
        LogicalPlan::Projection(select) => {
            let copied = inlined_size(conjunct, &sizes(select, &HashMap::new()));
            copied <= MOST_NODES.max(size(conjunct)) && !barrier::captures(conjunct)
        }
        LogicalPlan::TableScan(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Sort(_) => true,
        LogicalPlan::Extension(barrier) => {
            !conjunct.is_volatile() || may_pass(conjunct, barrier.node.inputs()[0])
        }
        // A sample is of the rows that it is written on.
        _ if conjunct.is_volatile() => false,
        // A total has its row even if nothing passes.
        LogicalPlan::Aggregate(group) => {
            !matches!(group.group_expr[..], [] | [Expr::GroupingSet(_)])
        }
        LogicalPlan::Join(join) => !join.filter.as_ref().is_some_and(Expr::is_volatile),
        _ => true,
    }
}

/// Whether `plan` is a filter that stays small when the select lists right under it are written in.
pub(super) fn stays_small(plan: &LogicalPlan) -> bool {
    fn all_sizes(plan: &LogicalPlan) -> HashMap<Column, usize> {
        match plan {
            LogicalPlan::Projection(select) => sizes(select, &all_sizes(&select.input)),
            _ => HashMap::new(),
        }
    }
    let LogicalPlan::Filter(filter) = plan else { return false };
    inlined_size(&filter.predicate, &all_sizes(&filter.input))
        <= MOST_NODES + size(&filter.predicate)
}

fn sizes(select: &Projection, inputs: &HashMap<Column, usize>) -> HashMap<Column, usize> {
    let sizes = select.expr.iter().map(|expr| match expr {
        Expr::Alias(alias) => inlined_size(&alias.expr, inputs),
        other => inlined_size(other, inputs),
    });
    select.schema.columns().into_iter().zip(sizes).collect()
}

fn inlined_size(expr: &Expr, sizes: &HashMap<Column, usize>) -> usize {
    expr.column_refs_counts().into_iter().fold(size(expr), |all, (column, uses)| {
        all.saturating_add(sizes.get(column).map_or(0, |size| (size - 1).saturating_mul(uses)))
    })
}
