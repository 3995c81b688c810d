//! Spells out what DataFusion needs to be told, for a query that it has refused.
//!
//! It knows an expression by a name that leaves out casts and brackets, so `sum(x)` clashes with
//! `sum(x::DOUBLE)`. And `array_length(xs) - 1` is a decimal, which it will not take as an index.

use sqlparser::ast::{Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Query, Value};

use super::syntax::{call, called_name, literal, subscripts};
use super::walk::each_expr;
use crate::functions::{NAMED, WHOLE};

/// The functions that take a count or a position, and the first argument that can be one.
const COUNTING: &[(usize, &[&str])] = &[
    (0, &["range", "generate_series", "chr"]),
    (
        1,
        &[
            "array_element",
            "array_extract",
            "list_element",
            "list_extract",
            "array_slice",
            "list_slice",
        ],
    ),
    (1, &["array_repeat", "list_repeat", "array_resize", "list_resize", "repeat", "round"]),
    (1, &["left", "right", "lpad", "rpad", "substr", "substring"]),
    (2, &["split_part", "array_position", "list_position", "array_remove_n"]),
];

/// Tells whether anything changed.
pub(crate) fn clarify(query: &mut Query) -> bool {
    let mut changed = false;
    let _ = each_expr(query, &mut |expr| {
        let label = match &*expr {
            Expr::Cast { data_type, kind, .. } => Some(format!("{kind:?} {data_type}")),
            Expr::Nested(inner) if matches!(**inner, Expr::BinaryOp { .. }) => Some("()".into()),
            _ => None,
        };
        let mut wrap = |expr: &mut Expr, function, label: Option<String>| {
            let inner = std::mem::replace(expr, Expr::value(Value::Null));
            *expr = call(function, [inner].into_iter().chain(label.map(|it| literal(&it.into()))));
            changed = true;
        };
        if label.is_some() {
            wrap(expr, NAMED, label);
        }
        let computed = counts(expr).into_iter().filter(|it| !matches!(it, Expr::Value(_)));
        computed.for_each(|count| wrap(count, WHOLE, None));
        Ok(())
    });
    changed
}

fn counts(expr: &mut Expr) -> Vec<&mut Expr> {
    let name = called_name(expr).unwrap_or_default();
    let first = COUNTING.iter().find(|(_, names)| names.contains(&name.as_str())).map(|it| it.0);
    match (expr, first) {
        (Expr::CompoundFieldAccess { access_chain, .. }, _) => subscripts(access_chain),
        (Expr::Substring { substring_from, substring_for, .. }, _) => {
            [substring_from, substring_for].into_iter().flatten().map(|it| &mut **it).collect()
        }
        (Expr::Function(function), Some(first)) => {
            let FunctionArguments::List(list) = &mut function.args else { return Vec::new() };
            (list.args.iter_mut().skip(first))
                .filter_map(|argument| match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(count)) => Some(count),
                    _ => None,
                })
                .collect()
        }
        _ => Vec::new(),
    }
}
