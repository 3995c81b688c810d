//! Rows with no quote and one field for each column, as most are. Many are split at once, so that
//! each column can then be read in a loop of its own.

use super::split::{Delimiter, Dialect};
use crate::byte_mask::{MASK_BYTES, byte_mask, set_bits};
use crate::source::cells::CellText;

/// Their text stays in the processor's first cache while each column is read.
const MOST_BYTES: usize = 24 << 10;

pub(super) struct PlainRows<'a> {
    /// From the first row on, and beyond the last.
    window: &'a [u8],
    len: usize,
    position: u64,
    /// For each row, where each field starts, and then where another would.
    starts: &'a [u32],
    stride: usize,
}

/// The rows must start within so many bytes.
#[derive(Clone, Copy)]
pub(super) struct RowLimits {
    pub bytes: u64,
    pub rows: usize,
}

impl<'a> PlainRows<'a> {
    /// Those that `window` starts with, as long as `is_usual` takes the row and its first field.
    pub fn split(
        (window, position): (&'a [u8], u64),
        (dialect, width): (Dialect, usize),
        limits: RowLimits,
        is_usual: impl Fn(&[u8], &[u8]) -> bool,
        starts: &'a mut Vec<u32>,
    ) -> Self {
        let (mut len, mut rows, stride) = (0, 0, width + 1);
        starts.clear();
        while let Delimiter::Byte(delimiter) = dialect.delimiter
            && rows < limits.rows
            && len < limits.bytes.min(MOST_BYTES as u64) as usize
            && let Some(end) = split_row(window, len, delimiter, dialect.quote, stride, starts)
            && is_usual(&window[len..end], &window[len..starts[rows * stride + 1] as usize - 1])
        {
            (len, rows) = (end, rows + 1);
        }
        Self { window, len, position, starts: &starts[..rows * stride], stride }
    }

    pub fn count(&self) -> usize {
        self.starts.len() / self.stride
    }

    pub fn text(&self) -> &'a [u8] {
        &self.window[..self.len]
    }

    /// Where a row is in the file, and its text with its line end.
    pub fn row(&self, row: usize) -> (u64, &'a [u8]) {
        let start = self.starts[row * self.stride] as usize;
        let end = self.starts.get((row + 1) * self.stride).map_or(self.len, |&it| it as usize);
        (self.position + start as u64, &self.window[start..end])
    }

    /// The fields of a column, from row `first` on.
    #[inline(always)]
    pub fn column(
        &self,
        column: usize,
        first: usize,
    ) -> impl Iterator<Item = CellText<'a>> + use<'a> {
        let window = self.window;
        self.starts[first * self.stride..].chunks_exact(self.stride).map(move |starts| {
            let (start, next) = (starts[column] as usize, starts[column + 1] as usize);
            CellText { rest: &window[start..], len: next - 1 - start }
        })
    }
}

/// Appends `count` starts for the row at `start`, and gives its end. `None` if it has a quote or
/// another number of fields, or does not end well inside `window`.
#[inline(always)]
fn split_row(
    window: &[u8],
    start: usize,
    delimiter: u8,
    quote: Option<u8>,
    count: usize,
    starts: &mut Vec<u32>,
) -> Option<usize> {
    // The survey counts double quotes even where they are text.
    let (wanted, stops) = (starts.len() + count, [b'\n', b'\r', b'"', quote.unwrap_or(b'"')]);
    starts.push(start as u32);
    for (number, block) in window[start..].as_chunks::<MASK_BYTES>().0.iter().enumerate() {
        let (at, stops) = (start + number * MASK_BYTES, byte_mask(block, stops));
        for place in set_bits(byte_mask(block, [delimiter]) & stops.wrapping_sub(1) & !stops) {
            starts.push((at + place + 1) as u32);
        }
        if starts.len() >= wanted {
            return None;
        } else if stops != 0 {
            let end = at + stops.trailing_zeros() as usize;
            starts.push(end as u32 + 1);
            return match window[end..] {
                _ if starts.len() < wanted => None,
                [b'\r', b'\n', ..] => Some(end + 2),
                [b'\n', ..] | [b'\r', _, ..] => Some(end + 1),
                _ => None,
            };
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::split::Split;
    use super::*;
    use crate::random::Rng;

    #[test]
    fn each_is_split_as_it_would_be_alone() {
        let (mut rng, mut taken) = (Rng::new("test", &[]), 0);
        for round in 0..3000 {
            let (byte, width) = (b", \t"[round % 3], 1 + rng.below(6));
            let quote = [None, Some(b'"'), Some(b'\'')][rng.below(3)];
            let dialect = Dialect { delimiter: Delimiter::Byte(byte), quote, escape: None };
            let mut text = Vec::new();
            for field in 1..=20 * width {
                let odd = (rng.below(40) == 0).then(|| b"\r\n\"' ,"[rng.below(6)]);
                text.extend(odd.into_iter().chain(std::iter::repeat_n(b'a', rng.below(40))));
                let end = [&b"\n"[..], b"\r\n", b"\r"][rng.below(3)];
                text.extend(if field % width == 0 { end } else { std::slice::from_ref(&byte) });
            }
            let (limits, mut starts) = (RowLimits { bytes: 900, rows: 15 }, Vec::new());
            let rows =
                PlainRows::split((&text, 0), (dialect, width), limits, |_, _| true, &mut starts);
            let (mut at, mut fields) = (0, Vec::new());
            for row in 0..rows.count() {
                let ((position, own), rest) = (rows.row(row), &text[at..]);
                assert!(position == at as u64 && at < 900 && row < 15);
                assert_eq!(dialect.split(rest, true, &mut fields), Split::Record(own.len()));
                let found =
                    (0..width).flat_map(|it| rows.column(it, row).next()).map(|it| it.bytes());
                assert!(fields.iter().map(|field| field.raw(rest)).eq(found));
                (at, taken) = (at + own.len(), taken + 1);
            }
            assert_eq!(rows.text().len(), at);
        }
        assert!(taken > 10_000);
    }
}
