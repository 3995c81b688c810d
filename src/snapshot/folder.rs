//! A folder of snapshots, shared by runs and ranks.
//!
//! `KEY.building` is both the file being written and the lock on writing it, so a builder that dies
//! leaves one file, which the next run takes over or removes. A rename to `KEY.snapshot` publishes
//! it. Readers hold a shared lock, which tells `clear` that it is in use.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::Snapshot;
use super::cache_files::{CacheFiles, FINISHED, UNFINISHED, companion_key, is_key};
use super::entry::{BuildSnapshot, CacheEntry, SnapshotRequest, WAITING};
use super::format::{self, HEADER_BYTES, MAGIC, SnapshotSource, Stored};
use crate::error::{Error, ErrorKind, Result};
use crate::rows::{StoredFile, Target};
use crate::task::{CancelToken, TaskContext};
use crate::warning::Warning;

const POLL: Duration = Duration::from_millis(50);

pub(super) fn open_or_build(
    dir: &Path,
    wanted: &SnapshotRequest,
    context: &TaskContext,
    build: BuildSnapshot,
) -> Result<(Snapshot, bool)> {
    let files = CacheFiles::open(dir, wanted.key, &context.pool)?;
    let open = |stored: &Arc<StoredFile>| {
        let damaged = |detail: &str| stored.damaged(detail);
        let source = SnapshotSource {
            stored: Stored::File(&stored.file),
            file: Some(stored),
            files: &files,
            damaged: &damaged,
        };
        format::open(&source, wanted, context).map(|snapshot| leased(snapshot, stored))
    };
    let path = dir.join(files.name(FINISHED));
    let building = path.with_extension(UNFINISHED);
    let unusable = |cause| {
        Error::io(format_args!("use {} as a cache", dir.display()), cause)
            .with_help("name a writable folder, on a file system with locks, with --cache")
    };
    std::fs::create_dir_all(dir).map_err(unusable)?;
    remove_abandoned(dir);
    remove_orphans(dir);
    let mut waiting = None;
    let claim = loop {
        context.cancel.check()?;
        if let Some(stored) = lock(&path, &path, File::options().read(true), File::try_lock_shared)
            .map_err(unusable)?
        {
            match open(&Arc::new(stored)) {
                Err(error) if error.kind() == ErrorKind::State && !path.exists() => {
                    context.monitor.warn(
                        Warning::DamagedCache,
                        format_args!("{}; building it again", error.message()),
                    );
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
        waiting.get_or_insert_with(|| context.monitor.enter(WAITING));
        std::thread::sleep(POLL);
    };
    drop(waiting);

    let stored = &claim.stored;
    stored.file.set_len(0).map_err(unusable)?;
    stored.write(0, &format::header())?;
    let publish = || {
        let snapshot = build(&Target::File(Arc::clone(stored)))?;
        let _stage = context.monitor.enter("saving the snapshot");
        let end = stored.end.load(Ordering::Relaxed);
        stored.write(end, &format::tail(&snapshot, wanted.spec, None, end)?)?;
        files.tidy(&snapshot.parts(), &context.cancel)?;
        (stored.file.sync_all())
            .and_then(|()| std::fs::rename(&building, &path))
            .and_then(|()| stored.file.lock_shared())
            .map_err(unusable)?;
        Ok((leased(snapshot, stored), true))
    };
    publish().inspect_err(|_| _ = files.tidy(&BTreeSet::new(), &CancelToken::for_cleanup()))
}

/// The file's lock must last even if all the runs are in parts.
fn leased(snapshot: Snapshot, file: &Arc<StoredFile>) -> Snapshot {
    Snapshot { _lease: Some(Box::new(Arc::clone(file))), ..snapshot }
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

/// The files in `dir` that a cluster wrote, each with its snapshot's key.
fn companions(dir: &Path) -> Vec<(String, PathBuf)> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let companions = entries.filter_map(|entry| {
        Some((companion_key(entry.file_name().to_str()?)?.to_owned(), entry.path()))
    });
    companions.collect()
}

/// Removes the parts of snapshots that are neither there nor being built.
fn remove_orphans(dir: &Path) {
    for (key, path) in companions(dir) {
        // In the order in which a builder renames them.
        let is_absent =
            |ending| matches!(dir.join(format!("{key}.{ending}")).try_exists(), Ok(false));
        if is_absent(UNFINISHED) && is_absent(FINISHED) {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// The snapshots in `dir`. With `clears`, those that are not in use are removed.
pub(super) fn visit_entries(dir: &Path, clears: bool) -> Result<Vec<CacheEntry>> {
    use std::os::unix::fs::MetadataExt;
    let companions = companions(dir);
    let visit = |path: &Path| {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let contents = format::read_manifest(Stored::File(&file))
            .ok()
            .map(|(manifest, _)| (manifest.spec, manifest.rows));
        let held = match lock_alone(path) {
            Err(_) => lock(path, path, File::options().read(true), File::try_lock)?,
            Ok(held) => held,
        };
        let parts = companions.iter().filter(|(key, _)| path.file_stem() == Some(key.as_ref()));
        let bytes = parts.filter_map(|(_, part)| Some(part.metadata().ok()?.len())).sum::<u64>()
            + metadata.len().min(metadata.blocks() * 512);
        if clears && held.is_some() {
            std::fs::remove_file(path)?;
        }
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
    let entries = entries.collect();
    if clears {
        remove_orphans(dir);
    }
    entries
}
