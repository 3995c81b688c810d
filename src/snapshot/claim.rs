//! A builder's files in a cache folder, and their removal once it has ended or died.
//!
//! The locks of some mounts do not span machines, so a lock that is free proves little. A draft's
//! name therefore says whose locks reach it. To all others it is alive while it is touched.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use tempfile::TempPath;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cache_dir::random_number;
use super::cache_files::{FINISHED, PART, UNFINISHED, companion};
use super::format::{self, HEADER_BYTES, Stored};
use crate::rows::StoredFile;

const BEAT: Duration = Duration::from_secs(20);
/// Long enough for clocks that disagree, and for a mount that caches times.
pub(super) const SILENCE: Duration = Duration::from_secs(600);
/// What the last word of a draft's name starts with. The scope of its lock follows.
const DRAFT: &str = "building-";

/// The lock on building a snapshot. Dropped, it removes the files that no one needs any more.
pub(super) struct Claim {
    lock: StoredFile,
    snapshot: PathBuf,
}

impl Claim {
    /// `None` if another process has it.
    pub fn take(snapshot: &Path) -> io::Result<Option<Self>> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let lock = lock(&snapshot.with_extension(UNFINISHED), &options, File::try_lock)?;
        Ok(lock.map(|lock| Self { lock, snapshot: snapshot.into() }))
    }

    pub fn draft(&self) -> io::Result<SnapshotDraft> {
        // A builder that died while this one waited may have filled the disk.
        let _ = self.tidy();
        let (number, scope) = (random_number(), lock_scope(&self.lock).unwrap_or(0));
        let path = self.snapshot.with_extension(format!("{number:016x}.{DRAFT}{scope:016x}"));
        let file = File::create_new(&path)?;
        let name = TempPath::try_from_path(path)?;
        // It is the builder's mark now, and the reader's later.
        file.lock_shared()?;
        Ok(SnapshotDraft { stored: Arc::new(stored_file(file, &self.snapshot)), name })
    }

    /// Removes all but the published parts, unless a build is under way. Says whether it did.
    fn tidy(&self) -> io::Result<bool> {
        // A builder makes its draft before its parts, and publishes before the draft goes. So in
        // this order, each part that is found is either spared or no longer needed.
        let mut litter = companions_of(&self.snapshot)?;
        if is_being_built(&self.lock, &self.snapshot) {
            return Ok(false);
        }
        match File::open(&self.snapshot) {
            Ok(file) => {
                let parts = format::read_manifest(Stored::File(&file)).map(|it| it.0.parts());
                let is_unused = |number| parts.as_ref().is_ok_and(|it| !it.contains(&number));
                litter.retain(|file| file.word != PART || is_unused(file.number));
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
        litter.iter().for_each(|file| _ = std::fs::remove_file(&file.path));
        Ok(true)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // While the lock's file stays, later runs know that there is something to tidy.
        if self.tidy().is_ok_and(|is_tidy| is_tidy) && self.lock.is_at(&self.lock.path) {
            let _ = std::fs::remove_file(&self.lock.path);
        }
    }
}

/// A snapshot being written, under a name of its own. Dropped, it is removed.
pub(super) struct SnapshotDraft {
    pub stored: Arc<StoredFile>,
    name: TempPath,
}

impl SnapshotDraft {
    /// Keeps touching the draft while `job` runs, which may write nothing for hours.
    pub fn while_alive<T>(&self, job: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            // Without the thread, a slow build may be taken for dead, and then fails.
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                while ended.recv_timeout(BEAT) == Err(mpsc::RecvTimeoutError::Timeout) {
                    let _ = self.stored.file.set_modified(SystemTime::now());
                }
            });
            job()
        })
    }

    /// Says whether it became the snapshot. It does not if another was first, or it was removed.
    pub fn publish(self) -> io::Result<bool> {
        publish(self.name, &self.stored.path)
    }
}

/// Gives `draft` the name `path`. Says false if another was first, or the draft was removed.
pub(super) fn publish(draft: TempPath, path: &Path) -> io::Result<bool> {
    let Err(refused) = draft.persist_noclobber(path) else { return Ok(true) };
    let is_late = [ErrorKind::AlreadyExists, ErrorKind::NotFound].contains(&refused.error.kind());
    if is_late || path.exists() {
        return Ok(false);
    }
    // The mount has neither exclusive renames nor hard links. At worst, this replaces a whole file
    // that was published in the same moment.
    refused.path.persist(path).map(|()| true).map_err(|refused| refused.error)
}

/// Whether `snapshot` has a draft whose builder may be alive. `held` is the lock of its claim.
pub(super) fn is_being_built(held: &StoredFile, snapshot: &Path) -> bool {
    let own_scope = lock_scope(held).map(|scope| format!("{scope:016x}"));
    let is_alive = |file: &Companion| match file.word.strip_prefix(DRAFT) {
        None => false,
        scope if scope == own_scope.as_deref() && matches!(lock_alone(&file.path), Ok(Some(_))) => {
            false
        }
        // Opening it makes a network file system fetch its time afresh.
        _ => match File::open(&file.path).and_then(|draft| draft.metadata()?.modified()) {
            Ok(touched) => touched.elapsed().unwrap_or_default() < SILENCE,
            Err(cause) => cause.kind() != ErrorKind::NotFound,
        },
    };
    companions_of(snapshot).map_or(true, |files| files.iter().any(is_alive))
}

/// Names the processes that surely see the lock `held`: those on this mount of this running kernel.
pub(super) fn lock_scope(held: &StoredFile) -> Option<u64> {
    // If it can be taken twice, locks here do nothing.
    let again = File::options().read(true).write(true).open(&held.path).ok()?;
    matches!(again.try_lock(), Err(TryLockError::WouldBlock)).then_some(())?;
    mount_scope(&held.file)
}

/// What [`lock_scope`] is for `file`, if locks work there.
pub(super) fn mount_scope(file: &File) -> Option<u64> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    Some(xxh3_64_with_seed(&boot, file.metadata().ok()?.dev()))
}

/// A file named `KEY.NUMBER.WORD`.
pub(super) struct Companion {
    pub path: PathBuf,
    /// Where the snapshot of its key is, or would be.
    pub snapshot: PathBuf,
    number: u64,
    word: String,
}

pub(super) fn companions(dir: &Path) -> io::Result<Vec<Companion>> {
    let parse = |entry: std::fs::DirEntry| {
        let name = entry.file_name();
        let (key, number, word) = companion(name.to_str()?)?;
        let snapshot = dir.join(format!("{key}.{FINISHED}"));
        Some(Companion { path: entry.path(), snapshot, number, word: word.into() })
    };
    std::fs::read_dir(dir)?.filter_map(|entry| entry.map(parse).transpose()).collect()
}

fn companions_of(snapshot: &Path) -> io::Result<Vec<Companion>> {
    let mut files = companions(snapshot.parent().unwrap_or(snapshot))?;
    files.retain(|file| file.snapshot == snapshot);
    Ok(files)
}

fn stored_file(file: File, path: &Path) -> StoredFile {
    StoredFile { file, path: path.into(), end: AtomicU64::new(HEADER_BYTES as u64) }
}

/// Opens and locks `path`. `None` if it is absent, locked by another, or was removed meanwhile.
pub(super) fn lock(
    path: &Path,
    options: &OpenOptions,
    try_lock: fn(&File) -> Result<(), TryLockError>,
) -> io::Result<Option<StoredFile>> {
    let file = match options.open(path) {
        Err(cause)
            if cause.kind() == ErrorKind::NotFound && path.parent().is_some_and(Path::is_dir) =>
        {
            return Ok(None);
        }
        other => other?,
    };
    match try_lock(&file) {
        Ok(()) => Ok(Some(stored_file(file, path)).filter(|stored| stored.is_at(path))),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

/// Holds `path` against all other users, if it has none.
pub(super) fn lock_alone(path: &Path) -> io::Result<Option<StoredFile>> {
    // Network file systems give an exclusive lock only to a writer.
    lock(path, File::options().read(true).write(true), File::try_lock)
}
