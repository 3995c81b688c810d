//! What is wrong with the rows of a batch, for a read that goes on past them.

use std::sync::Arc;

use arrow::array::{ArrayBuilder, RecordBatch, StringBuilder};

use super::chunk;
use super::format::FAULT;
use crate::error::Result;
use crate::message::printable;

/// `None` if a fault is an error.
pub(super) struct Faults(Option<StringBuilder>);

impl Faults {
    pub fn new(are_marked: bool) -> Self {
        Self(are_marked.then(|| StringBuilder::with_capacity(0, 0)))
    }

    pub fn are_marked(&self) -> bool {
        self.0.is_some()
    }

    /// Keeps a row's first problem, without its cure. False if it is to be an error.
    pub fn mark(&mut self, row: usize, problem: &str) -> bool {
        let Some(faults) = &mut self.0 else { return false };
        if let Some(good) = row.checked_sub(faults.len()) {
            faults.append_nulls(good);
            faults.append_value(printable(problem.split("; give read_").next().unwrap_or(problem)));
        }
        true
    }

    pub fn add_to(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let Some(faults) = &mut self.0 else { return Ok(batch) };
        faults.append_nulls(batch.num_rows() - faults.len());
        Ok(chunk::with_column(&batch, FAULT, Arc::new(faults.finish()))?)
    }
}
