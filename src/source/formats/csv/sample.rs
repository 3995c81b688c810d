//! The first rows of a file, split by a dialect that is on trial.

use super::settings::CsvOptions;
use super::split::{Dialect, Split};
use crate::source::schema::MAX_COLUMNS;
use crate::source::text::Sample;

const MOST_ROWS: usize = 200;
const MOST_FIELDS: usize = 40_000;

pub(super) struct SampleRow {
    /// Without the spaces around them.
    pub cells: Vec<Vec<u8>>,
    pub start: usize,
    pub end: usize,
    pub follows_blank: bool,
    /// How many cells have a space after their delimiter.
    pub padded_cells: usize,
}

impl SampleRow {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// The number of fields up to the last that is filled.
    pub fn reach(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    pub fn cell(&self, column: usize) -> &[u8] {
        self.cells.get(column).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn line_end(text: &[u8], start: usize) -> usize {
    let end = memchr::memchr2(b'\n', b'\r', &text[start..]).map(|end| start + end);
    end.map_or(text.len(), |end| end + 1 + usize::from(text[end..].starts_with(b"\r\n")))
}

/// Each with its end.
pub(super) fn lines(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || text.split_off(..line_end(text, 0)).filter(|it| !it.is_empty()))
}

/// The first rows that are not blank. Faulty quotes are the survey's to judge, and are let pass.
pub(super) fn rows(
    sample: &Sample,
    mut at: usize,
    dialect: Dialect,
    settings: &CsvOptions,
) -> Vec<SampleRow> {
    let (text, mut rows) = (sample.lines(), Vec::new());
    let (mut fields, mut scratch) = (Vec::new(), Vec::new());
    let (mut follows_blank, mut field_count) = (false, 0);
    while at < text.len() && rows.len() < MOST_ROWS && (field_count < MOST_FIELDS || rows.len() < 4)
    {
        let record = &text[at..];
        if settings.is_comment(record) {
            at = line_end(text, at);
            continue;
        }
        let len = match dialect.split(record, true, &mut fields) {
            Split::Record(len) => len,
            Split::Unclosed(_) if !sample.0.is_last() && !rows.is_empty() => break,
            _ => {
                Dialect { quote: None, ..dialect }.split(record, true, &mut fields);
                line_end(record, 0)
            }
        };
        let is_blank =
            fields.len() < MAX_COLUMNS && fields.iter().all(|field| field.is_blank(record));
        if !is_blank {
            let cells = fields
                .iter()
                .map(|&it| dialect.text(it, record, &mut scratch).trim_ascii().to_vec());
            let padded =
                fields[1..].iter().filter(|it| !it.is_quoted && it.raw(record).starts_with(b" "));
            let (cells, padded_cells) = (cells.collect(), padded.count());
            rows.push(SampleRow { cells, start: at, end: at + len, follows_blank, padded_cells });
            field_count += fields.len();
        }
        (at, follows_blank) = (at + len, is_blank);
    }
    rows
}

/// The number of fields that the table has, going by where most of the fields are.
pub(super) fn usual_width(rows: &[SampleRow]) -> usize {
    let count = |width: usize| rows.iter().filter(|row| row.cells.len() == width).count();
    let widths = rows.iter().map(|row| row.cells.len()).rev();
    widths.max_by_key(|&width| count(width) * (width - 1).min(3)).unwrap_or(1)
}
