//! The operators that compute or choose columns and rows, one chunk at a time.

use std::sync::Arc;

use arrow::array::{AsArray, UInt64Array};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, SchemaRef};
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use super::relation::{Flow, Operator, Relation, Sink};
use crate::error::Result;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, appended, batch_bytes, batch_of, with_columns};
use crate::task::TaskContext;

impl Relation {
    pub(super) fn project(self, exprs: Compiled<Exprs>) -> Self {
        self.then(&Arc::clone(&exprs.schema), |input| Project { input, exprs })
    }

    /// Keeps `columns`, in that order.
    pub fn select(self, columns: Vec<usize>) -> Result<Self> {
        let schema = Arc::new(self.schema.project(&columns)?);
        Ok(self.then(&schema, |input| SelectColumns { input, columns }))
    }

    pub(super) fn filter(self, predicate: Compiled<Exprs>) -> Self {
        let columns = Vec::from_iter(0..self.schema.fields().len());
        self.pipe(|input| FilterRows { input, predicate, columns })
    }

    /// As `filter` and then `project`, where that computes nothing and keeps `columns`.
    pub(super) fn filter_columns(
        self,
        predicate: Compiled<Exprs>,
        columns: Vec<usize>,
        schema: &SchemaRef,
    ) -> Self {
        self.then(schema, |input| FilterRows { input, predicate, columns })
    }

    /// Appends a column that counts the rows of each partition up from `start`, with the
    /// partition's number in its high bits.
    pub fn numbered(self, start: u64) -> Self {
        let schema = with_columns(&self.schema, [DataType::UInt64]);
        self.then(&schema, |input| NumberRows { input, start })
    }
}

#[derive(Deserialize, Serialize)]
struct Project {
    input: Relation,
    exprs: Compiled<Exprs>,
}

#[typetag::serde]
impl Operator for Project {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        const FIRST_ROWS: usize = 4;
        let (exprs, swells) = (&self.exprs, self.exprs.can_swell());
        // Our functions' text and lists can come out far larger than their input, so the rows taken
        // at once start few, and then follow the size of what the last ones gave.
        let mut step = if swells { FIRST_ROWS } else { CHUNK_ROWS };
        self.input.run_numbered(partition, context, |mut rest, mut row| {
            while rest.num_rows() > 0 {
                let (rows, mut bytes) = (step.min(rest.num_rows()), 1);
                exprs.in_chunks(&rest.slice(0, rows), row.., true, &mut |columns, rows| {
                    let result = batch_of(&exprs.schema, columns, rows)?;
                    bytes += if swells { batch_bytes(&result) } else { 0 };
                    sink(result)
                })?;
                if swells {
                    step = (CHUNK_BYTES * rows / bytes).clamp(1, (4 * step).min(CHUNK_ROWS));
                }
                (row, rest) = (row + rows as u64, rest.slice(rows, rest.num_rows() - rows));
            }
            Ok(())
        })
    }
}

#[derive(Deserialize, Serialize)]
struct SelectColumns {
    input: Relation,
    columns: Vec<usize>,
}

#[typetag::serde]
impl Operator for SelectColumns {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| sink(batch.project(&self.columns)?))
    }
}

#[derive(Deserialize, Serialize)]
struct FilterRows {
    input: Relation,
    predicate: Compiled<Exprs>,
    columns: Vec<usize>,
}

#[typetag::serde]
impl Operator for FilterRows {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let short = self.predicate.predicate(&self.input.schema);
        self.input.run_numbered(partition, context, |batch, first| {
            let keep = match &short {
                Some(predicate) => predicate.passing(&batch)?,
                None => {
                    let keep = self.predicate.evaluate(&batch, first..)?;
                    cast(keep.column(0), &DataType::Boolean)?.as_boolean().clone()
                }
            };
            sink(filter_record_batch(&batch.project(&self.columns)?, &keep)?)
        })
    }
}

#[derive(Deserialize, Serialize)]
struct NumberRows {
    input: Relation,
    start: u64,
}

#[typetag::serde]
impl Operator for NumberRows {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run_numbered(partition, context, |batch, first| {
            let numbers =
                UInt64Array::from_iter_values((self.start + first..).take(batch.num_rows()));
            sink(appended(&batch, Arc::new(numbers))?)
        })
    }
}
