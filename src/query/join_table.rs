//! A hash table over one side of a join, and the pairs of rows that it matches.

use std::hint::select_unpredictable;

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
    /// Eight bits for each slot, of which each row sets one. It tells most keys that are not here.
    filter: Vec<u8>,
    /// No two rows that can match have one hash.
    is_unique: bool,
    sizes: Vec<u32>,
    ranges: Option<RangeIndex>,
    _memory: Reservation,
}

impl JoinTable {
    pub fn new(rows: RecordBatch, mut memory: Reservation, condition: &Condition) -> Result<Self> {
        let count = rows.num_rows();
        let slots = (2 * count).next_power_of_two();
        memory.grow(slots * (size_of::<u32>() + 1), "the table of a join")?;
        let keys = Keys::new(condition.build_keys.columns(&rows, 0..)?)?;
        let (hashes, usable) = (keys.hashes(count)?, condition.usable(&keys));
        let (mut heads, mut next) = (vec![NONE; slots], vec![NONE; count]);
        let usable = || (0..count).filter(|&row| usable.as_ref().is_none_or(|it| it.is_valid(row)));
        let (mut filter, mut is_unique) = (vec![0; slots], true);
        // From the end, so that matches come in the order of their rows.
        for row in usable().rev() {
            let (hash, slot) = (hashes[row], hashes[row] as usize & (slots - 1));
            if is_unique && filter[slot] & filter_bit(hash) != 0 {
                is_unique = chain(&next, heads[slot]).all(|other| hashes[other as usize] != hash);
            }
            filter[slot] |= filter_bit(hash);
            next[row] = std::mem::replace(&mut heads[slot], row as u32);
        }
        let is_long = |&head: &u32| chain(&next, head).nth(SHORT_CHAIN).is_some();
        let mut ranges = None;
        if let Some(own) = condition.inequalities.as_ref().filter(|_| heads.iter().any(is_long)) {
            let encoded = own.encode(&own.build, &rows)?;
            memory.grow(RangeIndex::bytes(&encoded), "the table of a join")?;
            ranges = Some(RangeIndex::new(&own.tests, encoded, usable(), &hashes));
        }
        let sizes = row_bytes(rows.columns(), count);
        Ok(Self {
            rows,
            keys,
            hashes,
            heads,
            next,
            filter,
            is_unique,
            sizes,
            ranges,
            _memory: memory,
        })
    }

    pub fn matches_nothing(&self) -> bool {
        self.heads.iter().all(|&head| head == NONE)
    }

    /// For each of `hashes`, the first row that has it, or [`NONE`].
    ///
    /// All go down their chains in step. No branch depends on what is read, so that the cache
    /// misses overlap, and a key that is not here costs no misprediction.
    fn first_rows(&self, hashes: &[u64]) -> Vec<u32> {
        let (mask, mut firsts) = (self.heads.len() - 1, vec![NONE; hashes.len()]);
        let (mut open, mut count) = (vec![(0, NONE); hashes.len()], 0);
        for (row, &hash) in (0u32..).zip(hashes) {
            open[count].0 = row;
            count += usize::from(self.filter[hash as usize & mask] & filter_bit(hash) != 0);
        }
        for (row, other) in &mut open[..count] {
            *other = self.heads[hashes[*row as usize] as usize & mask];
        }
        while count > 0 {
            for place in 0..std::mem::take(&mut count) {
                let (row, other) = open[place];
                let is_same = self.hashes[other as usize] == hashes[row as usize];
                firsts[row as usize] = select_unpredictable(is_same, other, NONE);
                let next = self.next[other as usize];
                open[count] = (row, next);
                count += usize::from(!is_same & (next != NONE));
            }
        }
        firsts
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
        let is_exact = keys.have_distinct_hashes() && self.keys.have_distinct_hashes();
        let compare = keys.equality(&self.keys)?;
        let equal = |row: usize, other: u32| is_exact || compare(row, other as usize);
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
        let firsts = if ranges.is_none() { self.first_rows(&hashes) } else { Vec::new() };
        let (mut open, mut count) = (vec![0; hashes.len()], 0);
        for (row, &is_matched) in matched.iter().enumerate() {
            open[count] = row;
            let is_usable = usable.as_ref().is_none_or(|usable| usable.is_valid(row));
            let may_match = firsts.get(row).is_none_or(|&first| first != NONE);
            count += usize::from(is_usable & may_match & !(once & is_matched));
        }
        open.truncate(count);
        let (mut pairs, mut bytes, mut others) = (Vec::with_capacity(count), 0, Vec::new());
        // Says whether the pairs are now to be given.
        let mut add = |row: usize, other: u32, pairs: &mut Vec<_>| {
            pairs.push((row as u32, other));
            bytes += sizes[row] as usize + self.sizes[other as usize] as usize;
            let is_full = bytes >= CHUNK_BYTES || pairs.len() == CHUNK_ROWS;
            bytes *= usize::from(!is_full);
            is_full
        };
        if self.is_unique && ranges.is_none() {
            for row in open.into_iter().filter(|&row| equal(row, firsts[row])) {
                if add(row, firsts[row], &mut pairs) {
                    flush(&mut pairs, matched)?;
                }
            }
            return flush(&mut pairs, matched);
        }
        // Where one match is enough, each round tries more for the rows that still have none.
        let (mut tried, mut most) = (0, if once { 1 } else { usize::MAX });
        while !open.is_empty() {
            let mut unfinished = Vec::new();
            for &row in &open {
                others.clear();
                let mut visit = |other: u32| {
                    if self.hashes[other as usize] == hashes[row] && equal(row, other) {
                        others.push(other);
                    }
                    others.len() < most
                };
                match &ranges {
                    Some((index, keys)) => {
                        index.search((keys, row, hashes[row]), &self.hashes, &mut visit)
                    }
                    None => _ = chain(&self.next, firsts[row]).all(visit),
                }
                if others.len() == most {
                    unfinished.push(row);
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

fn filter_bit(hash: u64) -> u8 {
    1 << (hash >> 61)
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
