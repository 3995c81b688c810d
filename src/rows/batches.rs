//! Making record batches.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, ListArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};

use crate::error::{Error, Result};

/// DataFusion's word that a column has no nulls is not always right, so none is relied on.
pub(crate) fn nullable(schema: &SchemaRef) -> SchemaRef {
    if schema.metadata().is_empty() && schema.fields().iter().all(|field| field.is_nullable()) {
        return Arc::clone(schema);
    }
    let fields = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<Field>>()))
}

/// A batch of `rows` rows, which may have no columns. Types that differ only in form are cast.
pub(crate) fn batch_of(
    schema: &SchemaRef,
    mut columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    for (column, field) in columns.iter_mut().zip(schema.fields()) {
        if column.data_type() != field.data_type() {
            let strict = arrow::compute::CastOptions { safe: false, ..Default::default() };
            *column = arrow::compute::cast_with_options(column, field.data_type(), &strict)?;
        }
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

/// A batch of whatever `columns` are. The relation that it passes through gives it its schema.
pub(crate) fn untyped(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields = columns.iter().map(|column| Field::new("", column.data_type().clone(), true));
    batch_of(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns, rows)
}

/// A schema of nullable columns.
pub(crate) fn schema_of<'a>(columns: impl IntoIterator<Item = (&'a str, DataType)>) -> SchemaRef {
    let fields = columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// `schema`, and after it a column with no name for each of `types`.
pub(crate) fn with_columns(
    schema: &Schema,
    types: impl IntoIterator<Item = DataType>,
) -> SchemaRef {
    let added = types.into_iter().map(|data_type| Arc::new(Field::new("", data_type, true)));
    Arc::new(Schema::new(schema.fields().iter().cloned().chain(added).collect::<Vec<_>>()))
}

/// `batch`, and after it `column`.
pub(crate) fn appended(batch: &RecordBatch, column: ArrayRef) -> Result<RecordBatch> {
    untyped([batch.columns(), &[column]].concat(), batch.num_rows())
}

pub(crate) fn int64_lists(offsets: OffsetBuffer<i32>, values: Vec<i64>) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(DataType::Int64, true));
    Arc::new(ListArray::new(item, offsets, Arc::new(Int64Array::from(values)), None))
}

/// The offsets of one level of lists, from 0, and only the values that they hold. A null is empty.
pub(crate) fn compact(array: &ArrayRef) -> Result<(OffsetBuffer<i32>, ArrayRef)> {
    let array = match array.data_type() {
        DataType::List(_) => Arc::clone(array),
        other => cast(array, &DataType::List(item_of(other)?))?,
    };
    let list = array.as_list::<i32>();
    let offsets = list.offsets();
    let held = |row: usize| match list.is_valid(row) {
        true => offsets[row] as u32..offsets[row + 1] as u32,
        false => 0..0,
    };
    let compact = OffsetBuffer::<i32>::from_lengths((0..list.len()).map(|row| held(row).len()));
    let (first, count) = (offsets[0], compact[list.len()]);
    let values = match offsets[list.len()] - first == count {
        true => list.values().slice(first as usize, count as usize),
        false => {
            let kept = UInt32Array::from_iter_values((0..list.len()).flat_map(held));
            take(list.values(), &kept, None)?
        }
    };
    Ok((compact, values))
}

/// The field of a list's items.
pub(crate) fn item_of(data_type: &DataType) -> Result<FieldRef> {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Ok(Arc::clone(item))
        }
        other => Err(Error::spec(format!("it takes a list, not {other}"))),
    }
}
