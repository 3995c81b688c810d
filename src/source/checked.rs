//! Files of text without their rows that cannot be parsed.
//!
//! All of a table is checked when it is opened, in every column. So each rank, executor and query
//! leaves out the same rows, and can list them whoever built the snapshot.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::{filter_record_batch, is_null};
use arrow::datatypes::{Fields, Schema};
use parking_lot::Mutex;

use super::chunk::Batches;
use super::file::{Files, SourceFile, inspection_of};
use super::format::{FAULT, FileSplit, Format, ScanRequest};
use super::partitioning::Partitioning;
use crate::bad_rows::{BadRow, MaxErrors};
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::task::{CancelToken, Threads};
use crate::warning::Warning;

const FAULT_BYTES: usize = 64;
const WHAT: &str = "the list of bad rows";

pub(super) struct Checked {
    inner: Arc<dyn Format>,
    /// For each file, the number of each bad row and what is wrong with it.
    faults: Vec<Vec<(u64, Box<str>)>>,
    _memory: Reservation,
}

impl Checked {
    /// `inner` itself, if it has no bad row.
    pub fn around(
        inner: Arc<dyn Format>,
        call: &str,
        files: &Files,
        most: MaxErrors,
        threads: &Threads,
    ) -> Result<Arc<dyn Format>> {
        let inspection = inspection_of(("bad rows", call), files);
        if let Some(faults) = inspection.known::<Vec<Vec<(u64, Box<str>)>>>() {
            let bytes = faults.iter().flatten().map(|(_, reason)| FAULT_BYTES + reason.len()).sum();
            let _memory = threads.pool.reserve(Kind::Readers, bytes, WHAT)?;
            return Ok(if bytes == 0 { inner } else { Arc::new(Self { inner, faults, _memory }) });
        }
        let by = Partitioning::Whole { stored_bytes: files[0].root.context.partition_bytes / 4 };
        let splits = files.iter().enumerate().flat_map(|(at, file)| inner.splits(at, file, by));
        let splits: Vec<_> = splits.collect();
        let table = Arc::new(Schema::new(inner.fields()));
        let no_columns = ScanRequest { marks_faults: true, ..ScanRequest::no_columns(table) };
        let memory = Mutex::new(threads.pool.nothing(Kind::Readers));
        let found = threads.map(splits.len(), |at, Threads { cancel, .. }| {
            let (split, mut rows, mut faults) = (&splits[at], 0, Vec::new());
            for batch in inner.read(split, &files[split.file], &no_columns, cancel)? {
                let batch = batch?;
                let reasons = batch.column_by_name(FAULT).filter(|it| it.null_count() < it.len());
                for (row, reason) in
                    reasons.iter().flat_map(|it| (rows..).zip(it.as_string::<i32>()))
                {
                    let Some(reason) = reason else { continue };
                    memory.lock().grow(FAULT_BYTES + reason.len(), WHAT)?;
                    faults.push((row, Box::from(reason)));
                }
                rows += batch.num_rows() as u64;
            }
            Ok((rows, faults))
        })?;
        let (mut faults, mut rows) = (vec![Vec::new(); files.len()], vec![0; files.len()]);
        for (FileSplit { file, .. }, (own_rows, own)) in splits.into_iter().zip(found) {
            faults[file].extend(own.into_iter().map(|(row, reason)| (rows[file] + row, reason)));
            rows[file] += own_rows;
        }
        inspection.keep(|| &faults);
        let Some((file, (row, reason))) =
            files.iter().zip(&faults).find_map(|(file, own)| Some((file, own.first()?)))
        else {
            return Ok(inner);
        };
        let (bad, rows): (usize, u64) = (faults.iter().map(Vec::len).sum(), rows.iter().sum());
        let what = format!("{bad} of {rows} rows cannot be parsed");
        let example = format!("row {} of {file}: {reason}", row + 1);
        if bad as u64 > most.of(rows) && file.sample_bytes().is_none() {
            return Err(most.passed(what, example));
        }
        file.monitor()
            .warn(Warning::BadRows, format_args!("{what}, and are left out; one is {example}"));
        Ok(Arc::new(Self { inner, faults, _memory: memory.into_inner() }))
    }
}

impl Format for Checked {
    fn inner(&self) -> Option<&dyn Format> {
        Some(&*self.inner)
    }

    fn fields(&self) -> Fields {
        self.inner.fields()
    }

    fn version(&self) -> Option<String> {
        Some("without bad rows".into())
    }

    fn bad_rows(&self, files: &Files) -> Vec<BadRow> {
        let all = files.iter().zip(&self.faults);
        let all = all.flat_map(|(file, own)| own.iter().map(move |fault| (file, fault)));
        let listed = |(file, (row, reason)): (&Arc<SourceFile>, &(u64, Box<str>))| BadRow {
            file: Some(file.to_string()),
            file_row: Some(*row),
            reason: reason.to_string(),
        };
        all.map(listed).collect()
    }

    fn bad_count(&self) -> u64 {
        self.faults.iter().map(|own| own.len() as u64).sum()
    }

    fn number_in_file(&self, index: usize, given: u64) -> u64 {
        self.faults[index].iter().fold(given, |row, (bad, _)| row + u64::from(*bad <= row))
    }

    fn reading(&self, index: usize, file: &SourceFile, wanted: &ScanRequest) -> String {
        let left_out = self.faults[index].iter().map(|(row, _)| format!(" {row}"));
        std::iter::once(self.inner.reading(index, file, wanted)).chain(left_out).collect()
    }

    fn splits(&self, index: usize, file: &SourceFile, by: Partitioning) -> Vec<FileSplit> {
        self.inner.splits(index, file, by)
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        if self.faults[split.file].is_empty() {
            return self.inner.read(split, file, wanted, cancel);
        }
        let marked = ScanRequest { marks_faults: true, ..wanted.clone() };
        let good = |batch: RecordBatch| match batch.column_by_name(FAULT) {
            Some(faults) => Ok(filter_record_batch(&batch, &is_null(faults)?)?),
            None => Ok(batch),
        };
        Ok(Box::new(
            self.inner.read(split, file, &marked, cancel)?.map(move |it| it.and_then(good)),
        ))
    }
}
