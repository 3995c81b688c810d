//! Sorted runs, and merging them.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::rows::{Codec, LoadedRows, Run, sent};
use crate::task::TaskContext;

/// The first bytes of a key. They are kept for each block, and cut the result into partitions.
type Prefix = u128;

pub(super) type PrefixRange = (Bound<Prefix>, Bound<Prefix>);

#[inline]
pub(super) fn prefix(key: &[u8]) -> Prefix {
    match (key.first_chunk(), key.first_chunk(), key.last_chunk()) {
        (Some(bytes), ..) => Prefix::from_be_bytes(*bytes),
        // Where the two overlap they have the same bytes.
        (_, Some(&first), Some(&last)) => {
            let [first, last] = [first, last].map(|it| Prefix::from(u64::from_be_bytes(it)));
            first << 64 | last << (8 * (16 - key.len()))
        }
        _ => key
            .iter()
            .zip((0..16).rev())
            .map(|(&byte, place)| Prefix::from(byte) << (8 * place))
            .sum(),
    }
}

#[derive(Deserialize, Serialize)]
pub(super) struct SortedRun {
    #[serde(with = "sent::run")]
    pub run: Arc<Run>,
    pub firsts: Vec<Prefix>,
    pub last: Prefix,
    #[serde(skip)]
    _firsts: Option<Reservation>,
}

impl SortedRun {
    pub fn new(
        run: Arc<Run>,
        firsts: Vec<Prefix>,
        last: Prefix,
        context: &TaskContext,
    ) -> Result<Self> {
        let memory =
            context.pool.reserve(Kind::Query, size_of_val(&firsts[..]), "the index of a sort")?;
        Ok(Self { run, firsts, last, _firsts: Some(memory) })
    }
}

/// Runs that, one after another, are in order.
pub(super) type Chain = Vec<SortedRun>;

/// Gives `take` the rows of `chains` whose keys are in `range`. Ties go to the earlier chain.
pub(super) fn merge_chains<E: From<Error>>(
    chains: &[Chain],
    range: PrefixRange,
    codec: &Arc<Codec>,
    context: &TaskContext,
    mut take: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let low = if let Bound::Included(low) = range.0 { low } else { 0 };
    let below_end = |prefix: &Prefix| (Bound::Unbounded, range.1).contains(prefix);
    let mut heap = BinaryHeap::new();
    for (rank, chain) in chains.iter().enumerate() {
        let mut blocks =
            Box::new(chain.iter().filter(move |each| each.last >= low).flat_map(move |each| {
                let first = each.firsts.partition_point(|&first| first < low).saturating_sub(1);
                (first..each.firsts.partition_point(below_end))
                    .map(|block| (&*each.run, block..block + 1))
            }));
        if let Some(span) = blocks.next() {
            let loaded = LoadedRows::read(codec, &[span], Kind::Query, "a sort", context)?;
            let prefix = prefix(Codec::key(loaded.row_at(loaded.starts[0])));
            heap.push(Box::new(MergeCursor { prefix, loaded, index: 0, rank, blocks }));
        }
    }
    while let Some(mut cursor) = heap.peek_mut() {
        if !below_end(&cursor.prefix) {
            break;
        }
        if cursor.prefix >= low {
            take(cursor.row())?;
        }
        cursor.index += 1;
        if cursor.index == cursor.loaded.starts.len() {
            let Some(span) = cursor.blocks.next() else {
                // Popping compares the cursors that stay, never this one.
                PeekMut::pop(cursor);
                continue;
            };
            cursor.loaded = LoadedRows::read(codec, &[span], Kind::Query, "a sort", context)?;
            cursor.index = 0;
        }
        cursor.prefix = prefix(Codec::key(cursor.row()));
    }
    Ok(())
}

struct MergeCursor<'a> {
    prefix: Prefix,
    loaded: LoadedRows,
    index: usize,
    rank: usize,
    blocks: Box<dyn Iterator<Item = (&'a Run, std::ops::Range<usize>)> + 'a>,
}

impl MergeCursor<'_> {
    fn row(&self) -> &[u8] {
        self.loaded.row_at(self.loaded.starts[self.index])
    }
}

/// Reversed, so that the heap's greatest is the least row.
impl Ord for MergeCursor<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.prefix.cmp(&self.prefix))
            .then_with(|| Codec::key(other.row()).cmp(Codec::key(self.row())))
            .then(other.rank.cmp(&self.rank))
    }
}

impl PartialOrd for MergeCursor<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for MergeCursor<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank
    }
}

impl Eq for MergeCursor<'_> {}
