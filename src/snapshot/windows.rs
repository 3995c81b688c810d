//! One epoch's view of a snapshot or a volume: a row or a sequence for each position, a window at a
//! time.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::arrangement::{RowNumbering, RowOrder};
use super::blocks::{BlockIndex, window_count};
use super::numbers::LoadedNumbers;
use super::rules::{Buckets, EpochRules};
use super::window::{LoadedWindow, replace_skipped};
use super::{Snapshot, StoredRun};
use crate::epoch::{PackMode, Piece, deal, deal_stretches, pieces, sample};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::random::{Rng, mix};
use crate::rows::{Codec, LoadedRows, Run};
use crate::task::TaskContext;

/// What ordering a window takes for each of its rows, and packing it for each piece.
const ORDER_BYTES: usize = 32;
const PIECE_BYTES: usize = 64;

/// Where a volume comes in its epoch.
#[derive(Clone, Copy, Default)]
pub(super) struct VolumePlace {
    pub number: usize,
    /// What the volumes before it have: positions or, under `concat`, tokens; and their weight.
    pub start: u64,
    pub weight: u128,
}

pub(super) struct Windows {
    /// `None` for all of a snapshot that has no volumes.
    pub place: Option<VolumePlace>,
    snapshot: Arc<Snapshot>,
    index: BlockIndex,
    /// The blocks of each window. Empty if the windows are the blocks.
    hands: Vec<Vec<u32>>,
    /// Under `sample_by`, the offset at which each window's draws start.
    offsets: Vec<u64>,
    /// Where each window ends: in positions or, under `concat`, in tokens.
    ends: Vec<u64>,
    /// How many of those a position has.
    unit: u64,
    rules: EpochRules,
    _memory: Reservation,
}

/// A window's volume and its number there. They rise with the positions.
pub(crate) type WindowId = (usize, usize);

#[derive(Clone)]
pub(crate) struct EpochWindow {
    pub(super) of: Arc<Windows>,
    pub(super) number: usize,
}

impl EpochWindow {
    pub fn id(&self) -> WindowId {
        (self.of.place.unwrap_or_default().number, self.number)
    }

    /// Of which it is a part: the snapshot, or one volume.
    pub fn snapshot(&self) -> &Snapshot {
        self.of.snapshot()
    }

    pub fn rules(&self) -> &EpochRules {
        self.of.rules()
    }

    /// Under `concat`, the first and the last may also be those of its neighbours.
    pub fn positions(&self) -> Range<u64> {
        self.of.positions(self.number)
    }

    pub fn bytes(&self) -> u64 {
        self.of.bytes(self.number)
    }

    pub fn load(&self, context: &TaskContext) -> Result<LoadedWindow> {
        self.of.load(self.number, context)
    }
}

impl Windows {
    pub fn new(
        snapshot: &Arc<Snapshot>,
        rules: EpochRules,
        threads: usize,
        context: &TaskContext,
    ) -> Result<Self> {
        Self::at(None, snapshot, rules, threads, context)
    }

    /// Where the positions of a window do not follow from the index, this reads the rows' tags.
    pub fn at(
        place: Option<VolumePlace>,
        snapshot: &Arc<Snapshot>,
        mut rules: EpochRules,
        threads: usize,
        context: &TaskContext,
    ) -> Result<Self> {
        if let Some(place) = place {
            rules.key[0] = mix(mix(rules.key[0]) ^ place.number as u64);
        }
        const WHAT: &str = "the order of an epoch's blocks";
        let blocks: usize = snapshot.stored_runs().map(|run| run.blocks.len()).sum();
        let mut memory = context.pool.reserve(Kind::Shuffle, blocks * size_of::<u64>(), WHAT)?;
        let (index, arrangement) = (BlockIndex::new(snapshot.stored_runs()), snapshot.arrangement);
        let rows_of = |block: u32| {
            let (run, blocks) = index.find(block);
            run.rows.rows_in(blocks) as u64
        };
        let sum_of = |hand: &Vec<u32>| {
            let sums = hand.iter().map(|&block| index.find(block));
            sums.map(|(run, blocks)| u128::from(run.sums[blocks.start])).sum::<u128>()
        };
        let (mut hands, mut offsets, mut counts) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first, mut weight) = (0, place.unwrap_or_default().weight);
        for (number, runs) in snapshot.sections.iter().enumerate() {
            let rng = |purpose| Rng::new(purpose, &[rules.key[0], rules.key[1], number as u64]);
            let sizes = runs.iter().map(|run| run.blocks.len());
            let end = first + sizes.clone().sum::<usize>() as u32;
            let mut dealt: Vec<Vec<u32>> = if !arrangement.is_ordered() {
                let count = (rules.window_size)
                    .map_or_else(|| window_count(runs, &context.tuning), |size| size.windows(runs));
                memory.grow(count * 3 * size_of::<Vec<u32>>(), WHAT)?;
                match place {
                    Some(_) => deal_stretches(sizes, count, rng("deal")),
                    None => deal(sizes, count, rng("deal")),
                }
            } else if arrangement.packs {
                let mut blocks = 0..;
                sizes.map(|size| blocks.by_ref().take(size).collect()).collect()
            } else {
                counts.extend((first..end).map(rows_of));
                Vec::new()
            };
            dealt.iter_mut().flatten().for_each(|block| *block += first);
            if arrangement.weight.is_some() {
                let sums: Vec<_> = dealt.iter().map(sum_of).collect();
                let drawn = sample::offsets(&sums, &mut weight, rng("sample"));
                offsets.extend(drawn.iter().map(|it| it.0));
                counts.extend(drawn.iter().map(|it| it.1));
            } else if arrangement.packs {
                counts.extend(dealt.iter().map(|hand| sum_of(hand) as u64));
            } else {
                counts.extend(
                    dealt.iter().map(|hand| hand.iter().copied().map(rows_of).sum::<u64>()),
                );
            }
            hands.append(&mut dealt);
            first = end;
        }
        let (snapshot, packing, unit) = (Arc::clone(snapshot), rules.packing, rules.unit());
        let mut all = Self {
            place,
            snapshot,
            index,
            hands,
            offsets,
            ends: counts,
            unit,
            rules,
            _memory: memory,
        };
        if all.rules.counts_by_tags(arrangement) {
            all.ends = all.each_by_tags(threads, context, |window, sizes| {
                if packing.is_some_and(|it| it.0 == PackMode::Concat) {
                    return Ok(sizes.iter().sum());
                }
                let (pieces, _memory) = all.pieces(window, &sizes, 0, context)?;
                Ok(pieces.last().map_or(0, |last| u64::from(last.sequence) + 1))
            })?;
        }
        let mut end = all.start();
        for own in &mut all.ends {
            end += *own;
            *own = end;
        }
        Ok(all)
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn rules(&self) -> &EpochRules {
        &self.rules
    }

    fn start(&self) -> u64 {
        self.place.unwrap_or_default().start
    }

    pub fn end(&self) -> u64 {
        self.ends.last().copied().unwrap_or(self.start())
    }

    /// The windows up to the last that has rows.
    pub fn count(&self) -> usize {
        self.ends.partition_point(|&end| end < self.end()) + usize::from(self.end() > self.start())
    }

    /// The windows that have a part in `positions`, of which there are some.
    fn covering(&self, positions: &Range<u64>) -> RangeInclusive<usize> {
        let containing = |at: u64| self.ends.partition_point(|&end| end <= at);
        let last = (positions.end * self.unit).min(self.end()) - 1;
        containing(positions.start * self.unit)..=containing(last)
    }

    /// Each window that has a part in `positions`, with that part.
    pub fn parts(
        self: Arc<Self>,
        positions: Range<u64>,
    ) -> impl Iterator<Item = (EpochWindow, Range<u64>)> {
        self.covering(&positions).filter_map(move |number| {
            let own = Some(self.positions(number)).filter(|_| !self.span(number).is_empty())?;
            let window = EpochWindow { of: Arc::clone(&self), number };
            Some((window, own.start.max(positions.start)..own.end.min(positions.end)))
        })
    }

    fn span(&self, window: usize) -> Range<u64> {
        window.checked_sub(1).map_or(self.start(), |before| self.ends[before])..self.ends[window]
    }

    /// Under `concat`, the first and the last may also be those of its neighbours.
    pub fn positions(&self, window: usize) -> Range<u64> {
        let span = self.span(window);
        span.start / self.unit..span.end.div_ceil(self.unit)
    }

    fn rng(&self, purpose: &str, window: usize) -> Rng {
        Rng::new(purpose, &[self.rules.key[0], self.rules.key[1], window as u64])
    }

    fn blocks(&self, window: usize) -> Vec<u32> {
        self.hands.get(window).cloned().unwrap_or_else(|| vec![window as u32])
    }

    pub fn bytes(&self, window: usize) -> u64 {
        let stretches = self.stretches(&[window]).into_iter();
        stretches.map(|(_, run, blocks)| run.bytes_in(blocks).len() as u64).sum()
    }

    /// The stretches of blocks that make up `windows`.
    pub(super) fn stretches(&self, windows: &[usize]) -> Vec<(u32, &Run, Range<usize>)> {
        let mut blocks: Vec<_> = windows.iter().flat_map(|&window| self.blocks(window)).collect();
        blocks.sort_unstable();
        self.index
            .stretches(&blocks)
            .map(|(first, run, blocks)| (first, &*run.rows, blocks))
            .collect()
    }

    /// The runs of a window, each with the rows that the window has of it, in the order read.
    pub(super) fn sources(&self, window: usize) -> Vec<(&StoredRun, Range<u32>)> {
        let rows = |run: &StoredRun, block| run.rows.rows_in(0..block) as u32;
        let blocks = self.blocks(window);
        let stretches = self.index.stretches(&blocks);
        stretches.map(|(_, run, own)| (run, rows(run, own.start)..rows(run, own.end))).collect()
    }

    pub(super) fn numbers(&self, window: usize, context: &TaskContext) -> Result<LoadedNumbers> {
        let spans = self.index.spans(&self.blocks(window), |run| run.numbers.as_ref());
        LoadedNumbers::read(self.snapshot.arrangement, &spans, context)
    }

    pub fn load(&self, window: usize, context: &TaskContext) -> Result<LoadedWindow> {
        self.arrange(window, self.read(window, context)?, false, context)
    }

    /// As [`load`](Self::load), with the index of each row.
    pub(super) fn load_indexed(
        &self,
        window: usize,
        context: &TaskContext,
    ) -> Result<LoadedWindow> {
        self.arrange(window, self.read(window, context)?, true, context)
    }

    /// `spans` are the window's blocks, or copies of them.
    pub(super) fn load_from(
        &self,
        window: usize,
        spans: &[(&Run, Range<usize>)],
        context: &TaskContext,
    ) -> Result<LoadedWindow> {
        self.arrange(window, self.read_spans(spans, context)?, false, context)
    }

    fn read(&self, window: usize, context: &TaskContext) -> Result<LoadedRows> {
        self.read_spans(&self.index.spans(&self.blocks(window), |run| Some(&run.rows)), context)
    }

    fn read_spans(
        &self,
        spans: &[(&Run, Range<usize>)],
        context: &TaskContext,
    ) -> Result<LoadedRows> {
        let what = "a window of the snapshot";
        LoadedRows::read(&self.snapshot.codec, spans, Kind::Shuffle, what, context)
    }

    /// The indexes of those of `rows` that the epoch has, in the order drawn. Tags alone will do.
    fn drawn(&self, window: usize, rows: &LoadedRows, codec: &Codec) -> Vec<u32> {
        let (arrangement, count) = (self.snapshot.arrangement, rows.starts.len());
        let mut order: Vec<_> = (0..count as u32).collect();
        if !arrangement.is_ordered() {
            self.rng("window", window).shuffle(&mut order);
        }
        if let Some(&offset) = self.offsets.get(window) {
            let weights = rows.starts[..count]
                .iter()
                .map(|&at| arrangement.weight_of(codec, rows.row_at(at)));
            let (weights, mut is_drawn) = (Vec::from_iter(weights), sample::drawing(offset));
            order.retain(|&row| is_drawn(weights[row as usize]));
        }
        order
    }

    fn arrange(
        &self,
        window: usize,
        mut rows: LoadedRows,
        keeps_indexes: bool,
        context: &TaskContext,
    ) -> Result<LoadedWindow> {
        let (Snapshot { codec, arrangement, .. }, start) =
            (&*self.snapshot, self.span(window).start);
        if arrangement.tags() == 0 && self.rules.skipped.is_none() && !keeps_indexes {
            if !arrangement.is_ordered() {
                self.rng("window", window).shuffle(&mut rows.starts);
            }
            return Ok(LoadedWindow::new(rows, window, start));
        }
        const WHAT: &str = "ordering a window of the snapshot";
        let is_sorted = arrangement.is_bucketed() || arrangement.order == RowOrder::Grouped;
        let row_bytes = if is_sorted { ORDER_BYTES } else { ORDER_BYTES / 2 };
        let mut memory =
            context.pool.reserve(Kind::Shuffle, rows.starts.len() * row_bytes, WHAT)?;
        let mut order = self.drawn(window, &rows, codec);
        let tag = |rows: &LoadedRows, row: u32| codec.tag(rows.row_at(rows.starts[row as usize]));
        let mut batches = None;
        if is_sorted {
            let mut tagged: Vec<_> = order.iter().map(|&row| (tag(&rows, row), row)).collect();
            tagged.sort_by_key(|&(tag, _)| tag);
            let (sizes, rng) = (tagged.iter().map(|it| it.0), self.rng("buckets", window));
            batches = self.rules.buckets.map(|it| it.batches(sizes, start, rng)).transpose()?;
            order.iter_mut().zip(tagged).for_each(|(row, sorted)| *row = sorted.1);
        }
        let mut loaded = LoadedWindow::new(rows, window, start / self.unit);
        if arrangement.packs {
            let sizes: Vec<_> = order.iter().map(|&row| tag(&loaded.rows, row)).collect();
            (loaded.pieces, _) =
                self.pieces(window, &sizes, (start % self.unit) as u32, context)?;
        }
        self.skip(&mut loaded, &mut order, is_sorted, context)?;
        if let Some(batches) = batches {
            let is_copy = |place: &usize| loaded.copies.binary_search(&(*place as u32)).is_ok();
            let places = (0..).zip(batches.iter().cloned().flatten());
            loaded.copies = places.filter(|it| is_copy(&it.1)).map(|it| it.0).collect();
            order = batches.into_iter().flat_map(|batch| &order[batch]).copied().collect();
        }
        loaded.rows.starts = order.iter().map(|&row| loaded.rows.starts[row as usize]).collect();
        loaded.indexes = if keeps_indexes { order } else { Vec::new() };
        let kept = [&loaded.indexes, &loaded.copies].map(|it| size_of_val(&it[..]));
        memory.resize(kept[0] + kept[1] + loaded.pieces.capacity() * size_of::<Piece>(), WHAT)?;
        Ok(LoadedWindow { _memory: Some(memory), ..loaded })
    }

    /// Packs rows of those `sizes`, after `offset` tokens. Also gives what covers the work.
    fn pieces(
        &self,
        window: usize,
        sizes: &[u64],
        offset: u32,
        context: &TaskContext,
    ) -> Result<(Vec<Piece>, Reservation)> {
        let (mode, length) =
            self.rules.packing.ok_or_else(|| Error::internal("pack is not set"))?;
        let most = sizes.len() + (sizes.iter().sum::<u64>() / u64::from(length)) as usize;
        let memory = context.pool.reserve(Kind::Shuffle, most * PIECE_BYTES, "packing a window")?;
        let lengths: Vec<_> = sizes.iter().map(|&size| size as u32).collect();
        let rng = (!self.snapshot.arrangement.is_ordered()).then(|| self.rng("sequences", window));
        let pieces = match mode {
            PackMode::Concat => pieces::concat(&lengths, length, offset),
            _ => pieces::split(&lengths, length, rng),
        };
        Ok((pieces, memory))
    }

    /// Whether each row of a window is skipped, in the order read.
    fn marks(&self, window: usize, rows: usize, context: &TaskContext) -> Result<Vec<bool>> {
        let mut marks = vec![false; rows];
        let Some(skipped) = &self.rules.skipped else { return Ok(marks) };
        if self.snapshot.arrangement.numbering.is_some() {
            let numbers = self.numbers(window, context)?;
            return Ok((0..rows as u32)
                .map(|row| numbers.of(row).any(|it| skipped.has(it)))
                .collect());
        }
        let mut first = 0;
        for (run, own) in self.sources(window) {
            let found = skipped.in_run(run, own.clone()).iter();
            found.for_each(|row| marks[first + (row - own.start) as usize] = true);
            first += own.len();
        }
        Ok(marks)
    }

    /// Takes the rows of `skip_rows` out of `loaded`, whose rows are to come in `order`.
    fn skip(
        &self,
        loaded: &mut LoadedWindow,
        order: &mut [u32],
        is_sorted: bool,
        context: &TaskContext,
    ) -> Result<()> {
        let Some(skipped) = &self.rules.skipped else { return Ok(()) };
        let (window, arrangement) = (loaded.source, self.snapshot.arrangement);
        if arrangement.numbering == Some(RowNumbering::Listed) {
            let numbers = self.numbers(window, context)?;
            let stays = |row| numbers.of(row).map(|number| !skipped.has(number));
            let thinned = (0..).zip(&*order).filter(|&(_, &row)| !stays(row).all(|it| it));
            loaded.thinned = thinned.map(|(place, &row)| (place, stays(row).collect())).collect();
            return Ok(());
        }
        let marks = self.marks(window, loaded.rows.starts.len(), context)?;
        if arrangement.packs {
            loaded.pieces.retain(|piece| !marks[order[piece.row as usize] as usize]);
            return Ok(());
        }
        if let Some(copies) = replace_skipped(order, |row| marks[row as usize], is_sorted) {
            loaded.copies = copies;
            return Ok(());
        }
        // In growing strides first, since an ordered result may have a long stretch skipped.
        let count = self.ends.len();
        for distance in (0..count.ilog2()).map(|power| 1 << power).chain(0..count) {
            loaded.source = (window + distance) % count;
            loaded.rows = self.read(loaded.source, context)?;
            let marks = self.marks(loaded.source, loaded.rows.starts.len(), context)?;
            let real = (0..).zip(&marks).filter(|it| !it.1).map(|it| it.0);
            if real.clone().next().is_some() {
                order.iter_mut().zip(real.cycle()).for_each(|(row, real)| *row = real);
                loaded.copies = (0..order.len() as u32).collect();
                return Ok(());
            }
        }
        Err(Error::setting("skip_rows leaves no row that could be copied in place of the others")
            .with_help("to leave a whole view out, give it the share 0"))
    }

    /// Gives `job` the sizes of each window's rows, in the order drawn. Only tags are read.
    fn each_by_tags<T: Send>(
        &self,
        threads: usize,
        context: &TaskContext,
        job: impl Fn(usize, Vec<u64>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        const WHAT: &str = "the lengths of a window";
        let codec = self.snapshot.arrangement.tag_codec()?;
        context.threads(threads).map(self.hands.len(), |window, threads| {
            let context = &context.with_cancel(threads.cancel.clone());
            let spans = self.index.spans(&self.hands[window], |run| run.tags.as_ref());
            let tags = LoadedRows::read(&codec, &spans, Kind::Shuffle, WHAT, context)?;
            let _memory = context.pool.reserve(Kind::Shuffle, tags.starts.len() * 20, WHAT)?;
            let order = self.drawn(window, &tags, &codec).into_iter();
            job(
                window,
                order.map(|row| codec.tag(tags.row_at(tags.starts[row as usize]))).collect(),
            )
        })
    }

    /// Under a token budget, the position at which each batch ends.
    pub fn batch_ends(
        &self,
        buckets: Buckets,
        threads: usize,
        context: &TaskContext,
    ) -> Result<Vec<u64>> {
        let ends = self.each_by_tags(threads, context, |window, mut sizes| {
            sizes.sort_unstable();
            let mut end = self.positions(window).start;
            let batches = buckets.batches(sizes.into_iter(), end, self.rng("buckets", window))?;
            let ends = batches.into_iter().map(|rows| {
                end += rows.len() as u64;
                end
            });
            Ok(ends.collect::<Vec<_>>())
        })?;
        Ok(ends.concat())
    }
}
