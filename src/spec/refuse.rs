//! What a spec may not say: anything that writes, and any clause that would be ignored.

use std::ops::ControlFlow;

use sqlparser::ast::{
    Expr, Function, FunctionArgumentClause, FunctionArguments, GroupByExpr, LimitClause, Query,
    Select, SetExpr, TableFactor, VisitorMut,
};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, TokenWithSpan};

use super::syntax::{convert_span, flow, span_of};
use super::walk::walk;
use crate::error::{Error, Result, Span};

/// Operators in a chain count as nested, as in `a + b + c`, and so do the arms of a `UNION`.
const MAX_DEPTH: usize = 2500;

pub(super) fn only_reads(what: &str) -> Error {
    Error::spec(format!("a spec only reads, so {what} is refused")).with_help(
        "a spec has SET loader.…, CREATE MACRO, CREATE VIEW and CREATE TABLE … AS statements, then one query",
    )
}

/// Refuses by its first word, so that the cause is named even where the rest would not parse.
pub(super) fn statement(first: &TokenWithSpan) -> Result<()> {
    use Keyword::*;
    let Token::Word(word) = &first.token else { return Ok(()) };
    let error = match word.keyword {
        SELECT | WITH | FROM | VALUES | SET | CREATE | NoKeyword => return Ok(()),
        PIVOT | UNPIVOT => Error::spec(format!("this form of {word} is not supported")).with_help(
            "write PIVOT t ON kind IN ('a', 'b') USING sum(x), or UNPIVOT t ON a, b; t is a view or a subquery",
        ),
        EXPLAIN | DESCRIBE => Error::spec(format!("a spec cannot hold {word}"))
            .with_help("run `loader describe SPEC`"),
        _ => only_reads(&word.value.to_uppercase()),
    };
    Err(error.at(convert_span(first.span)))
}

pub(super) fn clauses(query: &mut Query) -> Result<()> {
    walk(query, &mut Refuser { depth: 0 })
}

struct Refuser {
    depth: usize,
}

fn first_of<const N: usize>(
    clauses: [(bool, &str); N],
    span: impl FnOnce() -> Option<Span>,
) -> Result<()> {
    match clauses.iter().find(|(present, _)| *present) {
        Some((_, clause)) => {
            Err(Error::spec(format!("{clause} is not supported, and would be ignored"))
                .with_help("remove it")
                .at(span()))
        }
        None => Ok(()),
    }
}

fn too_deep() -> Error {
    Error::spec(format!("the spec chains more than {MAX_DEPTH} operators")).with_help(
        "group them with brackets, use IN (…) for many ORs, or read many files with one glob",
    )
}

fn check_body(body: &SetExpr, depth: usize) -> Result<()> {
    match body {
        _ if depth > MAX_DEPTH => Err(too_deep()),
        SetExpr::SetOperation { left, right, .. } => {
            check_body(left, depth + 1).and(check_body(right, depth + 1))
        }
        SetExpr::Select(_) | SetExpr::Query(_) | SetExpr::Values(_) | SetExpr::Table(_) => Ok(()),
        _ => Err(only_reads("a statement that changes a table").at(span_of(body))),
    }
}

fn check_call(call: &Function) -> Result<()> {
    let clauses =
        if let FunctionArguments::List(list) = &call.args { &list.clauses[..] } else { &[] };
    if clauses.iter().any(|clause| matches!(clause, FunctionArgumentClause::Having(_))) {
        return Err(Error::spec("HAVING cannot stand among a function's arguments")
            .with_help("write arg_max(x, key) or arg_min(x, key)")
            .at(span_of(&call.name)));
    }
    let is_list = call.name.to_string().eq_ignore_ascii_case("array_agg");
    let unread = |clause: &FunctionArgumentClause| match clause {
        FunctionArgumentClause::Limit(_) => !is_list,
        FunctionArgumentClause::OrderBy(_) | FunctionArgumentClause::IgnoreOrRespectNulls(_) => {
            false
        }
        _ => true,
    };
    let ordered = clauses.iter().any(|clause| matches!(clause, FunctionArgumentClause::OrderBy(_)));
    first_of(
        [
            (clauses.iter().any(unread), "this clause among a function's arguments"),
            (!matches!(call.parameters, FunctionArguments::None), "a second list of arguments"),
            (ordered && call.over.is_some(), "ORDER BY among a window function's arguments"),
        ],
        || span_of(&call.name),
    )
}

impl VisitorMut for Refuser {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        flow(check_body(&query.body, 0))?;
        let limit_by = matches!(
            &query.limit_clause,
            Some(LimitClause::LimitOffset { limit_by, .. }) if !limit_by.is_empty()
        );
        let partial_fetch =
            query.fetch.as_ref().is_some_and(|fetch| fetch.with_ties || fetch.percent);
        flow(first_of(
            [
                (!query.locks.is_empty(), "FOR UPDATE or FOR SHARE"),
                (query.for_clause.is_some(), "FOR"),
                (query.settings.is_some(), "SETTINGS"),
                (query.format_clause.is_some(), "FORMAT"),
                (limit_by, "LIMIT … BY"),
                (partial_fetch, "FETCH with PERCENT or WITH TIES"),
                (
                    query.fetch.is_some()
                        && matches!(
                            &query.limit_clause,
                            Some(LimitClause::LimitOffset { limit: Some(_), .. })
                        ),
                    "FETCH beside LIMIT",
                ),
            ],
            || span_of(query),
        ))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let span = || convert_span(select.select_token.0.span);
        if select.into.is_some() {
            return ControlFlow::Break(only_reads("SELECT INTO").at(span()));
        }
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) =
            &select.group_by;
        flow(first_of(
            [
                (select.prewhere.is_some(), "PREWHERE"),
                (!select.connect_by.is_empty(), "CONNECT BY"),
                (!select.distribute_by.is_empty(), "DISTRIBUTE BY"),
                (select.exclude.is_some(), "EXCLUDE after the select list"),
                (select.value_table_mode.is_some(), "SELECT AS"),
                (!modifiers.is_empty(), "a modifier of GROUP BY"),
                (select.from.iter().flat_map(|from| &from.joins).any(|join| join.global), "GLOBAL"),
            ],
            span,
        ))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        let clauses = match &*table {
            TableFactor::Table {
                args,
                with_hints,
                version,
                with_ordinality,
                partitions,
                json_path,
                index_hints,
                ..
            } => [
                (!with_hints.is_empty() || !index_hints.is_empty(), "a table hint"),
                (
                    version.is_some() || !partitions.is_empty() || json_path.is_some(),
                    "a version or partition of a table",
                ),
                (*with_ordinality && args.is_none(), "WITH ORDINALITY"),
                (args.as_ref().is_some_and(|args| args.settings.is_some()), "SETTINGS"),
            ],
            _ => return ControlFlow::Continue(()),
        };
        flow(first_of(clauses, || span_of(table)))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.depth += 1;
        flow(match expr {
            _ if self.depth > MAX_DEPTH => Err(too_deep()),
            Expr::Function(call) => check_call(call),
            Expr::JsonAccess { .. } => Err(Error::spec("a colon cannot stand here")
                .with_help("write value AS name for an alias, and json ->> 'key' for JSON")
                .at(span_of(expr))),
            _ => Ok(()),
        })
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}
