//! `INTERSECT ALL` and `EXCEPT ALL`, which DataFusion plans as if a row's repeats did not count.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, NullEquality};
use datafusion::error::Result;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder};

use super::rule::Rewritten;

/// Numbers the repeats of each row on both sides, and matches the nth with the nth. Before the
/// optimizer has run, no other join lets nulls match.
pub(super) fn count_repeats(plan: LogicalPlan) -> Rewritten {
    let mut join = match plan {
        LogicalPlan::Join(join)
            if join.null_equality == NullEquality::NullEqualsNull
                && !matches!(*join.left, LogicalPlan::Distinct(_)) =>
        {
            join
        }
        other => return Ok(Transformed::no(other)),
    };
    let (left_keys, right_keys) = join.on.iter().cloned().unzip();
    let columns = join.left.schema().columns().into_iter().map(Expr::Column);
    let (left, right);
    (join.left, left) = numbered(&join.left, left_keys, "__left_repeat")?;
    (join.right, right) = numbered(&join.right, right_keys, "__right_repeat")?;
    join.on.push((left, right));
    let join = LogicalPlan::Join(join).recompute_schema()?;
    Ok(Transformed::yes(LogicalPlanBuilder::from(join).project(columns)?.build()?))
}

fn numbered(
    rows: &Arc<LogicalPlan>,
    keys: Vec<Expr>,
    name: &str,
) -> Result<(Arc<LogicalPlan>, Expr)> {
    let number = row_number().partition_by(keys).build()?.alias(name);
    let rows = LogicalPlanBuilder::from(Arc::clone(rows)).window([number])?.build()?;
    Ok((Arc::new(rows), Expr::Column(Column::new_unqualified(name))))
}
