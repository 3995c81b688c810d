//! `read_files`: a row for each file.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Fields, Schema};

use super::file::SourceFile;
use super::format::{Format, Part, Wanted};
use super::{Cut, chunk};
use crate::error::{Error, Result};
use crate::work::{Batches, Work};

pub(super) struct Blobs;

impl Format for Blobs {
    fn fields(&self) -> Fields {
        let path = Field::new("path", DataType::Utf8, true);
        vec![path, Field::new("bytes", DataType::Binary, true)].into()
    }

    fn notes(&self) -> Vec<String> {
        vec!["a row for each file".into()]
    }

    fn opens_files(&self, wanted: &Wanted) -> bool {
        wanted.schema.column_with_name("bytes").is_some()
    }

    fn parts(&self, index: usize, file: &SourceFile, _: Cut) -> Vec<Part> {
        vec![Part::whole(index, file, file.bytes)]
    }

    fn read(
        &self,
        _: &Part,
        file: &Arc<SourceFile>,
        wanted: &Wanted,
        work: &Work,
    ) -> Result<Batches> {
        let mut columns: Vec<ArrayRef> = vec![Arc::new(StringArray::from(vec![file.to_string()]))];
        if self.opens_files(wanted) {
            if file.bytes > i32::MAX as u64 {
                return Err(Error::data(format!(
                    "{file} is over 2 GiB, which is too large for a value"
                )));
            }
            let bytes = file.open(work)?.read(0..file.bytes, "the whole");
            let bytes =
                bytes.map_err(|error| work.pool.cure_for_value(error, file.bytes as usize))?;
            let offsets = OffsetBuffer::from_lengths([bytes.len()]);
            columns.push(Arc::new(BinaryArray::try_new(offsets, bytes.into(), None)?));
        }
        let schema = Arc::new(Schema::new(&self.fields()[..columns.len()]));
        Ok(Box::new(std::iter::once(Ok(chunk::with_rows(schema, columns, 1)?))))
    }
}
