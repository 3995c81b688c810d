//! What a name in `FROM` stands for.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::{Expr, LogicalPlan, TableProviderFilterPushDown, TableSource};

use crate::source::Table;

/// A table as DataFusion's planner sees it.
pub(crate) struct Input {
    /// What messages call it.
    pub label: String,
    /// The call that names it, with its options. It may hold a secret, so it is only ever hashed.
    pub identity: String,
    pub kind: InputKind,
}

pub(crate) enum InputKind {
    Table(Arc<dyn Table>),
    View(LogicalPlan),
    /// `CREATE TABLE … AS`: computed once, however often it is read.
    Computed {
        plan: LogicalPlan,
        optimized: LogicalPlan,
    },
}

impl Input {
    /// The query whose rows it is, unless it is a table.
    pub fn plan_to_run(&self) -> Option<&LogicalPlan> {
        match &self.kind {
            InputKind::Table(_) => None,
            InputKind::View(plan) | InputKind::Computed { optimized: plan, .. } => Some(plan),
        }
    }

    pub fn arrow_schema(&self) -> SchemaRef {
        self.schema()
    }

    pub fn of(source: &Arc<dyn TableSource>) -> Option<&Self> {
        (source.as_ref() as &dyn std::any::Any).downcast_ref()
    }
}

impl TableSource for Input {
    fn schema(&self) -> SchemaRef {
        match &self.kind {
            InputKind::Table(table) => table.schema(),
            InputKind::View(plan) | InputKind::Computed { plan, .. } => {
                Arc::clone(plan.schema().inner())
            }
        }
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        let support = match &self.kind {
            InputKind::Table(table) if table.takes_filters() => {
                TableProviderFilterPushDown::Inexact
            }
            _ => TableProviderFilterPushDown::Unsupported,
        };
        Ok(vec![support; filters.len()])
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        if let InputKind::View(plan) = &self.kind { Some(Cow::Borrowed(plan)) } else { None }
    }
}
