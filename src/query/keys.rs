//! What rows are sorted or split by.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::{Column as ColumnExpr, Literal};
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use crate::error::{Error, Result};

#[typetag::serde]
pub(crate) trait KeySource: Send + Sync {
    /// The keys of a chunk whose first row has the number `first`.
    fn keys(&self, batch: &RecordBatch, first: u64) -> Result<Vec<ArrayRef>>;
}

#[derive(Deserialize, Serialize)]
pub(super) struct ColumnKeys(pub Vec<usize>);

#[typetag::serde]
impl KeySource for ColumnKeys {
    fn keys(&self, batch: &RecordBatch, _: u64) -> Result<Vec<ArrayRef>> {
        Ok(self.0.iter().map(|&column| Arc::clone(batch.column(column))).collect())
    }
}

/// Unless `as_declared`, their types may differ in form from those of the expressions' schema.
#[derive(Deserialize, Serialize)]
pub(super) struct ExprKeys {
    pub exprs: Compiled<Exprs>,
    pub as_declared: bool,
}

#[typetag::serde]
impl KeySource for ExprKeys {
    fn keys(&self, batch: &RecordBatch, first: u64) -> Result<Vec<ArrayRef>> {
        match self.as_declared {
            true => Ok(self.exprs.evaluate(batch, first..)?.columns().to_vec()),
            false => self.exprs.columns(batch, first..),
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct SortKey {
    pub column: usize,
    pub descending: bool,
    pub nulls_first: bool,
}

impl SortKey {
    pub fn ascending(column: usize) -> Self {
        Self { column, descending: false, nulls_first: true }
    }

    /// `keys` are over operands, so each is a column or a constant, which orders nothing.
    pub fn of_operands(keys: &[PhysicalSortExpr]) -> Result<Vec<Self>> {
        let own = |key: &PhysicalSortExpr| {
            let SortOptions { descending, nulls_first } = key.options;
            let column = key.expr.downcast_ref::<ColumnExpr>();
            let column =
                column.ok_or_else(|| Error::internal("an operand is not a column"))?.index();
            Ok(Self { column, descending, nulls_first })
        };
        keys.iter().filter(|key| !key.expr.is::<Literal>()).map(own).collect()
    }
}
