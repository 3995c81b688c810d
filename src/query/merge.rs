//! Sorted runs, and merging them.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::loser_tree::LoserTree;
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
    let read = |span| LoadedRows::read(codec, &[span], Kind::Query, "a sort", context);
    let mut cursors = Vec::new();
    for chain in chains {
        let mut blocks =
            Box::new(chain.iter().filter(move |each| each.last >= low).flat_map(move |each| {
                let first = each.firsts.partition_point(|&first| first < low).saturating_sub(1);
                (first..each.firsts.partition_point(below_end))
                    .map(|block| (&*each.run, block..block + 1))
            }));
        if let Some(span) = blocks.next() {
            cursors.push(MergeCursor {
                loaded: read(span)?,
                index: 0,
                is_whole_key: false,
                blocks,
            });
        }
    }
    if cursors.is_empty() {
        return Ok(());
    }
    let prefixes = Vec::from_iter(cursors.iter_mut().map(MergeCursor::look));
    let mut tree = LoserTree::new(&prefixes, |a, b| break_tie(a, b, &cursors));
    loop {
        let (prefix, winner) = tree.winner();
        let cursor = &mut cursors[winner];
        let Some(row) = cursor.row().filter(|_| below_end(&prefix)) else { return Ok(()) };
        if prefix >= low {
            take(row)?;
        }
        cursor.index += 1;
        if cursor.index == cursor.loaded.starts.len()
            && let Some(span) = cursor.blocks.next()
        {
            (cursor.loaded, cursor.index) = (read(span)?, 0);
        }
        let prefix = cursor.look();
        tree.replay(prefix, |a, b| break_tie(a, b, &cursors));
    }
}

struct MergeCursor<'a> {
    loaded: LoadedRows,
    index: usize,
    /// The prefix of its row is all of the key.
    is_whole_key: bool,
    blocks: Box<dyn Iterator<Item = (&'a Run, Range<usize>)> + 'a>,
}

impl MergeCursor<'_> {
    /// `None` at the end of its chain.
    #[inline(always)]
    fn row(&self) -> Option<&[u8]> {
        Some(self.loaded.row_at(*self.loaded.starts.get(self.index)?))
    }

    /// Gives the prefix of the row that it has moved to.
    #[inline(always)]
    fn look(&mut self) -> Prefix {
        // There are too many cursors for the processor to see that each reads in order.
        self.loaded.prefetch(self.index + 3);
        let key = self.row().map(Codec::key);
        let (prefix, len) = key.map_or((Prefix::MAX, usize::MAX), |key| (prefix(key), key.len()));
        self.is_whole_key = len <= size_of::<Prefix>();
        prefix
    }
}

/// Whether the row of cursor `a` comes before that of `b`, which has the same prefix.
#[inline(never)]
fn break_tie(a: usize, b: usize, cursors: &[MergeCursor]) -> bool {
    let order = |cursor: usize| {
        let key = cursors[cursor].row().map(Codec::key);
        (key.is_none(), key, cursor)
    };
    if cursors[a].is_whole_key && cursors[b].is_whole_key { a < b } else { order(a) < order(b) }
}
