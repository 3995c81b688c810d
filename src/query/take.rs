//! Picking rows by number.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, FixedSizeListArray, UInt32Array, make_array,
};
use arrow::buffer::MutableBuffer;
use arrow::datatypes::DataType;

use crate::error::Result;

/// As Arrow's `take_arrays`, for `rows` with no nulls. Arrow moves an embedding number by number.
pub(super) fn take_rows(columns: &[ArrayRef], rows: &UInt32Array) -> Result<Vec<ArrayRef>> {
    let take = |column: &ArrayRef| {
        let DataType::FixedSizeList(item, size) = column.data_type() else {
            return Ok(arrow::compute::take(column, rows, None)?);
        };
        let items = column.as_fixed_size_list().values().to_data();
        let has_nulls = column.null_count() + items.null_count() > 0;
        let Some(width) = item.data_type().primitive_width().filter(|_| !has_nulls) else {
            return Ok(arrow::compute::take(column, rows, None)?);
        };
        let (bytes, row_bytes) =
            (&items.buffers()[0][items.offset() * width..], width * *size as usize);
        let mut taken = MutableBuffer::new(rows.len() * row_bytes);
        for &row in rows.values() {
            taken.extend_from_slice(&bytes[row as usize * row_bytes..][..row_bytes]);
        }
        let items = ArrayData::builder(item.data_type().clone()).len(rows.len() * *size as usize);
        let (items, item) = (make_array(items.add_buffer(taken.into()).build()?), Arc::clone(item));
        Ok(Arc::new(FixedSizeListArray::try_new_with_length(item, *size, items, None, rows.len())?)
            as _)
    };
    columns.iter().map(take).collect()
}
