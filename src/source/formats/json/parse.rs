//! Reading one JSON value that is whole in memory, a token at a time.
//!
//! It also takes `NaN` and `Infinity`, as Python writes them, and control characters and half
//! surrogate pairs in strings. serde_json and jiter refuse the last two, which scraped text has.

use std::borrow::Cow;

use crate::error::Error;
use crate::source::schema::MAX_DEPTH;

pub(crate) enum JsonFault {
    /// The problem, at a place in the record.
    At(usize, Cow<'static, str>),
    Other(Error),
}

pub(crate) type JsonResult<T> = Result<T, JsonFault>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Token {
    Null,
    Boolean,
    Number,
    Text,
    List,
    Object,
}

/// Reads JSON that is in no file. `read` must take exactly one value.
pub(crate) fn read_whole<'a, T: Default>(
    bytes: &'a [u8],
    read: impl FnOnce(&mut Parser<'a>) -> JsonResult<T>,
) -> Result<T, Error> {
    let mut value = T::default();
    match Parser::whole(bytes, |parser| read(parser).map(|found| value = found)) {
        Ok(()) => Ok(value),
        Err(JsonFault::At(at, problem)) => Err(Error::data(format!("{problem}, at byte {at}"))),
        Err(JsonFault::Other(error)) => Err(error),
    }
}

pub(crate) struct Parser<'a> {
    bytes: &'a [u8],
    at: usize,
    depth: usize,
}

impl<'a> Parser<'a> {
    /// Gives all of `bytes` to `read`, which must take exactly one value.
    pub fn whole(
        bytes: &'a [u8],
        read: impl FnOnce(&mut Self) -> JsonResult<()>,
    ) -> JsonResult<()> {
        let mut parser = Self { bytes, at: 0, depth: 0 };
        read(&mut parser)?;
        match parser.peek() {
            None => Ok(()),
            Some(_) => Err(parser.fault("more follows the end of the value")),
        }
    }

    #[cold]
    pub fn fault(&self, problem: impl Into<Cow<'static, str>>) -> JsonFault {
        match self.at < self.bytes.len() {
            true => JsonFault::At(self.at, problem.into()),
            false => {
                JsonFault::At(self.bytes.trim_ascii_end().len(), "the value is cut short".into())
            }
        }
    }

    /// All that it was given.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// As [`bytes`](Self::bytes), for a caller that parses them by itself.
    pub fn take_all(&mut self) -> &'a [u8] {
        self.at = self.bytes.len();
        self.bytes
    }

    pub fn position(&self) -> usize {
        self.at
    }

    #[inline]
    fn peek(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\n' | b'\r' | b'\t') = self.bytes.get(self.at) {
            self.at += 1;
        }
        self.bytes.get(self.at).copied()
    }

    #[inline]
    fn take(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    /// What the next value is.
    #[inline]
    pub fn token(&mut self) -> JsonResult<Token> {
        Ok(match self.peek() {
            Some(b'"') => Token::Text,
            Some(b'0'..=b'9' | b'-' | b'N' | b'I') => Token::Number,
            Some(b'{') => Token::Object,
            Some(b'[') => Token::List,
            Some(b't' | b'f') => Token::Boolean,
            Some(b'n') => Token::Null,
            Some(b'\'') => return Err(self.fault("JSON needs double quotes, not single ones")),
            Some(b'/' | b'#') => return Err(self.fault("JSON has no comments")),
            Some(b'`') => return Err(self.fault("a Markdown code fence is not JSON; remove it")),
            Some(b']' | b'}' | b',') => {
                return Err(self.fault("a value is missing, or a comma is one too many"));
            }
            _ => return Err(self.fault("this is not a JSON value")),
        })
    }

    /// The spelling of a number, `true`, `false` or `null`.
    #[inline]
    pub fn word(&mut self) -> JsonResult<&'a [u8]> {
        let rest = &self.bytes[self.at..];
        let is_part =
            |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.');
        let word = &rest[..rest.iter().take_while(is_part).count()];
        if !is_number(word)
            && !matches!(word, b"true" | b"false" | b"null" | b"NaN" | b"Infinity" | b"-Infinity")
        {
            return Err(
                self.fault(format!("{} is not a JSON value", crate::source::text::shown(word)))
            );
        }
        self.at += word.len();
        Ok(word)
    }

    /// A string as it is written, and whether it has escapes.
    #[inline]
    fn raw_text(&mut self) -> JsonResult<(&'a [u8], bool)> {
        let (start, mut has_escapes) = (self.at + 1, false);
        self.at = start;
        while let Some(found) =
            self.bytes.get(self.at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest))
        {
            self.at += found + 1;
            if self.bytes[self.at - 1] == b'"' {
                return Ok((&self.bytes[start..self.at - 1], has_escapes));
            }
            (self.at, has_escapes) = (self.at + 1, true);
        }
        self.at = self.bytes.len();
        Err(self.fault(""))
    }

    #[inline]
    pub fn text(&mut self) -> JsonResult<Cow<'a, [u8]>> {
        let start = self.at;
        match self.raw_text()? {
            (raw, false) => Ok(raw.into()),
            (raw, true) => unescape(raw)
                .map(Cow::Owned)
                .ok_or(JsonFault::At(start, "a string has a wrong escape".into())),
        }
    }

    pub fn items(&mut self, mut item: impl FnMut(&mut Self) -> JsonResult<()>) -> JsonResult<()> {
        self.nested(b']', |parser| item(parser))
    }

    pub fn members(
        &mut self,
        mut member: impl FnMut(&mut Self, &[u8]) -> JsonResult<()>,
    ) -> JsonResult<()> {
        self.nested(b'}', |parser| {
            match parser.peek() {
                Some(b'"') => {}
                Some(b'}') => return Err(parser.fault("a comma is one too many")),
                Some(b'/' | b'#') => return Err(parser.fault("JSON has no comments")),
                _ => return Err(parser.fault("a key must be in double quotes")),
            }
            let key = parser.text()?;
            if !parser.take(b':') {
                return Err(parser.fault("a colon must follow the key"));
            }
            member(parser, &key)
        })
    }

    #[inline]
    fn nested(
        &mut self,
        close: u8,
        mut each: impl FnMut(&mut Self) -> JsonResult<()>,
    ) -> JsonResult<()> {
        if self.depth == MAX_DEPTH {
            return Err(self.fault(format!("values are nested over {MAX_DEPTH} deep")));
        }
        (self.at, self.depth) = (self.at + 1, self.depth + 1);
        if !self.take(close) {
            each(self)?;
            while self.take(b',') {
                each(self)?;
            }
            if !self.take(close) {
                return Err(self.fault(format!("a comma or {} is missing", close as char)));
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// Passes over a value, and gives its JSON.
    pub fn skip(&mut self) -> JsonResult<&'a [u8]> {
        let (token, start) = (self.token()?, self.at);
        match token {
            Token::Text => self.raw_text().map(drop),
            Token::List => self.items(|parser| parser.skip().map(drop)),
            Token::Object => self.members(|parser, _| parser.skip().map(drop)),
            _ => self.word().map(drop),
        }?;
        Ok(&self.bytes[start..self.at])
    }
}

#[inline]
fn is_number(word: &[u8]) -> bool {
    fn digits(rest: &[u8]) -> Option<&[u8]> {
        let count = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &rest[count..])
    }
    let rest = match word.strip_prefix(b"-").unwrap_or(word) {
        [b'0', rest @ ..] => Some(rest),
        whole => digits(whole),
    };
    let rest = rest.and_then(|rest| rest.strip_prefix(b".").map_or(Some(rest), digits));
    match rest {
        Some([b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..]) => {
            digits(exponent)
        }
        rest => rest,
    }
    .is_some_and(<[u8]>::is_empty)
}

/// Half of a surrogate pair is no character, and becomes U+FFFD.
fn unescape(mut raw: &[u8]) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(raw.len());
    let mut units = Vec::new();
    while let Some(backslash) = memchr::memchr(b'\\', raw) {
        text.extend_from_slice(raw.split_off(..backslash)?);
        while let Some(rest) = raw.strip_prefix(b"\\u") {
            let mut hex = rest.get(..4)?.iter().map(|&digit| (digit as char).to_digit(16));
            units.push(hex.try_fold(0, |unit, digit| Some(unit * 16 + digit? as u16))?);
            raw = &rest[4..];
        }
        if units.is_empty() {
            let place = b"\"\\/bfnrt".iter().position(|escape| raw.get(1) == Some(escape))?;
            text.push(b"\"\\/\x08\x0c\n\r\t"[place]);
            raw = &raw[2..];
        }
        for decoded in char::decode_utf16(units.drain(..)) {
            let decoded = decoded.unwrap_or(char::REPLACEMENT_CHARACTER);
            text.extend_from_slice(decoded.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }
    text.extend_from_slice(raw);
    Some(text)
}
