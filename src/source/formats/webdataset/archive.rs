//! The members of a tar file, one after another. Nothing is ever unpacked to a path.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, MIB, Reservation};
use crate::source::compression::Compression;
use crate::source::file::{Handle, RangeReader};
use crate::source::text::failure;

const BLOCK_BYTES: u64 = 512;
/// A member's header, with its long name and its PAX records.
const MOST_HEADER_BYTES: u64 = MIB as u64;
const BUFFER_BYTES: usize = 16 * KIB;

pub(super) struct TarReader {
    pub handle: Arc<Handle>,
    input: TarInput,
    /// In the unpacked archive.
    position: u64,
    /// Where the header of the next member starts.
    next: u64,
    _memory: Reservation,
}

enum TarInput {
    Plain(BufReader<RangeReader>),
    Packed(Box<dyn Read + Send>),
}

pub(super) struct TarMember {
    /// Where its first header starts.
    pub start: u64,
    pub name: String,
    pub bytes: u64,
}

impl Read for TarInput {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(input) => input.read(bytes),
            Self::Packed(input) => input.read(bytes),
        }
    }
}

impl TarReader {
    /// A header starts at `range.start`. Reading may go on past `range.end`.
    pub fn open(handle: Arc<Handle>, compression: Compression, range: Range<u64>) -> Result<Self> {
        let _memory = handle.reserve(compression.held_bytes() + BUFFER_BYTES, "the archive")?;
        let (start, stored) = (range.start, RangeReader::new(&handle, range, 1));
        let input = match compression {
            Compression::None => TarInput::Plain(BufReader::with_capacity(BUFFER_BYTES, stored)),
            packed => TarInput::Packed(packed.unpack(stored).map_err(|it| failure(&handle, it))?),
        };
        Ok(Self { handle, input, position: start, next: start, _memory })
    }

    /// The next regular file, whose bytes [`contents`](Self::contents) then gives.
    pub fn next_member(&mut self) -> Result<Option<TarMember>> {
        let mut has_ended = false;
        loop {
            self.pass_rest()?;
            let (start, mut header) = (self.position, (&mut self.input).take(MOST_HEADER_BYTES));
            let mut archive = tar::Archive::new(&mut header);
            // Archives that were joined with `cat` have an end in their middle.
            archive.set_ignore_zeros(true);
            let entry = archive.entries().and_then(|mut entries| entries.next().transpose());
            let entry = entry.map_err(|cause| failure(&self.handle, cause))?;
            let entry =
                entry.map(|it| (it.path_bytes().into_owned(), it.size(), it.header().entry_type()));
            self.position += MOST_HEADER_BYTES - header.limit();
            self.next = self.position;
            let file = &self.handle.file;
            let Some((name, bytes, kind)) = entry else {
                match self.position > start {
                    true => has_ended = true,
                    false if has_ended => return Ok(None),
                    false => return Err(file.damaged("it lacks the mark that ends a tar file")),
                }
                continue;
            };
            has_ended = false;
            self.next =
                self.position.saturating_add(bytes.min(1 << 62).next_multiple_of(BLOCK_BYTES));
            let name =
                String::from_utf8(name).map_err(|_| file.damaged("a name in it is not UTF-8"))?;
            if kind.is_gnu_sparse() {
                return Err(Error::data(format!("{name} in {file} is a sparse file"))
                    .with_help("write the archive without --sparse"));
            } else if kind.is_file() || kind.is_contiguous() {
                return Ok(Some(TarMember { start, name, bytes }));
            }
        }
    }

    /// Refuses a member that does not fit before it is read.
    pub fn contents(&mut self, member: &TarMember) -> Result<(Vec<u8>, Reservation)> {
        let (file, len) = (&self.handle.file, member.bytes as usize);
        let mut memory = file.pool().nothing(Kind::Readers);
        memory.cover_value(len, 2, format_args!("{} in {file}", member.name))?;
        let mut bytes = vec![0; len];
        self.input.read_exact(&mut bytes).map_err(|cause| failure(&self.handle, cause))?;
        self.position += member.bytes;
        Ok((bytes, memory))
    }

    fn pass_rest(&mut self) -> Result<()> {
        let rest = self.next - self.position;
        let passed = match &mut self.input {
            TarInput::Plain(_) if self.next > self.handle.file.bytes => Ok(0),
            TarInput::Plain(input) => input.seek_relative(rest as i64).map(|()| rest),
            TarInput::Packed(input) => io::copy(&mut input.take(rest), &mut io::sink()),
        };
        if passed.map_err(|cause| failure(&self.handle, cause))? < rest {
            return Err(self.handle.file.damaged("it ends within a member"));
        }
        self.position = self.next;
        Ok(())
    }
}
