//! DataFusion refuses a correlated scalar subquery that might give several rows. Ours fails only
//! if it does.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, check_subquery_expr, col, lit,
};

use crate::error::Error;
use crate::functions::only_value;

pub(super) fn aggregate(plan: LogicalPlan) -> Result<LogicalPlan> {
    let counted = plan.transform_up_with_subqueries(|step| {
        let outer = step.clone();
        step.map_expressions(|expr| expr.transform_up(|part| counted(part, &outer)))
    });
    Ok(counted?.data)
}

fn counted(expr: Expr, outer: &LogicalPlan) -> Result<Transformed<Expr>> {
    let Expr::ScalarSubquery(scalar) = &expr else { return Ok(Transformed::no(expr)) };
    let [column] = &scalar.subquery.schema().columns()[..] else {
        return Ok(Transformed::no(expr));
    };
    if check_subquery_expr(outer, &scalar.subquery, &expr).is_ok() {
        return Ok(Transformed::no(expr));
    } else if matches!(outer, LogicalPlan::Sort(_) | LogicalPlan::Join(_) | LogicalPlan::Window(_))
    {
        return Err(Error::spec(
            "a subquery that reads the outer query cannot stand in ORDER BY, ON or a window",
        )
        .with_help("select it as a column of a subquery in FROM, and use that column here")
        .into());
    }
    let first = first_value(Expr::Column(column.clone()), Vec::new()).alias("__first");
    let rows = LogicalPlanBuilder::from(Arc::clone(&scalar.subquery))
        .aggregate(Vec::<Expr>::new(), [first, count(lit(1)).alias("__rows")])?
        .project([only_value(col("__first"), col("__rows")).alias(&column.name)])?;
    Ok(Transformed::yes(Expr::ScalarSubquery(scalar.with_plan(Arc::new(rows.build()?)))))
}
