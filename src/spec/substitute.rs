//! Puts expressions in place of names.

use std::ops::ControlFlow;

use sqlparser::ast::{AccessExpr, Expr, Ident, Query, VisitMut, VisitorMut};

use super::call_forms::method_as_call;
use super::rewrite::lambda_parameters;
use super::syntax::{call, flow, literal};
use super::walk::walk;
use crate::error::{Error, Result};
use crate::functions::{MACRO_ARGUMENT, NAMED};

pub(super) struct Substitution<'a> {
    /// What stands for a name, if anything does.
    pub value_of: &'a mut dyn FnMut(&Ident) -> Result<Option<Expr>>,
    pub enters_subqueries: bool,
    /// Marks each value in a subquery, so that the planner can tell if a column there took its
    /// name.
    pub marks_in_subqueries: bool,
    /// Goes before the names of lambdas' parameters, so that they hide no name in a value.
    pub prefix: &'a str,
}

impl Substitution<'_> {
    pub fn apply(self, node: &mut impl VisitMut) -> Result<()> {
        let (lambdas, fields) = Default::default();
        walk(node, &mut Substituter { own: self, lambdas, fields, queries: 0 })
    }
}

struct Substituter<'a> {
    own: Substitution<'a>,
    /// The parameters of the lambdas around this place.
    lambdas: Vec<Vec<String>>,
    /// The names after a dot.
    fields: Vec<*const Expr>,
    queries: usize,
}

impl Substituter<'_> {
    fn replace(&mut self, expr: &mut Expr) -> Result<()> {
        let (name, fields) = match expr {
            Expr::Identifier(name) => (name, &mut [][..]),
            Expr::CompoundIdentifier(parts) => match &mut parts[..] {
                [name, fields @ ..] => (name, fields),
                [] => return Ok(()),
            },
            _ => return Ok(()),
        };
        if self.lambdas.iter().flatten().any(|it| it.eq_ignore_ascii_case(&name.value)) {
            name.value.insert_str(0, self.own.prefix);
        } else if let Some(value) = (self.own.value_of)(name)? {
            let is_marked = self.own.marks_in_subqueries && self.queries > 0;
            let value = match value {
                Expr::Identifier(own) if !fields.is_empty() => {
                    *name = own;
                    return Ok(());
                }
                Expr::Value(_) | Expr::Lambda(_) => value,
                _ if is_marked => call(NAMED, [value, literal(&MACRO_ARGUMENT.into())]),
                Expr::Identifier(_) => value,
                other => Expr::Nested(Box::new(other)),
            };
            *expr = fields.iter().fold(value, |inner, field| {
                call("get_field", [inner, literal(&field.value.as_str().into())])
            });
        }
        Ok(())
    }
}

impl VisitorMut for Substituter<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.queries += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.queries -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Lambda(lambda) if self.queries == 0 || self.own.enters_subqueries => {
                let renamed = lambda_parameters(lambda).map(|name| {
                    let new = format!("{}{}", self.own.prefix, name.value);
                    std::mem::replace(&mut name.value, new)
                });
                self.lambdas.push(renamed.collect());
            }
            // The subject of `x.upper()` is part of the function's name until then.
            Expr::Function(_) => method_as_call(expr),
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
        let field = self.fields.iter().rposition(|it| std::ptr::eq(*it, expr));
        let is_field = field.map(|at| self.fields.swap_remove(at)).is_some();
        if is_field || self.queries > 0 && !self.own.enters_subqueries {
            return ControlFlow::Continue(());
        }
        if matches!(expr, Expr::Lambda(_)) {
            self.lambdas.pop();
        }
        flow(self.replace(expr))
    }
}

/// How many more nodes the expansions in a spec may make.
pub(crate) struct NodeBudget(usize);

impl Default for NodeBudget {
    fn default() -> Self {
        Self(500_000)
    }
}

impl NodeBudget {
    /// Each of a chain of macros or aliases that use the last twice would double the spec.
    pub(super) fn spend(&mut self, node: &mut impl VisitMut) -> Result<()> {
        const MAX_DEPTH: usize = 2500;
        struct Spender<'a>(&'a mut usize, usize);
        impl VisitorMut for Spender<'_> {
            type Break = Error;

            fn pre_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Error> {
                (*self.0, self.1) = (self.0.saturating_sub(1), self.1 + 1);
                if *self.0 > 0 && self.1 <= MAX_DEPTH {
                    return ControlFlow::Continue(());
                }
                ControlFlow::Break(
                    Error::spec("with its macros and aliases written out, the spec is too large")
                        .with_help("compute what is used many times as a column of a view"),
                )
            }

            fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Error> {
                self.1 -= 1;
                ControlFlow::Continue(())
            }
        }
        walk(node, &mut Spender(&mut self.0, 0))
    }
}
