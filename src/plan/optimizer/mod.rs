//! The optimizer: DataFusion's rules where they are sound, and ours where they are not.
//!
//! - `SimplifyExpressions` is replaced. It wraps constants around, mistakes `-x` for `~x`, loses
//!   nulls when it merges `IN` lists, evaluates both arms of a `CASE`, and doubles `coalesce`.
//! - The four that join subqueries are replaced. They give false for an unknown `IN`, lose a count
//!   of nothing, and move a correlated filter past a window.
//! - `ReplaceDistinctWithAggregate`, `EliminateDuplicatedExpr`, `EliminateJoin` and
//!   `OptimizeProjections` trust functional dependencies, which barriers keep sound.
//! - `PushDownFilter` and `EliminateOuterJoin` are kept from moving samples, and from copying
//!   expressions without bound. The second is also kept from as-of joins.
//! - `ExtractEquijoinPredicate` and `EliminateCrossJoin` mix keys whose nulls match with others, so
//!   those are found last.
//! - `PropagateEmptyRelation` is not for a union, whose last input it would read by the first one's
//!   names.
//! - `SingleDistinctToGroupBy` is only for arguments that are equal, and not just in name.

mod asof;
mod barrier;
mod correlated;
mod domain;
mod filters;
mod rule;
mod set_operations;
mod simplify;
mod subqueries;

use datafusion::common::NullEquality;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{Aggregate, Distinct, Expr, LogicalPlan};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::eliminate_duplicated_expr::EliminateDuplicatedExpr;
use datafusion::optimizer::eliminate_filter::EliminateFilter;
use datafusion::optimizer::eliminate_group_by_constant::EliminateGroupByConstant;
use datafusion::optimizer::eliminate_join::EliminateJoin;
use datafusion::optimizer::eliminate_limit::EliminateLimit;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::optimize_unions::OptimizeUnions;
use datafusion::optimizer::propagate_empty_relation::PropagateEmptyRelation;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::single_distinct_to_groupby::SingleDistinctToGroupBy;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::task::CancelToken;
use rule::{Rewritten, Rule, apply};

pub(super) fn optimize(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
    has_optional_rules: bool,
    cancel: &CancelToken,
) -> Result<LogicalPlan> {
    use ApplyOrder::{BottomUp, TopDown};
    let barriers = || Rule { order: None, ..Rule::ours("barriers", BottomUp, barrier::place) };
    let mut rules = vec![
        Rule::theirs(OptimizeUnions::new()),
        simplifier(),
        Rule::ours("distinct", BottomUp, distinct_as_aggregate).needed(),
        Rule::ours("subqueries", BottomUp, subqueries::join).needed(),
        barriers(),
        // It takes repeated rows not to matter under DISTINCT, even if each is sampled.
        Rule::theirs(EliminateJoin::new()).only_if(|plan| !is_volatile(plan)),
        Rule::ours("equalities", BottomUp, equalities),
        Rule::theirs(EliminateDuplicatedExpr::new())
            .only_if(|plan| !matches!(plan, LogicalPlan::Sort(_))),
        Rule::theirs(EliminateFilter::new()),
        Rule::theirs(EliminateCrossJoin::new()),
        Rule::theirs(EliminateLimit::new()),
        Rule::theirs(PropagateEmptyRelation::new())
            .only_if(|plan| !matches!(plan, LogicalPlan::Union(_))),
        Rule::theirs(EliminateOuterJoin::new())
            .only_if(|plan| filters::stays_small(plan) && !asof::has_one(plan)),
        Rule::theirs(PushDownLimit::new()),
        Rule::ours("filters", TopDown, filters::push_down),
        Rule::theirs(SingleDistinctToGroupBy::new()).only_if(has_one_distinct_argument),
        Rule::theirs(EliminateGroupByConstant::new()),
        Rule::theirs(CommonSubexprEliminate::new()),
        barriers(),
        Rule::theirs(OptimizeProjections::new()),
    ];
    rules.retain(|rule| has_optional_rules || !rule.is_optional);
    let plan = plan.transform_up_with_subqueries(set_operations::count_repeats)?.data;
    let plan = plan.transform_up_with_subqueries(|step| asof::as_left_join(step, config))?.data;
    let plan = apply(rules, plan, config, cancel)?;
    let last = has_optional_rules.then(|| Rule::theirs(ExtractEquijoinPredicate::new()));
    apply(last.into_iter().collect(), plan, config, cancel)
}

/// Only folds constants, and expands the functions that cannot run as they are.
pub(super) fn simplify(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
    cancel: &CancelToken,
) -> Result<LogicalPlan> {
    apply(vec![simplifier()], plan, config, cancel)
}

fn simplifier() -> Rule {
    Rule::ours("simplify", ApplyOrder::BottomUp, simplify::step).needed()
}

fn is_volatile(plan: &LogicalPlan) -> bool {
    let mut found = false;
    let _ = plan.apply_with_subqueries(|step| {
        found |= step.expressions().iter().any(Expr::is_volatile);
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    });
    found
}

fn distinct_as_aggregate(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    match plan {
        LogicalPlan::Distinct(Distinct::All(input)) if !input.schema().fields().is_empty() => {
            let keys = input.schema().columns().into_iter().map(Expr::Column).collect();
            Ok(Transformed::yes(LogicalPlan::Aggregate(Aggregate::try_new(
                input,
                keys,
                Vec::new(),
            )?)))
        }
        other => ReplaceDistinctWithAggregate::new().rewrite(other, config),
    }
}

/// Takes `a = b` as a key, and leaves `a IS NOT DISTINCT FROM b`.
fn equalities(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let nulls_match = |plan: &LogicalPlan| {
        matches!(
            plan,
            LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull
        )
    };
    if !matches!(plan, LogicalPlan::Join(_)) {
        return Ok(Transformed::no(plan));
    }
    let keyed = ExtractEquijoinPredicate::new().rewrite(plan.clone(), config)?;
    Ok(if nulls_match(&keyed.data) { Transformed::no(plan) } else { keyed })
}

fn has_one_distinct_argument(plan: &LogicalPlan) -> bool {
    let LogicalPlan::Aggregate(aggregate) = plan else { return false };
    let mut arguments = aggregate.aggr_expr.iter().filter_map(|expr| match expr {
        Expr::AggregateFunction(call) if call.params.distinct => Some(&call.params.args),
        _ => None,
    });
    arguments.next().is_some_and(|first| arguments.all(|other| other == first))
}
