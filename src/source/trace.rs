//! A table with a hidden column that says where each row is, so that an error can name it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Fields, Schema, UInt64Type};
use parking_lot::Mutex;

use super::file::SourceFile;
use super::format::{Format, Part, Wanted};
use super::{Cut, chunk, schema};
use crate::error::Result;
use crate::work::{Batches, Work};

/// The numbers of a row's table and file, the group and start of its part, and its own in the part.
/// Its number in the file would take a read of the parts before, so that waits until it is needed.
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
    /// How it was last divided into parts.
    cut: Mutex<Option<Cut>>,
}

impl Places {
    pub(super) fn add(&self, inner: Arc<dyn Format>, files: Vec<Arc<SourceFile>>) -> Arc<Traced> {
        let mut tables = self.0.lock();
        let traced = Arc::new(Traced { number: tables.len(), inner, files, cut: Mutex::default() });
        tables.push(Arc::clone(&traced));
        traced
    }

    /// As in `row 7 of chats.jsonl`, counting from 1. It reads the file up to there.
    pub fn name(&self, places: &ArrayRef, row: usize, work: &Work) -> Option<String> {
        let place = places.as_fixed_size_list_opt().filter(|it| it.is_valid(row))?.value(row);
        let &[table, index, group, start, row] = &place.as_primitive::<UInt64Type>().values()[..]
        else {
            return None;
        };
        let table = Arc::clone(self.0.lock().get(table as usize)?);
        let (file, cut) = (table.files.get(index as usize)?, (*table.cut.lock())?);
        let no_columns = Wanted {
            table: Arc::new(Schema::new(table.inner.fields())),
            schema: Arc::new(Schema::empty()),
            filter: None,
        };
        let mut before = 0;
        for part in table.inner.parts(index as usize, file, cut) {
            if (part.group as u64, part.range.start) == (group, start) {
                break;
            }
            for batch in table.inner.read(&part, file, &no_columns, work).ok()? {
                before += batch.ok()?.num_rows() as u64;
            }
        }
        Some(format!("row {} of {file}", before + row + 1))
    }
}

impl Format for Traced {
    fn fields(&self) -> Fields {
        let hidden = [(PLACE, place_type()), (RECORD, DataType::Binary)];
        let hidden = hidden.map(|(name, data_type)| Arc::new(Field::new(name, data_type, true)));
        self.inner.fields().iter().cloned().chain(hidden).collect()
    }

    fn notes(&self) -> Vec<String> {
        self.inner.notes()
    }

    fn widths(&self) -> Vec<u8> {
        self.inner.widths()
    }

    fn check_column(&self, field: &Field) -> Result<()> {
        self.inner.check_column(field)
    }

    fn path_in_record(&self, column: &str) -> Option<Vec<String>> {
        self.inner.path_in_record(column)
    }

    fn opens_files(&self, wanted: &Wanted) -> bool {
        self.inner.opens_files(wanted)
    }

    fn parts(&self, index: usize, file: &SourceFile, cut: Cut) -> Vec<Part> {
        *self.cut.lock() = Some(cut);
        self.inner.parts(index, file, cut)
    }

    fn read(
        &self,
        part: &Part,
        file: &Arc<SourceFile>,
        wanted: &Wanted,
        work: &Work,
    ) -> Result<Batches> {
        let [table, index, group] = [self.number, part.file, part.group].map(|it| it as u64);
        let (start, mut done) = (part.range.start, 0);
        let mut with_places = move |batch: RecordBatch| {
            let rows = done..done + batch.num_rows() as u64;
            done = rows.end;
            let numbers: UInt64Array =
                rows.flat_map(|row| [table, index, group, start, row]).collect();
            let item = schema::item(DataType::UInt64);
            let places = FixedSizeListArray::try_new(item, PLACE_NUMBERS, Arc::new(numbers), None)?;
            Ok(chunk::with_column(&batch, PLACE, Arc::new(places))?)
        };
        let batches = self.inner.read(part, file, wanted, work)?;
        Ok(Box::new(batches.map(move |batch| batch.and_then(&mut with_places))))
    }
}
