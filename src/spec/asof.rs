//! `ASOF JOIN`, as an ordinary join whose condition has a marker around it.

use sqlparser::ast::{BinaryOperator, Expr, JoinConstraint, JoinOperator, TableWithJoins, Value};

use super::syntax::{call, span_of};
use super::template::all_of;
use crate::error::{Error, Result};
use crate::functions::AS_OF;

/// Whether it is a `LEFT` join, if it is in DuckDB's form.
fn is_left(match_condition: &Expr) -> Option<bool> {
    let Expr::Value(value) = match_condition else { return None };
    if let Value::Boolean(is_left) = value.value { Some(is_left) } else { None }
}

/// What compares the last column of `USING`.
pub(super) fn last_operator(join: &JoinOperator) -> BinaryOperator {
    match join {
        JoinOperator::AsOf { match_condition, .. } if is_left(match_condition).is_some() => {
            BinaryOperator::GtEq
        }
        _ => BinaryOperator::Eq,
    }
}

/// One with `USING` waits until that is written out.
pub(super) fn mark(join: &mut JoinOperator) -> Result<()> {
    let JoinOperator::AsOf { match_condition, constraint } = join else { return Ok(()) };
    let on = match constraint {
        JoinConstraint::Using(_) => return Ok(()),
        JoinConstraint::On(on) => Some(on.clone()),
        _ => None,
    };
    let kind = is_left(match_condition);
    let condition = all_of(on.into_iter().chain(kind.is_none().then(|| match_condition.clone())));
    let condition = condition.ok_or_else(|| {
        Error::spec("an ASOF join needs a condition").at(span_of(match_condition))
    })?;
    let on = JoinConstraint::On(call(AS_OF, [condition]));
    // Snowflake's keeps the rows that have no match.
    *join = if kind == Some(false) { JoinOperator::Inner(on) } else { JoinOperator::Left(on) };
    Ok(())
}

/// Makes those that still wait into joins with the same columns.
pub(super) fn stand_in(tables: &mut TableWithJoins) {
    for join in &mut tables.joins {
        if let JoinOperator::AsOf { constraint, .. } = &join.join_operator {
            join.join_operator = JoinOperator::Left(constraint.clone());
        }
    }
}
