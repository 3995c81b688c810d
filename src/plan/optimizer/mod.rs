//! The optimizer: DataFusion's rules where they are sound, and ours where they are not.
//!
//! | DataFusion's rule | Here |
//! |---|---|
//! | `SimplifyExpressions` | Replaced. It wraps constants around, mistakes `-x` for `~x`, loses nulls when it merges `IN` lists, evaluates both arms of a `CASE`, and doubles `coalesce`. |
//! | The four that join subqueries | Replaced. They give false for an unknown `IN`, lose a count of nothing, and move a correlated filter past a window. |
//! | `ReplaceDistinctWithAggregate`, `EliminateDuplicatedExpr`, `EliminateJoin`, `OptimizeProjections` | They trust functional dependencies, which barriers keep sound. |
//! | `PushDownFilter`, `EliminateOuterJoin` | Kept from moving samples, and from copying expressions without bound. |
//! | `ExtractEquijoinPredicate`, `EliminateCrossJoin` | Keys whose nulls match are found last, since these two mix them with others. |
//! | `PropagateEmptyRelation` | Not for a union, whose last input it would read by the first one's names. |
//! | `SingleDistinctToGroupBy` | Only where the arguments are equal, and not just their names. |

mod barrier;
mod correlated;
mod filters;
mod set_operations;
mod simplify;
mod subqueries;

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::common::tree_node::{Transformed, TreeNode};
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
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};

use crate::work::Work;

type Rewritten = Result<Transformed<LogicalPlan>>;
type Rewrite = dyn Fn(LogicalPlan, &dyn OptimizerConfig) -> Rewritten + Send + Sync;

struct Rule {
    name: String,
    order: Option<ApplyOrder>,
    rewrite: Box<Rewrite>,
    /// Whether the plan can run without it.
    is_optional: bool,
    work: Option<Work>,
}

impl Rule {
    fn ours(
        name: &str,
        order: ApplyOrder,
        rewrite: fn(LogicalPlan, &dyn OptimizerConfig) -> Rewritten,
    ) -> Self {
        Self {
            name: name.into(),
            order: Some(order),
            rewrite: Box::new(rewrite),
            is_optional: true,
            work: None,
        }
    }

    fn theirs(rule: impl OptimizerRule + Send + Sync + 'static) -> Self {
        let (name, order) = (rule.name().into(), rule.apply_order());
        let rewrite =
            Box::new(move |plan, config: &dyn OptimizerConfig| rule.rewrite(plan, config));
        Self { name, order, rewrite, is_optional: true, work: None }
    }

    fn only_if(self, is_sound: fn(&LogicalPlan) -> bool) -> Self {
        let rewrite = self.rewrite;
        let guarded = move |plan, config: &dyn OptimizerConfig| match is_sound(&plan) {
            true => rewrite(plan, config),
            false => Ok(Transformed::no(plan)),
        };
        Self { rewrite: Box::new(guarded), ..self }
    }

    fn needed(self) -> Self {
        Self { is_optional: false, ..self }
    }
}

impl OptimizerRule for Rule {
    fn name(&self) -> &str {
        &self.name
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.order
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        self.work.as_ref().map_or(Ok(()), Work::check)?;
        (self.rewrite)(plan, config)
    }
}

impl std::fmt::Debug for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

fn apply(
    rules: Vec<Rule>,
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
    work: &Work,
) -> Result<LogicalPlan> {
    let rules = rules.into_iter().filter(|rule| !rule.is_optional || work.tuning.optimizes);
    let rules = rules.map(|rule| Arc::new(Rule { work: Some(work.clone()), ..rule }) as _);
    Optimizer::with_rules(rules.collect()).optimize(plan, config, |_, _| {})
}

pub(super) fn optimize(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
    work: &Work,
) -> Result<LogicalPlan> {
    use ApplyOrder::{BottomUp, TopDown};
    let barriers = || Rule { order: None, ..Rule::ours("barriers", BottomUp, barrier::place) };
    let rules = vec![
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
        Rule::theirs(EliminateOuterJoin::new()).only_if(filters::stays_small),
        Rule::theirs(PushDownLimit::new()),
        Rule::ours("filters", TopDown, filters::push_down),
        Rule::theirs(SingleDistinctToGroupBy::new()).only_if(has_one_distinct_argument),
        Rule::theirs(EliminateGroupByConstant::new()),
        Rule::theirs(CommonSubexprEliminate::new()),
        barriers(),
        Rule::theirs(OptimizeProjections::new()),
    ];
    let plan = plan.transform_up_with_subqueries(set_operations::count_repeats)?.data;
    let plan = apply(rules, plan, config, work)?;
    apply(vec![Rule::theirs(ExtractEquijoinPredicate::new())], plan, config, work)
}

/// Only folds constants, and expands the functions that cannot run as they are.
pub(super) fn simplify(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
    work: &Work,
) -> Result<LogicalPlan> {
    apply(vec![simplifier()], plan, config, work)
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
    let nulls_match = |plan: &LogicalPlan| matches!(plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull);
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

/// How many nodes `expr` has.
fn size(expr: &Expr) -> usize {
    let mut nodes = 0;
    let _ = expr.exists(|_| {
        nodes += 1;
        Ok(false)
    });
    nodes
}
