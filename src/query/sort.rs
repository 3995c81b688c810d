//! A stable sort of any size: sorted runs, merged by ranges of the key so that threads share it.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::physical_expr::PhysicalSortExpr;

use super::Relation;
use super::exprs::evaluate_all;
use super::order::all_canonical;
use super::part::SPILL;
use super::relation::{Sink, first_row};
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::rows::{Arena, Codec, Loaded, Portable, Run, Unpacker};
use crate::work::{CHUNK_BYTES, CHUNK_ROWS, Parcel, Work};

/// The first bytes of a key. They are kept for each block, and cut the result into pieces.
type Prefix = u128;
type PrefixRange = (Bound<Prefix>, Bound<Prefix>);

fn prefix(key: &[u8]) -> Prefix {
    match key.first_chunk() {
        Some(bytes) => Prefix::from_be_bytes(*bytes),
        None => key
            .iter()
            .zip((0..16).rev())
            .map(|(&byte, place)| Prefix::from(byte) << (8 * place))
            .sum(),
    }
}

struct SortedRun {
    run: Arc<Run>,
    firsts: Vec<Prefix>,
    last: Prefix,
    _firsts: Reservation,
}

impl SortedRun {
    fn new(run: Arc<Run>, firsts: Vec<Prefix>, last: Prefix, work: &Work) -> Result<Self> {
        let memory =
            work.pool.reserve(Kind::Query, size_of_val(&firsts[..]), "the index of a sort")?;
        Ok(Self { run, firsts, last, _firsts: memory })
    }
}

impl Portable for SortedRun {
    fn pack(&self, parcel: &mut Parcel) -> Result<()> {
        self.run.pack(parcel)?;
        self.firsts.pack(parcel)?;
        self.last.pack(parcel)
    }

    fn unpack(from: &mut Unpacker) -> Result<Self> {
        Self::new(from.take()?, from.take()?, from.take()?, from.work)
    }
}

/// Runs that, one after another, are in order.
type Chain = Vec<SortedRun>;

impl Relation {
    /// Sorts by expressions that draw nothing at random.
    pub(super) fn sorted(&self, by: &[PhysicalSortExpr], work: &Work) -> Result<Self> {
        if by.is_empty() {
            return Ok(self.clone());
        }
        let exprs: Vec<_> = by.iter().map(|key| Arc::clone(&key.expr)).collect();
        let fields = by.iter().map(|key| Ok((key.expr.data_type(&self.schema)?, key.options)));
        self.sorted_by(
            fields.collect::<Result<_>>()?,
            |batch, _| evaluate_all(&exprs, batch),
            None,
            work,
        )
    }

    /// Sorts by what `keys` gives for a chunk and the number of its first row. With `fetch`, only
    /// that many rows are sure to be right.
    pub fn sorted_by(
        &self,
        fields: Vec<(DataType, SortOptions)>,
        keys: impl Fn(&RecordBatch, u64) -> Result<Vec<ArrayRef>> + Sync,
        fetch: Option<usize>,
        work: &Work,
    ) -> Result<Self> {
        let _stage = work.monitor.enter("sorting");
        let codec = Codec::keyed(&self.schema)?;
        let fields = fields
            .into_iter()
            .map(|(data_type, options)| SortField::new_with_options(data_type, options));
        let converter = RowConverter::new(fields.collect())?;
        let runs = work.each_anywhere(self.pieces, |piece, work| {
            let mut arena = Arena::new(&codec, Kind::Query, work);
            let (mut chains, mut row) = (Vec::new(), first_row(piece));
            let mut write = |arena: &Arena| {
                let mut order = sorted_order(arena, work)?;
                order.truncate(fetch.unwrap_or(usize::MAX).max(1));
                chains.push(vec![write_run(arena, &order, work)?]);
                Ok(())
            };
            self.run(piece, work, &mut |batch| {
                let keys = all_canonical(&keys(&batch, row)?)?;
                row += batch.num_rows() as u64;
                arena.extend(&batch, Some(&converter.convert_columns(&keys)?), &mut write)
            })?;
            if arena.rows() > 0 {
                write(&arena)?;
            }
            Ok(chains)
        })?;
        let chains = reduce(runs.into_iter().flatten().collect(), &codec, work)?;
        let (ranges, weight) = piece_ranges(&chains, work);
        Ok(Self::new(&self.schema, ranges.len(), weight, move |piece, work, sink| {
            emit(&chains, ranges[piece], &codec, work, sink)
        }))
    }
}

fn sorted_order(arena: &Arena, work: &Work) -> Result<Vec<u32>> {
    let _memory = work.pool.reserve(Kind::Query, arena.rows() * size_of::<u128>(), "a sort")?;
    let mut entries: Vec<u128> = (0..arena.rows() as u128).collect();
    sort_from(0, &mut entries, arena);
    Ok(entries.iter().map(|&entry| entry as u32).collect())
}

/// Sorts rows whose keys agree before `offset`. An entry has twelve bytes of the key above the row's
/// number, so most rows are ordered with no look at the arena.
fn sort_from(offset: usize, entries: &mut [u128], arena: &Arena) {
    const PREFIX_BYTES: usize = 12;
    const MOST_PASSES: usize = 3;
    let key = |entry: u128| Codec::key(arena.row(entry as u32 as usize));
    if offset == MOST_PASSES * PREFIX_BYTES {
        return entries.sort_unstable_by(|&a, &b| key(a).cmp(key(b)).then(a.cmp(&b)));
    }
    for entry in entries.iter_mut() {
        *entry = prefix(&key(*entry)[offset..]) >> 32 << 32 | u128::from(*entry as u32);
    }
    entries.sort_unstable();
    for tied in entries.chunk_by_mut(|a, b| a >> 32 == b >> 32) {
        // No key is the start of another, so if one goes on, all do.
        if tied.len() > 1 && key(tied[0]).len() > offset + PREFIX_BYTES {
            sort_from(offset + PREFIX_BYTES, tied, arena);
        }
    }
}

fn write_run(arena: &Arena, order: &[u32], work: &Work) -> Result<SortedRun> {
    let run = Run::write_evenly(arena, order, &SPILL, work)?;
    let prefix_at = |index: usize| prefix(Codec::key(arena.row(order[index] as usize)));
    let firsts: Vec<_> = run.all().map(|block| prefix_at(run.rows_in(0..block))).collect();
    SortedRun::new(run, firsts, prefix_at(order.len() - 1), work)
}

/// Merges neighbouring chains until a block of each fits in memory.
fn reduce(mut chains: Vec<Chain>, codec: &Arc<Codec>, work: &Work) -> Result<Vec<Chain>> {
    loop {
        let mut groups: Vec<Vec<Chain>> = Vec::new();
        let mut weight = 0;
        for chain in chains {
            let blocks = chain
                .iter()
                .flat_map(|each| each.run.all().map(|block| each.run.weight_in(block..block + 1)));
            let largest = blocks.max().unwrap_or(0);
            weight += largest;
            match groups.last_mut() {
                Some(group) if group.len() < 2 || weight <= work.tuning.part_bytes => {
                    group.push(chain)
                }
                _ => {
                    groups.push(vec![chain]);
                    weight = largest;
                }
            }
        }
        if groups.len() <= 1 {
            return Ok(groups.pop().unwrap_or_default());
        }
        chains = work.each_anywhere(groups.len(), |group, work| {
            let mut arena = Arena::new(codec, Kind::Query, work);
            let mut chain = Vec::new();
            merge(&groups[group], (Bound::Unbounded, Bound::Unbounded), codec, work, |row| {
                while !arena.push(row)? {
                    chain.push(write_run(&arena, &arena.order(), work)?);
                    arena.clear();
                }
                Ok(())
            })?;
            chain.push(write_run(&arena, &arena.order(), work)?);
            Ok(chain)
        })?;
    }
}

/// Ranges of keys that each hold about a piece, and the weight of all the rows.
fn piece_ranges(chains: &[Chain], work: &Work) -> (Vec<PrefixRange>, u64) {
    /// Only so many blocks of each run are looked at, since the cuts need not be exact.
    const SAMPLES: usize = 32;
    let mut samples = Vec::new();
    for each in chains.iter().flatten() {
        let (blocks, step) = (each.firsts.len(), each.firsts.len().div_ceil(SAMPLES));
        let sample = |block: usize| {
            (each.firsts[block], each.run.weight_in(block..blocks.min(block + step)))
        };
        samples.extend((0..blocks).step_by(step).map(sample));
    }
    samples.sort_unstable();
    let (mut ranges, mut start, mut weight) = (Vec::new(), 0, 0);
    for &(first, sample_weight) in &samples {
        if weight >= 2 * work.tuning.piece_bytes && first > start {
            ranges.push((Bound::Included(start), Bound::Excluded(first)));
            (start, weight) = (first, 0);
        }
        weight += sample_weight;
    }
    ranges.push((Bound::Included(start), Bound::Unbounded));
    (ranges, samples.iter().map(|&(_, weight)| weight as u64).sum())
}

fn emit(
    chains: &[Chain],
    range: PrefixRange,
    codec: &Arc<Codec>,
    work: &Work,
    sink: Sink,
) -> Result<()> {
    let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
    let mut memory = work.pool.nothing(Kind::Query);
    let mut flush = |bytes: &mut Vec<u8>, bounds: &mut Vec<usize>| {
        memory.cover(2 * bytes.len(), "a sorted row")?;
        let rows: Vec<_> = bounds.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect();
        let batch = codec.decode(&rows)?;
        bytes.clear();
        bounds.truncate(1);
        sink(batch)
    };
    merge(chains, range, codec, work, |row| {
        bytes.extend_from_slice(row);
        bounds.push(bytes.len());
        let full = bytes.len() >= CHUNK_BYTES || bounds.len() > CHUNK_ROWS;
        if full { flush(&mut bytes, &mut bounds) } else { Ok(()) }
    })?;
    flush(&mut bytes, &mut bounds)
}

/// Gives `take` the rows of `chains` whose keys are in `range`. Ties go to the earlier chain.
fn merge(
    chains: &[Chain],
    range: PrefixRange,
    codec: &Arc<Codec>,
    work: &Work,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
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
            let loaded = Loaded::read(codec, &[span], Kind::Query, "a sort", work)?;
            let prefix = prefix(Codec::key(loaded.row_at(loaded.starts[0])));
            heap.push(Box::new(Cursor { prefix, loaded, index: 0, rank, blocks }));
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
            cursor.loaded = Loaded::read(codec, &[span], Kind::Query, "a sort", work)?;
            cursor.index = 0;
        }
        cursor.prefix = prefix(Codec::key(cursor.row()));
    }
    Ok(())
}

struct Cursor<'a> {
    prefix: Prefix,
    loaded: Loaded,
    index: usize,
    rank: usize,
    blocks: Box<dyn Iterator<Item = (&'a Run, std::ops::Range<usize>)> + 'a>,
}

impl Cursor<'_> {
    fn row(&self) -> &[u8] {
        self.loaded.row_at(self.loaded.starts[self.index])
    }
}

/// Reversed, so that the heap's greatest is the least row.
impl Ord for Cursor<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.prefix.cmp(&self.prefix))
            .then_with(|| Codec::key(other.row()).cmp(Codec::key(self.row())))
            .then(other.rank.cmp(&self.rank))
    }
}

impl PartialOrd for Cursor<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Cursor<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank
    }
}

impl Eq for Cursor<'_> {}
