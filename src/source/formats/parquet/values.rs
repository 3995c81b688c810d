//! The values of pages that are plain or use a dictionary, as arrays. Any other page, and any
//! damage, gives `None`.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, StringArray, make_array};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

use super::footer::value_bytes;
use super::runs::{Hybrid, HybridMark};
use super::sizes::{plain_lengths, uses_dictionary};

/// Indices are unpacked so many at a time, to stay in the first cache.
const INDICES_AT_ONCE: usize = 1024;
/// A text up to this long is moved as so many bytes, whatever its length.
const SHORT_TEXT_BYTES: usize = 32;
/// A dictionary of texts up to this size is copied, to put room for such a move after its last.
const PADDED_DICTIONARY_BYTES: usize = 64 << 10;
const LENGTH_BYTES: usize = 4;

/// Where the next value of a page is.
#[derive(Clone, Copy, Default)]
pub(super) struct ValueMark {
    plain_bytes: usize,
    indices: HybridMark,
}

/// `count` values of a page, which come `skipped` after `mark`. Reading them moves the mark.
pub(super) struct PageValues<'a> {
    pub page: &'a Page,
    pub bytes: &'a [u8],
    pub mark: &'a mut ValueMark,
    pub skipped: usize,
    pub count: usize,
}

impl PageValues<'_> {
    fn is_plain(&self) -> bool {
        self.page.encoding() == Encoding::PLAIN
    }

    /// Gives `take` the indices into a dictionary, some at a time. All are below `entries`.
    fn indices(&mut self, entries: usize, mut take: impl FnMut(&[u32])) -> Option<()> {
        let (&width, bytes) = self.bytes.split_first().filter(|_| uses_dictionary(self.page))?;
        let mut input = Hybrid::resume(bytes, width.into(), self.mark.indices)?;
        input.pass(self.skipped)?;
        let (mut indices, last) = ([0; INDICES_AT_ONCE], u32::try_from(entries).ok()?);
        for start in (0..self.count).step_by(INDICES_AT_ONCE) {
            let indices = &mut indices[..INDICES_AT_ONCE.min(self.count - start)];
            input.read_into(indices)?;
            indices.iter().fold(width <= 32, |all, &index| all & (index < last)).then_some(())?;
            take(indices);
        }
        self.mark.indices = input.mark();
        Some(())
    }
}

pub(super) fn numbers(
    stretches: &mut [PageValues],
    dictionary: Option<&Page>,
    nulls: Option<NullBuffer>,
    (data_type, leaf): (&DataType, &ColumnDescriptor),
) -> Option<ArrayRef> {
    let (width, own) = (data_type.primitive_width()?, nulls.as_ref());
    let values = match (value_bytes(leaf), width) {
        (4, 4) => converted(stretches, dictionary, own, i32::from_le_bytes),
        (8, 8) => converted(stretches, dictionary, own, i64::from_le_bytes),
        (4, 16) => converted(stretches, dictionary, own, |it| i128::from(i32::from_le_bytes(it))),
        (8, 16) => converted(stretches, dictionary, own, |it| i128::from(i64::from_le_bytes(it))),
        _ => None,
    }?;
    let data = ArrayData::builder(data_type.clone()).len(values.len() / width).nulls(nulls);
    data.add_buffer(values).build().ok().map(make_array)
}

fn converted<const STORED: usize, T: ArrowNativeType>(
    stretches: &mut [PageValues],
    dictionary: Option<&Page>,
    nulls: Option<&NullBuffer>,
    convert: impl Fn([u8; STORED]) -> T,
) -> Option<Buffer> {
    let count = stretches.iter().map(|it| it.count).sum();
    let mut values = Vec::with_capacity(nulls.map_or(count, NullBuffer::len));
    for stretch in stretches {
        if stretch.is_plain() {
            let start = stretch.mark.plain_bytes + stretch.skipped * STORED;
            stretch.mark.plain_bytes = start + stretch.count * STORED;
            let stored = stretch.bytes.get(start..stretch.mark.plain_bytes)?.as_chunks().0;
            values.extend(stored.iter().map(|&it| convert(it)));
            continue;
        }
        let entries = dictionary?.buffer().as_chunks().0;
        let entries = entries.get(..dictionary?.num_values() as usize)?;
        stretch.indices(entries.len(), |indices| {
            values.extend(indices.iter().map(|&index| convert(entries[index as usize])))
        })?;
    }
    if let Some(nulls) = nulls {
        spread(&mut values, nulls);
    }
    Some(Buffer::from_vec(values))
}

/// Moves each of `values` back to the row that it is of.
///
/// What is left under a null goes into a snapshot's checksums, which a saved state is held to. So it
/// must stay what the parquet crate leaves there: the value that was in that place, or else zero.
fn spread<T: ArrowNativeType>(values: &mut Vec<T>, nulls: &NullBuffer) {
    let mut left = values.len();
    values.resize(nulls.len(), T::default());
    let words = Vec::from_iter(nulls.inner().bit_chunks().iter_padded());
    for (place, mut word) in words.into_iter().enumerate().rev() {
        while word != 0 {
            let bit = word.ilog2();
            (word, left) = (word ^ (1 << bit), left - 1);
            values[place * 64 + bit as usize] = values[left];
        }
    }
}

pub(super) struct TextDictionary {
    bytes: Bytes,
    /// Where the length of each text is, and then where the last ends.
    starts: Vec<u32>,
}

impl TextDictionary {
    /// What it takes beside `page`.
    pub fn bytes_for(page: &Page) -> u64 {
        4 * u64::from(page.num_values()) + page.buffer().len().min(PADDED_DICTIONARY_BYTES) as u64
    }

    pub fn of(page: &Page) -> Option<Self> {
        let (mut bytes, count) = (page.buffer().clone(), page.num_values() as usize);
        let (mut starts, mut end) = (Vec::with_capacity(count + 1), 0);
        starts.push(0);
        for len in plain_lengths(&bytes).take(count) {
            end += LENGTH_BYTES as u32 + len;
            starts.push(end);
        }
        if bytes.len() <= PADDED_DICTIONARY_BYTES {
            bytes = [&bytes[..], &[0; SHORT_TEXT_BYTES]].concat().into();
        }
        (starts.len() == count + 1).then_some(Self { bytes, starts })
    }

    /// The text and all that follows it, and the length of the text.
    #[inline(always)]
    fn get(&self, index: u32) -> (&[u8], usize) {
        let bounds = &self.starts[index as usize..][..2];
        let start = bounds[0] as usize + LENGTH_BYTES;
        (&self.bytes[start..], bounds[1] as usize - start)
    }
}

pub(super) fn texts(
    stretches: &mut [PageValues],
    dictionary: Option<&TextDictionary>,
    nulls: Option<NullBuffer>,
) -> Option<ArrayRef> {
    let count: usize = stretches.iter().map(|it| it.count).sum();
    let (mut bytes, mut ends) = (Vec::new(), Vec::with_capacity(count + 1));
    ends.push(0);
    for stretch in stretches {
        if stretch.is_plain() {
            let mut start = stretch.mark.plain_bytes;
            let span = |start: usize, count: usize| {
                let lengths = plain_lengths(stretch.bytes.get(start..)?).take(count);
                let (found, sum) = lengths.fold((0, 0), |(n, sum), len| (n + 1, sum + len as usize));
                (found == count).then_some(sum)
            };
            start += span(start, stretch.skipped)? + LENGTH_BYTES * stretch.skipped;
            bytes.reserve_exact(span(start, stretch.count)? + SHORT_TEXT_BYTES);
            for len in plain_lengths(&stretch.bytes[start..]).take(stretch.count) {
                append(&stretch.bytes[start + LENGTH_BYTES..], len as usize, &mut bytes);
                ends.push(bytes.len() as i32);
                start += LENGTH_BYTES + len as usize;
            }
            stretch.mark.plain_bytes = start;
            continue;
        }
        let dictionary = dictionary?;
        stretch.indices(dictionary.starts.len() - 1, |indices| {
            let wanted: usize = indices.iter().map(|&index| dictionary.get(index).1).sum();
            bytes.reserve(wanted + SHORT_TEXT_BYTES);
            ends.extend(indices.iter().map(|&index| {
                let (text, len) = dictionary.get(index);
                append(text, len, &mut bytes);
                bytes.len() as i32
            }));
        })?;
    }
    i32::try_from(bytes.len()).ok()?;
    if let Some(nulls) = &nulls {
        let places = nulls.iter().scan(0, |place, is_valid| {
            *place += usize::from(is_valid);
            Some(*place)
        });
        ends = std::iter::once(0).chain(places.map(|place| ends[place])).collect();
    }
    let offsets = OffsetBuffer::new(ends.into());
    Some(Arc::new(StringArray::try_new(offsets, Buffer::from_vec(bytes), nulls).ok()?))
}

/// Appends the first `len` of `from`.
#[inline(always)]
fn append(from: &[u8], len: usize, out: &mut Vec<u8>) {
    let end = out.len() + len;
    match from.first_chunk::<SHORT_TEXT_BYTES>().filter(|_| len <= SHORT_TEXT_BYTES) {
        Some(more) => {
            out.extend_from_slice(more);
            out.truncate(end);
        }
        None => out.extend_from_slice(&from[..len]),
    }
}
