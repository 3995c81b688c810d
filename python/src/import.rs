//! Arrays and streams that arrive through Arrow's C interfaces.

use std::ffi::{CStr, c_int};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use sql_loader::arrow::array::{
    ArrayData, RecordBatch, RecordBatchOptions, RecordBatchReader, StructArray, make_array,
};
use sql_loader::arrow::datatypes::{DataType, Schema, SchemaRef};
use sql_loader::arrow::error::ArrowError;
use sql_loader::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use sql_loader::arrow::ffi_stream::FFI_ArrowArrayStream;

/// Moves the offset of each struct to its fields. Arrow applies that of a struct in a sliced struct
/// twice, and `MutableArrayData` applies none.
pub fn without_struct_offsets(data: ArrayData) -> Result<ArrayData, ArrowError> {
    fn has_one(data: &ArrayData) -> bool {
        let is_struct = matches!(data.data_type(), DataType::Struct(_));
        (is_struct && data.offset() > 0) || data.child_data().iter().any(has_one)
    }
    if !has_one(&data) {
        return Ok(data);
    }
    let children = data.child_data().iter().cloned().map(without_struct_offsets);
    let children = children.collect::<Result<Vec<_>, _>>()?;
    if !matches!(data.data_type(), DataType::Struct(_)) {
        return data.into_builder().child_data(children).build();
    }
    let sliced = |field| make_array(field).slice(data.offset(), data.len()).to_data();
    let fields = children.into_iter().map(sliced).collect();
    data.into_builder().offset(0).child_data(fields).build()
}

pub fn as_batch(rows: ArrayData, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
    let columns = StructArray::from(rows).into_parts().1;
    RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)
}

/// Stands in for Arrow's own reader, which would make batches before the offsets can be moved.
pub struct Stream {
    stream: FFI_ArrowArrayStream,
    schema: SchemaRef,
}

impl Stream {
    pub fn take(capsule: &Bound<PyCapsule>) -> PyResult<Result<Self, ArrowError>> {
        let pointer = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: by Arrow's protocol, a capsule of this name holds a valid stream. `from_raw`
        // moves it out and leaves a released one, which the capsule's destructor skips.
        let mut stream = unsafe { FFI_ArrowArrayStream::from_raw(pointer.as_ptr().cast()) };
        let getter = stream.get_schema;
        let schema = get(&mut stream, getter, FFI_ArrowSchema::empty());
        let schema = schema.and_then(|schema| Schema::try_from(&schema));
        Ok(schema.map(|schema| Self { stream, schema: Arc::new(schema) }))
    }

    fn read(&mut self) -> Result<Option<RecordBatch>, ArrowError> {
        let getter = self.stream.get_next;
        let array = get(&mut self.stream, getter, FFI_ArrowArray::empty())?;
        if array.is_released() {
            return Ok(None);
        }
        let row_type = DataType::Struct(self.schema.fields().clone());
        // SAFETY: by the protocol, each array of a stream is valid and has the stream's schema.
        let rows = unsafe { from_ffi_and_data_type(array, row_type) }?;
        as_batch(without_struct_offsets(rows)?, &self.schema).map(Some)
    }
}

/// Fills `out` through one of the stream's own callbacks.
fn get<T>(
    stream: &mut FFI_ArrowArrayStream,
    getter: Option<unsafe extern "C" fn(*mut FFI_ArrowArrayStream, *mut T) -> c_int>,
    mut out: T,
) -> Result<T, ArrowError> {
    let (Some(getter), Some(last_error), Some(_)) = (getter, stream.get_last_error, stream.release)
    else {
        return Err(ArrowError::CDataInterface("the stream has been read already".into()));
    };
    // SAFETY: the stream is not released, and `out` is the empty struct that the callback fills.
    let code = unsafe { getter(stream, &raw mut out) };
    if code == 0 {
        return Ok(out);
    }
    // SAFETY: after a failure this gives null, or a C string that lives until the next call.
    let message = unsafe {
        let text = last_error(stream);
        (!text.is_null()).then(|| CStr::from_ptr(text))
    };
    let message = message.map(|text| text.to_string_lossy().into_owned());
    Err(ArrowError::CDataInterface(message.unwrap_or_else(|| format!("error {code}"))))
}

impl Iterator for Stream {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

impl RecordBatchReader for Stream {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }
}
