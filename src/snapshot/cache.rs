//! A folder of snapshots, shared by runs and ranks.
//!
//! `KEY.building` is both the file being written and the lock on writing it, so a builder that dies
//! leaves one file, which the next run takes over or removes. A rename to `KEY.snapshot` publishes
//! it. Readers hold a shared lock, which tells `clear` that it is in use.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use arrow::datatypes::SchemaRef;

use super::format::{self, HEADER_BYTES, MAGIC, VERSION};
use super::{Arrangement, Snapshot, remote};
use crate::error::{Error, ErrorKind, Result};
use crate::rows::{StoredFile, Target};
use crate::work::Work;

const FINISHED: &str = "snapshot";
const UNFINISHED: &str = "building";
const POLL: Duration = Duration::from_millis(50);

/// The snapshot that a plan wants.
pub(crate) struct Wanted<'a> {
    pub key: u128,
    pub spec: &'a str,
    pub schema: &'a SchemaRef,
    pub arrangement: Arrangement,
}

/// Opens the snapshot, building it first unless another process is or has. Says whether it built.
pub(crate) fn open_or_build(
    dir: &Path,
    wanted: &Wanted,
    work: &Work,
    build: impl FnOnce(&Target) -> Result<Snapshot>,
) -> Result<(Snapshot, bool)> {
    if let Some(url) = as_url(dir) {
        return remote::open_or_build(url, wanted, work, build);
    }
    let path = dir.join(format!("{}.{FINISHED}", key_name(wanted.key)));
    let building = path.with_extension(UNFINISHED);
    let unusable = |cause| {
        Error::io(format_args!("use {} as a cache", dir.display()), cause)
            .with_help("name a writable folder, on a file system with locks, with --cache")
    };
    std::fs::create_dir_all(dir).map_err(unusable)?;
    remove_abandoned(dir);
    let mut waiting = None;
    let claim = loop {
        work.check()?;
        if let Some(stored) = lock(&path, &path, File::options().read(true), File::try_lock_shared)
            .map_err(unusable)?
        {
            match format::open(&Arc::new(stored), wanted.schema, wanted.arrangement, work) {
                Err(error) if error.kind() == ErrorKind::State && !path.exists() => {
                    work.monitor.warn(format_args!("{}; building it again", error.message()));
                }
                opened => return opened.map(|snapshot| (snapshot, false)),
            }
        }
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        if !path.exists()
            && let Some(stored) =
                lock(&building, &path, &options, File::try_lock).map_err(unusable)?
        {
            let claim = Claim { stored: Arc::new(stored), path: &building };
            // The last builder may have published between the first look and the lock.
            if !path.exists() {
                break claim;
            }
        }
        waiting.get_or_insert_with(|| {
            work.monitor.enter("waiting for another process to build the snapshot")
        });
        std::thread::sleep(POLL);
    };
    drop(waiting);

    let stored = &claim.stored;
    stored.file.set_len(0).map_err(unusable)?;
    stored.write(0, &format::header())?;
    let snapshot = build(&Target::File(Arc::clone(stored)))?;
    let _stage = work.monitor.enter("saving the snapshot");
    format::finish(&snapshot, stored, wanted.spec)?;
    (stored.file.sync_all())
        .and_then(|()| std::fs::rename(&building, &path))
        .and_then(|()| stored.file.lock_shared())
        .map_err(unusable)?;
    Ok((snapshot, true))
}

fn as_url(dir: &Path) -> Option<&str> {
    dir.to_str().filter(|text| crate::source::is_url(text))
}

pub(super) fn key_name(key: u128) -> String {
    format!("v{VERSION}-{key:032x}")
}

/// Whether [`key_name`] gives such names, in this release or another.
pub(super) fn is_key(name: &str) -> bool {
    name.strip_prefix('v').and_then(|name| name.split_once('-')).is_some_and(|(version, key)| {
        version.parse::<u32>().is_ok() && key.len() == 32 && u128::from_str_radix(key, 16).is_ok()
    })
}

/// The right to build. Dropped before the rename, it removes the unfinished file.
struct Claim<'a> {
    stored: Arc<StoredFile>,
    path: &'a Path,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.stored.is_at(self.path) {
            let _ = std::fs::remove_file(self.path);
        }
    }
}

/// Opens and locks `path`. `None` if it is absent, locked by another, or was renamed meanwhile.
fn lock(
    path: &Path,
    published: &Path,
    options: &std::fs::OpenOptions,
    try_lock: fn(&File) -> Result<(), TryLockError>,
) -> io::Result<Option<StoredFile>> {
    let file = match options.open(path) {
        Err(cause)
            if cause.kind() == io::ErrorKind::NotFound
                && path.parent().is_some_and(Path::is_dir) =>
        {
            return Ok(None);
        }
        other => other?,
    };
    match try_lock(&file) {
        Ok(()) => {
            let stored = StoredFile {
                file,
                path: published.into(),
                end: AtomicU64::new(HEADER_BYTES as u64),
            };
            Ok(stored.is_at(path).then_some(stored))
        }
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

/// The files in `dir` that have both our kind of name and our header.
fn our_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let is_ours = |path: &PathBuf| {
        let (stem, extension) = path.file_name()?.to_str()?.split_once('.')?;
        if !is_key(stem)
            || ![FINISHED, UNFINISHED].contains(&extension)
            || !path.symlink_metadata().ok()?.is_file()
        {
            return None;
        }
        let mut start = Vec::new();
        File::open(path).ok()?.take(MAGIC.len() as u64).read_to_end(&mut start).ok()?;
        // A builder that died at once left less than a header.
        MAGIC.starts_with(&start).then_some(())
    };
    let mut paths =
        std::fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| is_ours(path).is_some());
    paths.sort();
    Ok(paths)
}

/// Holds `path` against all other users, if it has none.
fn lock_alone(path: &Path) -> io::Result<Option<StoredFile>> {
    // Network file systems give an exclusive lock only to a writer.
    lock(path, path, File::options().read(true).write(true), File::try_lock)
}

fn remove_abandoned(dir: &Path) {
    for path in our_files(dir).unwrap_or_default() {
        if path.extension().is_some_and(|extension| extension == UNFINISHED)
            && let Ok(Some(_lock)) = lock_alone(&path)
        {
            let _ = std::fs::remove_file(&path);
        }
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
        Some(url) => remote::visit_entries(url, false),
        None => visit_entries(dir.as_ref(), |_| Ok(())),
    }
}

/// Removes the snapshots in `dir` that are not in use, and no other file. Gives all that it found.
pub fn clear_cache(dir: impl AsRef<Path>) -> Result<Vec<CacheEntry>> {
    match as_url(dir.as_ref()) {
        Some(url) => remote::visit_entries(url, true),
        None => visit_entries(dir.as_ref(), |path| std::fs::remove_file(path)),
    }
}

fn visit_entries(
    dir: &Path,
    if_unused: impl Fn(&Path) -> io::Result<()>,
) -> Result<Vec<CacheEntry>> {
    use std::os::unix::fs::MetadataExt;
    let visit = |path: &Path| {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let contents =
            format::read_manifest(&file).ok().map(|(manifest, _)| (manifest.spec, manifest.rows));
        let held = match lock_alone(path) {
            Err(_) => lock(path, path, File::options().read(true), File::try_lock)?,
            Ok(held) => held,
        };
        held.iter().try_for_each(|_| if_unused(path))?;
        let bytes = metadata.len().min(metadata.blocks() * 512);
        Ok(CacheEntry {
            path: path.into(),
            bytes,
            built: metadata.modified()?,
            contents,
            in_use: held.is_none(),
        })
    };
    let paths = our_files(dir).map_err(|cause| {
        Error::setting(format!("cannot list the cache {}: {cause}", dir.display()))
    })?;
    let entries = paths.iter().filter_map(|path| match visit(path) {
        Err::<_, io::Error>(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        entry => {
            Some(entry.map_err(|cause| Error::io(format_args!("use {}", path.display()), cause)))
        }
    });
    entries.collect()
}
