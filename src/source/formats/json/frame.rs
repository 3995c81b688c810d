//! Finding the records of a JSON file, holding only one at a time.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::parse::{JsonFault, JsonResult, Parser};
use crate::error::{Error, Result};
use crate::source::file::Handle;
use crate::source::text::{Coding, Sample, TextInput, shown};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Form {
    /// A value on each line.
    Lines,
    /// Values one after another, laid out in any way. One document is one row.
    Values,
    /// The items of one array, or the members of one object, at the top or at a path.
    Array,
}

impl Form {
    pub fn detect(sample: &Sample, is_named_lines: bool) -> Self {
        let text = sample.bytes().trim_ascii_start();
        let mut lines = sample.lines().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let first = lines.find(|line| !line.is_empty());
        let is_one_value = |line: &[u8]| {
            Scanner::default().find_end(line).unwrap_or(0) == line.len()
                || !b"[{\"".contains(&line[0])
        };
        let is_followed = first.is_some_and(|first| !text[first.len()..].trim_ascii().is_empty());
        match first {
            Some(first) if is_one_value(first) && (is_followed || is_named_lines) => Self::Lines,
            None if is_named_lines => Self::Lines,
            _ if text.starts_with(b"[") => Self::Array,
            _ => Self::Values,
        }
    }
}

/// Follows brackets and strings across reads, to find where a value ends.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Scanner {
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < bytes.len() {
            if std::mem::take(&mut self.is_escaped) {
                at += 1;
                continue;
            }
            if self.in_string {
                at += memchr::memchr2(b'"', b'\\', &bytes[at..])?;
            }
            match bytes[at] {
                b'\\' if self.in_string => self.is_escaped = true,
                b'"' if self.in_string && self.depth == 0 => return Some(at + 1),
                b'"' => self.in_string = !self.in_string,
                b'[' | b'{' => self.depth += 1,
                b']' | b'}' if self.depth == 1 => return Some(at + 1),
                b']' | b'}' | b',' | b':' | b' ' | b'\n' | b'\r' | b'\t' if self.depth == 0 => {
                    return Some(at);
                }
                b']' | b'}' => self.depth -= 1,
                _ => {}
            }
            at += 1;
        }
        None
    }
}

pub(super) struct JsonRecords {
    pub input: TextInput,
    form: Form,
    end: u64,
    /// For an array or object of records: its closing bracket, and how deep it lies.
    inside: Option<(u8, usize)>,
    is_first: bool,
}

impl JsonRecords {
    pub fn open(
        handle: &Arc<Handle>,
        coding: Coding,
        form: Form,
        path: &[String],
        range: Range<u64>,
    ) -> Result<Self> {
        let mut input = TextInput::open_at_line(handle, coding, range.clone(), false)?;
        input.advice = Some(
            "have read_json stream the array that holds the rows, as in records => 'data.items'",
        );
        let mut records = Self { input, form, end: range.end, inside: None, is_first: true };
        if form == Form::Array && records.peek()?.is_some() {
            path.iter().try_for_each(|key| records.descend(key))?;
            let close = match records.peek()? {
                Some(b'[') => b']',
                Some(b'{') => b'}',
                _ => return Err(records.error("the records are neither an array nor an object")),
            };
            records.input.consume(1);
            records.inside = Some((close, path.len()));
        }
        Ok(records)
    }

    /// Gives the next record to `read`. False at the end.
    pub fn next(&mut self, read: impl FnOnce(&mut Parser) -> JsonResult<()>) -> Result<bool> {
        let mut key = None;
        let len = match (self.form, self.inside) {
            (Form::Lines, _) => loop {
                let has_more = self.input.position() < self.end;
                match if has_more { self.input.next_line(b'\n')? } else { None } {
                    Some(len) if self.input.bytes()[..len].trim_ascii_start().is_empty() => {
                        self.input.consume(len)
                    }
                    Some(len) => break len,
                    None => return Ok(false),
                }
            },
            (_, Some((close, depth))) => {
                if !self.has_next(close)? {
                    return self.finish(depth).map(|()| false);
                }
                key = (close == b'}').then(|| self.key()).transpose()?;
                self.hold_value()?
            }
            (Form::Values, _) if self.peek()?.is_some() => self.hold_value()?,
            _ => return Ok(false),
        };
        let record = &self.input.bytes()[..len];
        let parsed = match &key {
            None => Parser::whole(record, read),
            Some(key) => Parser::whole(
                &[b"{\"key\":", &key[..], b",\"value\":", record, b"}"].concat(),
                read,
            ),
        };
        match parsed {
            Ok(()) => self.input.consume(len),
            Err(JsonFault::Other(error)) => return Err(error),
            Err(JsonFault::At(at, problem)) => {
                let added = key.map_or(0, |key| key.len() + "{\"key\":,\"value\":".len());
                let at = at.saturating_sub(added).min(len);
                let error = self.input.error(self.input.position() + at as u64, &problem);
                let is_spread =
                    problem.ends_with("cut short") || problem.starts_with("more follows");
                return Err(match self.form == Form::Lines && is_spread {
                    true => error.with_help(
                        "if values are not one to a line, give read_json format => 'values'",
                    ),
                    false => error,
                });
            }
        }
        Ok(true)
    }

    fn error(&self, problem: impl std::fmt::Display) -> Error {
        self.input.error(self.input.position(), problem)
    }

    /// The next byte that is not a space.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let bytes = self.input.bytes();
            self.input.consume(bytes.len() - bytes.trim_ascii_start().len());
            if !self.input.bytes().is_empty() || !self.input.fill()? {
                return Ok(self.input.bytes().first().copied());
            }
        }
    }

    /// Takes the comma before the next item, or the closing bracket.
    fn has_next(&mut self, close: u8) -> Result<bool> {
        let is_first = std::mem::take(&mut self.is_first);
        match self.peek()? {
            None => return Err(self.error("the file is cut short")),
            Some(byte) if byte == close || (byte == b',' && !is_first) => {
                self.input.consume(1);
                return Ok(byte != close);
            }
            Some(_) if is_first => return Ok(true),
            Some(_) => {}
        }
        Err(self.error(format_args!("a comma or {} is missing", close as char)))
    }

    /// The length of the next value, once all of it is in the window.
    fn hold_value(&mut self) -> Result<usize> {
        self.peek()?;
        let (mut scanner, mut scanned) = (Scanner::default(), 0);
        loop {
            if let Some(end) = scanner.find_end(&self.input.bytes()[scanned..]) {
                // A stray bracket or comma is handed to the parser, which says what is wrong.
                return Ok((scanned + end).max(1));
            }
            scanned = self.input.bytes().len();
            if !self.input.fill()? {
                return Ok(scanned);
            }
        }
    }

    /// Passes over a value, or the rest of `depth` values, however large.
    fn pass(&mut self, depth: usize) -> Result<()> {
        self.peek()?;
        let mut scanner = Scanner { depth, ..Scanner::default() };
        loop {
            let end = scanner.find_end(self.input.bytes());
            self.input.consume(end.unwrap_or(self.input.bytes().len()));
            if end.is_some() {
                return Ok(());
            } else if !self.input.fill()? {
                return Err(self.error("the file is cut short"));
            }
        }
    }

    /// Takes a key and its colon, and gives the key's JSON.
    fn key(&mut self) -> Result<Vec<u8>> {
        let len = self.hold_value()?;
        let key = self.input.bytes()[..len].to_vec();
        self.input.consume(len);
        if !key.starts_with(b"\"") || self.peek()? != Some(b':') {
            return Err(self.error("a key in double quotes and a colon are missing"));
        }
        self.input.consume(1);
        Ok(key)
    }

    /// Moves to the value of `wanted` in the object that comes next.
    fn descend(&mut self, wanted: &str) -> Result<()> {
        let mut others = Vec::new();
        if self.peek()? == Some(b'{') {
            self.input.consume(1);
            while self.has_next(b'}')? {
                let key = self.key()?;
                let name = serde_json::from_slice(&key).unwrap_or_else(|_| shown(&key));
                if name == wanted {
                    self.is_first = true;
                    return Ok(());
                }
                others.extend((others.len() < 100).then_some(name));
                self.pass(0)?;
            }
        }
        let file = &self.input.handle.file;
        Err(Error::spec(format!("records names \"{wanted}\", but {file} has no such key there"))
            .suggest(wanted, others))
    }

    /// Checks that the document ends properly after its records.
    fn finish(&mut self, depth: usize) -> Result<()> {
        self.inside = None;
        if depth > 0 {
            self.pass(depth)?;
        }
        match self.peek()? {
            None => Ok(()),
            Some(_) => Err(self
                .error("more follows the end of the document")
                .with_help("to take each value as a row, give read_json format => 'values'")),
        }
    }
}
