//! The kernels: what a tensor is made from, and how it is written.

use std::rc::Rc;

use arrow::buffer::{Buffer, NullBuffer};

/// Elements that are neighbours both in an Arrow array and in a tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

pub(super) enum Fill<'a> {
    /// These bytes as they are.
    Bytes(Buffer),
    /// Stretches of `values`, with `pad` between them and 0 for a null.
    Values { values: Buffer, stretches: Rc<[Stretch]>, pad: &'a [u8], nulls: Option<NullBuffer> },
    /// True in the stretches, except at nulls.
    Flags { stretches: Rc<[Stretch]>, nulls: Option<NullBuffer> },
    /// These lengths at these places, and 0 at the others.
    Lengths(Vec<(usize, usize)>),
}

impl Fill<'_> {
    /// Writes every byte of `out`, whose elements are `width` bytes each. Stretches rise.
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
            Self::Flags { stretches, nulls } => {
                out.fill(0);
                stretches.iter().for_each(|stretch| out[stretch.to..][..stretch.len].fill(1));
                clear_nulls(out, width, stretches, nulls.as_ref());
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

fn clear_nulls(out: &mut [u8], width: usize, stretches: &[Stretch], nulls: Option<&NullBuffer>) {
    let Some(nulls) = nulls else { return };
    for stretch in stretches {
        for index in (0..stretch.len).filter(|index| nulls.is_null(stretch.from + index)) {
            out[(stretch.to + index) * width..][..width].fill(0);
        }
    }
}
