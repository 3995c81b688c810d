//! Finding the delimiter, and where the table starts, from the start of a file.

use super::header::{MOST_TITLES, Top, count_titles, is_remark, judge_top};
use super::sample::{SampleRow, line_end, lines, rows, usual_width};
use super::settings::CsvOptions;
use super::split::{Delimiter, Dialect};
use crate::source::format::extension;
use crate::source::text::Sample;

/// In the order that wins a tie.
const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];

pub(super) struct Sniffed {
    pub dialect: Dialect,
    pub top: Top,
    pub is_sure: bool,
    /// The first row of the table, without empty fields at its end that no row fills.
    pub first: Vec<Vec<u8>>,
    /// How many fields a row may have, counting those empty ones.
    pub most_fields: usize,
    /// The lines above the first row, and those of them that no option skips.
    pub lines_above: usize,
    pub guessed_lines: usize,
    pub has_titles: bool,
    /// Where in the text data starts with no header, and with one.
    pub start: u64,
    pub after_header: u64,
    /// Spaces stand after the delimiters throughout, and in the first row too.
    pub is_padded: bool,
    pub is_first_padded: bool,
}

pub(super) fn sniff(sample: &Sample, settings: &CsvOptions, quoting: Dialect) -> Sniffed {
    let text = sample.lines();
    let mut start = 0;
    let mut delimiter = settings.delimiter;
    let first_line = text[..line_end(text, 0)].trim_ascii();
    let first_line = first_line.strip_prefix(b"\"").unwrap_or(first_line);
    if let Some(skip) = settings.skip {
        start = lines(text).take(skip).map(<[u8]>::len).sum();
    } else if let Some((name, rest)) = first_line.split_at_checked(4)
        && name.eq_ignore_ascii_case(b"sep=")
        && let [] | [_] | [_, b'"'] = rest
    {
        let named = rest.first().copied().filter(u8::is_ascii).unwrap_or(b'\t');
        (delimiter, start) = (delimiter.or(Some(Delimiter::Byte(named))), line_end(text, 0));
    }
    let rows_by = |delimiter| rows(sample, start, Dialect { delimiter, ..quoting }, settings);
    let named = match &*extension(&sample.0.handle.file.name) {
        "tsv" | "tab" => b'\t',
        "psv" => b'|',
        _ => b',',
    };
    let delimiter = delimiter.unwrap_or_else(|| choose_delimiter(rows_by, named, settings));
    let mut rows = rows_by(delimiter);
    let titles = if settings.skip.is_some() { 0 } else { count_titles(&rows, settings) };
    let rows = rows.split_off(titles);
    let (dialect, offset) = (Dialect { delimiter, ..quoting }, sample.0.position());
    let (end, cells) = (text.len(), Vec::new());
    let no_row = SampleRow { cells, start: end, end, follows_blank: false, padded_cells: 0 };
    let (first, below) = rows.split_first().unwrap_or((&no_row, &[]));

    let skipped = settings.skip_under_header.min(below.len());
    let (after_header, below) = (rows.get(skipped).unwrap_or(first).end, &below[skipped..]);
    let reach = rows.iter().map(SampleRow::reach).max().unwrap_or(0).min(first.cells.len());
    let (top, is_sure) = judge_top(first, below, settings);
    let is_data = settings.header.map_or(top == Top::Data, |header| !header);
    let width = if is_data { reach.max(first.cells.len().saturating_sub(1)) } else { reach };
    // One row with a field too many is a mistake. When all have it, empty, it is a habit.
    let is_habit = |row: &&SampleRow| {
        below.iter().all(|it| it.cells.len() >= row.cells.len() && it.reach() <= width)
    };
    let habit = below.first().filter(is_habit).map_or(0, |row| row.cells.len());
    let padded: usize = rows.iter().map(|row| row.padded_cells).sum();
    let guessed = lines(&text[start..first.start]).filter(|line| !settings.is_comment(line));
    Sniffed {
        dialect,
        top,
        is_sure: is_sure || rows.is_empty(),
        first: first.cells[..width].to_vec(),
        most_fields: habit.max(first.cells.len()),
        lines_above: lines(&text[..first.start]).count(),
        guessed_lines: if text[start..].trim_ascii().is_empty() { 0 } else { guessed.count() },
        has_titles: titles > 0,
        start: offset + if titles > 0 { first.start } else { start } as u64,
        after_header: offset + after_header as u64,
        is_padded: width > 1 && padded * 10 >= rows.len() * (width - 1) * 9,
        is_first_padded: first.padded_cells > 0,
    }
}

/// Whether text with no telling extension is a table. Prose must be more regular to count as one.
pub(super) fn is_table(sample: &Sample, settings: &CsvOptions, is_likely_prose: bool) -> bool {
    DELIMITERS.into_iter().any(|byte| {
        let dialect = Dialect { delimiter: Delimiter::Byte(byte), quote: Some(b'"'), escape: None };
        let rows = rows(sample, 0, dialect, settings);
        let is_sentence = |row: &SampleRow| byte != b'\t' && row.padded_cells > 0;
        match agreement(&rows) {
            0 | 1 => false,
            // Indented lines are not a table whose first column is empty.
            _ if rows.iter().all(|row| row.filled() < 2 && row.cell(0).is_empty()) => false,
            agreeing if is_likely_prose => agreeing == rows.len() && !rows.iter().any(is_sentence),
            _ => true,
        }
    })
}

/// How many rows have the usual width, or 0 if too few do for this to be the delimiter.
fn agreement(rows: &[SampleRow]) -> usize {
    let width = usual_width(rows);
    let titles = rows.iter().take_while(|row| row.cells.len() != width).count();
    let agreeing = rows.iter().filter(|row| row.cells.len() == width).count();
    let is_table = agreeing * 10 >= (rows.len() - titles) * 6 && (titles == 0 || agreeing > 1);
    if width > 1 && titles <= MOST_TITLES && is_table { agreeing } else { 0 }
}

/// `named` is the one that the file's extension stands for.
fn choose_delimiter(
    rows_by: impl Fn(Delimiter) -> Vec<SampleRow>,
    named: u8,
    settings: &CsvOptions,
) -> Delimiter {
    let trial = |byte: u8| {
        let rows = rows_by(Delimiter::Byte(byte));
        let in_first = rows.first().map_or(1, |row| row.cells.len());
        // A delimiter that also splits the first row wins over one that only the values hold.
        let score = match agreement(&rows) {
            0 => (usize::from(in_first > 1), in_first, byte == named),
            agreeing => (2 * agreeing + usize::from(in_first > 1), 0, false),
        };
        (score, byte, rows)
    };
    let best = DELIMITERS.into_iter().rev().map(trial).max_by_key(|(score, ..)| *score);
    let Some((_, byte, rows)) = best else { return Delimiter::None };
    let [first, second, below @ ..] = &rows[..] else { return Delimiter::Byte(byte) };
    if first.cells.len() > 1 || settings.skip.is_some() || settings.fills_short_rows {
        return Delimiter::Byte(byte);
    }
    // The first line is the name of the only column, unless it is plainly a title.
    let is_in_sentences = rows[1..].iter().all(|row| row.padded_cells + 1 == row.cells.len());
    let (top, is_sure) = judge_top(second, below, settings);
    let is_titled = count_titles(&rows, settings) > 0
        && (!is_in_sentences
            || second.cells.len() == 1
            || second.follows_blank
            || is_remark(first)
            || (top != Top::Data && is_sure));
    match byte {
        _ if is_titled => Delimiter::Byte(byte),
        // Sentences whose commas nobody quoted.
        b',' if is_in_sentences && count_titles(&rows, settings) > 0 => Delimiter::None,
        b'\t' => Delimiter::Byte(byte),
        _ => Delimiter::Byte(named),
    }
}
