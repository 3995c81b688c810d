//! Plain text, with a row for each line.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};

use crate::error::Result;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS};
use crate::source::cells::{Cells, Style};
use crate::source::chunk::{self, Batches, until_error};
use crate::source::faults::Faults;
use crate::source::file::{Files, SourceFile, each_file};
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::options::Options;
use crate::source::partitioning::Partitioning;
use crate::source::text::{self, Coding, Overrides, Sample, TextInput};
use crate::task::{CancelToken, Threads};

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_text",
    options: &["encoding", "compression"],
    extensions: &[],
    shared_extensions: &["txt"],
    contents: Contents::Text(|_, _| true),
    open: |files, options, threads| Ok(Arc::new(Lines::open(files, options, threads)?)),
};

struct Lines {
    /// The coding of each file, and the byte that ends its lines.
    files: Vec<(Coding, u8)>,
    notes: Vec<String>,
}

impl Lines {
    pub fn open(files: &Files, options: Options, threads: &Threads) -> Result<Self> {
        let overrides = Overrides::new(options)?;
        let found = each_file(files, threads, |file, cancel| {
            let sample = Sample::take(file, overrides, cancel)?;
            let has = |byte| sample.bytes().contains(&byte);
            Ok((sample.0.coding, if has(b'\r') && !has(b'\n') { b'\r' } else { b'\n' }))
        })?;
        let notes = found.iter().map(|(coding, _)| format!("text by line, {}", coding.describe()));
        Ok(Self { notes: text::tally(notes.zip(files.iter().map(|file| &**file))), files: found })
    }
}

impl Format for Lines {
    fn fields(&self) -> Fields {
        vec![Field::new("text", DataType::Utf8, true)].into()
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }

    fn is_parsed(&self) -> bool {
        true
    }

    fn reading(&self, index: usize, _: &SourceFile, _: &ScanRequest) -> String {
        format!("{:?}", self.files[index])
    }

    fn splits(
        &self,
        index: usize,
        file: &SourceFile,
        partitioning: Partitioning,
    ) -> Vec<FileSplit> {
        if let Some(sample) = FileSplit::sample(index, file, 0) {
            return vec![sample];
        }
        let (coding, end) = self.files[index];
        let whole = FileSplit::whole(index, file, coding.text_bytes(file.bytes));
        match coding.can_seek() && end == b'\n' {
            true => FileSplit { range: 0..file.bytes, ..whole }.divide(partitioning),
            false => vec![whole],
        }
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let ((coding, line_end), end) = (self.files[split.file], split.range.end);
        let mut input =
            TextInput::open_at_line(&file.open(cancel)?, coding, split.range.clone(), false)?;
        let mut cells = Cells::new(&DataType::Utf8, Style::default())?;
        let schema = Arc::new(Schema::new(self.fields()));
        let mut faults = Faults::new(wanted.marks_faults);
        Ok(Box::new(until_error(move || {
            let full = end.min(input.position() + CHUNK_BYTES as u64);
            while input.position() < full
                && cells.len() < CHUNK_ROWS
                && let Some(len) = input.next_line(line_end)?
            {
                let line = &input.bytes()[..len];
                let line = line.strip_suffix(b"\n").unwrap_or(line);
                const PROBLEM: &str = "the text is not UTF-8";
                let is_pushed = cells.push(line.strip_suffix(b"\r").unwrap_or(line));
                if !is_pushed && faults.mark(cells.len(), PROBLEM) {
                    cells.push_null();
                } else if !is_pushed {
                    return Err(input.error(input.position(), PROBLEM).with_help(
                        "mend the line, or name the encoding, as in read_text(…, encoding => 'windows-1252')",
                    ));
                }
                input.consume(len);
            }
            match cells.len() {
                0 => Ok(None),
                rows => {
                    let batch = chunk::with_rows(Arc::clone(&schema), vec![cells.finish()?], rows)?;
                    faults.add_to(batch).map(Some)
                }
            }
        })))
    }
}
