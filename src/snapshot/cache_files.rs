//! The files of one key in a cache.
//!
//! Beside `KEY.snapshot` lie its companions, `KEY.NUMBER.WORD`: the parts that hold its runs, and
//! the leases of its readers. Each has a random number, so none is written by two
//! processes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cache_dir::CacheDir;
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::rows::{PartId, RemotePart, Response, damaged};
use crate::task::CancelToken;
#[cfg(feature = "cluster")]
use crate::{rows::Run, rows::RunReader, task::TaskContext};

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

/// A key as a manifest has it.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct HexKey(pub u128);

impl From<HexKey> for String {
    fn from(key: HexKey) -> Self {
        format!("{:032x}", key.0)
    }
}

impl TryFrom<String> for HexKey {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

/// A part, and its length.
pub(super) type ListedPart = (Arc<dyn RemotePart>, u64);

#[derive(Clone)]
pub(crate) struct CacheFiles {
    pub dir: CacheDir,
    key: u128,
    version: u32,
    /// For a volume, the snapshot that it belongs to.
    parent: Option<Arc<Self>>,
}

impl CacheFiles {
    pub fn open(cache: &Path, key: u128, pool: &Arc<Pool>) -> Result<Self> {
        Ok(Self { dir: CacheDir::open(cache, pool)?, key, version: VERSION, parent: None })
    }

    /// The files of another key in the same cache.
    pub fn of_key(&self, key: u128) -> Self {
        Self { key, ..self.clone() }
    }

    /// The files of one of this snapshot's volumes, which lie among the shards.
    pub(super) fn volume(&self, key: u128) -> Self {
        Self { dir: self.dir.shards(), key, version: VERSION, parent: Some(Arc::new(self.clone())) }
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

    fn remove_part(&self, number: u64) {
        let _ = self.dir.remove(&[self.companion(number, PART)], &CancelToken::for_cleanup());
    }

    /// Stores `runs` end to end, for a process that is building this snapshot.
    #[cfg(feature = "cluster")]
    pub fn store_runs(
        &self,
        number: u64,
        runs: Vec<Arc<Run>>,
        unsynced: &crate::rows::UnsyncedFiles,
        context: &TaskContext,
    ) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let (len, cancel) = (runs.iter().map(|run| run.bytes() as u64).sum(), &context.cancel);
        let mut reader = RunReader::new(runs);
        let read = |out: &mut [u8]| reader.fill(out, context).map(drop);
        (self.dir.upload_unsynced(&self.companion(number, PART), len, unsynced, cancel, read))
            // That process may have given up, and tidied, meanwhile.
            .and_then(|()| self.check_claimed(cancel))
            .inspect_err(|_| self.remove_part(number))
    }

    /// Fails unless a process is seen to be building this snapshot.
    #[cfg(feature = "cluster")]
    pub fn check_claimed(&self, cancel: &CancelToken) -> Result<()> {
        let name = self.name(UNFINISHED);
        self.dir.find(&name, cancel)?.map(drop).ok_or_else(|| {
            Error::setting(format!("cannot see {} in the cache", self.dir.location(&name))).with_help(
                "the client and every executor must have one cache, at the same path or URL: name a shared folder or a bucket",
            )
        })
    }

    /// `None` unless it lies in the cache.
    #[cfg(feature = "cluster")]
    pub fn open_part(&self, id: PartId) -> Option<Arc<dyn RemotePart>> {
        match id {
            PartId::OfSnapshot(key, number) => Some(self.of_key(key).part(number)),
            PartId::OfVolume(key, number) => Some(self.volume(key).part(number)),
            PartId::Shard(key) => Some(shard_file(&self.dir.shards(), key)),
            PartId::Shuffled(..) | PartId::Uploaded(_) => None,
        }
    }

    pub(super) fn part(&self, number: u64) -> Arc<dyn RemotePart> {
        let id = if self.parent.is_some() { PartId::OfVolume } else { PartId::OfSnapshot };
        let (name, whole) = (self.companion(number, PART), self.name(FINISHED));
        PartFile::open(&self.dir, id(self.key, number), name, whole, self.parent.clone())
    }

    /// Those of the parts `wanted` that are there. A volume's are taken on trust, since a listing
    /// would grow with the snapshot.
    pub(super) fn parts(
        &self,
        wanted: &BTreeSet<u64>,
        cancel: &CancelToken,
    ) -> Result<BTreeMap<u64, ListedPart>> {
        if wanted.is_empty() || self.parent.is_some() {
            return Ok(wanted.iter().map(|&it| (it, (self.part(it), u64::MAX))).collect());
        }
        let parts = self.dir.items(&self.name(""), cancel)?.into_iter().filter_map(|item| {
            let (_, number, _) = companion(&item.name).filter(|name| name.2 == PART)?;
            Some((number, (self.part(number), item.bytes)))
        });
        Ok(parts.collect())
    }

    /// Removes the file `name`, and any snapshot of which this is a volume, so that the next run
    /// builds sound ones.
    pub(super) fn damaged(&self, name: &str, detail: &str) -> Error {
        withdraw(&self.dir, name, self.parent.as_deref(), detail)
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
    PartFile::open(shards, PartId::Shard(key), name.clone(), name, None)
}

fn withdraw(dir: &CacheDir, name: &str, parent: Option<&CacheFiles>, detail: &str) -> Error {
    let cancel = &CancelToken::for_cleanup();
    let removed = (parent.iter().try_for_each(|it| it.dir.remove(&[it.name(FINISHED)], cancel)))
        .and_then(|()| dir.remove(&[name], cancel));
    damaged(dir.location(name), detail, removed.is_ok())
}

#[derive(Clone)]
struct PartFile {
    dir: CacheDir,
    id: PartId,
    name: String,
    path: Option<PathBuf>,
    /// What is removed if it is damaged, so that the next run builds a sound one.
    whole: String,
    parent: Option<Arc<CacheFiles>>,
}

impl PartFile {
    fn open(
        dir: &CacheDir,
        id: PartId,
        name: String,
        whole: String,
        parent: Option<Arc<CacheFiles>>,
    ) -> Arc<dyn RemotePart> {
        Arc::new(Self { dir: dir.clone(), id, path: dir.path(&name), name, whole, parent })
    }
}

impl RemotePart for PartFile {
    fn id(&self) -> PartId {
        self.id
    }

    fn file(&self) -> Option<(&Path, u64)> {
        Some((self.path.as_deref()?, 0))
    }

    fn request(&self, range: Range<u64>) -> Result<Response> {
        let location = self.dir.location(&self.name);
        let unlisted = self.parent.is_some().then(|| self.clone());
        self.dir.request(&self.name, range, move || match unlisted {
            // The next run would not notice by itself.
            Some(part) => part.damaged("a part is missing or cut short"),
            None => Error::state(format!("{location} was removed or cut while in use"))
                .with_help("run it again, which builds the snapshot anew"),
        })
    }

    fn damaged(&self, detail: &str) -> Error {
        withdraw(&self.dir, &self.whole, self.parent.as_deref(), detail)
    }
}
