//! Parquet's encodings of levels, dictionary indices and lengths, read only to measure rows.

use super::thrift::Thrift;

/// The values of the hybrid of run lengths and bit packing.
pub(super) struct Hybrid<'a> {
    input: Thrift<'a>,
    end: usize,
    width: usize,
    run: Run<'a>,
    left: usize,
}

enum Run<'a> {
    Repeated(u64),
    /// The bytes, and how many values of them are read.
    Packed(&'a [u8], usize),
}

impl<'a> Hybrid<'a> {
    pub fn new(bytes: &'a [u8], width: usize) -> Self {
        let run = Run::Repeated(0);
        Self { input: Thrift::new(bytes), end: bytes.len(), width: width.min(32), run, left: 0 }
    }

    fn next_run(&mut self) -> Option<()> {
        let header = self.input.varint()?;
        let count = u32::try_from(header >> 1).ok()? as usize;
        (self.run, self.left) = if header & 1 == 0 {
            (Run::Repeated(unpack(self.input.take(self.width.div_ceil(8))?, 0, self.width)), count)
        } else {
            // Some writers leave out the padding of the last group.
            let len = (count * self.width).min(self.end - self.input.position);
            (Run::Packed(self.input.take(len)?, 0), count * 8)
        };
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
                Run::Repeated(value) => len * usize::from(value == 0),
                Run::Packed(bytes, _) if self.width == 1 && len == bytes.len() * 8 => {
                    bytes.iter().map(|byte| byte.count_zeros() as usize).sum()
                }
                Run::Packed(bytes, _) if len * self.width > bytes.len() * 8 => return None,
                Run::Packed(bytes, _) => {
                    (0..len).filter(|&at| unpack(bytes, at, self.width) == 0).count()
                }
            };
        }
        Some(zeros)
    }
}

impl Iterator for Hybrid<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        while self.left == 0 {
            self.next_run()?;
        }
        self.left -= 1;
        match &mut self.run {
            Run::Repeated(value) => Some(*value),
            Run::Packed(bytes, read) => {
                *read += 1;
                (*read * self.width <= bytes.len() * 8)
                    .then(|| unpack(bytes, *read - 1, self.width))
            }
        }
    }
}

/// The value at `index` of those packed in `width` bits each, which is at most 32.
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
