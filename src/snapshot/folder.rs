//! A folder of snapshots, shared by runs and ranks.
//!
//! A builder writes a draft of its own, and the first to name its draft `KEY.snapshot` wins. So all
//! ranks read the same sound rows even if two of them build. The lock on `KEY.building` only saves
//! that work. Readers hold a shared lock, which tells `clear` that a snapshot is in use.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Snapshot;
use super::cache_files::{CacheFiles, FINISHED, UNFINISHED, split_name};
use super::claim::{Claim, companions, is_being_built, lock, lock_alone};
use super::entry::{BuildSnapshot, CacheEntry, ListedSnapshot, SnapshotRequest, WAITING};
use super::format::{self, MAGIC, SnapshotSource, Stored};
use crate::error::{Error, ErrorKind, Result};
use crate::rows::{StoredFile, Target};
use crate::task::TaskContext;
use crate::warning::Warning;

const POLL: Duration = Duration::from_millis(50);

/// The published snapshot, if there is a sound one. A damaged one is withdrawn.
pub(super) fn open(
    dir: &Path,
    files: &CacheFiles,
    wanted: &SnapshotRequest,
    context: &TaskContext,
) -> Result<Option<Snapshot>> {
    let path = dir.join(files.name(FINISHED));
    while path.exists() {
        context.cancel.check()?;
        let locked = lock(&path, File::options().read(true), File::try_lock_shared);
        let Some(stored) = locked.map_err(|cause| files.dir.unusable(cause))?.map(Arc::new) else {
            // Another process is looking at whether it is in use.
            std::thread::sleep(POLL);
            continue;
        };
        let source = SnapshotSource {
            stored: Stored::File(&stored.file),
            file: Some(&stored),
            files,
            shard_end: None,
            damaged: &|detail| stored.damaged(detail),
        };
        match format::open(&source, wanted, context) {
            Err(error) if error.kind() == ErrorKind::State && !stored.is_at(&path) => {
                let warning = format_args!("{}; building it again", error.message());
                context.monitor.warn(Warning::DamagedCache, warning);
            }
            opened => return Ok(Some(leased(opened?, &stored))),
        }
    }
    Ok(None)
}

pub(super) fn open_or_build(
    dir: &Path,
    files: &CacheFiles,
    wanted: &SnapshotRequest,
    context: &TaskContext,
    build: BuildSnapshot,
) -> Result<(Snapshot, bool)> {
    let (path, unusable) = (dir.join(files.name(FINISHED)), |cause| files.dir.unusable(cause));
    files.dir.create()?;
    sweep(dir);
    let (mut waiting, mut has_built) = (None, false);
    loop {
        context.cancel.check()?;
        if let Some(snapshot) = open(dir, files, wanted, context)? {
            return Ok((snapshot, false));
        }
        if !path.exists()
            && let Some(claim) = Claim::take(&path).map_err(unusable)?
        {
            // The last builder may have published between the first look and the lock.
            if path.exists() {
                continue;
            } else if has_built {
                let action = format_args!("publish {}", path.display());
                return Err(Error::io(action, "another process removed it").with_help("run again"));
            }
            (waiting, has_built) = (None, true);
            let draft = claim.draft().map_err(unusable)?;
            let stored = Arc::clone(&draft.stored);
            let snapshot = draft.while_alive(|| {
                stored.write(0, &format::header())?;
                let snapshot = build(&Target::File(Arc::clone(&stored)))?;
                let _stage = context.monitor.enter("saving the snapshot");
                let end = snapshot.end_of_runs(&stored, format::HEADER_BYTES as u64)?;
                stored.write(end, &format::tail(&snapshot, wanted, None, end)?)?;
                stored.file.sync_all().map_err(unusable)?;
                Ok::<_, Error>(snapshot)
            })?;
            if draft.publish().map_err(unusable)? {
                return Ok((leased(snapshot, &stored), true));
            }
            continue;
        }
        waiting.get_or_insert_with(|| context.monitor.enter(WAITING));
        std::thread::sleep(POLL);
    }
}

/// The file's lock must last even if all the runs are in parts.
fn leased(snapshot: Snapshot, file: &Arc<StoredFile>) -> Snapshot {
    Snapshot { _lease: Some(Box::new(Arc::clone(file))), ..snapshot }
}

/// The files in `dir` that have both our kind of name and our header.
fn our_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let is_ours = |path: &PathBuf| {
        let (_, extension) = split_name(path.file_name()?.to_str()?)?;
        if ![FINISHED, UNFINISHED].contains(&extension) || !path.symlink_metadata().ok()?.is_file()
        {
            return None;
        }
        let mut start = Vec::new();
        File::open(path).ok()?.take(MAGIC.len() as u64).read_to_end(&mut start).ok()?;
        // A lock is empty, unless an earlier release built in it.
        MAGIC.starts_with(&start).then_some(())
    };
    let mut paths =
        std::fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| is_ours(path).is_some());
    paths.sort();
    Ok(paths)
}

/// Removes what dead builders left, and the parts of snapshots that are gone.
pub(super) fn sweep(dir: &Path) {
    let own = our_files(dir).unwrap_or_default();
    let locks = own.iter().filter(|path| is_lock(path)).map(|path| path.with_extension(FINISHED));
    let orphans = companions(dir).unwrap_or_default().into_iter().map(|it| it.snapshot);
    let untidy = BTreeSet::from_iter(locks.chain(orphans.filter(|path| !path.exists())));
    // A claim tidies as it ends.
    untidy.iter().for_each(|snapshot| drop(Claim::take(snapshot)));
}

fn key_of(path: &Path) -> Option<u128> {
    Some(split_name(path.file_name()?.to_str()?)?.0)
}

fn is_lock(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == UNFINISHED)
}

/// The snapshots in `dir`. Those whose key `removes` picks are removed, unless they are in use.
pub(super) fn visit_entries(
    dir: &Path,
    removes: Option<&dyn Fn(u128) -> bool>,
) -> Result<Vec<ListedSnapshot>> {
    use std::os::unix::fs::MetadataExt;
    let companions = companions(dir).unwrap_or_default();
    let visit = |path: &Path| {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let manifest = format::read_manifest(Stored::File(&file)).ok().map(|it| it.0);
        let key = key_of(path).unwrap_or_default();
        let held = match lock_alone(path) {
            Err(_) => lock(path, File::options().read(true), File::try_lock)?,
            Ok(held) => held,
        };
        let snapshot = path.with_extension(FINISHED);
        let parts = companions.iter().filter(|it| it.snapshot == snapshot);
        let sizes = parts.filter_map(|part| part.path.metadata().ok()).chain([metadata.clone()]);
        let bytes = sizes.map(|it| it.len().min(it.blocks() * 512)).sum();
        let in_use = match held {
            // A builder may be beyond the reach of this machine's locks.
            Some(lock) if is_lock(path) => is_being_built(&lock, &snapshot),
            Some(_lock) if removes.is_some_and(|removes| removes(key)) => {
                std::fs::remove_file(path).map(|()| false)?
            }
            held => held.is_none(),
        };
        let (path, built) = (path.into(), metadata.modified()?);
        Ok(format::listed(key, CacheEntry { path, bytes, built, contents: None, in_use }, manifest))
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
    if removes.is_some() {
        sweep(dir);
    }
    entries
}
