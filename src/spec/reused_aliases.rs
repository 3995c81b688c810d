//! An alias of a select list that a later item, or `WHERE`, reads as if it were a column.

use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Function, GroupByExpr, Ident, Query, Select, SelectItem, VisitorMut};

use super::substitute::{NodeBudget, Substitution};
use super::syntax::{called_name, convert_span, flow};
use super::walk::{count_exprs, walk};
use crate::error::{Error, Result, Span};
use crate::functions::{DEFINITIONS, Timing};
use crate::query::RANDOM;

/// For a `name` that is no column at `place`. Tells whether an alias has taken its place.
pub(crate) fn inline_alias(
    query: &mut Query,
    name: &str,
    place: Option<Span>,
    budget: &mut NodeBudget,
) -> Result<bool> {
    let mut inliner = Inliner { name, place, budget, is_done: false };
    walk(query, &mut inliner).map(|()| inliner.is_done)
}

struct Inliner<'a> {
    name: &'a str,
    place: Option<Span>,
    budget: &'a mut NodeBudget,
    is_done: bool,
}

impl VisitorMut for Inliner<'_> {
    type Break = Error;

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        if self.is_done { ControlFlow::Continue(()) } else { flow(self.select(select)) }
    }
}

impl Inliner<'_> {
    fn select(&mut self, select: &mut Select) -> Result<()> {
        let Self { name, place, .. } = *self;
        let defined = select.projection.iter().enumerate().find_map(|(at, item)| match item {
            SelectItem::ExprWithAlias { expr, alias } if alias.value.eq_ignore_ascii_case(name) => {
                Some((at, expr.clone()))
            }
            _ => None,
        });
        let Some((at, mut value)) = defined else { return Ok(()) };
        let is_name =
            |it: &Expr| matches!(it, Expr::Identifier(own) if own.value.eq_ignore_ascii_case(name));
        if count_exprs(&mut value, &is_name) > 0 {
            return Ok(());
        }
        let (mut changed, mut is_here, mut uses) = (select.clone(), false, 0);
        let mut replace = |exprs: &mut Vec<Expr>| {
            let before = uses;
            let value_of = &mut |used: &Ident| {
                let own = convert_span(used.span);
                let mut found = used.value.eq_ignore_ascii_case(name).then(|| value.clone());
                is_here |= found.is_some()
                    && place.zip(own).is_none_or(|(a, b)| (a.line, a.column) == (b.line, b.column));
                uses += usize::from(found.is_some());
                self.budget.spend(&mut found).map(|()| found)
            };
            Substitution {
                value_of,
                enters_subqueries: false,
                marks_in_subqueries: false,
                prefix: "__own_",
            }
            .apply(exprs)?;
            Ok::<_, Error>(uses > before)
        };
        let mut in_place = |expr: &mut Expr| {
            let mut one = vec![expr.clone()];
            let is_used = replace(&mut one)?;
            one.into_iter().filter(|_| is_used).for_each(|new| *expr = new);
            Ok::<_, Error>(is_used)
        };
        let mut is_in_other_step = changed.selection.as_mut().map_or(Ok(false), &mut in_place)?;
        for item in &mut changed.projection[at + 1..] {
            if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item {
                let is_window =
                    |it: &Expr| matches!(it, Expr::Function(Function { over: Some(_), .. }));
                let has_window = count_exprs(expr, &is_window) > 0;
                is_in_other_step |= in_place(expr)? && has_window;
            }
        }
        if !is_here {
            return Ok(());
        }
        let is_grouped =
            !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        if (is_in_other_step || is_grouped) && count_exprs(&mut value, &depends_on_step) > 0 {
            return Err(Error::spec(format!(
                "\"{name}\" is drawn or fitted in this select list, and would be another value here"
            ))
            .with_help("select it in a subquery, and read it outside")
            .at(place));
        }
        (*select, self.is_done) = (changed, true);
        Ok(())
    }
}

/// A draw follows from its row's number in a step, and a fitted call learns from that step's rows.
fn depends_on_step(expr: &Expr) -> bool {
    let name = called_name(expr).unwrap_or_default();
    let mut fitted = DEFINITIONS.iter().filter(|it| it.timing == Timing::Fitted);
    name == RANDOM || fitted.any(|it| name.starts_with(&format!("__{}_", it.name)))
}
