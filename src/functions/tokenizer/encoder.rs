//! One thread's use of a tokenizer.

use std::ops::Range;

use parking_lot::Mutex;
use tokenizers::Encoding;

use super::frame::{Frame, FrameItem, kept};
use super::word_cache::{PieceCache, WordCache};
use super::words::{ByWord, words};
use crate::batch::IGNORED_LABEL;
use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, Reservation};
use crate::task::{HelperThreads, Threads};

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
    /// Empty, or one for each id.
    pub details: Vec<Detail>,
    pub lengths: Vec<usize>,
    /// How many `max_length` took away.
    pub cut: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Detail {
    pub type_id: u32,
    /// `None` for a special token.
    pub word: Option<u32>,
    /// In characters.
    pub offsets: [u32; 2],
}

#[derive(Clone, Copy)]
pub(crate) struct EncodeOptions {
    pub special: bool,
    pub max_length: Option<usize>,
    pub details: bool,
}

/// What a token's offsets count.
enum Offsets {
    None,
    Bytes,
    Characters,
}

pub(crate) struct TextEncoder<'a> {
    loaded: &'a LoadedTokenizer,
    /// With one, texts go word by word.
    cache: Option<WordCache>,
    /// The tokens of the texts of one row, before they are cut and framed.
    texts: [Tokens; 2],
}

impl<'a> TextEncoder<'a> {
    pub(super) fn new(loaded: &'a LoadedTokenizer) -> Self {
        let cache = loaded.by_word.as_ref().and_then(|_| {
            let idle = loaded.idle_caches.lock().pop();
            idle.or_else(|| WordCache::new(&loaded.threads, loaded.cache_bytes))
        });
        Self { loaded, cache, texts: Default::default() }
    }

    /// Appends a row of up to two texts. Each comes as one part or, if `are_words`, as its words.
    pub fn append_texts<'t>(
        &mut self,
        texts: impl Iterator<Item = impl Iterator<Item = &'t str>>,
        are_words: bool,
        EncodeOptions { special, max_length, details }: EncodeOptions,
        tokens: &mut Tokens,
    ) -> Result<()> {
        let (mut own, mut lengths, mut count) = (std::mem::take(&mut self.texts), [0; 2], 0);
        for (text, own) in texts.zip(&mut own) {
            own.ids.clear();
            own.details.clear();
            for (word, part) in (0..).zip(text) {
                match details {
                    true => self.append_detailed(part, are_words.then_some(word), own)?,
                    false => self.append(part, &mut own.ids)?,
                }
            }
            lengths[count] = own.ids.len();
            count += 1;
        }
        let Some(frames) = count.checked_sub(1).map(|pairs| &self.loaded.frames[pairs]) else {
            return Ok(());
        };
        let frame = &frames[usize::from(special)];
        let room =
            max_length.unwrap_or(usize::MAX).checked_sub(frame.specials()).ok_or_else(|| {
                Error::spec(format!(
                    "max_length has no room for the {} special tokens",
                    frame.specials()
                ))
                .with_help("raise it, or add special => false")
            })?;
        let kept = kept(lengths, room);
        tokens.cut += lengths[0] + lengths[1] - kept[0] - kept[1];
        for &(ref piece, type_id) in &frame.0 {
            match *piece {
                FrameItem::Special(id) => {
                    tokens.ids.push(id.into());
                    tokens
                        .details
                        .extend(details.then_some(Detail { type_id, ..Detail::default() }));
                }
                FrameItem::Text(text) => {
                    tokens.ids.extend_from_slice(&own[text].ids[..kept[text]]);
                    let details = own[text].details.iter().take(kept[text]);
                    tokens.details.extend(details.map(|&detail| Detail { type_id, ..detail }));
                }
            }
        }
        self.texts = own;
        Ok(())
    }

    fn append_detailed(&self, text: &str, word: Option<u32>, tokens: &mut Tokens) -> Result<()> {
        let encoded = self.loaded.encode(text, Offsets::Characters)?;
        tokens.ids.extend(encoded.get_ids().iter().copied().map(i64::from));
        let origins = encoded.get_word_ids().iter().zip(encoded.get_offsets());
        tokens.details.extend(origins.map(|(&own, &(start, end))| Detail {
            type_id: 0,
            word: word.or(own),
            offsets: [start as u32, end as u32],
        }));
        Ok(())
    }

    /// Appends the ids of `text`, with no special tokens.
    fn append(&mut self, text: &str, ids: &mut Vec<i64>) -> Result<()> {
        let (loaded, Some(by_word), Some(cache)) =
            (self.loaded, &self.loaded.by_word, &mut self.cache)
        else {
            let encoded = self.loaded.encode(text, Offsets::None)?;
            ids.extend(encoded.get_ids().iter().copied().map(i64::from));
            return Ok(());
        };
        let whole = |word: &str, pieces: &mut PieceCache, ids: &mut Vec<i64>| {
            let encode = || Ok(loaded.encode(word, Offsets::None)?.get_ids().into());
            pieces.append(word.as_bytes(), ids, encode)
        };
        let ascii = match by_word {
            ByWord::Everywhere(ascii) => ascii,
            ByWord::SentencePiece(rule) => {
                return cache.append_words(text, rule.words(text), ids, whole);
            }
        };
        cache.append_words(text, words(text), ids, |word, pieces, ids| {
            let Some(ascii) = ascii.as_ref().filter(|ascii| ascii.takes(word)) else {
                return whole(word, pieces, ids);
            };
            let mut rest = word.as_bytes();
            while let Some(piece) = ascii.next_piece(&mut rest) {
                pieces.append(piece, ids, || {
                    let _memory = loaded.room_for(piece.len())?;
                    ascii.ids(piece, &loaded.tokenizer).map_err(|cause| failed(word, cause))
                })?;
            }
            Ok(())
        })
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
            Some(ByWord::Everywhere(_)) => words(text).collect(),
            _ => vec![Range { start: 0, end: text.len() }],
        };
        for part in parts {
            let own = &text[part.clone()];
            if !touches(&part) {
                self.append(own, ids)?;
                labels.resize(ids.len(), IGNORED_LABEL);
            } else if spans.iter().any(|span| span.start <= part.start && part.end <= span.end) {
                self.append(own, ids)?;
                labels.extend_from_slice(&ids[labels.len()..]);
            } else {
                // Only here is it worth tracking where each token came from.
                let encoded = self.loaded.encode(own, Offsets::Bytes)?;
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

impl Drop for TextEncoder<'_> {
    fn drop(&mut self) {
        self.loaded.idle_caches.lock().extend(self.cache.take());
    }
}

impl LoadedTokenizer {
    /// It adds no special tokens.
    fn encode(&self, text: &str, offsets: Offsets) -> Result<Encoding> {
        let _memory = self.room_for(text.len())?;
        let encoded = match offsets {
            Offsets::None => self.tokenizer.encode_fast(text, false),
            Offsets::Bytes => self.tokenizer.encode(text, false),
            Offsets::Characters => self.tokenizer.encode_char_offsets(text, false),
        };
        encoded.map_err(|cause| failed(text, cause))
    }

    fn room_for(&self, text_bytes: usize) -> Result<Option<Reservation>> {
        let what = format_args!("tokenizing a text of {text_bytes} bytes");
        (text_bytes > LONG_TEXT_BYTES)
            .then(|| self.threads.pool.reserve(Kind::Query, text_bytes * BYTES_PER_TEXT_BYTE, what))
            .transpose()
    }
}

fn failed(text: &str, cause: tokenizers::Error) -> Error {
    let start: String = text.chars().take(60).collect();
    Error::data(format!("the tokenizer failed on the text that starts {start:?}: {cause}"))
}

pub(super) struct LoadedTokenizer {
    pub tokenizer: tokenizers::Tokenizer,
    pub by_word: Option<ByWord>,
    /// For one text and for a pair, without special tokens and with them.
    pub frames: [[Frame; 2]; 2],
    pub idle_caches: Mutex<Vec<WordCache>>,
    pub helpers: HelperThreads,
    pub threads: Threads,
    /// The most that a cache of words may take.
    pub cache_bytes: usize,
    pub _memory: Reservation,
}
