//! Ranks the values of a stretch of rows: in memory, or for a whole partition by sorting on disk.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::error::Result;
use crate::memory::{Extent, Kind, Reservation};
use crate::task::TaskContext;

const WHAT: &str = "the ranks of a window's values";
/// The rank of a row that has no value.
pub(super) const NO_RANK: u64 = u64::MAX;
/// What ranking in memory takes for each row.
pub(super) const RANKING_BYTES: usize = 64;
const PAGE_ITEMS: usize = 2048;

/// A value and the number of its row.
type Numbered = [i128; 2];

/// Gives its argument the value of each row, in order.
pub(super) type EachValue<'a> =
    &'a dyn Fn(&mut dyn FnMut(Option<i128>) -> Result<()>) -> Result<()>;

#[derive(Clone)]
pub(super) struct Ranks {
    pub by_row: Paged<u64>,
    pub values_by_rank: Paged<i128>,
    _memory: Rc<Reservation>,
}

impl Ranks {
    pub fn in_memory(rows: usize, each_value: EachValue, context: &TaskContext) -> Result<Self> {
        let mut memory = context.pool.reserve(Kind::Query, rows * RANKING_BYTES, WHAT)?;
        let (mut sorted, mut numbers) = (Vec::with_capacity(rows), 0usize..);
        each_value(&mut |value| {
            sorted.extend(value.zip(numbers.next()));
            Ok(())
        })?;
        sorted.sort_unstable_by_key(|&(value, _)| value);
        let mut by_row = vec![NO_RANK; rows];
        (0..).zip(&sorted).for_each(|(rank, &(_, row))| by_row[row] = rank);
        let values_by_rank = Paged::resident(sorted.iter().map(|&(value, _)| value).collect());
        memory.resize(rows * RANKING_BYTES / 2, WHAT)?;
        Ok(Self { by_row: Paged::resident(by_row.into()), values_by_rank, _memory: memory.into() })
    }

    /// One merge sort gives the values by rank. Each rank is then sent to the block of rows that it
    /// belongs to, which is put in order in memory, so that no second sort is needed.
    pub fn on_disk(rows: usize, each_value: EachValue, context: &TaskContext) -> Result<Self> {
        let buffer_bytes = context.tuning.part_bytes.max(4 * size_of::<Numbered>());
        let mut memory = context.pool.reserve(Kind::Query, buffer_bytes, WHAT)?;
        let (sorted, runs) =
            sorted_runs(rows, each_value, buffer_bytes / size_of::<Numbered>(), context)?;
        let count = runs.last().map_or(0, |last| last.end);

        let block_rows = buffer_bytes / 2 / size_of::<u64>();
        let (values, pairs) =
            (allocate::<i128>(count, context)?, allocate::<[u64; 2]>(rows, context)?);
        let firsts = (0..rows).step_by(block_rows);
        let pending_pairs = (buffer_bytes / 4 / size_of::<[u64; 2]>() / firsts.len()).max(1);
        let mut blocks: Vec<_> =
            firsts.clone().map(|first| Appender::new(&pairs, first, pending_pairs)).collect();
        let (mut by_rank, mut rank) = (Appender::new(&values, 0, PAGE_ITEMS), 0);
        merge(&sorted, runs, buffer_bytes / 2, |[value, row]| {
            if rank % PAGE_ITEMS as u64 == 0 {
                context.cancel.check()?;
            }
            blocks[row as usize / block_rows].push([row as u64, rank])?;
            rank += 1;
            by_rank.push(value)
        })?;
        by_rank.finish()?;
        let ends = blocks.into_iter().map(Appender::finish).collect::<Result<Vec<_>>>()?;
        drop(sorted);

        let by_row = allocate::<u64>(rows, context)?;
        for (first, end) in firsts.zip(ends) {
            context.cancel.check()?;
            let mut ranks = vec![NO_RANK; block_rows.min(rows - first)];
            let mut own = Paged::<[u64; 2]>::spilled(&pairs, end, PAGE_ITEMS);
            for at in first..end {
                let [row, rank] = own.get(at)?;
                ranks[row as usize - first] = rank;
            }
            by_row.write((first * size_of::<u64>()) as u64, cast_slice(&ranks))?;
        }
        memory.resize(4 * PAGE_ITEMS * size_of::<i128>(), WHAT)?;
        Ok(Self {
            by_row: Paged::spilled(&by_row, rows, PAGE_ITEMS),
            values_by_rank: Paged::spilled(&values, count, PAGE_ITEMS),
            _memory: memory.into(),
        })
    }
}

fn allocate<T>(items: usize, context: &TaskContext) -> Result<Rc<Extent>> {
    Ok(context.pool.spill.allocate((items * size_of::<T>()) as u64)?.into())
}

/// The values that are not null, and the ranges of them that are each in order.
fn sorted_runs(
    rows: usize,
    each_value: EachValue,
    run_rows: usize,
    context: &TaskContext,
) -> Result<(Rc<Extent>, Vec<Range<usize>>)> {
    let (extent, mut runs) = (allocate::<Numbered>(rows, context)?, Vec::<Range<usize>>::new());
    let mut write = |run: &mut Vec<Numbered>| {
        run.sort_unstable_by_key(|&[value, _]| value);
        let start = runs.last().map_or(0, |last| last.end);
        runs.push(start..start + run.len());
        let written = extent.write((start * size_of::<Numbered>()) as u64, cast_slice(run));
        run.clear();
        written
    };
    let (mut run, mut numbers) = (Vec::with_capacity(run_rows.min(rows)), 0..);
    each_value(&mut |value| {
        run.extend(value.zip(numbers.next()).map(Numbered::from));
        if run.len() == run_rows { write(&mut run) } else { Ok(()) }
    })?;
    if !run.is_empty() {
        write(&mut run)?;
    }
    Ok((extent, runs))
}

fn merge(
    sorted: &Rc<Extent>,
    mut runs: Vec<Range<usize>>,
    buffer_bytes: usize,
    mut take: impl FnMut(Numbered) -> Result<()>,
) -> Result<()> {
    let page_items =
        (buffer_bytes / size_of::<Numbered>() / runs.len().max(1)).clamp(1, PAGE_ITEMS);
    let mut readers: Vec<Paged<Numbered>> =
        runs.iter().map(|run| Paged::spilled(sorted, run.end, page_items)).collect();
    let mut heap = BinaryHeap::new();
    for (index, run) in runs.iter().enumerate() {
        heap.push(Reverse((readers[index].get(run.start)?[0], index)));
    }
    while let Some(mut least) = heap.peek_mut() {
        let Reverse((_, index)) = *least;
        let (reader, run) = (&mut readers[index], &mut runs[index]);
        take(reader.get(run.start)?)?;
        run.start += 1;
        match run.start < run.end {
            true => *least = Reverse((reader.get(run.start)?[0], index)),
            false => drop(PeekMut::pop(least)),
        }
    }
    Ok(())
}

/// Writes items one after another from a place in a spill file.
struct Appender<'a, T> {
    extent: &'a Extent,
    written: usize,
    pending: Vec<T>,
}

impl<'a, T: Pod> Appender<'a, T> {
    fn new(extent: &'a Extent, first: usize, pending_items: usize) -> Self {
        Self { extent, written: first, pending: Vec::with_capacity(pending_items) }
    }

    #[inline]
    fn push(&mut self, item: T) -> Result<()> {
        self.pending.push(item);
        if self.pending.len() == self.pending.capacity() { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.extent.write((self.written * size_of::<T>()) as u64, cast_slice(&self.pending))?;
        self.written += self.pending.len();
        self.pending.clear();
        Ok(())
    }

    /// Gives the place after the last item.
    fn finish(mut self) -> Result<usize> {
        self.flush().map(|()| self.written)
    }
}

/// An array in memory, or in a spill file of which each clone holds one page.
#[derive(Clone)]
pub(super) struct Paged<T> {
    page: Rc<[T]>,
    first: usize,
    /// With the length of the array, and of a page.
    spilled: Option<(Rc<Extent>, usize, usize)>,
}

impl<T: Pod> Paged<T> {
    fn resident(items: Rc<[T]>) -> Self {
        Self { page: items, first: 0, spilled: None }
    }

    fn spilled(extent: &Rc<Extent>, len: usize, page_items: usize) -> Self {
        Self { page: Rc::default(), first: 0, spilled: Some((Rc::clone(extent), len, page_items)) }
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> Result<T> {
        if index.wrapping_sub(self.first) >= self.page.len() {
            self.turn_to(index)?;
        }
        Ok(self.page[index - self.first])
    }

    /// The page starts a little early, since a quantile goes to and fro.
    #[cold]
    fn turn_to(&mut self, index: usize) -> Result<()> {
        let Some((extent, len, page_items)) = &self.spilled else { return Ok(()) };
        let before = if index < self.first { page_items * 7 / 8 } else { page_items / 8 };
        let first = index.saturating_sub(before);
        let mut page: Rc<[T]> =
            (first..(first + page_items).min(*len)).map(|_| Zeroable::zeroed()).collect();
        extent.read((first * size_of::<T>()) as u64, cast_slice_mut(Rc::make_mut(&mut page)))?;
        (self.page, self.first) = (page, first);
        Ok(())
    }
}
