//! Writes out the calls of the functions that are defined in SQL, in `functions/aliases.sql`.

use sqlparser::ast::{Expr, Function, FunctionArguments, Ident, ObjectName, Query};

use super::arguments::parts;
use super::substitute::{NodeBudget, Substitution};
use super::syntax::{called_name, span_of};
use super::template::{all_of, parsed};
use super::walk::each_expr;
use crate::error::{Error, Result};
use crate::functions::{Alias, Meaning, aliases_named};

pub(crate) struct AliasExpander<'a> {
    /// Whether the caller has a function of this name, which then wins.
    pub is_callers: &'a dyn Fn(&str) -> bool,
    /// Whether a function has this name beside any alias.
    pub exists: &'a dyn Fn(&str) -> bool,
    pub budget: &'a mut NodeBudget,
}

impl AliasExpander<'_> {
    pub fn expand(&mut self, query: &mut Query) -> Result<()> {
        each_expr(query, &mut |expr| self.expand_call(expr))
    }

    fn expand_call(&mut self, expr: &mut Expr) -> Result<()> {
        let (Some(name), Expr::Function(call)) = (called_name(expr), &mut *expr) else {
            return Ok(());
        };
        let (all, span) = (aliases_named(&name), span_of(&call.name));
        let FunctionArguments::List(list) = &call.args else { return Ok(()) };
        if all.is_empty() || (self.is_callers)(&name) {
            return Ok(());
        }
        let fits = |alias: &&Alias| {
            alias.parameters.as_ref().is_none_or(|own| own.len() == list.args.len())
                && (call.over.is_some() || !alias.needs_over)
        };
        let Some(alias) = all.iter().find(fits) else {
            let forms: Vec<_> = all.iter().filter(|it| !it.needs_over).map(|it| it.form).collect();
            let wrong = Error::spec(format!("{name} cannot take {} arguments", list.args.len()))
                .with_help(format!("write {}", forms.join(" or ")));
            return if (self.exists)(&name) { Ok(()) } else { Err(wrong.at(span)) };
        };
        match (alias.meaning, &alias.parameters) {
            (Meaning::Refused(_), _) if (self.exists)(&name) => Ok(()),
            (Meaning::Refused(cure), _) => {
                Err(Error::spec(format!("{name} is not supported")).with_help(cure).at(span))
            }
            (Meaning::Sql(other), None) => {
                let place = call.name.0[0].as_ident().map(|word| word.span);
                let place = place.unwrap_or(sqlparser::tokenizer::Span::empty());
                call.name = ObjectName::from(vec![Ident::with_span(place, other)]);
                self.expand_call(expr)
            }
            (Meaning::Sql(body), Some(parameters)) => {
                let written = self.written_out(call, parameters, body);
                *expr = written.map_err(|error| error.within(name).at(span))?;
                Ok(())
            }
        }
    }

    fn written_out(&mut self, call: &Function, parameters: &[&str], body: &str) -> Result<Expr> {
        let mut body = parsed(body, |parser| parser.parse_expr())?;
        let FunctionArguments::List(list) = &call.args else { return Ok(body) };
        let mut aggregates = 0;
        // Before the arguments are in, so that nothing in those is taken for the body's own.
        each_expr(&mut body, &mut |part| {
            if let Expr::Function(own) = part
                && let name = own.name.to_string()
                && name.contains(char::is_uppercase)
            {
                aggregates += 1;
                own.name =
                    ObjectName::from(vec![Ident::new(format!("{MARK}{}", name.to_lowercase()))]);
            }
            self.expand_call(part)
        })?;
        let has_clauses = call.filter.is_some() || call.over.is_some() || !list.clauses.is_empty();
        if aggregates == 0 && (has_clauses || list.duplicate_treatment.is_some()) {
            return Err(Error::spec("it is no aggregate, so it takes only arguments"));
        } else if !call.within_group.is_empty() {
            return Err(Error::spec("it takes no WITHIN GROUP").with_help("pass the value to it"));
        }
        let budget = &mut *self.budget;
        let value_of = &mut |used: &Ident| {
            let Some(at) = parameters.iter().position(|name| *name == used.value) else {
                return Ok(None);
            };
            let (None, value) = parts(&list.args[at])? else {
                return Err(Error::spec("it takes its arguments in order, and not by name"));
            };
            let mut value = value.clone();
            budget.spend(&mut value).map(|()| Some(value))
        };
        Substitution {
            value_of,
            enters_subqueries: true,
            marks_in_subqueries: false,
            prefix: "__alias_",
        }
        .apply(&mut body)?;
        each_expr(&mut body, &mut |part| {
            if let Expr::Function(own) = part {
                take_clauses(own, call);
            }
            Ok(())
        })?;
        Ok(Expr::Nested(Box::new(body)))
    }
}

/// Goes before the name of an aggregate of the body until that has the call's clauses.
const MARK: &str = "__aggregate_";

fn take_clauses(own: &mut Function, call: &Function) {
    let Some(name) = own.name.to_string().strip_prefix(MARK).map(Ident::new) else { return };
    own.name = ObjectName::from(vec![name]);
    let filters = own.filter.take().into_iter().chain(call.filter.clone());
    own.filter = all_of(filters.map(Expr::Nested)).map(Box::new);
    own.over.clone_from(&call.over);
    own.null_treatment = own.null_treatment.or(call.null_treatment);
    if let (FunctionArguments::List(own), FunctionArguments::List(given)) =
        (&mut own.args, &call.args)
    {
        own.duplicate_treatment = own.duplicate_treatment.or(given.duplicate_treatment);
        if own.clauses.is_empty() {
            own.clauses.clone_from(&given.clauses);
        }
    }
}
