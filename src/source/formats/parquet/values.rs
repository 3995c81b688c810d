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
        let (&width, bytes) = self.bytes.split_first()?;
        (uses_dictionary(self.page) && width <= 32).then_some(())?;
        let mut input = Hybrid::resume(bytes, width.into(), self.mark.indices)?;
        input.pass(self.skipped)?;
        let (mut indices, last) = ([0; INDICES_AT_ONCE], u32::try_from(entries).ok()?);
        for start in (0..self.count).step_by(INDICES_AT_ONCE) {
            let indices = &mut indices[..INDICES_AT_ONCE.min(self.count - start)];
            input.read_into(indices)?;
            indices.iter().fold(true, |all, &index| all & (index < last)).then_some(())?;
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
    for (place, word) in words.into_iter().enumerate().rev() {
        // The lowest bit is much quicker to find and to clear than the highest.
        let mut word = word.reverse_bits();
        while word != 0 {
            left -= 1;
            values[place * 64 + 63 - word.trailing_zeros() as usize] = values[left];
            word &= word - 1;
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
            let input = stretch.bytes.get(stretch.mark.plain_bytes..)?;
            let (mut lengths, mut from) = (plain_lengths(input), 0);
            for _ in 0..stretch.skipped {
                from += LENGTH_BYTES + lengths.next()? as usize;
            }
            let (first, mut end) = (ends.len() - 1, bytes.len());
            ends.extend(lengths.take(stretch.count).map(|len| {
                end += len as usize;
                end as i32
            }));
            (ends.len() == first + 1 + stretch.count && end <= i32::MAX as usize).then_some(())?;
            bytes.reserve_exact(end + SHORT_TEXT_BYTES - bytes.len());
            bytes.resize(end + SHORT_TEXT_BYTES, 0);
            for bounds in ends[first..].windows(2) {
                let len = (bounds[1] - bounds[0]) as usize;
                copy_text(&input[from + LENGTH_BYTES..], len, &mut bytes[bounds[0] as usize..]);
                from += LENGTH_BYTES + len;
            }
            bytes.truncate(end);
            stretch.mark.plain_bytes += from;
            continue;
        }
        let dictionary = dictionary?;
        let (starts, entries) = (&dictionary.starts[..], &dictionary.bytes[..]);
        // The text and all that follows it, and the length of the text.
        let entry = move |index: u32| {
            let bounds = &starts[index as usize..][..2];
            let start = bounds[0] as usize + LENGTH_BYTES;
            (&entries[start..], bounds[1] as usize - start)
        };
        stretch.indices(starts.len() - 1, |indices| {
            let mut end = bytes.len();
            ends.extend(indices.iter().map(|&index| {
                end += entry(index).1;
                end as i32
            }));
            let mut start = bytes.len();
            bytes.resize(end + SHORT_TEXT_BYTES, 0);
            let out = &mut bytes[..];
            for &index in indices {
                let (text, len) = entry(index);
                copy_text(text, len, &mut out[start..]);
                start += len;
            }
            bytes.truncate(end);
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

/// Copies the first `len` of `from`, and perhaps more.
#[inline(always)]
fn copy_text(from: &[u8], len: usize, out: &mut [u8]) {
    match (from.first_chunk::<SHORT_TEXT_BYTES>(), out.first_chunk_mut()) {
        (Some(from), Some(out)) if len <= SHORT_TEXT_BYTES => *out = *from,
        _ => out[..len].copy_from_slice(&from[..len]),
    }
}
