//! The bytes that rows take, so that work is sized in bytes.

use std::ops::Range;

use arrow::array::{
    Array, ArrayRef, AsArray, OffsetSizeTrait, RecordBatch, downcast_dictionary_array,
};
use arrow::datatypes::{DataType, Fields};

use crate::memory::MIB;

/// Record batches aim at this size, and have at most [`CHUNK_ROWS`] rows. One row may be larger.
pub(crate) const CHUNK_BYTES: usize = MIB;
pub(crate) const CHUNK_ROWS: usize = 8192;

/// The bytes of the values in `batch`, without whatever else its buffers hold.
pub(crate) fn batch_bytes(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(array_bytes).sum()
}

pub(crate) fn array_bytes(array: &ArrayRef) -> usize {
    range_bytes(array, 0..array.len())
}

/// What a value of this type takes, if its lists and texts are empty.
pub(crate) fn least_bytes(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeList(item, size) => {
            least_bytes(item.data_type()).saturating_mul(*size as usize)
        }
        DataType::Struct(fields) => least_row_bytes(fields),
        DataType::Boolean | DataType::Null => 1,
        other => other.primitive_width().unwrap_or(4),
    }
}

pub(crate) fn least_row_bytes(fields: &Fields) -> usize {
    fields.iter().map(|field| least_bytes(field.data_type())).fold(0, usize::saturating_add)
}

/// The most rows of this size that a chunk may have.
pub(crate) fn most_chunk_rows(row_bytes: usize) -> usize {
    (CHUNK_BYTES / row_bytes.max(1)).clamp(1, CHUNK_ROWS)
}

/// The bytes of each of the `rows` rows of `columns`.
pub(crate) fn row_bytes(columns: &[ArrayRef], rows: usize) -> Vec<u32> {
    let width = |column: &ArrayRef| match column.data_type() {
        DataType::FixedSizeList(item, size) => {
            Some(item.data_type().primitive_width()? * *size as usize)
        }
        other => other.primitive_width(),
    };
    let fixed: usize = columns.iter().filter_map(width).sum();
    let mut sizes = vec![u32::try_from(fixed).unwrap_or(u32::MAX); rows];
    for column in columns.iter().filter(|column| width(column).is_none()) {
        if let Some(texts) = column.as_string_opt::<i32>() {
            let lengths = texts.offsets().lengths().map(|len| 4 + len as u32);
            sizes.iter_mut().zip(lengths).for_each(|(size, own)| *size = size.saturating_add(own));
            continue;
        }
        for (row, size) in sizes.iter_mut().enumerate() {
            let bytes = u32::try_from(range_bytes(column, row..row + 1)).unwrap_or(u32::MAX);
            *size = size.saturating_add(bytes);
        }
    }
    sizes
}

/// Cuts rows of the given sizes into chunks.
pub(crate) fn chunk_ranges(sizes: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let (mut ranges, mut start, mut end, mut bytes) = (Vec::new(), 0, 0, 0);
    for size in sizes {
        if end > start && (bytes + size > CHUNK_BYTES || end - start == CHUNK_ROWS) {
            ranges.push(start..end);
            (start, bytes) = (end, 0);
        }
        (end, bytes) = (end + 1, bytes + size);
    }
    ranges.extend((end > start).then_some(start..end));
    ranges
}

pub(crate) fn range_bytes(array: &dyn Array, rows: Range<usize>) -> usize {
    measure::<false>(array, rows)
}

/// What `rows` will take once each dictionary's values are written out.
pub(crate) fn decoded_batch_bytes(batch: &RecordBatch, rows: Range<usize>) -> usize {
    batch.columns().iter().map(|column| measure::<true>(column, rows.clone())).sum()
}

fn measure<const DECODED: bool>(array: &dyn Array, rows: Range<usize>) -> usize {
    fn inner<O: OffsetSizeTrait>(offsets: &[O], rows: &Range<usize>) -> Range<usize> {
        offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
    }
    let count = rows.len();
    let list =
        |values: &dyn Array, inner: Range<usize>| 4 * count + measure::<DECODED>(values, inner);
    match array.data_type() {
        DataType::Utf8 => 4 * count + inner(array.as_string::<i32>().offsets(), &rows).len(),
        DataType::LargeUtf8 => 8 * count + inner(array.as_string::<i64>().offsets(), &rows).len(),
        DataType::Binary => 4 * count + inner(array.as_binary::<i32>().offsets(), &rows).len(),
        DataType::LargeBinary => 8 * count + inner(array.as_binary::<i64>().offsets(), &rows).len(),
        DataType::Utf8View => view_bytes(&array.as_string_view().views()[rows]),
        DataType::BinaryView => view_bytes(&array.as_binary_view().views()[rows]),
        DataType::List(_) => {
            let array = array.as_list::<i32>();
            list(array.values(), inner(array.offsets(), &rows))
        }
        DataType::LargeList(_) => {
            let array = array.as_list::<i64>();
            list(array.values(), inner(array.offsets(), &rows))
        }
        DataType::Map(..) => list(array.as_map().entries(), inner(array.as_map().offsets(), &rows)),
        DataType::FixedSizeList(_, size) => {
            let size = *size as usize;
            measure::<DECODED>(
                array.as_fixed_size_list().values(),
                rows.start * size..rows.end * size,
            )
        }
        DataType::Struct(_) => array
            .as_struct()
            .columns()
            .iter()
            .map(|field| measure::<DECODED>(field, rows.clone()))
            .sum(),
        DataType::Dictionary(..) if DECODED => downcast_dictionary_array!(
            array => {
                let keys = rows.filter_map(|row| array.key(row));
                let values = keys.map(|key| measure::<DECODED>(array.values(), key..key + 1));
                4 * count + values.sum::<usize>()
            }
            _ => 0
        ),
        DataType::FixedSizeBinary(width) => count * *width as usize,
        DataType::Boolean | DataType::Null => count,
        other => {
            count
                * other
                    .primitive_width()
                    .unwrap_or_else(|| array.get_buffer_memory_size() / array.len().max(1))
        }
    }
}

fn view_bytes(views: &[u128]) -> usize {
    views.iter().map(|&view| 16 + view as u32 as usize).sum()
}
