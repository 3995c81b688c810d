//! One thread's use of a tokenizer.

use std::ops::Range;

use tokenizers::Encoding;

use super::Loaded;
use super::words::{ByWord, WordCache, words};
use crate::batch::IGNORED_LABEL;
use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, Reservation};

/// While it works on a text, the crate keeps the origin of each byte and a string for each token.
const BYTES_PER_TEXT_BYTE: usize = 128;
/// A shorter text fits in a thread's scratch memory.
const LONG_TEXT_BYTES: usize = 8 * KIB;

/// The tokens of some rows.
#[derive(Default)]
pub(crate) struct Tokens {
    pub ids: Vec<i64>,
    /// Empty, or one for each id.
    pub labels: Vec<i64>,
    pub lengths: Vec<usize>,
}

pub(crate) struct Encoder<'a> {
    loaded: &'a Loaded,
    /// With one, texts go word by word.
    cache: Option<WordCache>,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(loaded: &'a Loaded) -> Self {
        let cache = loaded.by_word.as_ref().and_then(|_| {
            let idle = loaded.idle_caches.lock().pop();
            idle.or_else(|| WordCache::new(&loaded.work))
        });
        Self { loaded, cache }
    }

    pub fn append(&mut self, text: &str, special: bool, ids: &mut Vec<i64>) -> Result<()> {
        let (loaded, Some(ByWord { frame: [before, after], ascii }), Some(cache)) =
            (self.loaded, &self.loaded.by_word, &mut self.cache)
        else {
            let encoded = self.loaded.encode(text, special, false)?;
            ids.extend(encoded.get_ids().iter().copied().map(i64::from));
            return Ok(());
        };
        ids.extend_from_slice(if special { before } else { &[] });
        for word in words(text).map(|word| &text[word]) {
            let mut rest = word.as_bytes();
            let Some(ascii) = ascii.as_ref().filter(|ascii| ascii.takes(word)) else {
                cache.append(rest, ids, || {
                    Ok(loaded.encode(word, false, false)?.get_ids().into())
                })?;
                continue;
            };
            while let Some(piece) = ascii.next_piece(&mut rest) {
                cache.append(piece, ids, || {
                    let _memory = loaded.room_for(piece.len())?;
                    ascii.ids(piece, &loaded.tokenizer).map_err(|cause| failed(word, cause))
                })?;
            }
        }
        ids.extend_from_slice(if special { after } else { &[] });
        Ok(())
    }

    /// Appends ids and labels. A token is trained on if it has a byte in one of `spans`.
    pub fn append_labelled(
        &mut self,
        text: &str,
        spans: &[Range<usize>],
        Tokens { ids, labels, .. }: &mut Tokens,
    ) -> Result<()> {
        let touches = |part: &Range<usize>| {
            spans.iter().any(|span| part.start < span.end && part.end > span.start)
        };
        let parts = match self.loaded.by_word {
            Some(_) => words(text).collect(),
            None => vec![Range { start: 0, end: text.len() }],
        };
        for part in parts {
            let own = &text[part.clone()];
            if !touches(&part) {
                self.append(own, false, ids)?;
                labels.resize(ids.len(), IGNORED_LABEL);
            } else if spans.iter().any(|span| span.start <= part.start && part.end <= span.end) {
                self.append(own, false, ids)?;
                labels.extend_from_slice(&ids[labels.len()..]);
            } else {
                // Only here is it worth tracking where each token came from.
                let encoded = self.loaded.encode(own, false, true)?;
                for (&id, &(start, end)) in encoded.get_ids().iter().zip(encoded.get_offsets()) {
                    let is_trained = touches(&(part.start + start..part.start + end));
                    ids.push(id.into());
                    labels.push(if is_trained { id.into() } else { IGNORED_LABEL });
                }
            }
        }
        Ok(())
    }
}

impl Drop for Encoder<'_> {
    fn drop(&mut self) {
        self.loaded.idle_caches.lock().extend(self.cache.take());
    }
}

impl Loaded {
    /// With `offsets`, each token knows the bytes of `text` that it came from.
    fn encode(&self, text: &str, special: bool, offsets: bool) -> Result<Encoding> {
        let _memory = self.room_for(text.len())?;
        let encoded = match offsets {
            true => self.tokenizer.encode(text, special),
            false => self.tokenizer.encode_fast(text, special),
        };
        encoded.map_err(|cause| failed(text, cause))
    }

    fn room_for(&self, text_bytes: usize) -> Result<Option<Reservation>> {
        let what = format_args!("tokenizing a text of {text_bytes} bytes");
        (text_bytes > LONG_TEXT_BYTES)
            .then(|| self.work.pool.reserve(Kind::Query, text_bytes * BYTES_PER_TEXT_BYTE, what))
            .transpose()
    }
}

fn failed(text: &str, cause: tokenizers::Error) -> Error {
    let start: String = text.chars().take(60).collect();
    Error::data(format!("the tokenizer failed on the text that starts {start:?}: {cause}"))
}
