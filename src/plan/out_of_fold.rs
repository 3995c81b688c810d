//! While `target_encode` learns, gives each call the labels of the other folds, from a window.
//!
//! A pass that learns and a pass that applies could number the rows differently, and so put one in
//! two folds. Here its fold is drawn once, and nothing of its own label is ever added in.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue};
use datafusion::functions::expr_fn::{abs, floor};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr::{ScalarFunction, WindowFunction};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Window, WindowFrame, WindowFrameBound, WindowFrameUnits,
    cast, lit, when,
};

use super::cut::contains;
use crate::error::{Error, Result};
use crate::functions::Call;
use crate::query::{Exclusion, random_site};

/// What the names of the windows' columns start with.
const PREFIX: &str = "__other_folds";

/// `is_shuffled` says that the order of `plan`'s own rows does not matter.
pub(super) fn add_windows(plan: LogicalPlan, is_shuffled: bool) -> Result<LogicalPlan> {
    let below = plan.map_subqueries(with_order)?.data.map_children(with_order)?;
    let plan = if below.transformed { below.data.recompute_schema()? } else { below.data };
    Ok(step(plan, !is_shuffled)?.data)
}

/// Whether `step` is such a window, whose one draw is meant.
pub(super) fn draws_folds(step: &LogicalPlan) -> bool {
    let is_ours = |it: &Expr| matches!(it, Expr::Alias(alias) if alias.name.starts_with(PREFIX));
    matches!(step, LogicalPlan::Window(window) if window.window_expr.iter().all(is_ours))
}

fn with_order(plan: LogicalPlan) -> datafusion::error::Result<Transformed<LogicalPlan>> {
    plan.transform_up_with_subqueries(|each| Ok(step(each, true)?))
}

/// Its value, label and fold, and how many folds are drawn.
fn learning(expr: &Expr) -> Option<([&Expr; 3], u64)> {
    let (call, [value, label, fold]) = Call::of(expr)? else { return None };
    Some(([value, label, fold], call.folds()?))
}

fn step(mut plan: LogicalPlan, keeps_order: bool) -> Result<Transformed<LogicalPlan>> {
    let has_call = |expr: &Expr| contains(expr, |part| learning(part).is_some());
    if !plan.expressions().iter().any(has_call) {
        return Ok(Transformed::no(plan));
    }
    if !matches!(plan, LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_)) {
        return Err(Error::spec("while it learns, target_encode stands only in a select list")
            .with_help("select it in a subquery, and read it outside"));
    }
    let column = |name: &str| Expr::Column(Column::new_unqualified(name));
    let window = |calls, input| Window::try_new(calls, Arc::new(input)).map(LogicalPlan::Window);
    let (names, mut input, mut count) = (NamePreserver::new(&plan), plan.inputs()[0].clone(), 0);
    let place = format!("{PREFIX}_place");
    if keeps_order {
        input = window(vec![row_number().alias(&place)], input)?;
    }
    plan = (plan.map_expressions(|expr| {
        let name = names.save(&expr);
        let replaced = expr.transform_up(|part| {
            let (Some((arguments, folds)), Expr::ScalarFunction(call)) = (learning(&part), &part)
            else {
                return Ok(Transformed::no(part));
            };
            count += 1;
            let own = ["sum", "count"].map(|it| format!("{PREFIX}_{it}{count}"));
            let calls = totals(arguments, folds)?
                .into_iter()
                .zip(&own)
                .map(|(call, name)| call.alias(name));
            input = window(calls.collect(), std::mem::take(&mut input))?;
            let arguments = own.iter().map(|name| column(name)).collect();
            Ok(Transformed::yes(Expr::ScalarFunction(ScalarFunction::new_udf(
                Arc::clone(&call.func),
                arguments,
            ))))
        })?;
        Ok(replaced.update_data(|expr| name.restore(expr)))
    })?)
    .data;
    if keeps_order {
        input =
            LogicalPlanBuilder::from(input).sort([column(&place).sort(true, false)])?.build()?;
    }
    let plan = plan.map_children(|_| Ok(Transformed::yes(input.clone())))?.data;
    Ok(Transformed::yes(plan.recompute_schema()?))
}

/// The sum and the count of the finite labels of a row's value, outside its fold.
fn totals([value, label, fold]: [&Expr; 3], folds: u64) -> datafusion::error::Result<[Expr; 2]> {
    let label = cast(label.clone(), DataType::Float64);
    let finite = when(abs(label.clone()).lt(lit(f64::INFINITY)), label).end()?;
    let fold = if random_site(fold).is_some() {
        floor(fold.clone() * lit(folds as f64))
    } else {
        fold.clone()
    };
    Ok([sum_udaf(), count_udaf()].map(|function| {
        let mut call = WindowFunction::new(function, vec![finite.clone()]);
        call.params.partition_by = vec![Exclusion::Group.as_expr(), value.clone()];
        call.params.order_by = vec![fold.clone().sort(true, false)];
        let none = ScalarValue::UInt64(None);
        let (start, end) =
            (WindowFrameBound::Preceding(none.clone()), WindowFrameBound::Following(none));
        call.params.window_frame = WindowFrame::new_bounds(WindowFrameUnits::Rows, start, end);
        call.into()
    }))
}
