//! The common pre-tokenizers, by hand, for plain ASCII.
//!
//! The crate's own run a backtracking regular expression and track each byte's origin, which costs
//! many times what the model does. Any other text still goes through them.

use regex::{Regex, RegexBuilder};
use tokenizers::{Model, Tokenizer};

/// How a word falls into the pieces that the model sees.
#[derive(Clone, Copy)]
pub(super) enum AsciiRule {
    Bert {
        lowercase: bool,
    },
    Gpt2,
    /// As GPT-2, after each digit is set apart.
    Gpt2SingleDigits,
    Llama {
        most_digits: usize,
    },
}

const LETTER: u8 = 1;
const DIGIT: u8 = 2;
const BLANK: u8 = 4;
const NEWLINE: u8 = 8;
const SPACE: u8 = BLANK | NEWLINE;
const MARK: u8 = 16;
/// A control character, or part of a character that is not ASCII.
const OTHER: u8 = 32;
/// Beside its class: an added token may start with this byte.
const ADDED: u8 = 64;

pub(super) struct Ascii {
    rule: AsciiRule,
    classes: [u8; 256],
    added: Regex,
}

impl Ascii {
    pub fn new(rule: AsciiRule, tokenizer: &Tokenizer) -> Option<Self> {
        let mut classes = std::array::from_fn(|byte| match byte as u8 {
            b' ' | b'\t' => BLANK,
            b'\r' | b'\n' => NEWLINE,
            byte if byte.is_ascii_alphabetic() => LETTER,
            byte if byte.is_ascii_digit() => DIGIT,
            byte if byte.is_ascii_punctuation() => MARK,
            _ => OTHER,
        });
        let mut patterns = Vec::new();
        for token in tokenizer.get_added_tokens_decoder().into_values() {
            let first = *token.content.as_bytes().first()?;
            // In either case, since some are looked for in the lowercased text.
            classes[usize::from(first.to_ascii_lowercase())] |= ADDED;
            classes[usize::from(first.to_ascii_uppercase())] |= ADDED;
            patterns.push(regex::escape(&token.content));
        }
        let added = RegexBuilder::new(&patterns.join("|")).case_insensitive(true).build().ok()?;
        Some(Self { rule, classes, added })
    }

    /// Whether `word` is plain ASCII with no added token.
    #[inline]
    pub fn takes(&self, word: &str) -> bool {
        let seen = word.bytes().fold(0, |seen, byte| seen | self.classes[usize::from(byte)]);
        seen & OTHER == 0 && (seen & ADDED == 0 || !self.added.is_match(word))
    }

    /// Takes the next piece off `rest`.
    #[inline]
    pub fn next_piece<'a>(&self, rest: &mut &'a [u8]) -> Option<&'a [u8]> {
        if let AsciiRule::Bert { .. } = self.rule {
            *rest = &rest[self.run(rest, 0, SPACE)..];
        }
        let text = *rest;
        text.first()?;
        rest.split_off(
            ..match self.rule {
                AsciiRule::Bert { .. } => self.run(text, 0, LETTER | DIGIT).max(1),
                AsciiRule::Gpt2 => self.gpt2(text),
                AsciiRule::Gpt2SingleDigits if self.is(text, 0, DIGIT) => 1,
                AsciiRule::Gpt2SingleDigits => match self.run(text, 0, SPACE) {
                    end if self.is(text, end, DIGIT) => end,
                    _ => self.gpt2(text),
                },
                AsciiRule::Llama { most_digits } => self.llama(text, most_digits),
            },
        )
    }

    #[inline]
    fn is(&self, text: &[u8], at: usize, classes: u8) -> bool {
        text.get(at).is_some_and(|&byte| self.classes[usize::from(byte)] & classes != 0)
    }

    /// Where the run of `classes` that starts at `at` ends.
    #[inline]
    fn run(&self, text: &[u8], mut at: usize, classes: u8) -> usize {
        while self.is(text, at, classes) {
            at += 1;
        }
        at
    }

    /// `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
    #[inline]
    fn gpt2(&self, text: &[u8]) -> usize {
        let start = usize::from(text[0] == b' ');
        match [LETTER, DIGIT, MARK].into_iter().find(|&class| self.is(text, start, class)) {
            Some(class) => contraction(text, false).unwrap_or_else(|| self.run(text, start, class)),
            None => self.spaces(text),
        }
    }

    /// The patterns of [`super::words`].
    #[inline]
    fn llama(&self, text: &[u8], most_digits: usize) -> usize {
        let start = usize::from(text[0] == b' ');
        if let Some(end) = contraction(text, true) {
            end
        } else if self.is(text, usize::from(self.is(text, 0, BLANK | MARK)), LETTER) {
            self.run(text, 1, LETTER)
        } else if self.is(text, 0, DIGIT) {
            self.run(&text[..text.len().min(most_digits)], 0, DIGIT)
        } else if self.is(text, start, MARK) {
            self.run(text, self.run(text, start, MARK), NEWLINE)
        } else {
            let newline = (0..self.run(text, 0, SPACE)).rfind(|&at| self.is(text, at, NEWLINE));
            newline.map_or_else(|| self.spaces(text), |at| at + 1)
        }
    }

    /// `\s+(?!\S)|\s+`
    fn spaces(&self, text: &[u8]) -> usize {
        let end = self.run(text, 0, SPACE);
        if end < text.len() { (end - 1).max(1) } else { end }
    }

    pub fn ids(&self, piece: &[u8], tokenizer: &Tokenizer) -> tokenizers::Result<Vec<u32>> {
        let spelled = piece.iter().map(|&byte| match self.rule {
            AsciiRule::Bert { lowercase: true } => byte.to_ascii_lowercase().into(),
            _ if byte.is_ascii_graphic() => byte.into(),
            // Byte-level models spell the first bytes with the letters from U+0100.
            _ => char::from_u32(0x100 + u32::from(byte)).unwrap_or_default(),
        });
        let tokens = tokenizer.get_model().tokenize(&spelled.collect::<String>())?;
        Ok(tokens.iter().map(|token| token.id).collect())
    }
}

#[inline]
fn contraction(text: &[u8], any_case: bool) -> Option<usize> {
    let rest = text.strip_prefix(b"'")?;
    let endings = ["s", "t", "re", "ve", "m", "ll", "d"].map(str::as_bytes);
    let found = endings.into_iter().find(|ending| {
        let own = rest.get(..ending.len()).unwrap_or_default();
        own == *ending || any_case && own.eq_ignore_ascii_case(ending)
    });
    found.map(|ending| 1 + ending.len())
}
