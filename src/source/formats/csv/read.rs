//! Turning rows into batches.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, SchemaRef};

use super::records::{CsvRecords, NextRecord};
use super::settings::CsvOptions;
use super::split::Dialect;
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::{CHUNK_BYTES, least_row_bytes, most_chunk_rows};
use crate::source::cells::Cells;
use crate::source::chunk;
use crate::source::faults::Faults;
use crate::source::text::shown;
use crate::warning::Warning;

pub(super) struct TargetColumn {
    /// The field that it is filled from.
    pub place: usize,
    pub cells: Cells,
    pub trims: bool,
    /// Nothing shows that the spaces are padding, and the user has not been told yet.
    pub warns: bool,
}

pub(super) struct CsvReader {
    pub records: CsvRecords,
    pub end: u64,
    pub dialect: Dialect,
    pub settings: Arc<CsvOptions>,
    pub schema: SchemaRef,
    pub targets: Vec<TargetColumn>,
    pub faults: Faults,
    pub _reservation: Reservation,
}

impl CsvReader {
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let most_rows = most_chunk_rows(least_row_bytes(self.schema.fields()));
        let (mut rows, mut text_bytes, mut scratch) = (0, 0, Vec::new());
        let has_null_values = self.settings.null_values.is_some();
        while rows < most_rows && text_bytes < CHUNK_BYTES / 4 * 3 {
            match self.records.next(self.end)? {
                NextRecord::Row => rows += 1,
                NextRecord::End => {
                    self.tell_skipped()?;
                    break;
                }
                NextRecord::Fault(fault)
                    if fault.is_of_one_line && self.faults.mark(rows, &fault.problem) =>
                {
                    self.targets.iter_mut().for_each(|target| target.cells.push_null());
                    rows += 1;
                    continue;
                }
                NextRecord::Fault(fault) => return Err(fault.report(&self.records.input)),
            }
            let (row, fields) = (self.records.row(), &self.records.fields);
            for (index, target) in self.targets.iter_mut().enumerate() {
                let TargetColumn { place, cells, trims, warns } = target;
                let Some(&field) = fields.get(*place) else {
                    cells.push_null();
                    continue;
                };
                let mut value = self.dialect.text(field, row, &mut scratch);
                if cells.is_text() {
                    let len = value.len();
                    value = if *trims && !field.is_quoted { value.trim_ascii() } else { value };
                    if value.len() < len && std::mem::take(warns) {
                        warn_of_spaces(&self.records, self.schema.field(index).name());
                    }
                    text_bytes += value.len();
                }
                let is_null = match has_null_values {
                    true => !(field.is_quoted && value.is_empty()) && self.settings.is_null(value),
                    false => value.is_empty() && !field.is_quoted,
                };
                let is_pushed = if is_null {
                    cells.push_null();
                    true
                } else {
                    cells.push(value)
                };
                if !is_pushed {
                    let (problem, help) = misfit(self.schema.field(index), value);
                    if !self.faults.mark(rows - 1, &problem) {
                        let input = &self.records.input;
                        return Err(input.error(input.position(), problem).with_help(help));
                    }
                    cells.push_null();
                }
            }
        }
        if rows == 0 {
            return Ok(None);
        }
        let columns = self.targets.iter_mut().map(|target| target.cells.finish());
        let batch =
            chunk::with_rows(Arc::clone(&self.schema), columns.collect::<Result<_>>()?, rows)?;
        self.faults.add_to(batch).map(Some)
    }

    /// Tells of the lines that the survey did not see. Finding their line would take another read.
    fn tell_skipped(&mut self) -> Result<()> {
        let file = &self.records.input.handle.file;
        let place = |_, position| Ok(format!("{file}, from byte {position}"));
        std::mem::take(&mut self.records.skipped).tell(file.monitor(), place)
    }
}

/// The problem and its cure.
#[cold]
fn misfit(field: &Field, value: &[u8]) -> (String, &'static str) {
    let (name, data_type) = (field.name(), field.data_type());
    let (problem, help) = match data_type {
        DataType::Utf8 => ("is not UTF-8".into(), "mend the line, or give read_csv the encoding"),
        _ if data_type.is_temporal() => (
            format!("is not a plain {data_type}"),
            "give read_csv the date_order or date_format, or other types",
        ),
        _ => (
            format!("does not fit {data_type}"),
            "give read_csv other types, the decimal mark, or null_values",
        ),
    };
    (format!("{} in column \"{name}\" {problem}", shown(value)), help)
}

#[cold]
fn warn_of_spaces(records: &CsvRecords, column: &str) {
    let file = &records.input.handle.file;
    let cure = "give read_csv trim => false to keep them, or trim => true";
    let warning =
        format_args!("{file}: the spaces around values of \"{column}\" are trimmed; {cure}");
    file.monitor().warn(Warning::CsvSpaces, warning);
}
