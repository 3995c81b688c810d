//! One pass over a file before the query runs: its types, its encoding, and where rows start.
//!
//! A large file is surveyed in stretches side by side. Each supposes that it starts outside quotes,
//! and is done again if the stretch before it did not end where it began.

use std::ops::Range;
use std::sync::Arc;

use super::plain_rows::{PlainRows, RowLimits};
use super::records::{CsvFault, CsvRecords, NextRecord};
use super::sample::lines;
use super::settings::CsvOptions;
use super::shape::{CsvShape, Inspected, START_BYTES};
use super::skipped::Skipped;
use super::split::{Delimiter, Dialect, FieldSpan};
use crate::error::Result;
use crate::source::cells::{Evidence, is_missing, is_quantity};
use crate::source::file::SourceFile;
use crate::source::text::{TextInput, shown};
use crate::task::{CancelToken, Threads};

const MOST_STRETCHES: u64 = 256;
const MOST_CHECKPOINTS: u64 = 16 * 1024;

#[derive(Clone, Default)]
pub(super) struct ColumnSurvey {
    pub evidence: Evidence,
    /// Values that are numbers or times, that are neither, and that are numbers with a unit.
    pub numbers: u64,
    pub words: u64,
    pub quantities: u64,
    /// The position and the text of the first value that is not a number.
    pub first_word: Option<(u64, String)>,
    /// The same for the first value that has a point, a comma or a date's marks in it.
    pub example: Option<(u64, String)>,
}

impl ColumnSurvey {
    #[inline]
    fn see(&mut self, value: &[u8], position: u64, settings: &CsvOptions) {
        let value = value.trim_ascii();
        if value.is_empty() || settings.is_null(value) {
            return;
        }
        let own = match settings.null_values.is_some() && is_missing(value) {
            true => Evidence::WORD,
            false => Evidence::of(value, settings.date_format.as_deref()),
        };
        let before = self.evidence;
        self.evidence.merge(own);
        self.numbers += u64::from(own.is_number() || own.is_time());
        if own.is_text() && !value.iter().all(u8::is_ascii_digit) {
            self.words += 1;
            self.quantities += u64::from(is_quantity(value));
            self.first_word.get_or_insert_with(|| (position, shown(value)));
        } else if before != self.evidence && self.example.is_none() && own.may_be_doubted() {
            self.example = Some((position, shown(value)));
        }
    }

    /// As [`Self::see`] for each of `rows`, with a short way for a value that shows nothing new.
    fn see_all(&mut self, rows: &PlainRows, column: usize, settings: &CsvOptions) {
        let has_options = settings.null_values.is_some() || settings.date_format.is_some();
        let (mut numbers, mut words) = (0, 0);
        for (row, text) in rows.column(column, 0).enumerate() {
            let own = Evidence::of_usual(text);
            match own.filter(|&own| !has_options && self.evidence.includes(own)) {
                Some(Evidence::WORD) if self.first_word.is_some() => words += 1,
                Some(own) if own != Evidence::WORD => numbers += 1,
                _ => self.see(text.bytes(), rows.row(row).0, settings),
            }
        }
        self.numbers += numbers;
        self.words += words;
    }

    pub fn add(&mut self, later: Self) {
        self.evidence.merge(later.evidence);
        self.numbers += later.numbers;
        self.words += later.words;
        self.quantities += later.quantities;
        self.first_word = self.first_word.take().or(later.first_word);
        self.example = self.example.take().or(later.example);
    }
}

#[derive(Default)]
pub(super) struct Survey {
    range: Range<u64>,
    pub columns: Vec<ColumnSurvey>,
    /// Where the first byte beyond ASCII is, and whether the text around it is UTF-8.
    pub beyond_ascii: Option<(u64, bool)>,
    /// Where some rows start, evenly spread.
    pub checkpoints: Vec<u64>,
    pub skipped: Skipped,
    /// When quotes are taken as text: the fields that hold any, and those that they enclose.
    pub fields_with_quotes: u64,
    pub fields_in_quotes: u64,
    /// A row whose quoted line breaks could as well be the ends of rows.
    pub suspect_row: Option<u64>,
    /// In some such row, both quotes are fields by themselves.
    pub has_lone_quotes: bool,
    /// The last row, if it starts with a word such as "Total".
    pub total_row: Option<u64>,
    pub fault: Option<CsvFault>,
}

impl Survey {
    pub fn take(
        file: &Arc<SourceFile>,
        found: &Inspected,
        settings: &Arc<CsvOptions>,
        threads: &Threads,
    ) -> Result<Self> {
        let cancel = &threads.cancel;
        let stretches = stretches(file, found, settings);
        let survey = |range: Range<u64>, is_row_start: bool, cancel: &CancelToken| {
            let handle = file.open(cancel)?;
            let input = match is_row_start {
                true => TextInput::open(&handle, found.coding, range.clone())?,
                false => TextInput::open_at_line(&handle, found.coding, range.clone(), true)?,
            };
            let spacing = (file.root.context.partition_bytes as u64 / 512)
                .max(file.bytes / MOST_CHECKPOINTS)
                .max(1);
            let spacing = if found.coding.can_seek() { spacing } else { u64::MAX };
            Self::of_stretch(
                CsvRecords::new(input, &found.shape, settings, 0..found.surveyed_end(settings)),
                range.end,
                spacing,
                found,
                settings,
            )
        };
        if let [only] = &stretches[..] {
            return survey(only.clone(), true, cancel);
        }
        let mut whole = Self { range: found.start..found.start, ..Self::default() };
        // Few are taken at a time, since each holds something for every column.
        for some in stretches.chunks((100_000 / found.shape.names.len().max(1)).max(4)) {
            let guesses = threads.map(some.len(), |index, Threads { cancel, .. }| {
                survey(some[index].clone(), some[index].start == found.start, cancel)
            })?;
            for (guess, stretch) in guesses.into_iter().zip(some) {
                let start = whole.range.end;
                whole.add(if guess.range.start == start {
                    guess
                } else {
                    survey(start..stretch.end, true, cancel)?
                });
                if whole.fault.is_some() {
                    return Ok(whole);
                }
            }
        }
        Ok(whole)
    }

    fn add(&mut self, later: Self) {
        self.columns.resize_with(later.columns.len(), ColumnSurvey::default);
        self.columns.iter_mut().zip(later.columns).for_each(|(column, later)| column.add(later));
        self.beyond_ascii = self.beyond_ascii.or(later.beyond_ascii);
        self.checkpoints.extend(later.checkpoints);
        self.skipped.add(later.skipped, 0);
        self.has_lone_quotes |= later.has_lone_quotes;
        self.fields_with_quotes += later.fields_with_quotes;
        self.fields_in_quotes += later.fields_in_quotes;
        self.suspect_row = self.suspect_row.or(later.suspect_row);
        self.total_row = if later.range.is_empty() { self.total_row } else { later.total_row };
        (self.range.end, self.fault) = (later.range.end, later.fault);
    }

    fn of_stretch(
        mut records: CsvRecords,
        end: u64,
        spacing: u64,
        found: &Inspected,
        settings: &CsvOptions,
    ) -> Result<Self> {
        let (shape, start) = (&found.shape, records.input.position());
        let mut survey =
            Self { columns: vec![ColumnSurvey::default(); shape.names.len()], ..Self::default() };
        let undeclared = shape.undeclared(settings);
        let all: Vec<_> = (0..shape.names.len()).collect();
        let (mut scratch, mut rows) = (Vec::new(), 0);
        let mut checkpoint = start
            .checked_next_multiple_of(spacing)
            .filter(|_| spacing < u64::MAX)
            .unwrap_or(u64::MAX);
        loop {
            match records.next(end)? {
                NextRecord::Row => rows += 1,
                NextRecord::End => break,
                NextRecord::Fault(fault)
                    if fault.is_of_one_line && records.input.handle.file.skips_bad_rows() =>
                {
                    continue;
                }
                NextRecord::Fault(fault) => {
                    survey.fault = Some(fault);
                    break;
                }
            }
            let (row, position) = (records.row(), records.input.position());
            if position >= checkpoint {
                survey.checkpoints.push(position);
                checkpoint = (position + 1).next_multiple_of(spacing);
                records.input.handle.file.monitor().add_rows(std::mem::take(&mut rows));
            }
            survey.see_row(row, &records.fields, position, shape);
            let is_start = position < found.start + START_BYTES;
            for &index in if is_start { &all } else { &undeclared } {
                if let Some(&field) = records.fields.get(index) {
                    survey.columns[index].see(
                        shape.dialect.text(field, row, &mut scratch),
                        position,
                        settings,
                    );
                }
            }
            if !is_start && undeclared.is_empty() && shape.dialect.quote.is_some() {
                let passed = records.pass_unquoted_lines(end.min(checkpoint));
                survey.see_bytes(passed.1, passed.0);
            } else if !is_start {
                let limits = RowLimits { bytes: u64::MAX, rows: usize::MAX };
                let (plain, _) = records.plain_rows(end.min(checkpoint), limits);
                survey.see_plain_rows(&plain, &undeclared, settings);
                rows += plain.count();
            }
        }
        records.input.handle.file.monitor().add_rows(rows);
        survey.range = start..records.input.position();
        Ok(Self { skipped: records.skipped, ..survey })
    }

    fn see_plain_rows(&mut self, rows: &PlainRows, columns: &[usize], settings: &CsvOptions) {
        let Some(last) = rows.count().checked_sub(1) else { return };
        if self.beyond_ascii.is_none() && !rows.text().is_ascii() {
            (0..=last).map(|row| rows.row(row)).for_each(|(at, text)| self.see_bytes(text, at));
        }
        let first_field = rows.column(0, last).next().filter(|it| is_total(it.bytes()));
        self.total_row = first_field.map(|_| rows.row(last).0);
        columns.iter().for_each(|&column| self.columns[column].see_all(rows, column, settings));
    }

    #[inline]
    fn see_bytes(&mut self, text: &[u8], position: u64) {
        if self.beyond_ascii.is_none() && !text.is_ascii() {
            let ascii = encoding_rs::Encoding::ascii_valid_up_to(text) as u64;
            self.beyond_ascii = Some((position + ascii, str::from_utf8(text).is_ok()));
        }
    }

    #[inline]
    fn see_row(&mut self, row: &[u8], fields: &[FieldSpan], position: u64, shape: &CsvShape) {
        self.see_bytes(row, position);
        self.total_row = is_total(fields[0].raw(row)).then_some(position);
        if memchr::memchr(b'"', row).is_none() {
            return;
        }
        if shape.dialect.quote.is_none() {
            for field in fields.iter().map(|field| field.raw(row).trim_ascii()) {
                self.fields_with_quotes += u64::from(field.contains(&b'"'));
                self.fields_in_quotes += u64::from(matches!(field, [b'"', .., b'"']));
            }
        } else if memchr::memchr(b'\n', row.trim_ascii_end()).is_some() {
            self.see_spanning_row(row, fields.len(), position, shape.dialect);
        }
    }

    /// Splits each line of a row that has several, with quotes taken as text.
    fn see_spanning_row(&mut self, row: &[u8], width: usize, position: u64, dialect: Dialect) {
        let (plain, mut fields) = (Dialect { quote: None, ..dialect }, Vec::new());
        let (mut count, mut lone_quotes) = (0, 0);
        for line in lines(row).filter(|line| !line.trim_ascii().is_empty()) {
            plain.split(line, true, &mut fields);
            if fields.len() != width {
                return;
            }
            lone_quotes += fields.iter().filter(|field| field.raw(line) == b"\"").count();
            count += 1;
        }
        // One line break after a comma is common in text, and says nothing.
        let is_telling = width > 1 && (dialect.delimiter != Delimiter::Byte(b',') || count > 2);
        if is_telling || lone_quotes >= 2 {
            self.suspect_row.get_or_insert(position);
            self.has_lone_quotes |= width > 1 && lone_quotes >= 2;
        }
    }
}

fn is_total(field: &[u8]) -> bool {
    let words = ["total", "totals", "total:", "grand total", "sum"];
    words.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(field.trim_ascii()))
}

/// Whether the survey must see every row: for types, or to find where a large file may be cut.
pub(super) fn is_thorough(found: &Inspected, settings: &CsvOptions) -> bool {
    !found.shape.undeclared(settings).is_empty()
        || (found.coding.can_seek() && settings.is_multiline && settings.quote != Some(None))
}

pub(super) fn stretches(
    file: &SourceFile,
    found: &Inspected,
    settings: &CsvOptions,
) -> Vec<Range<u64>> {
    let size =
        (file.root.context.partition_bytes as u64 / 4).max(file.bytes / MOST_STRETCHES).max(1);
    let (start, end) = (found.start, file.bytes);
    if let Some(bytes) = file.sample_bytes() {
        std::iter::once(start..start + bytes).collect()
    } else if !is_thorough(found, settings) {
        std::iter::once(start..start + START_BYTES).collect()
    } else if !found.coding.can_seek() || end <= start + 2 * size {
        std::iter::once(start..u64::MAX).collect()
    } else {
        (start..end).step_by(size as usize).map(|start| start..end.min(start + size)).collect()
    }
}

/// What the files of one shape showed. Each example is from the earliest file that has one.
pub(super) struct SeenColumns {
    pub file: usize,
    pub columns: Vec<ColumnSurvey>,
    pub sources: Vec<[usize; 2]>,
}

impl SeenColumns {
    pub fn new(file: usize, width: usize) -> Self {
        let sources = vec![[usize::MAX; 2]; width];
        Self { file, columns: vec![ColumnSurvey::default(); width], sources }
    }

    pub fn add(&mut self, file: usize, survey: Survey) {
        self.file = self.file.min(file);
        for ((column, sources), mut other) in
            self.columns.iter_mut().zip(&mut self.sources).zip(survey.columns)
        {
            let examples = [
                (&mut column.first_word, &mut other.first_word),
                (&mut column.example, &mut other.example),
            ];
            for ((own, other), source) in examples.into_iter().zip(sources) {
                if other.is_some() && file < *source {
                    (*own, *source) = (other.take(), file);
                }
            }
            column.add(other);
        }
    }
}
