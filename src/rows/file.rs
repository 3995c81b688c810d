//! A file of the cache, and what is said when one is damaged.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use crate::error::{Error, Result};
use crate::memory::{MIB, system};

/// Runs are appended in whatever order they finish.
#[derive(Debug)]
pub(crate) struct StoredFile {
    pub file: File,
    pub path: PathBuf,
    pub end: AtomicU64,
}

impl StoredFile {
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // It is synced before it is published, so the disk may as well start now.
        let written = offset..offset + bytes.len() as u64;
        let earlier =
            offset.saturating_sub(64 * MIB as u64)..offset.saturating_sub(32 * MIB as u64);
        (self.file.write_all_at(bytes, offset))
            .and_then(|()| system::write_behind(&self.file, written, false))
            .and_then(|()| match earlier.is_empty() {
                true => Ok(()),
                false => system::write_behind(&self.file, earlier, true),
            })
            .map_err(|cause| self.failure(cause))
    }

    fn failure(&self, cause: std::io::Error) -> Error {
        Error::io(format_args!("write {}", self.path.display()), cause)
            .with_help("free some space there, or name another folder with --cache")
    }

    /// Whether `path` still names this file.
    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        std::fs::metadata(path)
            .map(identity)
            .is_ok_and(|named| self.file.metadata().map(identity).is_ok_and(|own| own == named))
    }

    /// Also removes the file, so that the next run builds a sound one.
    pub fn damaged(&self, detail: impl Display) -> Error {
        let removed = !self.is_at(&self.path) || std::fs::remove_file(&self.path).is_ok();
        damaged(self.path.display(), detail, removed)
    }
}

/// Files that are written, and must be synced before anything refers to them. The disk takes each
/// while the next is made, and one commit of its journal serves many.
#[derive(Default)]
pub(crate) struct UnsyncedFiles(RefCell<Vec<StoredFile>>);

impl UnsyncedFiles {
    pub fn add(&self, file: StoredFile) -> Result<()> {
        const MOST_OPEN: usize = 16;
        self.0.borrow_mut().push(file);
        if self.0.borrow().len() < MOST_OPEN { Ok(()) } else { self.sync() }
    }

    pub fn sync(&self) -> Result<()> {
        self.0
            .take()
            .iter()
            .try_for_each(|it| it.file.sync_data().map_err(|cause| it.failure(cause)))
    }
}

pub(crate) fn damaged(snapshot: impl Display, detail: impl Display, is_removed: bool) -> Error {
    Error::state(format!("the snapshot {snapshot} is damaged: {detail}")).with_help(
        match is_removed {
            true => "it has been removed, and the next run builds it again",
            false => "delete that file, and the next run builds it again",
        },
    )
}
