//! Values whose size varies: text, lists and structs.
//!
//! `n` values of any type are stored as a flag byte, `n` validity bytes if the flag is 1, and then
//! the numbers themselves, or `n` lengths and what they cover, or each field in turn.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryArray, BooleanArray, FixedSizeListArray, ListArray,
    MapArray, NullArray, NullBufferBuilder, StringArray, StructArray, make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;

use super::malformed;
use crate::error::{Error, Result};

/// The bytes that each value takes, if all take the same.
pub(super) fn fixed_width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::Boolean => Some(1),
        DataType::FixedSizeBinary(width) => Some(*width as usize),
        other => other.primitive_width(),
    }
}

/// The values of a fixed-width array, with a byte for each boolean.
pub(super) fn fixed_values(array: &dyn Array) -> Buffer {
    match array.as_boolean_opt() {
        Some(flags) => Buffer::from_vec(flags.values().iter().map(u8::from).collect::<Vec<_>>()),
        None => array.to_data().buffers()[0].clone(),
    }
}

pub(super) fn fixed_array(
    data_type: &DataType,
    len: usize,
    values: Buffer,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    if data_type == &DataType::Boolean {
        let flags = BooleanBuffer::collect_bool(len, |index| values[index] != 0);
        return Ok(Arc::new(BooleanArray::new(flags, nulls)));
    }
    let data = ArrayData::builder(data_type.clone()).len(len).add_buffer(values).nulls(nulls);
    Ok(make_array(data.build()?))
}

/// An array, taken apart once so that any range of it can be written quickly.
pub(super) struct ValueSource {
    nulls: Option<NullBuffer>,
    body: Body,
}

enum Body {
    Fixed { values: Buffer, width: usize },
    Bytes { offsets: OffsetBuffer<i32>, values: Buffer },
    List { offsets: OffsetBuffer<i32>, items: Box<ValueSource> },
    FixedList { size: usize, items: Box<ValueSource> },
    Struct(Vec<ValueSource>),
}

fn covered(offsets: &[i32], range: &Range<usize>) -> Range<usize> {
    offsets[range.start] as usize..offsets[range.end] as usize
}

#[inline(always)]
fn put(out: &mut &mut [u8], bytes: &[u8]) {
    let (head, rest) = std::mem::take(out).split_at_mut(bytes.len());
    head.copy_from_slice(bytes);
    *out = rest;
}

impl ValueSource {
    /// `array` has a type that [`plain_type`](super::plain_type) gives.
    pub fn new(array: &dyn Array) -> Self {
        let bytes = |offsets: &OffsetBuffer<i32>, values: &Buffer| Body::Bytes {
            offsets: offsets.clone(),
            values: values.clone(),
        };
        let list = |offsets: &OffsetBuffer<i32>, items: &dyn Array| Body::List {
            offsets: offsets.clone(),
            items: Box::new(Self::new(items)),
        };
        let body = match array.data_type() {
            DataType::Utf8 => bytes(array.as_string().offsets(), array.as_string::<i32>().values()),
            DataType::Binary => {
                bytes(array.as_binary().offsets(), array.as_binary::<i32>().values())
            }
            DataType::List(_) => list(array.as_list().offsets(), array.as_list::<i32>().values()),
            DataType::Map(..) => list(array.as_map().offsets(), array.as_map().entries()),
            DataType::FixedSizeList(_, size) => Body::FixedList {
                size: *size as usize,
                items: Box::new(Self::new(array.as_fixed_size_list().values())),
            },
            DataType::Struct(_) => Body::Struct(
                array.as_struct().columns().iter().map(|field| Self::new(field)).collect(),
            ),
            other => match fixed_width(other) {
                Some(width) => Body::Fixed { values: fixed_values(array), width },
                None => Body::Struct(Vec::new()),
            },
        };
        Self { nulls: array.nulls().filter(|nulls| nulls.null_count() > 0).cloned(), body }
    }

    /// The numbers of `row`, and their count if it is stored, where nothing here is null or deeper.
    #[inline(always)]
    fn flat_row(&self, row: usize) -> Option<(Option<u32>, &[u8])> {
        let (items, range, count) = match (&self.nulls, &self.body) {
            (None, Body::List { offsets, items }) => {
                let range = covered(offsets, &(row..row + 1));
                (items, range.clone(), Some(range.len() as u32))
            }
            (None, Body::FixedList { size, items }) => (items, row * size..(row + 1) * size, None),
            _ => return None,
        };
        let Self { nulls: None, body: Body::Fixed { values, width } } = &**items else {
            return None;
        };
        Some((count, &values[range.start * width..range.end * width]))
    }

    /// The text or bytes of `row`, where no row is null.
    #[inline(always)]
    fn text(&self, row: usize) -> Option<&[u8]> {
        let (None, Body::Bytes { offsets, values }) = (&self.nulls, &self.body) else {
            return None;
        };
        Some(&values[covered(offsets, &(row..row + 1))])
    }

    /// As [`size`](Self::size) for one value, with a short way for the usual texts and lists.
    #[inline(always)]
    pub fn row_size(&self, row: usize) -> usize {
        if let Some(text) = self.text(row) {
            return 5 + text.len();
        }
        match self.flat_row(row) {
            Some((count, numbers)) => 2 + count.map_or(0, |_| 4) + numbers.len(),
            None => self.size(row..row + 1),
        }
    }

    /// As [`write`](Self::write) for one value, with the same short way.
    #[inline(always)]
    pub fn write_row(&self, row: usize, out: &mut &mut [u8]) {
        if let Some(text) = self.text(row) {
            let [a, b, c, d] = (text.len() as u32).to_le_bytes();
            put(out, &[0, a, b, c, d]);
            return put(out, text);
        }
        let Some((count, numbers)) = self.flat_row(row) else {
            return self.write(row..row + 1, out);
        };
        match count.map(u32::to_le_bytes) {
            Some([a, b, c, d]) => put(out, &[0, a, b, c, d, 0]),
            None => put(out, &[0, 0]),
        }
        put(out, numbers);
    }

    fn nulls_in(&self, range: &Range<usize>) -> Option<&NullBuffer> {
        self.nulls.as_ref().filter(|nulls| range.clone().any(|index| nulls.is_null(index)))
    }

    fn size(&self, range: Range<usize>) -> usize {
        let count = range.len();
        let head = 1 + self.nulls_in(&range).map_or(0, |_| count);
        head + match &self.body {
            Body::Fixed { width, .. } => count * width,
            Body::Bytes { offsets, .. } => 4 * count + covered(offsets, &range).len(),
            Body::List { offsets, items } => 4 * count + items.size(covered(offsets, &range)),
            Body::FixedList { size, items } => items.size(range.start * size..range.end * size),
            Body::Struct(fields) => fields.iter().map(|field| field.size(range.clone())).sum(),
        }
    }

    /// Writes [`size`](Self::size) bytes, and moves `out` past them.
    fn write(&self, range: Range<usize>, out: &mut &mut [u8]) {
        let nulls = self.nulls_in(&range);
        put(out, &[nulls.is_some().into()]);
        if let Some(nulls) = nulls {
            range.clone().for_each(|index| put(out, &[nulls.is_valid(index).into()]));
        }
        if let Body::Bytes { offsets, .. } | Body::List { offsets, .. } = &self.body {
            for pair in offsets[range.start..=range.end].windows(2) {
                put(out, &(pair[1] - pair[0]).to_le_bytes());
            }
        }
        match &self.body {
            Body::Fixed { values, width } => {
                put(out, &values[range.start * width..range.end * width])
            }
            Body::Bytes { offsets, values } => put(out, &values[covered(offsets, &range)]),
            Body::List { offsets, items } => items.write(covered(offsets, &range), out),
            Body::FixedList { size, items } => {
                items.write(range.start * size..range.end * size, out)
            }
            Body::Struct(fields) => fields.iter().for_each(|field| field.write(range.clone(), out)),
        }
    }
}

/// Rebuilds an array from what [`ValueSource`] wrote.
pub(super) struct ColumnBuilder {
    nulls: NullBufferBuilder,
    offsets: Vec<i32>,
    values: MutableBuffer,
    children: Vec<ColumnBuilder>,
    shape: ValueShape,
}

#[derive(Clone, Copy)]
enum ValueShape {
    Fixed(usize),
    Bytes,
    List,
    /// Each value is this many values of each child: a fixed-size list, or a struct.
    Repeat(usize),
}

#[inline(always)]
fn take<'a>(input: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    input.split_off(..len)
}

impl ColumnBuilder {
    pub fn new(data_type: &DataType, rows: usize, leaf_bytes: usize) -> Self {
        let (shape, children) = match data_type {
            DataType::Utf8 | DataType::Binary => (ValueShape::Bytes, &[][..]),
            DataType::List(item) | DataType::Map(item, _) => {
                (ValueShape::List, std::slice::from_ref(item))
            }
            DataType::FixedSizeList(item, size) => {
                (ValueShape::Repeat(*size as usize), std::slice::from_ref(item))
            }
            DataType::Struct(fields) => (ValueShape::Repeat(1), &fields[..]),
            other => (fixed_width(other).map_or(ValueShape::Repeat(1), ValueShape::Fixed), &[][..]),
        };
        let mut offsets = vec![0];
        if matches!(shape, ValueShape::Bytes | ValueShape::List) {
            offsets.reserve(rows);
        }
        let is_leaf = matches!(shape, ValueShape::Fixed(_) | ValueShape::Bytes);
        Self {
            nulls: NullBufferBuilder::new(rows),
            offsets,
            values: MutableBuffer::new(if is_leaf { leaf_bytes } else { 0 }),
            children: children
                .iter()
                .map(|child| Self::new(child.data_type(), rows, leaf_bytes))
                .collect(),
            shape,
        }
    }

    /// As [`read`](Self::read) for one value, with a short way for a text that is not null.
    #[inline(always)]
    pub fn read_row(&mut self, input: &mut &[u8]) -> Option<()> {
        let (ValueShape::Bytes, &[0, a, b, c, d, ref rest @ ..]) = (self.shape, *input) else {
            return self.read(1, input);
        };
        let len = u32::from_le_bytes([a, b, c, d]);
        self.nulls.append_non_null();
        self.offsets.push(self.offsets.last()?.checked_add_unsigned(len)?);
        *input = rest;
        self.values.extend_from_slice(take(input, len as usize)?);
        Some(())
    }

    /// Reads `count` values, and moves `input` past them. `None` if they are not all there.
    pub fn read(&mut self, count: usize, input: &mut &[u8]) -> Option<()> {
        self.read_nulls(count, &(0..count), input)?;
        match self.shape {
            ValueShape::Fixed(width) => {
                self.values.extend_from_slice(take(input, count.checked_mul(width)?)?)
            }
            ValueShape::Bytes => {
                let bytes = self.read_lengths(count, input)?;
                self.values.extend_from_slice(take(input, bytes)?);
            }
            ValueShape::List => {
                let items = self.read_lengths(count, input)?;
                self.children[0].read(items, input)?;
            }
            ValueShape::Repeat(size) => {
                for child in &mut self.children {
                    child.read(count.checked_mul(size)?, input)?;
                }
            }
        }
        Some(())
    }

    /// Reads one value, which is a list or a struct, and keeps only `items` of its outermost lists.
    pub fn read_slice(&mut self, items: &Range<usize>, input: &mut &[u8]) -> Option<()> {
        if !matches!(self.shape, ValueShape::List | ValueShape::Repeat(1)) {
            return self.read(1, input);
        }
        self.read_nulls(1, &(0..1), input)?;
        if let ValueShape::Repeat(_) = self.shape {
            return self.children.iter_mut().try_for_each(|child| child.read_slice(items, input));
        }
        let count = super::read_u32(take(input, 4)?)?;
        self.offsets.push(self.offsets.last()?.checked_add_unsigned(items.len() as u32)?);
        self.children[0].read_part(count, items, input)
    }

    /// As [`read`](Self::read), but keeps only `part` of the values.
    fn read_part(&mut self, count: usize, part: &Range<usize>, input: &mut &[u8]) -> Option<()> {
        self.read_nulls(count, part, input)?;
        let (count, part) = match self.shape {
            ValueShape::Fixed(size) | ValueShape::Repeat(size) => {
                (count.checked_mul(size)?, part.start * size..part.end * size)
            }
            ValueShape::Bytes | ValueShape::List => {
                let lengths = take(input, count.checked_mul(4)?)?;
                let sum = |bytes: &[u8]| {
                    bytes.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it) as usize).sum()
                };
                let (before, mut own) = lengths.split_at_checked(4 * part.start)?;
                let (start, kept) = (sum(before), self.read_lengths(part.len(), &mut own)?);
                (start + kept + sum(own), start..start + kept)
            }
        };
        if let ValueShape::Fixed(_) | ValueShape::Bytes = self.shape {
            self.values.extend_from_slice(take(input, count)?.get(part)?);
            return Some(());
        }
        self.children.iter_mut().try_for_each(|child| child.read_part(count, &part, input))
    }

    #[inline(always)]
    fn read_nulls(&mut self, count: usize, part: &Range<usize>, input: &mut &[u8]) -> Option<()> {
        match take(input, 1)? {
            [0] => self.nulls.append_n_non_nulls(part.len()),
            _ => {
                let flags = take(input, count)?.get(part.clone())?;
                flags.iter().for_each(|&valid| self.nulls.append(valid != 0))
            }
        }
        Some(())
    }

    fn read_lengths(&mut self, count: usize, input: &mut &[u8]) -> Option<usize> {
        let start = *self.offsets.last()?;
        let mut end = start;
        for length in take(input, count.checked_mul(4)?)?.as_chunks().0 {
            end = end.checked_add_unsigned(u32::from_le_bytes(*length))?;
            self.offsets.push(end);
        }
        Some((end - start) as usize)
    }

    pub fn finish(mut self, data_type: &DataType) -> Result<ArrayRef> {
        let len = self.nulls.len();
        let nulls = self.nulls.finish();
        let offsets = OffsetBuffer::new(self.offsets.into());
        let mut children = self.children.into_iter();
        let mut child = |data_type: &DataType| -> Result<ArrayRef, Error> {
            children.next().ok_or_else(malformed)?.finish(data_type)
        };
        Ok(match data_type {
            DataType::Utf8 => Arc::new(StringArray::try_new(offsets, self.values.into(), nulls)?),
            DataType::Binary => Arc::new(BinaryArray::try_new(offsets, self.values.into(), nulls)?),
            DataType::List(item) => Arc::new(ListArray::try_new(
                item.clone(),
                offsets,
                child(item.data_type())?,
                nulls,
            )?),
            DataType::Map(entry, sorted) => {
                let entries =
                    child(entry.data_type())?.as_struct_opt().ok_or_else(malformed)?.clone();
                Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, *sorted)?)
            }
            DataType::FixedSizeList(item, size) => {
                let items = child(item.data_type())?;
                Arc::new(FixedSizeListArray::try_new_with_length(
                    item.clone(),
                    *size,
                    items,
                    nulls,
                    len,
                )?)
            }
            DataType::Struct(fields) => {
                let columns =
                    fields.iter().map(|field| child(field.data_type())).collect::<Result<_>>()?;
                Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, len)?)
            }
            DataType::Null => Arc::new(NullArray::new(len)),
            other => fixed_array(other, len, self.values.into(), nulls)?,
        })
    }
}
