//! The one traversal of the syntax tree.
//!
//! sqlparser's is generic over the visitor, and each copy takes many seconds to compile, so every
//! pass goes through here as a trait object.

use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Query, Select, TableFactor, VisitMut, VisitorMut};

use super::syntax::{finished, flow};
use crate::error::{Error, Result};

struct SyntaxPass<'a>(&'a mut dyn VisitorMut<Break = Error>);

macro_rules! forward {
    ($($method:ident: $node:ty),*) => {$(
        fn $method(&mut self, node: &mut $node) -> ControlFlow<Error> {
            self.0.$method(node)
        }
    )*};
}

impl VisitorMut for SyntaxPass<'_> {
    type Break = Error;

    forward!(
        pre_visit_query: Query, post_visit_query: Query,
        pre_visit_select: Select, post_visit_select: Select,
        pre_visit_table_factor: TableFactor, post_visit_table_factor: TableFactor,
        pre_visit_expr: Expr, post_visit_expr: Expr
    );
}

pub(crate) fn walk(
    node: &mut impl VisitMut,
    pass: &mut dyn VisitorMut<Break = Error>,
) -> Result<()> {
    finished(node.visit(&mut SyntaxPass(pass)))
}

/// Shows `visit` each expression, after those inside it.
pub(crate) fn each_expr(
    node: &mut impl VisitMut,
    visit: &mut dyn FnMut(&mut Expr) -> Result<()>,
) -> Result<()> {
    struct ExprVisitor<'a>(&'a mut dyn FnMut(&mut Expr) -> Result<()>);
    impl VisitorMut for ExprVisitor<'_> {
        type Break = Error;

        fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
            flow(self.0(expr))
        }
    }
    walk(node, &mut ExprVisitor(visit))
}

/// Shows `visit` each table or subquery in a `FROM`, after those inside it.
pub(super) fn each_table(
    query: &mut Query,
    visit: &mut dyn FnMut(&mut TableFactor) -> Result<()>,
) -> Result<()> {
    struct TableVisitor<'a>(&'a mut dyn FnMut(&mut TableFactor) -> Result<()>);
    impl VisitorMut for TableVisitor<'_> {
        type Break = Error;

        fn post_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
            flow(self.0(table))
        }
    }
    walk(query, &mut TableVisitor(visit))
}

/// How many of the expressions in `node` pass `test`.
pub(super) fn count_exprs(node: &mut impl VisitMut, test: &dyn Fn(&Expr) -> bool) -> usize {
    let mut count = 0;
    let _ = each_expr(node, &mut |expr| {
        count += usize::from(test(expr));
        Ok(())
    });
    count
}
