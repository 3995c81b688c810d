//! Rows gathered in memory until they make a run.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::row::Rows;

use super::codec::{Codec, RowEncoder};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Kind, Pool, Reservation};

/// A row's footprint is its bytes and this, for the indexes that permute, sort or hash it.
pub(crate) const ROW_OVERHEAD_BYTES: usize = 16;
const MAX_ROW_BYTES: usize = 1 << 30;

/// Holds rows up to a footprint. Where it fills depends on the rows alone, not on how they arrive.
pub(crate) struct Arena {
    codec: Arc<Codec>,
    pool: Arc<Pool>,
    kind: Kind,
    max_footprint: usize,
    fixed_bytes: Option<usize>,
    buffer: Option<Buffer>,
    /// Row `i` lies between bounds `i` and `i + 1`.
    bounds: Vec<u32>,
    indexes: Reservation,
}

impl Arena {
    pub fn new(codec: &Arc<Codec>, kind: Kind, max_footprint: usize, pool: &Arc<Pool>) -> Self {
        Self {
            codec: Arc::clone(codec),
            pool: Arc::clone(pool),
            kind,
            max_footprint,
            fixed_bytes: codec.fixed_bytes(),
            buffer: None,
            bounds: vec![0],
            indexes: pool.nothing(kind),
        }
    }

    pub fn rows(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn bytes(&self) -> usize {
        self.bounds[self.rows()] as usize
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &[u8] {
        let bytes = self.buffer.as_deref().unwrap_or_default();
        &bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    /// Rows that lie end to end.
    #[inline(always)]
    pub fn stretch(&self, rows: &Range<u32>) -> &[u8] {
        let bytes = self.buffer.as_deref().unwrap_or_default();
        &bytes[self.bounds[rows.start as usize] as usize..self.bounds[rows.end as usize] as usize]
    }

    pub fn in_order<'a>(&'a self, order: &'a [u32]) -> InOrder<'a> {
        let first = self.bounds.get(1).copied().unwrap_or(0);
        let are_alike = self.fixed_bytes.is_some()
            || self.bounds.windows(2).all(|pair| pair[1] - pair[0] == first);
        InOrder {
            bytes: self.buffer.as_deref().unwrap_or_default(),
            bounds: &self.bounds,
            order,
            common_bytes: are_alike.then_some(first as usize),
        }
    }

    /// The numbers of the rows, in the order they came.
    pub fn order(&self) -> Vec<u32> {
        (0..self.rows() as u32).collect()
    }

    pub fn clear(&mut self) {
        self.bounds.truncate(1);
    }

    /// Adds the rows of `batch`. Whenever the next does not fit, `full` gets the arena, which is
    /// then cleared.
    pub fn extend(
        &mut self,
        batch: &RecordBatch,
        keys: Option<&Rows>,
        mut full: impl FnMut(&Self) -> Result<()>,
    ) -> Result<()> {
        let codec = Arc::clone(&self.codec);
        let encoder = codec.encoder(batch, keys)?;
        let mut next = 0;
        while next < batch.num_rows() {
            let (first, first_bound) = (next, self.rows());
            next = self.admit_from(&encoder, first..batch.num_rows())?;
            let bounds = &self.bounds[first_bound..];
            encoder.write(first, bounds, bounds, self.buffer.as_deref_mut().unwrap_or_default());
            if next < batch.num_rows() {
                full(self)?;
                self.clear();
            }
        }
        Ok(())
    }

    /// Adds as many rows of `batch` from `first` on as fit, and says how many. `order` is told that
    /// number, and gives the order to put them in, counted from `first`, unless they keep their own.
    pub fn extend_in_order(
        &mut self,
        batch: &RecordBatch,
        first: usize,
        order: impl FnOnce(usize) -> Option<Vec<u32>>,
    ) -> Result<usize> {
        let (codec, first_bound) = (Arc::clone(&self.codec), self.rows());
        let encoder = codec.encoder(batch, None)?;
        let count = self.admit_from(&encoder, first..batch.num_rows())? - first;
        let out = self.buffer.as_deref_mut().unwrap_or_default();
        let new_bounds = &mut self.bounds[first_bound..];
        let (bounds, mut starts) = (new_bounds.to_vec(), new_bounds.to_vec());
        if let Some(order) = order(count) {
            // Writing in order brings it into the cache far sooner than scattered writes would.
            out[bounds[0] as usize..bounds[count] as usize].fill(0);
            let mut end = bounds[0];
            for (&row, bound) in order.iter().zip(&mut new_bounds[1..]) {
                starts[row as usize] = end;
                end += bounds[row as usize + 1] - bounds[row as usize];
                *bound = end;
            }
        }
        encoder.write(first, &bounds, &starts, out);
        Ok(count)
    }

    /// Makes room for as many of `rows` as fit, and gives the first that does not.
    fn admit_from(&mut self, encoder: &RowEncoder, rows: Range<usize>) -> Result<usize> {
        let mut next = rows.start;
        while next < rows.end && self.admit(encoder.size(next))? {
            next += 1 + self.admit_alike(rows.end - next - 1)?;
        }
        Ok(next)
    }

    /// Adds a row that is already encoded, if it fits. An empty arena takes any row.
    pub fn push(&mut self, row: &[u8]) -> Result<bool> {
        let start = self.bytes();
        let fits = self.admit(row.len())?;
        if let Some(buffer) = self.buffer.as_mut().filter(|_| fits) {
            buffer[start..][..row.len()].copy_from_slice(row);
        }
        Ok(fits)
    }

    #[inline]
    fn admit(&mut self, size: usize) -> Result<bool> {
        let (rows, end) = (self.rows(), self.bytes() + size);
        if rows == 0 {
            self.make_room(size)?;
        } else if end + (rows + 1) * ROW_OVERHEAD_BYTES > self.max_footprint {
            return Ok(false);
        }
        if rows % 4096 == 0 {
            self.indexes.cover((rows + 4096) * ROW_OVERHEAD_BYTES, "the index of a run of rows")?;
        }
        self.bounds.push(end as u32);
        Ok(true)
    }

    /// Admits as many as fit of `wanted` more rows at once, if all rows have one size.
    fn admit_alike(&mut self, wanted: usize) -> Result<usize> {
        let Some(len) = self.fixed_bytes else { return Ok(0) };
        let rows = self.rows();
        let more =
            wanted.min((self.max_footprint / (len + ROW_OVERHEAD_BYTES)).saturating_sub(rows));
        self.indexes.cover((rows + more) * ROW_OVERHEAD_BYTES, "the index of a run of rows")?;
        self.bounds.extend((rows + 1..=rows + more).map(|row| (row * len) as u32));
        Ok(more)
    }

    fn make_room(&mut self, size: usize) -> Result<()> {
        if size > MAX_ROW_BYTES {
            return Err(Error::data("a row is over the limit of 1 GiB")
                .with_help("split it into several rows, or shorten its lists with a slice"));
        }
        let wanted = size.max(self.max_footprint);
        if self.buffer.as_ref().is_none_or(|buffer| buffer.len() != wanted) {
            self.buffer = None;
            let what = if size > self.max_footprint { "one row" } else { "a run of rows" };
            self.buffer = Some(Buffer::new(&self.pool, self.kind, wanted, what)?);
        }
        Ok(())
    }
}

/// An arena's rows in another order.
#[derive(Clone, Copy)]
pub(crate) struct InOrder<'a> {
    bytes: &'a [u8],
    bounds: &'a [u32],
    order: &'a [u32],
    /// The size of every row, if they have one. Not looking at the bounds saves a miss of the
    /// cache.
    common_bytes: Option<usize>,
}

impl<'a> InOrder<'a> {
    #[inline(always)]
    pub fn row(&self, place: usize) -> &'a [u8] {
        let index = self.order[place] as usize;
        match self.common_bytes {
            Some(len) => &self.bytes[index * len..][..len],
            None => &self.bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize],
        }
    }
}
