//! The catalog, as the pass that resolves our functions' calls sees it.

use std::sync::Arc;

use datafusion::logical_expr::planner::ContextProvider;
use datafusion::logical_expr::{LogicalPlan, ScalarUDF};
use sqlparser::ast::Query;

use super::catalog::Catalog;
use crate::error::Result;
use crate::functions::{Call, Shared};
use crate::spec::{Host, Params};

impl Host for Catalog {
    fn shared(&mut self) -> &mut Shared {
        &mut self.shared
    }

    fn has_function(&self, name: &str) -> bool {
        self.get_function_meta(name).is_some()
    }

    fn plan(&mut self, mut query: Query, params: &Params) -> Result<LogicalPlan> {
        let (base, work) = (self.shared.base.clone(), self.shared.work.clone());
        self.open_tables(&mut query, params, &base, &work)?;
        self.bind(&mut query, params)
    }

    fn register(&mut self, call: Call) -> String {
        let name = format!("__call{}", self.scalars.len());
        self.scalars.insert(name.clone(), Arc::new(ScalarUDF::new_from_impl(call)));
        name
    }
}
