//! Stored rows that can be read again: a whole result, or some hash buckets of one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;

use super::Relation;
use super::relation::Sink;
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::rows::{
    Arena, Codec, Loaded, Portable, ROW_OVERHEAD_BYTES, Run, Target, Unpacker, batch_bytes,
};
use crate::work::{CHUNK_BYTES, Parcel, Work};

pub(super) const SPILL: Target = Target::Temporary(Kind::Query);

/// A run whose rows are in order of bucket.
#[derive(Clone)]
pub(super) struct BucketedRun {
    pub run: Arc<Run>,
    /// The first block of each bucket, and then the number of blocks.
    pub starts: Arc<[u32]>,
}

impl Portable for BucketedRun {
    fn pack(&self, parcel: &mut Parcel) -> Result<()> {
        (Arc::clone(&self.run), self.starts.to_vec()).pack(parcel)
    }

    fn unpack(from: &mut Unpacker) -> Result<Self> {
        Ok(Self { run: from.take()?, starts: from.take::<Vec<u32>>()?.into() })
    }
}

#[derive(Clone)]
pub(super) struct Part {
    pub codec: Arc<Codec>,
    pub runs: Arc<[BucketedRun]>,
    pub buckets: Range<usize>,
}

type Span<'a> = (&'a Run, Range<usize>);

impl Part {
    /// Runs `input` and stores its rows in their order.
    pub fn store(input: &Relation, work: &Work) -> Result<Self> {
        let stored = Self::store_if_within(input, usize::MAX, work)?;
        stored.ok_or_else(|| Error::internal("stored rows outgrew the address space"))
    }

    /// Like [`Self::store`], but gives up as soon as the rows weigh more than `max_weight`.
    pub fn store_if_within(
        input: &Relation,
        max_weight: usize,
        work: &Work,
    ) -> Result<Option<Self>> {
        let codec = Codec::new(&input.schema)?;
        // By piece, so that a piece that runs twice counts once.
        let weights: Vec<_> = (0..input.pieces).map(|_| AtomicUsize::new(0)).collect();
        let total = AtomicUsize::new(0);
        let is_over = || total.load(Ordering::Relaxed) > max_weight;
        let pieces = work.each_anywhere(input.pieces, |piece, work| {
            if is_over() {
                return Ok(None);
            }
            let mut arena = Arena::new(&codec, Kind::Query, work);
            let (mut runs, mut weight) = (Vec::new(), 0);
            let mut write = |arena: &Arena| {
                let run = Run::write_evenly(arena, &arena.order(), &SPILL, work)?;
                runs.push(BucketedRun { starts: [0, run.all().end as u32].into(), run });
                Ok(())
            };
            let outcome = input.run(piece, work, &mut |batch| {
                weight += batch_bytes(&batch) + batch.num_rows() * ROW_OVERHEAD_BYTES;
                let more =
                    weight.saturating_sub(weights[piece].fetch_max(weight, Ordering::Relaxed));
                if total.fetch_add(more, Ordering::Relaxed) + more > max_weight {
                    return Err(Error::closed());
                }
                arena.extend(&batch, None, &mut write)
            });
            if is_over() {
                return Ok(None);
            }
            outcome?;
            if arena.rows() > 0 {
                write(&arena)?;
            }
            Ok(Some((runs, weight)))
        })?;
        // On a cluster, `total` has seen only this executor's pieces.
        let pieces = (pieces.into_iter().collect::<Option<Vec<_>>>())
            .filter(|pieces| pieces.iter().map(|piece| piece.1).sum::<usize>() <= max_weight);
        Ok(pieces.map(|pieces| {
            let runs = pieces.into_iter().flat_map(|piece| piece.0).collect();
            Self { codec, runs, buckets: 0..1 }
        }))
    }

    fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        let Range { start, end } = self.buckets;
        (self.runs.iter())
            .map(move |each| (&*each.run, each.starts[start] as usize..each.starts[end] as usize))
            .filter(|(_, blocks)| !blocks.is_empty())
    }

    pub fn weight(&self) -> usize {
        self.spans().map(|(run, blocks)| run.weight_in(blocks)).sum()
    }

    pub fn rows(&self) -> usize {
        self.spans().map(|(run, blocks)| run.rows_in(blocks)).sum()
    }

    /// The blocks in order, in groups of up to `max_weight`, or one block if that is more.
    fn groups(&self, max_weight: usize) -> Vec<Vec<Span<'_>>> {
        let mut groups: Vec<Vec<Span>> = Vec::new();
        let mut room = 0;
        for (run, blocks) in self.spans() {
            for block in blocks {
                let weight = run.weight_in(block..block + 1);
                if weight > room {
                    groups.push(Vec::new());
                    room = max_weight;
                }
                room = room.saturating_sub(weight);
                let Some(group) = groups.last_mut() else { continue };
                match group.last_mut() {
                    Some((last, blocks)) if std::ptr::eq(*last, run) => blocks.end += 1,
                    _ => group.push((run, block..block + 1)),
                }
            }
        }
        groups
    }

    /// The rows in order, as parts of up to `max_weight`, or of one block if that is more.
    pub fn split(&self, max_weight: usize) -> Vec<Self> {
        let mut runs = self.runs.iter().map(|each| &each.run).peekable();
        let mut owned = |(run, blocks): Span| {
            while runs.next_if(|next| !std::ptr::eq(Arc::as_ptr(next), run)).is_some() {}
            let starts = [blocks.start as u32, blocks.end as u32].into();
            Some(BucketedRun { run: Arc::clone(runs.peek()?), starts })
        };
        let part = |spans: Vec<Span>| Self {
            codec: Arc::clone(&self.codec),
            runs: spans.into_iter().filter_map(&mut owned).collect(),
            buckets: 0..1,
        };
        self.groups(max_weight).into_iter().map(part).collect()
    }

    /// All the rows as one batch, with what counts it.
    pub fn load_all(&self, what: &str, work: &Work) -> Result<(RecordBatch, Reservation)> {
        let mut all = None;
        self.load(usize::MAX, what, work, |batch, memory, _| {
            all = Some((batch, memory));
            Ok(())
        })?;
        all.ok_or_else(|| Error::internal("stored rows gave no batch"))
    }

    pub fn read(&self, work: &Work, sink: Sink) -> Result<()> {
        self.groups(CHUNK_BYTES).iter().try_for_each(|group| {
            let loaded =
                Loaded::read(&self.codec, group, Kind::Query, "a block of spilled rows", work)?;
            loaded.chunks().try_for_each(|chunk| sink(chunk?))
        })
    }

    /// Gives `take` the rows as batches of up to `max_weight`, and whether each is the only one.
    /// There is always at least one. `what` names the work if a batch does not fit.
    pub fn load(
        &self,
        max_weight: usize,
        what: &str,
        work: &Work,
        mut take: impl FnMut(RecordBatch, Reservation, bool) -> Result<()>,
    ) -> Result<()> {
        let mut groups = self.groups(max_weight);
        if groups.is_empty() {
            groups.push(Vec::new());
        }
        groups.iter().try_for_each(|group| {
            let loaded = Loaded::read(&self.codec, group, Kind::Query, what, work)?;
            let rows = loaded.starts.len();
            let memory =
                work.pool.reserve(Kind::Query, loaded.bytes() + rows * ROW_OVERHEAD_BYTES, what)?;
            let batch = loaded.decode(0..rows)?;
            drop(loaded);
            take(batch, memory, groups.len() == 1)
        })
    }

    /// The rows as a relation with a piece for each `piece_weight` or so.
    pub fn into_relation(self, piece_weight: usize) -> Relation {
        let mut pieces: Vec<Vec<BucketedRun>> = Vec::new();
        let mut weight = 0;
        for run in self.runs.iter() {
            match pieces.last_mut() {
                Some(piece) if weight < piece_weight => piece.push(run.clone()),
                _ => {
                    pieces.push(vec![run.clone()]);
                    weight = 0;
                }
            }
            let blocks =
                run.starts[self.buckets.start] as usize..run.starts[self.buckets.end] as usize;
            weight += run.run.weight_in(blocks);
        }
        let pieces: Vec<_> =
            pieces.into_iter().map(|runs| Self { runs: runs.into(), ..self.clone() }).collect();
        Relation::new(
            self.codec.schema(),
            pieces.len(),
            self.weight() as u64,
            move |piece, work, sink| pieces[piece].read(work, sink),
        )
    }
}

impl Relation {
    /// Runs this relation now, and gives one that reads the stored rows.
    pub fn stored(&self, work: &Work) -> Result<Self> {
        Ok(Part::store(self, work)?.into_relation(work.tuning.piece_bytes))
    }
}
