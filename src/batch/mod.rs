//! Tensors, and the kernels that fill them. This knows Arrow, and nothing of SQL.
//!
//! A [`Batcher`] works out from a schema which tensors each column gives. For each batch it walks
//! the columns' offsets to find their shapes, takes one buffer, and fills it a column at a time.

mod axis;
mod batcher;
mod census;
mod convert;
mod draft;
mod dtype;
mod fill;
mod leaf;
mod packed;
mod stored;
mod tally;
mod tensor;
mod unpadded;
mod walk;

use crate::error::Span;
use crate::value::Value;
pub use axis::Axis;
pub(crate) use batcher::Batcher;
pub(crate) use census::{Census, UnseenIds};
pub use dtype::{DType, Element};
pub(crate) use packed::POSITIONS;
pub(crate) use tally::{Cuts, Tally};
pub use tensor::{Batch, Tensor, TensorInfo, Text};

/// A key in the metadata of a list's items, which says that they are a language model's labels.
pub(crate) const LABEL_MARK: &str = "sql_loader.labels";
/// What such labels are padded with: the value that losses pass over.
pub(crate) const IGNORED_LABEL: i64 = -100;

/// An output column of the query.
#[derive(Clone, Debug)]
pub(crate) struct OutputColumn {
    pub name: String,
    pub layout: Layout,
    pub span: Option<Span>,
    pub unseen: Option<UnseenIds>,
}

impl OutputColumn {
    pub fn new(name: String, layout: Layout, span: Option<Span>) -> Self {
        Self { name, layout, span, unseen: None }
    }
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

/// What a null in a tensor does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Nulls {
    /// It ends the epoch with an error.
    Error,
    /// It is written as 0, and each column gets a tensor `x__valid`.
    Mask,
}

pub(crate) struct TensorOptions<'a> {
    /// The length of packed sequences.
    pub pack: Option<usize>,
    pub nulls: Nulls,
    pub float: Option<DType>,
    /// The `tensors` setting.
    pub chosen: Option<&'a str>,
    /// Adds `__real`.
    pub marks_real: bool,
    /// A list named `labels` is a language model's, even if an expression has lost its mark.
    pub has_labels: bool,
    pub counts_lengths: bool,
    /// Batches hold the rows as they are, and not tensors.
    pub keeps_rows: bool,
}
