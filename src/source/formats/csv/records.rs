//! The rows of a stretch of a CSV file. Both the survey and the reader take them from here.

use std::sync::Arc;

use super::settings::CsvOptions;
use super::shape::CsvShape;
use super::split::{FieldSpan, Split};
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
    problem: String,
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
    /// Rows with no values, and repeats of the header.
    pub empty_rows: u64,
    pub header_rows: u64,
    shape: Arc<CsvShape>,
    settings: Arc<CsvOptions>,
    /// The length of the current row, which starts the input.
    len: usize,
}

impl CsvRecords {
    pub fn new(input: TextInput, shape: &Arc<CsvShape>, settings: &Arc<CsvOptions>) -> Self {
        let (shape, settings) = (Arc::clone(shape), Arc::clone(settings));
        Self { input, fields: Vec::new(), empty_rows: 0, header_rows: 0, shape, settings, len: 0 }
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
                return Ok(NextRecord::End);
            }
            let is_comment = self.settings.is_comment(bytes);
            let mut dialect = self.shape.dialect;
            if is_comment {
                (dialect.delimiter, dialect.quote) = (None, None);
            }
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

    /// `None` for a row that is passed over.
    #[inline]
    fn judge(&mut self) -> Option<NextRecord> {
        let (record, width) = (&self.input.bytes()[..self.len], self.shape.names.len());
        let is_empty =
            |field: &FieldSpan| field.is_blank(record) && (!field.is_quoted || width > 1);
        if self.fields.iter().all(is_empty) {
            self.empty_rows += u64::from(self.fields.len() > 1);
            return None;
        }
        let header = &self.shape.header;
        let is_name =
            |(field, name): (&FieldSpan, &Vec<u8>)| field.raw(record).trim_ascii() == name;
        if header.len() > 1
            && self.fields.len() >= header.len()
            && self.fields.iter().zip(header).all(is_name)
        {
            self.header_rows += 1;
            return None;
        }
        let line = record.trim_ascii_end();
        if !self.settings.is_multiline && memchr::memchr2(b'\n', b'\r', line).is_some() {
            return Some(self.fault_at(
                0,
                "a quoted field holds a line break".into(),
                "leave out multiline => false",
            ));
        }
        let count = self.fields.len();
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
            return None;
        }
        let help = match count < width {
            true => {
                "if the file is not cut short, read_csv(…, short_rows => 'null') fills such rows, and comment => '…' skips lines by how they start"
            }
            false => {
                "quote the fields that hold the delimiter, or give read_csv the delimiter, the lines to skip, or all the names"
            }
        };
        let plural = if count == 1 { "" } else { "s" };
        Some(self.fault_at(
            0,
            format!("the row has {count} field{plural}, but the table has {width}"),
            help,
        ))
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
        let is_in_unended_line = memchr::memchr2(b'\n', b'\r', &self.input.bytes()[at..]).is_none();
        NextRecord::Fault(CsvFault {
            position: self.input.position() + at as u64,
            is_in_unended_line,
            problem,
            help,
        })
    }
}
