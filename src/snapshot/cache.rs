//! Snapshots that runs and ranks share, in a folder or an object store.

use std::path::Path;

use super::bucket::{self, Bucket};
use super::cache_dir::{CacheDir, CacheLocation};
use super::cache_files::{CacheFiles, FINISHED};
use super::entry::{BuildSnapshot, Cache, CacheEntry, SnapshotRequest};
use super::{Snapshot, evict, folder};
use crate::error::Result;
use crate::memory::{Pool, show_bytes};
use crate::task::{CancelToken, TaskContext};
use crate::warning::Warning;

/// Raised by each release that corrects a result. `docs/formats.md` lists them.
pub(crate) const REVISION: u32 = 1;

/// A plan's key under this revision. Revision 0 used the plan's own.
pub(crate) fn revised(key: u128) -> u128 {
    xxhash_rust::xxh3::xxh3_128_with_seed(&key.to_le_bytes(), REVISION.into())
}

impl Cache {
    /// Whether it has that snapshot. Any fault shows when the cache is used.
    pub fn holds(&self, version: u32, key: u128, context: &TaskContext) -> bool {
        CacheFiles::open(&self.path, key, &context.pool).is_ok_and(|files| {
            let name = files.clone().in_version(version).name(FINISHED);
            files.dir.find(&name, &context.cancel).is_ok_and(|found| found.is_some())
        })
    }

    /// The key and the revision of a snapshot of version 1 that it has of a plan: the one whose key
    /// is `key`, and was `first_key` in revision 0.
    pub fn find_earlier(
        &self,
        key: u128,
        first_key: u128,
        context: &TaskContext,
    ) -> Option<(u128, u32)> {
        if self.holds(1, revised(key), context) {
            return Some((revised(key), REVISION));
        }
        self.holds(1, first_key, context).then(|| {
            context.monitor.warn(
                Warning::EarlierRevision,
                "the cache holds rows that an earlier release stored, and some values may since have been corrected; \
                 to build them again, empty it with `loader cache clear`",
            );
            (first_key, 0)
        })
    }

    /// The snapshot, if it is there and sound.
    pub fn open(
        &self,
        wanted: &SnapshotRequest,
        context: &TaskContext,
    ) -> Result<Option<Snapshot>> {
        let current = CacheFiles::open(&self.path, wanted.key, &context.pool)?;
        if let CacheLocation::Folder(dir) = &current.dir.location {
            folder::sweep(dir);
        }
        let earlier = wanted.earlier_key.map(|key| current.of_key(key).in_version(1));
        for files in earlier.iter().chain([&current]) {
            let found = match &files.dir.location {
                CacheLocation::Folder(dir) => folder::open(dir, files, wanted, context)?,
                CacheLocation::Bucket(remote_dir) => {
                    Bucket { files, remote_dir, wanted, context }.open()?
                }
            };
            if found.is_some() {
                self.note_use(files, context);
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Opens the snapshot, building it first unless another process is or has. Says whether it
    /// built. Call [`settle`](Self::settle) afterwards.
    pub fn open_or_build(
        &self,
        wanted: &SnapshotRequest,
        context: &TaskContext,
        build: BuildSnapshot,
    ) -> Result<(Snapshot, bool)> {
        if wanted.earlier_key.is_some()
            && let Some(snapshot) = self.open(wanted, context)?
        {
            return Ok((snapshot, false));
        }
        let files = &CacheFiles::open(&self.path, wanted.key, &context.pool)?;
        let opened = match &files.dir.location {
            CacheLocation::Folder(dir) => folder::open_or_build(dir, files, wanted, context, build),
            CacheLocation::Bucket(remote_dir) => {
                bucket::open_or_build(&Bucket { files, remote_dir, wanted, context }, build)
            }
        }?;
        self.note_use(files, context);
        Ok(opened)
    }

    fn note_use(&self, files: &CacheFiles, context: &TaskContext) {
        if self.most_bytes.is_some() {
            evict::note_use(&files.dir, files.key(), &context.cancel);
        }
    }

    /// Brings the cache within its bound, once a snapshot is open and its build has let go.
    pub fn settle(&self, context: &TaskContext) -> Result<()> {
        let Some(most_bytes) = self.most_bytes else { return Ok(()) };
        let dir = CacheDir::open(&self.path, &context.pool)?;
        let bytes = evict::shrink(&dir, most_bytes, &context.cancel)?;
        if bytes > most_bytes {
            let [bytes, most] = [bytes, most_bytes].map(show_bytes);
            context.monitor.warn(
                Warning::CacheSize,
                format_args!(
                    "the cache holds {bytes} that are in use, which is more than cache_size, {most}"
                ),
            );
        }
        Ok(())
    }
}

/// The snapshots in the cache `dir`, which is a folder or a URL. The shards of unfinished builds
/// are an entry too.
pub fn list_cache(dir: impl AsRef<Path>) -> Result<Vec<CacheEntry>> {
    evict::list(&CacheDir::open(dir.as_ref(), &Pool::minimal())?, &CancelToken::default())
}

/// Removes the snapshots and shards in `dir` that are not in use, and no other file. Gives all that
/// it found.
pub fn clear_cache(dir: impl AsRef<Path>) -> Result<Vec<CacheEntry>> {
    evict::clear(&CacheDir::open(dir.as_ref(), &Pool::minimal())?, &CancelToken::default())
}
