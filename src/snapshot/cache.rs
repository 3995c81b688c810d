//! Snapshots that runs and ranks share, in a folder or an object store.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use arrow::datatypes::SchemaRef;

use super::depot::{FINISHED, as_url};
use super::{Arrangement, Depot, Snapshot, bucket, folder, format};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::rows::Target;
use crate::warning::Warning;
use crate::work::{Role, Work, other_files};

pub(super) const WAITING: &str = "waiting for another process to build the snapshot";

/// Raised by each release that corrects a result. `docs/formats.md` lists them.
pub(crate) const REVISION: u32 = 1;

/// A plan's key under this revision. Revision 0 used the plan's own.
pub(crate) fn revised(key: u128) -> u128 {
    xxhash_rust::xxh3::xxh3_128_with_seed(&key.to_le_bytes(), REVISION.into())
}

/// Whether the cache `dir` has that snapshot. Any fault shows when the cache is used.
pub(crate) fn holds(dir: &Path, key: u128, work: &Work) -> bool {
    Depot::open(dir, key).is_ok_and(|depot| {
        let name = depot.name(FINISHED);
        match depot.shelf() {
            Some(shelf) => shelf.note(&name, work).is_ok_and(|head| head.is_some()),
            None => dir.join(name).exists(),
        }
    })
}

/// The key under which to open the snapshot of the plan `key`: that of revision 0, with a warning,
/// if the cache has only that.
pub(crate) fn key_in(dir: &Path, key: u128, work: &Work) -> u128 {
    if !holds(dir, key, work) || holds(dir, revised(key), work) {
        return revised(key);
    }
    work.monitor.warn(
        Warning::EarlierRevision,
        "the cache holds rows that an earlier release stored, and some values may since have been corrected; \
         to build them again, empty it with `loader cache clear`",
    );
    key
}

/// The snapshot that a plan wants.
pub(crate) struct Wanted<'a> {
    pub key: u128,
    pub spec: &'a str,
    pub schema: &'a SchemaRef,
    pub arrangement: Arrangement,
}

pub(super) enum Built {
    Here(Snapshot),
    /// The head of a snapshot whose parts a cluster has written.
    Elsewhere(Vec<u8>),
}

/// Takes a way to get the file that a build on this machine writes to.
pub(super) type Build<'a> = Box<dyn FnOnce(&dyn Fn() -> Result<Target>) -> Result<Built> + 'a>;

/// Opens the snapshot, building it first unless another process is or has. Says whether it built.
pub(crate) fn open_or_build(
    dir: &Path,
    wanted: &Wanted,
    work: &Work,
    build: impl FnOnce(&Target) -> Result<Snapshot>,
) -> Result<(Snapshot, bool)> {
    let build: Build = match &work.role {
        None => Box::new(|target| build(&target()?).map(Built::Here)),
        Some(Role::Client(client)) => {
            Box::new(|_| client.build(wanted.key, work).map(Built::Elsewhere))
        }
        // The client holds the claim, and publishes. What would follow here is not wanted.
        Some(Role::Executor(replica)) if replica.goal() == wanted.key => {
            let snapshot = build(&Target::Temporary(Kind::Shuffle))?;
            replica.finish(format::head(&snapshot, wanted.spec, None)?, work)?;
            return Err(Error::closed());
        }
        Some(Role::Executor(_)) => Box::new(|_| Err(other_files())),
    };
    match as_url(dir) {
        Some(_) => bucket::open_or_build(dir, wanted, work, build),
        None => folder::open_or_build(dir, wanted, work, build),
    }
}

/// One snapshot in a cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheEntry {
    /// Its file, or its URL.
    pub path: PathBuf,
    /// The disk that it takes.
    pub bytes: u64,
    /// When it was built.
    pub built: SystemTime,
    /// The name of the spec that built it, and its rows. `None` if it is unfinished or damaged.
    pub contents: Option<(String, u64)>,
    /// Whether a process is reading or building it.
    pub in_use: bool,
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
