//! `pack`: whole rows end to end in sequences of one length, made once, before the snapshot.
//!
//! A stored sequence has each column's lists joined, and then the lengths of its rows, from which
//! `__positions` and `__segments` are made for each batch. A row that is too long is stored with
//! one element to spare, so that padding cuts it and counts it like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, ListArray, RecordBatch, StructArray, UInt32Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat_batches, take};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::{ColumnarValue, Expr, Volatility, col, create_udf};
use parking_lot::Mutex;

use crate::batch::{Column, Layout, POSITIONS, Padding};
use crate::error::{Error, Result};
use crate::functions::{Call, compact};
use crate::memory::Kind;
use crate::query::{Relation, batch_of};
use crate::rows::{Target, chunk_ranges, plain_type};
use crate::snapshot::{Arrangement, Snapshot, Windows};
use crate::spec::Ending;
use crate::work::Work;

const LENGTHS: &str = "lengths";

#[derive(Clone)]
pub(super) struct Packing {
    length: usize,
    shuffled: bool,
    /// What the query calls each stored column.
    names: Vec<String>,
    /// Of the rows before they are packed, and after.
    rows: SchemaRef,
    pub stored: DFSchemaRef,
    losses: Arc<Mutex<Losses>>,
}

/// The tokens that were cut, by piece, since a piece may run again.
#[derive(Default)]
struct Losses {
    tokens: BTreeMap<usize, u64>,
    unfinished: BTreeSet<usize>,
}

fn numbers() -> DataType {
    DataType::new_list(DataType::Int64, true)
}

/// The type of `data_type`'s packed values, if it is a list or a struct of lists.
fn packed_type(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::List(item) | DataType::FixedSizeList(item, _) => {
            Some(DataType::List(Arc::clone(item)))
        }
        DataType::Struct(fields) if !fields.is_empty() => {
            let field = |field: &Arc<Field>| {
                Some(Field::new(field.name(), packed_type(field.data_type())?, true))
            };
            Some(DataType::Struct(fields.iter().map(field).collect::<Option<_>>()?))
        }
        _ => None,
    }
}

/// The stored column that `late` gives, or looks each element of up.
fn stored_column(late: &Expr) -> Option<&datafusion::common::Column> {
    match (late, Call::of(late)) {
        (Expr::Column(column), _) => Some(column),
        (_, Some((call, [keys]))) if call.definition.name == "lookup" => stored_column(keys),
        _ => None,
    }
}

impl Packing {
    /// Fixes the length of each of `columns`, and adds the two that packing gives.
    pub fn new(
        length: usize,
        ending: &Ending,
        stored: &DFSchema,
        columns: &mut Vec<Column>,
        late: &mut Vec<Expr>,
    ) -> Result<Self> {
        if ending.shuffled && (ending.sorted || ending.limit.is_some() || ending.offset > 0) {
            return Err(Error::setting("pack joins rows from all over, so the query cannot also group or limit its shuffle")
                .with_help("end the query with ORDER BY random() alone; a LIMIT can go in a subquery"));
        }
        let mut fields: Vec<_> =
            stored.fields().iter().map(|field| field.as_ref().clone()).collect();
        let mut names = vec![String::new(); fields.len()];
        for (column, late) in columns.iter_mut().zip(late.iter()) {
            let index = stored_column(late).and_then(|own| stored.maybe_index_of_column(own));
            let packed = |index: usize| {
                Some((index, packed_type(&plain_type(fields[index].data_type()).ok()?)?))
            };
            let Some((index, data_type)) = index.and_then(packed) else {
                return Err(Error::setting(format!("pack needs each column to be a list that is computed once, and \"{}\" is not", column.name))
                    .with_help("leave it out, compute it in a subquery, or repeat it for each token with array_repeat")
                    .at(column.span));
            };
            (fields[index], names[index]) =
                (Field::new(fields[index].name(), data_type, true), column.name.clone());
            let mut padding = match &column.layout {
                Layout::Plain => Padding::default(),
                Layout::Pad(padding)
                    if padding.lengths.first().is_none_or(Option::is_none)
                        && !padding.left
                        && !padding.keep_last
                        && padding.multiple == 1 =>
                {
                    padding.clone()
                }
                _ => {
                    return Err(Error::setting(format!(
                        "pack chooses the layout of \"{}\"",
                        column.name
                    ))
                    .with_help(
                        "give pad only a value =>, and cut a list with a slice such as x[:512]",
                    )
                    .at(column.span));
                }
            };
            padding.lengths.splice(..padding.lengths.len().min(1), [Some(length)]);
            column.layout = Layout::Pad(padding);
        }
        fields.push(Field::new(LENGTHS, numbers(), true));
        let added: [(&str, Numbering); 2] =
            [(POSITIONS, |_, place| place), ("__segments", |row, _| row + 1)];
        for (name, number) in added {
            let padding = Padding { lengths: vec![Some(length)], bare: true, ..Padding::default() };
            columns.push(Column { name: name.into(), layout: Layout::Pad(padding), span: None });
            let numbered = move |arguments: &[ColumnarValue]| {
                Ok(numbered(&arguments[0].to_array(1)?, number)?.into())
            };
            late.push(
                create_udf(
                    name,
                    vec![numbers()],
                    numbers(),
                    Volatility::Immutable,
                    Arc::new(numbered),
                )
                .call(vec![col(LENGTHS)]),
            );
        }
        let rows = Arc::new(Schema::new(fields[..names.len()].to_vec()));
        let stored = Arc::new(DFSchema::try_from(Schema::new(fields))?);
        Ok(Self { length, shuffled: ending.shuffled, names, rows, stored, losses: Arc::default() })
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

    pub fn run(&self, rows: Relation, work: &Work) -> Result<Relation> {
        let (this, widths) = (self.clone(), rows.widths[..self.names.len()].to_vec());
        *self.losses.lock() =
            Losses { unfinished: (0..rows.pieces).collect(), ..Losses::default() };
        let mut rows = rows.wrap(&self.rows, move |rows, piece, work, sink| {
            let mut lost = 0;
            rows.run(piece, work, &mut |batch| {
                let batch = batch_of(&this.rows, batch.columns().to_vec(), batch.num_rows())?;
                let lengths = this.lengths(&batch)?.into_iter();
                lost +=
                    lengths.map(|length| length.saturating_sub(this.length) as u64).sum::<u64>();
                this.losses.lock().tokens.insert(piece, lost);
                sink(batch)
            })?;
            this.losses.lock().unfinished.remove(&piece);
            Ok(())
        });
        rows.widths = widths.clone();
        let mut sequences = self.sequences(rows, work)?;
        sequences.widths = widths;
        Ok(sequences)
    }

    fn sequences(&self, rows: Relation, work: &Work) -> Result<Relation> {
        let this = self.clone();
        if !self.shuffled {
            return Ok(rows.wrap(self.stored.as_arrow(), move |rows, piece, work, sink| {
                let mut waiting = RecordBatch::new_empty(Arc::clone(&this.rows));
                rows.run(piece, work, &mut |batch| {
                    let all = concat_batches(&this.rows, [&waiting, &batch])?;
                    let mut sizes = in_order(&this.lengths(&all)?, this.length);
                    let open = sizes.pop().unwrap_or(0);
                    waiting = all.slice(all.num_rows() - open, open);
                    sink(this.joined(&all.slice(0, all.num_rows() - open), &sizes)?)
                })?;
                sink(this.joined(&waiting, &in_order(&this.lengths(&waiting)?, this.length))?)
            }));
        }
        // With no seed, so that one snapshot serves them all.
        let target = Target::Temporary(Kind::Shuffle);
        let shuffled =
            Arc::new(Snapshot::build(rows, &self.rows, Arrangement::Shuffled, &target, work)?);
        let windows = Windows::new(&shuffled, 0, 0, None, work)?;
        let pieces = shuffled.rows().checked_sub(1).map_or(0, |last| windows.containing(last) + 1);
        Ok(Relation::new(
            self.stored.as_arrow(),
            pieces,
            shuffled.bytes(),
            move |window, work, sink| {
                let mut loaded = windows.load(window, work)?;
                let _memory = work.pool.reserve(
                    Kind::Shuffle,
                    loaded.starts.len() * 48,
                    "packing a window of rows",
                )?;
                let mut lengths = Vec::with_capacity(loaded.starts.len());
                loaded
                    .chunks()
                    .try_for_each(|chunk| this.lengths(&chunk?).map(|more| lengths.extend(more)))?;
                let mut placed: Vec<_> = best_fit(&lengths, this.length)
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
                    sink(this.joined(&loaded.decode(range)?, &sizes)?)
                })
            },
        ))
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
        columns
            .push(list_of(OffsetBuffer::from_lengths(counts.iter().copied()), lengths.collect()));
        batch_of(self.stored.inner(), columns, counts.len())
    }
}

fn list_of(offsets: OffsetBuffer<i32>, values: Vec<i64>) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(DataType::Int64, true));
    Arc::new(ListArray::new(item, offsets, Arc::new(Int64Array::from(values)), None))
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

/// A token's number, from its row's place in the sequence and its own in the row.
type Numbering = fn(i64, i64) -> i64;

/// The number of each token of each sequence.
fn numbered(lengths: &ArrayRef, number: Numbering) -> Result<ArrayRef> {
    let (offsets, lengths) = compact(lengths)?;
    let lengths = lengths.as_primitive::<Int64Type>().values();
    let mut values = Vec::with_capacity(lengths.iter().sum::<i64>() as usize);
    let mut ends = vec![0];
    for rows in offsets.windows(2) {
        for (row, &length) in (0..).zip(&lengths[rows[0] as usize..rows[1] as usize]) {
            values.extend((0..length).map(|place| number(row, place)));
        }
        ends.push(values.len() as i32);
    }
    Ok(list_of(OffsetBuffer::new(ends.into()), values))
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
