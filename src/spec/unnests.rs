//! The ways to turn lists into rows in `FROM`, all as the one `UNNEST` that DataFusion plans.

use sqlparser::ast::{
    Expr, FunctionArg, FunctionArguments, Ident, Join, JoinConstraint, JoinOperator, LateralView,
    Select, TableAlias, TableFactor, TableWithJoins,
};

use super::arguments::parts;
use super::params::Params;
use super::syntax::{call, called_name, literal, single_name, span_of};
use super::template::{filled, table_alias};
use super::walk::count_exprs;
use crate::error::{Error, Result};

pub(super) fn expand(select: &mut Select, params: &Params) -> Result<()> {
    for view in std::mem::take(&mut select.lateral_views) {
        let join = lateral_view(&view).map_err(|error| error.at(span_of(&view.lateral_view)))?;
        // Beside a comma, a join would see only the last table.
        match &mut select.from[..] {
            [only] => only.joins.push(join),
            [.., last] if view.outer => last.joins.push(join),
            _ => select.from.push(TableWithJoins { relation: join.relation, joins: Vec::new() }),
        }
    }
    let mut from = std::mem::take(&mut select.from);
    for TableWithJoins { relation, joins } in &mut from {
        factor(relation, select, params)?;
        for join in joins {
            factor(&mut join.relation, select, params)?;
            if let (TableFactor::UNNEST { .. }, JoinOperator::Left(on @ JoinConstraint::None)) =
                (&join.relation, &mut join.join_operator)
            {
                *on = JoinConstraint::On(literal(&true.into()));
            }
        }
    }
    select.from = from;
    Ok(())
}

fn lateral_view(view: &LateralView) -> Result<Join> {
    let name = called_name(&view.lateral_view).unwrap_or_default();
    let alias = single_name(&view.lateral_view_name)
        .map(|name| table_alias(name.clone(), view.lateral_col_alias.clone()));
    let table = match &view.lateral_view {
        Expr::Function(sqlparser::ast::Function {
            args: FunctionArguments::List(list), ..
        }) => of_call(name.trim_end_matches("_outer"), &list.args, alias, false)?,
        _ => None,
    };
    let relation = table.ok_or_else(|| Error::spec("LATERAL VIEW takes explode or posexplode"))?;
    let join_operator = match view.outer || name.ends_with("_outer") {
        true => JoinOperator::Left(JoinConstraint::None),
        false => JoinOperator::CrossJoin(JoinConstraint::None),
    };
    Ok(Join { relation, global: false, join_operator })
}

/// `select` is the query around `table`, without its `FROM`.
fn factor(table: &mut TableFactor, select: &mut Select, params: &Params) -> Result<()> {
    let (name, arguments, alias, has_ordinality) = match table {
        TableFactor::Table { name, args: Some(call), alias, with_ordinality, .. } => {
            (name, &call.args, alias, *with_ordinality)
        }
        TableFactor::Function { name, args, alias, with_ordinality, .. } => {
            (name, &*args, alias, *with_ordinality)
        }
        TableFactor::UNNEST {
            alias,
            array_exprs,
            with_offset,
            with_offset_alias,
            with_ordinality,
        } => {
            let is_column =
                |it: &Expr| matches!(it, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
            let own = alias.as_ref().map(|alias| alias.name.clone());
            let is_own = |it: &Expr| matches!((it, &own), (Expr::Identifier(name), Some(own)) if name.value.eq_ignore_ascii_case(&own.value));
            // A constant list keeps the name that DataFusion gives it, unless the alias is read.
            if !(*with_offset || *with_ordinality)
                && count_exprs(array_exprs, &is_column) + count_exprs(select, &is_own) == 0
            {
                return Ok(());
            }
            let value = own.filter(|_| array_exprs.len() == 1).unwrap_or(Ident::new("unnest"));
            let mut lists =
                Vec::from_iter(array_exprs.iter().map(|it| (it.clone(), value.clone())));
            if *with_ordinality {
                lists.push((positions(array_exprs, 1)?, Ident::new("ordinality")));
            } else if *with_offset {
                let name = with_offset_alias.take().unwrap_or(Ident::new("offset"));
                lists.push((positions(array_exprs, 0)?, name));
            }
            *table = unnest(lists, alias.take());
            return Ok(());
        }
        _ => return Ok(()),
    };
    let (function, span) = (name.to_string().to_lowercase(), span_of(name));
    // Whole numbers are read in partitions, with no list of them all.
    let is_count =
        |it| parts(it).and_then(|it| params.constant(it.1)).is_ok_and(|it| it.as_int().is_some());
    if matches!(function.as_str(), "range" | "generate_series")
        && !has_ordinality
        && arguments.iter().all(is_count)
    {
        if let TableFactor::Function { name, args, alias, .. } = table {
            let mut plain = super::template::parsed("t()", |parser| parser.parse_table_factor())?;
            if let TableFactor::Table { name: own, args: Some(call), alias: known_as, .. } =
                &mut plain
            {
                (*own, call.args, *known_as) = (name.clone(), std::mem::take(args), alias.take());
            }
            *table = plain;
        }
        return Ok(());
    }
    match of_call(&function, arguments, alias.clone(), has_ordinality)? {
        Some(unnest) => *table = unnest,
        None if has_ordinality => {
            return Err(Error::spec("WITH ORDINALITY is for unnest and range")
                .with_help("select row_number() OVER (), or pass a reader file_row_number => true")
                .at(span));
        }
        None => {}
    }
    Ok(())
}

fn of_call(
    function: &str,
    arguments: &[FunctionArg],
    alias: Option<TableAlias>,
    has_ordinality: bool,
) -> Result<Option<TableFactor>> {
    let values = || arguments.iter().map(|it| Ok(parts(it)?.1.clone())).collect::<Result<Vec<_>>>();
    let (list, name) = match (function, arguments) {
        ("explode" | "posexplode", [only]) => (parts(only)?.1.clone(), "col"),
        ("unnest", [only]) => (parts(only)?.1.clone(), "unnest"),
        ("range" | "generate_series", [_, ..]) => (call(function, values()?), "value"),
        _ => return Ok(None),
    };
    let numbers = |first| positions(std::slice::from_ref(&list), first);
    let mut lists = vec![(list.clone(), Ident::new(name))];
    if function == "posexplode" {
        lists.insert(0, (numbers(0)?, Ident::new("pos")));
    } else if has_ordinality {
        lists.push((numbers(1)?, Ident::new("ordinality")));
    }
    Ok(Some(unnest(lists, alias.or(Some(table_alias(Ident::new(function), []))))))
}

/// The numbers from `first`, as many as the longest of `lists` has items.
fn positions(lists: &[Expr], first: i64) -> Result<Expr> {
    let lengths = lists.iter().map(|list| call("array_length", [list.clone()]));
    let (longest, first) = (call("greatest", lengths), literal(&first.into()));
    filled("range(__0, __0 + CAST(__1 AS BIGINT))", &[&first, &longest])
}

/// Each list comes with the name of its column, unless the alias gives one.
fn unnest(lists: Vec<(Expr, Ident)>, alias: Option<TableAlias>) -> TableFactor {
    let (array_exprs, names): (_, Vec<_>) = lists.into_iter().unzip();
    let mut alias = alias.unwrap_or_else(|| table_alias(Ident::new("unnest"), []));
    let rest = table_alias(alias.name.clone(), names).columns.into_iter().skip(alias.columns.len());
    alias.columns.extend(rest);
    let (with_offset, with_offset_alias, with_ordinality) = (false, None, false);
    TableFactor::UNNEST {
        alias: Some(alias),
        array_exprs,
        with_offset,
        with_offset_alias,
        with_ordinality,
    }
}
