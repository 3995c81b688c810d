//! `pack`: whole rows end to end in sequences of one length, made once, before the snapshot.
//!
//! A stored sequence has each column's lists joined, and then the lengths of its rows, from which
//! `__positions` and `__segments` are made for each batch. A row that is too long is stored with
//! one element to spare, so that padding cuts it and counts it like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat_batches, take};
use arrow::datatypes::{Schema, SchemaRef};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::windows::Windows;
use super::writer::RunWriter;
use super::{Arrangement, Snapshot};
use crate::batch::Cuts;
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::query::{Flow, Operator, Relation, Sink};
use crate::rows::{Target, batch_of, chunk_ranges, compact, int64_lists};
use crate::task::{Driver, Memo, TaskContext};
use crate::wire;

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Packing {
    length: usize,
    shuffled: bool,
    /// What the query calls each stored column.
    names: Vec<String>,
    /// Of the rows before they are packed, and after.
    #[serde(with = "wire::schema")]
    rows: SchemaRef,
    #[serde(with = "wire::schema")]
    pub stored: SchemaRef,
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

impl Packing {
    /// `stored` has the columns that `names` are for, and after them the rows' lengths.
    pub fn new(length: usize, shuffled: bool, names: Vec<String>, stored: SchemaRef) -> Self {
        let rows = Arc::new(Schema::new(&stored.fields()[..names.len()]));
        Self { length, shuffled, names, rows, stored, losses: Arc::default() }
    }

    /// For `describe`.
    pub fn line(&self) -> String {
        let order = if self.shuffled { "shuffled" } else { "in their order" };
        format!("Pack rows, {order}, into sequences of {}", self.length)
    }

    /// The tokens that the last run has cut, and whether it has rows still to come.
    pub fn cut_tokens(&self) -> (u64, bool) {
        let losses = self.losses.lock();
        (losses.tokens.values().sum(), !losses.unfinished.is_empty())
    }

    /// With `by_partition`, a shuffled sequence has the rows of only one partition, so that it need
    /// not wait for the others.
    pub fn run(&self, mut rows: Relation, by_partition: bool, driver: &Driver) -> Result<Relation> {
        let (widths, row_wise) = (rows.widths[..self.names.len()].to_vec(), rows.row_wise.take());
        *self.losses.lock() =
            Losses { unfinished: (0..rows.partitions).collect(), ..Losses::default() };
        let mut rows =
            rows.then(&self.rows, |input| CountCutTokens { input, packing: self.clone() });
        rows.widths = widths.clone();
        let packing = self.clone();
        let mut sequences = match (self.shuffled, by_partition) {
            (true, true) => rows.then(&self.stored, |input| PackPartition { input, packing }),
            (true, false) => self.shuffled_sequences(rows, driver)?,
            (false, _) => rows.then(&self.stored, |input| PackInOrder { input, packing }),
        };
        (sequences.widths, sequences.row_wise) = (widths, row_wise.filter(|_| by_partition));
        Ok(sequences)
    }

    fn shuffled_sequences(&self, rows: Relation, driver: &Driver) -> Result<Relation> {
        let like = Snapshot::empty(&self.rows, Arrangement::Shuffled, &rows.widths)?;
        let shuffled = Arc::new(like.build(rows, &Target::Temporary(Kind::Shuffle), driver)?);
        let bytes = shuffled.bytes();
        let operator = PackWindows { shuffled, packing: self.clone(), windows: Memo::default() };
        let partitions = operator.windows(&driver.context)?.count();
        Ok(Relation::new(&self.stored, partitions, bytes, operator))
    }

    /// The length of each row, which all of its lists must have.
    fn lengths(&self, rows: &RecordBatch) -> Result<Vec<usize>> {
        let mut first: Option<(&str, Vec<usize>)> = None;
        for (column, name) in rows.columns().iter().zip(&self.names) {
            each_list(column, &mut |list| {
                let lengths = compact(list)?.0;
                let (other, known) =
                    first.get_or_insert_with(|| (name, lengths.lengths().collect()));
                match lengths.lengths().zip(known.iter()).find(|(ours, theirs)| ours != *theirs) {
                    Some((ours, theirs)) => Err(Error::data(format!(
                        "pack needs a row's lists to be of one length, and a row has {theirs} in \"{other}\" and {ours} in \"{name}\""
                    ))
                    .with_help("select only the lists that go token by token")),
                    None => Ok(Arc::clone(list)),
                }
            })?;
        }
        Ok(first.map(|(_, lengths)| lengths).unwrap_or_default())
    }

    /// Makes a sequence of each next `sizes` of `rows`. One that is empty is left out.
    fn joined(&self, rows: &RecordBatch, sizes: &[usize]) -> Result<RecordBatch> {
        let kept: Vec<_> =
            self.lengths(rows)?.into_iter().map(|length| length.min(self.length + 1)).collect();
        let (mut rest, mut totals, mut counts) = (&kept[..], Vec::new(), Vec::new());
        for &size in sizes {
            let own =
                rest.split_off(..size).unwrap_or_default().iter().filter(|&&length| length > 0);
            if own.clone().next().is_some() {
                totals.push(own.clone().sum());
                counts.push(own.count());
            }
        }
        let offsets = OffsetBuffer::from_lengths(totals);
        let mut join = |list: &ArrayRef| {
            let (starts, mut values) = compact(list)?;
            if values.len() > offsets[counts.len()] as usize {
                let items = starts
                    .iter()
                    .zip(&kept)
                    .flat_map(|(&start, &length)| (start as u32..).take(length));
                values = take(&values, &UInt32Array::from_iter_values(items), None)?;
            }
            let item = list.as_list::<i32>().clone().into_parts().0;
            Ok(Arc::new(ListArray::try_new(item, offsets.clone(), values, None)?) as ArrayRef)
        };
        let mut columns = rows
            .columns()
            .iter()
            .map(|column| each_list(column, &mut join))
            .collect::<Result<Vec<_>>>()?;
        let lengths = kept.iter().filter(|&&length| length > 0).map(|&length| length as i64);
        columns.push(int64_lists(
            OffsetBuffer::from_lengths(counts.iter().copied()),
            lengths.collect(),
        ));
        batch_of(&self.stored, columns, counts.len())
    }
}

#[derive(Deserialize, Serialize)]
struct CountCutTokens {
    input: Relation,
    packing: Packing,
}

#[typetag::serde]
impl Operator for CountCutTokens {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (packing, mut lost) = (&self.packing, 0);
        self.input.run(partition, context, &mut |batch| {
            let batch = batch_of(&packing.rows, batch.columns().to_vec(), batch.num_rows())?;
            let lengths = packing.lengths(&batch)?.into_iter();
            lost += lengths.map(|length| length.saturating_sub(packing.length) as u64).sum::<u64>();
            packing.losses.lock().tokens.insert(partition, lost);
            sink(batch)
        })?;
        packing.losses.lock().unfinished.remove(&partition);
        Cuts { by_pack: lost, ..Cuts::default() }.note();
        Ok(())
    }
}

#[derive(Deserialize, Serialize)]
struct PackInOrder {
    input: Relation,
    packing: Packing,
}

#[typetag::serde]
impl Operator for PackInOrder {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let packing = &self.packing;
        let mut waiting = RecordBatch::new_empty(Arc::clone(&packing.rows));
        self.input.run(partition, context, &mut |batch| {
            let all = concat_batches(&packing.rows, [&waiting, &batch])?;
            let mut sizes = in_order(&packing.lengths(&all)?, packing.length);
            let open = sizes.pop().unwrap_or(0);
            waiting = all.slice(all.num_rows() - open, open);
            sink(packing.joined(&all.slice(0, all.num_rows() - open), &sizes)?)
        })?;
        sink(packing.joined(&waiting, &in_order(&packing.lengths(&waiting)?, packing.length))?)
    }
}

/// Packs each window of shuffled rows by itself.
#[derive(Deserialize, Serialize)]
struct PackWindows {
    #[serde(with = "wire::shared")]
    shuffled: Arc<Snapshot>,
    packing: Packing,
    #[serde(skip)]
    windows: Memo<Windows>,
}

#[typetag::serde]
impl Operator for PackWindows {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        pack_window(&self.packing, &*self.windows(context)?, partition, context, sink)
    }
}

impl PackWindows {
    /// With no seed, so that one snapshot serves them all.
    fn windows(&self, context: &TaskContext) -> Result<Arc<Windows>> {
        self.windows.get_or_make(|| Windows::new(&self.shuffled, 0, 0, None, context))
    }
}

/// Shuffles the rows of each partition, and packs them.
#[derive(Deserialize, Serialize)]
struct PackPartition {
    input: Relation,
    packing: Packing,
}

#[typetag::serde]
impl Operator for PackPartition {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let like = Snapshot::empty(&self.packing.rows, Arrangement::Shuffled, &self.input.widths)?;
        let writer = RunWriter::new(&like, &Target::Temporary(Kind::Shuffle));
        let runs = writer.partition(&self.input, partition, 0, context)?;
        let windows = Windows::new(&Arc::new(like.with_sections([runs])), 0, 0, None, context)?;
        (0..windows.count())
            .try_for_each(|it| pack_window(&self.packing, &windows, it, context, sink))
    }
}

fn pack_window(
    packing: &Packing,
    windows: &Windows,
    window: usize,
    context: &TaskContext,
    sink: Sink,
) -> Flow {
    let mut loaded = windows.load(window, context)?;
    let _memory = context.pool.reserve(
        Kind::Shuffle,
        loaded.starts.len() * 48,
        "packing a window of rows",
    )?;
    let mut lengths = Vec::with_capacity(loaded.starts.len());
    loaded
        .chunks()
        .try_for_each(|chunk| packing.lengths(&chunk?).map(|more| lengths.extend(more)))?;
    let mut placed: Vec<_> = best_fit(&lengths, packing.length)
        .zip(&loaded.starts)
        .filter_map(|(at, &start)| Some((at?, start)))
        .collect();
    placed.sort_by_key(|&(sequence, _)| sequence);
    loaded.starts = placed.iter().map(|&(_, start)| start).collect();
    let sequences: Vec<_> = placed.chunk_by(|a, b| a.0 == b.0).collect();
    let bytes = sequences
        .iter()
        .map(|rows| rows.iter().map(|&(_, start)| loaded.row_at(start).len()).sum());
    let mut first = 0;
    chunk_ranges(bytes).into_iter().try_for_each(|chunk| {
        let sizes: Vec<_> = sequences[chunk].iter().map(|rows| rows.len()).collect();
        let range = first..first + sizes.iter().sum::<usize>();
        first = range.end;
        sink(packing.joined(&loaded.decode(range)?, &sizes)?)
    })
}

/// Changes the lists of a column that is a list or a struct of them. A null struct's are null.
fn each_list(
    column: &ArrayRef,
    change: &mut dyn FnMut(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let Some(structs) = column.as_struct_opt() else { return change(column) };
    let is_null = arrow::compute::is_null(column)?;
    let lists = structs
        .columns()
        .iter()
        .map(|list| each_list(&arrow::compute::nullif(list, &is_null)?, change));
    Ok(Arc::new(StructArray::try_new(
        structs.fields().clone(),
        lists.collect::<Result<_>>()?,
        None,
    )?))
}

/// How many rows each sequence gets, if a row that does not fit starts the next.
fn in_order(lengths: &[usize], capacity: usize) -> Vec<usize> {
    let (mut sizes, mut used) = (Vec::new(), 0);
    for &length in lengths {
        match sizes.last_mut() {
            Some(size) if used + length <= capacity => *size += 1,
            _ => {
                sizes.push(1);
                used = 0;
            }
        }
        used += length;
    }
    sizes
}

/// The sequence of each row that is not empty: the fullest so far that has room for it. The rows
/// are not sorted by length first, so a sequence is a random mix.
fn best_fit(lengths: &[usize], capacity: usize) -> impl Iterator<Item = Option<u32>> {
    let (mut open, mut count) = (BTreeSet::new(), 0);
    lengths.iter().map(move |&length| {
        let length = Some(length.min(capacity)).filter(|&length| length > 0)?;
        let (room, sequence) =
            open.range((length, 0)..).next().copied().unwrap_or((capacity, count));
        count += u32::from(!open.remove(&(room, sequence)));
        if room > length {
            open.insert((room - length, sequence));
        }
        Some(sequence)
    })
}
