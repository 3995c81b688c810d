//! Splitting a record into fields. Anything that is not plainly one reading is reported.

use crate::source::schema::MAX_COLUMNS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Dialect {
    /// `None` makes each line one field.
    pub delimiter: Option<u8>,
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
    pub fn split(self, bytes: &[u8], is_last: bool, fields: &mut Vec<FieldSpan>) -> Split {
        fields.clear();
        let delimiter = self.delimiter.unwrap_or(b'\n');
        let skip_spaces = |mut at: usize| {
            while delimiter != b' ' && bytes.get(at) == Some(&b' ') {
                at += 1;
            }
            at
        };
        let mut at = 0;
        loop {
            let first = skip_spaces(at);
            match self.quote.filter(|quote| bytes.get(first) == Some(quote)) {
                None => {
                    let end = find_end(bytes, first, delimiter);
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
            match bytes.get(at) {
                Some(b'\n') => return Split::Record(at + 1),
                Some(&byte) if byte == delimiter && fields.len() < MAX_COLUMNS => at += 1,
                Some(&byte) if byte == delimiter => return Split::TooWide,
                Some(b'\r') if at + 1 < bytes.len() || is_last => {
                    return Split::Record(at + 1 + usize::from(bytes.get(at + 1) == Some(&b'\n')));
                }
                None if is_last => return Split::Record(at),
                None | Some(b'\r') => return Split::Incomplete(None),
                Some(_) => return Split::Stray(at - 1),
            }
        }
    }

    fn quoted(self, bytes: &[u8], start: usize, quote: u8) -> Option<FieldSpan> {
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
        self,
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
