//! What the text formats share: a moving window on a file's text, and errors that name a line.

mod coding;

use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use super::file::{Handle, SourceFile};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{KIB, MIB, Reservation};
use crate::rows::CHUNK_BYTES;
use crate::task::CancelToken;
pub(super) use coding::{Coding, Overrides, failure};

const WINDOW_BYTES: usize = 256 * KIB;
/// The longest line, record or JSON value.
const MAX_RECORD_BYTES: usize = 1024 * MIB;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A window on the text. It grows until it holds a whole record.
pub(super) struct TextInput {
    pub handle: Arc<Handle>,
    pub coding: Coding,
    /// The cure for a record that is too long, other than more memory.
    pub advice: Option<&'static str>,
    reader: Box<dyn Read + Send>,
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// The position in the text of the buffer's first byte.
    offset: u64,
    is_last: bool,
    reservation: Reservation,
    _decompression: Reservation,
}

impl TextInput {
    /// Starts at `range.start`. Reading may go on past `range.end`, to finish a record.
    pub fn open(handle: &Arc<Handle>, coding: Coding, range: Range<u64>) -> Result<Self> {
        let stored = if coding.can_seek() { range.clone() } else { 0..u64::MAX };
        let likely =
            coding.text_bytes(stored.end.min(handle.file.bytes).saturating_sub(stored.start));
        let len = (likely as usize).saturating_add(4 * KIB).min(WINDOW_BYTES);
        let (reader, decompression) = coding.reader(handle, stored.clone())?;
        let mut input = Self {
            handle: Arc::clone(handle),
            coding,
            advice: None,
            reader,
            reservation: handle.reserve(len, "the text")?,
            buffer: vec![0; len],
            unread: 0..0,
            offset: stored.start,
            is_last: false,
            _decompression: decompression,
        };
        input.fill()?;
        if stored.start == 0 && input.bytes().starts_with(BYTE_ORDER_MARK) {
            input.consume(BYTE_ORDER_MARK.len());
        }
        while input.position() < range.start && (!input.bytes().is_empty() || input.fill()?) {
            input.consume(input.bytes().len().min((range.start - input.position()) as usize));
        }
        Ok(input)
    }

    /// Starts at the first line that begins at `range.start` or later.
    pub fn open_at_line(
        handle: &Arc<Handle>,
        coding: Coding,
        range: Range<u64>,
        ends_at_return: bool,
    ) -> Result<Self> {
        let mut input = Self::open(handle, coding, range.start.saturating_sub(1)..range.end)?;
        let other_end = if ends_at_return { b'\r' } else { b'\n' };
        if range.start == 0 {
            return Ok(input);
        }
        loop {
            let bytes = input.bytes();
            match memchr::memchr2(b'\n', other_end, bytes) {
                Some(end) if end + 1 < bytes.len() || input.is_last => {
                    input.consume(end + 1 + usize::from(bytes[end..].starts_with(b"\r\n")));
                    break;
                }
                end => input.consume(end.unwrap_or(bytes.len())),
            }
            // A line that runs through the whole range belongs to the range before.
            if input.position() >= range.end || (!input.fill()? && input.bytes().is_empty()) {
                break;
            }
        }
        Ok(input)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.unread.start += len;
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.offset + self.unread.start as u64
    }

    /// Whether [`bytes`](Self::bytes) reach the end of the text.
    #[inline]
    pub fn is_last(&self) -> bool {
        self.is_last
    }

    /// Reads more, and says whether there was any.
    pub fn fill(&mut self) -> Result<bool> {
        self.handle.cancel.check()?;
        if self.is_last {
            return Ok(false);
        }
        let kept = self.unread.len();
        self.buffer.copy_within(self.unread.clone(), 0);
        self.offset += self.unread.start as u64;
        self.unread = 0..kept;
        if kept > self.buffer.len() / 4 * 3 {
            self.grow()?;
        }
        while self.unread.end < self.buffer.len() && !self.is_last {
            let read = self.reader.read(&mut self.buffer[self.unread.end..]);
            let read = read.map_err(|cause| failure(&self.handle, cause))?;
            self.unread.end += read;
            self.is_last = read == 0;
        }
        self.coding.check(self.bytes(), &self.handle.file)?;
        Ok(self.unread.end > kept)
    }

    fn grow(&mut self) -> Result<()> {
        if self.unread.len() >= MAX_RECORD_BYTES {
            let error = self.error(self.position(), "a record is over 1 GiB long");
            return Err(error.with_help(self.advice.unwrap_or("check the file's format")));
        }
        let len = (self.buffer.len() / 2 * 3).min(MAX_RECORD_BYTES);
        // A record that outgrows a batch is also copied into an array.
        let held = if len > CHUNK_BYTES { 2 * len } else { len };
        let what = format_args!("the record at byte {} of {}", self.offset, self.handle.file);
        self.reservation.resize(held, what).map_err(|error| long_record(error, self.advice))?;
        self.buffer.reserve_exact(len - self.buffer.len());
        self.buffer.resize(len, 0);
        Ok(())
    }

    /// The length of the next line with its `end`, once all of it is in the window.
    pub fn next_line(&mut self, end: u8) -> Result<Option<usize>> {
        loop {
            match memchr::memchr(end, self.bytes()) {
                Some(at) => return Ok(Some(at + 1)),
                None if self.is_last => return Ok(Some(self.unread.len()).filter(|&len| len > 0)),
                None => self.fill().map(drop)?,
            }
        }
    }

    /// For a file that is ASCII up to the window.
    pub fn guess_coding(&self) -> Coding {
        self.coding.guess(self.bytes(), self.is_last, &self.handle.file)
    }

    /// Lines are counted only now, by reading the file again, so partitions need not know theirs.
    pub fn error(&self, position: u64, problem: impl Display) -> Error {
        match line_at(&self.handle, self.coding, position) {
            Ok(line) => Error::data(format!("{}, line {line}: {problem}", self.handle.file)),
            Err(error) => error,
        }
    }
}

/// A record's length is not known until it is read, so no limit can be named that would do.
pub(super) fn long_record(error: Error, advice: Option<&str>) -> Error {
    const CURE: &str = "raise the limit: --memory needs about ten times the length of a record";
    match (error.kind(), advice) {
        (ErrorKind::Memory, Some(advice)) => error.with_help(format!("{advice}, or {CURE}")),
        (ErrorKind::Memory, None) => error.with_help(CURE),
        _ => error,
    }
}

pub(super) fn line_at(handle: &Arc<Handle>, coding: Coding, position: u64) -> Result<u64> {
    let mut input = TextInput::open(handle, coding, 0..position)?;
    let (mut line, mut follows_return) = (1, false);
    while input.position() < position && (!input.bytes().is_empty() || input.fill()?) {
        let bytes =
            &input.bytes()[..input.bytes().len().min((position - input.position()) as usize)];
        let ends = memchr::memchr2_iter(b'\n', b'\r', bytes).filter(|&at| {
            bytes[at] == b'\r' || !at.checked_sub(1).map_or(follows_return, |it| bytes[it] == b'\r')
        });
        line += ends.count() as u64;
        follows_return = bytes.ends_with(b"\r");
        input.consume(bytes.len());
    }
    Ok(line)
}

/// A value for a message: quoted, and cut if it is long.
pub(super) fn shown(value: &[u8]) -> String {
    const MOST: usize = 60;
    let more = if value.len() > MOST { "…" } else { "" };
    format!(
        "\"{}{more}\"",
        String::from_utf8_lossy(&value[..value.len().min(MOST)]).replace('\n', "\\n")
    )
}

/// The start of a file's text, long enough to hold a few lines.
pub(super) struct Sample(pub TextInput);

impl Sample {
    pub fn take(
        file: &Arc<SourceFile>,
        overrides: Overrides,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let handle = file.open(cancel)?;
        let input = Self::read(&handle, Coding::detect(&handle, overrides)?)?.0;
        let start = &input.bytes()[..input.bytes().len().min(4 * KIB)];
        let controls = start.iter().filter(|byte| matches!(byte, 0 | 2..=8 | 14..=26)).count();
        if controls > 4 + start.len() / 25 && overrides.encoding.is_none() {
            return Err(Error::data(format!("{file} is not text, Parquet, Arrow or .npy"))
                .with_help(
                    "read_files(path) gives the bytes of any file; for text, name its encoding",
                ));
        }
        if overrides.encoding.is_some() || input.coding.encoding != encoding_rs::UTF_8 {
            return Ok(Self(input));
        }
        match input.guess_coding() {
            same if same == input.coding => Ok(Self(input)),
            other => {
                drop(input);
                Self::read(&handle, other)
            }
        }
    }

    pub fn read(handle: &Arc<Handle>, coding: Coding) -> Result<Self> {
        const LINES: usize = 8;
        const MOST_BYTES: usize = 2 * MIB;
        let mut input = TextInput::open(handle, coding, 0..WINDOW_BYTES as u64)?;
        while memchr::memchr2_iter(b'\n', b'\r', input.bytes()).nth(LINES).is_none()
            && input.bytes().len() < MOST_BYTES
            && input.fill()?
        {}
        Ok(Self(input))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The whole lines in it.
    pub fn lines(&self) -> &[u8] {
        let bytes = self.bytes();
        let end = memchr::memrchr2(b'\n', b'\r', bytes).map_or(0, |end| end + 1);
        if self.0.is_last { bytes } else { &bytes[..end] }
    }
}

/// Notes on files that differ, each with the first file that it holds for and how many it does.
pub(super) fn tally<'a>(notes: impl Iterator<Item = (String, &'a SourceFile)>) -> Vec<String> {
    const MOST: usize = 8;
    let mut kinds: Vec<(String, &SourceFile, usize)> = Vec::new();
    for (note, file) in notes {
        match kinds.iter().position(|kind| kind.0 == note) {
            Some(place) => kinds[place].2 += 1,
            None if kinds.len() < MOST => kinds.push((note, file, 1)),
            None => {}
        }
    }
    let is_alone = kinds.len() == 1;
    let line = |(note, file, count)| match count {
        _ if is_alone => note,
        1 => format!("{note}: {file}"),
        _ => format!("{note}: {file} and {} more", count - 1),
    };
    kinds.into_iter().map(line).collect()
}
