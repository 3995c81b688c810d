//! Gives the outer columns of correlated subqueries, and the parameters of lambdas, their true
//! types.
//!
//! DataFusion notes those types before it casts the arms of a `UNION` or a `CASE` to a common one,
//! and would then cast the column by the type of its first arm.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan, Subquery};

type Analyze<'a> = &'a dyn Fn(LogicalPlan) -> Result<LogicalPlan>;

/// A step's subqueries are entered last, so a column takes its type from the nearest query that has
/// it.
pub(super) fn correct(plan: LogicalPlan, analyze: Analyze) -> Result<Transformed<LogicalPlan>> {
    let inputs = plan.map_children(|input| correct(input, analyze))?;
    inputs.transform_data(|step| match step {
        LogicalPlan::Join(mut join) if is_correlated(&join.right) => {
            let right =
                retyped(LogicalPlan::clone(&join.right), &true_schema(&[&join.left], analyze))?;
            Ok(right.transform_data(|right| correct(right, analyze))?.update_data(|right| {
                join.right = right.into();
                LogicalPlan::Join(join)
            }))
        }
        step => {
            let mut has_correlated = false;
            step.apply_subqueries(|inner| {
                has_correlated |= is_correlated(inner);
                Ok(TreeNodeRecursion::Continue)
            })?;
            let mut has_lambda = false;
            step.apply_expressions(|expr| {
                has_lambda |= expr.exists(|part| Ok(matches!(part, Expr::Lambda(_))))?;
                Ok(TreeNodeRecursion::Continue)
            })?;
            let inputs = if has_correlated || has_lambda { step.inputs() } else { Vec::new() };
            let outer = true_schema(&inputs, analyze);
            let step = match outer.has_equivalent_names_and_types(&merge_schema(&inputs)) {
                Ok(()) => Transformed::no(step),
                Err(_) => step.map_expressions(|expr| expr.resolve_lambda_variables(&outer))?,
            };
            step.transform_data(|step| {
                step.map_subqueries(|inner| {
                    retyped(inner, &outer)?.transform_data(|inner| correct(inner, analyze))
                })
            })
        }
    })
}

/// An input that is refused has no say here, since the whole plan will be refused for it.
fn true_schema(inputs: &[&LogicalPlan], analyze: Analyze) -> DFSchema {
    let inputs: Vec<_> = inputs.iter().filter_map(|&input| analyze(input.clone()).ok()).collect();
    merge_schema(&inputs.iter().collect::<Vec<_>>())
}

fn is_correlated(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => is_correlated(&alias.input),
        LogicalPlan::Subquery(inner) => !inner.outer_ref_columns.is_empty(),
        _ => false,
    }
}

fn retyped(plan: LogicalPlan, outer: &DFSchema) -> Result<Transformed<LogicalPlan>> {
    let retype = |expr: Expr| {
        let Expr::OuterReferenceColumn(noted, column) = &expr else { return Transformed::no(expr) };
        match outer.qualified_field_from_column(column) {
            Ok((_, field)) if field.data_type() != noted.data_type() => {
                Transformed::yes(Expr::OuterReferenceColumn(Arc::clone(field), column.clone()))
            }
            _ => Transformed::no(expr),
        }
    };
    plan.transform_up_with_subqueries(|step| match step {
        LogicalPlan::Subquery(inner) => {
            let columns = inner.outer_ref_columns.into_iter().map(|column| retype(column).data);
            let inner = Subquery { outer_ref_columns: columns.collect(), ..inner };
            Ok(Transformed::no(LogicalPlan::Subquery(inner)))
        }
        step => step.map_expressions(|expr| expr.transform_up(|part| Ok(retype(part)))),
    })
}
