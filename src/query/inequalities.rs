//! Finds the inequalities between the two sides in a join's condition.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast};

use super::builtin::builtin_name;
use super::range_index::Test;

/// `lesser < greater`, or `<=`.
struct Inequality {
    lesser: Expr,
    greater: Expr,
    or_equal: bool,
}

/// Up to two, as the left side's keys, the right side's, and the tests with the right side built.
/// Bounds from both directions leave the fewest rows, so they are preferred.
pub(super) fn find(condition: &Expr, left: &DFSchema, right: &DFSchema) -> Vec<(Expr, Expr, Test)> {
    let Ok(both) = left.join(right) else { return Vec::new() };
    let is_of = |side: &DFSchema, expr: &Expr| {
        let columns = expr.column_refs();
        !columns.is_empty() && columns.into_iter().all(|column| side.has_column(column))
    };
    let mut found = Vec::new();
    for stated in split_conjunction(condition).into_iter().flat_map(stated) {
        let implied = of_difference(&stated, &both);
        for Inequality { lesser, greater, or_equal } in implied.into_iter().chain([stated]) {
            let types = [&lesser, &greater].map(|side| side.get_type(&both).ok());
            if types[0] != types[1] || types[0].as_ref().is_none_or(DataType::is_nested) {
                continue;
            }
            if is_of(left, &lesser) && is_of(right, &greater) {
                found.push((lesser, greater, Test { descending: true, or_equal }));
            } else if is_of(right, &lesser) && is_of(left, &greater) {
                found.push((greater, lesser, Test { descending: false, or_equal }));
            }
        }
    }
    if let Some(opposite) = found.iter().position(|it| it.2.descending != found[0].2.descending) {
        found.swap(1, opposite);
    }
    found.truncate(2);
    found
}

fn stated(conjunct: &Expr) -> Vec<Inequality> {
    let one = |lesser: &Expr, greater: &Expr, or_equal| Inequality {
        lesser: lesser.clone(),
        greater: greater.clone(),
        or_equal,
    };
    match conjunct {
        Expr::Between(it) if !it.negated => {
            vec![one(&it.low, &it.expr, true), one(&it.expr, &it.high, true)]
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::Lt | Operator::LtEq => vec![one(left, right, *op == Operator::LtEq)],
            Operator::Gt | Operator::GtEq => vec![one(right, left, *op == Operator::GtEq)],
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}

/// What a bound on `a - b` or `abs(a - b)` says of whole numbers `a` and `b` apart. The sums are
/// decimals, which cannot overflow.
fn of_difference(stated: &Inequality, schema: &DFSchema) -> Vec<Inequality> {
    let wide = |expr: &Expr| {
        let is_whole = expr.get_type(schema).is_ok_and(|it| it.is_integer());
        is_whole.then(|| cast(expr.clone(), DataType::Decimal128(30, 0)))
    };
    let operands = |expr: &Expr| match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => {
            wide(left).zip(wide(right))
        }
        _ => None,
    };
    let widest = |expr: Expr| cast(expr, DataType::Decimal128(38, 0));
    let below = |lesser, greater| Inequality {
        lesser: widest(lesser),
        greater: widest(greater),
        or_equal: stated.or_equal,
    };
    let (Some(lesser), Some(greater)) = (wide(&stated.lesser), wide(&stated.greater)) else {
        return Vec::new();
    };
    let absolute = match uncast(&stated.lesser) {
        Expr::ScalarFunction(call) if builtin_name(&*call.func) == "abs" => operands(&call.args[0]),
        _ => None,
    };
    let mut implied = Vec::new();
    if let Some((a, b)) = absolute.clone().or(operands(uncast(&stated.lesser))) {
        implied.push(below(a, b + greater.clone()));
    }
    if let Some((a, b)) = absolute {
        implied.push(below(b - greater, a));
    }
    if let Some((a, b)) = operands(uncast(&stated.greater)) {
        implied.push(below(b + lesser, a));
    }
    implied
}

/// Without a cast to the widest integer, which keeps a whole number's value.
fn uncast(expr: &Expr) -> &Expr {
    match expr {
        Expr::Cast(cast) if *cast.field.data_type() == DataType::Int64 => &cast.expr,
        other => other,
    }
}
