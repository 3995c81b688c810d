//! The columns `filename` and `file_row_number`.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Fields};
use parking_lot::Mutex;

use super::chunk::{self, Batches};
use super::file::SourceFile;
use super::format::{FileSplit, Format, ScanRequest};
use super::options::Options;
use super::partitioning::Partitioning;
use crate::error::{Error, Result};
use crate::task::CancelToken;

const NAME: &str = "filename";
const NUMBER: &str = "file_row_number";

pub(super) struct WithFileColumns {
    inner: Arc<dyn Format>,
    added: Vec<Field>,
    starts: Mutex<HashMap<SplitStart, RowsBefore>>,
}

/// A file, a group in it, and where a split's range starts.
type SplitStart = (usize, usize, u64);

#[derive(Clone)]
enum RowsBefore {
    Known(u64),
    /// Those up to the end of this split, which is yet to be counted.
    Through(FileSplit),
}

fn start_of(split: &FileSplit) -> SplitStart {
    (split.file, split.group, split.range.start)
}

impl WithFileColumns {
    /// `inner` with those of the columns that `options` ask for.
    pub fn around(inner: Arc<dyn Format>, options: Options) -> Result<Arc<dyn Format>> {
        let mut added = Vec::new();
        for (name, data_type) in [(NAME, DataType::Utf8), (NUMBER, DataType::Int64)] {
            if options.flag(name)? != Some(true) {
                continue;
            } else if inner.fields().iter().any(|it| it.name().eq_ignore_ascii_case(name)) {
                return Err(Error::spec(format!("the files have a column \"{name}\" already"))
                    .with_help(format!("leave out {name} => true")));
            }
            added.push(Field::new(name, data_type, true));
        }
        Ok(match added.is_empty() {
            true => inner,
            false => Arc::new(Self { inner, added, starts: Mutex::default() }),
        })
    }

    fn gives(&self, name: &str, wanted: &ScanRequest) -> bool {
        self.added.iter().any(|it| it.name() == name) && wanted.schema.fields().find(name).is_some()
    }

    /// Where the format does not state them, the splits before are read to count them.
    fn rows_before(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<u64> {
        if let Some(rows) = self.inner.rows_before(split) {
            return Ok(rows);
        }
        let (mut uncounted, mut start) = (Vec::new(), start_of(split));
        let mut rows = loop {
            match self.starts.lock().get(&start).cloned() {
                Some(RowsBefore::Through(before)) => {
                    uncounted.push((std::mem::replace(&mut start, start_of(&before)), before))
                }
                Some(RowsBefore::Known(rows)) => break rows,
                None => break 0,
            }
        };
        let no_columns = ScanRequest {
            marks_faults: wanted.marks_faults,
            ..ScanRequest::no_columns(Arc::clone(&wanted.table))
        };
        for (start, before) in uncounted.into_iter().rev() {
            for batch in self.inner.read(&before, file, &no_columns, cancel)? {
                rows += batch?.num_rows() as u64;
            }
            self.starts.lock().insert(start, RowsBefore::Known(rows));
        }
        Ok(rows)
    }
}

impl Format for WithFileColumns {
    fn inner(&self) -> Option<&dyn Format> {
        Some(&*self.inner)
    }

    fn fields(&self) -> Fields {
        let added = self.added.iter().cloned().map(Arc::new);
        self.inner.fields().iter().cloned().chain(added).collect()
    }

    fn reading(&self, index: usize, file: &SourceFile, wanted: &ScanRequest) -> String {
        let name = if self.gives(NAME, wanted) { file.to_string() } else { String::new() };
        self.inner.reading(index, file, wanted) + &name
    }

    fn splits(&self, index: usize, file: &SourceFile, by: Partitioning) -> Vec<FileSplit> {
        let (splits, mut starts) = (self.inner.splits(index, file, by), self.starts.lock());
        for pair in splits.windows(2).filter(|pair| start_of(&pair[0]) != start_of(&pair[1])) {
            starts
                .entry(start_of(&pair[1]))
                .or_insert_with(|| RowsBefore::Through(pair[0].clone()));
        }
        splits
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let name = self.gives(NAME, wanted).then(|| file.to_string());
        let first =
            self.gives(NUMBER, wanted).then(|| self.rows_before(split, file, wanted, cancel));
        let mut next = first.transpose()?.map(|rows| rows as i64);
        let mut extend = move |mut batch: RecordBatch| {
            let rows = batch.num_rows();
            if let Some(name) = &name {
                batch = chunk::with_column(
                    &batch,
                    NAME,
                    Arc::new(StringArray::new_repeated(name, rows)),
                )?;
            }
            if let Some(next) = &mut next {
                let numbers = Int64Array::from_iter_values(*next..*next + rows as i64);
                *next += rows as i64;
                batch = chunk::with_column(&batch, NUMBER, Arc::new(numbers))?;
            }
            Ok(batch)
        };
        let batches = self.inner.read(split, file, wanted, cancel)?;
        Ok(Box::new(batches.map(move |batch| batch.and_then(&mut extend))))
    }
}
