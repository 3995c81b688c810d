//! A hash table over one side of a join, and the pairs of rows that it matches.

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use super::hash::Keys;
use super::range_index::{Inequalities, RangeIndex};
use super::relation::Flow;
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, row_bytes, untyped};
use crate::task::CancelToken;

const NONE: u32 = u32::MAX;
/// Up to so many rows with one key are tried one by one, with no index of their ranges.
const SHORT_CHAIN: usize = 16;

/// When two rows match.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Condition {
    pub probe_keys: Compiled<Exprs>,
    pub build_keys: Compiled<Exprs>,
    pub nulls_match: bool,
    pub filter: Option<JoinFilter>,
    pub inequalities: Option<Inequalities>,
}

/// The part of a condition that is not an equality of keys.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct JoinFilter {
    pub predicate: Compiled<Exprs>,
    /// The columns that it reads: whether each is on the build side, and its index there.
    pub columns: Vec<(bool, usize)>,
}

impl Condition {
    pub fn swapped(mut self) -> Self {
        std::mem::swap(&mut self.probe_keys, &mut self.build_keys);
        for (on_build, _) in self.filter.iter_mut().flat_map(|filter| &mut filter.columns) {
            *on_build = !*on_build;
        }
        Self { inequalities: self.inequalities.map(Inequalities::swapped), ..self }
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
    ranges: Option<RangeIndex>,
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
        let usable = || (0..count).filter(|&row| usable.as_ref().is_none_or(|it| it.is_valid(row)));
        // From the end, so that matches come in the order of their rows.
        for row in usable().rev() {
            next[row] =
                std::mem::replace(&mut heads[hashes[row] as usize & (slots - 1)], row as u32);
        }
        let is_long = |&head: &u32| chain(&next, head).nth(SHORT_CHAIN).is_some();
        let mut ranges = None;
        if let Some(own) = condition.inequalities.as_ref().filter(|_| heads.iter().any(is_long)) {
            let encoded = own.encode(&own.build, &rows)?;
            memory.grow(RangeIndex::bytes(&encoded), "the table of a join")?;
            ranges = Some(RangeIndex::new(&own.tests, encoded, usable(), &hashes));
        }
        let sizes = row_bytes(rows.columns(), count);
        Ok(Self { rows, keys, hashes, heads, next, sizes, ranges, _memory: memory })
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
        cancel: &CancelToken,
        mut found: impl FnMut(UInt32Array, UInt32Array) -> Flow,
    ) -> Flow {
        let keys = Keys::new(condition.probe_keys.columns(batch, 0..)?)?;
        let (hashes, usable) = (keys.hashes(batch.num_rows())?, condition.usable(&keys));
        let equal = keys.equality(&self.keys)?;
        let sizes = row_bytes(batch.columns(), batch.num_rows());
        let mut flush = |pairs: &mut Vec<(u32, u32)>, matched: &mut [bool]| -> Flow {
            cancel.check()?;
            if let Some(filter) = &condition.filter {
                self.filter_pairs(batch, filter, pairs)?;
            }
            pairs.iter().for_each(|&(row, _)| matched[row as usize] = true);
            let (probe, build) = indices(pairs);
            pairs.clear();
            found(probe, build)
        };
        let ranges = match (&self.ranges, &condition.inequalities) {
            (Some(index), Some(own)) => Some((index, own.encode(&own.probe, batch)?)),
            _ => None,
        };
        let is_open = |&row: &usize| {
            usable.as_ref().is_none_or(|usable| usable.is_valid(row)) && !(once && matched[row])
        };
        let mut open: Vec<usize> = (0..hashes.len()).filter(is_open).collect();
        let (mut pairs, mut bytes, mut others) = (Vec::new(), 0, Vec::new());
        // Where one match is enough, each round tries more for the rows that still have none.
        let (mut tried, mut most) = (0, if once { 1 } else { usize::MAX });
        while !open.is_empty() {
            let mut unfinished = Vec::new();
            for &row in &open {
                others.clear();
                let mut visit = |other: u32| {
                    if self.hashes[other as usize] == hashes[row] && equal(row, other as usize) {
                        others.push(other);
                    }
                    others.len() < most
                };
                match &ranges {
                    Some((index, keys)) => {
                        index.search((keys, row, hashes[row]), &self.hashes, &mut visit)
                    }
                    None => {
                        let head = self.heads[hashes[row] as usize & (self.heads.len() - 1)];
                        chain(&self.next, head).all(visit);
                    }
                }
                if others.len() == most {
                    unfinished.push(row);
                } else if ranges.is_some() && !once {
                    others.sort_unstable();
                }
                for &other in others.iter().skip(tried) {
                    pairs.push((row as u32, other));
                    bytes += sizes[row] as usize + self.sizes[other as usize] as usize;
                    if bytes >= CHUNK_BYTES || pairs.len() == CHUNK_ROWS {
                        flush(&mut pairs, matched)?;
                        bytes = 0;
                    }
                }
            }
            flush(&mut pairs, matched)?;
            unfinished.retain(|&row| !matched[row]);
            (open, tried, most) = (unfinished, most, most.saturating_mul(8));
        }
        Ok(())
    }

    fn filter_pairs(
        &self,
        batch: &RecordBatch,
        filter: &JoinFilter,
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

/// The rows of one slot, from its first.
fn chain(next: &[u32], head: u32) -> impl Iterator<Item = u32> {
    let row = |row: u32| Some(row).filter(|&row| row != NONE);
    std::iter::successors(row(head), move |&last| row(next[last as usize]))
}

fn indices(pairs: &[(u32, u32)]) -> (UInt32Array, UInt32Array) {
    let (probe, build): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    (probe.into(), build.into())
}
