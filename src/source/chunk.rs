//! Measuring rows, and cutting batches to size.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, MutableArrayData, OffsetSizeTrait, RecordBatch, RecordBatchOptions,
    downcast_dictionary_array, make_array,
};
use arrow::datatypes::{DataType, Fields, SchemaRef};
use arrow::error::ArrowError;

use crate::work::{CHUNK_BYTES, CHUNK_ROWS};

/// What a row takes even when it is null.
pub(super) fn fixed_bytes(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => row_bytes(fields),
        DataType::FixedSizeList(item, size) => {
            fixed_bytes(item.data_type()).saturating_mul(*size as usize)
        }
        DataType::Boolean | DataType::Null => 1,
        other => other.primitive_width().unwrap_or(4),
    }
}

pub(super) fn row_bytes(fields: &Fields) -> usize {
    fields.iter().map(|field| fixed_bytes(field.data_type())).fold(0, usize::saturating_add)
}

/// The most rows of this size that a batch may have.
pub(super) fn most_rows(row_bytes: usize) -> usize {
    (CHUNK_BYTES / row_bytes.max(1)).clamp(1, CHUNK_ROWS)
}

pub(super) fn batch_bytes(batch: &RecordBatch, rows: Range<usize>) -> usize {
    batch.columns().iter().map(|column| bytes(column, rows.clone())).sum()
}

/// What `rows` of the array take as a plain type, whatever buffers they share.
fn bytes(array: &dyn Array, rows: Range<usize>) -> usize {
    fn span<O: OffsetSizeTrait>(offsets: &[O], rows: &Range<usize>) -> Range<usize> {
        offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
    }
    let viewed =
        |views: &[u128]| views[rows.clone()].iter().map(|&view| view as u32 as usize).sum();
    let offset_bytes = 4 * rows.len();
    let value_bytes = match array.data_type() {
        DataType::Utf8 => span(array.as_string::<i32>().offsets(), &rows).len(),
        DataType::LargeUtf8 => span(array.as_string::<i64>().offsets(), &rows).len(),
        DataType::Binary => span(array.as_binary::<i32>().offsets(), &rows).len(),
        DataType::LargeBinary => span(array.as_binary::<i64>().offsets(), &rows).len(),
        DataType::Utf8View => viewed(array.as_string_view().views()),
        DataType::BinaryView => viewed(array.as_binary_view().views()),
        DataType::FixedSizeBinary(size) => *size as usize * rows.len(),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            bytes(list.values(), span(list.offsets(), &rows))
        }
        DataType::LargeList(_) => {
            let list = array.as_list::<i64>();
            bytes(list.values(), span(list.offsets(), &rows))
        }
        DataType::Map(..) => bytes(array.as_map().entries(), span(array.as_map().offsets(), &rows)),
        DataType::FixedSizeList(_, size) => {
            let size = *size as usize;
            return bytes(array.as_fixed_size_list().values(), rows.start * size..rows.end * size);
        }
        DataType::Struct(_) => {
            return array.as_struct().columns().iter().map(|it| bytes(it, rows.clone())).sum();
        }
        DataType::Dictionary(..) => downcast_dictionary_array!(
            array => rows.filter_map(|row| array.key(row)).map(|key| bytes(array.values(), key..key + 1)).sum(),
            _ => 0
        ),
        other => return fixed_bytes(other) * rows.len(),
    };
    offset_bytes + value_bytes
}

/// Takes the next batch of bounded size from `batch`, whose first `done` rows are already taken.
pub(super) fn next_chunk(
    batch: &RecordBatch,
    done: usize,
    most_rows: usize,
) -> Result<RecordBatch, ArrowError> {
    let mut rows = (batch.num_rows() - done).min(most_rows);
    while rows > 1 && batch_bytes(batch, done..done + rows) > 2 * CHUNK_BYTES {
        rows /= 2;
    }
    if rows == batch.num_rows() {
        return Ok(batch.clone());
    }
    let columns = batch.columns().iter().map(|column| copy(column, done..done + rows));
    with_rows(batch.schema(), columns.collect::<Result<_, _>>()?, rows)
}

/// A slice would keep the whole array alive.
fn copy(array: &ArrayRef, rows: Range<usize>) -> Result<ArrayRef, ArrowError> {
    let data = array.to_data();
    let mut copy = MutableArrayData::new(vec![&data], false, rows.len());
    copy.try_extend(0, rows.start, rows.end)?;
    Ok(make_array(copy.freeze()))
}

pub(super) fn with_column(
    batch: &RecordBatch,
    name: &str,
    column: ArrayRef,
) -> Result<RecordBatch, ArrowError> {
    let field = Arc::new(arrow::datatypes::Field::new(name, column.data_type().clone(), true));
    let fields: Fields = batch.schema_ref().fields().iter().cloned().chain([field]).collect();
    let schema = Arc::new(arrow::datatypes::Schema::new(fields));
    RecordBatch::try_new(schema, [batch.columns(), &[column]].concat())
}

/// A batch that knows its length even with no columns.
pub(super) fn with_rows(
    schema: SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch, ArrowError> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema, columns, &options)
}
