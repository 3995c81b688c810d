//! Setters that take a type, beside those that take the setting's text.

use super::builder::Builder;
use crate::batch::{DType, Nulls};
use crate::epoch::Last;
use crate::spec::{FLOAT_WORDS, Shuffle};
use crate::warning::Warning;

impl Builder {
    /// As [`memory`](Self::memory), in bytes.
    pub fn memory_bytes(self, bytes: usize) -> Self {
        self.memory(bytes)
    }

    /// As [`max_spill`](Self::max_spill), in bytes.
    pub fn max_spill_bytes(self, bytes: u64) -> Self {
        self.max_spill(bytes)
    }

    /// As [`cache_size`](Self::cache_size), in bytes.
    pub fn cache_size_bytes(self, bytes: u64) -> Self {
        self.cache_size(bytes)
    }

    /// As [`last`](Self::last).
    pub fn last_mode(self, last: Last) -> Self {
        self.last(word_for(last, Last::WORDS))
    }

    /// As [`nulls`](Self::nulls).
    pub fn nulls_mode(self, nulls: Nulls) -> Self {
        self.nulls(word_for(nulls, Nulls::WORDS))
    }

    /// As [`shuffle`](Self::shuffle).
    pub fn shuffle_mode(self, shuffle: Shuffle) -> Self {
        self.shuffle(word_for(shuffle, Shuffle::WORDS))
    }

    /// As [`float`](Self::float). Any type but the three that it takes is refused by `build`.
    pub fn float_dtype(self, dtype: DType) -> Self {
        match word_for(dtype, FLOAT_WORDS) {
            "" => self.float(&dtype.to_string()),
            word => self.float(word),
        }
    }

    /// As [`allow`](Self::allow).
    pub fn allow_warnings(self, warnings: impl IntoIterator<Item = Warning>) -> Self {
        self.allow(warnings.into_iter().map(Warning::name).collect::<Vec<_>>())
    }
}

fn word_for<T: PartialEq>(value: T, words: &[(&'static str, T)]) -> &'static str {
    words.iter().find(|(_, own)| *own == value).map_or("", |(word, _)| word)
}
