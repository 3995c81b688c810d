//! One pass over the syntax tree that spells our SQL as DataFusion wants it.

use std::ops::ControlFlow;

use sqlparser::ast::{
    self, AccessExpr, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, Ident, LambdaFunction, LimitClause, ObjectNamePart, OneOrManyWithParens,
    Query, SelectItem, Subscript, VisitorMut,
};

use super::syntax::{LAYOUTS, call, first_select, flow, literal, span_of, unnamed};
use super::walk::walk;
use crate::error::{Error, Result};
use crate::query::RANDOM;
use crate::value::Value;

/// The final select list numbers its draws from here, so that adding one there moves no other.
const FIRST_LATE_SITE: u64 = 1 << 32;

#[derive(Default)]
pub(crate) struct Rewriter {
    /// The number of the next `random()`. Each place draws a stream of its own.
    next_site: u64,
    lambda_parameters: Vec<Vec<String>>,
}

impl Rewriter {
    pub fn rewrite(&mut self, query: &mut Query, is_final: bool) -> Result<()> {
        if let Some(select) = first_select(&mut query.body).filter(|_| is_final) {
            let mut late = Self { next_site: FIRST_LATE_SITE, ..Self::default() };
            select
                .projection
                .iter_mut()
                .try_for_each(|item: &mut SelectItem| walk(item, &mut late))?;
        }
        walk(query, self)
    }

    fn call(&mut self, function: &mut Function) -> Result<()> {
        let span = span_of(&function.name);
        let [ObjectNamePart::Identifier(name)] = function.name.0.as_mut_slice() else {
            return Ok(());
        };
        if name.quote_style.is_none() {
            name.value = name.value.to_lowercase();
        }
        let FunctionArguments::List(list) = &mut function.args else { return Ok(()) };
        // DataFusion reads IGNORE NULLS only after the brackets.
        for clause in list.clauses.extract_if(.., |clause| {
            matches!(clause, FunctionArgumentClause::IgnoreOrRespectNulls(_))
        }) {
            if let FunctionArgumentClause::IgnoreOrRespectNulls(treatment) = clause {
                function.null_treatment = Some(treatment);
            }
        }
        // In `lag(abs(x) IGNORE NULLS)`, the parser gives the clause to `abs`.
        if let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(last))) = list.args.last_mut()
            && function.null_treatment.is_none()
            && function.over.is_some()
        {
            function.null_treatment = take_null_treatment(last);
        }
        match name.value.as_str() {
            "random" | "rand" if !list.args.is_empty() => {
                Err(Error::spec("random() takes no arguments")
                    .with_help("choose the seed with --seed")
                    .at(span))
            }
            "random" | "rand" => {
                name.value = RANDOM.into();
                list.args = vec![unnamed(literal(&self.next_site.into()))];
                self.next_site += 1;
                Ok(())
            }
            layout if LAYOUTS.contains(&layout) => {
                Err(Error::spec(format!("{layout} chooses a tensor's layout, so it stands outermost in an item of the final select list"))
                    .with_help(format!("write {layout}(…) around the whole item, in the query's first SELECT"))
                    .at(span))
            }
            _ => Ok(()),
        }
    }

    fn is_lambda_parameter(&self, name: &Ident) -> bool {
        self.lambda_parameters.iter().flatten().any(|parameter| *parameter == name.value)
    }

    fn rewrite_expr(&mut self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::Function(function) => self.call(function)?,
            Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) => {
                digits.retain(|c| c != '_')
            }
            Expr::Lambda(lambda) => {
                self.lambda_parameters
                    .push(lambda_parameters(lambda).map(|name| name.value.clone()).collect());
            }
            // DataFusion would look for a table named after the parameter.
            Expr::CompoundIdentifier(parts) if self.is_lambda_parameter(&parts[0]) => {
                let root = Expr::Identifier(parts[0].clone());
                *expr = parts[1..].iter().fold(root, |inner, field| {
                    call("get_field", [inner, literal(&field.value.as_str().into())])
                });
            }
            // DataFusion plans the items of a list with no lambda or outer query in scope.
            Expr::Array(list) => {
                let is_constant = list.elem.iter().all(|item| matches!(item, Expr::Value(_)));
                if !is_constant || !self.lambda_parameters.is_empty() {
                    *expr = call("make_array", std::mem::take(&mut list.elem));
                }
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                if matches!(&**root, Expr::Identifier(name) if self.is_lambda_parameter(name)) {
                    **root = Expr::Nested(root.clone());
                }
                // DataFusion takes a name after a dot only as part of a column's path.
                let is_path = matches!(**root, Expr::Identifier(_));
                let in_path = |access: &&mut AccessExpr| {
                    is_path && matches!(access, AccessExpr::Dot(Expr::Identifier(_)))
                };
                for access in access_chain.iter_mut().skip_while(in_path) {
                    if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                        *access = AccessExpr::Dot(literal(&field.value.as_str().into()));
                    }
                }
                for access in access_chain {
                    if let AccessExpr::Subscript(Subscript::Slice {
                        lower_bound,
                        upper_bound,
                        ..
                    }) = access
                    {
                        lower_bound.get_or_insert_with(|| literal(&Value::Int(1)));
                        upper_bound.get_or_insert_with(|| literal(&i32::MAX.into()));
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// From the call that `expr` ends with.
fn take_null_treatment(expr: &mut Expr) -> Option<ast::NullTreatment> {
    match expr {
        Expr::Function(call) if call.over.is_none() => call.null_treatment.take(),
        Expr::BinaryOp { right: last, .. } | Expr::UnaryOp { expr: last, .. } => {
            take_null_treatment(last)
        }
        _ => None,
    }
}

impl VisitorMut for Rewriter {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        fetch_as_limit(query);
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        flow(self.rewrite_expr(expr))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        if matches!(expr, Expr::Lambda(_)) {
            self.lambda_parameters.pop();
        }
        ControlFlow::Continue(())
    }
}

/// `FETCH FIRST n ROWS ONLY` is the standard's spelling of `LIMIT n`.
pub(super) fn fetch_as_limit(query: &mut Query) {
    let Some(fetch) = query.fetch.take() else { return };
    let offset = match query.limit_clause.take() {
        Some(LimitClause::LimitOffset { offset, .. }) => offset,
        _ => None,
    };
    let limit = Some(fetch.quantity.unwrap_or_else(|| literal(&Value::Int(1))));
    query.limit_clause = Some(LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
}

pub(super) fn lambda_parameters(lambda: &mut LambdaFunction) -> impl Iterator<Item = &mut Ident> {
    let parameters = match &mut lambda.params {
        OneOrManyWithParens::One(parameter) => std::slice::from_mut(parameter),
        OneOrManyWithParens::Many(parameters) => parameters,
    };
    parameters.iter_mut().map(|parameter| &mut parameter.name)
}
