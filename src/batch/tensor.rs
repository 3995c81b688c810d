//! A batch, and views of its tensors.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use super::axis::Axis;
use super::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Kind};

/// What is known of a tensor before any batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name in each batch.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Each axis as a number, or as a name where it varies: `B` for the rows, `L` for a padded
    /// list, `N` for the items of a ragged one.
    pub axes: Vec<String>,
    #[serde(skip)]
    pub(super) typed_axes: Vec<Axis>,
}

impl TensorInfo {
    pub(super) fn new(name: &str, dtype: DType, axes: Vec<Axis>, one_list: bool) -> Self {
        let names = axes.iter().map(|axis| axis.name(one_list)).collect();
        Self { name: name.into(), dtype, axes: names, typed_axes: axes }
    }

    /// The same [`axes`](Self::axes), as values to match on.
    pub fn typed_axes(&self) -> &[Axis] {
        &self.typed_axes
    }
}

pub(super) struct TextInfo {
    pub name: String,
    pub is_text: bool,
    pub values: usize,
    /// From the outermost lists to the bytes.
    pub offsets: Vec<usize>,
}

pub(super) struct TensorNames {
    pub tensors: Vec<TensorInfo>,
    texts: Vec<TextInfo>,
    index: HashMap<String, usize>,
}

impl TensorNames {
    pub fn new(texts: Vec<TextInfo>, tensors: Vec<TensorInfo>) -> Self {
        let index =
            tensors.iter().enumerate().map(|(index, info)| (info.name.clone(), index)).collect();
        Self { tensors, texts, index }
    }
}

#[derive(Clone, Default)]
pub(super) struct Placed {
    pub axes: Range<usize>,
    pub bytes: Range<usize>,
}

/// Named tensors in one buffer, which is reused when the batch is dropped.
///
/// A batch is `Send`, and stays valid after its loader is closed.
pub struct Batch {
    names: Arc<TensorNames>,
    buffer: Buffer,
    placed: Vec<Placed>,
    axes: Vec<usize>,
    rows: usize,
    /// One reference for each batch that the caller holds.
    holder: Option<Arc<()>>,
}

impl Batch {
    pub(super) fn new(
        names: Arc<TensorNames>,
        buffer: Buffer,
        placed: Vec<Placed>,
        axes: Vec<usize>,
        rows: usize,
    ) -> Self {
        Self { names, buffer, placed, axes, rows, holder: None }
    }

    /// Its number of rows, `B`.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The tensor called `name`. The error names the nearest one that exists.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        self.names.index.get(name).map(|&index| self.at(index)).ok_or_else(|| {
            let error = Error::setting(format!("the batch has no tensor \"{name}\""));
            match self.text(name) {
                Ok(_) => {
                    error.with_help(format!("it is text or bytes: use batch.text(\"{name}\")"))
                }
                Err(_) => error.suggest(name, self.names.tensors.iter().map(|info| &info.name)),
            }
        })
    }

    /// Every tensor, in the query's order. Text is here as its bytes and offsets.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = Tensor<'_>> {
        (0..self.placed.len()).map(|index| self.at(index))
    }

    /// The column of text or bytes called `name`.
    pub fn text(&self, name: &str) -> Result<Text<'_>> {
        self.texts().find(|text| text.name() == name).ok_or_else(|| {
            Error::setting(format!("the batch has no column of text or bytes \"{name}\""))
                .suggest(name, self.texts().map(|text| text.name()))
        })
    }

    /// Every column of text or bytes.
    pub fn texts(&self) -> impl ExactSizeIterator<Item = Text<'_>> {
        self.names.texts.iter().map(|info| Text { batch: self, info })
    }

    /// The whole buffer, for writing to tensors in place. Each starts at its [`Tensor::offset`].
    ///
    /// Moving the batch does not move the buffer. Reading text whose offsets were changed may
    /// panic.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }

    pub(super) fn at(&self, index: usize) -> Tensor<'_> {
        let Placed { axes, bytes } = &self.placed[index];
        Tensor {
            info: &self.names.tensors[index],
            shape: &self.axes[axes.clone()],
            bytes: &self.buffer[bytes.clone()],
            offset: bytes.start,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// From here on its memory is the caller's.
    pub(crate) fn hand_over(&mut self, holder: &Arc<()>) {
        self.buffer.change_kind(Kind::Held);
        self.holder = Some(Arc::clone(holder));
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.tensors()).finish()
    }
}

/// A dense, row-major tensor in a [`Batch`], aligned to 64 bytes.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    info: &'a TensorInfo,
    shape: &'a [usize],
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Tensor<'a> {
    /// Its name.
    pub fn name(&self) -> &'a str {
        &self.info.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.info.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// Its elements as little-endian bytes.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Where its bytes start in [`Batch::as_bytes_mut`].
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Its elements, with no copy. Fails unless `T` is exactly its dtype.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        if T::DTYPE != self.dtype() {
            return Err(Error::setting(format!(
                "the tensor \"{}\" is {}, not {}",
                self.name(),
                self.dtype(),
                T::DTYPE
            ))
            .with_help("read it as that type, or cast the column in the spec"));
        }
        bytemuck::checked::try_cast_slice(self.bytes).map_err(Error::internal)
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {:?}", self.name(), self.dtype(), self.shape)
    }
}

/// A column of text or bytes in a [`Batch`], or of lists of them.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    batch: &'a Batch,
    info: &'a TextInfo,
}

impl<'a> Text<'a> {
    /// Its name.
    pub fn name(&self) -> &'a str {
        &self.info.name
    }

    /// Whether the column is text, rather than binary.
    pub fn is_utf8(&self) -> bool {
        self.info.is_text
    }

    /// Every value in turn, through all the lists.
    pub fn bytes(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + use<'a> {
        let values = self.batch.at(self.info.values).bytes;
        let offsets = self.offsets(self.info.offsets.len() - 1);
        offsets.windows(2).map(move |pair| &values[pair[0] as usize..pair[1] as usize])
    }

    /// Every value in turn, as text. Fails for binary that is not UTF-8.
    pub fn strings(&self) -> Result<Vec<&'a str>> {
        let not_text = |_| {
            Error::data(format!("\"{}\" holds bytes that are not text", self.name()))
                .with_help("read it with bytes()")
        };
        self.bytes().map(|bytes| std::str::from_utf8(bytes).map_err(not_text)).collect()
    }

    /// For each level of lists from the outside, the offsets of its lists into the next level.
    pub fn list_offsets(&self) -> Vec<&'a [i64]> {
        (0..self.info.offsets.len() - 1).map(|level| self.offsets(level)).collect()
    }

    /// The tensors that hold it: its bytes, then its offsets.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'a>> + use<'a> {
        let batch = self.batch;
        [&self.info.values].into_iter().chain(&self.info.offsets).map(move |&index| batch.at(index))
    }

    fn offsets(&self, level: usize) -> &'a [i64] {
        bytemuck::cast_slice(self.batch.at(self.info.offsets[level]).bytes)
    }
}

impl fmt::Debug for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.tensors()).finish()
    }
}
