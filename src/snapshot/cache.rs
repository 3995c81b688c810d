//! Snapshots that runs and ranks share, in a folder or an object store.

use std::path::Path;

use super::cache_files::{CacheFiles, FINISHED, as_url};
use super::entry::{BuildSnapshot, CacheEntry, SnapshotRequest};
use super::{Snapshot, bucket, folder};
use crate::error::Result;
use crate::task::TaskContext;
use crate::warning::Warning;

/// Raised by each release that corrects a result. `docs/formats.md` lists them.
pub(crate) const REVISION: u32 = 1;

/// A plan's key under this revision. Revision 0 used the plan's own.
pub(crate) fn revised(key: u128) -> u128 {
    xxhash_rust::xxh3::xxh3_128_with_seed(&key.to_le_bytes(), REVISION.into())
}

/// Whether the cache `dir` has that snapshot. Any fault shows when the cache is used.
pub(crate) fn holds(dir: &Path, key: u128, context: &TaskContext) -> bool {
    CacheFiles::open(dir, key, &context.pool).is_ok_and(|files| {
        let name = files.name(FINISHED);
        match files.remote_dir() {
            Some(remote_dir) => {
                remote_dir.read(&name, &context.cancel).is_ok_and(|head| head.is_some())
            }
            None => dir.join(name).exists(),
        }
    })
}

/// The key under which to open the snapshot of the plan `key`: that of revision 0, with a warning,
/// if the cache has only that.
pub(crate) fn key_in(dir: &Path, key: u128, context: &TaskContext) -> u128 {
    if !holds(dir, key, context) || holds(dir, revised(key), context) {
        return revised(key);
    }
    context.monitor.warn(
        Warning::EarlierRevision,
        "the cache holds rows that an earlier release stored, and some values may since have been corrected; \
         to build them again, empty it with `loader cache clear`",
    );
    key
}

/// Opens the snapshot, building it first unless another process is or has. Says whether it built.
pub(crate) fn open_or_build(
    dir: &Path,
    wanted: &SnapshotRequest,
    context: &TaskContext,
    build: BuildSnapshot,
) -> Result<(Snapshot, bool)> {
    match as_url(dir) {
        Some(_) => bucket::open_or_build(dir, wanted, context, build),
        None => folder::open_or_build(dir, wanted, context, build),
    }
}

/// The snapshots in the cache `dir`, which is a folder or a URL.
pub fn list_cache(dir: impl AsRef<Path>) -> Result<Vec<CacheEntry>> {
    match as_url(dir.as_ref()) {
        Some(url) => bucket::visit_entries(url, false),
        None => folder::visit_entries(dir.as_ref(), false),
    }
}

/// Removes the snapshots in `dir` that are not in use, and no other file. Gives all that it found.
pub fn clear_cache(dir: impl AsRef<Path>) -> Result<Vec<CacheEntry>> {
    match as_url(dir.as_ref()) {
        Some(url) => bucket::visit_entries(url, true),
        None => folder::visit_entries(dir.as_ref(), true),
    }
}
