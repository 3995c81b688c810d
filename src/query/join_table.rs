//! A hash table over one side of a join, and the pairs of rows that it matches.

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;

use super::Exprs;
use super::hash::Keys;
use super::relation::untyped;
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::row_bytes;
use crate::work::{CHUNK_BYTES, CHUNK_ROWS, Work};

const NONE: u32 = u32::MAX;

/// When two rows match.
#[derive(Clone)]
pub(super) struct Condition {
    pub probe_keys: Exprs,
    pub build_keys: Exprs,
    pub nulls_match: bool,
    pub filter: Option<Filter>,
}

/// The part of a condition that is not an equality of keys.
#[derive(Clone)]
pub(super) struct Filter {
    pub predicate: Exprs,
    /// The columns that it reads: whether each is on the build side, and its index there.
    pub columns: Vec<(bool, usize)>,
}

impl Condition {
    pub fn swapped(mut self) -> Self {
        std::mem::swap(&mut self.probe_keys, &mut self.build_keys);
        for (on_build, _) in self.filter.iter_mut().flat_map(|filter| &mut filter.columns) {
            *on_build = !*on_build;
        }
        self
    }

    /// Null where a row's key can match nothing.
    fn usable(&self, keys: &Keys) -> Option<NullBuffer> {
        let nulls = keys.0.iter().filter(|_| !self.nulls_match).map(|key| key.logical_nulls());
        nulls.fold(None, |all, nulls| NullBuffer::union(all.as_ref(), nulls.as_ref()))
    }
}

pub(super) struct JoinTable {
    pub rows: RecordBatch,
    keys: Keys,
    hashes: Vec<u64>,
    /// The first row of each slot, and for each row the next in its slot.
    heads: Vec<u32>,
    next: Vec<u32>,
    sizes: Vec<u32>,
    _memory: Reservation,
}

impl JoinTable {
    pub fn new(rows: RecordBatch, mut memory: Reservation, condition: &Condition) -> Result<Self> {
        let count = rows.num_rows();
        let slots = (2 * count).next_power_of_two();
        memory.grow(slots * size_of::<u32>(), "the table of a join")?;
        let keys = Keys::new(condition.build_keys.columns(&rows, 0..)?)?;
        let (hashes, usable) = (keys.hashes(count)?, condition.usable(&keys));
        let (mut heads, mut next) = (vec![NONE; slots], vec![NONE; count]);
        // From the end, so that matches come in the order of their rows.
        for row in (0..count)
            .rev()
            .filter(|&row| usable.as_ref().is_none_or(|usable| usable.is_valid(row)))
        {
            next[row] =
                std::mem::replace(&mut heads[hashes[row] as usize & (slots - 1)], row as u32);
        }
        let sizes = row_bytes(rows.columns(), count);
        Ok(Self { rows, keys, hashes, heads, next, sizes, _memory: memory })
    }

    pub fn matches_nothing(&self) -> bool {
        self.heads.iter().all(|&head| head == NONE)
    }

    /// Gives `found` the matching pairs of probe and build rows, about a chunk's worth at a time,
    /// and sets `matched` for their probe rows. With `once`, one match for each is enough.
    pub fn probe(
        &self,
        batch: &RecordBatch,
        condition: &Condition,
        once: bool,
        matched: &mut [bool],
        work: &Work,
        mut found: impl FnMut(UInt32Array, UInt32Array) -> Result<()>,
    ) -> Result<()> {
        let keys = Keys::new(condition.probe_keys.columns(batch, 0..)?)?;
        let (hashes, usable) = (keys.hashes(batch.num_rows())?, condition.usable(&keys));
        let equal = keys.equality(&self.keys)?;
        let sizes = row_bytes(batch.columns(), batch.num_rows());
        let mut flush = |pairs: &mut Vec<(u32, u32)>, matched: &mut [bool]| {
            work.check()?;
            if let Some(filter) = &condition.filter {
                self.filter_pairs(batch, filter, pairs)?;
            }
            pairs.iter().for_each(|&(row, _)| matched[row as usize] = true);
            let (probe, build) = indices(pairs);
            pairs.clear();
            found(probe, build)
        };
        let (mut pairs, mut bytes) = (Vec::new(), 0);
        for (row, &hash) in hashes.iter().enumerate() {
            if usable.as_ref().is_some_and(|usable| usable.is_null(row)) {
                continue;
            }
            let mut other = self.heads[hash as usize & (self.heads.len() - 1)];
            while other != NONE && !(once && matched[row]) {
                if self.hashes[other as usize] == hash && equal(row, other as usize) {
                    matched[row] |= condition.filter.is_none();
                    pairs.push((row as u32, other));
                    bytes += sizes[row] as usize + self.sizes[other as usize] as usize;
                    if bytes >= CHUNK_BYTES || pairs.len() == CHUNK_ROWS {
                        flush(&mut pairs, matched)?;
                        bytes = 0;
                    }
                }
                other = self.next[other as usize];
            }
        }
        flush(&mut pairs, matched)
    }

    fn filter_pairs(
        &self,
        batch: &RecordBatch,
        filter: &Filter,
        pairs: &mut Vec<(u32, u32)>,
    ) -> Result<()> {
        let (probe, build) = indices(pairs);
        let column = |&(on_build, column): &(bool, usize)| match on_build {
            true => take(self.rows.column(column), &build, None),
            false => take(batch.column(column), &probe, None),
        };
        let columns = filter.columns.iter().map(column).collect::<Result<Vec<ArrayRef>, _>>()?;
        let passes = filter.predicate.columns(&untyped(columns, pairs.len())?, 0..)?;
        let passes = cast(&passes[0], &DataType::Boolean)?;
        let mut passes = passes.as_boolean().iter();
        pairs.retain(|_| passes.next() == Some(Some(true)));
        Ok(())
    }
}

fn indices(pairs: &[(u32, u32)]) -> (UInt32Array, UInt32Array) {
    let (probe, build): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    (probe.into(), build.into())
}
