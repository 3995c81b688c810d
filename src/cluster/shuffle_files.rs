//! The files in which an executor keeps the rows that its tasks have made.
//!
//! They lie where Ballista keeps shuffle data, and so it removes them. All tasks of a stage share
//! one, so that a reader asks each executor once. Ballista's own writer is not used for rows: it
//! would copy them into Arrow, in buffers outside the pool.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::Extent;
use crate::rows::Run;
use crate::snapshot::random_number;
use crate::task::TaskContext;

const PREFIX: &str = "sql-loader-executor-";

/// An executor's folder. It is locked, so that a later one can tell if it was left by a kill.
pub(crate) struct WorkDir {
    pub path: PathBuf,
    _lock: File,
}

impl WorkDir {
    /// Ballista removes the files of a build that has been silent for so long.
    pub const KEPT_FOR: Duration = Duration::from_secs(3600);

    pub fn create(parent: &Path) -> Result<Self> {
        let create = || {
            std::fs::create_dir_all(parent)?;
            for entry in std::fs::read_dir(parent)?.flatten() {
                let is_ours =
                    entry.file_name().to_string_lossy().starts_with(&format!("{PREFIX}locked-"));
                if is_ours && File::open(entry.path()).is_ok_and(|dir| dir.try_lock().is_ok()) {
                    let _ = std::fs::remove_dir_all(entry.path());
                }
            }
            // It gets its name only once it is locked, since it would be taken for dead before.
            let draft = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
            let lock = File::open(draft.path())?;
            let word = if lock.lock().is_ok() { "locked-" } else { "" };
            let path = parent.join(format!("{PREFIX}{word}{:016x}", random_number()));
            std::fs::rename(draft.path(), &path).map(|()| Self { path, _lock: lock })
        };
        create().map_err(|cause| Error::io(format_args!("use {}", parent.display()), cause))
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.path);
    }
}

/// Where a task's output is.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Location {
    /// `HOST:PORT` of its executor.
    pub address: String,
    /// A file that is made again gets another, so an old location never reads new bytes.
    pub file: u64,
    pub start: u64,
}

/// What Ballista knows a stage's files by. It removes those of one job together.
pub(super) fn job_name(build: u64, stage: u32) -> String {
    format!("rows-{build:016x}-{stage}")
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) struct ShuffleFileId {
    pub build: u64,
    pub stage: u32,
    pub number: u64,
}

impl ShuffleFileId {
    pub fn path(self, work_dir: &Path) -> PathBuf {
        work_dir.join(job_name(self.build, self.stage)).join(format!("{:016x}", self.number))
    }
}

pub(super) struct ShuffleFiles {
    work_dir: PathBuf,
    pub address: String,
    /// By build and stage.
    files: Mutex<HashMap<(u64, u32), ShuffleFile>>,
}

struct ShuffleFile {
    number: u64,
    end: u64,
    touched: SystemTime,
    /// These hold nothing, and make it count towards `max_spill`.
    counted: Vec<Extent>,
}

impl ShuffleFiles {
    pub fn new(work_dir: PathBuf, address: String) -> Self {
        Self { work_dir, address, files: Mutex::default() }
    }

    pub fn path(&self, build: u64, stage: u32, number: u64) -> PathBuf {
        ShuffleFileId { build, stage, number }.path(&self.work_dir)
    }

    /// Forgets the files that Ballista has removed.
    pub fn recount(&self) {
        self.files.lock().retain(|&(build, stage), it| self.path(build, stage, it.number).exists());
    }

    /// Keeps all of a running build's files from Ballista's sweep.
    pub fn touch(&self, build: u64) {
        let now = SystemTime::now();
        for (&(_, stage), file) in self.files.lock().iter_mut().filter(|it| it.0.0 == build) {
            if now.duration_since(file.touched).unwrap_or_default() > WorkDir::KEPT_FOR / 8 {
                let path = self.path(build, stage, file.number);
                let _ = File::open(path).and_then(|it| it.set_modified(now));
                file.touched = now;
            }
        }
    }

    pub fn append_runs(
        &self,
        stage: (u64, u32),
        runs: Vec<Arc<Run>>,
        context: &TaskContext,
    ) -> Result<Location> {
        let len = runs.iter().map(|run| run.bytes()).sum();
        self.append_with(stage, len, context, |write| {
            runs.into_iter().try_for_each(|run| run.in_pieces(context, write))
        })
    }

    pub fn append(
        &self,
        stage: (u64, u32),
        bytes: &[u8],
        context: &TaskContext,
    ) -> Result<Location> {
        self.append_with(stage, bytes.len(), context, |write| write(bytes))
    }

    /// `fill` writes `len` bytes, in order.
    fn append_with(
        &self,
        stage: (u64, u32),
        len: usize,
        context: &TaskContext,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<Location> {
        let (file, location) = self.reserve(stage, len, context)?;
        let mut end = location.start;
        fill(&mut |bytes| {
            file.write_all_at(bytes, end).map_err(|cause| self.failure(cause))?;
            end += bytes.len() as u64;
            Ok(())
        })?;
        context.pool.spill.write_through(&file, location.start..end)?;
        Ok(location)
    }

    fn reserve(
        &self,
        (build, stage): (u64, u32),
        len: usize,
        context: &TaskContext,
    ) -> Result<(File, Location)> {
        let allocate = || context.pool.spill.allocate(len as u64);
        let counted = allocate().or_else(|_| {
            self.recount();
            allocate()
        })?;
        let mut files = self.files.lock();
        let known = files.remove(&(build, stage));
        let mut own =
            known.filter(|it| self.path(build, stage, it.number).exists()).unwrap_or_else(|| {
                let (number, touched) = (random_number(), SystemTime::now());
                ShuffleFile { number, end: 0, touched, counted: Vec::new() }
            });
        let path = self.path(build, stage, own.number);
        let opened = std::fs::create_dir_all(path.parent().unwrap_or(&path))
            .and_then(|()| File::options().write(true).create(true).truncate(false).open(&path));
        let location = Location { address: self.address.clone(), file: own.number, start: own.end };
        own.end += len as u64;
        own.counted.push(counted);
        files.insert((build, stage), own);
        Ok((opened.map_err(|cause| self.failure(cause))?, location))
    }

    fn failure(&self, cause: std::io::Error) -> Error {
        Error::io(format_args!("write a shuffle file in {}", self.work_dir.display()), cause)
            .with_help("free some space there, or name a folder on a larger disk with --spill-dir")
    }
}
