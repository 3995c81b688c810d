//! A batch whose tensors are being laid out, before its one buffer is taken and filled.

use std::ops::Range;
use std::sync::Arc;

use super::fill::{Fill, FillSpan};
use super::leaf::TensorRole;
use super::tally::Tally;
use super::tensor::{Batch, Placed, TensorNames};
use crate::error::Result;
use crate::memory::{ALIGNMENT, Buffer, Kind, Pool};

pub(super) struct Draft<'a> {
    names: &'a Arc<TensorNames>,
    /// The tensors that mark the real rows.
    real: &'a [usize],
    rows: usize,
    fills: Vec<(usize, Fill<'a>)>,
    placed: Vec<Placed>,
    axes: Vec<usize>,
    bytes: usize,
}

impl<'a> Draft<'a> {
    pub fn new(names: &'a Arc<TensorNames>, real: &'a [usize], rows: usize) -> Self {
        let tensors = names.tensors.len();
        Self {
            names,
            real,
            rows,
            fills: Vec::with_capacity(tensors),
            placed: vec![Placed::default(); tensors],
            axes: Vec::with_capacity(2 * tensors),
            bytes: 0,
        }
    }

    /// Gives `tensor` the next bytes of the buffer.
    pub fn place(&mut self, tensor: usize, shape: &[usize]) -> Range<usize> {
        let width = self.names.tensors[tensor].dtype.size();
        let len = shape.iter().fold(width, |len, &axis| len.saturating_mul(axis));
        let bytes = self.bytes..self.bytes.saturating_add(len);
        let axes = self.axes.len()..self.axes.len() + shape.len();
        self.placed[tensor] = Placed { axes, bytes: bytes.clone() };
        self.axes.extend_from_slice(shape);
        self.bytes = self.bytes.saturating_add(len.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
        bytes
    }

    /// Places each tensor of `role` that is `wanted`. One with two names is written twice, since a
    /// caller may change either in place.
    pub fn add(
        &mut self,
        wanted: &[(TensorRole, usize)],
        role: TensorRole,
        shape: &[usize],
        fill: Fill<'a>,
    ) {
        let mut tensors =
            wanted.iter().filter(|(each, _)| *each == role).map(|&(_, tensor)| tensor);
        let Some(last) = tensors.next_back() else { return };
        tensors.for_each(|tensor| self.fill(tensor, shape, fill.clone()));
        self.fill(last, shape, fill);
    }

    /// Places `tensor`, and notes how to fill it.
    pub fn fill(&mut self, tensor: usize, shape: &[usize], fill: Fill<'a>) {
        self.place(tensor, shape);
        self.then(tensor, fill);
    }

    /// Notes one more step for a tensor that is placed.
    pub fn then(&mut self, tensor: usize, fill: Fill<'a>) {
        self.fills.push((tensor, fill));
    }

    /// Of the rows, the first `real` are real.
    pub fn finish(mut self, real: usize, tally: &mut Tally, pool: &Arc<Pool>) -> Result<Batch> {
        let (rows, tensors) = (self.rows, &self.names.tensors);
        for &tensor in self.real {
            self.place(tensor, &[rows]);
            let stretches = [FillSpan { from: 0, to: 0, len: real }].into();
            self.fills.push((tensor, Fill::Flags { stretches, nulls: None }));
        }
        let Self { names, fills, placed, axes, bytes, .. } = self;
        let what = format_args!("a batch of {rows} rows");
        let mut buffer = Buffer::new(pool, Kind::Prefetch, bytes, what).map_err(|error| {
            let largest =
                (0..placed.len()).max_by_key(|&tensor| placed[tensor].bytes.len()).unwrap_or(0);
            let (name, shape) = (&tensors[largest].name, &axes[placed[largest].axes.clone()]);
            let raise = error.help().unwrap_or_default().to_owned();
            error.with_help(format!(
                "{raise}; or lower --batch, or shorten \"{name}\", which is {shape:?}"
            ))
        })?;
        for (tensor, fill) in &fills {
            fill.write(&mut buffer[placed[*tensor].bytes.clone()], tensors[*tensor].dtype.size());
        }
        tally.cut_rows.retain(|&row| row < real);
        tally.cut_rows.sort_unstable();
        tally.cut_rows.dedup();
        Ok(Batch::new(Arc::clone(names), buffer, placed, axes, rows))
    }
}
