//! A file as it was listed, and reads that fail once it has changed.

use std::fmt::{self, Display};
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;

use super::FileStamp;
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::work::Work;

/// The folder that a path starts from. Each of the three texts is empty or ends with `/`.
pub(super) struct Root {
    /// The absolute path.
    pub location: String,
    /// As the spec spells it.
    pub spelled: String,
    /// What sets it apart from the roots of the table's other paths.
    pub branch: String,
}

pub(super) struct SourceFile {
    pub root: Arc<Root>,
    /// The path below the root.
    pub name: Box<str>,
    pub bytes: u64,
    pub version: Box<str>,
}

pub(super) type Files = [Arc<SourceFile>];

impl SourceFile {
    pub fn location(&self) -> String {
        format!("{}{}", self.root.location, self.name)
    }

    /// The path below the folder that holds all of the table's files.
    pub fn table_name(&self) -> String {
        format!("{}{}", self.root.branch, self.name)
    }

    pub fn stamp(&self) -> FileStamp {
        FileStamp {
            location: self.location(),
            name: self.table_name(),
            bytes: self.bytes,
            version: self.version.to_string(),
        }
    }

    pub fn open(self: &Arc<Self>, work: &Work) -> Result<Arc<Handle>> {
        let local = File::open(self.location()).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => self.changed(),
            _ => Error::io(format_args!("open {self}"), cause),
        })?;
        let handle = Handle { file: Arc::clone(self), work: work.clone(), local };
        handle.check_unchanged()?;
        Ok(Arc::new(handle))
    }

    pub fn changed(&self) -> Error {
        Error::data(format!("{self} was changed or removed after it was listed"))
            .with_help("run again once nothing is writing to it")
    }

    pub fn damaged(&self, cause: impl Display) -> Error {
        Error::data(format!("{self} is damaged or cut short: {cause}"))
    }

    /// Runs a decoder of another crate, some of which panic on damaged input.
    pub fn decode<T, E: Display>(&self, decoder: impl FnOnce() -> Result<T, E>) -> Result<T> {
        match catch_unwind(AssertUnwindSafe(decoder)) {
            Ok(result) => result.map_err(|cause| self.damaged(cause)),
            Err(_) => Err(self.damaged("its contents contradict each other")),
        }
    }
}

impl Display for SourceFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.root.spelled, self.name)
    }
}

/// The time of the last change to the inode cannot be set back, as that of the contents can.
pub(super) fn local_version(metadata: &Metadata) -> Box<str> {
    let (modified, changed) = (metadata.mtime(), metadata.ctime());
    format!("{modified}{:09}-{changed}{:09}", metadata.mtime_nsec(), metadata.ctime_nsec()).into()
}

/// An open file.
pub(super) struct Handle {
    pub file: Arc<SourceFile>,
    pub work: Work,
    local: File,
}

impl Handle {
    pub fn reserve(&self, bytes: usize, what: impl Display) -> Result<Reservation> {
        self.work.pool.reserve(Kind::Readers, bytes, format_args!("{what} of {}", self.file))
    }

    /// The bytes of `range`, which count in the pool for as long as they live.
    pub fn read(&self, range: Range<u64>, what: impl Display) -> Result<Bytes> {
        self.check_range(&range)?;
        let len = (range.end - range.start) as usize;
        let reservation = self.reserve(len, what)?;
        let mut bytes = vec![0; len];
        self.read_into(range.start, &mut bytes)?;
        Ok(counted(bytes.into(), reservation))
    }

    fn check_range(&self, range: &Range<u64>) -> Result<()> {
        if range.start > range.end || range.end > self.file.bytes {
            return Err(self.file.damaged("it points to data beyond its end"));
        }
        self.work.check()
    }

    fn read_into(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let read = self.local.read_exact_at(bytes, offset);
        self.check_unchanged()?;
        read.map_err(|cause| Error::io(format_args!("read {}", self.file), cause))
    }

    fn check_unchanged(&self) -> Result<()> {
        let now = self.local.metadata();
        let now = now.map_err(|cause| Error::io(format_args!("read {}", self.file), cause))?;
        if now.len() != self.file.bytes || local_version(&now) != self.file.version {
            return Err(self.file.changed());
        }
        Ok(())
    }
}

/// Ties a reservation to the life of `bytes` and of every slice of them.
pub(super) fn counted(bytes: Bytes, reservation: Reservation) -> Bytes {
    struct Counted {
        bytes: Bytes,
        _reservation: Reservation,
    }
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Bytes::from_owner(Counted { bytes, _reservation: reservation })
}

/// A range of a file that is read mostly from front to back.
pub(super) struct Stretch {
    pub handle: Arc<Handle>,
    position: u64,
}

impl Stretch {
    /// `sharers` is how many stretches of the file are read side by side.
    pub fn new(handle: &Arc<Handle>, range: Range<u64>, _sharers: usize) -> Self {
        Self { handle: Arc::clone(handle), position: range.start }
    }

    /// As [`Handle::read`].
    pub fn read(&mut self, range: Range<u64>, what: impl Display) -> Result<Bytes> {
        self.handle.read(range, what)
    }
}

/// Reads on from the start of the range, and past its end if asked to.
impl io::Read for Stretch {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let left = self.handle.file.bytes.saturating_sub(self.position);
        let len = left.min(bytes.len() as u64) as usize;
        self.handle.work.check().map_err(io::Error::other)?;
        self.handle.read_into(self.position, &mut bytes[..len]).map_err(io::Error::other)?;
        self.position += len as u64;
        Ok(len)
    }
}
