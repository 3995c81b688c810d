//! Refuses a spec that would be too large with its views and CTEs written out, before the planner
//! spends its time on it.

use std::ops::ControlFlow;

use sqlparser::ast::{Query, TableFactor, VisitorMut, With};

use super::syntax::{ViewDefinition, flow, single_name, span_of};
use super::walk::walk;
use crate::error::{Error, Result, Span};

/// Each takes at least two steps of a plan, which has a limit of its own.
const MAX_TABLES: usize = 10_000;

pub(super) fn check(
    definitions: &mut [ViewDefinition],
    query: &mut Query,
    span: Option<Span>,
) -> Result<()> {
    let mut counter = StepCounter::default();
    for definition in definitions {
        let tables =
            counter.of(&mut definition.query).map_err(|error| error.at(definition.span))?;
        counter.named.push((
            definition.name.value.to_lowercase(),
            if definition.computed { 1 } else { tables },
        ));
    }
    counter.of(query).map(drop).map_err(|error| error.at(span))
}

#[derive(Default)]
struct StepCounter {
    /// The views and CTEs in scope, with the tables that each reads.
    named: Vec<(String, usize)>,
    /// For each query around this place, its `WITH`, which is put back afterwards.
    open: Vec<Option<With>>,
    tables: usize,
}

impl StepCounter {
    fn of(&mut self, query: &mut Query) -> Result<usize> {
        let outer = std::mem::take(&mut self.tables);
        walk(query, self)?;
        Ok(std::mem::replace(&mut self.tables, outer).max(1))
    }
}

impl VisitorMut for StepCounter {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        let mut with = query.with.take();
        for cte in with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            flow(
                self.of(&mut cte.query)
                    .map(|tables| self.named.push((cte.alias.name.value.to_lowercase(), tables))),
            )?;
        }
        self.open.push(with);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        query.with = self.open.pop().flatten();
        self.named
            .truncate(self.named.len() - query.with.as_ref().map_or(0, |it| it.cte_tables.len()));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        let TableFactor::Table { name, .. } = table else { return ControlFlow::Continue(()) };
        let word = single_name(name).map(|word| word.value.to_lowercase());
        self.tables +=
            self.named.iter().rfind(|(it, _)| Some(it) == word.as_ref()).map_or(1, |it| it.1);
        if self.tables <= MAX_TABLES {
            return ControlFlow::Continue(());
        }
        ControlFlow::Break(
            Error::spec(format!("with its views and CTEs written out, the query reads tables more than {MAX_TABLES} times"))
                .with_help("define one that is read many times with CREATE TABLE … AS")
                .at(span_of(name)),
        )
    }
}
