//! The rows of a stretch of a CSV file. Both the survey and the reader take them from here.

use std::ops::Range;
use std::sync::Arc;

use super::plain_rows::{PlainRows, RowLimits};
use super::settings::CsvOptions;
use super::shape::CsvShape;
use super::skipped::{Reason, Skipped};
use super::split::{Delimiter, Dialect, FieldSpan, Split};
use crate::error::{Error, Result};
use crate::memory::MIB;
use crate::source::schema::MAX_COLUMNS;
use crate::source::text::TextInput;

/// A quote that is open for longer is taken never to close, unless the user named the quote.
const MAX_QUOTED_BYTES: usize = 16 * MIB;

/// A fault in the text. Finding its line takes a read, so that waits until it is reported.
pub(super) struct CsvFault {
    pub position: u64,
    /// It is in a last line with no line end, as when a file is cut short.
    pub is_in_unended_line: bool,
    /// It is one line with too many or too few fields, after which reading can go on.
    pub is_of_one_line: bool,
    pub problem: String,
    help: &'static str,
}

impl CsvFault {
    pub fn report(&self, input: &TextInput) -> Error {
        input.error(self.position, &self.problem).with_help(self.help)
    }
}

pub(super) enum NextRecord {
    Row,
    End,
    Fault(CsvFault),
}

pub(super) struct CsvRecords {
    pub input: TextInput,
    /// The fields of the current row. A short row has fewer than there are columns.
    pub fields: Vec<FieldSpan>,
    /// The lines in `counted` that were passed over, and that no option asks to.
    pub skipped: Skipped,
    counted: Range<u64>,
    /// Blank lines since the last row. Those at the end of a file are no rows.
    blanks: Skipped,
    has_blanks: bool,
    shape: Arc<CsvShape>,
    settings: Arc<CsvOptions>,
    /// The length of the current row, which starts the input.
    len: usize,
    plain_starts: Vec<u32>,
}

impl CsvRecords {
    pub fn new(
        input: TextInput,
        shape: &Arc<CsvShape>,
        settings: &Arc<CsvOptions>,
        counted: Range<u64>,
    ) -> Self {
        Self {
            input,
            fields: Vec::new(),
            skipped: Skipped::default(),
            counted,
            blanks: Skipped::default(),
            has_blanks: false,
            shape: Arc::clone(shape),
            settings: Arc::clone(settings),
            len: 0,
            plain_starts: Vec::new(),
        }
    }

    #[inline]
    pub fn row(&self) -> &[u8] {
        &self.input.bytes()[..self.len]
    }

    /// Moves to the next row that starts before `end`.
    #[inline]
    pub fn next(&mut self, end: u64) -> Result<NextRecord> {
        loop {
            self.input.consume(std::mem::take(&mut self.len));
            let (bytes, is_last) = (self.input.bytes(), self.input.is_last());
            if self.input.position() >= end || (bytes.is_empty() && is_last) {
                if self.has_blanks && !(is_last && bytes.trim_ascii_start().is_empty()) {
                    self.count_blanks();
                }
                return Ok(NextRecord::End);
            }
            let is_comment = self.settings.is_comment(bytes);
            const LINE: Dialect = Dialect { delimiter: Delimiter::None, quote: None, escape: None };
            let dialect = if is_comment { &LINE } else { &self.shape.dialect };
            match dialect.split(bytes, is_last, &mut self.fields) {
                Split::Record(len) => self.len = len,
                Split::Incomplete(Some(quote))
                    if bytes.len() - quote > MAX_QUOTED_BYTES && self.settings.quote.is_none() =>
                {
                    return Ok(self.fault(Split::Unclosed(quote)));
                }
                Split::Incomplete(_) => {
                    self.input.fill()?;
                    continue;
                }
                fault => return Ok(self.fault(fault)),
            }
            if !is_comment && let Some(next) = self.judge() {
                if self.has_blanks {
                    self.count_blanks();
                }
                return Ok(next);
            }
        }
    }

    /// Passes over the whole lines in the window that lie before `end` and before any quote,
    /// without splitting them. Gives their position and text.
    pub fn pass_unquoted_lines(&mut self, end: u64) -> (u64, &[u8]) {
        let start = self.input.position() + self.len as u64;
        let rest = &self.input.bytes()[self.len..];
        let rest = &rest[..rest.len().min(end.saturating_sub(start) as usize)];
        let quote = self.shape.dialect.quote.and_then(|quote| memchr::memchr(quote, rest));
        let len =
            memchr::memrchr(b'\n', &rest[..quote.unwrap_or(rest.len())]).map_or(0, |at| at + 1);
        self.len += len;
        (start, &self.input.bytes()[self.len - len..self.len])
    }

    /// Passes over the plain rows that follow the current one and start before `end`, and gives
    /// them with the input that they are in.
    pub fn plain_rows(&mut self, end: u64, limits: RowLimits) -> (PlainRows<'_>, &TextInput) {
        let (shape, start) = (&*self.shape, self.input.position() + self.len as u64);
        let limits = RowLimits { bytes: limits.bytes.min(end.saturating_sub(start)), ..limits };
        let delimiter = shape.dialect.delimiter.bytes();
        // Whatever `judge` might pass over is left to it.
        let is_usual = |row: &[u8], first: &[u8]| {
            !row.iter().all(|byte| byte.is_ascii_whitespace() || delimiter.first() == Some(byte))
                && shape.header.first().is_none_or(|name| first.trim_ascii() != name)
                && !self.settings.is_comment(row)
        };
        let (window, layout) =
            ((&self.input.bytes()[self.len..], start), (shape.dialect, shape.names.len()));
        let rows = PlainRows::split(window, layout, limits, is_usual, &mut self.plain_starts);
        self.len += rows.text().len();
        (rows, &self.input)
    }

    fn count_blanks(&mut self) {
        self.has_blanks = false;
        self.skipped.add(std::mem::take(&mut self.blanks), 0);
    }

    #[cold]
    fn skip(&mut self, reason: Reason, is_blank: bool) -> Option<NextRecord> {
        let (position, lines) = (self.input.position(), &mut self.skipped);
        let lines = if is_blank { &mut self.blanks } else { lines };
        lines.count(reason, self.counted.contains(&position).into(), position);
        self.has_blanks |= is_blank;
        None
    }

    /// `None` for a row that is passed over.
    #[inline]
    fn judge(&mut self) -> Option<NextRecord> {
        let (record, width) = (&self.input.bytes()[..self.len], self.shape.names.len());
        let is_empty =
            |field: &FieldSpan| field.is_blank(record) && (!field.is_quoted || width > 1);
        let count = self.fields.len();
        if self.fields.iter().all(is_empty) {
            let has_spaces = || self.fields.iter().any(|field| !field.raw(record).is_empty());
            match self.settings.keeps_empty_rows {
                _ if self.settings.trim == Some(false) && count == width && has_spaces() => {}
                Some(true) if width > 0 => self.fields.truncate(width),
                Some(_) => return None,
                // In a table of one column, a blank line may be a null wherever it is.
                None => return self.skip(Reason::Empty, count == 1 && width > 1),
            }
            return Some(NextRecord::Row);
        }
        let header = &self.shape.header;
        let is_name =
            |(field, name): (&FieldSpan, &Vec<u8>)| field.raw(record).trim_ascii() == name;
        if header.len() > 1
            && self.fields.len() >= header.len()
            && self.fields.iter().zip(header).all(is_name)
        {
            return self.skip(Reason::Header, false);
        }
        let line = record.trim_ascii_end();
        if !self.settings.is_multiline && memchr::memchr2(b'\n', b'\r', line).is_some() {
            return Some(self.fault_at(
                0,
                "a quoted field holds a line break".into(),
                "leave out multiline => false",
            ));
        }
        if count == width || (count < width && self.settings.fills_short_rows) {
            return Some(NextRecord::Row);
        }
        if count > width
            && count <= self.shape.most_fields
            && self.fields[width..].iter().all(is_empty)
        {
            self.fields.truncate(width);
            return Some(NextRecord::Row);
        }
        // DOS ends a file with Ctrl-Z, and text copied from Markdown ends with its fence.
        if line == b"\x1a" || line == b"```" {
            return self.skip(Reason::EndMark, false);
        }
        let help = match count < width {
            true => {
                "if the file is not cut short, read_csv(…, short_rows => 'null') fills such rows, comment => '…' skips lines by how they start, and delimiter => '' reads one column"
            }
            false => {
                "quote the fields that hold the delimiter, or give read_csv the delimiter, the lines to skip, or all the names"
            }
        };
        let plural = if count == 1 { "" } else { "s" };
        let problem = format!("the row has {count} field{plural}, but the table has {width}");
        let is_of_one_line = memchr::memchr2(b'\n', b'\r', line).is_none();
        Some(NextRecord::Fault(CsvFault { is_of_one_line, ..self.new_fault(0, problem, help) }))
    }

    #[cold]
    fn fault(&self, split: Split) -> NextRecord {
        match split {
            Split::Unclosed(at) => self.fault_at(
                at,
                "a quote opens here and does not close".into(),
                "if the file is not cut short, read_csv(…, quote => '') takes quotes as plain text, and quote => '\"' allows fields over 16 MiB",
            ),
            Split::Stray(at) => self.fault_at(
                at,
                "a quoted field goes on after its closing quote".into(),
                "double the quotes inside the field, or give read_csv escape => '\\' or, to take quotes as plain text, quote => ''",
            ),
            _ => {
                let problem = format!("the row has over {MAX_COLUMNS} fields");
                self.fault_at(0, problem, "check the delimiter")
            }
        }
    }

    fn fault_at(&self, at: usize, problem: String, help: &'static str) -> NextRecord {
        NextRecord::Fault(self.new_fault(at, problem, help))
    }

    fn new_fault(&self, at: usize, problem: String, help: &'static str) -> CsvFault {
        let is_in_unended_line = memchr::memchr2(b'\n', b'\r', &self.input.bytes()[at..]).is_none();
        let position = self.input.position() + at as u64;
        CsvFault { position, is_in_unended_line, is_of_one_line: false, problem, help }
    }
}
