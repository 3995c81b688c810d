//! The parts of the final query that are the loader's, not DataFusion's: the tensors' names and
//! layouts, and the shuffle.

use std::ops::ControlFlow;

use sqlparser::ast::{
    AccessExpr, Expr, FunctionArguments, Ident, LimitClause, OrderByKind, Query, SelectItem,
    SetExpr, VisitorMut,
};

use super::constant::whole_number;
use super::params::Params;
use super::rewrite::fetch_as_limit;
use super::syntax::{LAYOUTS, called_name, first_select, span_of};
use super::walk::walk;
use super::{arguments, columns};
use crate::batch::{Layout, Padding};
use crate::error::{Error, Result, Span};
use crate::value::Value;

/// An item of the final select list, other than a wildcard.
pub(crate) struct OutputItem {
    /// What the planner calls its column.
    column: String,
    /// Whether the planner's spelling is the table's, which may differ in case.
    is_reference: bool,
    /// It has `COLUMNS`, so it gives several columns, and `name` is what their names start with.
    pub is_several: bool,
    pub name: String,
    pub layout: Layout,
    pub span: Option<Span>,
}

impl OutputItem {
    /// The name of the column that the planner calls `planned`, if this item gives it.
    pub fn name_of(&self, planned: &str) -> Option<String> {
        let rest = planned.strip_prefix(&self.column)?;
        let own = if self.is_several {
            rest.strip_prefix('_')?
        } else {
            rest.is_empty().then_some("")?
        };
        Some(format!("{}{own}", self.name))
    }

    pub fn is_column(&self, planned: &str, exactly: bool) -> bool {
        if exactly || !self.is_reference {
            return planned == self.column;
        }
        // A struct's field is planned as `table.column[field]`.
        let (planned, own) = (planned.to_lowercase(), self.column.to_lowercase());
        planned == own || planned.ends_with(&format!("[{own}]"))
    }
}

/// How the query ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ending {
    /// The last key of `ORDER BY` is `random()`.
    pub shuffled: bool,
    /// `ORDER BY` has other keys.
    pub sorted: bool,
    /// Of a shuffled query, the positions that each epoch skips, and the most that it takes.
    pub offset: u64,
    pub limit: Option<u64>,
}

/// Takes a closing `ORDER BY random()` out of `query`, and the `LIMIT` after it.
pub(crate) fn take_ending(query: &mut Query, params: &Params) -> Result<Ending> {
    while let (SetExpr::Query(inner), None, None, None) =
        (&mut *query.body, &query.order_by, &query.limit_clause, &query.fetch)
    {
        if query.with.is_some() && inner.with.is_some() {
            break;
        }
        let with = query.with.take().or(inner.with.take());
        *query = Query { with, ..(**inner).clone() };
    }
    let mut ending =
        Ending { shuffled: false, sorted: query.order_by.is_some(), offset: 0, limit: None };
    let Some(OrderByKind::Expressions(keys)) = query.order_by.as_mut().map(|order| &mut order.kind)
    else {
        return Ok(ending);
    };
    let Some(at) = keys.iter().position(|key| is_random(&key.expr)) else { return Ok(ending) };
    if let Some(ignored) = keys.get(at + 1) {
        return Err(Error::spec("a key after random() would be ignored")
            .with_help("put random() last, to shuffle the rows that tie on the keys before it")
            .at(span_of(&ignored.expr)));
    }
    keys.pop();
    (ending.shuffled, ending.sorted) = (true, !keys.is_empty());
    if !ending.sorted {
        query.order_by = None;
    }
    fetch_as_limit(query);
    if let Some(LimitClause::LimitOffset { limit, offset, .. }) = query.limit_clause.take() {
        ending.limit = limit.map(|limit| params.count(&limit, 0, "LIMIT")).transpose()?;
        ending.offset = offset.map_or(Ok(0), |offset| params.count(&offset.value, 0, "OFFSET"))?;
    }
    Ok(ending)
}

fn is_random(expr: &Expr) -> bool {
    match expr {
        Expr::Nested(inner) => is_random(inner),
        Expr::Function(call) if matches!(called_name(expr).as_deref(), Some("random" | "rand")) => {
            matches!(&call.args, FunctionArguments::List(list) if list.args.is_empty())
        }
        _ => false,
    }
}

/// Takes `pad` and `ragged` off the final select list, and works out each item's name.
pub(crate) fn take_items(query: &mut Query, params: &Params) -> Result<Vec<OutputItem>> {
    let Some(select) = first_select(&mut query.body) else { return Ok(Vec::new()) };
    let mut items = Vec::new();
    for (number, item) in select.projection.iter_mut().enumerate() {
        let (expr, alias) = match item {
            SelectItem::UnnamedExpr(expr) => (expr, None),
            SelectItem::ExprWithAlias { expr, alias } => (expr, Some(alias.value.clone())),
            _ => continue,
        };
        let span = span_of(expr);
        let reference = alias.is_none().then(|| referenced_name(expr)).flatten();
        let layout = take_layout(expr, params).map_err(|error| error.at(span))?;
        let is_reference = reference.is_some();
        let is_several = columns::is_several(expr);
        let (column, name) = match alias.or(reference) {
            Some(name) if !is_several => (name.clone(), name),
            alias => {
                let prefix = is_several.then(|| alias.map_or(String::new(), |alias| alias + "_"));
                let name = prefix.or_else(|| only_column(expr)).ok_or_else(|| {
                    Error::spec("this expression needs a name for its tensor, since it is not over exactly one column")
                        .with_help("add AS and a name")
                        .at(span)
                })?;
                // An alias of the real name would change what ORDER BY and QUALIFY mean by it.
                let column = format!("__item{number}");
                *item =
                    SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::new(&column) };
                (column, name)
            }
        };
        items.push(OutputItem { column, is_reference, is_several, name, layout, span });
    }
    Ok(items)
}

fn referenced_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(name.value.clone()),
        Expr::CompoundIdentifier(parts) => parts.last().map(|name| name.value.clone()),
        _ => None,
    }
}

/// The name of the one column that `expr` reads.
pub(super) fn only_column(expr: &mut Expr) -> Option<String> {
    #[derive(Default)]
    struct Columns {
        found: Vec<Vec<Ident>>,
        /// Lambda parameters and the fields after a dot, which are not columns.
        others: Vec<Ident>,
        parameters: Vec<String>,
    }
    impl VisitorMut for Columns {
        type Break = Error;

        fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
            ControlFlow::Break(Error::spec("a subquery has columns of its own"))
        }

        fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
            match &*expr {
                Expr::Lambda(lambda) => self
                    .parameters
                    .extend(lambda.params.iter().map(|each| each.name.value.to_lowercase())),
                Expr::Identifier(name)
                    if !self.others.iter().any(|other| other.span == name.span) =>
                {
                    self.found.push(vec![name.clone()])
                }
                Expr::CompoundIdentifier(parts) => self.found.push(parts.clone()),
                Expr::CompoundFieldAccess { root, access_chain } => {
                    let dotted = |access: &AccessExpr| match access {
                        AccessExpr::Dot(Expr::Identifier(name)) => Some(name.clone()),
                        _ => None,
                    };
                    self.others.extend(access_chain.iter().filter_map(dotted));
                    if let Expr::Identifier(first) = &**root {
                        self.others.push(first.clone());
                        self.found.push(
                            [first.clone()]
                                .into_iter()
                                .chain(access_chain.iter().map_while(dotted))
                                .collect(),
                        );
                    }
                }
                _ => {}
            }
            ControlFlow::Continue(())
        }
    }
    let mut columns = Columns::default();
    walk(expr, &mut columns).ok()?;
    columns.found.retain(|path| !columns.parameters.contains(&path[0].value.to_lowercase()));
    let first = columns.found.first()?;
    let same = |path: &Vec<Ident>| {
        path.iter()
            .rev()
            .zip(first.iter().rev())
            .all(|(a, b)| a.value.to_lowercase() == b.value.to_lowercase())
    };
    columns.found.iter().all(same).then(|| first[first.len() - 1].value.clone())
}

fn take_layout(expr: &mut Expr, params: &Params) -> Result<Layout> {
    while let Expr::Nested(inner) = expr {
        *expr = (**inner).clone();
    }
    let name = called_name(expr).filter(|name| LAYOUTS.contains(&name.as_str()));
    let (Some(name), Expr::Function(call)) = (name, &*expr) else { return Ok(Layout::default()) };
    let list = match &call.args {
        FunctionArguments::List(list)
            if list.duplicate_treatment.is_none()
                && list.clauses.is_empty()
                && call.over.is_none()
                && call.filter.is_none() =>
        {
            list
        }
        _ => return Err(Error::spec(format!("{name} takes only arguments"))),
    };
    let names: &[&str] =
        if name == "pad" { &["x", "length", "side", "value", "keep", "multiple"] } else { &["x"] };
    let bound = arguments::bind(&name, &list.args, names)?;
    let inner = bound[0].ok_or_else(|| {
        Error::spec(format!("{name} needs a list")).with_help(format!("write {name}(column)"))
    })?;
    let layout = match bound[..] {
        [_, length, side, value, keep, multiple] => {
            if let (Some(_), Some(multiple)) =
                (length.filter(|length| !matches!(length, Expr::Array(_))), multiple)
            {
                return Err(Error::spec("multiple would be ignored beside a length")
                    .with_help("give one or the other")
                    .at(span_of(multiple)));
            }
            Layout::Pad(Padding {
                lengths: length.map_or(Ok(Vec::new()), |length| lengths(length, params))?,
                left: is_second(side, "side", ["right", "left"], params)?,
                value: value.map(|value| params.constant(value)).transpose()?,
                keep_last: is_second(keep, "keep", ["first", "last"], params)?,
                multiple: multiple
                    .map_or(Ok(1), |multiple| params.count(multiple, 1, "multiple"))?
                    as usize,
                bare: false,
            })
        }
        _ => Layout::Ragged,
    };
    *expr = inner.clone();
    Ok(layout)
}

fn lengths(expr: &Expr, params: &Params) -> Result<Vec<Option<usize>>> {
    let values = match params.constant(expr)? {
        Value::List(values) => values,
        value => vec![value],
    };
    let length = |value: &Value| match value {
        Value::Null => Ok(None),
        _ => {
            Ok(Some(whole_number(value, 1, "a length").map_err(|error| error.at(span_of(expr)))?
                as usize))
        }
    };
    values.iter().map(length).collect()
}

/// Whether the argument is the second of two words. The first is its default.
fn is_second(
    argument: Option<&Expr>,
    name: &str,
    words: [&str; 2],
    params: &Params,
) -> Result<bool> {
    let Some(argument) = argument else { return Ok(false) };
    let value = params.constant(argument)?;
    let position = words
        .iter()
        .position(|word| value.as_text().is_some_and(|text| text.eq_ignore_ascii_case(word)));
    position.map(|position| position == 1).ok_or_else(|| {
        Error::spec(format!("{name} must be '{}' or '{}', not {value}", words[0], words[1]))
            .at(span_of(argument))
    })
}
