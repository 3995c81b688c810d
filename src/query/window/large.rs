//! One partition that is too large to load.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::windows::BoundedWindowAggExec;

use super::function::{Function, Method};
use super::pages::Pages;
use super::{Peers, Window, with_results};
use crate::error::Result;
use crate::memory::Kind;
use crate::query::Relation;
use crate::query::driven::Driven;
use crate::query::part::Part;
use crate::query::relation::untyped;
use crate::rows::batch_bytes;
use crate::work::{CHUNK_BYTES, Work};

/// The caller's function, if DataFusion can stream it.
fn streamed(function: &Function) -> Option<&Arc<dyn WindowExpr>> {
    match &function.method {
        Method::Callers(expr) if expr.uses_bounded_memory() => Some(expr),
        _ => None,
    }
}

impl Window {
    pub(super) fn large_partition(&self, part: Part, work: &Work) -> Result<Relation> {
        let mut order = self.order.clone();
        order.retain(|key| !key.expr.is::<Literal>());
        let sorted = part.into_relation(work.tuning.piece_bytes).sorted(&order, work)?;
        let is_paged = |it: &Function| it.of_partition.is_none() && streamed(it).is_none();
        let mut rows = sorted.clone();
        for functions in self.functions.chunk_by(|a, b| is_paged(a) && is_paged(b)) {
            let schema = with_results(&rows.schema, functions);
            rows = match (&functions[0].of_partition, streamed(&functions[0])) {
                (Some(measure), _) => {
                    append_constant(rows, &schema, measure.of_all(&sorted, work)?)
                }
                (_, Some(expr)) => append_streamed(rows, &schema, Arc::clone(expr)),
                _ => Self { functions: functions.into(), ..self.clone() }
                    .paged(rows, &schema, work)?,
            };
        }
        Ok(rows)
    }

    fn paged(self, mut rows: Relation, schema: &Schema, work: &Work) -> Result<Relation> {
        let mut fields = rows.schema.fields().to_vec();
        let width = fields.len();
        if self.needs_peers() {
            fields.push(Arc::new(Field::new("", DataType::UInt64, true)));
            let order = self.order.clone();
            rows = rows.into_one_piece().wrap(&Schema::new(fields), move |rows, _, work, sink| {
                let mut peers = Peers::default();
                rows.run(0, work, &mut |batch| sink(peers.numbered(&batch, &order)?))
            });
        }
        let stored = Part::store(&rows, work)?;
        Ok(Relation::new(schema, 1, stored.weight() as u64, move |_, work, sink| {
            let pages = Pages::stored(&stored, self.page_rows(), work);
            let partition = 0..pages.rows();
            self.evaluate(pages, width, std::iter::once(partition), work, sink)
        }))
    }
}

fn append_constant(rows: Relation, schema: &Schema, value: ScalarValue) -> Relation {
    rows.in_chunks_of(CHUNK_BYTES / value.size()).map(schema, move |batch, _| {
        let values = value.to_array_of_size(batch.num_rows())?;
        untyped([batch.columns(), &[values]].concat(), batch.num_rows())
    })
}

/// Runs DataFusion's streaming window operator over sorted rows, counting the rows that it holds.
fn append_streamed(rows: Relation, schema: &Schema, expr: Arc<dyn WindowExpr>) -> Relation {
    const CHUNK_ROWS: usize = 256;
    rows.in_chunks_of(CHUNK_ROWS).into_one_piece().wrap(schema, move |rows, _, work, sink| {
        let mut operator = Driven::new(&rows.schema, work, |input| {
            let exprs = vec![Arc::clone(&expr)];
            Ok(Arc::new(BoundedWindowAggExec::try_new(
                exprs,
                input,
                InputOrderMode::Sorted,
                false,
            )?))
        })?;
        let mut memory = work.pool.nothing(Kind::Query);
        rows.run(0, work, &mut |batch| {
            let bytes = batch_bytes(&batch);
            operator.push(batch, sink)?;
            // It copies what it holds each time that it takes more.
            memory.cover(2 * operator.held_bytes() + bytes, "the frame of a window function")
        })?;
        operator.finish(sink)
    })
}
