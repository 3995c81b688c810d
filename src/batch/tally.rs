//! What was cut and what was padded.

use std::cell::Cell;

use serde::{Deserialize, Serialize};

use super::census::Census;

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
    /// Of each tensor that has anything to count.
    pub census: Vec<(usize, Census)>,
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

thread_local! {
    static CUT_ON_THIS_THREAD: Cell<Cuts> = Cell::default();
}

impl Cuts {
    pub fn plus(self, other: Self) -> Self {
        Self {
            by_pack: self.by_pack + other.by_pack,
            by_max_length: self.by_max_length + other.by_max_length,
            is_partial: self.is_partial || other.is_partial,
        }
    }

    /// Counts them for the task that this thread runs. A function is not told which that is.
    pub fn note(self) {
        CUT_ON_THIS_THREAD.set(CUT_ON_THIS_THREAD.get().plus(self));
    }

    /// Runs `task`, and also gives what it has noted.
    pub fn during<T>(task: impl FnOnce() -> T) -> (T, Self) {
        CUT_ON_THIS_THREAD.take();
        (task(), CUT_ON_THIS_THREAD.take())
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
