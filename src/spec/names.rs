//! Names match in any letter case, unless that is ambiguous.
//!
//! The planner matches exactly. Before it runs, a name is respelt if the spec and its tables know
//! it in only one spelling. Where they know several, the planner's error says which is in scope.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Fields};
use sqlparser::ast::{
    ExcludeSelectItem, Expr, Ident, JoinConstraint, JoinOperator, ObjectName, ObjectNamePart,
    Query, Select, SelectItem, SelectItemQualifiedWildcardKind, TableAlias, TableFactor,
    VisitorMut, WildcardAdditionalOptions, WindowType,
};

use super::syntax::convert_span;
use super::walk::walk;
use crate::error::{Error, Span};

#[derive(Default)]
pub(crate) struct KnownNames(HashMap<String, BTreeSet<String>>);

impl KnownNames {
    pub fn add(&mut self, name: &str) {
        self.0.entry(name.to_lowercase()).or_default().insert(name.into());
    }

    pub fn add_fields(&mut self, fields: &Fields) {
        for field in fields {
            self.add(field.name());
            match field.data_type() {
                DataType::Struct(inner) => self.add_fields(inner),
                DataType::List(item)
                | DataType::LargeList(item)
                | DataType::FixedSizeList(item, _) => {
                    self.add_fields(&Fields::from([item.clone()]));
                }
                _ => {}
            }
        }
    }

    /// Adds the names that `query` itself gives to columns, tables and lambda parameters.
    pub fn add_declared(&mut self, query: &mut Query) {
        visit_names(query, |name, declares| {
            if declares {
                self.add(&name.value);
            }
        });
    }

    pub fn respell_all(&self, query: &mut Query) {
        visit_names(query, |name, declares| {
            let spellings =
                self.0.get(&name.value.to_lowercase()).filter(|spellings| spellings.len() == 1);
            if let Some(only) = spellings.and_then(BTreeSet::first).filter(|_| !declares) {
                name.value.clone_from(only);
            }
        });
    }
}

/// Changes the uses of `from` that lie within `place`, or all of them, to `to`. Gives where the
/// first is.
pub(crate) fn respell(
    query: &mut Query,
    from: &str,
    to: &str,
    place: Option<Span>,
) -> Option<Span> {
    let mut first = None;
    visit_names(query, |name, declares| {
        let span = convert_span(name.span);
        let within = |place: Span| {
            span.is_some_and(|span| {
                span.line == place.line
                    && (place.column..place.column.saturating_add(place.width))
                        .contains(&span.column)
            })
        };
        if !declares && name.value == from && place.is_none_or(within) {
            name.value = to.into();
            first = first.or(span);
        }
    });
    first
}

/// Shows `visit` each name, and whether it is being declared rather than used.
fn visit_names(query: &mut Query, visit: impl FnMut(&mut Ident, bool)) {
    // This pass never fails.
    let _ = walk(query, &mut NameVisitor(visit));
}

struct NameVisitor<F>(F);

type Go = ControlFlow<Error>;

impl<F: FnMut(&mut Ident, bool)> NameVisitor<F> {
    fn used(&mut self, name: &mut ObjectName) {
        for part in &mut name.0 {
            if let ObjectNamePart::Identifier(name) = part {
                (self.0)(name, false);
            }
        }
    }

    fn alias(&mut self, alias: &mut TableAlias) {
        (self.0)(&mut alias.name, true);
        alias.columns.iter_mut().for_each(|column| (self.0)(&mut column.name, true));
    }

    fn wildcard(&mut self, options: &mut WildcardAdditionalOptions) {
        match &mut options.opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => self.used(name),
            Some(ExcludeSelectItem::Multiple(names)) => {
                names.iter_mut().for_each(|name| self.used(name))
            }
            None => {}
        }
        let excepted = options
            .opt_except
            .iter_mut()
            .flat_map(|list| list.additional_elements.iter_mut().chain([&mut list.first_element]));
        let replaced = options
            .opt_replace
            .iter_mut()
            .flat_map(|list| &mut list.items)
            .map(|item| &mut item.column_name);
        excepted.chain(replaced).for_each(|name| (self.0)(name, false));
    }
}

impl<F: FnMut(&mut Ident, bool)> VisitorMut for NameVisitor<F> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> Go {
        query
            .with
            .iter_mut()
            .flat_map(|with| &mut with.cte_tables)
            .for_each(|cte| self.alias(&mut cte.alias));
        Go::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> Go {
        for item in &mut select.projection {
            match item {
                SelectItem::ExprWithAlias { alias, .. } => (self.0)(alias, true),
                SelectItem::Wildcard(options) => self.wildcard(options),
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(table),
                    options,
                ) => {
                    self.used(table);
                    self.wildcard(options);
                }
                _ => {}
            }
        }
        select.named_window.iter_mut().for_each(|window| (self.0)(&mut window.0, true));
        for join in select.from.iter_mut().flat_map(|from| &mut from.joins) {
            use JoinOperator::*;
            if let Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on)
            | FullOuter(on) | LeftSemi(on) | RightSemi(on) | LeftAnti(on) | RightAnti(on) =
                &mut join.join_operator
                && let JoinConstraint::Using(columns) = on
            {
                columns.iter_mut().for_each(|column| self.used(column));
            }
        }
        Go::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> Go {
        use TableFactor::{Derived, NestedJoin, Pivot, Table, UNNEST, Unpivot};
        if let Table { name, .. } = table {
            self.used(name);
        }
        if let Table { alias, .. }
        | Derived { alias, .. }
        | UNNEST { alias, .. }
        | Pivot { alias, .. }
        | Unpivot { alias, .. }
        | NestedJoin { alias, .. } = table
        {
            alias.iter_mut().for_each(|alias| self.alias(alias));
        }
        Go::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Go {
        match expr {
            Expr::Identifier(name) => (self.0)(name, false),
            Expr::CompoundIdentifier(parts) => {
                parts.iter_mut().for_each(|name| (self.0)(name, false))
            }
            Expr::Lambda(lambda) => {
                super::rewrite::lambda_parameters(lambda).for_each(|name| (self.0)(name, true))
            }
            Expr::Dictionary(fields) => {
                fields.iter_mut().for_each(|field| (self.0)(&mut field.key, true))
            }
            Expr::Function(call) => {
                if let Some(WindowType::NamedWindow(name)) = &mut call.over {
                    (self.0)(name, false);
                }
            }
            _ => {}
        }
        Go::Continue(())
    }
}
