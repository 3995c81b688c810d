//! The windows that are in memory, and the rows of one batch in them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;

use crate::error::{ErrorKind, Result};
use crate::memory::{Kind, Reservation};
use crate::rows::{Codec, LocalCache};
use crate::snapshot::{Download, EpochOrder, EpochWindow, LoadedWindow, Packing};
use crate::task::TaskContext;

/// What all the batches of a loader have in common.
pub(crate) struct Gatherer {
    /// How many of the stored columns are no tags.
    pub columns: usize,
    pub packing: Option<Packing>,
    pub bytes_read: Arc<AtomicU64>,
    pub local_cache: Option<Arc<LocalCache>>,
}

/// A window that the first thread to need it loads.
pub(super) struct WindowSlot {
    pub window: EpochWindow,
    download: Option<Arc<Download>>,
    loaded: OnceLock<Result<LoadedWindow>>,
}

impl WindowSlot {
    pub fn new(window: EpochWindow, download: Option<Arc<Download>>) -> Arc<Self> {
        Arc::new(Self { window, download, loaded: OnceLock::new() })
    }

    pub fn load(&self, gatherer: &Gatherer, context: &TaskContext) -> Result<&LoadedWindow> {
        let loaded = self.loaded.get_or_init(|| {
            let loaded = match &self.download {
                Some(download) => download.load(&self.window, context)?,
                None => self.window.load(context)?,
            };
            gatherer.bytes_read.fetch_add(loaded.rows.bytes() as u64, Ordering::Relaxed);
            Ok(loaded)
        });
        loaded.as_ref().map_err(Clone::clone)
    }
}

/// Some positions of a window.
struct WindowPart {
    slot: Arc<WindowSlot>,
    positions: Range<u64>,
    /// Where the first is in the batch.
    at: usize,
}

/// The rows or sequences of one batch, in the windows that have them.
pub(super) struct WindowRows {
    gatherer: Arc<Gatherer>,
    parts: Vec<WindowPart>,
    /// How many the parts have.
    found: usize,
    /// More than that, if the batch is filled up with repeats.
    count: usize,
}

impl WindowRows {
    pub fn new(gatherer: &Arc<Gatherer>, count: usize) -> Self {
        Self { gatherer: Arc::clone(gatherer), parts: Vec::new(), found: 0, count }
    }

    /// Adds `positions` of `order`, whose windows' slots `slot` gives.
    pub fn push(
        &mut self,
        order: &EpochOrder,
        positions: &Range<u64>,
        context: &TaskContext,
        mut slot: impl FnMut(EpochWindow) -> Arc<WindowSlot>,
    ) -> Result<()> {
        for part in order.parts(positions, context) {
            let (window, own) = part?;
            let at = self.found + (own.start - positions.start) as usize;
            self.parts.push(WindowPart { slot: slot(window), positions: own, at });
        }
        self.found += (positions.end - positions.start) as usize;
        Ok(())
    }

    pub fn last_slot(&self) -> Option<&Arc<WindowSlot>> {
        self.parts.last().map(|part| &part.slot)
    }

    /// Loads the windows, and gives what covers a list of the rows.
    pub fn load(&mut self, context: &TaskContext) -> Result<Reservation> {
        let what = format!("a batch of {} rows", self.count);
        let memory =
            context.pool.reserve(Kind::Prefetch, self.count * size_of::<&[u8]>(), &what)?;
        for (loaded, part) in self.parts.iter().enumerate() {
            part.slot.load(&self.gatherer, context).map_err(|error| match loaded {
                // The windows pile up for this batch, so say what it would need.
                2.. if error.kind() == ErrorKind::Memory => {
                    let mut slots: Vec<_> = self.parts.iter().map(|part| &part.slot).collect();
                    slots.sort_unstable_by_key(|slot| Arc::as_ptr(slot));
                    slots.dedup_by_key(|slot| Arc::as_ptr(slot));
                    let held: u64 = slots.iter().map(|it| it.window.bytes()).sum();
                    let snapshot = part.slot.window.snapshot();
                    let rows = snapshot.bytes() / snapshot.rows().max(1) * self.count as u64;
                    context.pool.refusal((4 * rows).max(2 * held) as usize, 0, &what)
                }
                _ => error,
            })?;
        }
        self.keep_to_the_budget();
        Ok(memory)
    }

    /// Where the shortest rows of a window are all skipped, their copies are of longer ones.
    fn keep_to_the_budget(&mut self) {
        let buckets = self.parts[0].slot.window.rules().buckets;
        if let Some((buckets, budget)) = buckets.and_then(|it| Some((it, it.max_tokens?)))
            && self.skipped().len() == self.count
        {
            let sizes = self.rows().into_iter().map(|row| buckets.tokens(self.codec().tag(row)));
            let fitting = (budget as f64 / sizes.fold(0.0, f64::max)) as usize;
            self.count = fitting.clamp(1, self.count);
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Each part with its window, and its rows or sequences there.
    fn loaded(&self) -> impl Iterator<Item = (usize, &LoadedWindow, Range<usize>)> {
        self.parts.iter().filter_map(|part| {
            let window = part.slot.loaded.get()?.as_ref().ok()?;
            Some((part.at, window, window.local(&part.positions)))
        })
    }

    /// All views of an interleave have the same.
    pub fn codec(&self) -> &Codec {
        &self.parts[0].slot.window.snapshot().codec
    }

    /// Whether they are stored as the batch has them.
    pub fn are_stored(&self) -> bool {
        self.gatherer.packing.is_none()
    }

    fn is_packed_now(&self) -> bool {
        self.parts[0].slot.window.snapshot().arrangement.packs
    }

    /// Those that only stand in for rows of `skip_rows`, in rising order.
    pub fn skipped(&self) -> Vec<usize> {
        if self.parts.iter().all(|part| part.slot.window.rules().skipped.is_none()) {
            return Vec::new();
        } else if self.is_packed_now() {
            let pieces = self.pieces();
            return (0..self.found).filter(|&sequence| pieces[sequence].is_empty()).collect();
        }
        let of_part = |(at, window, rows): (usize, &LoadedWindow, Range<usize>)| {
            let copies = window.copies(rows.clone()).iter().map(|&row| row as usize);
            let emptied = window.thinned(rows.clone()).filter(|it| !it.1.contains(&true));
            let own = copies.chain(emptied.map(|it| it.0)).map(|row| at + row - rows.start);
            own.collect::<Vec<_>>()
        };
        self.loaded().flat_map(of_part).filter(|&row| row < self.count).collect()
    }

    pub fn rows(&self) -> Vec<&[u8]> {
        let mut rows = Vec::with_capacity(self.count);
        self.loaded().for_each(|(_, window, own)| window.rows.append_rows(own, &mut rows));
        for repeated in 0..self.count.saturating_sub(rows.len()) {
            rows.push(rows[repeated]);
        }
        rows.truncate(self.count);
        rows
    }

    /// For each sequence of the parts, its rows and which of their tokens it has.
    fn pieces(&self) -> Vec<Vec<(&[u8], Range<usize>)>> {
        let mut sequences = vec![Vec::new(); self.found];
        for (at, window, own) in self.loaded() {
            for piece in window.pieces(own.clone()) {
                let row = window.rows.row_at(window.rows.starts[piece.row as usize]);
                let tokens = piece.start as usize..(piece.start + piece.len) as usize;
                sequences[at + piece.sequence as usize - own.start].push((row, tokens));
            }
        }
        sequences
    }

    /// Lets go of the windows.
    pub fn decode(self, memory: &mut Reservation) -> Result<RecordBatch> {
        let what = format_args!("a batch of {} rows", self.count);
        let (codec, Gatherer { columns, packing, .. }) = (self.codec(), &*self.gatherer);
        if let Some(packing) = packing.as_ref().filter(|_| self.is_packed_now()) {
            let pieces = self.pieces();
            let sequences = pieces.iter().cycle().take(self.count);
            let (rows, tokens): (Vec<_>, Vec<_>) = sequences.clone().flatten().cloned().unzip();
            let kept: Vec<_> = tokens.iter().map(Range::len).collect();
            let share = |(row, kept): (&&[u8], &usize)| row.len() * kept / codec.tag(row) as usize;
            let per_token = packing.repeated_bytes() * kept.iter().sum::<usize>();
            memory.grow(rows.iter().zip(&kept).map(share).sum::<usize>() + per_token, what)?;
            let sizes: Vec<_> = sequences.map(Vec::len).collect();
            return packing.joined(&codec.decode_slices(&rows, &tokens)?, &kept, &sizes);
        }
        let rows = self.rows();
        memory.grow(rows.iter().map(|row| row.len()).sum(), what)?;
        let mut decoded = codec.decode(&rows)?;
        if decoded.num_columns() > *columns {
            decoded = decoded.project(&Vec::from_iter(0..*columns))?;
        }
        let mut stays = Vec::new();
        for (at, window, own) in self.loaded() {
            for (row, rows) in window.thinned(own.clone()) {
                stays.resize(self.found, None);
                stays[at + row - own.start] = Some(rows);
            }
        }
        match packing.as_ref().filter(|_| !stays.is_empty()) {
            Some(packing) => packing
                .thinned(&decoded, &Vec::from_iter(stays.into_iter().cycle().take(self.count))),
            None => Ok(decoded),
        }
    }
}
