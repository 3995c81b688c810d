//! The operators that join, cut and end streams of rows, and look at no value.

use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

use super::relation::{Flow, Halt, Operator, Relation, Sink, settle};
use crate::error::Result;
use crate::rows::batch_bytes;
use crate::task::{Driver, Stage, TaskContext, register_stage};
use crate::wire::InlineBatch;

impl Relation {
    pub fn of_batch(batch: RecordBatch) -> Self {
        Self::new(
            &batch.schema(),
            1,
            batch_bytes(&batch) as u64,
            ConstantRows { rows: InlineBatch(batch) },
        )
    }

    /// The partitions of each of `inputs` in turn.
    pub fn concat(schema: &SchemaRef, inputs: Vec<Self>) -> Self {
        let ends: Vec<usize> = (inputs.iter())
            .scan(0, |end, input| {
                *end += input.partitions;
                Some(*end)
            })
            .collect();
        let bytes =
            inputs.iter().fold(0u64, |sum, input| sum.saturating_add(input.estimated_bytes));
        let pinned_bytes = inputs.iter().map(|input| input.pinned_bytes).sum();
        let mut all =
            Self::new(schema, ends.last().copied().unwrap_or(0), bytes, Concat { inputs, ends });
        all.pinned_bytes = pinned_bytes;
        all
    }

    pub fn into_one_partition(self) -> Self {
        let all = 0..self.partitions;
        self.coalesce(all)
    }

    /// The rows of `partitions`, as one.
    pub(super) fn coalesce(self, partitions: Range<usize>) -> Self {
        let mut one = self.pipe(|input| Coalesce { input, partitions });
        one.partitions = 1;
        one
    }

    /// Skips `skip` rows and keeps the next `fetch`, reading no further than it must.
    pub fn limit(self, skip: u64, fetch: Option<u64>) -> Self {
        let end = fetch.map_or(u64::MAX, |fetch| skip.saturating_add(fetch));
        self.into_one_partition().pipe(|input| LimitRows { input, skip, end })
    }

    /// The same rows, at most `rows` at a time.
    pub(super) fn in_chunks_of(self, rows: usize) -> Self {
        self.pipe(|input| Rechunk { input, step: rows.max(1) })
    }

    /// Brings the first `rows` rows, which must be few, to the driver.
    pub(super) fn head(self, rows: u64, driver: &Driver) -> Result<RecordBatch> {
        Ok(driver.run_one(&Collect { input: self.limit(0, Some(rows)) })?.0)
    }
}

#[derive(Deserialize, Serialize)]
struct ConstantRows {
    rows: InlineBatch,
}

#[typetag::serde]
impl Operator for ConstantRows {
    fn run(&self, _: usize, _: &TaskContext, sink: Sink) -> Flow {
        sink(self.rows.0.clone())
    }
}

#[derive(Deserialize, Serialize)]
struct Concat {
    inputs: Vec<Relation>,
    /// The partitions up to the end of each.
    ends: Vec<usize>,
}

#[typetag::serde]
impl Operator for Concat {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let index = self.ends.partition_point(|&end| end <= partition);
        let input = &self.inputs[index];
        input.run(partition + input.partitions - self.ends[index], context, sink)
    }
}

#[derive(Deserialize, Serialize)]
struct Coalesce {
    input: Relation,
    partitions: Range<usize>,
}

#[typetag::serde]
impl Operator for Coalesce {
    fn run(&self, _: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.partitions.clone().try_for_each(|each| self.input.run(each, context, sink))
    }
}

#[derive(Deserialize, Serialize)]
struct LimitRows {
    input: Relation,
    skip: u64,
    end: u64,
}

#[typetag::serde]
impl Operator for LimitRows {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (mut seen, mut has_enough) = (0, false);
        let flow = self.input.run(partition, context, &mut |batch| {
            let rows = batch.num_rows() as u64;
            let [from, to] =
                [self.skip, self.end].map(|bound| bound.saturating_sub(seen).min(rows) as usize);
            sink(batch.slice(from, to - from))?;
            seen += rows;
            has_enough = seen >= self.end;
            if has_enough { Err(Halt::Enough) } else { Ok(()) }
        });
        // A halt that comes from further on is passed up.
        if has_enough { Ok(settle(flow)?) } else { flow }
    }
}

#[derive(Deserialize, Serialize)]
struct Rechunk {
    input: Relation,
    step: usize,
}

#[typetag::serde]
impl Operator for Rechunk {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| {
            let mut starts = (0..batch.num_rows()).step_by(self.step);
            starts.try_for_each(|start| {
                sink(batch.slice(start, self.step.min(batch.num_rows() - start)))
            })
        })
    }
}

#[derive(Deserialize, Serialize)]
struct Collect {
    input: Relation,
}

register_stage!(Collect);

impl Stage for Collect {
    type Output = InlineBatch;

    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, context: &TaskContext) -> Result<Self::Output> {
        let mut chunks = Vec::new();
        self.input.read_all(context, |chunk| {
            chunks.push(chunk);
            Ok(())
        })?;
        Ok(InlineBatch(concat_batches(&self.input.schema, &chunks)?))
    }
}
