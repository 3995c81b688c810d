//! Parquet's encodings of levels, dictionary indices and lengths.

use std::ops::Range;

use arrow::array::BooleanBufferBuilder;

use super::thrift::Thrift;

/// The values of the hybrid of run lengths and bit packing.
pub(super) struct Hybrid<'a> {
    bytes: &'a [u8],
    input: Thrift<'a>,
    width: usize,
    run: HybridRun<'a>,
    /// Where the run's header is, and the values of the run.
    start: usize,
    len: usize,
    left: usize,
}

/// A place among the values of a [`Hybrid`].
#[derive(Clone, Copy, Default)]
pub(super) struct HybridMark {
    run_start: usize,
    read: usize,
}

enum HybridRun<'a> {
    Repeated(u64),
    /// The bytes, and how many values of them are read.
    Packed(&'a [u8], usize),
}

impl<'a> Hybrid<'a> {
    pub fn new(bytes: &'a [u8], width: usize) -> Self {
        let (input, run) = (Thrift::new(bytes), HybridRun::Repeated(0));
        Self { bytes, input, width: width.min(32), run, start: 0, len: 0, left: 0 }
    }

    pub fn resume(bytes: &'a [u8], width: usize, mark: HybridMark) -> Option<Self> {
        let mut values = Self::new(bytes, width);
        (values.input.position, values.start) = (mark.run_start, mark.run_start);
        values.pass(mark.read).map(|()| values)
    }

    pub fn mark(&self) -> HybridMark {
        HybridMark { run_start: self.start, read: self.len - self.left }
    }

    fn next_run(&mut self) -> Option<()> {
        self.start = self.input.position;
        let header = self.input.varint()?;
        let count = u32::try_from(header >> 1).ok()? as usize;
        (self.run, self.left) = if header & 1 == 0 {
            // With any bits past the width, which only damage sets.
            (HybridRun::Repeated(unpack(self.input.take(self.width.div_ceil(8))?, 0, 32)), count)
        } else {
            // Some writers leave out the padding of the last group.
            let len = (count * self.width).min(self.bytes.len() - self.input.position);
            (HybridRun::Packed(self.input.take(len)?, 0), count * 8)
        };
        self.len = self.left;
        Some(())
    }

    /// How many of the first `count` values are 0.
    pub fn zeros(mut self, mut count: usize) -> Option<usize> {
        let mut zeros = 0;
        while count > 0 {
            self.next_run()?;
            let len = self.left.min(count);
            count -= len;
            zeros += match self.run {
                HybridRun::Repeated(value) => len * usize::from(value == 0),
                HybridRun::Packed(bytes, _) if self.width == 1 && len == bytes.len() * 8 => {
                    bytes.iter().map(|byte| byte.count_zeros() as usize).sum()
                }
                HybridRun::Packed(bytes, _) if len * self.width > bytes.len() * 8 => return None,
                HybridRun::Packed(bytes, _) => {
                    (0..len).filter(|&at| unpack(bytes, at, self.width) == 0).count()
                }
            };
        }
        Some(zeros)
    }

    pub fn are_all(mut self, wanted: u64, mut count: usize) -> Option<bool> {
        while count > 0 {
            self.next_run()?;
            let len = self.left.min(count);
            count -= len;
            let holds = match self.run {
                HybridRun::Repeated(value) => value == wanted,
                HybridRun::Packed(bytes, _) => {
                    (0..len).all(|at| unpack(bytes, at, self.width) == wanted)
                }
            };
            if !holds {
                return Some(false);
            }
        }
        Some(true)
    }

    /// Whether a run among the first `count` values repeats one that is over `most`.
    pub fn repeats_over(mut self, most: u64, mut count: usize) -> bool {
        while count > 0 && self.next_run().is_some() {
            if matches!(self.run, HybridRun::Repeated(value) if value > most && self.left > 0) {
                return true;
            }
            count = count.saturating_sub(self.left);
        }
        false
    }

    /// Where the zeros are among the first `count` values, which have one bit each.
    pub fn places_of_zeros(mut self, count: usize) -> Option<Vec<u32>> {
        let (mut places, mut start) = (Vec::new(), 0);
        while start < count {
            self.next_run()?;
            let end = count.min(start + self.left);
            match self.run {
                HybridRun::Repeated(0) => places.extend(start as u32..end as u32),
                HybridRun::Repeated(_) => {}
                HybridRun::Packed(bytes, _) => {
                    let bytes = bytes.get(..(end - start).div_ceil(8))?;
                    for (first, byte) in (start..).step_by(8).zip(bytes) {
                        let mut zeros = !byte;
                        while zeros != 0 {
                            let place = first + zeros.trailing_zeros() as usize;
                            places.extend((place < end).then_some(place as u32));
                            zeros &= zeros - 1;
                        }
                    }
                }
            }
            start = end;
        }
        Some(places)
    }

    /// Moves past up to `most` values of one run. Gives them by their places in it.
    fn advance(&mut self, most: usize) -> Option<Range<usize>> {
        while self.left == 0 {
            self.next_run()?;
        }
        let len = self.left.min(most);
        self.left -= len;
        let HybridRun::Packed(bytes, read) = &mut self.run else { return Some(0..len) };
        *read += len;
        (*read * self.width <= bytes.len() * 8).then_some(*read - len..*read)
    }

    pub fn pass(&mut self, mut count: usize) -> Option<()> {
        while count > 0 {
            count -= self.advance(count)?.len();
        }
        Some(())
    }

    /// Appends the next `count` values, which have one bit each.
    pub fn read_bits(&mut self, mut count: usize, out: &mut BooleanBufferBuilder) -> Option<()> {
        while count > 0 {
            let places = self.advance(count)?;
            count -= places.len();
            match self.run {
                HybridRun::Repeated(value) => out.append_n(places.len(), value == 1),
                HybridRun::Packed(bytes, _) => out.append_packed_range(places, bytes),
            }
        }
        Some(())
    }

    pub fn read_into(&mut self, mut out: &mut [u32]) -> Option<()> {
        while !out.is_empty() {
            let places = self.advance(out.len())?;
            let now = out.split_off_mut(..places.len())?;
            match self.run {
                HybridRun::Repeated(value) => now.fill(value as u32),
                // With the runs after it, so that whole words can be read at its end.
                HybridRun::Packed(own, _) => {
                    let bytes = &self.bytes[self.input.position - own.len()..];
                    unpack_into(bytes, places.start, self.width, now);
                }
            }
        }
        Some(())
    }
}

/// Fills `out` with the values from `first` on, which `bytes` has.
fn unpack_into(bytes: &[u8], first: usize, width: usize, out: &mut [u32]) {
    /// Says how many groups of eight it has filled. A constant width makes each shift a constant.
    fn eights<const WIDTH: usize>(bytes: &[u8], out: &mut [[u32; 8]]) -> usize {
        let count = out.len().min(bytes.len().saturating_sub(8) / WIDTH);
        for (group, out) in out[..count].iter_mut().enumerate() {
            let bytes = &bytes[group * WIDTH..][..WIDTH + 8];
            *out = std::array::from_fn(|at| unpack(bytes, at, WIDTH) as u32);
        }
        count
    }
    let lead = (first.next_multiple_of(8) - first).min(out.len());
    let rest = bytes.get(first.div_ceil(8) * width..).unwrap_or_default();
    let groups = out[lead..].as_chunks_mut().0;
    macro_rules! by_width {
        ($($width:literal)*) => {
            match width {
                $($width => eights::<$width>(rest, groups),)*
                _ => 0,
            }
        };
    }
    let done = 8 * by_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20);
    for at in (0..lead).chain(lead + done..out.len()) {
        out[at] = unpack(bytes, first + at, width) as u32;
    }
}

impl Iterator for Hybrid<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let place = self.advance(1)?.start;
        Some(match self.run {
            HybridRun::Repeated(value) => value,
            HybridRun::Packed(bytes, _) => unpack(bytes, place, self.width),
        })
    }
}

/// The value at `index` of those packed in `width` bits each, which is at most 32.
#[inline(always)]
fn unpack(bytes: &[u8], index: usize, width: usize) -> u64 {
    let bytes = bytes.get(index * width / 8..).unwrap_or(&[]);
    let word = match bytes.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    (word >> (index * width % 8)) & ((1 << width) - 1)
}

/// Reads at most `most` delta-packed lengths, and leaves `input` after them.
pub(super) fn delta_lengths(input: &mut Thrift, most: usize) -> Option<Vec<u32>> {
    let mut size = || usize::try_from(u32::try_from(input.varint()?).ok()?).ok();
    let (block, miniblocks, count) = (size()?, size()?, size()?);
    let per_miniblock = block.checked_div(miniblocks).filter(|&it| it > 0 && count <= most)?;
    let mut value = input.int()? as u32;
    let mut lengths = Vec::with_capacity(count);
    lengths.extend((count > 0).then_some(value));
    while lengths.len() < count {
        let least = input.int()? as u32;
        for &width in input.take(miniblocks)? {
            let (width, len) = (usize::from(width), per_miniblock.min(count - lengths.len()));
            if len > 0 {
                let packed = input.take(per_miniblock * width / 8).filter(|_| width <= 32)?;
                for index in 0..len {
                    value =
                        value.wrapping_add(least).wrapping_add(unpack(packed, index, width) as u32);
                    lengths.push(value);
                }
            }
        }
    }
    Some(lengths)
}
