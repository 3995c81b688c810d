//! Follows the ranges that files state for their whole numbers through a plan, so that the
//! snapshot can store them in fewer bytes.

use datafusion::common::JoinType;
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::functions::{Call, Need};
use crate::query::{Input, InputKind, builtin_name};

/// For each column of `plan`, the bytes that hold any of its numbers unsigned, or 0 if unknown.
/// With `ids`, the sizes of vocabularies count too, so they must have been learned.
pub(super) fn widths(plan: &LogicalPlan, ids: bool) -> Vec<u8> {
    let of_exprs = |exprs: &[Expr], input: &LogicalPlan| {
        let known = widths(input, ids);
        let place = |column| input.schema().maybe_index_of_column(column);
        exprs.iter().map(|expr| width(expr, ids, &|column| Some(known[place(column)?]))).collect()
    };
    let mut found: Vec<u8> = match plan {
        LogicalPlan::TableScan(scan) => match Input::of(&scan.source).map(|input| &input.kind) {
            Some(InputKind::Table(table)) => match (table.widths(), &scan.projection) {
                (all, Some(columns)) => columns.iter().map(|&column| all[column]).collect(),
                (all, None) => all,
            },
            _ => Vec::new(),
        },
        LogicalPlan::Projection(select) => of_exprs(&select.expr, &select.input),
        LogicalPlan::Aggregate(group)
            if !matches!(group.group_expr[..], [Expr::GroupingSet(_)]) =>
        {
            of_exprs(&[&group.group_expr[..], &group.aggr_expr].concat(), &group.input)
        }
        LogicalPlan::Join(join) => match join.join_type {
            JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full => {
                [widths(&join.left, ids), widths(&join.right, ids)].concat()
            }
            JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => widths(&join.left, ids),
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => {
                widths(&join.right, ids)
            }
        },
        LogicalPlan::Extension(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Window(_) => widths(plan.inputs()[0], ids),
        _ => Vec::new(),
    };
    found.resize(plan.schema().fields().len(), 0);
    found
}

fn width<'a>(
    expr: &'a Expr,
    ids: bool,
    of_column: &dyn Fn(&'a datafusion::common::Column) -> Option<u8>,
) -> u8 {
    match expr {
        Expr::Column(column) => of_column(column).unwrap_or(0),
        Expr::Alias(alias) => width(&alias.expr, ids, of_column),
        Expr::AggregateFunction(call) if builtin_name(&*call.func) == "array_agg" => {
            width(&call.params.args[0], ids, of_column)
        }
        _ => {
            match Call::of(expr).map(|(call, arguments)| (call.definition.name, call, arguments)) {
                // A tokenizer's ids are 32 bits.
                Some(("tokenize", ..)) => 4,
                Some(("categorify", call, _)) if ids => {
                    let Some(Need::Fitted(state)) = call.need() else { return 0 };
                    let holds =
                        |bytes: &u8| state.size().is_some_and(|size| size <= 1 << (8 * bytes));
                    [1, 2, 4].into_iter().find(holds).unwrap_or(0)
                }
                Some(("stack", _, arguments)) => {
                    let mut widths = arguments.iter().map(|each| width(each, ids, of_column));
                    widths.try_fold(0, |most, own| (own > 0).then(|| own.max(most))).unwrap_or(0)
                }
                _ => 0,
            }
        }
    }
}
