//! What the rows of a page will take once decoded, found without decoding them.
//!
//! Stored size says little: a dictionary index of a few bits may stand for a megabyte.

use std::ops::Range;

use parquet::basic::{Encoding, Type as Physical};
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

use super::footer::value_bytes;
use super::runs::{Hybrid, delta_lengths};
use super::thrift::Thrift;

/// The rows of a page that decodes to no more than this are taken to be alike.
const LIGHT_PAGE_BYTES: u64 = 4 << 20;
/// In other pages, rows are measured in stretches of about this size.
const SEGMENT_BYTES: u64 = 32 << 10;
/// Dictionary entries up to this long are taken to be alike.
const SHORT_ENTRY_BYTES: u32 = 256;

/// Rows of about equal size. One that spans pages is in a segment of each.
pub(super) struct PageSegment {
    pub rows: Range<u64>,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct RowSizes {
    /// The rows that start in the page.
    pub rows: u64,
    /// It starts with the rest of the row before.
    pub continues: bool,
    pub segments: Vec<PageSegment>,
}

/// The lengths of a dictionary's texts.
#[derive(Default)]
pub(super) struct Entries {
    mean: u64,
    longest: u64,
    /// Empty if all are short.
    lengths: Vec<u32>,
}

impl Entries {
    pub fn of(dictionary: &Page) -> Self {
        let count = dictionary.num_values() as usize;
        let lengths = || plain_lengths(dictionary.buffer()).take(count);
        let longest = lengths().max().unwrap_or(0);
        Self {
            mean: (dictionary.buffer().len() / count.max(1)).saturating_sub(4) as u64,
            longest: longest.into(),
            lengths: if longest > SHORT_ENTRY_BYTES { lengths().collect() } else { Vec::new() },
        }
    }
}

pub(super) fn plain_lengths(mut bytes: &[u8]) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let (len, rest) = bytes.split_first_chunk()?;
        bytes = rest.get(u32::from_le_bytes(*len) as usize..)?;
        Some(u32::from_le_bytes(*len))
    })
}

pub(super) fn uses_dictionary(page: &Page) -> bool {
    matches!(page.encoding(), Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY)
}

/// The repetition levels, definition levels and values of a data page.
pub(super) fn sections<'a>(page: &'a Page, leaf: &ColumnDescriptor) -> Option<[&'a [u8]; 3]> {
    let mut input = Thrift::new(page.buffer());
    let (repetitions, definitions) = match page {
        Page::DataPage { def_level_encoding, rep_level_encoding, num_values, .. } => {
            let mut levels = |most: i16, encoding: &Encoding| match encoding {
                _ if most == 0 => Some(&[][..]),
                Encoding::RLE => {
                    let len = u32::from_le_bytes(*input.take(4)?.first_chunk()?);
                    input.take(len as usize)
                }
                // The oldest writers pack definition levels with no runs. They are not looked at.
                _ => input
                    .take((*num_values as usize * level_width(most)).div_ceil(8))
                    .map(|_| &[][..]),
            };
            let repetitions = levels(leaf.max_rep_level(), rep_level_encoding)?;
            (repetitions, levels(leaf.max_def_level(), def_level_encoding)?)
        }
        Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } => {
            (input.take(*rep_levels_byte_len as usize)?, input.take(*def_levels_byte_len as usize)?)
        }
        Page::DictionaryPage { .. } => (&[][..], &[][..]),
    };
    Some([repetitions, definitions, &page.buffer()[input.position..]])
}

pub(super) fn level_width(most: i16) -> usize {
    (i16::BITS - most.leading_zeros()) as usize
}

/// Measures a data page that `first_row` rows start before. Gives `None` if it is damaged.
pub(super) fn measure(
    page: &Page,
    leaf: &ColumnDescriptor,
    entries: &Entries,
    first_row: u64,
) -> Option<RowSizes> {
    let [repetitions, definitions, values] = sections(page, leaf)?;
    let (count, width) = (u64::from(page.num_values()), value_bytes(leaf));
    // The parquet crate would take such a level for a value, or for a null.
    let deepest = leaf.max_def_level();
    if Hybrid::new(definitions, level_width(deepest)).repeats_over(deepest as u64, count as usize) {
        return None;
    }
    let is_flat = leaf.max_rep_level() == 0;
    let repetitions = || Hybrid::new(repetitions, level_width(leaf.max_rep_level()));
    let rows = if is_flat { count } else { repetitions().zeros(count as usize)? as u64 };
    let continues = !is_flat && repetitions().next()? != 0;
    let start = first_row.checked_sub(continues.into())?;

    // The bytes of text as likely and at most, and the length of each where that may matter.
    let stored = values.len() as u64;
    let (likely, most, lengths): (_, _, Option<Box<dyn Iterator<Item = u32>>>) = match page
        .encoding()
    {
        _ if leaf.physical_type() != Physical::BYTE_ARRAY || values.is_empty() => (0, 0, None),
        Encoding::PLAIN => (stored, stored, Some(Box::new(plain_lengths(values)))),
        Encoding::DELTA_LENGTH_BYTE_ARRAY => {
            let lengths = delta_lengths(&mut Thrift::new(values), count as usize)?;
            (stored, stored, Some(Box::new(lengths.into_iter())))
        }
        Encoding::DELTA_BYTE_ARRAY => {
            let input = &mut Thrift::new(values);
            let mut lengths = delta_lengths(input, count as usize)?;
            for (prefix, suffix) in lengths.iter_mut().zip(delta_lengths(input, count as usize)?) {
                *prefix = prefix.checked_add(suffix).filter(|&len| u64::from(len) <= stored)?;
            }
            let total = lengths.iter().map(|&len| u64::from(len)).sum();
            (total, total, Some(Box::new(lengths.into_iter())))
        }
        _ if entries.lengths.is_empty() => (count * entries.mean, count * entries.longest, None),
        _ => {
            let indices = Hybrid::new(&values[1..], values[0].into());
            let lengths = indices.map_while(|index| entries.lengths.get(index as usize).copied());
            (count * entries.mean, count * entries.longest, Some(Box::new(lengths)))
        }
    };
    let has_definitions = !definitions.is_empty();
    if count * width + most <= LIGHT_PAGE_BYTES || (is_flat && lengths.is_none()) {
        let segment = PageSegment { rows: start..first_row + rows, bytes: count * width + likely };
        return Some(RowSizes { rows, continues, segments: vec![segment] });
    }

    let (mut repetitions, mut lengths) = (repetitions(), lengths);
    let mut definitions = Hybrid::new(definitions, level_width(leaf.max_def_level()));
    let mut segments = vec![PageSegment { rows: start..start, bytes: 0 }];
    let mut row_bytes = 0;
    for index in 0..count {
        if (is_flat || repetitions.next()? == 0) && index > 0 {
            add_row(&mut segments, std::mem::take(&mut row_bytes));
        }
        row_bytes += width;
        match &mut lengths {
            None => row_bytes += entries.mean,
            Some(_) if has_definitions && definitions.next()? < leaf.max_def_level() as u64 => {}
            Some(lengths) => row_bytes += u64::from(lengths.next().unwrap_or(0)),
        }
    }
    add_row(&mut segments, row_bytes);
    segments.retain(|segment| !segment.rows.is_empty());
    Some(RowSizes { rows, continues, segments })
}

fn add_row(segments: &mut Vec<PageSegment>, bytes: u64) {
    let Some(last) = segments.last_mut() else { return };
    let row = last.rows.end;
    if last.bytes + bytes <= SEGMENT_BYTES {
        last.rows.end += 1;
        last.bytes += bytes;
    } else {
        segments.push(PageSegment { rows: row..row + 1, bytes });
    }
}
