//! Telling titles, a header and data apart at the top of a table.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::sample::{SampleRow, usual_width};
use super::settings::CsvOptions;
use crate::source::cells::Evidence;

pub(super) const MOST_TITLES: usize = 50;
/// What columns of text are often called.
const USUAL_NAMES: &str = "id name text label labels word token tag pos title sentence category \
    class type question answer prompt response source target input output path file filename \
    image url key value user item city country language lang content comment review description";

/// What the first row of the table is.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Top {
    Header,
    Data,
    /// Text above text, which is usually a header.
    Unsure,
}

/// How many rows stand above the table.
pub(super) fn count_titles(rows: &[SampleRow], settings: &CsvOptions) -> usize {
    let width = usual_width(rows);
    let reach =
        rows.iter().filter(|row| row.cells.len() == width).map(SampleRow::reach).max().unwrap_or(1);
    let is_full = |row: &SampleRow| {
        let lacks_only_last = row.cells.len() + 1 == width && reach < width;
        let is_sparse = row.filled() * 2 <= reach && !(reach == 2 && row.cell(0).is_empty());
        (row.cells.len() >= width || lacks_only_last) && !is_sparse && !is_remark(row)
    };
    let top = |at: usize| match settings.header {
        Some(false) => Top::Data,
        _ => judge_top(&rows[at], &rows[at + 1..], settings).0,
    };
    let Some(first) = rows.iter().take(MOST_TITLES).position(is_full) else { return 0 };
    let (above, follows_blank) = (&rows[..first], rows[first].follows_blank);
    let is_title = |row: &SampleRow| {
        let is_phrase = row.cell(0).iter().any(|byte| b" :#`".contains(byte));
        is_remark(row)
            || (row.filled() == 1 && is_phrase && Evidence::of(row.cell(0), None).is_text())
    };
    let is_apart =
        follows_blank && above.iter().all(|row| row.cells.len() != width || row.filled() == 1);
    // A header that is one field short, or has few names, would be followed by plain data.
    let is_headed = top(first) == Top::Header;
    let is_phrases = above.iter().all(is_title);
    let looks_so = is_headed || is_apart || is_phrases;

    // Where the user has said what the first row is, one that fits the table is that row.
    let fits = |row: &SampleRow| {
        row.cells.len() == width || (row.cells.len() < width && settings.fills_short_rows)
    };
    let is_data = settings.names.is_some() || settings.fills_short_rows;
    let is_allowed = match settings.header {
        Some(true) if follows_blank && top(first) != Top::Data => true,
        // A spreadsheet pads its title to the width of the table.
        Some(true) if is_phrases && settings.skip_under_header == 0 && top(first) != Top::Data => {
            let (_, is_sure) = judge_top(&rows[first], &rows[first + 1..], settings);
            is_sure || !above.iter().any(fits)
        }
        Some(true) => above.iter().all(|row| row.cells.len() != width),
        None if is_headed || !is_data => true,
        _ => !above.iter().any(fits),
    };
    let first = if looks_so && is_allowed { first } else { 0 };

    // Details such as "Exported,2024-01-31" can be as wide as the table, and end at a blank row.
    let is_details = rows[first].cells.iter().any(|cell| !Evidence::of(cell, None).is_text());
    let mut later = (first + 1..rows.len().min(first + 12)).filter(|&at| rows[at].follows_blank);
    let is_top =
        |&at: &usize| width <= 3 && is_details && is_full(&rows[at]) && top(at) == Top::Header;
    later.next_back().filter(is_top).unwrap_or(first)
}

/// A line such as `# exported on Monday`, but not a header whose first name is `#` or `# id`.
pub(super) fn is_remark(row: &SampleRow) -> bool {
    row.cell(0).starts_with(b"#")
        && row.filled() <= 2
        && row.cell(0).iter().filter(|&&it| it == b' ').count() > 1
}

/// How many of the first row's cells stand in each relation to the values below them.
#[derive(Default)]
struct Votes {
    /// Over numbers, dates or booleans: of their type, and not.
    like: usize,
    unlike: usize,
    /// Over text: found again below, or prose over prose.
    recurs: usize,
    usual: usize,
    /// Over text: missing from a small set of values, and of another style than all of them.
    missing: usize,
    styled: usize,
}

/// What the first row is, and whether the file gives good evidence of it.
pub(super) fn judge_top(first: &SampleRow, below: &[SampleRow], set: &CsvOptions) -> (Top, bool) {
    let below: Vec<_> = below.iter().filter(|row| row.cells != first.cells).collect();
    let evidence = |cell: &[u8]| match set.is_null(cell) {
        true => Evidence::default(),
        false => Evidence::of(cell, set.date_format.as_deref()),
    };
    let mut votes = Votes::default();
    for (column, cell) in first.cells.iter().enumerate() {
        let values = below.iter().map(|row| row.cell(column)).filter(|it| !it.is_empty());
        let (values, own, mut rest) = (Vec::from_iter(values), evidence(cell), Evidence::default());
        values.iter().for_each(|value| rest.merge(evidence(value)));
        if !own.has_values() {
            continue;
        } else if rest.has_values() && !rest.is_text() {
            rest.merge(own);
            // 00501 above 10001 is a code among codes, and y above true is a name.
            let is_word = rest.is_text() && !cell.iter().all(u8::is_ascii_digit);
            let is_letter =
                cell.len() == 1 && is_name(cell) && values.iter().all(|it| it.len() > 1);
            *if is_word || is_letter { &mut votes.unlike } else { &mut votes.like } += 1;
            votes.usual += usize::from(is_usual_name(cell));
        } else if below.is_empty() && own.is_number() {
            votes.like += 1;
        } else if values.contains(&&cell[..])
            || (own.is_prose() && rest.is_prose() && first.cells.len() <= 3)
        {
            votes.recurs += 1;
        } else {
            let distinct = values.iter().collect::<HashSet<_>>().len();
            votes.usual += usize::from(is_usual_name(cell));
            votes.missing += usize::from(values.len() >= 3 * distinct.max(2));
            let is_styled = values.iter().all(|value| style(value) != style(cell));
            votes.styled += usize::from(is_styled || cell.len() == 1);
        }
    }
    let Votes { like, unlike, recurs, usual, missing, styled } = votes;
    let are_names = first.cells.iter().all(|cell| cell.is_empty() || is_name(cell));
    let numbered = numbered_names(first, &below).filter(|_| like > 0);
    match numbered {
        _ if unlike > 0 => (Top::Header, unlike > like || usual > 0 || numbered.is_some()),
        Some((top, is_sure)) => (top, is_sure || (top == Top::Header && usual > 0)),
        None if like > 0 => {
            (Top::Data, usual == 0 && (!are_names || like + recurs == first.filled()))
        }
        None if recurs > 0 && are_names && usual.max(missing) >= recurs => (Top::Header, usual > 0),
        None if recurs > 0 => (Top::Data, !are_names || recurs == first.filled()),
        None => (Top::Unsure, usual > 0 || (are_names && missing + styled > 0)),
    }
}

/// It starts with a letter, and is no sentence.
fn is_name(cell: &[u8]) -> bool {
    cell.len() <= 40
        && matches!(cell, [b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0xc3.., ..])
        && !matches!(cell, [.., b'.' | b'!' | b'?'])
}

fn is_usual_name(cell: &[u8]) -> bool {
    let last_word = cell.rsplit(|&byte| byte == b'_').next().unwrap_or(cell);
    USUAL_NAMES.split_whitespace().any(|name| name.as_bytes().eq_ignore_ascii_case(last_word))
}

/// Whether it starts with a small letter, has capitals only, and has spaces or underscores.
fn style(cell: &[u8]) -> [bool; 4] {
    let has = |byte| cell.contains(&byte);
    [cell[0].is_ascii_lowercase(), !cell.iter().any(u8::is_ascii_lowercase), has(b' '), has(b'_')]
}

/// As [`judge_top`], for a row whose numbers may be names: years above values that are not, or
/// 0, 1, 2 as pandas gives.
fn numbered_names(first: &SampleRow, below: &[&SampleRow]) -> Option<(Top, bool)> {
    let number = |cell: &[u8]| str::from_utf8(cell).ok()?.parse::<i32>().ok();
    let numbers = |row: &SampleRow| Vec::from_iter(row.cells.iter().filter_map(|it| number(it)));
    let own = numbers(first);
    if below.is_empty() || own.is_empty() || own.iter().collect::<HashSet<_>>().len() < own.len() {
        return None;
    }
    let is_year = |cell: &[u8]| number(cell).is_some_and(|year| (1800..=2200).contains(&year));
    let mut typed =
        first.cells.iter().enumerate().filter(|(_, cell)| Evidence::of(cell, None).is_number());
    let are_years = typed.all(|(column, cell)| {
        is_year(cell)
            && below.iter().filter(|row| is_year(row.cell(column))).count() * 4 < below.len()
    });
    let has_index_column = first.cell(0).is_empty()
        && own[0] == 0
        && below.iter().zip(0..).all(|(row, at)| number(row.cell(0)) == Some(at));
    let is_counting = own.len() == first.filled() && own.iter().zip(0..).all(|(&it, at)| it == at);
    let stands_out = || below.iter().all(|row| numbers(row).len() < row.filled());
    match () {
        _ if are_years => Some((Top::Header, own.len() >= 3)),
        _ if has_index_column || (is_counting && own.len() >= 3 && stands_out()) => {
            Some((Top::Header, true))
        }
        _ => is_counting.then_some((Top::Data, false)),
    }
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
