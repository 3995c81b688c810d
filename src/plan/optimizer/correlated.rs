//! Takes the conditions that read the outer query out of a subquery, so that it runs once.

use std::sync::Arc;

use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, ExprSchemable, Filter, LogicalPlan, Operator, Projection, Window,
    lit, when,
};

use crate::error::Error;

pub(super) struct Uncorrelated {
    /// The subquery's columns, in their order but for the carried ones among them.
    pub plan: LogicalPlan,
    /// Over the outer query's columns and the carried ones, which have no qualifier here.
    pub conditions: Vec<Expr>,
    /// The names of the columns that were added for the conditions.
    pub carried: Vec<String>,
    /// What the conditions hold equal to an outer value. `None` if they also compare in other ways.
    pub fixed: Option<Vec<Expr>>,
    /// Whether an outer row matches one row at most.
    pub is_single: bool,
}

impl Uncorrelated {
    pub fn carried(&self) -> Vec<Expr> {
        self.columns(true)
    }

    pub fn own_columns(&self) -> Vec<Expr> {
        self.columns(false)
    }

    fn columns(&self, carried: bool) -> Vec<Expr> {
        let all = self.plan.schema().columns().into_iter();
        all.filter(|it| self.carried.contains(&it.name) == carried).map(Expr::Column).collect()
    }

    fn then(self, step: impl FnOnce(Arc<LogicalPlan>) -> Result<LogicalPlan>) -> Result<Self> {
        Ok(Self { plan: step(Arc::new(self.plan))?, ..self })
    }

    /// `step` in place of its one input.
    fn under(self, step: &LogicalPlan) -> Result<Self> {
        self.then(|input| {
            let mut input = Some(Arc::unwrap_or_clone(input));
            let step = step
                .clone()
                .map_children(|old| Ok(Transformed::yes(input.take().unwrap_or(old))))?;
            step.data.recompute_schema()
        })
    }
}

pub(super) fn is_correlated(plan: &LogicalPlan) -> bool {
    let mut found = false;
    let _ = plan.apply_with_subqueries(|step| {
        found |= step.contains_outer_reference();
        Ok(if found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    found
}

pub(super) fn unsupported(what: &str) -> DataFusionError {
    Error::spec(format!("a subquery that reads the outer query {what} is not supported"))
        .with_help("write it as a join, with GROUP BY or a window function after it")
        .into()
}

pub(super) fn pull_up(plan: &LogicalPlan, names: &AliasGenerator) -> Result<Uncorrelated> {
    if !is_correlated(plan) {
        let (is_single, fixed) = (plan.max_rows().is_some_and(|rows| rows <= 1), Some(Vec::new()));
        return Ok(Uncorrelated {
            plan: plan.clone(),
            conditions: Vec::new(),
            carried: Vec::new(),
            fixed,
            is_single,
        });
    }
    match plan {
        LogicalPlan::Filter(filter) => {
            return filtered(pull_up(&filter.input, names)?, &filter.predicate, names);
        }
        LogicalPlan::Join(join)
            if join.join_type == JoinType::Inner && plan.contains_outer_reference() =>
        {
            if let Some(condition) = &join.filter {
                let bare = LogicalPlan::Join(datafusion::logical_expr::Join {
                    filter: None,
                    ..join.clone()
                });
                return filtered(pull_up(&bare, names)?, condition, names);
            }
        }
        _ => {}
    }
    if plan.contains_outer_reference() {
        return Err(unsupported("outside its WHERE"));
    }
    match plan {
        LogicalPlan::Subquery(inner) => pull_up(&inner.subquery, names),
        LogicalPlan::Extension(barrier) => pull_up(barrier.node.inputs()[0], names),
        LogicalPlan::SubqueryAlias(alias) => pull_up(&alias.input, names)?.under(plan),
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => pull_up(&sort.input, names)?.under(plan),
        LogicalPlan::Unnest(unnest) => {
            Ok(Uncorrelated { is_single: false, ..pull_up(&unnest.input, names)?.under(plan)? })
        }
        LogicalPlan::Projection(select) => {
            let inner = pull_up(&select.input, names)?;
            let exprs = [select.expr.clone(), inner.carried()].concat();
            inner.then(|input| Projection::try_new(exprs, input).map(LogicalPlan::Projection))
        }
        LogicalPlan::Aggregate(group)
            if !matches!(group.group_expr[..], [] | [Expr::GroupingSet(_)]) =>
        {
            grouped(pull_up(&group.input, names)?, &group.group_expr, group.aggr_expr.clone())
        }
        LogicalPlan::Window(window) => windowed(pull_up(&window.input, names)?, window),
        LogicalPlan::Join(join) => {
            let (mut left, right) = (pull_up(&join.left, names)?, pull_up(&join.right, names)?);
            let (keeps_left, keeps_right) = match join.join_type {
                JoinType::Inner => (true, true),
                JoinType::Full => (false, false),
                JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => {
                    (true, false)
                }
                _ => (false, true),
            };
            if !keeps_left && !left.conditions.is_empty()
                || !keeps_right && !right.conditions.is_empty()
            {
                return Err(unsupported("inside an outer join or a further subquery"));
            }
            left.conditions.extend(right.conditions);
            left.carried.extend(right.carried);
            left.fixed = left.fixed.zip(right.fixed).map(|(left, right)| [left, right].concat());
            let (right, join) = (Arc::new(right.plan), join.clone());
            Uncorrelated { is_single: false, ..left }.then(|left| {
                LogicalPlan::Join(datafusion::logical_expr::Join { left, right, ..join })
                    .recompute_schema()
            })
        }
        LogicalPlan::Limit(_) | LogicalPlan::Sort(_) => Err(unsupported("and has a LIMIT")),
        LogicalPlan::Union(_) => Err(unsupported("inside a UNION")),
        _ => Err(unsupported("inside a further aggregate")),
    }
}

fn filtered(
    mut inner: Uncorrelated,
    predicate: &Expr,
    names: &AliasGenerator,
) -> Result<Uncorrelated> {
    let (outer, own): (Vec<_>, Vec<_>) =
        split_conjunction(predicate).into_iter().cloned().partition(Expr::contains_outer);
    let mut exprs: Vec<_> = inner.plan.schema().columns().into_iter().map(Expr::Column).collect();
    let mut carry = |expr: Expr| {
        let name = names.next("__correlated");
        inner.carried.push(name.clone());
        exprs.push(expr.alias(&name));
        Expr::Column(Column::new_unqualified(name))
    };
    for condition in outer {
        let is_inner = |side: &Expr| !side.contains_outer();
        let sides = match &condition {
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::Eq | Operator::IsNotDistinctFrom),
                right,
            }) => {
                let mut turns = [(left, right), (right, left)].into_iter();
                turns
                    .find(|(own, other)| is_inner(own) && !other.any_column_refs())
                    .map(|sides| (sides, *op))
            }
            _ => None,
        };
        inner.conditions.push(match sides {
            Some(((own, other), op)) => {
                inner.fixed.iter_mut().for_each(|fixed| fixed.push((**own).clone()));
                Expr::BinaryExpr(BinaryExpr::new(
                    other.clone(),
                    op,
                    Box::new(carry((**own).clone())),
                ))
            }
            None => {
                inner.fixed = inner.fixed.take().filter(|_| !condition.any_column_refs());
                let replace = |part| {
                    Ok(if matches!(part, Expr::Column(_)) {
                        Transformed::yes(carry(part))
                    } else {
                        Transformed::no(part)
                    })
                };
                condition.transform_up(replace)?.data
            }
        });
    }
    inner.then(|mut input| {
        if let Some(predicate) = conjunction(own) {
            input = Arc::new(LogicalPlan::Filter(Filter::try_new(predicate, input)?));
        }
        Projection::try_new(exprs, input).map(LogicalPlan::Projection)
    })
}

/// An outer row with no match gets the aggregate of no rows, which for a count is not null.
pub(super) fn or_of_nothing(total: Expr, measure: &Expr, input: &DFSchema) -> Result<Expr> {
    let Expr::AggregateFunction(call) = measure.clone().unalias_nested().data else {
        return Ok(total);
    };
    match call.func.default_value(&measure.get_type(input)?)? {
        nothing if nothing.is_null() => Ok(total),
        nothing => when(total.clone().is_null(), lit(nothing)).otherwise(total),
    }
}

/// Each outer row sees its own groups, if the carried columns are keys too.
pub(super) fn grouped(
    inner: Uncorrelated,
    keys: &[Expr],
    measures: Vec<Expr>,
) -> Result<Uncorrelated> {
    let Some(fixed) = &inner.fixed else {
        return Err(unsupported("by an inequality, and then aggregates,"));
    };
    let is_fixed =
        |key: &Expr| fixed.iter().any(|fixed| fixed == key || is_widened(fixed, key, &inner.plan));
    let (is_single, keys) = (keys.iter().all(is_fixed), [keys.to_vec(), inner.carried()].concat());
    Uncorrelated { is_single, ..inner }
        .then(|input| Aggregate::try_new(input, keys, measures).map(LogicalPlan::Aggregate))
}

/// Whether `expr` is `key` as another type of integer.
fn is_widened(expr: &Expr, key: &Expr, input: &LogicalPlan) -> bool {
    matches!(expr, Expr::Cast(cast) if *cast.expr == *key)
        && [expr, key].iter().all(|it| it.get_type(input.schema()).is_ok_and(|it| it.is_integer()))
}

fn windowed(inner: Uncorrelated, window: &Window) -> Result<Uncorrelated> {
    if inner.fixed.is_none() {
        return Err(unsupported("by an inequality, and has a window function,"));
    }
    let (carried, names) = (inner.carried(), NamePreserver::new_for_projection());
    let partitioned = window.window_expr.iter().map(|expr| {
        let (name, mut call) = (names.save(expr), expr.clone().unalias_nested().data);
        if let Expr::WindowFunction(call) = &mut call {
            call.params.partition_by.extend(carried.iter().cloned());
        }
        name.restore(call)
    });
    let calls = partitioned.collect();
    inner.then(|input| Window::try_new(calls, input).map(LogicalPlan::Window))
}
