//! One side of an as-of join, loaded: each key's rows in order of time.

use std::ops::Range;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use super::groups::sort_by_group;
use super::hash::Keys;
use super::merge::prefix;
use super::range_index::{Encoded, Inequalities};
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::row_bytes;

const NONE: u32 = u32::MAX;
const WHAT: &str = "the table of an as-of join";

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct AsOfCondition {
    pub probe_keys: Compiled<Exprs>,
    pub build_keys: Compiled<Exprs>,
    /// For each key.
    pub nulls_match: Vec<bool>,
    /// Of one test. The match is the last row that passes it.
    pub time: Inequalities,
}

/// What a row is matched by.
struct AsOfKeys {
    keys: Keys,
    hashes: Vec<u64>,
    times: Encoded,
    usable: Option<NullBuffer>,
}

impl AsOfKeys {
    fn new(condition: &AsOfCondition, is_build: bool, rows: &RecordBatch) -> Result<Self> {
        let AsOfCondition { probe_keys, build_keys, nulls_match, time } = condition;
        let (keys, times) =
            if is_build { (build_keys, &time.build) } else { (probe_keys, &time.probe) };
        let keys = Keys::new(keys.columns(rows, 0..)?)?;
        let nulls =
            keys.0.iter().zip(nulls_match).filter(|it| !it.1).map(|it| it.0.logical_nulls());
        let usable = nulls.fold(None, |all, nulls| NullBuffer::union(all.as_ref(), nulls.as_ref()));
        Ok(Self {
            hashes: keys.hashes(rows.num_rows())?,
            times: time.encode(times, rows)?,
            keys,
            usable,
        })
    }

    fn is_usable(&self, row: usize) -> bool {
        self.times.is_usable(row) && self.usable.as_ref().is_none_or(|usable| usable.is_valid(row))
    }
}

pub(super) struct AsOfTable {
    pub rows: RecordBatch,
    pub sizes: Vec<u32>,
    pub largest_size: usize,
    own: AsOfKeys,
    /// By open addressing, the number of each distinct key.
    slots: Vec<u32>,
    /// The hash and the first row of each of those.
    firsts: Vec<(u64, u32)>,
    /// Where each one's rows are in `order`.
    bounds: Vec<u32>,
    order: Vec<u32>,
    /// The start of each time in that order, which for most types is all of it.
    starts: Vec<u128>,
    _memory: Reservation,
}

impl AsOfTable {
    pub fn new(
        rows: RecordBatch,
        mut memory: Reservation,
        condition: &AsOfCondition,
    ) -> Result<Self> {
        let count = rows.num_rows();
        let own = AsOfKeys::new(condition, true, &rows)?;
        let mut slots = vec![NONE; (2 * count).next_power_of_two()];
        memory.grow(size_of_val(&slots[..]) + own.times.bytes() + 40 * count, WHAT)?;
        let (equal, mut firsts) = (own.keys.equality(&own.keys)?, Vec::new());
        let groups = (0..count).map(|row| {
            if !own.is_usable(row) {
                return NONE;
            }
            let slot = slot_of(&slots, &firsts, own.hashes[row], |first| equal(row, first));
            if slots[slot] == NONE {
                slots[slot] = firsts.len() as u32;
                firsts.push((own.hashes[row], row as u32));
            }
            slots[slot]
        });
        let groups: Vec<_> = groups.collect();
        // Rows that can match nothing go into one more group, which no slot names.
        let groups = groups.iter().map(|&group| (group as usize).min(firsts.len()));
        let (mut order, bounds) = sort_by_group(groups, firsts.len() + 1);
        let time = |row: u32| own.times.key(0, row as usize);
        let mut entries: Vec<_> = order.iter().map(|&row| (prefix(time(row)), row)).collect();
        for group in bounds.windows(2) {
            entries[group[0] as usize..group[1] as usize].sort_unstable_by(|a, b| {
                a.0.cmp(&b.0).then_with(|| time(a.1).cmp(time(b.1))).then(a.1.cmp(&b.1))
            });
        }
        order.iter_mut().zip(&entries).for_each(|(row, entry)| *row = entry.1);
        let (starts, sizes) =
            (entries.iter().map(|it| it.0).collect(), row_bytes(rows.columns(), count));
        let largest_size = sizes.iter().max().map_or(0, |&size| size as usize);
        Ok(Self {
            rows,
            sizes,
            largest_size,
            own,
            slots,
            firsts,
            bounds,
            order,
            starts,
            _memory: memory,
        })
    }

    /// The row that each of `batch` matches, or null.
    pub fn matches(&self, batch: &RecordBatch, condition: &AsOfCondition) -> Result<UInt32Array> {
        let probe = AsOfKeys::new(condition, false, batch)?;
        let (equal, test) = (probe.keys.equality(&self.own.keys)?, condition.time.tests[0]);
        let is_exact = probe.keys.have_distinct_hashes() && self.own.keys.have_distinct_hashes();
        // Each step is a loop of its own, so that its reads of memory overlap.
        let groups = probe.hashes.iter().enumerate().map(|(row, &hash)| {
            let is_key = |first| is_exact || equal(row, first);
            self.slots[slot_of(&self.slots, &self.firsts, hash, is_key)]
        });
        let groups: Vec<_> = groups.collect();
        let spans = (0..).zip(groups).map(|(row, group)| match group as usize {
            at if group != NONE && probe.is_usable(row) => self.bounds[at]..self.bounds[at + 1],
            _ => 0..0,
        });
        let spans: Vec<_> = spans.collect();
        let starts: Vec<_> = (0..spans.len()).map(|row| prefix(probe.times.key(0, row))).collect();
        let found = self.lower_bounds(&spans, &starts);
        let matched = (0..spans.len()).map(|row| {
            let (mut at, first, end) = (found[row], spans[row].start, spans[row].end as usize);
            if at < end && self.starts[at] == starts[row] {
                let time = probe.times.key(0, row);
                let passes =
                    |&other: &u32| test.passes(self.own.times.key(0, other as usize), time);
                at += self.order[at..end].partition_point(passes);
            }
            (at > first as usize).then(|| self.order[at - 1])
        });
        Ok(matched.collect())
    }

    /// For each span, the first place in it whose time does not start below the one `wanted`.
    fn lower_bounds(&self, spans: &[Range<u32>], wanted: &[u128]) -> Vec<usize> {
        /// So many binary searches go in step, since each waits for memory at every turn.
        const TOGETHER: usize = 32;
        let (mut found, mut left): (Vec<_>, Vec<_>) =
            spans.iter().map(|span| (span.start as usize, span.len())).unzip();
        let chunks = found.chunks_mut(TOGETHER).zip(left.chunks_mut(TOGETHER));
        for ((found, left), wanted) in chunks.zip(wanted.chunks(TOGETHER)) {
            while left.iter().any(|&left| left > 0) {
                for ((at, left), wanted) in found.iter_mut().zip(&mut *left).zip(wanted) {
                    let middle = self.starts[(*at + *left / 2).min(self.starts.len() - 1)];
                    *at += usize::from(middle < *wanted) * left.div_ceil(2);
                    *left /= 2;
                }
            }
        }
        found
    }
}

/// The slot that has this key, or the empty one where it belongs.
#[inline]
fn slot_of(
    slots: &[u32],
    firsts: &[(u64, u32)],
    hash: u64,
    is_key: impl Fn(usize) -> bool,
) -> usize {
    let mut slot = hash as usize & (slots.len() - 1);
    while let Some(&(own, first)) = firsts.get(slots[slot] as usize)
        && !(own == hash && is_key(first as usize))
    {
        slot = (slot + 1) & (slots.len() - 1);
    }
    slot
}
