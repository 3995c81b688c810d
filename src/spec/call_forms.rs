//! Calls of other dialects that take more than values as their arguments.

use sqlparser::ast::{
    AccessExpr, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, Ident, ObjectName, TableFactor,
};

use super::arguments::parts;
use super::params::Params;
use super::syntax::{call, called_name, literal, span_of};
use super::template::{derived, filled, table_alias};
use super::walk::{each_expr, each_table};
use crate::error::{Error, Result};

/// `x.lower().trim()` is `trim(lower(x))`.
pub(super) fn method_as_call(expr: &mut Expr) {
    let applied = |mut function: Function, mut subject: Vec<Ident>, root: Option<Expr>| {
        let name = function.name.0.pop();
        subject.extend(function.name.0.iter().filter_map(|part| part.as_ident().cloned()));
        let subject = root.unwrap_or_else(|| match <[Ident; 1]>::try_from(subject) {
            Ok([only]) => Expr::Identifier(only),
            Err(path) => Expr::CompoundIdentifier(path),
        });
        if let FunctionArguments::List(list) = &mut function.args {
            list.args.insert(0, FunctionArg::Unnamed(FunctionArgExpr::Expr(subject)));
        }
        Expr::Function(Function { name: ObjectName(name.into_iter().collect()), ..function })
    };
    match expr {
        Expr::Function(function) if function.name.0.len() > 1 => {
            *expr = applied(function.clone(), Vec::new(), None);
        }
        Expr::CompoundFieldAccess { root, access_chain } => {
            let is_call = |it: &AccessExpr| matches!(it, AccessExpr::Dot(Expr::Function(_)));
            let Some(at) = access_chain.iter().rposition(is_call) else { return };
            let mut after = access_chain.split_off(at);
            let AccessExpr::Dot(Expr::Function(function)) = after.remove(0) else { return };
            let subject = if access_chain.is_empty() { (**root).clone() } else { expr.clone() };
            *expr = applied(function, Vec::new(), Some(subject));
            if !after.is_empty() {
                *expr =
                    Expr::CompoundFieldAccess { root: Box::new(expr.clone()), access_chain: after };
            }
        }
        _ => {}
    }
}

/// BigQuery and Spark name a unit of time by a bare word, and put it in other places.
pub(super) fn unit_as_text(expr: &mut Expr) -> Result<()> {
    const UNITS: &[&str] = &[
        "year",
        "quarter",
        "month",
        "week",
        "day",
        "hour",
        "minute",
        "second",
        "millisecond",
        "microsecond",
    ];
    let name = called_name(expr).unwrap_or_default();
    let Expr::Function(Function { args: FunctionArguments::List(list), .. }) = &*expr else {
        return Ok(());
    };
    let plain = |it| match it {
        &FunctionArg::Unnamed(FunctionArgExpr::Expr(ref value)) => Some(value),
        _ => None,
    };
    let Some(mut values) = list.args.iter().map(plain).collect::<Option<Vec<_>>>() else {
        return Ok(());
    };
    let unit_at = |at: usize| match values.get(at) {
        Some(Expr::Identifier(word)) if word.quote_style.is_none() => {
            UNITS.iter().find(|unit| word.value.eq_ignore_ascii_case(unit)).map(|unit| (at, *unit))
        }
        _ => None,
    };
    // Beside a quoted unit, the word is a column.
    let last = unit_at(values.len().max(2) - 1).filter(|_| !matches!(values[0], Expr::Value(_)));
    let ambiguous = |cure: &str| {
        Err(Error::spec(format!("engines differ in what this {name} gives"))
            .with_help(cure)
            .at(span_of(expr)))
    };
    let ((at, unit), form) = match (name.as_str(), values.len(), unit_at(0), last) {
        ("timestampdiff", 3, Some(unit), _) => (unit, "date_sub(__0, __1, __2)"),
        ("timestampadd" | "dateadd" | "date_add", 3, Some(unit), _) => {
            (unit, "(__2 + __interval(__1, __0))")
        }
        ("timestamp_diff" | "datetime_diff", 3, _, Some(unit)) => (unit, "date_sub(__2, __1, __0)"),
        (
            "date_diff" | "date_trunc" | "timestamp_trunc" | "datetime_trunc",
            _,
            _,
            Some((_, "week")),
        ) => {
            return ambiguous(
                "weeks start on Monday here: write date_trunc('week', ts), or date_diff('week', start, end)",
            );
        }
        ("date_diff", 3, _, Some(unit)) => (unit, "date_diff(__2, __1, __0)"),
        ("date_trunc" | "timestamp_trunc" | "datetime_trunc", 2, _, Some(unit)) => {
            (unit, "date_trunc(__1, __0)")
        }
        ("date_diff" | "datediff", 3, Some(_), _) => {
            return ambiguous(
                "write date_diff('day', start, end) to count midnights, or date_sub('day', start, end) for whole days",
            );
        }
        _ => return Ok(()),
    };
    let unit = literal(&unit.into());
    values[at] = &unit;
    *expr = filled(form, &values)?;
    Ok(())
}

pub(super) fn other_arguments(expr: &mut Expr, params: &Params) -> Result<()> {
    let (Some(name), Expr::Function(function)) = (called_name(expr), &mut *expr) else {
        return Ok(());
    };
    let list = match &mut function.args {
        FunctionArguments::List(list) => list,
        FunctionArguments::Subquery(query) if name == "array" => {
            let alias = table_alias(Ident::new("__list"), [Ident::new("__item")]);
            let rows = derived((**query).clone(), Some(alias), None, None);
            return over_rows("coalesce((SELECT array_agg(__item) FROM __rows), [])", &[], &rows)
                .map(|it| *expr = it);
        }
        _ => return Ok(()),
    };
    let given = list.args.iter().map(parts).collect::<Result<Vec<_>>>().unwrap_or_default();
    let is_limit = |it: &FunctionArgumentClause| matches!(it, FunctionArgumentClause::Limit(_));
    *expr = match (name.as_str(), &given[..]) {
        ("struct_pack", _) if given.iter().all(|it| it.0.is_some()) => {
            let pairs = given.iter().filter_map(|(name, value)| {
                Some([literal(&name.as_ref()?.value.as_str().into()), Expr::clone(value)])
            });
            call("named_struct", pairs.flatten())
        }
        (
            "list_aggregate" | "list_aggr" | "array_aggregate",
            [(None, items), (None, aggregate)],
        ) => {
            let aggregate =
                params.constant(aggregate)?.as_text().unwrap_or_default().to_lowercase();
            if ["sum", "avg", "mean", "min", "max", "count"].contains(&aggregate.as_str()) {
                call(&format!("list_{aggregate}"), [Expr::clone(items)])
            } else {
                let of_items = call(&aggregate, [Expr::Identifier(Ident::new("__item"))]);
                filled("(SELECT __0 FROM unnest(__1) __list(__item))", &[&of_items, items])?
            }
        }
        // Spark's second argument says whether to pass over nulls.
        ("first" | "last", [_, (None, skips)]) => {
            let skips = params.constant(skips)?.as_bool().ok_or_else(|| {
                Error::spec(format!(
                    "the second argument of {name} is true, to pass over nulls, or false"
                ))
                .with_help(format!("to choose by a column, write {name}(x ORDER BY ts)"))
                .at(span_of(*skips))
            })?;
            list.args.pop();
            function.null_treatment = skips.then_some(sqlparser::ast::NullTreatment::IgnoreNulls);
            return Ok(());
        }
        _ => match list.clauses.iter().position(is_limit).map(|at| list.clauses.remove(at)) {
            Some(FunctionArgumentClause::Limit(count)) => {
                filled("array_slice(__0, 1, __1)", &[expr, &count])?
            }
            _ => return Ok(()),
        },
    };
    Ok(())
}

/// As [`filled`], with `rows` in place of the table `__rows`.
pub(super) fn over_rows(sql: &str, parts: &[&Expr], rows: &TableFactor) -> Result<Expr> {
    let mut whole = filled(sql, parts)?;
    each_expr(&mut whole, &mut |part| {
        let (Expr::Subquery(subquery) | Expr::Exists { subquery, .. }) = part else {
            return Ok(());
        };
        each_table(subquery, &mut |table| {
            if matches!(table, TableFactor::Table { name, .. } if name.to_string() == "__rows") {
                *table = rows.clone();
            }
            Ok(())
        })
    })?;
    Ok(whole)
}
