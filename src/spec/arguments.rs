//! Named arguments, which come in any order and may skip defaults.

use sqlparser::ast::{
    BinaryOperator, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
};

use super::syntax::{convert_span, span_of};
use crate::error::{Error, Result};

/// An argument's name, if it has one, and its value.
pub(super) fn parts(argument: &FunctionArg) -> Result<(Option<&Ident>, &Expr)> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Ok((None, value)),
        FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. } => {
            Ok((Some(name), value))
        }
        _ => {
            Err(Error::spec(format!("{argument} cannot be an argument here")).at(span_of(argument)))
        }
    }
}

/// `name = value`, which names an argument in DuckDB, and could also be a comparison.
pub(super) fn assigned(argument: &FunctionArg) -> Option<(&Ident, &Expr)> {
    match parts(argument).ok()? {
        (None, Expr::BinaryOp { left, op: BinaryOperator::Eq, right }) => match &**left {
            Expr::Identifier(name) => Some((name, right)),
            _ => None,
        },
        _ => None,
    }
}

/// The argument that `function` was given for each of `names`.
pub(crate) fn bind<'a>(
    function: &str,
    arguments: &'a [FunctionArg],
    names: &[&str],
) -> Result<Vec<Option<&'a Expr>>> {
    let usage = || format!("its arguments are {function}({})", names.join(", "));
    let mut bound = vec![None; names.len()];
    let mut after_named = false;
    for (position, argument) in arguments.iter().enumerate() {
        let is_known = |name: &Ident| names.iter().any(|it| name.value.eq_ignore_ascii_case(it));
        let (name, value) = match assigned(argument) {
            Some((name, value)) if position > 0 && is_known(name) => (Some(name), value),
            _ => parts(argument)?,
        };
        let index = match name {
            Some(name) => names
                .iter()
                .position(|known| name.value.eq_ignore_ascii_case(known))
                .ok_or_else(|| {
                    Error::spec(format!("{function} has no argument \"{}\"", name.value))
                        .suggest(&name.value, names)
                        .at(convert_span(name.span))
                })?,
            None if after_named => {
                return Err(Error::spec("an argument with no name cannot follow a named one")
                    .with_help(usage())
                    .at(span_of(value)));
            }
            None if position >= names.len() => {
                return Err(Error::spec(format!("{function} has too many arguments"))
                    .with_help(usage())
                    .at(span_of(value)));
            }
            None => position,
        };
        after_named |= name.is_some();
        if bound[index].replace(value).is_some() {
            return Err(Error::spec(format!("{function} is given \"{}\" twice", names[index]))
                .at(span_of(argument)));
        }
    }
    Ok(bound)
}

pub(super) fn plain_arguments<'a>(name: &str, call: &'a Function) -> Result<&'a [FunctionArg]> {
    let has_clause = call.filter.is_some()
        || call.over.is_some()
        || call.null_treatment.is_some()
        || !call.within_group.is_empty();
    match &call.args {
        FunctionArguments::List(list)
            if !has_clause && list.duplicate_treatment.is_none() && list.clauses.is_empty() =>
        {
            Ok(&list.args)
        }
        _ => Err(Error::spec(format!(
            "{name} takes only arguments, and no DISTINCT, ORDER BY, FILTER or OVER"
        ))),
    }
}
