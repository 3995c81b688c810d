//! The files of one key in a cache, whether that is a folder or an object store.
//!
//! Beside `KEY.snapshot` lie its companions, `KEY.NUMBER.WORD`: the parts that hold its runs, and
//! the notes of a build or a reader. Each has a random number, so none is written by two processes.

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

use super::format::VERSION;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Kind, MIB};
use crate::rows::{StoredFile, damaged};
use crate::source::{Item, Shelf};
use crate::work::{Remote, Response, Work};

pub(super) const FINISHED: &str = "snapshot";
pub(super) const UNFINISHED: &str = "building";
pub(super) const READING: &str = "reading";
const PART: &str = "part";

pub(super) fn as_url(dir: &Path) -> Option<&str> {
    dir.to_str().filter(|text| crate::source::is_url(text))
}

/// Whether a key has such a name, in this release or another.
pub(super) fn is_key(name: &str) -> bool {
    name.strip_prefix('v').and_then(|name| name.split_once('-')).is_some_and(|(version, key)| {
        version.parse::<u32>().is_ok() && key.len() == 32 && u128::from_str_radix(key, 16).is_ok()
    })
}

/// The key, number and word of a companion's name.
fn companion(name: &str) -> Option<(&str, u64, &str)> {
    let (key, rest) = name.split_once('.').filter(|(key, _)| is_key(key))?;
    let (number, word) = rest.split_once('.').filter(|(number, _)| number.len() == 16)?;
    Some((key, u64::from_str_radix(number, 16).ok()?, word))
}

pub(super) fn companion_key(name: &str) -> Option<&str> {
    Some(companion(name)?.0)
}

/// A part, and its length.
type Listed = (Arc<dyn Remote>, u64);

#[derive(Clone)]
pub(crate) struct Depot {
    site: Site,
    key: String,
}

#[derive(Clone)]
enum Site {
    Folder(PathBuf),
    Bucket(Shelf),
}

impl Depot {
    pub fn open(cache: &Path, key: u128) -> Result<Self> {
        let site = match as_url(cache) {
            Some(url) => Site::Bucket(Shelf::open(url)?),
            None => Site::Folder(cache.into()),
        };
        Ok(Self { site, key: format!("v{VERSION}-{key:032x}") })
    }

    pub fn random_number() -> u64 {
        RandomState::new().hash_one((std::process::id(), SystemTime::now()))
    }

    pub(super) fn shelf(&self) -> Option<&Shelf> {
        if let Site::Bucket(shelf) = &self.site { Some(shelf) } else { None }
    }

    pub(super) fn name(&self, ending: &str) -> String {
        format!("{}.{ending}", self.key)
    }

    pub fn companion(&self, number: u64, word: &str) -> String {
        self.name(&format!("{number:016x}.{word}"))
    }

    /// The path or URL of `name`.
    pub fn location(&self, name: &str) -> String {
        match &self.site {
            Site::Folder(dir) => dir.join(name).display().to_string(),
            Site::Bucket(shelf) => shelf.url(name),
        }
    }

    fn failed(&self, verb: &str, name: &str) -> impl Fn(io::Error) -> Error {
        move |cause| Error::io(format_args!("{verb} {}", self.location(name)), cause)
    }

    pub fn items(&self, prefix: &str, work: &Work) -> Result<Vec<Item>> {
        let dir = match &self.site {
            Site::Folder(dir) => dir,
            Site::Bucket(shelf) => return shelf.items(prefix, work),
        };
        let item = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok().filter(|it| it.starts_with(prefix))?;
            let metadata = entry.metadata().ok()?;
            Some(Item { name, bytes: metadata.len(), modified: metadata.modified().ok()? })
        };
        let entries = std::fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        Ok(entries.map_err(self.failed("list", ""))?.into_iter().filter_map(item).collect())
    }

    pub fn note(&self, name: &str, work: &Work) -> Result<Option<Bytes>> {
        match &self.site {
            Site::Bucket(shelf) => shelf.note(name, work),
            Site::Folder(dir) => match std::fs::read(dir.join(name)) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
                read => Ok(Some(read.map_err(self.failed("read", name))?.into())),
            },
        }
    }

    /// Writes a note whole or not at all. Unless it `replaces`, the first writer wins.
    pub fn write_note(&self, name: &str, text: Bytes, replaces: bool, work: &Work) -> Result<()> {
        let dir = match &self.site {
            Site::Folder(dir) => dir,
            Site::Bucket(shelf) if replaces => return shelf.write(name, text, work),
            Site::Bucket(shelf) => return shelf.note_if_absent(name, text, work).map(drop),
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

    pub fn remove(&self, names: &[impl AsRef<str>], work: &Work) -> Result<()> {
        let dir = match &self.site {
            Site::Folder(dir) => dir,
            Site::Bucket(shelf) => return shelf.remove(names, work),
        };
        names.iter().try_for_each(|name| match std::fs::remove_file(dir.join(name.as_ref())) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(self.failed("remove", name.as_ref())),
        })
    }

    /// Stores `len` bytes, which `read` gives in order, as a new part. Gives its number.
    pub fn write_part(
        &self,
        len: u64,
        work: &Work,
        read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<u64> {
        let number = Self::random_number();
        self.fill_part(&self.companion(number, PART), len, work, read)
            .inspect_err(|_| self.remove_part(number))?;
        Ok(number)
    }

    pub fn remove_part(&self, number: u64) {
        let _ = Work::briefly(|work| self.remove(&[self.companion(number, PART)], work));
    }

    fn fill_part(
        &self,
        name: &str,
        len: u64,
        work: &Work,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let path = match &self.site {
            _ if len == 0 => return Ok(()),
            Site::Folder(dir) => dir.join(name),
            Site::Bucket(shelf) => return shelf.upload(name, len, work, read),
        };
        let file = File::create_new(&path).map_err(self.failed("write", name))?;
        let stored = StoredFile { file, path, end: Default::default() };
        let mut buffer = Buffer::new(&work.pool, Kind::Shuffle, MIB, "a part of the snapshot")?;
        for start in (0..len).step_by(MIB) {
            work.check()?;
            let bytes = &mut buffer[..MIB.min((len - start) as usize)];
            read(bytes)?;
            stored.write(start, bytes)?;
        }
        stored.file.sync_data().map_err(self.failed("write", name))
    }

    pub fn part(&self, number: u64) -> Arc<dyn Remote> {
        let name = self.companion(number, PART);
        let path = if let Site::Folder(dir) = &self.site { Some(dir.join(&name)) } else { None };
        Arc::new(Part { depot: self.clone(), number, name, path })
    }

    /// The parts that are there, by number.
    pub(super) fn parts(&self, work: &Work) -> Result<BTreeMap<u64, Listed>> {
        let parts = self.items(&self.name(""), work)?.into_iter().filter_map(|item| {
            let (_, number, _) = companion(&item.name).filter(|name| name.2 == PART)?;
            Some((number, (self.part(number), item.bytes)))
        });
        Ok(parts.collect())
    }

    /// Removes what builds have left, but for the parts to `keep`.
    pub(super) fn tidy(&self, keep: &BTreeSet<u64>, work: &Work) -> Result<()> {
        let names = self.items(&self.name(""), work)?.into_iter().map(|item| item.name);
        let litter = names.filter(|name| {
            companion(name)
                .is_some_and(|(_, number, word)| word != READING && !keep.contains(&number))
        });
        self.remove(&litter.collect::<Vec<_>>(), work)
    }

    /// Also withdraws the snapshot, so that the next run builds a sound one.
    pub(super) fn damaged(&self, detail: &str) -> Error {
        let name = self.name(FINISHED);
        let removed = Work::briefly(|work| self.remove(&[&name], work));
        damaged(self.location(&name), detail, removed.is_ok())
    }
}

#[derive(Clone)]
struct Part {
    depot: Depot,
    number: u64,
    name: String,
    path: Option<PathBuf>,
}

impl Part {
    fn gone(&self) -> Error {
        Error::state(format!("{} was removed or cut while in use", self.depot.location(&self.name)))
            .with_help("run it again, which builds the snapshot anew")
    }
}

impl Remote for Part {
    fn number(&self) -> u64 {
        self.number
    }

    fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    fn request(&self, range: Range<u64>) -> Result<Response> {
        let part = self.clone();
        let dir = match &self.depot.site {
            Site::Folder(dir) => dir,
            Site::Bucket(shelf) => {
                let response = shelf.request(&self.name, range)?;
                return Ok(Box::new(move |work| response(work)?.ok_or_else(|| part.gone())));
            }
        };
        let path = dir.join(&self.name);
        Ok(Box::new(move |_| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = File::open(path).and_then(|it| it.read_exact_at(&mut bytes, range.start));
            read.map(|()| bytes).map_err(|cause| match cause.kind() {
                ErrorKind::NotFound | ErrorKind::UnexpectedEof => part.gone(),
                _ => part.depot.failed("read", &part.name)(cause),
            })
        }))
    }

    fn damaged(&self, detail: &str) -> Error {
        self.depot.damaged(detail)
    }
}
