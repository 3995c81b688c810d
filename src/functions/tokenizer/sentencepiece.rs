//! The spaces at which a text can be cut for a tokenizer that was converted from SentencePiece.
//!
//! Each part must give the ids that it has within the whole. A space that is in any doubt is no
//! cut, which costs only time.

use std::ops::Range;

use serde_json::json;
use tokenizers::normalizers::Precompiled;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{Model, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};
use unicode_segmentation::UnicodeSegmentation;

use crate::byte_mask::places_of;

/// What a space becomes.
const MARK: char = '▁';

#[derive(Default)]
pub(super) struct SentencePiece {
    /// The normalizer, which maps one grapheme at a time.
    charsmap: Option<Precompiled>,
    /// Set if the normalizer marks the start of every text, and of what follows an added token.
    /// It has the first and the last characters of those tokens.
    marks_start: Option<Vec<char>>,
}

impl SentencePiece {
    /// `None` unless these steps of `tokenizer` are known to keep words apart.
    pub fn of(
        tokenizer: &Tokenizer,
        normalizers: &[NormalizerWrapper],
        splitters: &[PreTokenizerWrapper],
    ) -> Option<Self> {
        use NormalizerWrapper as N;
        use PreTokenizerWrapper as P;
        let replaces = |step: &N, pattern, content: &str| {
            let expected = json!({"type": "Replace", "pattern": pattern, "content": content});
            serde_json::to_value(step).is_ok_and(|step| step == expected)
        };
        let charsmap = match normalizers {
            [] => None,
            [N::Precompiled(map)] => Some(map),
            [N::Precompiled(map), step] if replaces(step, json!({"Regex": " {2,}"}), " ") => {
                Some(map)
            }
            // Llama 2's and Mistral's, as they were first converted.
            [N::Prepend(start), step]
                if start.prepend == "▁" && replaces(step, json!({"String": " "}), "▁") =>
            {
                let added = tokenizer.get_added_tokens_decoder();
                let texts = || added.values().map(|token| token.content.chars());
                let mut ends =
                    Vec::from_iter(texts().flat_map(|it| [it.clone().next(), it.last()]).flatten());
                ends.sort_unstable();
                ends.dedup();
                let is_plain = splitters.is_empty() && !added.values().any(|it| it.normalized);
                return (is_plain && merges_within_words(tokenizer))
                    .then_some(Self { marks_start: Some(ends), ..Self::default() });
            }
            _ => return None,
        };
        let keeps_apart = match splitters {
            [P::WhitespaceSplit(_), P::Metaspace(it)] => it.prepend_scheme != PrependScheme::First,
            [P::Metaspace(it)] if it.get_replacement() == MARK => {
                it.split || merges_within_words(tokenizer)
            }
            _ => false,
        };
        let keeps_ascii = charsmap.is_none_or(|map| {
            (' '..='~').all(|it| map.transform(it.encode_utf8(&mut [0])).is_none())
        });
        (keeps_apart && keeps_ascii)
            .then(|| Self { charsmap: charsmap.cloned(), marks_start: None })
    }

    /// The parts of `text`, to be encoded each alone.
    pub fn words(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let cuts = places_of(b' ', text.as_bytes()).filter(|&at| self.can_cut(text, at));
        // The mark that the normalizer adds then stands for the space.
        let (mut start, skipped) = (0, usize::from(self.marks_start.is_some()));
        cuts.chain([text.len()]).map(move |end| std::mem::replace(&mut start, end + skipped)..end)
    }

    fn can_cut(&self, text: &str, space: usize) -> bool {
        let (before, after) = (&text[..space], &text[space + 1..]);
        let (Some(last), Some(next)) = (before.chars().next_back(), after.chars().next()) else {
            return false;
        };
        if last.is_whitespace() || last == MARK {
            return false;
        } else if let Some(ends) = &self.marks_start {
            return [last, next].iter().all(|it| ends.binary_search(it).is_err());
        }
        let Some(map) = &self.charsmap else { return true };
        let near = &text.as_bytes()[space.saturating_sub(2)..space + 2];
        if last.is_ascii_graphic() && near.is_ascii() {
            return true;
        }
        // The space must be a grapheme alone, and the one before it must not turn into another.
        let around = &text[space - last.len_utf8()..=space + next.len_utf8()];
        let previous = before.graphemes(true).next_back().unwrap_or_default();
        let is_kept = |part: &str| map.transform(part).is_none();
        around.graphemes(true).count() == 3
            && is_kept(previous)
            && previous.chars().all(|it| is_kept(it.encode_utf8(&mut [0; 4])))
    }
}

/// Whether it is a BPE none of whose tokens reaches from one word into the next.
fn merges_within_words(tokenizer: &Tokenizer) -> bool {
    let ModelWrapper::BPE(model) = tokenizer.get_model() else { return false };
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    !model.ignore_merges
        && affixes.into_iter().flatten().all(String::is_empty)
        && model.token_to_id("▁").is_some()
        && model.get_vocab().keys().all(|token| !token.trim_start_matches(MARK).contains(MARK))
}
