//! A cache's folder, whether that is on a file system or in an object store.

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
use crate::rows::{Response, StoredFile, UnsyncedFiles};
use crate::store::{FileInfo, RemoteDir, is_url};
use crate::task::CancelToken;

/// What a file's name ends with until it is whole.
pub(super) const DRAFT: &str = "draft";

pub(super) fn as_url(dir: &Path) -> Option<&str> {
    dir.to_str().filter(|text| is_url(text))
}

/// For a name that no other process has.
pub(crate) fn random_number() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

/// Named like the file, so that it is tidied with it.
fn draft_of(name: &str) -> String {
    format!("{}.{:016x}.{DRAFT}", name.split('.').next().unwrap_or(name), random_number())
}

#[derive(Clone)]
pub(crate) struct CacheDir {
    pub(super) location: CacheLocation,
    pool: Arc<Pool>,
}

#[derive(Clone)]
pub(super) enum CacheLocation {
    Folder(PathBuf),
    Bucket(RemoteDir),
}

impl CacheDir {
    pub fn open(cache: &Path, pool: &Arc<Pool>) -> Result<Self> {
        let location = match as_url(cache) {
            Some(url) => CacheLocation::Bucket(RemoteDir::open(url, pool)?),
            None => CacheLocation::Folder(cache.into()),
        };
        Ok(Self { location, pool: Arc::clone(pool) })
    }

    /// Where a cache keeps its shards, and what is known of them.
    pub fn shards(&self) -> Self {
        const NAME: &str = "shards";
        let location = match &self.location {
            CacheLocation::Folder(dir) => CacheLocation::Folder(dir.join(NAME)),
            CacheLocation::Bucket(dir) => CacheLocation::Bucket(dir.subfolder(NAME)),
        };
        Self { location, pool: Arc::clone(&self.pool) }
    }

    pub(super) fn remote_dir(&self) -> Option<&RemoteDir> {
        if let CacheLocation::Bucket(remote_dir) = &self.location { Some(remote_dir) } else { None }
    }

    /// `None` in an object store.
    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        if let CacheLocation::Folder(dir) = &self.location { Some(dir.join(name)) } else { None }
    }

    /// The path or URL of `name`.
    pub fn location(&self, name: &str) -> String {
        match &self.location {
            CacheLocation::Folder(dir) => dir.join(name).display().to_string(),
            CacheLocation::Bucket(remote_dir) => remote_dir.url(name),
        }
    }

    pub(super) fn failed(&self, verb: &str, name: &str) -> impl Fn(io::Error) -> Error {
        move |cause| {
            let is_full = matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
            let error = Error::io(format_args!("{verb} {}", self.location(name)), cause);
            match is_full {
                true => {
                    error.with_help("free some space there, or name another folder with --cache")
                }
                false => error,
            }
        }
    }

    pub(super) fn create(&self) -> Result<()> {
        let CacheLocation::Folder(dir) = &self.location else { return Ok(()) };
        std::fs::create_dir_all(dir).map_err(|cause| self.unusable(cause))
    }

    pub(super) fn unusable(&self, cause: io::Error) -> Error {
        let dir = self.location("");
        Error::io(format_args!("use {} as a cache", dir.trim_end_matches('/')), cause)
            .with_help("name a writable folder, on a file system with locks, with --cache")
    }

    /// The files whose names start with `prefix`.
    pub fn items(&self, prefix: &str, cancel: &CancelToken) -> Result<Vec<FileInfo>> {
        let dir = match &self.location {
            CacheLocation::Folder(dir) => dir,
            CacheLocation::Bucket(remote_dir) => return remote_dir.items(prefix, cancel),
        };
        let item = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok().filter(|it| it.starts_with(prefix))?;
            let metadata = entry.metadata().ok().filter(|it| !it.is_dir())?;
            Some(FileInfo { name, bytes: metadata.len(), modified: metadata.modified().ok()? })
        };
        match std::fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            all => Ok(all.map_err(self.failed("list", ""))?.into_iter().filter_map(item).collect()),
        }
    }

    /// The length of `name`, if it is there.
    pub(super) fn find(&self, name: &str, cancel: &CancelToken) -> Result<Option<u64>> {
        match self.path(name).map(std::fs::metadata) {
            None => {
                Ok(self.items(name, cancel)?.iter().find(|it| it.name == name).map(|it| it.bytes))
            }
            Some(Err(cause)) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Some(found) => Ok(Some(found.map_err(self.failed("read", name))?.len())),
        }
    }

    pub fn read(&self, name: &str, cancel: &CancelToken) -> Result<Option<Bytes>> {
        match &self.location {
            CacheLocation::Bucket(remote_dir) => remote_dir.read(name, cancel),
            CacheLocation::Folder(dir) => match std::fs::read(dir.join(name)) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
                read => Ok(Some(read.map_err(self.failed("read", name))?.into())),
            },
        }
    }

    /// Starts reading `range` of `name`. `gone` is the error if it is not there, or too short.
    pub(super) fn request(
        &self,
        name: &str,
        range: Range<u64>,
        gone: impl FnOnce() -> Error + Send + 'static,
    ) -> Result<Response> {
        let path = match &self.location {
            CacheLocation::Folder(dir) => dir.join(name),
            CacheLocation::Bucket(remote_dir) => {
                let response = remote_dir.request(name, range)?;
                return Ok(Box::new(move |cancel| response(cancel)?.ok_or_else(gone)));
            }
        };
        Ok(Box::new(move |_| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = File::open(&path).and_then(|it| it.read_exact_at(&mut bytes, range.start));
            read.map(|()| bytes).map_err(|cause| match cause.kind() {
                ErrorKind::NotFound | ErrorKind::UnexpectedEof => gone(),
                _ => Error::io(format_args!("read {}", path.display()), cause),
            })
        }))
    }

    /// Makes `name` an empty file, whose name and time say all.
    pub(super) fn touch(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        match &self.location {
            CacheLocation::Bucket(remote_dir) => remote_dir.write(name, Bytes::new(), cancel),
            CacheLocation::Folder(dir) => {
                self.create()?;
                File::create(dir.join(name)).map(drop).map_err(self.failed("write", name))
            }
        }
    }

    /// Writes a small file whole or not at all. Unless it `replaces`, the first writer wins.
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
        let draft = dir.join(draft_of(name));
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

    /// As [`upload`](Self::upload), for a name that others may write too, with the same bytes.
    pub(super) fn replace(
        &self,
        name: &str,
        len: u64,
        cancel: &CancelToken,
        read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let CacheLocation::Folder(dir) = &self.location else {
            return self.upload(name, len, cancel, read);
        };
        let draft = draft_of(name);
        (self.upload(&draft, len, cancel, read))
            .and_then(|()| {
                std::fs::rename(dir.join(&draft), dir.join(name))
                    .map_err(self.failed("write", name))
            })
            .inspect_err(|_| _ = std::fs::remove_file(dir.join(&draft)))
    }

    /// Stores `len` bytes, which `read` gives in order.
    pub(super) fn upload(
        &self,
        name: &str,
        len: u64,
        cancel: &CancelToken,
        read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let unsynced = UnsyncedFiles::default();
        self.upload_unsynced(name, len, &unsynced, cancel, read).and_then(|()| unsynced.sync())
    }

    /// The same, but in a folder the file is left to `unsynced`.
    pub(super) fn upload_unsynced(
        &self,
        name: &str,
        len: u64,
        unsynced: &UnsyncedFiles,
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
        unsynced.add(stored)
    }
}
