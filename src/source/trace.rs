//! A table with a hidden column that says where each row is, so that an error can name it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Fields, Schema, UInt64Type};
use parking_lot::Mutex;

use super::chunk::{self, Batches};
use super::file::SourceFile;
use super::format::{FileSplit, Format, ScanRequest};
use super::partitioning::Partitioning;
use super::schema;
use crate::error::Result;
use crate::task::CancelToken;

/// The numbers of a row's table and file, the group and start of its split, and its own in the
/// split. Its number in the file would take a read of the splits before, so that waits until it is
/// needed.
pub(crate) const PLACE: &str = "__place";
const PLACE_NUMBERS: i32 = 5;
/// For JSON, a second hidden column: the bytes of the row's record.
pub(crate) const RECORD: &str = "__record";

pub(crate) fn place_type() -> DataType {
    DataType::FixedSizeList(schema::item(DataType::UInt64), PLACE_NUMBERS)
}

/// The traced tables of one spec.
#[derive(Default)]
pub(crate) struct Places(Mutex<Vec<Arc<Traced>>>);

pub(super) struct Traced {
    number: usize,
    inner: Arc<dyn Format>,
    files: Vec<Arc<SourceFile>>,
    /// How it was last divided into splits.
    partitioning: Mutex<Option<Partitioning>>,
}

impl Places {
    pub(super) fn add(&self, inner: Arc<dyn Format>, files: Vec<Arc<SourceFile>>) -> Arc<Traced> {
        let mut tables = self.0.lock();
        let traced =
            Arc::new(Traced { number: tables.len(), inner, files, partitioning: Mutex::default() });
        tables.push(Arc::clone(&traced));
        traced
    }

    /// As in `row 7 of chats.jsonl`, counting from 1. It reads the file up to there.
    pub fn name(&self, places: &ArrayRef, row: usize, cancel: &CancelToken) -> Option<String> {
        let place = places.as_fixed_size_list_opt().filter(|it| it.is_valid(row))?.value(row);
        let &[table, index, group, start, row] = &place.as_primitive::<UInt64Type>().values()[..]
        else {
            return None;
        };
        let table = Arc::clone(self.0.lock().get(table as usize)?);
        let (file, partitioning) =
            (table.files.get(index as usize)?, (*table.partitioning.lock())?);
        let no_columns = ScanRequest::no_columns(Arc::new(Schema::new(table.inner.fields())));
        let mut before = 0;
        for split in table.inner.splits(index as usize, file, partitioning) {
            if (split.group as u64, split.range.start) == (group, start) {
                break;
            }
            for batch in table.inner.read(&split, file, &no_columns, cancel).ok()? {
                before += batch.ok()?.num_rows() as u64;
            }
        }
        Some(format!(
            "row {} of {file}",
            table.inner.number_in_file(index as usize, before + row) + 1
        ))
    }
}

impl Format for Traced {
    fn fields(&self) -> Fields {
        let hidden = [(PLACE, place_type()), (RECORD, DataType::Binary)];
        let hidden = hidden.map(|(name, data_type)| Arc::new(Field::new(name, data_type, true)));
        self.inner.fields().iter().cloned().chain(hidden).collect()
    }

    fn inner(&self) -> Option<&dyn Format> {
        Some(&*self.inner)
    }

    fn reading(&self, index: usize, file: &SourceFile, wanted: &ScanRequest) -> String {
        self.inner.reading(index, file, wanted)
    }

    fn splits(
        &self,
        index: usize,
        file: &SourceFile,
        partitioning: Partitioning,
    ) -> Vec<FileSplit> {
        *self.partitioning.lock() = Some(partitioning);
        self.inner.splits(index, file, partitioning)
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let [table, index, group] = [self.number, split.file, split.group].map(|it| it as u64);
        let (start, mut done) = (split.range.start, 0);
        let mut with_places = move |batch: RecordBatch| {
            let rows = done..done + batch.num_rows() as u64;
            done = rows.end;
            let numbers: UInt64Array =
                rows.flat_map(|row| [table, index, group, start, row]).collect();
            let item = schema::item(DataType::UInt64);
            let places = FixedSizeListArray::try_new(item, PLACE_NUMBERS, Arc::new(numbers), None)?;
            Ok(chunk::with_column(&batch, PLACE, Arc::new(places))?)
        };
        let batches = self.inner.read(split, file, wanted, cancel)?;
        Ok(Box::new(batches.map(move |batch| batch.and_then(&mut with_places))))
    }
}
