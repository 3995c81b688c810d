//! Nodes made from our own text. A spec's names and values go into them as nodes, never as text.

use sqlparser::ast::{
    BinaryOperator, Expr, Ident, Query, SelectItem, SetExpr, TableAlias, TableAliasColumnDef,
    TableFactor, TableSampleKind, TableWithJoins,
};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Tokenizer;

use super::dialect::SpecDialect;
use super::walk::each_expr;
use crate::error::{Error, Result};

/// The nodes have no place in the spec, so no error points at them.
pub(super) fn parsed<T>(
    sql: &str,
    parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
) -> Result<T> {
    let tokens = Tokenizer::new(&SpecDialect, sql).tokenize().map_err(Error::internal)?;
    parse(&mut Parser::new(&SpecDialect).with_tokens(tokens)).map_err(Error::internal)
}

pub(super) fn template(sql: &str) -> Result<Query> {
    Ok(*parsed(sql, |parser| parser.parse_query())?)
}

/// `sql` with each of `parts` in place of `__0`, `__1` and so on.
pub(super) fn filled(sql: &str, parts: &[&Expr]) -> Result<Expr> {
    let mut whole = parsed(sql, |parser| parser.parse_expr())?;
    each_expr(&mut whole, &mut |expr| {
        if let Expr::Identifier(hole) = expr
            && let Some(Ok(number)) = hole.value.strip_prefix("__").map(str::parse::<usize>)
        {
            *expr = parts[number].clone();
        }
        Ok(())
    })?;
    Ok(whole)
}

/// `SELECT items FROM table`.
pub(super) fn selecting(items: Vec<SelectItem>, table: TableFactor) -> Result<Query> {
    let mut query = template("SELECT 1")?;
    if let SetExpr::Select(select) = &mut *query.body {
        select.projection = items;
        select.from = vec![TableWithJoins { relation: table, joins: Vec::new() }];
    }
    Ok(query)
}

pub(super) fn derived(
    query: Query,
    alias: Option<TableAlias>,
    name: Option<&Ident>,
    sample: Option<TableSampleKind>,
) -> TableFactor {
    let alias = alias.or(name.map(|name| table_alias(name.clone(), [])));
    TableFactor::Derived { lateral: false, subquery: Box::new(query), alias, sample }
}

pub(super) fn table_alias(name: Ident, columns: impl IntoIterator<Item = Ident>) -> TableAlias {
    let columns = columns.into_iter().map(|name| TableAliasColumnDef { name, data_type: None });
    TableAlias { explicit: true, name, columns: columns.collect(), at: None }
}

pub(super) fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

/// `None` if there are no `conditions`.
pub(super) fn all_of(conditions: impl IntoIterator<Item = Expr>) -> Option<Expr> {
    conditions.into_iter().reduce(|all, next| binary(all, BinaryOperator::And, next))
}

pub(super) fn quoted(name: impl Into<String>) -> Ident {
    Ident::with_quote('"', name)
}

pub(super) fn named(expr: Expr, name: impl Into<String>) -> SelectItem {
    SelectItem::ExprWithAlias { expr, alias: quoted(name) }
}
