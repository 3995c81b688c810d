//! Window functions that share a `PARTITION BY` and an `ORDER BY`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat, take_record_batch};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_planner::create_window_expr_with_name;

use super::Relation;
use super::groups::Groups;
use super::part::Part;
use super::partition::{Slice, by_columns};
use super::relation::{Sink, untyped};
use super::window_stream::{append_streamed, large_partition};
use crate::error::Result;
use crate::work::{CHUNK_BYTES, CHUNK_ROWS, Work};

const WHAT: &str = "a part of a window";
/// DataFusion holds a boxed value for each row of a partition while it works.
const VALUE_BYTES: usize = 64;
/// A longer partition is streamed if its results are lists or text, which can be far larger than it.
const SHORT_PARTITION_ROWS: usize = 256;

/// One window function, planned for the rows of one partition.
#[derive(Clone)]
pub(super) struct Function {
    pub call: WindowFunction,
    pub expr: Arc<dyn WindowExpr>,
    pub input: Arc<DFSchema>,
    pub props: ExecutionProps,
}

impl Function {
    pub fn new(
        mut call: WindowFunction,
        input: &Arc<DFSchema>,
        props: &ExecutionProps,
    ) -> Result<Self> {
        call.params.partition_by.clear();
        let context = PhysicalPlanningContext::default();
        let expr = create_window_expr_with_name(
            &Expr::from(call.clone()),
            "window",
            input,
            props,
            &context,
        )?;
        Ok(Self { call, expr, input: Arc::clone(input), props: props.clone() })
    }
}

/// `input`'s columns, and then one for each of `exprs`.
pub(super) fn with_results<'a>(
    input: &Schema,
    exprs: impl IntoIterator<Item = &'a Arc<dyn WindowExpr>>,
) -> Result<SchemaRef> {
    let mut fields = input.fields().to_vec();
    for expr in exprs {
        fields.push(expr.field()?);
    }
    Ok(Arc::new(Schema::new(fields)))
}

#[derive(Clone)]
pub(super) struct Window {
    pub keys: Vec<usize>,
    pub order: Vec<PhysicalSortExpr>,
    pub functions: Vec<Function>,
}

impl Window {
    /// Appends a column for each function.
    pub fn run(self, input: Relation, work: &Work) -> Result<Relation> {
        let _stage = work.monitor.enter("computing windows");
        let schema =
            with_results(&input.schema, self.functions.iter().map(|function| &function.expr))?;
        let slices = by_columns(input, &self.keys, work)?;
        let mut outputs = Vec::new();
        for Slice { mut parts, hot } in slices {
            let (part, this) = (parts.swap_remove(0), self.clone());
            outputs.push(match hot {
                true => large_partition(part, &self, work)?,
                false => Relation::new(&schema, 1, part.weight() as u64, move |_, work, sink| {
                    this.loaded_partitions(&part, work, sink)
                }),
            });
        }
        Ok(Relation::concat(&schema, outputs))
    }

    fn loaded_partitions(&self, part: &Part, work: &Work, sink: Sink) -> Result<()> {
        part.load(usize::MAX, WHAT, work, |batch, mut memory, _| {
            let loaded_bytes = memory.bytes();
            memory.grow(loaded_bytes, WHAT)?;
            let keys: Vec<_> = self.keys.iter().map(|&key| Arc::clone(batch.column(key))).collect();
            let (mut groups, _) = Groups::new(&keys, batch.num_rows())?;
            groups.sort(&self.order, &batch)?;
            let order = UInt32Array::from(std::mem::take(&mut groups.order));
            let sorted = match batch.num_columns() {
                0 => batch.clone(),
                _ => take_record_batch(&batch, &order)?,
            };
            drop((batch, keys, order));
            let longest = groups.ranges().map(|rows| rows.len()).max().unwrap_or(0);
            memory
                .resize(loaded_bytes + longest * (VALUE_BYTES + 8 * self.functions.len()), WHAT)?;
            self.emit_partitions(&sorted, &groups, work, sink)
        })
    }

    fn emit_partitions(
        &self,
        sorted: &RecordBatch,
        groups: &Groups,
        work: &Work,
        sink: Sink,
    ) -> Result<()> {
        let exprs: Vec<_> =
            self.functions.iter().map(|function| Arc::clone(&function.expr)).collect();
        let is_bulky = |expr: &Arc<dyn WindowExpr>| {
            expr.field().is_ok_and(|field| !field.data_type().is_primitive())
        };
        let streams =
            exprs.iter().any(is_bulky) && exprs.iter().all(|expr| expr.uses_bounded_memory());
        let mut waiting =
            Waiting { sorted, rows: 0..0, results: vec![Vec::new(); exprs.len()], bytes: 0 };
        for rows in groups.ranges().filter(|rows| !rows.is_empty()) {
            let partition = sorted.slice(rows.start, rows.len());
            if streams && rows.len() > SHORT_PARTITION_ROWS {
                waiting.flush(sink)?;
                waiting.rows = rows.end..rows.end;
                append_streamed(Relation::of_batch(partition), exprs.clone())?
                    .run(0, work, sink)?;
                continue;
            }
            for (expr, results) in exprs.iter().zip(&mut waiting.results) {
                let result = expr.evaluate(&partition)?;
                waiting.bytes += result.get_array_memory_size();
                results.push(result);
            }
            waiting.rows.end = rows.end;
            if waiting.bytes >= CHUNK_BYTES || waiting.rows.len() >= CHUNK_ROWS {
                waiting.flush(sink)?;
            }
        }
        waiting.flush(sink)
    }
}

/// The results of small partitions, gathered into a chunk.
struct Waiting<'a> {
    sorted: &'a RecordBatch,
    rows: std::ops::Range<usize>,
    results: Vec<Vec<ArrayRef>>,
    bytes: usize,
}

impl Waiting<'_> {
    fn flush(&mut self, sink: Sink) -> Result<()> {
        let rows = self.rows.len();
        if rows == 0 {
            return Ok(());
        }
        let mut columns = self.sorted.slice(self.rows.start, rows).columns().to_vec();
        for results in &mut self.results {
            columns.push(concat(&results.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?);
            results.clear();
        }
        (self.rows.start, self.bytes) = (self.rows.end, 0);
        sink(untyped(columns, rows)?)
    }
}
