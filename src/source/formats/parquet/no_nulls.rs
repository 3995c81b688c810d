//! A short way to decode numbers, and lists of them, where nothing is null or empty. Whatever is
//! unusual gives `None`, and is left to the parquet crate.
//!
//! For lists, that crate expands both levels of every value, which takes longer than decompressing
//! them. For a slice of a row group, it copies each dictionary, which may be far the larger.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, FixedSizeListArray, ListArray, make_array};
use arrow::buffer::{MutableBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, FieldRef};
use parquet::basic::{Encoding, Type as Physical};
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

use super::runs::Hybrid;
use super::sizes::{level_width, sections, uses_dictionary};

/// The items of `data_type`, if it is a list that `leaf` stores as they are.
pub(super) fn items_of<'a>(
    data_type: &'a DataType,
    leaf: &ColumnDescriptor,
) -> Option<&'a FieldRef> {
    let (DataType::List(item) | DataType::FixedSizeList(item, _)) = data_type else { return None };
    (is_stored_as_it_is(item.data_type(), leaf) && leaf.max_rep_level() == 1).then_some(item)
}

pub(super) fn is_number(data_type: &DataType, leaf: &ColumnDescriptor) -> bool {
    is_stored_as_it_is(data_type, leaf) && leaf.max_rep_level() == 0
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

/// `pages` come with their rows.
pub(super) fn numbers<'a>(
    pages: impl Iterator<Item = (&'a Page, Range<u64>)>,
    dictionary: Option<&Page>,
    rows: Range<u64>,
    (data_type, leaf): (&DataType, &ColumnDescriptor),
) -> Option<ArrayRef> {
    let stretches = pages.map(|(page, own)| {
        let place = |row: u64| (row.clamp(own.start, own.end) - own.start) as usize;
        has_no_nulls(page, leaf).map(|()| (page, place(rows.start)..place(rows.end)))
    });
    let numbers = values(stretches.collect::<Option<_>>()?, dictionary, data_type, leaf)?;
    (numbers.len() as u64 == rows.end - rows.start).then_some(numbers)
}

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
    let (item, items) = (Arc::clone(item), values(stretches, dictionary, item.data_type(), leaf)?);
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

/// Some of the values of each page.
fn values(
    stretches: Vec<(&Page, Range<usize>)>,
    dictionary: Option<&Page>,
    data_type: &DataType,
    leaf: &ColumnDescriptor,
) -> Option<ArrayRef> {
    let width = data_type.primitive_width()?;
    let count = stretches.iter().map(|(_, stretch)| stretch.len()).sum();
    let mut values = MutableBuffer::new(count * width);
    for (page, stretch) in stretches {
        let stored = sections(page, leaf)?[2];
        if page.encoding() == Encoding::PLAIN {
            values.extend_from_slice(stored.get(stretch.start * width..stretch.end * width)?);
            continue;
        }
        let (&bits, indices) = stored.split_first().filter(|_| uses_dictionary(page))?;
        let mut indices = Hybrid::new(indices, bits.into());
        indices.pass(stretch.start)?;
        match width {
            4 => look_up::<4>(dictionary?, indices, stretch.len(), &mut values),
            _ => look_up::<8>(dictionary?, indices, stretch.len(), &mut values),
        }?;
    }
    let data = ArrayData::builder(data_type.clone()).len(count).add_buffer(values.into());
    data.build().ok().map(make_array)
}

fn look_up<const WIDTH: usize>(
    dictionary: &Page,
    indices: Hybrid,
    count: usize,
    values: &mut MutableBuffer,
) -> Option<()> {
    let entries =
        dictionary.buffer().as_chunks::<WIDTH>().0.get(..dictionary.num_values() as usize)?;
    let start = values.len();
    values.resize(start + count * WIDTH, 0);
    indices
        .map_into(values[start..].as_chunks_mut().0, |index| entries.get(index as usize).copied())
}
