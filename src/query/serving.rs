//! A plan that is compiled once, with its other tables loaded, and then run on many small requests.

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::logical_expr::LogicalPlan;

use super::asof::AsOfJoin;
use super::asof_table::AsOfTable;
use super::compile::{CompiledStep, Compiler, scanned_columns};
use super::compiled::Compiled;
use super::exprs::Exprs;
use super::input::Input;
use super::join_output::{Join, JoinKind};
use super::join_table::JoinTable;
use super::lower::Lowering;
use super::relation::{Relation, Sink, settle};
use crate::error::{Error, ErrorKind, Result};
use crate::rows::{batch_of, nullable};
use crate::source::Partitioning;
use crate::task::{Driver, LocalRunner, TaskContext};

pub(crate) struct PreparedPlan {
    root: PreparedStep,
    compiler: Compiler,
    /// The columns of the request that it reads.
    pub columns: Vec<usize>,
}

enum PreparedStep {
    /// Some of its columns.
    Request(Vec<usize>),
    /// Rows that no request changes.
    Stored(Relation),
    Project(Box<Self>, Compiled<Exprs>),
    Join(Box<Self>, Join, Box<JoinTable>),
    AsOf(Box<Self>, AsOfJoin, Box<AsOfTable>),
    /// It runs as in a build.
    Other(Vec<Self>, Box<CompiledStep>, Box<LogicalPlan>),
}

struct Preparer<'a, 'b> {
    lowering: &'a mut Lowering<'b>,
    request: &'a Input,
    columns: Vec<usize>,
}

impl PreparedPlan {
    pub fn new(
        plan: &LogicalPlan,
        request: &Input,
        lowering: &mut Lowering,
        compiler: &Compiler,
    ) -> Result<Self> {
        let mut preparer = Preparer { lowering, request, columns: Vec::new() };
        let root = preparer.step(plan)?;
        let mut columns = preparer.columns;
        columns.sort_unstable();
        columns.dedup();
        Ok(Self { root, compiler: compiler.clone(), columns })
    }

    /// `request` has [`Self::columns`].
    pub fn run(&self, request: &RecordBatch, context: &TaskContext) -> Result<RecordBatch> {
        self.rows(&self.root, request, context)
    }

    fn rows(
        &self,
        step: &PreparedStep,
        request: &RecordBatch,
        context: &TaskContext,
    ) -> Result<RecordBatch> {
        let rows = |input| self.rows(input, request, context);
        match step {
            PreparedStep::Request(columns) => {
                let places = columns.iter().map(|it| self.columns.partition_point(|own| own < it));
                Ok(request.project(&Vec::from_iter(places))?)
            }
            PreparedStep::Project(input, exprs) => exprs.evaluate(&rows(input)?, 0..),
            PreparedStep::Join(input, join, table) => collected(&join.schema, |sink| {
                let batch = rows(input)?;
                let mut matched = vec![false; batch.num_rows()];
                join.emit_pairs(table, &batch, &mut matched, &mut [], &context.cancel, sink)?;
                join.emit_probe_rows(&batch, &matched, sink)
            }),
            PreparedStep::AsOf(input, join, table) => {
                collected(&join.schema, |sink| join.emit(table, &rows(input)?, sink))
            }
            PreparedStep::Stored(_) | PreparedStep::Other(..) => {
                let all = self.relation(step, request, context)?;
                collected(&all.schema, |sink| {
                    (0..all.partitions).try_for_each(|it| all.run(it, context, sink))
                })
            }
        }
    }

    fn relation(
        &self,
        step: &PreparedStep,
        request: &RecordBatch,
        context: &TaskContext,
    ) -> Result<Relation> {
        match step {
            PreparedStep::Stored(rows) => Ok(rows.clone()),
            PreparedStep::Other(inputs, compiled, step) => {
                let inputs = inputs.iter().map(|input| self.relation(input, request, context));
                let driver = Driver::new(LocalRunner::new(1), context);
                let whole = Partitioning::Whole { stored_bytes: context.tuning.partition_bytes };
                let lowering = Lowering::new(&self.compiler, &driver, whole, &Ok);
                lowering.apply((**compiled).clone(), step, inputs.collect::<Result<_>>()?)
            }
            other => Ok(Relation::of_batch(self.rows(other, request, context)?)),
        }
    }
}

fn collected(
    schema: &arrow::datatypes::SchemaRef,
    run: impl FnOnce(Sink) -> super::relation::Flow,
) -> Result<RecordBatch> {
    let (schema, mut chunks) = (nullable(schema), Vec::new());
    settle(run(&mut |chunk| {
        chunks.push(batch_of(&schema, chunk.columns().to_vec(), chunk.num_rows())?);
        Ok(())
    }))?;
    Ok(concat_batches(&schema, &chunks)?)
}

impl Preparer<'_, '_> {
    fn reads_request(&self, step: &LogicalPlan) -> bool {
        match step {
            LogicalPlan::TableScan(scan) => {
                Input::of(&scan.source).is_some_and(|it| std::ptr::eq(it, self.request))
            }
            other => other.inputs().into_iter().any(|input| self.reads_request(input)),
        }
    }

    fn step(&mut self, step: &LogicalPlan) -> Result<PreparedStep> {
        let (driver, inputs) = (self.lowering.driver, step.inputs());
        match step {
            _ if !self.reads_request(step) => {
                return Ok(PreparedStep::Stored(self.lowering.relation(step)?.stored(driver)?));
            }
            LogicalPlan::TableScan(scan) => {
                self.columns.extend(scanned_columns(scan));
                return Ok(PreparedStep::Request(scanned_columns(scan)));
            }
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Extension(_) => {
                return self.step(inputs[0]);
            }
            _ => {}
        }
        let (compiled, reads) = (
            self.lowering.compile(step)?,
            Vec::from_iter(inputs.iter().map(|it| self.reads_request(it))),
        );
        let mut load = |fixed: &LogicalPlan| self.lowering.relation(fixed)?.store(driver);
        Ok(match (compiled, &reads[..]) {
            (CompiledStep::Project(exprs), _) => {
                PreparedStep::Project(self.step(inputs[0])?.into(), exprs)
            }
            (CompiledStep::AsOf(join), [true, false]) => {
                let table = join.load(&load(inputs[1])?, &driver.context).map_err(too_large)?;
                PreparedStep::AsOf(self.step(inputs[0])?.into(), join, table.into())
            }
            (CompiledStep::Join { join, is_null_aware: false }, &[left, right])
                if left != right
                    && (join.output == JoinKind::Inner
                        || join.output != JoinKind::Full && join.build_first == right) =>
            {
                let join = if join.build_first == right { join } else { join.swapped() };
                let loaded = load(inputs[usize::from(left)])?
                    .load("a table that each request is joined to", &driver.context);
                let table =
                    loaded.and_then(|(rows, memory)| JoinTable::new(rows, memory, &join.condition));
                PreparedStep::Join(
                    self.step(inputs[usize::from(right)])?.into(),
                    join,
                    table.map_err(too_large)?.into(),
                )
            }
            (compiled, _) => {
                let inputs =
                    inputs.into_iter().map(|input| self.step(input)).collect::<Result<_>>()?;
                PreparedStep::Other(inputs, compiled.into(), step.clone().into())
            }
        })
    }
}

fn too_large(error: Error) -> Error {
    if error.kind() != ErrorKind::Memory {
        return error;
    }
    error.with_help("a table that requests are joined to is kept in memory: raise memory, filter it, or read it with lookup(), which spills")
}
