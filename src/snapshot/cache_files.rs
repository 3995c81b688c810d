//! The files of one key in a cache, whether that is a folder or an object store.
//!
//! Beside `KEY.snapshot` lie its companions, `KEY.NUMBER.WORD`: the parts that hold its runs, and
//! the messages of a build or a reader. Each has a random number, so none is written by two
//! processes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::memory::{Buffer, Kind, MIB, Pool};
use crate::rows::{PartId, RemotePart, Response, StoredFile, damaged};
use crate::store::{FileInfo, RemoteDir, is_url};
use crate::task::CancelToken;

pub(super) const FINISHED: &str = "snapshot";
pub(super) const UNFINISHED: &str = "building";
pub(super) const READING: &str = "reading";
pub(super) const PART: &str = "part";

pub(super) fn as_url(dir: &Path) -> Option<&str> {
    dir.to_str().filter(|text| is_url(text))
}

/// Whether a key has such a name, in this release or another.
pub(super) fn is_key(name: &str) -> bool {
    name.strip_prefix('v').and_then(|name| name.split_once('-')).is_some_and(|(version, key)| {
        version.parse::<u32>().is_ok() && key.len() == 32 && u128::from_str_radix(key, 16).is_ok()
    })
}

/// The key, number and word of a companion's name.
pub(super) fn companion(name: &str) -> Option<(&str, u64, &str)> {
    let (key, rest) = name.split_once('.').filter(|(key, _)| is_key(key))?;
    let (number, word) = rest.split_once('.').filter(|(number, _)| number.len() == 16)?;
    Some((key, u64::from_str_radix(number, 16).ok()?, word))
}

pub(super) fn companion_key(name: &str) -> Option<&str> {
    Some(companion(name)?.0)
}

/// A part, and its length.
type ListedPart = (Arc<dyn RemotePart>, u64);

#[derive(Clone)]
pub(crate) struct CacheFiles {
    location: CacheLocation,
    key: u128,
    pool: Arc<Pool>,
}

#[derive(Clone)]
enum CacheLocation {
    Folder(PathBuf),
    Bucket(RemoteDir),
}

impl CacheFiles {
    pub fn open(cache: &Path, key: u128, pool: &Arc<Pool>) -> Result<Self> {
        let location = match as_url(cache) {
            Some(url) => CacheLocation::Bucket(RemoteDir::open(url, pool)?),
            None => CacheLocation::Folder(cache.into()),
        };
        Ok(Self { location, key, pool: Arc::clone(pool) })
    }

    /// The files of another key in the same cache.
    #[cfg(feature = "cluster")]
    pub fn of_key(&self, key: u128) -> Self {
        Self { key, ..self.clone() }
    }

    pub fn random_number() -> u64 {
        RandomState::new().hash_one((std::process::id(), SystemTime::now()))
    }

    pub(super) fn remote_dir(&self) -> Option<&RemoteDir> {
        if let CacheLocation::Bucket(remote_dir) = &self.location { Some(remote_dir) } else { None }
    }

    pub(super) fn name(&self, ending: &str) -> String {
        format!("v{VERSION}-{:032x}.{ending}", self.key)
    }

    pub fn companion(&self, number: u64, word: &str) -> String {
        self.name(&format!("{number:016x}.{word}"))
    }

    /// The path or URL of `name`.
    pub fn location(&self, name: &str) -> String {
        match &self.location {
            CacheLocation::Folder(dir) => dir.join(name).display().to_string(),
            CacheLocation::Bucket(remote_dir) => remote_dir.url(name),
        }
    }

    fn failed(&self, verb: &str, name: &str) -> impl Fn(io::Error) -> Error {
        move |cause| Error::io(format_args!("{verb} {}", self.location(name)), cause)
    }

    pub fn items(&self, prefix: &str, cancel: &CancelToken) -> Result<Vec<FileInfo>> {
        let dir = match &self.location {
            CacheLocation::Folder(dir) => dir,
            CacheLocation::Bucket(remote_dir) => return remote_dir.items(prefix, cancel),
        };
        let item = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok().filter(|it| it.starts_with(prefix))?;
            let metadata = entry.metadata().ok()?;
            Some(FileInfo { name, bytes: metadata.len(), modified: metadata.modified().ok()? })
        };
        let entries = std::fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        Ok(entries.map_err(self.failed("list", ""))?.into_iter().filter_map(item).collect())
    }

    #[cfg(feature = "cluster")]
    pub fn read(&self, name: &str, cancel: &CancelToken) -> Result<Option<Bytes>> {
        match &self.location {
            CacheLocation::Bucket(remote_dir) => remote_dir.read(name, cancel),
            CacheLocation::Folder(dir) => match std::fs::read(dir.join(name)) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
                read => Ok(Some(read.map_err(self.failed("read", name))?.into())),
            },
        }
    }

    /// Writes a small file whole or not at all. Unless it `replaces`, the first writer wins.
    #[cfg(feature = "cluster")]
    pub fn write(
        &self,
        name: &str,
        text: Bytes,
        replaces: bool,
        cancel: &CancelToken,
    ) -> Result<()> {
        let dir = match &self.location {
            CacheLocation::Folder(dir) => dir,
            CacheLocation::Bucket(remote_dir) if replaces => {
                return remote_dir.write(name, text, cancel);
            }
            CacheLocation::Bucket(remote_dir) => {
                return remote_dir.write_if_absent(name, text, cancel).map(drop);
            }
        };
        let draft = dir.join(self.companion(Self::random_number(), "draft"));
        let written = std::fs::write(&draft, text).and_then(|()| match replaces {
            true => std::fs::rename(&draft, dir.join(name)),
            false => std::fs::hard_link(&draft, dir.join(name)),
        });
        let _ = std::fs::remove_file(&draft);
        match written {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
            written => written.map_err(self.failed("write", name)),
        }
    }

    pub fn remove(&self, names: &[impl AsRef<str>], cancel: &CancelToken) -> Result<()> {
        let dir = match &self.location {
            CacheLocation::Folder(dir) => dir,
            CacheLocation::Bucket(remote_dir) => return remote_dir.remove(names, cancel),
        };
        names.iter().try_for_each(|name| match std::fs::remove_file(dir.join(name.as_ref())) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(self.failed("remove", name.as_ref())),
        })
    }

    /// Stores `len` bytes, which `read` gives in order, as the part `number`.
    pub fn write_part(
        &self,
        number: u64,
        len: u64,
        cancel: &CancelToken,
        read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.fill_part(&self.companion(number, PART), len, cancel, read)
            .inspect_err(|_| self.remove_part(number))
    }

    pub fn remove_part(&self, number: u64) {
        let _ = self.remove(&[self.companion(number, PART)], &CancelToken::for_cleanup());
    }

    fn fill_part(
        &self,
        name: &str,
        len: u64,
        cancel: &CancelToken,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let path = match &self.location {
            _ if len == 0 => return Ok(()),
            CacheLocation::Folder(dir) => dir.join(name),
            CacheLocation::Bucket(remote_dir) => return remote_dir.upload(name, len, cancel, read),
        };
        let file = File::create_new(&path).map_err(self.failed("write", name))?;
        let stored = StoredFile { file, path, end: Default::default() };
        let mut buffer = Buffer::new(&self.pool, Kind::Shuffle, MIB, "a part of the snapshot")?;
        for start in (0..len).step_by(MIB) {
            cancel.check()?;
            let bytes = &mut buffer[..MIB.min((len - start) as usize)];
            read(bytes)?;
            stored.write(start, bytes)?;
        }
        stored.file.sync_data().map_err(self.failed("write", name))
    }

    pub fn part(&self, number: u64) -> Arc<dyn RemotePart> {
        let name = self.companion(number, PART);
        let path = if let CacheLocation::Folder(dir) = &self.location {
            Some(dir.join(&name))
        } else {
            None
        };
        Arc::new(PartFile { files: self.clone(), number, name, path })
    }

    /// The parts that are there, by number.
    pub(super) fn parts(&self, cancel: &CancelToken) -> Result<BTreeMap<u64, ListedPart>> {
        let parts = self.items(&self.name(""), cancel)?.into_iter().filter_map(|item| {
            let (_, number, _) = companion(&item.name).filter(|name| name.2 == PART)?;
            Some((number, (self.part(number), item.bytes)))
        });
        Ok(parts.collect())
    }

    /// Removes what builds have left, but for the parts to `keep`.
    pub(super) fn tidy(&self, keep: &BTreeSet<u64>, cancel: &CancelToken) -> Result<()> {
        let names = self.items(&self.name(""), cancel)?.into_iter().map(|item| item.name);
        let litter = names.filter(|name| {
            companion(name)
                .is_some_and(|(_, number, word)| word != READING && !keep.contains(&number))
        });
        self.remove(&litter.collect::<Vec<_>>(), cancel)
    }

    /// Also withdraws the snapshot, so that the next run builds a sound one.
    pub(super) fn damaged(&self, detail: &str) -> Error {
        let name = self.name(FINISHED);
        let removed = self.remove(&[&name], &CancelToken::for_cleanup());
        damaged(self.location(&name), detail, removed.is_ok())
    }
}

#[derive(Clone)]
struct PartFile {
    files: CacheFiles,
    number: u64,
    name: String,
    path: Option<PathBuf>,
}

impl PartFile {
    fn gone(&self) -> Error {
        Error::state(format!("{} was removed or cut while in use", self.files.location(&self.name)))
            .with_help("run it again, which builds the snapshot anew")
    }
}

impl RemotePart for PartFile {
    fn id(&self) -> PartId {
        PartId { key: self.files.key, number: self.number }
    }

    fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    fn request(&self, range: Range<u64>) -> Result<Response> {
        let part = self.clone();
        let dir = match &self.files.location {
            CacheLocation::Folder(dir) => dir,
            CacheLocation::Bucket(remote_dir) => {
                let response = remote_dir.request(&self.name, range)?;
                return Ok(Box::new(move |cancel| response(cancel)?.ok_or_else(|| part.gone())));
            }
        };
        let path = dir.join(&self.name);
        Ok(Box::new(move |_| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = File::open(path).and_then(|it| it.read_exact_at(&mut bytes, range.start));
            read.map(|()| bytes).map_err(|cause| match cause.kind() {
                ErrorKind::NotFound | ErrorKind::UnexpectedEof => part.gone(),
                _ => part.files.failed("read", &part.name)(cause),
            })
        }))
    }

    fn damaged(&self, detail: &str) -> Error {
        self.files.damaged(detail)
    }
}

pub(super) const VERSION: u32 = 1;
