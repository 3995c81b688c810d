//! Tensors, and the kernels that fill them. This knows Arrow, and nothing of SQL.
//!
//! A [`Batcher`] works out from a schema which tensors each column gives. For each batch it walks
//! the columns' offsets to find their shapes, takes one buffer, and fills it a column at a time.

mod batcher;
mod convert;
mod draft;
mod dtype;
mod fill;
mod leaf;
mod packed;
mod stored;
mod tally;
mod tensor;
mod walk;

pub(crate) use batcher::{Batcher, Options};
pub use dtype::{DType, Element};
pub(crate) use packed::POSITIONS;
pub(crate) use tally::{Cuts, Tally};
pub use tensor::{Batch, Tensor, TensorInfo, Text};

use crate::error::Span;
use crate::value::Value;

/// A key in the metadata of a list's items, which says that they are a language model's labels.
pub(crate) const LABEL_MARK: &str = "sql_loader.labels";
/// What such labels are padded with: the value that losses pass over.
pub(crate) const IGNORED_LABEL: i64 = -100;

/// An output column of the query.
#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub name: String,
    pub layout: Layout,
    pub span: Option<Span>,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Layout {
    /// Lists are padded with 0 on the right, to the batch's longest.
    #[default]
    Plain,
    Pad(Padding),
    Ragged,
}

#[derive(Clone, Debug)]
pub(crate) struct Padding {
    /// One for each level of lists, from the outside. Where there is none, the batch's longest.
    pub lengths: Vec<Option<usize>>,
    pub left: bool,
    pub value: Option<Value>,
    pub keep_last: bool,
    pub multiple: usize,
    /// Gives the values alone, with no mask or lengths.
    pub bare: bool,
}

impl Default for Padding {
    fn default() -> Self {
        Self {
            lengths: Vec::new(),
            left: false,
            value: None,
            keep_last: false,
            multiple: 1,
            bare: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nulls {
    Error,
    Mask,
}
