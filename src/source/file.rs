//! A file as it was listed, and reads that fail once it has changed.

use std::collections::VecDeque;
use std::fmt::{self, Debug, Display};
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::choice::FileChoice;
use super::inspections::{Inspection, Inspections};
use crate::error::{Error, Result};
use crate::memory::{Kind, MIB, Pool, Reservation};
use crate::monitor::Monitor;
use crate::store::{Blocks, ObjectReader, ObjectVersion, RemoteFile, SmallFile, changed};
use crate::task::{CancelToken, TaskContext, Threads};

/// What the files of one loader are read with.
#[derive(Clone)]
pub(crate) struct SourceContext {
    pub pool: Arc<Pool>,
    pub monitor: Monitor,
    /// The stored bytes that one thread reads in a row.
    pub partition_bytes: usize,
    pub choice: FileChoice,
    pub inspections: Inspections,
}

impl SourceContext {
    /// For all the files that a path names.
    pub fn of(context: &TaskContext) -> Self {
        let (pool, monitor) = (Arc::clone(&context.pool), context.monitor.clone());
        let (choice, inspections) = Default::default();
        Self { pool, monitor, partition_bytes: context.tuning.partition_bytes, choice, inspections }
    }
}

/// The folder that a path starts from. Each text is empty or ends with `/`.
pub(super) struct Root {
    /// The absolute path, or the URL.
    pub location: String,
    /// As the spec spells it.
    pub spelled: String,
    /// What sets it apart from the roots of the table's other paths.
    pub branch: String,
    pub store: Option<Arc<ObjectReader>>,
    /// Where it is in the store.
    pub key: String,
    pub context: SourceContext,
}

pub(super) struct SourceFile {
    pub root: Arc<Root>,
    /// The path below the root.
    pub name: Box<str>,
    pub bytes: u64,
    pub version: Box<str>,
    /// In microseconds.
    pub modified: i64,
    pub inode: Option<Inode>,
}

pub(super) type Files = [Arc<SourceFile>];

/// The files that a resumed run began with, or those of a sample.
pub(super) fn chosen(files: &Files) -> Vec<Arc<SourceFile>> {
    const SAMPLED_FILES: usize = 8;
    let (choice, mut files) = (&files[0].root.context.choice, files.to_vec());
    if let Some(keeps) = choice.kept.as_ref().map(|kept| kept.test()) {
        let keeps = |file: &Arc<SourceFile>| keeps(&file.table_name(), file.modified);
        // With none left, it is for the state's own check to say what has changed.
        if files.iter().any(keeps) {
            files.retain(keeps);
        }
    }
    match choice.samples {
        true => files.iter().step_by(files.len().div_ceil(SAMPLED_FILES)).cloned().collect(),
        false => files,
    }
}

/// `question` must hold all that its answer depends on, besides `files`.
pub(super) fn inspection_of(question: impl Debug, files: &Files) -> Inspection {
    let stamps =
        files.iter().map(|file| format!("{:?}", (file.location(), &file.version, file.bytes)));
    files[0].root.context.inspections.about(stamps.chain([format!("{question:?}")]))
}

/// Runs `job` for each file on all threads, and gives the results in order.
pub(super) fn each_file<T: Send>(
    files: &Files,
    threads: &Threads,
    job: impl Fn(&Arc<SourceFile>, &CancelToken) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let ahead = ReadAhead::default();
    threads.map(files.len(), |index, Threads { cancel, .. }| {
        ahead.fetch(files[index..].iter(), cancel)?;
        job(&files[index], cancel)
    })
}

/// Fetches small files before their turn, since each would otherwise cost a round trip.
#[derive(Default)]
pub(super) struct ReadAhead(Mutex<VecDeque<Arc<SmallFile>>>);

impl ReadAhead {
    pub fn fetch<'a>(
        &self,
        coming: impl Iterator<Item = &'a Arc<SourceFile>>,
        cancel: &CancelToken,
    ) -> Result<()> {
        const FILES: usize = 12;
        for file in coming.take(FILES) {
            let Some(small) = file.open_remote(cancel)?.and_then(|it| it.small) else { continue };
            let mut held = self.0.lock();
            if !held.iter().any(|other| Arc::ptr_eq(other, &small)) {
                if held.len() == 2 * FILES {
                    held.pop_front();
                }
                held.push_back(small);
            }
        }
        Ok(())
    }
}

impl SourceFile {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.root.context.pool
    }

    pub fn monitor(&self) -> &Monitor {
        &self.root.context.monitor
    }

    /// Whether rows that cannot be parsed are left out.
    pub fn skips_bad_rows(&self) -> bool {
        self.root.context.choice.max_errors.is_some()
    }

    /// If only a sample of its table is read, how much of its text that is.
    pub fn sample_bytes(&self) -> Option<u64> {
        self.root.context.choice.samples.then_some(MIB as u64)
    }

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
            modified: self.modified,
            inode: self.inode,
        }
    }

    /// `None` for a local file.
    fn open_remote(&self, cancel: &CancelToken) -> Result<Option<RemoteFile>> {
        let object = || ObjectVersion {
            key: format!("{}{}", self.root.key, self.name),
            bytes: self.bytes,
            version: self.version.to_string(),
            label: self.to_string(),
        };
        self.root.store.as_ref().map(|store| store.open(object(), cancel)).transpose()
    }

    pub fn open(self: &Arc<Self>, cancel: &CancelToken) -> Result<Arc<Handle>> {
        let handle =
            |access| Arc::new(Handle { file: Arc::clone(self), cancel: cancel.clone(), access });
        if let Some(remote) = self.open_remote(cancel)? {
            return Ok(handle(Access::Remote(remote)));
        }
        let local = File::open(self.location()).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => changed(self),
            _ => Error::io(format_args!("open {self}"), cause),
        })?;
        self.check_unchanged(&local)?;
        Ok(handle(Access::Local(local)))
    }

    fn check_unchanged(&self, local: &File) -> Result<()> {
        let now =
            local.metadata().map_err(|cause| Error::io(format_args!("read {self}"), cause))?;
        let is_explained = || self.inode.is_some_and(|then| then.explains(Inode::of(&now)));
        if now.len() != self.bytes || (local_version(&now) != self.version && !is_explained()) {
            return Err(changed(self));
        }
        Ok(())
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

/// Hashes that tell a write from the other causes of a new time of change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Inode {
    /// Of its number and its time of modification.
    contents: u32,
    /// Of its mode, owners and count of links.
    access: u32,
}

impl Inode {
    pub(super) fn of(it: &Metadata) -> Self {
        let contents = [it.ino(), it.mtime() as u64, it.mtime_nsec() as u64];
        let access = [it.mode().into(), it.uid().into(), it.gid().into(), it.nlink()];
        Self { contents: hash(&contents), access: hash(&access) }
    }

    /// One value for these files and one more.
    pub fn and(self, other: Self) -> Self {
        let both = |own: u32, other: u32| hash(&[own.into(), other.into()]);
        Self {
            contents: both(self.contents, other.contents),
            access: both(self.access, other.access),
        }
    }

    /// Whether `chmod`, `chown` or `ln` accounts for a new time of change.
    pub fn explains(self, now: Self) -> bool {
        self.contents == now.contents && self.access != now.access
    }
}

/// Short enough to pass exactly through any program's JSON.
fn hash(words: &[u64]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(words)) as u32
}

/// An open file.
pub(super) struct Handle {
    pub file: Arc<SourceFile>,
    pub cancel: CancelToken,
    access: Access,
}

enum Access {
    Local(File),
    Remote(RemoteFile),
}

impl Handle {
    pub fn reserve(&self, bytes: usize, what: impl Display) -> Result<Reservation> {
        self.file.pool().reserve(Kind::Readers, bytes, format_args!("{what} of {}", self.file))
    }

    /// The bytes of `range`, which count in the pool for as long as they live.
    pub fn read(&self, range: Range<u64>, what: impl Display) -> Result<Bytes> {
        self.read_through(None, range, what)
    }

    fn read_through(
        &self,
        blocks: Option<&mut Blocks>,
        range: Range<u64>,
        what: impl Display,
    ) -> Result<Bytes> {
        if range.start > range.end || range.end > self.file.bytes {
            return Err(self.file.damaged("it points to data beyond its end"));
        }
        let len = (range.end - range.start) as usize;
        let reservation = self.reserve(len, what)?;
        let mut bytes = vec![0; len];
        self.read_into(blocks, range.start, &mut bytes)?;
        Ok(counted(bytes.into(), reservation))
    }

    fn read_into(&self, blocks: Option<&mut Blocks>, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.cancel.check()?;
        match (&self.access, blocks) {
            _ if bytes.is_empty() => Ok(()),
            (Access::Remote(remote), Some(blocks)) => blocks.read_into(remote, offset, bytes),
            (Access::Remote(remote), None) => remote.read_into(offset, bytes),
            (Access::Local(local), _) => {
                let read = local.read_exact_at(bytes, offset);
                self.file.check_unchanged(local)?;
                read.map_err(|cause| Error::io(format_args!("read {}", self.file), cause))
            }
        }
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

/// A range of a file that is read mostly from front to back, and so ahead of time from a store.
pub(super) struct RangeReader {
    pub handle: Arc<Handle>,
    blocks: Blocks,
    position: u64,
}

impl RangeReader {
    /// `sharers` is how many stretches of the file are read side by side.
    pub fn new(handle: &Arc<Handle>, range: Range<u64>, sharers: usize) -> Self {
        Self {
            handle: Arc::clone(handle),
            position: range.start,
            blocks: Blocks::new(range, sharers),
        }
    }

    /// Says that the start will soon be read.
    pub fn begin(&mut self) -> Result<()> {
        match &self.handle.access {
            Access::Remote(remote) => self.blocks.begin(remote),
            Access::Local(_) => Ok(()),
        }
    }

    /// As [`Handle::read`].
    pub fn read(&mut self, range: Range<u64>, what: impl Display) -> Result<Bytes> {
        self.handle.read_through(Some(&mut self.blocks), range, what)
    }
}

/// Reads on from the start of the range, and past its end if asked to.
impl io::Read for RangeReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let left = self.handle.file.bytes.saturating_sub(self.position);
        let len = left.min(bytes.len() as u64) as usize;
        let read = self.handle.read_into(Some(&mut self.blocks), self.position, &mut bytes[..len]);
        read.map_err(io::Error::other)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl io::Seek for RangeReader {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Start(position) => Some(position),
            io::SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            io::SeekFrom::End(offset) => self.handle.file.bytes.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// What tells whether a file has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FileStamp {
    /// The absolute path or the URL, with no secrets.
    pub location: String,
    /// The path below the folder that the spec names, which stays the same when the data is moved.
    pub name: String,
    pub bytes: u64,
    /// Times of change, or an ETag.
    pub version: String,
    pub modified: i64,
    pub inode: Option<Inode>,
}
