//! What a name in `FROM` stands for, and the tables that are not files.

use std::borrow::Cow;
use std::hash::Hasher;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::logical_expr::{Expr, LogicalPlan, TableProviderFilterPushDown, TableSource};
use xxhash_rust::xxh3::Xxh3;

use super::Relation;
use crate::error::Result;
use crate::rows::{batch_bytes, plain_type};
use crate::source::Table;
use crate::work::{CHUNK_ROWS, Work};

/// A table as DataFusion's planner sees it.
pub(crate) struct Input {
    /// What messages call it.
    pub label: String,
    /// The call that names it, with its options. It may hold a secret, so it is only ever hashed.
    pub identity: String,
    pub kind: InputKind,
}

pub(crate) enum InputKind {
    Files(Arc<dyn Table>),
    Memory(MemoryTable),
    Series(Series),
    View(LogicalPlan),
    /// `CREATE TABLE … AS`: computed once, however often it is read.
    Computed {
        plan: LogicalPlan,
        optimized: LogicalPlan,
    },
}

impl Input {
    pub fn of(source: &Arc<dyn TableSource>) -> Option<&Self> {
        (source.as_ref() as &dyn std::any::Any).downcast_ref()
    }
}

impl TableSource for Input {
    fn schema(&self) -> SchemaRef {
        match &self.kind {
            InputKind::Files(table) => table.schema(),
            InputKind::Memory(table) => Arc::clone(&table.schema),
            InputKind::Series(_) => Series::schema(),
            InputKind::View(plan) | InputKind::Computed { plan, .. } => {
                Arc::clone(plan.schema().inner())
            }
        }
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        let support = match self.kind {
            InputKind::Files(_) => TableProviderFilterPushDown::Inexact,
            _ => TableProviderFilterPushDown::Unsupported,
        };
        Ok(vec![support; filters.len()])
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        if let InputKind::View(plan) = &self.kind { Some(Cow::Borrowed(plan)) } else { None }
    }
}

/// Record batches of the caller's own. Their memory is the caller's too.
#[derive(Clone, Debug)]
pub(crate) struct MemoryTable {
    schema: SchemaRef,
    batches: Arc<[RecordBatch]>,
}

impl MemoryTable {
    pub fn new(schema: &Schema, batches: Vec<RecordBatch>) -> Result<Self> {
        let fields = (schema.fields().iter())
            .map(|field| Ok(Field::new(field.name(), plain_type(field.data_type())?, true)));
        Ok(Self {
            schema: Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?)),
            batches: batches.into(),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.batches.iter().map(|batch| batch_bytes(batch) as u64).sum()
    }

    /// A hash of the contents, since there is no file to tell whether they changed.
    pub fn digest(&self) -> Result<u64> {
        struct Sink(Xxh3);
        impl std::io::Write for Sink {
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                self.0.update(bytes);
                Ok(bytes.len())
            }
            fn flush(&mut self) -> std::io::Result<()> {
                Ok(())
            }
        }
        let mut writer =
            arrow::ipc::writer::StreamWriter::try_new(Sink(Xxh3::new()), &self.schema)?;
        for chunk in self.chunks() {
            writer.write(&super::batch_of(
                &self.schema,
                chunk.columns().to_vec(),
                chunk.num_rows(),
            )?)?;
        }
        Ok(writer.into_inner()?.0.finish())
    }

    fn chunks(&self) -> Vec<RecordBatch> {
        let slices = self.batches.iter().flat_map(|batch| {
            let rows = batch.num_rows();
            let step =
                (crate::work::CHUNK_BYTES * rows / batch_bytes(batch).max(1)).clamp(1, CHUNK_ROWS);
            (0..rows).step_by(step).map(move |start| batch.slice(start, step.min(rows - start)))
        });
        slices.collect()
    }

    pub(super) fn relation(&self, columns: &[usize], piece_bytes: usize) -> Result<Relation> {
        let mut pieces: Vec<Vec<RecordBatch>> = Vec::new();
        let mut bytes = 0;
        for chunk in self.chunks() {
            if pieces.is_empty() || bytes >= piece_bytes {
                pieces.push(Vec::new());
                bytes = 0;
            }
            bytes += batch_bytes(&chunk);
            pieces
                .last_mut()
                .into_iter()
                .try_for_each(|piece| chunk.project(columns).map(|chunk| piece.push(chunk)))?;
        }
        Ok(Relation::new(
            &self.schema.project(columns)?,
            pieces.len(),
            self.bytes(),
            move |piece, _: &Work, sink| {
                pieces[piece].iter().try_for_each(|chunk| sink(chunk.clone()))
            },
        ))
    }
}

/// `range` and `generate_series`: `count` whole numbers in a column named `value`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Series {
    pub start: i64,
    pub step: i64,
    pub count: u64,
}

impl Series {
    fn schema() -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("value", DataType::Int64, false)]))
    }

    pub(super) fn relation(self, piece_bytes: usize) -> Relation {
        const MAX_PIECES: u64 = 1 << 16;
        let piece_rows = (piece_bytes as u64 / 8).max(self.count / MAX_PIECES).max(1);
        let pieces = self.count.div_ceil(piece_rows) as usize;
        Relation::new(
            &Self::schema(),
            pieces,
            self.count.saturating_mul(8),
            move |piece, _, sink| {
                let rows = piece as u64 * piece_rows
                    ..self.count.min((piece as u64 + 1).saturating_mul(piece_rows));
                rows.clone().step_by(CHUNK_ROWS).try_for_each(|first| {
                    let numbers = first..rows.end.min(first + CHUNK_ROWS as u64);
                    let values = numbers.map(|number| {
                        self.start.wrapping_add(self.step.wrapping_mul(number as i64))
                    });
                    sink(RecordBatch::try_new(
                        Self::schema(),
                        vec![Arc::new(Int64Array::from_iter_values(values))],
                    )?)
                })
            },
        )
    }
}
