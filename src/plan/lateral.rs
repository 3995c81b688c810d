//! A lateral subquery that reads no table, such as `unnest(items)`, as steps over the rows beside
//! it. The query then stays row-wise.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinType, NullHandling, ScalarValue, UnnestOptions};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, Projection};

use super::cut::substitute;

pub(super) fn inline(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut count = 0;
    let inlined = plan.transform_up_with_subqueries(|step| {
        let LogicalPlan::Join(join) = &step else { return Ok(Transformed::no(step)) };
        Ok(inlined(join, &mut count)?.map_or(Transformed::no(step), Transformed::yes))
    });
    Ok(inlined?.data)
}

/// The steps of a lateral subquery from the first, if they start from one empty row.
fn steps(mut step: &LogicalPlan) -> Option<Vec<&LogicalPlan>> {
    let (mut steps, mut is_lateral) = (Vec::new(), false);
    loop {
        step = match step {
            LogicalPlan::EmptyRelation(empty) if empty.produce_one_row && is_lateral => {
                return Some(steps.into_iter().rev().collect());
            }
            LogicalPlan::Subquery(inner) => {
                is_lateral = true;
                &inner.subquery
            }
            LogicalPlan::SubqueryAlias(alias) => &alias.input,
            LogicalPlan::Unnest(unnest)
                if !unnest.struct_type_columns.is_empty()
                    || unnest.list_type_columns.iter().any(|it| it.1.depth != 1) =>
            {
                return None;
            }
            LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::Unnest(_) => {
                steps.push(step);
                step.inputs()[0]
            }
            _ => return None,
        };
    }
}

/// Whether a `LEFT` join of `steps` is the same as keeping the rows of empty lists.
fn only_unnests(steps: &[&LogicalPlan], join: &Join) -> bool {
    let is_true = |it: &Expr| matches!(it, Expr::Literal(ScalarValue::Boolean(Some(true)), _));
    let passes_on = |step: &&LogicalPlan| {
        let mut exprs = step.expressions().into_iter().map(|it| it.unalias_nested().data);
        matches!(step, LogicalPlan::Projection(_)) && exprs.all(|it| matches!(it, Expr::Column(_)))
    };
    let is_plain = match steps {
        [LogicalPlan::Projection(_)] => true,
        [LogicalPlan::Projection(lists), LogicalPlan::Unnest(unnest), after @ ..] => {
            unnest.list_type_columns.len() == lists.expr.len() && after.iter().all(passes_on)
        }
        _ => false,
    };
    is_plain && join.filter.as_ref().is_none_or(is_true)
}

fn inlined(join: &Join, count: &mut usize) -> Result<Option<LogicalPlan>> {
    let Some(steps) = steps(&join.right).filter(|_| join.on.is_empty()) else { return Ok(None) };
    let nulls = match join.join_type {
        JoinType::Inner => NullHandling::Drop,
        JoinType::Left if only_unnests(&steps, join) => NullHandling::PreserveAndExpandEmpty,
        _ => return Ok(None),
    };
    let left = join.left.schema();
    let has_subquery = |it: &Expr| {
        super::cut::contains(it, |it| {
            matches!(
                it,
                Expr::ScalarSubquery(_)
                    | Expr::Exists(_)
                    | Expr::InSubquery(_)
                    | Expr::SetComparison(_)
            )
        })
    };
    if steps.iter().any(|step| step.expressions().iter().any(has_subquery)) {
        return Ok(None);
    }
    let kept = || left.columns().into_iter().map(Expr::Column);
    let (mut plan, mut own) = (LogicalPlan::clone(&join.left), Vec::<Expr>::new());
    for step in steps {
        let over_plan = |expr: &Expr| {
            let expr =
                substitute(&expr.clone().unalias_nested().data, step.inputs()[0].schema(), &own)?;
            let bound = expr.transform_up(|part| match part {
                Expr::OuterReferenceColumn(_, column) if left.has_column(&column) => {
                    Ok(Transformed::yes(Expr::Column(column)))
                }
                other => Ok(Transformed::no(other)),
            });
            bound.map(|bound| bound.data)
        };
        plan = match step {
            LogicalPlan::Filter(filter) => {
                LogicalPlanBuilder::from(plan).filter(over_plan(&filter.predicate)?)?.build()?
            }
            LogicalPlan::Unnest(unnest) => {
                let lists = unnest
                    .list_type_columns
                    .iter()
                    .filter_map(|it| own[it.0].try_as_col().cloned());
                let options = UnnestOptions::new().with_null_handling(nulls);
                LogicalPlanBuilder::from(plan)
                    .unnest_columns_with_options(lists.collect(), options)?
                    .build()?
            }
            select => {
                let values =
                    select.expressions().iter().map(over_plan).collect::<Result<Vec<_>>>()?;
                let names = Vec::from_iter(
                    (*count..).take(values.len()).map(|at| format!("__lateral{at}")),
                );
                *count += names.len();
                own =
                    names.iter().map(|name| Expr::Column(Column::new_unqualified(name))).collect();
                let named = values.into_iter().zip(names).map(|(value, name)| value.alias(name));
                LogicalPlan::Projection(Projection::try_new(
                    kept().chain(named).collect(),
                    Arc::new(plan),
                )?)
            }
        };
    }
    let named = own.into_iter().zip(join.right.schema().iter());
    let named =
        named.map(|(value, (table, field))| value.alias_qualified(table.cloned(), field.name()));
    let plan = LogicalPlan::Projection(Projection::try_new(
        kept().chain(named).collect(),
        Arc::new(plan),
    )?);
    let filter = join.filter.clone().filter(|_| join.join_type == JoinType::Inner);
    filter
        .into_iter()
        .try_fold(LogicalPlanBuilder::from(plan), LogicalPlanBuilder::filter)?
        .build()
        .map(Some)
}
