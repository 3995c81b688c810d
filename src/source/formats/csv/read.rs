//! Turning rows into batches.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, SchemaRef};

use super::plain_rows::{PlainRows, RowLimits};
use super::records::{CsvRecords, NextRecord};
use super::settings::CsvOptions;
use super::split::Dialect;
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::{CHUNK_BYTES, least_row_bytes, most_chunk_rows};
use crate::source::cells::{CellText, Cells};
use crate::source::chunk;
use crate::source::faults::Faults;
use crate::source::text::{TextInput, shown};
use crate::warning::Warning;

/// No row is added to a batch that has so much text.
const MOST_TEXT_BYTES: usize = CHUNK_BYTES / 4 * 3;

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
        while rows < most_rows && text_bytes < MOST_TEXT_BYTES {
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
            let (row, fields, input) =
                (self.records.row(), &self.records.fields, &self.records.input);
            let mut cells = CellReader { settings: &self.settings, input, text_bytes };
            for (target, column) in self.targets.iter_mut().zip(self.schema.fields()) {
                let Some(&field) = fields.get(target.place) else {
                    target.cells.push_null();
                    continue;
                };
                let value = self.dialect.text(field, row, &mut scratch);
                if let Err(misfit) = cells.push(target, column, value, field.is_quoted) {
                    report(misfit, rows - 1, input.position(), input, &mut self.faults)?;
                }
            }
            text_bytes = cells.text_bytes;
            let bytes = MOST_TEXT_BYTES.saturating_sub(text_bytes) as u64;
            let (plain, input) =
                self.records.plain_rows(self.end, RowLimits { bytes, rows: most_rows - rows });
            let mut cells = CellReader { settings: &self.settings, input, text_bytes };
            for (row, misfit) in cells.push_all(&mut self.targets, self.schema.fields(), &plain) {
                report(misfit, rows + row, plain.row(row).0, input, &mut self.faults)?;
            }
            (rows, text_bytes) = (rows + plain.count(), cells.text_bytes);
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

struct CellReader<'a> {
    settings: &'a CsvOptions,
    input: &'a TextInput,
    text_bytes: usize,
}

impl CellReader<'_> {
    /// A value that does not fit is added as a null.
    #[inline]
    fn push(
        &mut self,
        target: &mut TargetColumn,
        column: &Field,
        mut value: &[u8],
        is_quoted: bool,
    ) -> Result<(), Misfit> {
        let TargetColumn { cells, trims, warns, .. } = target;
        if cells.is_text() {
            let len = value.len();
            value = if *trims && !is_quoted { value.trim_ascii() } else { value };
            if value.len() < len && std::mem::take(warns) {
                warn_of_spaces(self.input, column.name());
            }
            self.text_bytes += value.len();
        }
        let is_null = match self.settings.null_values {
            Some(_) => !(is_quoted && value.is_empty()) && self.settings.is_null(value),
            None => value.is_empty() && !is_quoted,
        };
        if !is_null && cells.push(value) {
            return Ok(());
        }
        cells.push_null();
        if is_null { Ok(()) } else { Err(misfit(column, value)) }
    }

    /// Gives the values that do not fit, with their rows, in the order of the file.
    fn push_all(
        &mut self,
        targets: &mut [TargetColumn],
        columns: &Fields,
        rows: &PlainRows,
    ) -> Vec<(usize, Misfit)> {
        let (mut misfits, count) = (Vec::new(), rows.count());
        if count == 0 {
            return misfits;
        }
        let has_short_way =
            self.settings.null_values.is_none() && str::from_utf8(rows.text()).is_ok();
        for (target, column) in targets.iter_mut().zip(columns) {
            let (mut row, is_text) = (0, target.cells.is_text());
            while row < count {
                let texts = rows.column(target.place, row);
                let mut take_text = |text: &CellText| {
                    let is_bare = matches!(text.bytes(), [first, ..] if !first.is_ascii_whitespace())
                        && !text.bytes()[text.len - 1].is_ascii_whitespace();
                    self.text_bytes += usize::from(is_bare) * text.len;
                    is_bare
                };
                row += match (has_short_way, is_text) {
                    (true, true) => target.cells.push_usual(texts.take_while(&mut take_text)),
                    (true, false) => target.cells.push_usual(texts),
                    (false, _) => 0,
                };
                let Some(text) = rows.column(target.place, row).next() else { break };
                misfits.extend(
                    self.push(target, column, text.bytes(), false).err().map(|it| (row, it)),
                );
                row += 1;
            }
        }
        misfits.sort_by_key(|(row, _)| *row);
        misfits
    }
}

/// The problem and its cure.
type Misfit = (String, &'static str);

/// Marks `row` of the batch as bad if that is wanted, and else fails.
#[cold]
fn report(
    (problem, help): Misfit,
    row: usize,
    position: u64,
    input: &TextInput,
    faults: &mut Faults,
) -> Result<()> {
    match faults.mark(row, &problem) {
        true => Ok(()),
        false => Err(input.error(position, problem).with_help(help)),
    }
}

#[cold]
fn misfit(field: &Field, value: &[u8]) -> Misfit {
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
fn warn_of_spaces(input: &TextInput, column: &str) {
    let file = &input.handle.file;
    let cure = "give read_csv trim => false to keep them, or trim => true";
    let warning =
        format_args!("{file}: the spaces around values of \"{column}\" are trimmed; {cure}");
    file.monitor().warn(Warning::CsvSpaces, warning);
}
