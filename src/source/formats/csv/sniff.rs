//! Finding the delimiter, the titles and the header from the start of a file.

use std::collections::HashSet;

use super::settings::CsvOptions;
use super::split::{Dialect, Split};
use crate::source::cells::Evidence;
use crate::source::schema::MAX_COLUMNS;
use crate::source::text::Sample;

/// In the order that wins a tie.
const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];
const MOST_ROWS: usize = 200;
const MOST_FIELDS: usize = 40_000;
const MOST_TITLES: usize = 50;

/// What the first row of the table is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Top {
    Header,
    Data,
    /// Text above text, which is usually a header.
    Unsure,
}

pub(super) struct Sniffed {
    pub dialect: Dialect,
    pub top: Top,
    /// The first row of the table, without empty fields at its end that no row fills.
    pub first: Vec<Vec<u8>>,
    /// How many fields a row may have, counting those empty ones.
    pub most_fields: usize,
    pub title_lines: usize,
    /// Where in the text the first row starts, and where data starts if that is a header.
    pub start: u64,
    pub after_header: u64,
    /// Spaces stand around fields throughout.
    pub is_padded: bool,
}

struct SampleRow {
    cells: Vec<Vec<u8>>,
    start: usize,
    end: usize,
    follows_blank: bool,
    padded_cells: usize,
}

impl SampleRow {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// The number of fields up to the last that is filled.
    fn reach(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn cell(&self, column: usize) -> &[u8] {
        self.cells.get(column).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn sniff(sample: &Sample, settings: &CsvOptions, quoting: Dialect) -> Sniffed {
    let text = sample.lines();
    let mut start = 0;
    let mut delimiter = settings.delimiter;
    let first_line = text[..line_end(text, 0)].trim_ascii();
    let first_line = first_line.strip_prefix(b"\"").unwrap_or(first_line);
    if let Some(skip) = settings.skip {
        start = (0..skip.min(text.len())).fold(0, |at, _| line_end(text, at));
    } else if let Some((name, rest)) = first_line.split_at_checked(4)
        && name.eq_ignore_ascii_case(b"sep=")
        && let [] | [_] | [_, b'"'] = rest
    {
        delimiter =
            delimiter.or(Some(Some(rest.first().copied().filter(u8::is_ascii).unwrap_or(b'\t'))));
        start = line_end(text, 0);
    }
    let rows_by = |delimiter| rows(sample, start, Dialect { delimiter, ..quoting }, settings);
    let delimiter = delimiter.unwrap_or_else(|| Some(choose_delimiter(|it| rows_by(Some(it)))));
    let rows = rows_by(delimiter);
    let titles = if settings.skip.is_some() { 0 } else { count_titles(&rows, settings) };
    let (dialect, offset) = (Dialect { delimiter, ..quoting }, sample.0.position());
    let Some((first, below)) = rows[titles..].split_first() else {
        let end = offset + text.len() as u64;
        return Sniffed {
            dialect,
            top: Top::Unsure,
            first: Vec::new(),
            most_fields: 0,
            title_lines: 0,
            start: end,
            after_header: end,
            is_padded: false,
        };
    };

    let skipped = settings.skip_under_header.min(below.len());
    let (after_header, below) = (rows[titles + skipped].end, &below[skipped..]);
    let reach =
        rows[titles..].iter().map(SampleRow::reach).max().unwrap_or(0).min(first.cells.len());
    let top = judge_top(first, below);
    let is_data = settings.header.map_or(top == Top::Data, |header| !header);
    let width = if is_data { reach.max(first.cells.len() - 1) } else { reach };
    // One row with a field too many is a mistake. When all have it, empty, it is a habit.
    let is_habit = |row: &&SampleRow| {
        below.iter().all(|it| it.cells.len() >= row.cells.len() && it.reach() <= width)
    };
    let padded: usize = rows[titles..].iter().map(|row| row.padded_cells).sum();
    Sniffed {
        dialect,
        top,
        first: first.cells[..width].to_vec(),
        most_fields: below
            .first()
            .filter(is_habit)
            .map_or(0, |row| row.cells.len())
            .max(first.cells.len()),
        title_lines: line_count(&text[..first.start]),
        start: offset + first.start as u64,
        after_header: offset + after_header as u64,
        is_padded: width > 1 && padded * 10 >= (rows.len() - titles) * (width - 1) * 9,
    }
}

/// Whether text with no telling extension is a table. Prose must be more regular to count as one.
pub(super) fn is_table(sample: &Sample, settings: &CsvOptions, is_likely_prose: bool) -> bool {
    DELIMITERS.into_iter().any(|delimiter| {
        let dialect = Dialect { delimiter: Some(delimiter), quote: Some(b'"'), escape: None };
        let rows = rows(sample, 0, dialect, settings);
        let is_sentence = |row: &SampleRow| delimiter != b'\t' && row.padded_cells > 0;
        match agreement(&rows) {
            0 | 1 => false,
            agreeing if is_likely_prose => agreeing == rows.len() && !rows.iter().any(is_sentence),
            _ => true,
        }
    })
}

fn line_end(text: &[u8], start: usize) -> usize {
    let end = memchr::memchr2(b'\n', b'\r', &text[start..]).map(|end| start + end);
    end.map_or(text.len(), |end| end + 1 + usize::from(text[end..].starts_with(b"\r\n")))
}

fn line_count(text: &[u8]) -> usize {
    std::iter::successors(Some(0), |&at| (at < text.len()).then(|| line_end(text, at))).count() - 1
}

/// The first rows that are not blank. Faulty quotes are the survey's to judge, and are let pass.
fn rows(sample: &Sample, mut at: usize, dialect: Dialect, settings: &CsvOptions) -> Vec<SampleRow> {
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
fn usual_width(rows: &[SampleRow]) -> usize {
    let count = |width: usize| rows.iter().filter(|row| row.cells.len() == width).count();
    let widths = rows.iter().map(|row| row.cells.len()).rev();
    widths.max_by_key(|&width| count(width) * (width - 1).min(3)).unwrap_or(1)
}

/// How many rows have the usual width, or 0 if too few do for this to be the delimiter.
fn agreement(rows: &[SampleRow]) -> usize {
    let width = usual_width(rows);
    let titles = rows.iter().take_while(|row| row.cells.len() != width).count();
    let agreeing = rows.iter().filter(|row| row.cells.len() == width).count();
    let is_table = agreeing * 10 >= (rows.len() - titles) * 6 && (titles == 0 || agreeing > 1);
    if width > 1 && titles <= MOST_TITLES && is_table { agreeing } else { 0 }
}

fn choose_delimiter(rows_by: impl Fn(u8) -> Vec<SampleRow>) -> u8 {
    let score = |delimiter: u8| {
        let rows = rows_by(delimiter);
        let in_first = rows.first().map_or(1, |row| row.cells.len());
        // A delimiter that also splits the first row wins over one that only the values hold.
        match agreement(&rows) {
            0 => (usize::from(in_first > 1), in_first, delimiter == b','),
            agreeing => (2 * agreeing + usize::from(in_first > 1), 0, false),
        }
    };
    DELIMITERS.into_iter().rev().max_by_key(|&delimiter| score(delimiter)).unwrap_or(b',')
}

/// How many rows stand above the table. A row is dropped only where it cannot be data.
fn count_titles(rows: &[SampleRow], settings: &CsvOptions) -> usize {
    let width = usual_width(rows);
    let reach =
        rows.iter().filter(|row| row.cells.len() == width).map(SampleRow::reach).max().unwrap_or(1);
    let is_full = |row: &SampleRow| {
        let lacks_only_last = row.cells.len() + 1 == width && reach < width;
        let is_sparse = row.filled() * 2 <= reach && !(reach == 2 && row.cell(0).is_empty());
        (row.cells.len() >= width || lacks_only_last) && !is_sparse && !is_remark(row)
    };
    let is_headed = |at: usize| {
        settings.header != Some(false) && judge_top(&rows[at], &rows[at + 1..]) == Top::Header
    };
    let Some(first) = rows.iter().take(MOST_TITLES).position(is_full) else { return 0 };
    let is_title = |row: &SampleRow| {
        let is_phrase = row.cell(0).iter().any(|byte| b" :#`".contains(byte));
        is_remark(row)
            || (row.filled() == 1 && is_phrase && Evidence::of(row.cell(0), None).is_text())
    };
    let is_apart = rows[first].follows_blank
        && rows[..first].iter().all(|row| row.cells.len() != width || row.filled() == 1);
    // A header that is one field short, or has few names, would be followed by plain data.
    let has_titles = is_headed(first) || is_apart || rows[..first].iter().all(is_title);
    let first = if has_titles { first } else { 0 };

    // Details such as "Exported,2024-01-31" can be as wide as the table, and end at a blank row.
    let is_details = rows[first].cells.iter().any(|cell| !Evidence::of(cell, None).is_text());
    let mut later = (first + 1..rows.len().min(first + 12)).filter(|&at| rows[at].follows_blank);
    let is_top = |&at: &usize| width <= 3 && is_details && is_full(&rows[at]) && is_headed(at);
    later.next_back().filter(is_top).unwrap_or(first)
}

/// A line such as `# exported on Monday`, but not a header whose first name is `#` or `# id`.
fn is_remark(row: &SampleRow) -> bool {
    row.cell(0).starts_with(b"#")
        && row.filled() <= 2
        && row.cell(0).iter().filter(|&&it| it == b' ').count() > 1
}

fn judge_top(first: &SampleRow, below: &[SampleRow]) -> Top {
    let (mut like, mut unlike, mut recurs) = (0, 0, false);
    let below: Vec<_> = below.iter().filter(|row| row.cells != first.cells).collect();
    for (column, cell) in first.cells.iter().enumerate() {
        let mut rest = Evidence::default();
        below.iter().for_each(|row| rest.see(row.cell(column)));
        let own = Evidence::of(cell, None);
        if !own.has_values() {
            continue;
        } else if rest.is_text() || !rest.has_values() {
            recurs |= below.iter().any(|row| row.cell(column) == cell);
            like += usize::from(below.is_empty() && own.is_number());
            recurs |= own.is_prose() && rest.is_prose() && first.cells.len() <= 3;
        } else {
            rest.merge(own);
            // 00501 above 10001 is a code among codes.
            let is_word = !cell.iter().all(u8::is_ascii_digit);
            *if rest.is_text() && is_word { &mut unlike } else { &mut like } += 1;
        }
    }
    match () {
        _ if unlike > 0 => Top::Header,
        _ if like > 0 && has_numbered_names(first, &below) => Top::Header,
        _ if like > 0 || recurs => Top::Data,
        _ => Top::Unsure,
    }
}

/// Whether the row's numbers are names: years above values that are not, or 0, 1, 2 as pandas
/// gives.
fn has_numbered_names(first: &SampleRow, below: &[&SampleRow]) -> bool {
    let number = |cell: &[u8]| str::from_utf8(cell).ok()?.parse::<i32>().ok();
    let numbers =
        |row: &SampleRow| row.cells.iter().filter_map(|cell| number(cell)).collect::<Vec<_>>();
    let is_counting = |row: &SampleRow| {
        let numbers = numbers(row);
        numbers.len() >= 3
            && numbers.len() == row.filled()
            && numbers.iter().zip(0..).all(|(&it, at)| it == at)
    };
    let is_year = |cell: &[u8]| number(cell).is_some_and(|year| (1800..=2200).contains(&year));
    let mut typed =
        first.cells.iter().enumerate().filter(|(_, cell)| Evidence::of(cell, None).is_number());
    let are_years = typed.all(|(column, cell)| {
        is_year(cell)
            && below.iter().filter(|row| is_year(row.cell(column))).count() * 4 < below.len()
    });
    let has_index_column = first.cell(0).is_empty()
        && numbers(first).first() == Some(&0)
        && below.iter().zip(0..).all(|(row, at)| number(row.cell(0)) == Some(at));
    let is_distinct = numbers(first).iter().collect::<HashSet<_>>().len() == numbers(first).len();
    !below.is_empty()
        && !numbers(first).is_empty()
        && is_distinct
        && (are_years
            || has_index_column
            || (is_counting(first) && below.iter().all(|row| numbers(row).len() < row.filled())))
}

/// Names for the columns, none empty and no two the same.
pub(super) fn column_names(given: impl Iterator<Item = String>) -> Vec<String> {
    let given: Vec<String> = given.collect();
    let (mut taken, mut seen): (HashSet<_>, _) = (given.iter().cloned().collect(), HashSet::new());
    let name = |(index, name): (usize, String)| {
        if !name.is_empty() && seen.insert(name.clone()) {
            return name;
        }
        let stem = if name.is_empty() { "column" } else { &name };
        let mut fresh = format!("{stem}_{}", index + 1);
        while !taken.insert(fresh.clone()) {
            fresh.push('_');
        }
        fresh
    };
    given.into_iter().enumerate().map(name).collect()
}
