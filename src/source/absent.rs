//! A table whose columns are known, and whose rows are not there to be read.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::partitioning::Partitioning;
use super::table::{RowFilter, Scan, Table};
use crate::error::{Error, Result};

pub(crate) struct AbsentTable {
    pub schema: SchemaRef,
    /// What a read of it fails with.
    pub error: Error,
}

impl Table for AbsentTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn scan(&self, _: &[usize], _: RowFilter, _: Partitioning) -> Result<Box<dyn Scan>> {
        Err(self.error.clone())
    }
}
