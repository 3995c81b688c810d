//! The catalog, as the pass that resolves our functions' calls sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::logical_expr::planner::ContextProvider;
use datafusion::logical_expr::{LogicalPlan, ScalarUDF};
use sqlparser::ast::{Expr, Query};
use xxhash_rust::xxh3::xxh3_64;

use super::catalog::Catalog;
use crate::error::Result;
use crate::functions::{Call, CallEnvironment};
use crate::query::InputKind;
use crate::spec::{Host, Params};

impl Host for Catalog {
    fn shared(&mut self) -> &mut CallEnvironment {
        &mut self.shared
    }

    fn has_function(&self, name: &str) -> bool {
        self.get_function_meta(name).is_some()
    }

    fn is_aggregate(&self, name: &str) -> bool {
        self.get_aggregate_meta(name).is_some()
    }

    fn plan(&mut self, mut query: Query, params: &Params) -> Result<LogicalPlan> {
        self.open_tables(&mut query, params)?;
        self.bind(&mut query, params)
    }

    fn differ_in_order(&self, columns: &[String]) -> bool {
        self.tables.values().any(|input| {
            let InputKind::Table(table) = &input.kind else { return false };
            let Some(found) = table.disagreements() else { return false };
            columns.iter().filter(|column| found.order.contains(column)).count() > 1
        })
    }

    fn corrects(&self) -> bool {
        self.hide_keys.is_some()
    }

    fn note_correction(&self) {
        self.has_corrected.store(true, Ordering::Relaxed);
    }

    /// The planner copies the name into the plan. So equal calls get one name, for `GROUP BY` to
    /// match them, and no name depends on the calls before it, which would move the cache key.
    fn register(&mut self, call: Call, arguments: &[Expr]) -> String {
        let spelled =
            arguments.iter().fold(format!("{call:?}"), |text, next| format!("{text},{next}"));
        let mut name =
            format!("__{}_{:08x}", call.definition.name, xxh3_64(spelled.as_bytes()) as u32);
        let function = Arc::new(ScalarUDF::new_from_impl(call));
        while self.scalars.get(&name).is_some_and(|other| *other != function) {
            name.push('_');
        }
        self.scalars.entry(name.clone()).or_insert(function);
        name
    }
}
