//! Rows as pieces that can each be run alone, and the operators that need no state.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{Field, Schema, SchemaRef};

use super::Exprs;
use crate::error::{Error, Result};
use crate::rows::{batch_bytes, chunk_ranges, row_bytes};
use crate::work::{CHUNK_BYTES, CHUNK_ROWS, Work};

/// Takes the record batches of a piece, in order.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

type Runner = dyn Fn(usize, &Work, Sink) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Relation {
    pub schema: SchemaRef,
    pub pieces: usize,
    /// A guess, to choose the small side of a join.
    pub estimated_bytes: u64,
    /// The weight of the join tables that stay in memory for as long as this relation lives.
    pub pinned_bytes: usize,
    /// For a snapshot: the bytes that hold each column's whole numbers, where that is known.
    pub widths: Vec<u8>,
    runner: Arc<Runner>,
}

impl Relation {
    /// `runner` must give the same rows each time that it runs a piece.
    pub fn new(
        schema: &Schema,
        pieces: usize,
        estimated_bytes: u64,
        runner: impl Fn(usize, &Work, Sink) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            schema: nullable(schema),
            pieces,
            estimated_bytes,
            pinned_bytes: 0,
            widths: Vec::new(),
            runner: Arc::new(runner),
        }
    }

    pub fn of_batch(batch: RecordBatch) -> Self {
        Self::new(&batch.schema(), 1, batch_bytes(&batch) as u64, move |_, _, sink| {
            sink(batch.clone())
        })
    }

    /// Gives `sink` the rows of a piece, in chunks that are never empty and seldom large.
    pub fn run(&self, piece: usize, work: &Work, sink: Sink) -> Result<()> {
        (self.runner)(piece, work, &mut |batch| {
            work.check()?;
            let rows = batch.num_rows();
            if rows == 0 {
                return Ok(());
            }
            let batch = match Arc::ptr_eq(batch.schema_ref(), &self.schema) {
                true => batch,
                false => batch_of(&self.schema, batch.columns().to_vec(), rows)?,
            };
            if rows <= CHUNK_ROWS && batch_bytes(&batch) <= 2 * CHUNK_BYTES {
                return sink(batch);
            }
            let sizes = row_bytes(batch.columns(), rows);
            let chunks = chunk_ranges(sizes.iter().map(|&size| size as usize));
            chunks.into_iter().try_for_each(|chunk| sink(batch.slice(chunk.start, chunk.len())))
        })
    }

    /// Runs every piece in turn, on this thread.
    pub fn run_all(&self, work: &Work, sink: Sink) -> Result<()> {
        (0..self.pieces).try_for_each(|piece| self.run(piece, work, sink))
    }

    /// A relation with the same pieces, each of which `runner` makes from this one's.
    pub fn wrap(
        self,
        schema: &Schema,
        runner: impl Fn(&Self, usize, &Work, Sink) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (pieces, bytes, pinned_bytes) = (self.pieces, self.estimated_bytes, self.pinned_bytes);
        let wrapped = Self::new(schema, pieces, bytes, move |piece, work, sink| {
            runner(&self, piece, work, sink)
        });
        Self { pinned_bytes, ..wrapped }
    }

    /// Changes each chunk. `change` also gets the number of its first row, which no other row has.
    pub fn map(
        self,
        schema: &Schema,
        change: impl Fn(RecordBatch, u64) -> Result<RecordBatch> + Send + Sync + 'static,
    ) -> Self {
        self.wrap(schema, move |input, piece, work, sink| {
            let mut row = first_row(piece);
            input.run(piece, work, &mut |batch| {
                let first = row;
                row += batch.num_rows() as u64;
                sink(change(batch, first)?)
            })
        })
    }

    pub fn project(self, exprs: Exprs) -> Self {
        const FIRST_ROWS: usize = 4;
        let (schema, swells) = (Arc::clone(&exprs.schema), exprs.can_swell());
        // Our functions' text and lists can come out far larger than their input, so the rows taken
        // at once start few, and then follow the size of what the last ones gave.
        self.wrap(&schema, move |input, piece, work, sink| {
            let (mut row, mut step) =
                (first_row(piece), if swells { FIRST_ROWS } else { CHUNK_ROWS });
            input.run(piece, work, &mut |mut rest| {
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
        })
    }

    /// The same rows, at most `rows` at a time.
    pub(super) fn in_chunks_of(self, rows: usize) -> Self {
        let step = rows.max(1);
        self.clone().wrap(&self.schema, move |input, piece, work, sink| {
            input.run(piece, work, &mut |batch| {
                let mut starts = (0..batch.num_rows()).step_by(step);
                starts.try_for_each(|start| {
                    sink(batch.slice(start, step.min(batch.num_rows() - start)))
                })
            })
        })
    }

    /// Keeps `columns`, in that order.
    pub fn select(self, columns: Vec<usize>) -> Result<Self> {
        let schema = self.schema.project(&columns)?;
        Ok(self.map(&schema, move |batch, _| Ok(batch.project(&columns)?)))
    }

    pub fn filter(self, predicate: Exprs) -> Self {
        self.clone().map(&self.schema, move |batch, first| {
            let keep = predicate.evaluate(&batch, first..)?;
            let keep = cast(keep.column(0), &arrow::datatypes::DataType::Boolean)?;
            Ok(filter_record_batch(&batch, keep.as_boolean())?)
        })
    }

    /// The pieces of each of `inputs` in turn.
    pub fn concat(schema: &Schema, inputs: Vec<Self>) -> Self {
        let ends: Vec<usize> = (inputs.iter())
            .scan(0, |end, input| {
                *end += input.pieces;
                Some(*end)
            })
            .collect();
        let bytes =
            inputs.iter().fold(0u64, |sum, input| sum.saturating_add(input.estimated_bytes));
        let pinned_bytes = inputs.iter().map(|input| input.pinned_bytes).sum();
        let all = Self::new(
            schema,
            ends.last().copied().unwrap_or(0),
            bytes,
            move |piece, work, sink| {
                let index = ends.partition_point(|&end| end <= piece);
                inputs[index].run(piece + inputs[index].pieces - ends[index], work, sink)
            },
        );
        Self { pinned_bytes, ..all }
    }

    pub fn into_one_piece(self) -> Self {
        let one = self.clone().wrap(&self.schema, |input, _, work, sink| input.run_all(work, sink));
        Self { pieces: 1, ..one }
    }

    /// Skips `skip` rows and keeps the next `fetch`, reading no further than it must.
    pub fn limit(self, skip: u64, fetch: Option<u64>) -> Self {
        let end = fetch.map_or(u64::MAX, |fetch| skip.saturating_add(fetch));
        self.clone().into_one_piece().wrap(&self.schema, move |input, _, work, sink| {
            let (mut seen, mut enough) = (0, false);
            let result = input.run(0, work, &mut |batch| {
                let rows = batch.num_rows() as u64;
                let [from, to] =
                    [skip, end].map(|bound| bound.saturating_sub(seen).min(rows) as usize);
                sink(batch.slice(from, to - from))?;
                seen += rows;
                enough = seen >= end;
                if enough { Err(Error::closed()) } else { Ok(()) }
            });
            if enough { Ok(()) } else { result }
        })
    }
}

/// The number of a piece's first row.
pub(super) fn first_row(piece: usize) -> u64 {
    (piece as u64) << 40
}

/// DataFusion's word that a column has no nulls is not always right, so none is relied on.
pub(super) fn nullable(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<Field>>()))
}

/// A batch of `rows` rows, which may have no columns. Types that differ only in form are cast.
pub(crate) fn batch_of(
    schema: &SchemaRef,
    mut columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    for (column, field) in columns.iter_mut().zip(schema.fields()) {
        if column.data_type() != field.data_type() {
            let strict = arrow::compute::CastOptions { safe: false, ..Default::default() };
            *column = arrow::compute::cast_with_options(column, field.data_type(), &strict)?;
        }
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

/// A batch of whatever `columns` are. The relation that it passes through gives it its schema.
pub(super) fn untyped(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields = columns.iter().map(|column| Field::new("", column.data_type().clone(), true));
    batch_of(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns, rows)
}
