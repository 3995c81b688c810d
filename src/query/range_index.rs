//! Finds the rows of a join's build side that pass one or two inequalities, in time that follows
//! their number.
//!
//! Each inequality is turned so that it says: the build side's key comes before the probe side's.
//! Sorting by the first makes its matches a prefix, and a tree of minima finds the second's in
//! that.

use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::buffer::NullBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, Rows, SortField};
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use super::hash::Keys;
use crate::error::Result;
use crate::rows::plain_type;

/// The rows under a leaf of the tree.
const LEAF_ROWS: usize = 8;

/// Inequalities that a join's condition implies. The condition itself is still tested.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Inequalities {
    pub probe: Compiled<Exprs>,
    pub build: Compiled<Exprs>,
    pub tests: Vec<Test>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Test {
    /// Whether the build side's key must be the greater.
    pub descending: bool,
    pub or_equal: bool,
}

impl Test {
    /// For encoded keys.
    pub fn passes(self, build: &[u8], probe: &[u8]) -> bool {
        if self.or_equal { build <= probe } else { build < probe }
    }
}

/// One side's keys, as bytes that sort in each test's order.
pub(super) struct Encoded {
    keys: Vec<Rows>,
    /// Null where a key is, so that the row can match nothing.
    usable: Option<NullBuffer>,
}

impl Encoded {
    pub fn key(&self, test: usize, row: usize) -> &[u8] {
        self.keys[test].row(row).data()
    }

    pub fn bytes(&self) -> usize {
        self.keys.iter().map(Rows::size).sum()
    }

    pub fn is_usable(&self, row: usize) -> bool {
        self.usable.as_ref().is_none_or(|usable| usable.is_valid(row))
    }
}

impl Inequalities {
    pub fn swapped(mut self) -> Self {
        std::mem::swap(&mut self.probe, &mut self.build);
        self.tests.iter_mut().for_each(|test| test.descending = !test.descending);
        self
    }

    pub fn sort_field(&self, test: usize) -> Result<(DataType, SortOptions)> {
        let options = SortOptions { descending: self.tests[test].descending, nulls_first: false };
        Ok((plain_type(self.build.schema.field(test).data_type())?, options))
    }

    /// `side` is `probe` or `build`.
    pub fn encode(&self, side: &Exprs, batch: &RecordBatch) -> Result<Encoded> {
        let (mut keys, mut usable) = (Vec::new(), None);
        for (test, column) in Keys::new(side.columns(batch, 0..)?)?.0.into_iter().enumerate() {
            let (data_type, options) = self.sort_field(test)?;
            usable = NullBuffer::union(usable.as_ref(), column.logical_nulls().as_ref());
            let converter =
                RowConverter::new(vec![SortField::new_with_options(data_type, options)])?;
            keys.push(converter.convert_columns(&[column])?);
        }
        Ok(Encoded { keys, usable })
    }
}

pub(super) struct RangeIndex {
    tests: Vec<Test>,
    keys: Encoded,
    /// The rows that can match, by the hash of their equality keys and then by the first test's
    /// key.
    order: Vec<u32>,
    /// For each node, from 1, the row under it whose last key is least.
    tree: Vec<u32>,
}

impl RangeIndex {
    /// About what [`Self::new`] takes for `keys`, beside them.
    pub fn bytes(keys: &Encoded) -> usize {
        keys.bytes() + 6 * keys.keys[0].num_rows()
    }

    pub fn new(
        tests: &[Test],
        keys: Encoded,
        rows: impl Iterator<Item = usize>,
        hashes: &[u64],
    ) -> Self {
        let mut order: Vec<_> =
            rows.filter(|&row| keys.is_usable(row)).map(|row| row as u32).collect();
        order.sort_unstable_by_key(|&row| (hashes[row as usize], keys.key(0, row as usize)));
        let last_key = |row: &u32| keys.key(tests.len() - 1, *row as usize);
        let leaves = order.len().div_ceil(LEAF_ROWS).next_power_of_two();
        let mut tree = vec![order.last().copied().unwrap_or(0); 2 * leaves];
        for (leaf, rows) in tree[leaves..].iter_mut().zip(order.chunks(LEAF_ROWS)) {
            *leaf = rows.iter().copied().min_by_key(last_key).unwrap_or(0);
        }
        for node in (1..leaves).rev() {
            tree[node] = std::cmp::min_by_key(tree[2 * node], tree[2 * node + 1], last_key);
        }
        Self { tests: tests.into(), keys, order, tree }
    }

    /// Shows `visit` the rows that have `hash` and pass the tests with `row` of `probe`, for as
    /// long as it gives true.
    pub fn search(
        &self,
        (probe, row, hash): (&Encoded, usize, u64),
        hashes: &[u64],
        visit: &mut dyn FnMut(u32) -> bool,
    ) {
        if !probe.is_usable(row) {
            return;
        }
        let passes = |test: usize, other: u32| {
            self.tests[test].passes(self.keys.key(test, other as usize), probe.key(test, row))
        };
        let start = self.order.partition_point(|&other| hashes[other as usize] < hash);
        let count = self.order[start..]
            .partition_point(|&other| hashes[other as usize] == hash && passes(0, other));
        let last = |other| passes(self.tests.len() - 1, other);
        let all = 0..self.tree.len() / 2 * LEAF_ROWS;
        self.descend(1, all, &(start..start + count), &last, visit);
    }

    /// `node` lies over `places` of the order. Tells whether to go on.
    fn descend(
        &self,
        node: usize,
        places: Range<usize>,
        wanted: &Range<usize>,
        passes: &impl Fn(u32) -> bool,
        visit: &mut dyn FnMut(u32) -> bool,
    ) -> bool {
        let own = places.start.max(wanted.start)..places.end.min(wanted.end);
        if own.is_empty() || !passes(self.tree[node]) {
            return true;
        }
        if places.len() == LEAF_ROWS {
            return self.order[own].iter().all(|&row| !passes(row) || visit(row));
        }
        let middle = places.start.midpoint(places.end);
        self.descend(2 * node, places.start..middle, wanted, passes, visit)
            && self.descend(2 * node + 1, middle..places.end, wanted, passes, visit)
    }
}
