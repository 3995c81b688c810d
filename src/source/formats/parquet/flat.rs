//! A short way to decode columns of numbers, times and texts that lie in no list or struct.
//! Whatever is unusual gives `None`, and is left to the parquet crate.
//!
//! That crate clears each buffer before it fills it, copies each dictionary, which may be far
//! larger than the slice that is read, and moves a short text with a call of its own.

use std::ops::Range;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use arrow::util::bit_chunk_iterator::UnalignedBitChunk;
use parquet::basic::Type as Physical;
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

use super::runs::{Hybrid, HybridMark};
use super::sizes::sections;
use super::values::{self, PageValues, TextDictionary, ValueMark};

/// Where the next row of a page is, so that no batch reads the page from its start.
#[derive(Default)]
pub(super) struct RowMark {
    rows: usize,
    /// How many of those have a value.
    present: usize,
    levels: HybridMark,
    values: ValueMark,
}

pub(super) fn takes(data_type: &DataType, leaf: &ColumnDescriptor) -> bool {
    use DataType::*;
    let is_known = matches!(
        (leaf.physical_type(), data_type),
        (Physical::INT32, Int32 | UInt32 | Date32 | Decimal128(..))
            | (Physical::INT64, Int64 | UInt64 | Timestamp(..) | Decimal128(..))
            | (Physical::FLOAT, Float32)
            | (Physical::DOUBLE, Float64)
            | (Physical::BYTE_ARRAY, Utf8)
    );
    is_known && leaf.max_rep_level() == 0 && leaf.max_def_level() <= 1
}

/// `pages` come with their rows.
pub(super) fn column<'a>(
    pages: impl Iterator<Item = (&'a Page, Range<u64>, &'a mut RowMark)>,
    (dictionary, texts): (Option<&Page>, Option<&TextDictionary>),
    rows: Range<u64>,
    (data_type, leaf): (&DataType, &ColumnDescriptor),
) -> Option<ArrayRef> {
    let len = (rows.end - rows.start) as usize;
    let (mut valid, mut stretches) = (BooleanBufferBuilder::new(len), Vec::new());
    for (page, own, mark) in pages {
        let place = |row: u64| (row.clamp(own.start, own.end) - own.start) as usize;
        let [_, levels, bytes] = sections(page, leaf)?;
        let (first, end) = (place(rows.start), place(rows.end));
        let (mut skipped, mut count) = (first.checked_sub(mark.rows)?, end - first);
        if leaf.max_def_level() == 0 {
            valid.append_n(count, true);
        } else {
            let mut levels = Hybrid::resume(levels, 1, mark.levels)?;
            skipped = skip_levels(&mut levels, skipped)?;
            count = read_levels(&mut levels, count, &mut valid)?;
            mark.levels = levels.mark();
        }
        (mark.rows, mark.present) = (end, mark.present + skipped + count);
        if let Page::DataPageV2 { num_values, num_nulls, .. } = *page {
            (mark.present <= num_values.checked_sub(num_nulls)? as usize).then_some(())?;
        }
        stretches.push(PageValues { page, bytes, mark: &mut mark.values, skipped, count });
    }
    (valid.len() == len).then_some(())?;
    let nulls = Some(NullBuffer::new(valid.finish())).filter(|it| it.null_count() > 0);
    match data_type {
        DataType::Utf8 => values::texts(&mut stretches, texts, nulls),
        _ => values::numbers(&mut stretches, dictionary, nulls, (data_type, leaf)),
    }
}

/// Says how many of the `rows` have a value.
fn read_levels(
    levels: &mut Hybrid,
    rows: usize,
    valid: &mut BooleanBufferBuilder,
) -> Option<usize> {
    let start = valid.len();
    levels.read_bits(rows, valid)?;
    Some(UnalignedBitChunk::new(valid.as_slice(), start, rows).count_ones())
}

/// As [`read_levels`], and keeps none.
fn skip_levels(levels: &mut Hybrid, rows: usize) -> Option<usize> {
    const AT_ONCE: usize = 1 << 16;
    let steps = (0..rows).step_by(AT_ONCE).map(|start| AT_ONCE.min(rows - start));
    steps.map(|rows| read_levels(levels, rows, &mut BooleanBufferBuilder::new(rows))).sum()
}
