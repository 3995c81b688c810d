//! Splitting a record into fields. Anything that is not plainly one reading is reported.

use serde::{Deserialize, Serialize};

use crate::source::schema::MAX_COLUMNS;

pub(super) const MAX_DELIMITER_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) enum Delimiter {
    /// Each line is one field.
    None,
    Byte(u8),
    /// The bytes, and how many of them there are.
    Text([u8; MAX_DELIMITER_BYTES], u8),
    /// A run of spaces and tabs. One at the start or the end of a line delimits nothing.
    Whitespace,
}

impl Delimiter {
    pub fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; MAX_DELIMITER_BYTES];
        Some(match text.as_bytes() {
            _ if text.contains(['\n', '\r']) => return None,
            b"" => Self::None,
            br"\t" | b"tab" => Self::Byte(b'\t'),
            b"whitespace" | br"\s+" => Self::Whitespace,
            &[byte] => Self::Byte(byte),
            text => {
                bytes.get_mut(..text.len())?.copy_from_slice(text);
                Self::Text(bytes, text.len() as u8)
            }
        })
    }

    /// As the option spells it.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::None => b"",
            Self::Byte(byte) => std::slice::from_ref(byte),
            Self::Text(bytes, len) => &bytes[..usize::from(*len)],
            Self::Whitespace => b"whitespace",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) struct Dialect {
    pub delimiter: Delimiter,
    pub quote: Option<u8>,
    /// What may stand before a quote in a quoted field, other than a second quote.
    pub escape: Option<u8>,
}

/// A field's place in its record, without its quotes.
#[derive(Clone, Copy)]
pub(super) struct FieldSpan {
    start: u32,
    end: u32,
    pub is_quoted: bool,
    has_escapes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Split {
    /// The record's length, with its line end.
    Record(usize),
    /// More text is needed. It says where the quote is, if one is open.
    Incomplete(Option<usize>),
    /// The quote here never closes.
    Unclosed(usize),
    /// The quote here is followed by more of the field.
    Stray(usize),
    TooWide,
}

impl FieldSpan {
    #[inline]
    pub fn raw(self, record: &[u8]) -> &[u8] {
        &record[self.start as usize..self.end as usize]
    }

    #[inline]
    pub fn is_blank(self, record: &[u8]) -> bool {
        self.raw(record).iter().all(u8::is_ascii_whitespace)
    }
}

impl Dialect {
    #[inline]
    pub fn split(&self, bytes: &[u8], is_last: bool, fields: &mut Vec<FieldSpan>) -> Split {
        let Delimiter::Byte(byte) = self.delimiter else {
            return self.split_unusual(bytes, is_last, fields);
        };
        let past = |at| if bytes.get(at) == Some(&byte) { Ok(at + 1) } else { Err(at) };
        self.split_by(bytes, 0, is_last, fields, byte != b' ', |at| find_end(bytes, at, byte), past)
    }

    #[inline(never)]
    fn split_unusual(&self, bytes: &[u8], is_last: bool, fields: &mut Vec<FieldSpan>) -> Split {
        if self.delimiter == Delimiter::Whitespace {
            let run = |at: usize, among: &[u8], is_in: bool| {
                at + bytes[at..].iter().take_while(|it| among.contains(it) == is_in).count()
            };
            let past = |at| match run(at, b" \t", true) {
                end if end > at && !matches!(bytes.get(end), None | Some(b'\n' | b'\r')) => Ok(end),
                end => Err(end),
            };
            let (start, end) = (run(0, b" \t", true), |at| run(at, b" \t\n\r", false));
            return self.split_by(bytes, start, is_last, fields, false, end, past);
        }
        let text = self.delimiter.bytes();
        let first = text.first().copied().unwrap_or(b'\n');
        let is_at = |at: usize| !text.is_empty() && bytes[at..].starts_with(text);
        let end = |mut at| loop {
            at = find_end(bytes, at, first);
            if is_at(at) || matches!(bytes.get(at), None | Some(b'\n' | b'\r')) {
                return at;
            }
            at += 1;
        };
        let past = |at| if is_at(at) { Ok(at + text.len()) } else { Err(at) };
        self.split_by(bytes, 0, is_last, fields, first != b' ', end, past)
    }

    /// `end` finds where an unquoted field ends. From there, `past` gives the start of the next
    /// field, or else where the line should end.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "each delimiter gets a loop of its own")]
    fn split_by(
        &self,
        bytes: &[u8],
        mut at: usize,
        is_last: bool,
        fields: &mut Vec<FieldSpan>,
        has_padding: bool,
        end: impl Fn(usize) -> usize,
        past: impl Fn(usize) -> Result<usize, usize>,
    ) -> Split {
        fields.clear();
        let skip_spaces = |mut at: usize| {
            while has_padding && bytes.get(at) == Some(&b' ') {
                at += 1;
            }
            at
        };
        loop {
            let first = skip_spaces(at);
            match self.quote.filter(|quote| bytes.get(first) == Some(quote)) {
                None => {
                    let end = end(first);
                    fields.push(FieldSpan {
                        start: at as u32,
                        end: end as u32,
                        is_quoted: false,
                        has_escapes: false,
                    });
                    at = end;
                }
                Some(quote) => match self.quoted(bytes, first + 1, quote) {
                    Some(span) => {
                        fields.push(span);
                        at = skip_spaces(span.end as usize + 1);
                    }
                    None if is_last => return Split::Unclosed(first),
                    None => return Split::Incomplete(Some(first)),
                },
            }
            at = match past(at) {
                Ok(next) if fields.len() < MAX_COLUMNS => next,
                Ok(_) => return Split::TooWide,
                Err(at) => {
                    return match bytes[at..] {
                        [b'\r', b'\n', ..] => Split::Record(at + 2),
                        [b'\n', ..] | [b'\r', _, ..] => Split::Record(at + 1),
                        [] | [b'\r'] if is_last => Split::Record(bytes.len()),
                        // The window may end inside a line end or a delimiter.
                        ref rest if !is_last && rest.len() < MAX_DELIMITER_BYTES => {
                            Split::Incomplete(None)
                        }
                        _ => Split::Stray(at - 1),
                    };
                }
            };
        }
    }

    fn quoted(&self, bytes: &[u8], start: usize, quote: u8) -> Option<FieldSpan> {
        let (mut at, mut has_escapes) = (start, false);
        loop {
            at += memchr::memchr2(quote, self.escape.unwrap_or(quote), bytes.get(at..)?)?;
            if bytes[at] == quote && bytes.get(at + 1) != Some(&quote) {
                return Some(FieldSpan {
                    start: start as u32,
                    end: at as u32,
                    is_quoted: true,
                    has_escapes,
                });
            }
            (at, has_escapes) = (at + 2, true);
        }
    }

    /// The text of a field, which is in `scratch` if it had escapes.
    #[inline]
    pub fn text<'a>(
        &self,
        field: FieldSpan,
        record: &'a [u8],
        scratch: &'a mut Vec<u8>,
    ) -> &'a [u8] {
        if !field.has_escapes {
            return field.raw(record);
        }
        scratch.clear();
        let is_special = |byte: &u8| [self.quote, self.escape].contains(&Some(*byte));
        let mut bytes = field.raw(record).iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            scratch
                .push(bytes.next_if(|next| is_special(&byte) && is_special(next)).unwrap_or(byte));
        }
        scratch
    }
}

/// Where the next delimiter or line end is, looking at eight bytes at a time.
#[inline]
fn find_end(bytes: &[u8], mut at: usize, delimiter: u8) -> usize {
    const ONES: u64 = u64::MAX / 255;
    while let Some(word) = bytes[at..].first_chunk().map(|word| u64::from_le_bytes(*word)) {
        // The lowest bit set marks the first byte that is equal. Higher ones may be false.
        let equal = |byte: u8| {
            let difference = word ^ (ONES * u64::from(byte));
            difference.wrapping_sub(ONES) & !difference & (ONES << 7)
        };
        match equal(delimiter) | equal(b'\n') | equal(b'\r') {
            0 => at += 8,
            found => return at + found.trailing_zeros() as usize / 8,
        }
    }
    at + bytes[at..].iter().take_while(|byte| ![delimiter, b'\n', b'\r'].contains(byte)).count()
}
