//! `pack_mode = 'whole'`: sequences that are made once, before the snapshot.
//!
//! A row that is too long is stored with one element to spare, so that padding cuts it and counts
//! it like any other. On its way to a snapshot, a sequence also lists the numbers of its rows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::arrangement::{Arrangement, RowNumbering, RowOrder};
use super::rules::EpochRules;
use super::sequences::Packing;
use super::windows::Windows;
use super::writer::RunWriter;
use super::{Snapshot, provenance};
use crate::batch::Cuts;
use crate::epoch::pieces::{best_fit, next_fit};
use crate::error::Result;
use crate::memory::Kind;
use crate::query::{Flow, Operator, Relation, Sink};
use crate::rows::{Target, appended, batch_of, chunk_ranges, int64_lists, untyped, with_columns};
use crate::task::{Driver, Memo, TaskContext};
use crate::wire;

const SHUFFLED: Arrangement = Arrangement {
    order: RowOrder::Shuffled,
    numbering: Some(RowNumbering::Counted),
    ..Arrangement::ORDERED
};

impl Packing {
    /// For rows that are stored as they are, and that each epoch packs.
    pub fn checked(&self, rows: Relation) -> Relation {
        let (widths, row_wise) = (rows.widths[..self.names.len()].to_vec(), rows.row_wise.clone());
        let packing = self.clone();
        let mut rows = rows.then(&self.rows, |input| CheckLengths { input, packing, losses: None });
        (rows.widths, rows.row_wise) = (widths, row_wise);
        rows
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct PackedOnce {
    packing: Packing,
    shuffled: bool,
    lists_rows: bool,
    /// Only of the tasks that ran in this process.
    #[serde(skip)]
    losses: Arc<Mutex<Losses>>,
}

/// The tokens that were cut, by partition, since a partition may run again.
#[derive(Default)]
struct Losses {
    tokens: BTreeMap<usize, u64>,
    unfinished: BTreeSet<usize>,
}

impl PackedOnce {
    pub fn new(packing: &Packing, shuffled: bool) -> Self {
        Self { packing: packing.clone(), shuffled, lists_rows: false, losses: Arc::default() }
    }

    /// For `describe`.
    pub fn line(&self) -> String {
        let order = if self.shuffled { "shuffled" } else { "in their order" };
        format!("Pack rows, {order}, into sequences of {}", self.packing.length)
    }

    /// The tokens that the last run has cut, and whether it has rows still to come.
    pub fn cut_tokens(&self) -> (u64, bool) {
        let losses = self.losses.lock();
        (losses.tokens.values().sum(), !losses.unfinished.is_empty())
    }

    /// With `by_partition`, a shuffled sequence has the rows of only one partition, so that it need
    /// not wait for the others. With `lists_rows`, the result is for [`RowNumbering::Listed`].
    pub fn run(
        &self,
        mut rows: Relation,
        by_partition: bool,
        lists_rows: bool,
        driver: &Driver,
    ) -> Result<Relation> {
        let (packing, once) = (self.packing.clone(), Self { lists_rows, ..self.clone() });
        let (widths, row_wise) =
            (rows.widths[..packing.names.len()].to_vec(), rows.row_wise.take());
        *self.losses.lock() =
            Losses { unfinished: (0..rows.partitions).collect(), ..Losses::default() };
        let numbers = lists_rows.then(|| DataType::new_list(DataType::Int64, true));
        let (schema, losses) = (with_columns(&packing.sequences, numbers), Some(once.clone()));
        let mut rows =
            rows.then(&self.packing.rows, |input| CheckLengths { input, packing, losses });
        rows.widths = widths.clone();
        let mut sequences = match (self.shuffled, by_partition) {
            (true, true) => rows.then(&schema, |input| PackPartition { input, once }),
            (false, _) => rows.then(&schema, |input| PackInOrder { input, once }),
            (true, false) => {
                let like = Snapshot::empty(&self.packing.rows, SHUFFLED, &rows.widths)?;
                let shuffled =
                    Arc::new(like.build(rows, &Target::Temporary(Kind::Shuffle), driver)?);
                let (bytes, counts) =
                    (shuffled.bytes(), shuffled.provenance(&driver.context)?.partitions.clone());
                let operator = PackWindows { shuffled, counts, once, windows: Memo::default() };
                Relation::new(&schema, operator.windows(&driver.context)?.count(), bytes, operator)
            }
        };
        (sequences.widths, sequences.row_wise) = (widths, row_wise.filter(|_| by_partition));
        Ok(sequences)
    }

    /// Makes a sequence of each next `sizes` of `rows`, which have those `numbers`. One that is
    /// empty is left out.
    fn joined(
        &self,
        rows: &RecordBatch,
        sizes: &[usize],
        numbers: impl Iterator<Item = u64>,
    ) -> Result<RecordBatch> {
        let mut kept = self.packing.lengths(rows)?;
        kept.iter_mut().for_each(|length| *length = (self.packing.length + 1).min(*length));
        let (mut rest, mut filled, mut counts, mut waiting) =
            (&kept[..], Vec::new(), Vec::new(), 0);
        for &size in sizes {
            let own = rest.split_off(..size).unwrap_or_default();
            waiting += size;
            if own.iter().any(|&length| length > 0) {
                filled.push(std::mem::take(&mut waiting));
                counts.push(own.iter().filter(|&&length| length > 0).count());
            }
        }
        let sequences = self.packing.joined(rows, &kept, &filled)?;
        if !self.lists_rows {
            return Ok(sequences);
        }
        let numbers = numbers.zip(&kept).filter(|it| *it.1 > 0).map(|it| it.0 as i64);
        appended(&sequences, int64_lists(OffsetBuffer::from_lengths(counts), numbers.collect()))
    }

    /// Tells the writer how many rows some partitions had, in a row whose other columns are null.
    fn tell_counts(&self, counts: &[u64], sink: Sink) -> Flow {
        if !self.lists_rows {
            return Ok(());
        }
        let nulls =
            self.packing.sequences.fields().iter().map(|it| new_null_array(it.data_type(), 1));
        let bounds = OffsetBuffer::from_lengths([counts.len()]);
        let counts = int64_lists(bounds, counts.iter().map(|&rows| rows as i64).collect());
        sink(untyped(nulls.chain([counts]).collect(), 1)?)
    }

    fn pack_window(
        &self,
        windows: &Windows,
        window: usize,
        context: &TaskContext,
        sink: Sink,
    ) -> Flow {
        let (packing, numbers) = (&self.packing, windows.numbers(window, context)?);
        let loaded = windows.load_indexed(window, context)?;
        let (mut rows, indexes) = (loaded.rows, loaded.indexes);
        let what = "packing a window of rows";
        let _memory = context.pool.reserve(Kind::Shuffle, rows.starts.len() * 48, what)?;
        let mut lengths = Vec::with_capacity(rows.starts.len());
        rows.chunks()
            .try_for_each(|chunk| packing.lengths(&chunk?).map(|it| lengths.extend(it)))?;
        let placed = best_fit(&lengths, packing.length).zip(rows.starts.iter().zip(indexes));
        let mut placed: Vec<_> =
            placed.filter_map(|(at, (&start, index))| Some((at?, start, index))).collect();
        placed.sort_by_key(|&(sequence, ..)| sequence);
        rows.starts = placed.iter().map(|&(_, start, _)| start).collect();
        let sequences: Vec<_> = placed.chunk_by(|a, b| a.0 == b.0).collect();
        let bytes = sequences.iter().map(|own| own.iter().map(|it| rows.row_at(it.1).len()).sum());
        let mut first = 0;
        chunk_ranges(bytes).into_iter().try_for_each(|chunk| {
            let sizes: Vec<_> = sequences[chunk].iter().map(|rows| rows.len()).collect();
            let range = first..first + sizes.iter().sum::<usize>();
            first = range.end;
            let own = placed[range.clone()].iter().flat_map(|it| numbers.of(it.2));
            sink(self.joined(&rows.decode(range)?, &sizes, own)?)
        })
    }
}

/// Refuses a row whose lists differ in length, and counts the tokens that will be cut, if any will.
#[derive(Deserialize, Serialize)]
struct CheckLengths {
    input: Relation,
    packing: Packing,
    losses: Option<PackedOnce>,
}

#[typetag::serde]
impl Operator for CheckLengths {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (packing, mut lost) = (&self.packing, 0);
        let losses = self.losses.as_ref().map(|once| &once.losses);
        self.input.run(partition, context, &mut |batch| {
            let batch = batch_of(&packing.rows, batch.columns().to_vec(), batch.num_rows())?;
            let lengths = packing.lengths(&batch)?.into_iter();
            lost += lengths.map(|length| length.saturating_sub(packing.length) as u64).sum::<u64>();
            losses.inspect(|losses| _ = losses.lock().tokens.insert(partition, lost));
            sink(batch)
        })?;
        if let Some(losses) = losses {
            losses.lock().unfinished.remove(&partition);
            Cuts { by_pack: lost, ..Cuts::default() }.note();
        }
        Ok(())
    }
}

#[derive(Deserialize, Serialize)]
struct PackInOrder {
    input: Relation,
    once: PackedOnce,
}

#[typetag::serde]
impl Operator for PackInOrder {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (once, packing, mut done) = (&self.once, &self.once.packing, 0);
        let mut give = |rows: RecordBatch, sizes: &[usize], sink: Sink| {
            let first = provenance::number(partition, done);
            done += rows.num_rows() as u64;
            sink(once.joined(&rows, sizes, first..)?)
        };
        let mut waiting = RecordBatch::new_empty(Arc::clone(&packing.rows));
        self.input.run(partition, context, &mut |batch| {
            let all = concat_batches(&packing.rows, [&waiting, &batch])?;
            let mut sizes = next_fit(&packing.lengths(&all)?, packing.length);
            let open = sizes.pop().unwrap_or(0);
            waiting = all.slice(all.num_rows() - open, open);
            give(all.slice(0, all.num_rows() - open), &sizes, sink)
        })?;
        let sizes = next_fit(&packing.lengths(&waiting)?, packing.length);
        give(waiting, &sizes, sink)?;
        once.tell_counts(&[done], sink)
    }
}

/// Packs each window of shuffled rows by itself.
#[derive(Deserialize, Serialize)]
struct PackWindows {
    #[serde(with = "wire::shared")]
    shuffled: Arc<Snapshot>,
    /// The rows of each partition that those were stored from.
    counts: Vec<u64>,
    once: PackedOnce,
    #[serde(skip)]
    windows: Memo<Windows>,
}

#[typetag::serde]
impl Operator for PackWindows {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.once.pack_window(&*self.windows(context)?, partition, context, sink)?;
        self.once.tell_counts(if partition == 0 { &self.counts } else { &[] }, sink)
    }
}

impl PackWindows {
    /// With no seed, so that one snapshot serves them all.
    fn windows(&self, context: &TaskContext) -> Result<Arc<Windows>> {
        self.windows.get_or_make(|| Windows::new(&self.shuffled, EpochRules::default(), 1, context))
    }
}

/// Shuffles the rows of each partition, and packs them.
#[derive(Deserialize, Serialize)]
struct PackPartition {
    input: Relation,
    once: PackedOnce,
}

#[typetag::serde]
impl Operator for PackPartition {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let like = Snapshot::empty(&self.once.packing.rows, SHUFFLED, &self.input.widths)?;
        let writer = RunWriter::new(&like, &Target::Temporary(Kind::Shuffle));
        let stored = writer.partition(&self.input, partition, 0, context)?;
        let rows = Arc::new(like.with_sections([stored.runs]));
        let windows = Windows::new(&rows, EpochRules::default(), 1, context)?;
        (0..windows.count())
            .try_for_each(|it| self.once.pack_window(&windows, it, context, sink))?;
        self.once.tell_counts(&stored.partitions, sink)
    }
}
