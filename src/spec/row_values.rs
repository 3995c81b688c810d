//! `(a, b) IN (SELECT …)`, as subqueries that compare one column at a time.

use sqlparser::ast::{BinaryOperator, Expr, Ident, Query};

use super::call_forms::over_rows;
use super::template::{derived, table_alias};
use crate::error::Result;

/// In a filter, false will do for unknown, which spares two of the three subqueries.
pub(super) fn in_filter(condition: &mut Expr) -> Result<()> {
    match condition {
        Expr::Nested(inner) => in_filter(inner),
        Expr::BinaryOp { left, op: BinaryOperator::And | BinaryOperator::Or, right } => {
            in_filter(left).and_then(|()| in_filter(right))
        }
        Expr::InSubquery { negated: false, .. } => rewrite(condition, true),
        _ => Ok(()),
    }
}

pub(super) fn in_subquery(test: &mut Expr) -> Result<()> {
    rewrite(test, false)
}

fn rewrite(test: &mut Expr, is_filter: bool) -> Result<()> {
    let Expr::InSubquery { expr, subquery, negated } = &*test else { return Ok(()) };
    let Expr::Tuple(values) = &**expr else { return Ok(()) };
    let each = |form: &str, between: &str| {
        let terms = (0..values.len()).map(|at| form.replace('#', &at.to_string()));
        terms.collect::<Vec<_>>().join(between)
    };
    let mut sql = format!("EXISTS (SELECT 1 FROM __rows WHERE {})", each("__c# = __#", " AND "));
    if !is_filter {
        // Unknown takes a null on one side, and few rows have one.
        let possible = each("((__c# = __#) IS NOT FALSE)", " AND ");
        let (ours, theirs) = (each("(__# IS NULL)", " OR "), each("(__c# IS NULL)", " OR "));
        sql = format!(
            "{}(CASE WHEN {sql} THEN true
                     WHEN EXISTS (SELECT 1 FROM __rows WHERE ({theirs}) AND {possible})
                       OR (SELECT count(*) FROM __rows WHERE ({ours}) AND {possible}) > 0 THEN NULL
                     ELSE false END)",
            if *negated { "NOT " } else { "" }
        );
    }
    let columns = (0..values.len()).map(|at| Ident::new(format!("__c{at}")));
    let alias = table_alias(Ident::new("__row"), columns);
    let rows = derived(Query::clone(subquery), Some(alias), None, None);
    *test = over_rows(&sql, &Vec::from_iter(values), &rows)?;
    Ok(())
}
