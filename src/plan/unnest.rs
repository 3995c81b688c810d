//! Plans the calls of `unnest` that were kept from DataFusion.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, UnnestOptions, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};

use crate::functions::UNNEST;

pub(super) fn expand(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut count = 0;
    let expanded = plan.transform_up_with_subqueries(|mut step| {
        // Once for each level of `unnest(unnest(…))`.
        while step.expressions().iter().any(has_call) {
            step = innermost(step, &mut count)?;
        }
        Ok(Transformed::yes(step))
    });
    Ok(expanded?.data)
}

fn is_call(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == UNNEST)
}

fn has_call(expr: &Expr) -> bool {
    expr.exists(|part| Ok(is_call(part))).unwrap_or(false)
}

fn innermost(step: LogicalPlan, count: &mut usize) -> Result<LogicalPlan> {
    if !matches!(step, LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_)) {
        return plan_err!("unnest cannot stand here");
    }
    let (names, input) = (NamePreserver::new(&step), step.inputs()[0].clone());
    let mut lists: Vec<(Expr, Column)> = Vec::new();
    let mut item_of = |list: &Expr| {
        let at = lists.iter().position(|(other, _)| other == list).unwrap_or_else(|| {
            *count += 1;
            lists.push((list.clone(), Column::new_unqualified(format!("{UNNEST}{count}"))));
            lists.len() - 1
        });
        Expr::Column(lists[at].1.clone())
    };
    let step = step.map_expressions(|expr| {
        let name = names.save(&expr);
        let replaced = expr.transform_down(|part| match &part {
            Expr::ScalarFunction(call) if is_call(&part) && !has_call(&call.args[0]) => {
                Ok(Transformed::yes(item_of(&call.args[0])))
            }
            _ => Ok(Transformed::no(part)),
        });
        Ok(replaced?.update_data(|expr| name.restore(expr)))
    })?;
    let kept = input.schema().columns().into_iter().map(Expr::Column);
    let added = lists.iter().map(|(list, column)| list.clone().alias(&column.name));
    let input = LogicalPlanBuilder::from(input.clone())
        .project(kept.chain(added))?
        .unnest_columns_with_options(
            lists.into_iter().map(|(_, column)| column).collect(),
            UnnestOptions::new().with_preserve_nulls(false),
        )?
        .build()?;
    step.data.map_children(|_| Ok(Transformed::yes(input.clone())))?.data.recompute_schema()
}
