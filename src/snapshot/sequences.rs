//! Joins rows into packed sequences.
//!
//! A sequence has each column's lists joined, and then the lengths of its rows, from which
//! `__positions` and `__segments` are made for each batch.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Int64Type, SchemaRef};
use serde::{Deserialize, Serialize};

use super::tags::has_length;
use crate::error::{Error, Result};
use crate::rows::{batch_of, compact, int64_lists, item_of, least_bytes, untyped};
use crate::wire;

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Packing {
    pub length: usize,
    /// What the query calls each stored column.
    pub names: Vec<String>,
    /// Before they are packed.
    #[serde(with = "wire::schema")]
    pub rows: SchemaRef,
    #[serde(with = "wire::schema")]
    pub sequences: SchemaRef,
}

impl Packing {
    /// What the columns that are no lists take for each token.
    pub fn repeated_bytes(&self) -> usize {
        let types = self.rows.fields().iter().map(|field| field.data_type());
        types.filter(|it| !has_length(it)).map(least_bytes).sum()
    }

    /// The length of each row, which all of its lists must have.
    pub(super) fn lengths(&self, rows: &RecordBatch) -> Result<Vec<usize>> {
        let mut first: Option<(&str, Vec<usize>)> = None;
        for (column, name) in rows.columns().iter().zip(&self.names) {
            each_leaf(column, &mut |list| {
                if !has_length(list.data_type()) {
                    return Ok(Arc::clone(list));
                }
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

    /// Makes a sequence of each next `sizes` of `rows`, from the first `kept` tokens of each. What
    /// is no list is repeated for each of its row's tokens.
    pub fn joined(
        &self,
        rows: &RecordBatch,
        kept: &[usize],
        sizes: &[usize],
    ) -> Result<RecordBatch> {
        let (mut rest, mut totals, mut counts) = (kept, Vec::new(), Vec::new());
        for &size in sizes {
            let own = rest.split_off(..size).unwrap_or_default();
            totals.push(own.iter().sum());
            counts.push(own.iter().filter(|&&length| length > 0).count());
        }
        if totals.iter().sum::<usize>() > i32::MAX as usize {
            return Err(Error::setting("a batch has more tokens than int32 can count")
                .with_help("lower --batch"));
        }
        let offsets = OffsetBuffer::<i32>::from_lengths(totals);
        let mut join = |column: &ArrayRef| {
            let (item, values) = if has_length(column.data_type()) {
                let (starts, mut values) = compact(column)?;
                if values.len() > offsets[sizes.len()] as usize {
                    let items = starts.iter().zip(kept);
                    let items = items.flat_map(|(&start, &length)| (start as u32..).take(length));
                    values = take(&values, &UInt32Array::from_iter_values(items), None)?;
                }
                (item_of(column.data_type())?, values)
            } else {
                let rows =
                    (0..).zip(kept).flat_map(|(row, &length)| std::iter::repeat_n(row, length));
                let item = Field::new_list_field(column.data_type().clone(), true);
                (Arc::new(item), take(column, &UInt32Array::from_iter_values(rows), None)?)
            };
            Ok(Arc::new(ListArray::try_new(item, offsets.clone(), values, None)?) as ArrayRef)
        };
        let columns = rows.columns()[..self.names.len()].iter();
        let mut columns = columns.map(|it| each_leaf(it, &mut join)).collect::<Result<Vec<_>>>()?;
        let lengths = kept.iter().filter(|&&length| length > 0).map(|&length| length as i64);
        columns.push(int64_lists(OffsetBuffer::from_lengths(counts), lengths.collect()));
        batch_of(&self.sequences, columns, sizes.len())
    }

    /// `sequences` with only those rows that stay, where `stays` says of a sequence which they are.
    pub fn thinned(
        &self,
        sequences: &RecordBatch,
        stays: &[Option<&[bool]>],
    ) -> Result<RecordBatch> {
        let (bounds, lengths) = compact(sequences.column(self.names.len()))?;
        let lengths = lengths.as_primitive::<Int64Type>().values().iter();
        let mut kept: Vec<_> = lengths.map(|&length| length as usize).collect();
        let offsets = OffsetBuffer::<i32>::from_lengths(kept.iter().copied());
        let mut part = |list: &ArrayRef| {
            let (item, values) = (item_of(list.data_type())?, compact(list)?.1);
            Ok(Arc::new(ListArray::try_new(item, offsets.clone(), values, None)?) as ArrayRef)
        };
        let columns = sequences.columns()[..self.names.len()].iter();
        let rows = untyped(
            columns.map(|it| each_leaf(it, &mut part)).collect::<Result<_>>()?,
            kept.len(),
        )?;
        for (&first, stays) in bounds.iter().zip(stays) {
            let own = kept[first as usize..].iter_mut().zip(stays.unwrap_or_default());
            own.filter(|(_, stays)| !**stays).for_each(|(length, _)| *length = 0);
        }
        self.joined(&rows, &kept, &bounds.lengths().collect::<Vec<_>>())
    }
}

/// Changes a column, or each field of it if it is a struct. A null struct's are null.
fn each_leaf(
    column: &ArrayRef,
    change: &mut dyn FnMut(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let DataType::Struct(fields) = column.data_type() else { return change(column) };
    let is_null = arrow::compute::is_null(column)?;
    let leaves = column.as_struct().columns().iter();
    let leaves = leaves.map(|leaf| each_leaf(&arrow::compute::nullif(leaf, &is_null)?, change));
    let leaves = leaves.collect::<Result<Vec<_>>>()?;
    let fields = fields.iter().zip(&leaves);
    let fields =
        fields.map(|(field, leaf)| Field::new(field.name(), leaf.data_type().clone(), true));
    Ok(Arc::new(StructArray::try_new(fields.collect(), leaves, None)?))
}
