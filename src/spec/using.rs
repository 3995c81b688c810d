//! `USING` and `NATURAL`, written out as `ON`.
//!
//! The joined tables share one column for each key. DataFusion takes it from the table whose name
//! sorts first, even where that is the side that an outer join fills with nulls.

use std::ops::ControlFlow;

use datafusion::common::DFSchemaRef;
use sqlparser::ast::{
    AccessExpr, BinaryOperator, ExcludeSelectItem, Expr, Ident, JoinConstraint, JoinOperator,
    ObjectName, OrderBy, Select, SelectItem, TableFactor, TableWithJoins, VisitMut, VisitorMut,
    WildcardAdditionalOptions,
};

use super::asof;
use super::rewrite::lambda_parameters;
use super::syntax::{call, convert_span, first_select, single_name, span_of};
use super::template::{all_of, binary, quoted, table_alias, template};
use super::walk::walk;
use crate::error::{Error, Result};

/// Gives the columns of some tables.
pub(super) type Describe<'a> = &'a mut dyn FnMut(&[TableWithJoins]) -> Result<DFSchemaRef>;

/// A column that `*` gives.
#[derive(Clone)]
struct UsingColumn {
    name: String,
    value: Expr,
    is_key: bool,
}

/// Which side's rows a join always keeps, and so takes its keys from.
#[derive(Clone, Copy, PartialEq)]
enum Keeps {
    Left,
    Right,
    Both,
    OnlyLeft,
    OnlyRight,
}

fn constraint(join: &mut JoinOperator) -> Option<(&mut JoinConstraint, Keeps)> {
    use JoinOperator::*;
    Some(match join {
        Join(on) | Inner(on) | Left(on) | LeftOuter(on) => (on, Keeps::Left),
        AsOf { constraint, .. } => (constraint, Keeps::Left),
        Right(on) | RightOuter(on) => (on, Keeps::Right),
        FullOuter(on) => (on, Keeps::Both),
        LeftSemi(on) | LeftAnti(on) => (on, Keeps::OnlyLeft),
        RightSemi(on) | RightAnti(on) => (on, Keeps::OnlyRight),
        _ => return None,
    })
}

pub(super) fn is_used(tables: &mut TableWithJoins) -> bool {
    let is_nested = |table: &mut TableFactor| match table {
        TableFactor::NestedJoin { table_with_joins, .. } => is_used(table_with_joins),
        _ => false,
    };
    is_nested(&mut tables.relation)
        || tables.joins.iter_mut().any(|join| {
            let shares = matches!(
                constraint(&mut join.join_operator),
                Some((JoinConstraint::Using(_) | JoinConstraint::Natural, _))
            );
            shares || is_nested(&mut join.relation)
        })
}

pub(super) fn expand(
    select: &mut Select,
    order: Option<&mut OrderBy>,
    describe: Describe,
) -> Result<()> {
    let mut expander = Expander { describe, aliases: 0 };
    let (mut columns, mut from) = (Vec::new(), std::mem::take(&mut select.from));
    for tables in &mut from {
        columns.extend(expander.joined(tables)?);
    }
    let is_alone =
        |key: &&UsingColumn| columns.iter().filter(|other| other.name == key.name).count() == 1;
    let keys: Vec<_> =
        columns.iter().filter(|column| column.is_key).filter(is_alone).cloned().collect();
    for mut item in std::mem::take(&mut select.projection) {
        if let SelectItem::UnnamedExpr(Expr::Identifier(name)) = &item
            && let Some(key) = keys.iter().find(|key| key.name == name.value)
        {
            select.projection.push(key.item());
            continue;
        }
        expander.qualify(&mut item, &keys)?;
        match item {
            SelectItem::Wildcard(options) => select.projection.extend(wildcard(&columns, options)?),
            other => select.projection.push(other),
        }
    }
    expander.qualify(&mut select.selection, &keys)?;
    expander.qualify(&mut select.group_by, &keys)?;
    expander.qualify(&mut select.named_window, &keys)?;
    // In the later clauses, a name of the select list comes first.
    let mut hidden = keys.clone();
    let is_output = |key: &UsingColumn, exactly: bool| {
        select.projection.iter().any(|item| {
            matches!(
                item,
                SelectItem::ExprWithAlias { expr, alias }
                    if alias.value == key.name && (exactly || *expr != key.value)
            )
        })
    };
    hidden.retain(|key| !is_output(key, false));
    let unselected: Vec<_> = keys.iter().filter(|key| !is_output(key, true)).cloned().collect();
    expander.qualify(&mut select.having, &hidden)?;
    expander.qualify(&mut select.qualify, &hidden)?;
    expander.qualify(&mut select.distinct, &hidden)?;
    order.into_iter().try_for_each(|order| expander.qualify(order, &unselected))?;
    select.from = from;
    Ok(())
}

impl UsingColumn {
    fn item(&self) -> SelectItem {
        SelectItem::ExprWithAlias { expr: self.value.clone(), alias: quoted(&self.name) }
    }
}

/// The column of that name, in any letter case if none has it exactly.
fn find(columns: &[UsingColumn], name: &Ident, place: &str) -> Result<usize> {
    let named = |same: &dyn Fn(&str) -> bool| {
        Vec::from_iter((0..columns.len()).filter(|&at| same(&columns[at].name)))
    };
    let mut found = named(&|own| own == name.value);
    if found.is_empty() {
        found = named(&|own| own.to_lowercase() == name.value.to_lowercase());
    }
    let error = match found[..] {
        [only] => return Ok(only),
        [] => Error::spec(format!("unknown column \"{}\" {place}", name.value))
            .suggest(&name.value, columns.iter().map(|column| &column.name)),
        _ => Error::spec(format!("column \"{}\" is in more than one table {place}", name.value))
            .with_help("join with ON, and put its table's name and a dot before it"),
    };
    Err(error.at(convert_span(name.span)))
}

fn wildcard(
    columns: &[UsingColumn],
    options: WildcardAdditionalOptions,
) -> Result<Vec<SelectItem>> {
    if options.opt_rename.is_some() || options.opt_ilike.is_some() {
        return Err(
            Error::spec("* takes only EXCLUDE, REPLACE and RENAME").with_help("name the columns")
        );
    }
    let mut columns = columns.to_vec();
    let mut excluded = match options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => vec![name],
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => Vec::new(),
    };
    let excepted = options
        .opt_except
        .into_iter()
        .flat_map(|it| it.additional_elements.into_iter().chain([it.first_element]));
    excluded.extend(excepted.map(|name| ObjectName::from(vec![name])));
    for name in excluded {
        let parts: Vec<_> = name.0.iter().filter_map(|part| part.as_ident()).collect();
        let spelled =
            Expr::CompoundIdentifier(parts.iter().map(|part| quoted(&part.value)).collect());
        match (columns.iter().position(|column| column.value == spelled), parts.last()) {
            (Some(at), _) => _ = columns.remove(at),
            (None, Some(last)) => _ = columns.remove(find(&columns, last, "in *")?),
            (None, None) => {}
        }
    }
    for replacement in options.opt_replace.into_iter().flat_map(|list| list.items) {
        let at = find(&columns, &replacement.column_name, "in *")?;
        columns[at].value = replacement.expr;
    }
    Ok(columns.iter().map(UsingColumn::item).collect())
}

struct Expander<'a> {
    describe: Describe<'a>,
    aliases: usize,
}

impl Expander<'_> {
    fn joined(&mut self, tables: &mut TableWithJoins) -> Result<Vec<UsingColumn>> {
        let mut left = self.columns(&mut tables.relation)?;
        for join in &mut tables.joins {
            let mut right = self.columns(&mut join.relation)?;
            let last_operator = asof::last_operator(&join.join_operator);
            let Some((on, keeps)) = constraint(&mut join.join_operator) else {
                left.extend(right);
                continue;
            };
            let is_shared = |column: &&UsingColumn| {
                right.iter().any(|it| it.name.to_lowercase() == column.name.to_lowercase())
            };
            let names: Vec<Ident> = match on {
                JoinConstraint::Using(names) => (names.iter())
                    .map(|name| {
                        single_name(name).cloned().ok_or_else(|| {
                            Error::spec("USING takes columns with no table before them")
                                .at(span_of(name))
                        })
                    })
                    .collect::<Result<_>>()?,
                JoinConstraint::Natural => {
                    left.iter().filter(is_shared).map(|it| quoted(&it.name)).collect()
                }
                _ => {
                    let is_free = |key: &&UsingColumn| {
                        key.is_key && right.iter().all(|it| it.name != key.name)
                    };
                    self.qualify(on, &left.iter().filter(is_free).cloned().collect::<Vec<_>>())?;
                    Vec::new()
                }
            };
            if names.is_empty() && *on == JoinConstraint::Natural {
                *on = JoinConstraint::On(Expr::value(sqlparser::ast::Value::Boolean(true)));
            }
            let (mut tests, mut shared) = (Vec::new(), Vec::new());
            for (at, name) in names.iter().enumerate() {
                let (ours, theirs) = (
                    find(&left, name, "on the left of the join")?,
                    find(&right, name, "on the right of the join")?,
                );
                let [a, b] = [&left[ours], &right[theirs]].map(|column| column.value.clone());
                let op =
                    if at + 1 == names.len() { last_operator.clone() } else { BinaryOperator::Eq };
                tests.push(binary(a.clone(), op, b.clone()));
                left[ours].is_key = true;
                left[ours].value = match keeps {
                    Keeps::Left | Keeps::OnlyLeft => a,
                    Keeps::Right | Keeps::OnlyRight => b,
                    Keeps::Both => call("coalesce", [a, b]),
                };
                shared.push(theirs);
            }
            all_of(tests).into_iter().for_each(|test| *on = JoinConstraint::On(test));
            asof::mark(&mut join.join_operator)?;
            match keeps {
                Keeps::OnlyLeft => {}
                Keeps::OnlyRight => left = std::mem::take(&mut right),
                _ => left.extend(
                    right
                        .into_iter()
                        .enumerate()
                        .filter(|(at, _)| !shared.contains(at))
                        .map(|(_, it)| it),
                ),
            }
        }
        Ok(left)
    }

    fn columns(&mut self, table: &mut TableFactor) -> Result<Vec<UsingColumn>> {
        if let TableFactor::NestedJoin { table_with_joins, alias } = table {
            if alias.is_none() {
                return self.joined(table_with_joins);
            }
            let mut subquery = template("SELECT * FROM t")?;
            for select in first_select(&mut subquery.body).into_iter() {
                select.from = vec![(**table_with_joins).clone()];
                expand(select, None, self.describe)?;
            }
            *table = TableFactor::Derived {
                lateral: false,
                subquery: Box::new(subquery),
                alias: alias.take(),
                sample: None,
            };
        }
        // It may read the tables before it, so it cannot be planned alone.
        if let TableFactor::UNNEST { alias: Some(alias), .. } = table
            && !alias.columns.is_empty()
        {
            let column = |name: &Ident| UsingColumn {
                name: name.value.clone(),
                value: Expr::CompoundIdentifier(vec![
                    quoted(&alias.name.value),
                    quoted(&name.value),
                ]),
                is_key: false,
            };
            return Ok(alias.columns.iter().map(|it| column(&it.name)).collect());
        }
        let schema =
            (self.describe)(&[TableWithJoins { relation: table.clone(), joins: Vec::new() }])?;
        let mut given = None;
        // With no name, its columns could not be told from the other side's.
        if let TableFactor::Derived { alias: alias @ None, .. } = table {
            self.aliases += 1;
            let name = quoted(format!("__subquery{}", self.aliases));
            *alias = Some(table_alias(name.clone(), []));
            given = Some(name);
        }
        let column = |(own, field): (
            Option<&datafusion::common::TableReference>,
            &arrow::datatypes::FieldRef,
        )| {
            let name = quoted(field.name());
            let value = match given.clone().or(own.map(|table| quoted(table.table()))) {
                Some(table) => Expr::CompoundIdentifier(vec![table, name]),
                None => Expr::Identifier(name),
            };
            UsingColumn { name: field.name().clone(), value, is_key: false }
        };
        Ok(schema.iter().map(column).collect())
    }

    /// Puts each key's value in place of its bare name.
    fn qualify(&mut self, node: &mut impl VisitMut, keys: &[UsingColumn]) -> Result<()> {
        walk(
            node,
            &mut Qualifier {
                keys,
                describe: self.describe,
                hidden: Vec::new(),
                depth: 0,
                fields: Vec::new(),
            },
        )
    }
}

struct Qualifier<'a> {
    keys: &'a [UsingColumn],
    describe: Describe<'a>,
    /// For each lambda and subquery around this place, the names that mean something else in it.
    hidden: Vec<Vec<String>>,
    /// Subqueries around this place whose select list is not the one being read, as in `ORDER BY`.
    depth: usize,
    /// The names after a dot.
    fields: Vec<*const Expr>,
}

impl VisitorMut for Qualifier<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, _: &mut sqlparser::ast::Query) -> ControlFlow<Error> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut sqlparser::ast::Query) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let mut names: Vec<String> = match (self.describe)(&select.from) {
            _ if select.from.is_empty() => Vec::new(),
            Ok(schema) => schema.fields().iter().map(|field| field.name().clone()).collect(),
            Err(_) => self.keys.iter().map(|key| key.name.clone()).collect(),
        };
        names.extend(select.projection.iter().filter_map(|item| match item {
            SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.clone()),
            _ => None,
        }));
        self.hidden.push(names);
        self.depth = self.depth.wrapping_sub(1);
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, _: &mut Select) -> ControlFlow<Error> {
        self.hidden.pop();
        self.depth = self.depth.wrapping_add(1);
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Lambda(lambda) => {
                self.hidden.push(lambda_parameters(lambda).map(|it| it.value.clone()).collect())
            }
            Expr::CompoundFieldAccess { access_chain, .. } => {
                self.fields.extend(access_chain.iter().filter_map(|access| match access {
                    AccessExpr::Dot(field) => Some(std::ptr::from_ref(field)),
                    AccessExpr::Subscript(_) => None,
                }));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        let is_field = self.fields.contains(&std::ptr::from_ref(expr));
        match expr {
            Expr::Lambda(_) => _ = self.hidden.pop(),
            Expr::Identifier(name)
                if self.depth == 0
                    && !is_field
                    && !self.hidden.iter().flatten().any(|it| *it == name.value) =>
            {
                if let Some(key) = self.keys.iter().find(|key| key.name == name.value) {
                    *expr = key.value.clone();
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}
