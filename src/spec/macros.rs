//! `CREATE MACRO`. Each call is written out as soon as its statement is parsed.

use std::collections::HashMap;

use sqlparser::ast::{
    Expr, FunctionArg, Ident, MacroArg, MacroDefinition, ObjectName, Query, TableFactor, VisitMut,
};

use super::arguments::{bind, plain_arguments};
use super::substitute::{NodeBudget, Substitution};
use super::syntax::{called_name, single_name, span_of};
use super::template::derived;
use super::walk::{each_expr, each_table};
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Macros {
    /// By their names in lower case. The calls in each are written out, so none can call itself.
    defined: HashMap<String, (Vec<MacroArg>, MacroDefinition)>,
    budget: NodeBudget,
}

impl Macros {
    pub fn define(
        &mut self,
        name: &ObjectName,
        mut parameters: Vec<MacroArg>,
        mut body: MacroDefinition,
    ) -> Result<()> {
        let word = single_name(name).ok_or_else(|| {
            Error::spec(format!("{name} cannot name a macro")).with_help("use one plain word")
        })?;
        for default in parameters.iter_mut().filter_map(|it| it.default_expr.as_mut()) {
            self.expand_in(default)?;
        }
        match &mut body {
            MacroDefinition::Expr(expr) => self.expand_in(expr)?,
            MacroDefinition::Table(query) => self.expand(query)?,
        }
        self.defined.insert(word.value.to_lowercase(), (parameters, body));
        Ok(())
    }

    pub fn expand(&mut self, query: &mut Query) -> Result<()> {
        if self.defined.is_empty() {
            return Ok(());
        }
        self.expand_in(query)?;
        each_table(query, &mut |table| {
            if let TableFactor::Table { name, alias, args: Some(call), sample, .. } = table
                && let Some(word) = single_name(name)
                && let key = word.value.to_lowercase()
                && let Some((_, MacroDefinition::Table(body))) = self.defined.get(&key)
            {
                let mut body = (**body).clone();
                self.fill(&key, &call.args, &mut body).map_err(|error| error.at(span_of(name)))?;
                *table = derived(body, alias.take(), Some(word), sample.take());
            }
            Ok(())
        })
    }

    fn expand_in(&mut self, node: &mut impl VisitMut) -> Result<()> {
        each_expr(node, &mut |expr| {
            if let (Some(key), Expr::Function(call)) = (called_name(expr), &*expr)
                && let Some((_, MacroDefinition::Expr(body))) = self.defined.get(&key)
            {
                let mut body = body.clone();
                (plain_arguments(&key, call).and_then(|given| self.fill(&key, given, &mut body)))
                    .map_err(|error| error.at(span_of(&call.name)))?;
                *expr = Expr::Nested(Box::new(body));
            }
            Ok(())
        })
    }

    fn fill(&mut self, name: &str, given: &[FunctionArg], body: &mut impl VisitMut) -> Result<()> {
        let (parameters, budget) = (&self.defined[name].0, &mut self.budget);
        let names: Vec<_> = parameters.iter().map(|it| it.name.value.as_str()).collect();
        let values = bind(name, given, &names)?.into_iter().zip(parameters).map(|(given, own)| {
            given.or(own.default_expr.as_ref()).ok_or_else(|| {
                Error::spec(format!("{name} needs its argument \"{}\"", own.name.value))
                    .with_help(format!("write {name}({})", names.join(", ")))
            })
        });
        let values = values.collect::<Result<Vec<_>>>()?;
        let value_of = &mut |used: &Ident| {
            let at = names.iter().position(|name| name.eq_ignore_ascii_case(&used.value));
            let mut value = at.map(|at| values[at].clone());
            budget.spend(&mut value).map(|()| value)
        };
        let prefix = &format!("__{name}_");
        // A table macro is given the names of its own columns.
        let marks_in_subqueries = matches!(self.defined[name].1, MacroDefinition::Expr(_));
        Substitution { value_of, enters_subqueries: true, marks_in_subqueries, prefix }
            .apply(body)?;
        self.budget.spend(body)
    }
}
