//! The kernels: what a tensor is made from, and how it is written.

use std::rc::Rc;

use arrow::buffer::{Buffer, NullBuffer};

use crate::rows::{Items, prefetch};

/// Elements that are neighbours both in an Arrow array and in a tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct FillSpan {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

#[derive(Clone)]
pub(super) enum Fill<'a> {
    /// These bytes as they are.
    Bytes(Buffer),
    /// Stretches of `values`, with `pad` between them and 0 for a null.
    Values { values: Buffer, stretches: Rc<[FillSpan]>, pad: &'a [u8], nulls: Option<NullBuffer> },
    /// A stretch of each row's items, with `pad` between them.
    Stored { items: &'a Items<'a>, stretches: Rc<[FillSpan]>, pad: &'a [u8] },
    /// True in the stretches, except at nulls.
    Flags { stretches: Rc<[FillSpan]>, nulls: Option<NullBuffer> },
    /// These lengths at these places, and 0 at the others.
    Lengths(Vec<(usize, usize)>),
    /// This element at these places, over what another fill wrote.
    Overwrite { places: Vec<usize>, with: &'a [u8] },
}

impl Fill<'_> {
    /// Writes `out`, whose elements are `width` bytes each. Stretches rise.
    pub fn write(&self, out: &mut [u8], width: usize) {
        match self {
            Self::Bytes(bytes) => out.copy_from_slice(&bytes[..out.len()]),
            Self::Values { values, stretches, pad, nulls } => {
                let mut written = 0;
                for stretch in stretches.iter() {
                    let (from, to, len) =
                        (stretch.from * width, stretch.to * width, stretch.len * width);
                    repeat(&mut out[written..to], pad);
                    out[to..to + len].copy_from_slice(&values[from..from + len]);
                    written = to + len;
                }
                repeat(&mut out[written..], pad);
                clear_nulls(out, width, stretches, nulls.as_ref());
            }
            Self::Stored { items, stretches, pad } => {
                let write = match (items.width, width) {
                    (1, 4) => write_items::<1, 4>,
                    (2, 4) => write_items::<2, 4>,
                    (1, 8) => write_items::<1, 8>,
                    (2, 8) => write_items::<2, 8>,
                    (4, 8) => write_items::<4, 8>,
                    (8, 4) => write_items::<8, 4>,
                    (_, 1) => write_items::<1, 1>,
                    (_, 2) => write_items::<2, 2>,
                    (_, 4) => write_items::<4, 4>,
                    _ => write_items::<8, 8>,
                };
                write(&items.rows, stretches, pad, out);
            }
            Self::Flags { stretches, nulls } => {
                out.fill(0);
                stretches.iter().for_each(|stretch| out[stretch.to..][..stretch.len].fill(1));
                clear_nulls(out, width, stretches, nulls.as_ref());
            }
            Self::Overwrite { places, with } => {
                places.iter().for_each(|place| repeat(&mut out[place * width..][..width], with))
            }
            Self::Lengths(lengths) => {
                out.fill(0);
                let out = out.as_chunks_mut().0;
                lengths
                    .iter()
                    .for_each(|&(place, length)| out[place] = (length as i64).to_le_bytes());
            }
        }
    }
}

/// Items that are stored narrow are unsigned, so zeros extend them. Wider ones are doubles.
fn write_items<const STORED: usize, const WIDTH: usize>(
    rows: &[&[u8]],
    stretches: &[FillSpan],
    pad: &[u8],
    out: &mut [u8],
) {
    /// Padding is written well ahead of the items, in few calls, but within the first cache.
    const PAD_AHEAD_BYTES: usize = 8192;
    const PREFETCH_ROWS: usize = 8;
    let mut written = 0;
    for (index, (row, stretch)) in rows.iter().zip(stretches).enumerate() {
        rows.get(index + PREFETCH_ROWS).inspect(|row| prefetch(row));
        let (start, end) = (stretch.to * WIDTH, (stretch.to + stretch.len) * WIDTH);
        if written < start {
            let ahead = out.len().min(start + PAD_AHEAD_BYTES);
            repeat(&mut out[written..ahead], pad);
            written = ahead;
        }
        written = written.max(end);
        let items = &row[stretch.from * STORED..][..stretch.len * STORED];
        if STORED == WIDTH {
            out[start..end].copy_from_slice(items);
            continue;
        }
        let slots = out[start..end].as_chunks_mut::<WIDTH>().0;
        for (slot, item) in slots.iter_mut().zip(items.as_chunks::<STORED>().0) {
            let mut number = [0; 8];
            number[..STORED].copy_from_slice(item);
            if STORED > WIDTH {
                number = u64::from((f64::from_le_bytes(number) as f32).to_bits()).to_le_bytes();
            }
            slot.copy_from_slice(&u64::from_le_bytes(number).to_le_bytes()[..WIDTH]);
        }
    }
    repeat(&mut out[written..], pad);
}

#[inline]
fn repeat(out: &mut [u8], element: &[u8]) {
    match *element {
        [] => out.fill(0),
        [a] => out.fill(a),
        [a, b] => out.as_chunks_mut().0.fill([a, b]),
        [a, b, c, d] => out.as_chunks_mut().0.fill([a, b, c, d]),
        _ => out.as_chunks_mut::<8>().0.fill(element.try_into().unwrap_or_default()),
    }
}

fn clear_nulls(out: &mut [u8], width: usize, stretches: &[FillSpan], nulls: Option<&NullBuffer>) {
    let Some(nulls) = nulls else { return };
    for stretch in stretches {
        for index in (0..stretch.len).filter(|index| nulls.is_null(stretch.from + index)) {
            out[(stretch.to + index) * width..][..width].fill(0);
        }
    }
}
