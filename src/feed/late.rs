//! The late columns of a batch, and the rows on which they fail.

use std::ops::Range;

use arrow::array::{ArrayData, RecordBatch, make_array};
use arrow::compute::interleave_record_batch;

use crate::error::{Error, ErrorKind, Result};
use crate::functions::ForeignFailure;
use crate::query::Exprs;
use crate::rows::batch_of;

/// Rows that fail together are tried again in so many parts.
const PARTS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct LateColumns<'a> {
    pub exprs: &'a Exprs,
    pub skips_bad_rows: bool,
    /// What a message calls a row, from its step and its place in the batch.
    pub name_row: &'a (dyn Fn(u64, usize) -> String + Sync),
}

/// Each with its place in the batch, in rising order.
pub(crate) type FailedRows = Vec<(usize, Error)>;

struct FailureSearch<'a> {
    late: LateColumns<'a>,
    rows: &'a RecordBatch,
    positions: &'a [Range<u64>],
    good: Vec<RecordBatch>,
    failed: FailedRows,
}

impl LateColumns<'_> {
    /// A row that fails, and is skipped, has the values of another in its place.
    pub fn evaluate(
        self,
        rows: &RecordBatch,
        positions: &[Range<u64>],
        step: u64,
    ) -> Result<(RecordBatch, FailedRows)> {
        let mut search =
            FailureSearch { late: self, rows, positions, good: Vec::new(), failed: Vec::new() };
        let error = match search.evaluate(0..rows.num_rows()) {
            Ok(columns) => return Ok((columns, Vec::new())),
            Err(error) if self.looks_into(&error) => error,
            Err(error) => return Err(error),
        };
        search.narrow(0..rows.num_rows(), error.clone())?;
        if !self.skips_bad_rows {
            let first = search.failed.into_iter().next();
            return Err(first.map_or(error, |(row, own)| own.within((self.name_row)(step, row))));
        }
        Ok((search.filled()?, search.failed))
    }

    /// Our own functions name the row themselves.
    fn looks_into(self, error: &Error) -> bool {
        self.skips_bad_rows && error.kind() == ErrorKind::Data || ForeignFailure::is_behind(error)
    }
}

impl FailureSearch<'_> {
    fn evaluate(&self, rows: Range<usize>) -> Result<RecordBatch> {
        let numbers = self.positions.iter().cloned().flatten().cycle().skip(rows.start);
        self.late.exprs.evaluate(&self.rows.slice(rows.start, rows.len()), numbers)
    }

    /// `rows` have failed with `error`.
    fn narrow(&mut self, rows: Range<usize>, error: Error) -> Result<()> {
        if rows.len() == 1 {
            self.failed.push((rows.start, error));
            return Ok(());
        }
        let len = rows.len().div_ceil(PARTS);
        for part in rows.clone().step_by(len).map(|start| start..rows.end.min(start + len)) {
            match self.evaluate(part.clone()) {
                Ok(columns) => self.good.push(columns),
                Err(error) if self.late.looks_into(&error) => self.narrow(part, error)?,
                Err(error) => return Err(error),
            }
            if !self.late.skips_bad_rows && !self.failed.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// A failed row takes the good one before it, or else the first. With none, all are zeros.
    fn filled(&self) -> Result<RecordBatch> {
        let (rows, schema) = (self.rows.num_rows(), &self.late.exprs.schema);
        if self.good.is_empty() {
            let column = |field: &arrow::datatypes::FieldRef| {
                Ok(make_array(without_nulls(ArrayData::new_null(field.data_type(), rows))?))
            };
            return batch_of(
                schema,
                schema.fields().iter().map(column).collect::<Result<_>>()?,
                rows,
            );
        }
        let good = self.good.iter().enumerate();
        let mut good = good.flat_map(|(part, own)| (0..own.num_rows()).map(move |row| (part, row)));
        let (mut failed, mut last) = (self.failed.iter().peekable(), (0, 0));
        let take = |row: usize| {
            if failed.next_if(|it| it.0 == row).is_none() {
                last = good.next().unwrap_or(last);
            }
            last
        };
        Ok(interleave_record_batch(
            &Vec::from_iter(&self.good),
            &Vec::from_iter((0..rows).map(take)),
        )?)
    }
}

/// The buffers of nulls hold zeros and empty lists.
fn without_nulls(data: ArrayData) -> Result<ArrayData> {
    let children = data.child_data().iter().cloned().map(without_nulls).collect::<Result<_>>()?;
    Ok(data.into_builder().nulls(None).child_data(children).build()?)
}
