//! A table over one side of a join, and the pairs of rows that it matches.

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use super::hash::Keys;
use super::join_index::{JoinIndex, NONE, usable_rows};
use super::range_index::{Inequalities, RangeIndex};
use super::relation::Flow;
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, row_bytes, untyped};
use crate::task::CancelToken;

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
    index: JoinIndex,
    /// The bytes of each row, or only of the first if all have the same.
    sizes: Vec<u32>,
    ranges: Option<RangeIndex>,
    _memory: Reservation,
}

impl JoinTable {
    pub fn new(rows: RecordBatch, mut memory: Reservation, condition: &Condition) -> Result<Self> {
        let (count, keys) =
            (rows.num_rows(), Keys::new(condition.build_keys.columns(&rows, 0..)?)?);
        let usable = condition.usable(&keys);
        let by_rank = match condition.inequalities {
            None => JoinIndex::by_rank(&keys, usable.as_ref(), &mut memory)?,
            Some(_) => None,
        };
        let index = by_rank
            .map_or_else(|| JoinIndex::by_hash(&keys, count, usable.as_ref(), &mut memory), Ok)?;
        let mut ranges = None;
        if let (Some(own), Some(hashes)) = (&condition.inequalities, index.hashes())
            && index.has_chain_over(SHORT_CHAIN)
        {
            let encoded = own.encode(&own.build, &rows)?;
            memory.grow(RangeIndex::bytes(&encoded), "the table of a join")?;
            let usable = usable_rows(count, usable.as_ref());
            ranges = Some(RangeIndex::new(&own.tests, encoded, usable, hashes));
        }
        let mut sizes = row_bytes(rows.columns(), count);
        if sizes.windows(2).all(|pair| pair[0] == pair[1]) {
            sizes = sizes[..count.min(1)].to_vec();
        }
        Ok(Self { rows, keys, index, sizes, ranges, _memory: memory })
    }

    pub fn matches_nothing(&self) -> bool {
        self.index.is_empty()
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
        let (own_hashes, compare) = (self.index.hashes(), keys.equality(&self.keys)?);
        let hashes = own_hashes.map(|_| keys.hashes(batch.num_rows())).transpose()?;
        let hashes = hashes.unwrap_or_default();
        let is_exact =
            own_hashes.is_none() || keys.have_distinct_hashes() && self.keys.have_distinct_hashes();
        let equal = |row: u32, other: u32| is_exact || compare(row as usize, other as usize);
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
        let mut open = match ranges {
            None => self.index.candidates(&keys, &hashes),
            Some(_) => (0..batch.num_rows() as u32).map(|row| (row, NONE)).collect(),
        };
        if let Some(usable) = condition.usable(&keys) {
            open.retain(|&(row, _)| usable.is_valid(row as usize));
        }
        if once {
            open.retain(|&(row, _)| !matched[row as usize]);
        }
        let (mut pairs, mut bytes, mut others) = (Vec::with_capacity(open.len()), 0, Vec::new());
        // Says whether the pairs are now to be given.
        let mut add = |row: u32, other: u32, pairs: &mut Vec<_>| {
            pairs.push((row, other));
            let own = self.sizes[(other as usize).min(self.sizes.len() - 1)];
            bytes += sizes[row as usize] as usize + own as usize;
            let is_full = bytes >= CHUNK_BYTES || pairs.len() == CHUNK_ROWS;
            bytes *= usize::from(!is_full);
            is_full
        };
        if self.index.is_unique && ranges.is_none() {
            for (row, first) in open.into_iter().filter(|&(row, first)| equal(row, first)) {
                if add(row, first, &mut pairs) {
                    flush(&mut pairs, matched)?;
                }
            }
            return flush(&mut pairs, matched);
        }
        // Where one match is enough, each round tries more for the rows that still have none.
        let (mut tried, mut most) = (0, if once { 1 } else { usize::MAX });
        while !open.is_empty() {
            let mut unfinished = Vec::new();
            for &(row, first) in &open {
                others.clear();
                let mut visit = |other: u32| {
                    let is_like = |own: &[u64]| own[other as usize] == hashes[row as usize];
                    if own_hashes.is_none_or(is_like) && equal(row, other) {
                        others.push(other);
                    }
                    others.len() < most
                };
                match &ranges {
                    Some((index, keys)) => {
                        let probe = (keys, row as usize, hashes[row as usize]);
                        index.search(probe, own_hashes.unwrap_or_default(), &mut visit)
                    }
                    None => _ = self.index.rows_from(first).all(visit),
                }
                if others.len() == most {
                    unfinished.push((row, first));
                } else if ranges.is_some() && !once {
                    others.sort_unstable();
                }
                for &other in others.iter().skip(tried) {
                    if add(row, other, &mut pairs) {
                        flush(&mut pairs, matched)?;
                    }
                }
            }
            flush(&mut pairs, matched)?;
            unfinished.retain(|&(row, _)| !matched[row as usize]);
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

fn indices(pairs: &[(u32, u32)]) -> (UInt32Array, UInt32Array) {
    let (probe, build): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    (probe.into(), build.into())
}
