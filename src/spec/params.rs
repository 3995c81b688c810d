//! `$name` parameters. They are bound as values in the syntax tree, never pasted into the text.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;

use sqlparser::ast::{self, BinaryOperator, Expr, Query, UnaryOperator, ValueWithSpan, VisitorMut};

use super::syntax::{convert_span, flow, literal, number, subscripts};
use super::walk::{each_expr, walk};
use crate::error::{Error, Result, Span};
use crate::value::Value;

pub(crate) struct Params {
    values: BTreeMap<String, Value>,
    given: BTreeSet<String>,
    used: RefCell<BTreeSet<String>>,
}

/// What the place of a parameter asks of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Number,
    Bool,
    Text,
}

impl Params {
    pub fn new(given: &BTreeMap<String, Value>, defaults: &[Assignment]) -> Result<Self> {
        let mut params = Self {
            values: given.clone(),
            given: given.keys().cloned().collect(),
            used: RefCell::default(),
        };
        for default in defaults.iter().filter(|default| !given.contains_key(&default.name)) {
            params.values.insert(default.name.clone(), params.constant(&default.value)?);
        }
        Ok(params)
    }

    pub(super) fn lookup(&self, placeholder: &ValueWithSpan) -> Result<&Value> {
        let spelled = placeholder.value.to_string();
        let name = spelled.trim_start_matches('$').split('#').next().unwrap_or_default();
        self.used.borrow_mut().insert(name.into());
        self.values.get(name).ok_or_else(|| {
            let help = match spelled.starts_with('$') {
                true => format!(
                    "pass --param {name}=VALUE, or give it a default with SET param.{name} = …"
                ),
                false => "write a parameter as $name".into(),
            };
            Error::spec(format!("the parameter {spelled} has no value"))
                .with_help(help)
                .at(convert_span(placeholder.span))
        })
    }

    /// Forgets which parameters were read so far, and gives them.
    pub fn take_used(&self) -> BTreeMap<String, Value> {
        let used = self.used.take();
        self.values
            .iter()
            .filter(|(name, _)| used.contains(*name))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    /// A parameter that nothing reads is most likely misspelt.
    pub fn refuse_unused<'a>(&self, used: impl Iterator<Item = &'a String>) -> Result<()> {
        let used: BTreeSet<_> = used.collect();
        match self.given.iter().find(|name| !used.contains(name)) {
            Some(name) => {
                Err(Error::setting(format!("the spec has no parameter ${name}"))
                    .suggest(name, used))
            }
            None => Ok(()),
        }
    }

    /// Binds every parameter whose type is already plain. The rest are text whose use must be
    /// found by planning; each gets an id of its own. Tells whether there are any.
    pub fn bind_plain(&self, query: &mut Query) -> Result<bool> {
        let mut binder = Binder { params: self, open: 0 };
        walk(query, &mut binder)?;
        Ok(binder.open > 0)
    }

    /// Binds the rest by `uses`. Those not in it are text, or with `guess` what they look like.
    pub fn bind_rest(
        &self,
        query: &mut Query,
        uses: &HashMap<String, Use>,
        guess: bool,
    ) -> Result<()> {
        each_expr(query, &mut |expr| {
            let Some(placeholder) = placeholder(expr) else { return Ok(()) };
            let id = placeholder.value.to_string();
            let bound = self.lookup(placeholder).and_then(|value| {
                let as_number = || value.as_text().and_then(number);
                let (typed, wanted) = match uses.get(&id) {
                    Some(Use::Number) => (as_number(), "a number"),
                    Some(Use::Bool) => (value.as_bool().map(Value::Bool), "true or false"),
                    None if guess => {
                        return Ok(as_number()
                            .or(value.as_bool().map(Value::Bool))
                            .unwrap_or(value.clone()));
                    }
                    Some(Use::Text) | None => return Ok(value.clone()),
                };
                let name = id.split('#').next().unwrap_or_default();
                typed.ok_or_else(|| {
                    Error::spec(format!(
                        "the parameter {name} is used as {wanted}, but its value is {value}"
                    ))
                    .at(convert_span(placeholder.span))
                })
            });
            bound.map(|value| *expr = literal(&value))
        })
    }
}

fn placeholder(expr: &Expr) -> Option<&ValueWithSpan> {
    match expr {
        Expr::Value(value) if matches!(value.value, ast::Value::Placeholder(_)) => Some(value),
        _ => None,
    }
}

struct Binder<'a> {
    params: &'a Params,
    open: usize,
}

impl Binder<'_> {
    /// Where only a number makes sense, text that spells one is one.
    fn bind_number(&self, expr: &mut Expr) -> ControlFlow<Error> {
        let Some(placeholder) = placeholder(expr) else { return ControlFlow::Continue(()) };
        let found = self.params.lookup(placeholder).map(|value| value.as_text().and_then(number));
        flow(found.map(|number| number.into_iter().for_each(|number| *expr = literal(&number))))
    }
}

impl VisitorMut for Binder<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if let Some(ast::LimitClause::LimitOffset { limit, offset, .. }) = &mut query.limit_clause {
            for bound in limit.iter_mut().chain(offset.iter_mut().map(|offset| &mut offset.value)) {
                self.bind_number(bound)?;
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        use BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus};
        let numeric: Vec<&mut Expr> = match expr {
            Expr::BinaryOp { left, op: Plus | Minus | Multiply | Divide | Modulo, right } => {
                vec![left, right]
            }
            Expr::UnaryOp { op: UnaryOperator::Minus | UnaryOperator::Plus, expr } => vec![expr],
            Expr::CompoundFieldAccess { access_chain, .. } => subscripts(access_chain),
            Expr::Function(ast::Function {
                over: Some(ast::WindowType::WindowSpec(window)),
                ..
            }) => (window.window_frame.iter_mut())
                .flat_map(|frame| frame.end_bound.iter_mut().chain([&mut frame.start_bound]))
                .filter_map(|bound| match bound {
                    ast::WindowFrameBound::Preceding(offset)
                    | ast::WindowFrameBound::Following(offset) => offset.as_deref_mut(),
                    ast::WindowFrameBound::CurrentRow => None,
                })
                .collect(),
            _ => Vec::new(),
        };
        numeric.into_iter().try_for_each(|operand| self.bind_number(operand))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        let Some(found) = placeholder(expr) else { return ControlFlow::Continue(()) };
        let bound = self.params.lookup(found).map(|value| match value {
            Value::Text(_) => {
                self.open += 1;
                Expr::Value(
                    ast::Value::Placeholder(format!("{}#{}", found.value, self.open))
                        .with_span(found.span),
                )
            }
            typed => literal(typed),
        });
        flow(bound.map(|bound| *expr = bound))
    }
}

#[derive(Clone)]
pub(crate) struct Assignment {
    pub name: String,
    pub value: Expr,
    pub span: Option<Span>,
}
