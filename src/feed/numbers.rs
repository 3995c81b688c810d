//! The narrow columns of numbers in a window of the streaming shuffle.
//!
//! They wait in the pool's buffers, since the heap would keep a freed window resident. They are
//! permuted in place, and one at a time, so that each stays in the processor's cache.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, Schema};
use bytes::Bytes;

use crate::error::{Error, Result};
use crate::memory::{ALIGNMENT, Buffer, Kind, Pool};
use crate::rows::least_row_bytes;

pub(super) const WINDOW: &str = "the buffer of the streaming shuffle";
/// A column is copied while it is permuted, so it may be at most one part in so many of a row.
const NARROW_DIVISOR: usize = 8;

pub(super) struct NumberColumns {
    columns: Vec<NumberColumn>,
    chunks: Vec<NumberChunk>,
}

struct NumberColumn {
    index: usize,
    data_type: DataType,
    width: usize,
}

struct NumberChunk {
    rows: usize,
    values: Buffer,
    /// Where each column starts in `values`.
    starts: Vec<usize>,
    nulls: Vec<Option<NullBuffer>>,
}

impl NumberColumns {
    pub fn of(schema: &Schema) -> Self {
        let most_width = least_row_bytes(schema.fields()) / NARROW_DIVISOR;
        let columns = schema.fields().iter().enumerate().filter_map(|(index, field)| {
            let width = field.data_type().primitive_width()?;
            let data_type = field.data_type().clone();
            (width <= most_width.min(8)).then_some(NumberColumn { index, data_type, width })
        });
        Self { columns: columns.collect(), chunks: Vec::new() }
    }

    /// Their places in the schema, in order.
    pub fn indices(&self) -> Vec<usize> {
        self.columns.iter().map(|column| column.index).collect()
    }

    pub fn push(&mut self, chunk: &RecordBatch, pool: &Arc<Pool>) -> Result<()> {
        let (rows, mut starts) = (chunk.num_rows(), vec![0]);
        for (at, column) in self.columns.iter().enumerate() {
            starts.push(starts[at] + (rows * column.width).next_multiple_of(ALIGNMENT));
        }
        let mut values = Buffer::new(pool, Kind::Shuffle, starts[self.columns.len()], WINDOW)?;
        let mut nulls = Vec::new();
        for (NumberColumn { index, data_type, width }, &start) in self.columns.iter().zip(&starts) {
            let data = chunk.column(*index).to_data();
            if data.data_type() != data_type {
                return Err(Error::internal("a slice has other types than its relation"));
            }
            let own = &data.buffers()[0][data.offset() * width..][..rows * width];
            values[start..][..own.len()].copy_from_slice(own);
            nulls.push(data.nulls().cloned());
        }
        self.chunks.push(NumberChunk { rows, values, starts, nulls });
        Ok(())
    }

    /// Makes row `n` of all the chunks the one that was at `order[n]`: a chunk, and a row of it.
    pub fn permute(&mut self, order: &[(u32, u32)], pool: &Arc<Pool>) -> Result<()> {
        let Some(widest) = self.columns.iter().map(|it| it.width).max() else { return Ok(()) };
        let mut firsts = vec![0];
        for (at, chunk) in self.chunks.iter().enumerate() {
            firsts.push(firsts[at] + chunk.rows as u32);
        }
        let places: Vec<_> = order.iter().map(|&(at, row)| firsts[at as usize] + row).collect();
        let copy = &mut Buffer::new(pool, Kind::Shuffle, widest * order.len(), WINDOW)?;
        for at in 0..self.columns.len() {
            match self.columns[at].width {
                1 => self.permute_values::<1>(at, &places, copy),
                2 => self.permute_values::<2>(at, &places, copy),
                4 => self.permute_values::<4>(at, &places, copy),
                _ => self.permute_values::<8>(at, &places, copy),
            }
            if self.chunks.iter().any(|chunk| chunk.nulls[at].is_some()) {
                self.permute_nulls(at, &places, copy);
            }
        }
        Ok(())
    }

    fn permute_values<const WIDTH: usize>(&mut self, at: usize, places: &[u32], copy: &mut [u8]) {
        let (copy, _) = copy.as_chunks_mut::<WIDTH>();
        let mut first = 0;
        for NumberChunk { rows, values, starts, .. } in &self.chunks {
            copy[first..][..*rows].copy_from_slice(&values[starts[at]..].as_chunks().0[..*rows]);
            first += rows;
        }
        let mut places = places.iter();
        for NumberChunk { rows, values, starts, .. } in &mut self.chunks {
            let slots = &mut values[starts[at]..].as_chunks_mut().0[..*rows];
            slots.iter_mut().zip(&mut places).for_each(|(slot, &it)| *slot = copy[it as usize]);
        }
    }

    fn permute_nulls(&mut self, at: usize, mut places: &[u32], copy: &mut [u8]) {
        let is_valid = self.chunks.iter().flat_map(|chunk| {
            (0..chunk.rows).map(|row| chunk.nulls[at].as_ref().is_none_or(|it| it.is_valid(row)))
        });
        copy.iter_mut().zip(is_valid).for_each(|(slot, is_valid)| *slot = is_valid.into());
        for chunk in &mut self.chunks {
            let bits = BooleanBuffer::collect_bool(chunk.rows, |it| copy[places[it] as usize] != 0);
            (chunk.nulls[at], places) = (Some(bits.into()), &places[chunk.rows..]);
        }
    }

    /// The rows and the columns of each chunk, which the pool no longer counts once they are given.
    pub fn into_chunks(self) -> impl Iterator<Item = Result<(usize, Vec<ArrayRef>)>> {
        self.chunks.into_iter().map(move |NumberChunk { rows, values, starts, nulls }| {
            let values = arrow::buffer::Buffer::from(Bytes::from_owner(values.uncounted()?));
            let arrays =
                self.columns.iter().zip(starts).zip(nulls).map(|((column, start), nulls)| {
                    let data = ArrayData::builder(column.data_type.clone()).len(rows).nulls(nulls);
                    let values = values.slice_with_length(start, rows * column.width);
                    Ok(make_array(data.add_buffer(values).build()?))
                });
            Ok((rows, arrays.collect::<Result<_>>()?))
        })
    }
}
