//! A short way to decode lists of numbers, where nothing is null or empty. Whatever is unusual
//! gives `None`, and is left to the parquet crate.
//!
//! That crate expands both levels of every value, which takes longer than decompressing them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, FixedSizeListArray, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, FieldRef};
use parquet::basic::Type as Physical;
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

use super::runs::Hybrid;
use super::sizes::{level_width, sections};
use super::values::{self, PageValues, ValueMark};

/// The items of `data_type`, if it is a list that `leaf` stores as they are.
pub(super) fn items_of<'a>(
    data_type: &'a DataType,
    leaf: &ColumnDescriptor,
) -> Option<&'a FieldRef> {
    let (DataType::List(item) | DataType::FixedSizeList(item, _)) = data_type else { return None };
    (is_stored_as_it_is(item.data_type(), leaf) && leaf.max_rep_level() == 1).then_some(item)
}

fn is_stored_as_it_is(data_type: &DataType, leaf: &ColumnDescriptor) -> bool {
    matches!(
        (data_type, leaf.physical_type()),
        (DataType::Int32, Physical::INT32)
            | (DataType::Int64, Physical::INT64)
            | (DataType::Float32, Physical::FLOAT)
            | (DataType::Float64, Physical::DOUBLE)
    )
}

fn has_no_nulls(page: &Page, leaf: &ColumnDescriptor) -> Option<()> {
    let (most, count) = (leaf.max_def_level(), page.num_values() as usize);
    let levels = Hybrid::new(sections(page, leaf)?[1], level_width(most));
    (most == 0 || levels.are_all(most as u64, count)?).then_some(())
}

/// Where the values of each row in `page` start, and then their count.
pub(super) fn row_bounds(page: &Page, leaf: &ColumnDescriptor) -> Option<Vec<u32>> {
    has_no_nulls(page, leaf)?;
    let ([repetitions, ..], count) = (sections(page, leaf)?, page.num_values());
    let mut bounds = Hybrid::new(repetitions, 1).places_of_zeros(count as usize)?;
    if bounds.first() != Some(&0) {
        // The page starts with the rest of a row.
        bounds.insert(0, 0);
    }
    bounds.push(count);
    Some(bounds)
}

/// A page, the rows that it has some of, and their [`row_bounds`].
pub(super) type BoundedPage<'a> = (&'a Page, Range<u64>, &'a [u32]);

pub(super) fn lists(
    pages: &[BoundedPage],
    dictionary: Option<&Page>,
    rows: Range<u64>,
    (data_type, leaf): (&DataType, &ColumnDescriptor),
) -> Option<ArrayRef> {
    let item = items_of(data_type, leaf)?;
    let mut lengths = vec![0; (rows.end - rows.start) as usize];
    let mut stretches = Vec::new();
    for (page, own, bounds) in pages {
        let (first, end) = (own.start.max(rows.start), own.end.min(rows.end));
        let bounds = bounds.get((first - own.start) as usize..=(end - own.start) as usize)?;
        for (length, pair) in
            lengths[(first - rows.start) as usize..].iter_mut().zip(bounds.windows(2))
        {
            *length += (pair[1] - pair[0]) as usize;
        }
        stretches.push((*page, *bounds.first()? as usize..*bounds.last()? as usize));
    }
    let count: usize = lengths.iter().sum();
    if lengths.contains(&0) || count > i32::MAX as usize {
        return None;
    }
    let mut starts = vec![ValueMark::default(); stretches.len()];
    let stretches = stretches.into_iter().zip(&mut starts).map(|((page, own), mark)| {
        Some(PageValues {
            page,
            bytes: sections(page, leaf)?[2],
            mark,
            skipped: own.start,
            count: own.len(),
        })
    });
    let mut stretches = stretches.collect::<Option<Vec<_>>>()?;
    let items = values::numbers(&mut stretches, dictionary, None, (item.data_type(), leaf))?;
    let item = Arc::clone(item);
    Some(match data_type {
        DataType::FixedSizeList(_, size) => {
            lengths.iter().all(|&length| length == *size as usize).then_some(())?;
            Arc::new(FixedSizeListArray::try_new(item, *size, items, None).ok()?)
        }
        _ => Arc::new(
            ListArray::try_new(item, OffsetBuffer::from_lengths(lengths), items, None).ok()?,
        ),
    })
}
