//! `read_files`: a row for each file.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Fields, Schema};

use crate::error::{Error, Result};
use crate::source::chunk::{self, Batches};
use crate::source::file::SourceFile;
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::partitioning::Partitioning;
use crate::task::CancelToken;

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_files",
    options: &[],
    extensions: &[],
    shared_extensions: &[],
    contents: Contents::Any,
    open: |files, _, _| Ok(Arc::new(Blobs { count: files.len() })),
};

struct Blobs {
    count: usize,
}

impl Format for Blobs {
    fn fields(&self) -> Fields {
        let path = Field::new("path", DataType::Utf8, true);
        vec![path, Field::new("bytes", DataType::Binary, true)].into()
    }

    fn notes(&self) -> Vec<String> {
        vec!["a row for each file".into()]
    }

    fn rows(&self) -> Option<u64> {
        Some(self.count as u64)
    }

    fn opens_files(&self, wanted: &ScanRequest) -> bool {
        wanted.schema.column_with_name("bytes").is_some()
    }

    fn reading(&self, _: usize, file: &SourceFile, wanted: &ScanRequest) -> String {
        wanted.schema.column_with_name("path").map_or_else(String::new, |_| file.to_string())
    }

    fn splits(&self, index: usize, file: &SourceFile, _: Partitioning) -> Vec<FileSplit> {
        vec![FileSplit::whole(index, file, file.bytes)]
    }

    fn read(
        &self,
        _: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let mut columns: Vec<ArrayRef> = vec![Arc::new(StringArray::from(vec![file.to_string()]))];
        if self.opens_files(wanted) {
            if file.bytes > i32::MAX as u64 {
                return Err(Error::data(format!(
                    "{file} is over 2 GiB, which is too large for a value"
                )));
            }
            let bytes = file.open(cancel)?.read(0..file.bytes, "the whole");
            let bytes =
                bytes.map_err(|error| file.pool().cure_for_value(error, file.bytes as usize))?;
            let offsets = OffsetBuffer::from_lengths([bytes.len()]);
            columns.push(Arc::new(BinaryArray::try_new(offsets, bytes.into(), None)?));
        }
        let schema = Arc::new(Schema::new(&self.fields()[..columns.len()]));
        Ok(Box::new(std::iter::once(Ok(chunk::with_rows(schema, columns, 1)?))))
    }
}
