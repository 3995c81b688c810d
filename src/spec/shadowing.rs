//! Finds the select lists in which an alias has a column's name, beside an `unnest`.
//!
//! DataFusion puts both in one step below the `unnest`. In `SELECT x + 1 AS x, unnest(xs)` it then
//! keeps only the first `x` that it meets, or says that the two clash.

use std::collections::HashSet;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Ident, Query, Select, SelectItem, TableAlias, TableFactor, VisitorMut};

use super::syntax::called_name;
use super::walk::{each_expr, walk};
use crate::error::Error;
use crate::functions::UNNEST;

/// Has those lists call [`UNNEST`], which DataFusion leaves alone. Tells whether there was one.
pub(crate) fn mark_unnests(query: &mut Query) -> bool {
    let mut marker = UnnestMarker::default();
    let _ = walk(query, &mut marker);
    marker.found
}

pub(crate) fn unmark_unnests(query: &mut Query) {
    let _ = each_expr(query, &mut |expr| {
        rename(expr, UNNEST, "unnest");
        Ok(())
    });
}

fn rename(expr: &mut Expr, from: &str, to: &str) {
    if let (Some(true), Expr::Function(call)) = (called_name(expr).map(|it| it == from), expr) {
        call.name = vec![Ident::new(to)].into();
    }
}

#[derive(Default)]
struct UnnestMarker {
    found: bool,
}

impl VisitorMut for UnnestMarker {
    type Break = Error;

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        if !is_shadowed(select) {
            return ControlFlow::Continue(());
        }
        self.found = true;
        for item in &mut select.projection {
            let _ = each_expr(item, &mut |expr| {
                rename(expr, "unnest", UNNEST);
                Ok(())
            });
        }
        // A struct is left to DataFusion, which sees the clash only if the column's table has a
        // name.
        let tables = select.from.iter_mut().flat_map(|from| {
            let joined = from.joins.iter_mut().map(|join| &mut join.relation);
            std::iter::once(&mut from.relation).chain(joined)
        });
        for (number, table) in tables.enumerate() {
            if let TableFactor::Derived { alias: alias @ None, .. } = table {
                let name = Ident::new(format!("__table_{number}"));
                *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
            }
        }
        ControlFlow::Continue(())
    }
}

fn is_shadowed(select: &mut Select) -> bool {
    let (mut columns, mut aliases, mut has_unnest) = (HashSet::new(), Vec::new(), false);
    for item in &mut select.projection {
        let mut unnests = false;
        let _ = each_expr(item, &mut |expr| {
            unnests |= called_name(expr).is_some_and(|name| name == "unnest");
            match expr {
                Expr::Identifier(name) => _ = columns.insert(name.value.to_lowercase()),
                Expr::CompoundIdentifier(names) => {
                    columns.extend(names.iter().map(|name| name.value.to_lowercase()));
                }
                _ => {}
            }
            Ok(())
        });
        has_unnest |= unnests;
        match item {
            SelectItem::ExprWithAlias { alias, .. } if !unnests => aliases.push(&*alias),
            SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) => {
                let replaced = options.opt_replace.iter().flat_map(|replace| &replace.items);
                aliases.extend(replaced.map(|item| &item.column_name));
            }
            _ => {}
        }
    }
    has_unnest && aliases.iter().any(|alias| columns.contains(&alias.value.to_lowercase()))
}
