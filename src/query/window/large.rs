//! One partition that is too large to load.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use serde::{Deserialize, Serialize};

use super::function::{WindowCall, WindowMethod};
use super::loaded::{Peers, Window, with_results};
use super::pages::RowPages;
use crate::error::Result;
use crate::memory::Kind;
use crate::query::compiled::Compiled;
use crate::query::keys::SortKey;
use crate::query::large_group::aggregate_all;
use crate::query::push_operator::PushOperator;
use crate::query::relation::{Flow, Operator, Relation, Sink};
use crate::query::stored::StoredRows;
use crate::rows::{CHUNK_BYTES, appended, batch_bytes, with_columns};
use crate::task::{Driver, TaskContext};
use crate::wire::InlineValue;

/// The caller's function, if DataFusion can stream it.
fn streamed(function: &WindowCall) -> Option<&Arc<dyn WindowExpr>> {
    match &function.method {
        WindowMethod::Callers(expr) if expr.uses_bounded_memory() => Some(expr),
        _ => None,
    }
}

impl Window {
    pub(super) fn large_partition(&self, part: StoredRows, driver: &Driver) -> Result<Relation> {
        const STREAMED_ROWS: usize = 256;
        let order = SortKey::of_operands(&self.order)?;
        // Threads share the sort even of a partition that is only just too large.
        let most = if order.is_empty() { usize::MAX } else { part.footprint().div_ceil(4) };
        let unsorted = part.into_relation(driver.tuning().partition_bytes.min(most));
        let sorted = unsorted.sorted(&order, driver)?;
        let is_paged = |it: &WindowCall| it.of_partition.is_none() && streamed(it).is_none();
        let mut rows = sorted.clone();
        for functions in self.functions.chunk_by(|a, b| is_paged(a) && is_paged(b)) {
            let (schema, function) = (with_results(&rows.schema, functions), functions[0].clone());
            rows = if let Some(measure) = &function.of_partition {
                let value = InlineValue(aggregate_all(measure, &sorted, driver)?);
                rows.in_chunks_of(CHUNK_BYTES / value.0.size())
                    .then(&schema, |input| AppendConstant { input, value })
            } else if streamed(&function).is_some() {
                let rows = rows.in_chunks_of(STREAMED_ROWS).into_one_partition();
                rows.then(&schema, |input| WindowStreamed { input, function })
            } else {
                Self { functions: functions.into(), ..self.clone() }.paged(rows, &schema, driver)?
            };
        }
        Ok(rows)
    }

    fn paged(self, mut rows: Relation, schema: &SchemaRef, driver: &Driver) -> Result<Relation> {
        let width = rows.schema.fields().len();
        if self.needs_peers() {
            let numbered = with_columns(&rows.schema, [DataType::UInt64]);
            rows = rows
                .into_one_partition()
                .then(&numbered, |input| NumberPeers { input, order: self.order.clone() });
        }
        let rows = rows.store(driver)?;
        Ok(Relation::new(
            schema,
            1,
            rows.footprint() as u64,
            WindowPaged { window: self, rows, width },
        ))
    }
}

#[derive(Deserialize, Serialize)]
struct NumberPeers {
    input: Relation,
    order: Compiled<Vec<PhysicalSortExpr>>,
}

#[typetag::serde]
impl Operator for NumberPeers {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let mut peers = Peers::default();
        self.input.run(partition, context, &mut |batch| sink(peers.numbered(&batch, &self.order)?))
    }
}

#[derive(Deserialize, Serialize)]
struct WindowPaged {
    window: Window,
    rows: StoredRows,
    /// Of the input, without the peers' numbers.
    width: usize,
}

#[typetag::serde]
impl Operator for WindowPaged {
    fn run(&self, _: usize, context: &TaskContext, sink: Sink) -> Flow {
        let pages = RowPages::stored(&self.rows, self.window.page_rows(), context);
        let all = 0..pages.rows();
        self.window.evaluate(pages, self.width, std::iter::once(all), context, sink)
    }
}

#[derive(Deserialize, Serialize)]
struct AppendConstant {
    input: Relation,
    value: InlineValue,
}

#[typetag::serde]
impl Operator for AppendConstant {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| {
            sink(appended(&batch, self.value.0.to_array_of_size(batch.num_rows())?)?)
        })
    }
}

/// Runs DataFusion's streaming window operator over sorted rows, counting the rows that it holds.
#[derive(Deserialize, Serialize)]
struct WindowStreamed {
    input: Relation,
    function: Compiled<WindowCall>,
}

#[typetag::serde]
impl Operator for WindowStreamed {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let exprs = streamed(&self.function).into_iter().cloned().collect();
        let mut operator = PushOperator::new(&self.input.schema, &context.pool, |input| {
            Ok(Arc::new(BoundedWindowAggExec::try_new(
                exprs,
                input,
                InputOrderMode::Sorted,
                false,
            )?))
        })?;
        let mut memory = context.pool.nothing(Kind::Query);
        self.input.run(partition, context, &mut |batch| {
            let bytes = batch_bytes(&batch);
            operator.push(batch, sink)?;
            // It copies what it holds each time that it takes more.
            Ok(memory.cover(2 * operator.held_bytes() + bytes, "the frame of a window function")?)
        })?;
        operator.finish(sink)
    }
}
