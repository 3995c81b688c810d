//! Finds the columns whose special tokens `pad` could cut off.

use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::batch::{Layout, OutputColumn};
use crate::error::Result;
use crate::functions::Call;
use crate::query::{Input, InputKind};

/// For each column, whether it comes from `tokenize` with a special token at the end that is cut.
pub(super) fn at_risk(
    columns: &[OutputColumn],
    late: &[Expr],
    once: &LogicalPlan,
) -> Result<Vec<bool>> {
    let at_risk = |(column, late): (&OutputColumn, &Expr)| match &column.layout {
        Layout::Pad(padding) if padding.lengths.iter().any(Option::is_some) => {
            Ok(ends(late, once)?[usize::from(!padding.keep_last)])
        }
        _ => Ok(false),
    };
    columns.iter().zip(late).map(at_risk).collect()
}

/// Whether `expr`, over the columns of `plan`, starts with special tokens, and whether it ends so.
fn ends(expr: &Expr, plan: &LogicalPlan) -> Result<[bool; 2]> {
    let column = match (expr, Call::of(expr)) {
        (_, Some((call, _))) => return call.special_ends(),
        (Expr::Alias(alias), _) => return ends(&alias.expr, plan),
        (Expr::ScalarFunction(call), _) if call.name() == "get_field" => {
            return ends(&call.args[0], plan);
        }
        (Expr::Column(column), _) => column,
        _ => return Ok([false; 2]),
    };
    let Some(index) = plan.schema().maybe_index_of_column(column) else { return Ok([false; 2]) };
    let in_place = |input: &LogicalPlan| ends(&input.schema().qualified_field(index).into(), input);
    match plan {
        LogicalPlan::Projection(select) => ends(&select.expr[index], &select.input),
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => in_place(plan.inputs()[0]),
        LogicalPlan::TableScan(scan) => match Input::of(&scan.source).map(|input| &input.kind) {
            Some(InputKind::Computed { plan, .. } | InputKind::View(plan)) => in_place(plan),
            _ => Ok([false; 2]),
        },
        _ => match plan.inputs().into_iter().find(|input| input.schema().has_column(column)) {
            Some(input) => ends(expr, input),
            None => Ok([false; 2]),
        },
    }
}
