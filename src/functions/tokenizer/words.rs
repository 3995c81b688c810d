//! Tokenizing word by word, for the tokenizers where that gives the same ids.
//!
//! A word here starts at a space that follows anything but whitespace. Most words of a corpus have
//! been seen before, so their ids come from a table, and not from the tokenizer's pipeline.

use std::ops::Range;

use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer,
};

use super::ascii::{Ascii, AsciiRule};
use super::sentencepiece::SentencePiece;
use crate::byte_mask::places_of;

/// The patterns of Llama 3 and of Qwen. Like GPT-2's, no match runs into the start of a word.
const PATTERNS: [&str; 2] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// The bytes of each word of `text`.
pub(super) fn words(text: &str) -> impl Iterator<Item = Range<usize>> {
    let (mut spaces, mut next) = (places_of(b' ', text.as_bytes()), Some(0));
    let starts_word = |at: usize| {
        text.as_bytes()[..at].last().is_some_and(u8::is_ascii_graphic)
            || text[..at].ends_with(|before: char| !before.is_whitespace())
    };
    // Not a chain of adapters, whose `next` is too large to be inlined.
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let start = next?;
            loop {
                next = spaces.next();
                if next.is_none_or(starts_word) {
                    return Some(start..next.unwrap_or(text.len()));
                }
            }
        },
    )
}

/// What it takes to go word by word.
pub(super) enum ByWord {
    /// At the start of each of [`words`].
    Everywhere(Option<Box<Ascii>>),
    SentencePiece(Box<SentencePiece>),
}

impl ByWord {
    /// `None` unless `tokenizer` is known to treat each word alone.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let normalizers = match tokenizer.get_normalizer() {
            Some(NormalizerWrapper::Sequence(steps)) => steps.as_ref(),
            only => only.map_or(&[][..], std::slice::from_ref),
        };
        let splitters = match tokenizer.get_pre_tokenizer() {
            Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
            only => only.map_or(&[][..], std::slice::from_ref),
        };
        // Added tokens are found before the text is split, so none may reach over a space.
        let reaches = tokenizer.get_added_tokens_decoder().into_values().any(|token| {
            let may_change =
                token.normalized && !normalizers.is_empty() && !token.content.is_ascii();
            token.rstrip || may_change || token.content.contains(char::is_whitespace)
        });
        let draws = matches!(
            tokenizer.get_model(),
            ModelWrapper::BPE(model) if model.dropout.is_some_and(|chance| chance > 0.0)
        );
        if reaches || draws {
            return None;
        }
        Some(match word_rule(normalizers, splitters) {
            Some(rule) => {
                Self::Everywhere(rule.and_then(|rule| Ascii::new(rule, tokenizer)).map(Box::new))
            }
            None => {
                Self::SentencePiece(SentencePiece::of(tokenizer, normalizers, splitters)?.into())
            }
        })
    }
}

/// Something if these steps keep words apart: how they split a word, if that is known too.
fn word_rule(
    normalizers: &[NormalizerWrapper],
    splitters: &[PreTokenizerWrapper],
) -> Option<Option<AsciiRule>> {
    use NormalizerWrapper as N;
    use PreTokenizerWrapper as P;
    let keeps_whitespace = normalizers.iter().all(|step| matches!(step, N::NFC(_)));
    let lowercase = normalizers.iter().any(|step| {
        matches!(step, N::Lowercase(_)) || matches!(step, N::BertNormalizer(bert) if bert.lowercase)
    });
    let rule = match splitters {
        [P::BertPreTokenizer(_)] => Some(AsciiRule::Bert { lowercase }),
        [.., P::ByteLevel(bytes)] if bytes.add_prefix_space => None,
        [P::ByteLevel(_)] => Some(AsciiRule::Gpt2),
        [P::Digits(digits), _] if digits.individual_digits => Some(AsciiRule::Gpt2SingleDigits),
        [P::Split(split), P::ByteLevel(bytes)] if !bytes.use_regex => {
            most_digits(&split.pattern).map(|most_digits| AsciiRule::Llama { most_digits })
        }
        _ => None,
    };
    let splits = match splitters {
        [P::BertPreTokenizer(_) | P::Whitespace(_) | P::WhitespaceSplit(_)] => {
            normalizers.iter().all(|step| {
                matches!(
                    step,
                    N::BertNormalizer(_)
                        | N::Lowercase(_)
                        | N::StripAccents(_)
                        | N::NFC(_)
                        | N::NFD(_)
                )
            })
        }
        [P::ByteLevel(bytes)] | [P::Digits(_), P::ByteLevel(bytes)] => {
            keeps_whitespace && bytes.use_regex
        }
        [P::Split(split), P::ByteLevel(_)] => {
            keeps_whitespace
                && (split.behavior, split.invert) == (SplitDelimiterBehavior::Isolated, false)
                && most_digits(&split.pattern).is_some()
        }
        _ => false,
    };
    splits.then_some(rule)
}

/// The digits in a piece, if `pattern` is one of [`PATTERNS`].
fn most_digits(pattern: &SplitPattern) -> Option<usize> {
    let known = PATTERNS
        .iter()
        .position(|known| matches!(pattern, SplitPattern::Regex(own) if own == known));
    known.map(|at| [3, 1][at])
}
