//! The files of one key in a cache.
//!
//! Beside `KEY.snapshot` lie its companions, `KEY.NUMBER.WORD`: the parts that hold its runs, and
//! the messages of a build or a reader. Each has a random number, so none is written by two
//! processes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cache_dir::CacheDir;
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::rows::{PartId, RemotePart, Response, damaged};
use crate::task::CancelToken;

/// Of the files that are written. Those of version 1 are only read.
pub(crate) const VERSION: u32 = 2;

pub(super) const FINISHED: &str = "snapshot";
pub(super) const UNFINISHED: &str = "building";
pub(super) const READING: &str = "reading";
pub(super) const PART: &str = "part";
pub(super) const SHARD: &str = "shard";

/// The name of a file that belongs to `key`.
pub(super) fn file_name(key: u128, ending: &str) -> String {
    format!("v{VERSION}-{key:032x}.{ending}")
}

/// The key that a name starts with, in this release or another, and what follows its dot.
pub(super) fn split_name(name: &str) -> Option<(u128, &str)> {
    let (stem, ending) = name.split_once('.')?;
    let (version, key) = stem.strip_prefix('v')?.split_once('-')?;
    version.parse::<u32>().ok().filter(|_| key.len() == 32)?;
    Some((u128::from_str_radix(key, 16).ok()?, ending))
}

/// The stem, number and word of a companion's name.
pub(super) fn companion(name: &str) -> Option<(&str, u64, &str)> {
    let (number, word) = split_name(name)?.1.split_once('.').filter(|it| it.0.len() == 16)?;
    Some((name.split_once('.')?.0, u64::from_str_radix(number, 16).ok()?, word))
}

/// A part, and its length.
pub(super) type ListedPart = (Arc<dyn RemotePart>, u64);

#[derive(Clone)]
pub(crate) struct CacheFiles {
    pub dir: CacheDir,
    key: u128,
    version: u32,
}

impl CacheFiles {
    pub fn open(cache: &Path, key: u128, pool: &Arc<Pool>) -> Result<Self> {
        Ok(Self { dir: CacheDir::open(cache, pool)?, key, version: VERSION })
    }

    /// The files of another key in the same cache.
    pub fn of_key(&self, key: u128) -> Self {
        Self { key, ..self.clone() }
    }

    pub(super) fn in_version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    pub(super) fn key(&self) -> u128 {
        self.key
    }

    pub(super) fn name(&self, ending: &str) -> String {
        format!("v{}-{:032x}.{ending}", self.version, self.key)
    }

    pub fn companion(&self, number: u64, word: &str) -> String {
        self.name(&format!("{number:016x}.{word}"))
    }

    /// Stores `len` bytes, which `read` gives in order, as the part `number`.
    pub fn write_part(
        &self,
        number: u64,
        len: u64,
        cancel: &CancelToken,
        read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        (self.dir.upload(&self.companion(number, PART), len, cancel, read))
            .inspect_err(|_| self.remove_part(number))
    }

    pub fn remove_part(&self, number: u64) {
        let _ = self.dir.remove(&[self.companion(number, PART)], &CancelToken::for_cleanup());
    }

    pub fn part(&self, number: u64) -> Arc<dyn RemotePart> {
        let id = PartId { key: self.key, number };
        PartFile::open(&self.dir, id, self.companion(number, PART), self.name(FINISHED))
    }

    /// The parts that are there, by number.
    pub(super) fn parts(&self, cancel: &CancelToken) -> Result<BTreeMap<u64, ListedPart>> {
        let parts = self.dir.items(&self.name(""), cancel)?.into_iter().filter_map(|item| {
            let (_, number, _) = companion(&item.name).filter(|name| name.2 == PART)?;
            Some((number, (self.part(number), item.bytes)))
        });
        Ok(parts.collect())
    }

    /// Removes what builds have left, but for the parts to `keep`.
    pub(super) fn tidy(&self, keep: &BTreeSet<u64>, cancel: &CancelToken) -> Result<()> {
        let names = self.dir.items(&self.name(""), cancel)?.into_iter().map(|item| item.name);
        let litter = names.filter(|name| {
            companion(name)
                .is_some_and(|(_, number, word)| word != READING && !keep.contains(&number))
        });
        self.dir.remove(&litter.collect::<Vec<_>>(), cancel)
    }
}

/// The shard `key`, to read runs from. `shards` is the cache's folder of them.
pub(super) fn shard_file(shards: &CacheDir, key: u128) -> Arc<dyn RemotePart> {
    let name = file_name(key, SHARD);
    PartFile::open(shards, PartId { key, number: 0 }, name.clone(), name)
}

struct PartFile {
    dir: CacheDir,
    id: PartId,
    name: String,
    path: Option<PathBuf>,
    /// What is removed if it is damaged, so that the next run builds a sound one.
    whole: String,
}

impl PartFile {
    fn open(dir: &CacheDir, id: PartId, name: String, whole: String) -> Arc<dyn RemotePart> {
        Arc::new(Self { dir: dir.clone(), id, path: dir.path(&name), name, whole })
    }
}

impl RemotePart for PartFile {
    fn id(&self) -> PartId {
        self.id
    }

    fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    fn request(&self, range: Range<u64>) -> Result<Response> {
        let location = self.dir.location(&self.name);
        self.dir.request(&self.name, range, move || {
            Error::state(format!("{location} was removed or cut while in use"))
                .with_help("run it again, which builds the snapshot anew")
        })
    }

    fn damaged(&self, detail: &str) -> Error {
        let removed = self.dir.remove(&[&self.whole], &CancelToken::for_cleanup());
        damaged(self.dir.location(&self.whole), detail, removed.is_ok())
    }
}
