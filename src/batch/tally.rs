//! What was cut and what was padded.

use serde::{Deserialize, Serialize};

/// What padding did to a batch.
#[derive(Default)]
pub(crate) struct Tally {
    /// The rows after these only fill the batch up, so what they lose does not count.
    pub(super) real: usize,
    pub padded_slots: u64,
    pub filled_slots: u64,
    /// The rows that lost elements, each once.
    pub cut_rows: Vec<usize>,
    /// The elements that `pad` cut, by column. The lists of one struct count once.
    pub(super) cut_elements: Vec<(usize, u64)>,
    /// The tensors that lost a tokenizer's special token, with their lengths.
    pub cut_special: Vec<(String, usize)>,
    /// If asked for, the lengths of each level of lists before any cut, by their tensor's name.
    pub lengths: Vec<(String, Vec<usize>)>,
}

impl Tally {
    pub(super) fn new(real: usize) -> Self {
        Self { real, ..Self::default() }
    }

    pub fn cut_tokens(&self) -> u64 {
        let columns = self.cut_elements.chunk_by(|a, b| a.0 == b.0);
        columns.filter_map(|leaves| leaves.iter().map(|&(_, count)| count).max()).sum()
    }
}

/// The tokens that are cut while the query runs, of which its rows keep no count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Cuts {
    pub by_pack: u64,
    pub by_max_length: u64,
    /// The query is still running.
    #[serde(skip)]
    pub is_partial: bool,
}

impl Cuts {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
