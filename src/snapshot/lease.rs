//! A file that tells other processes that its writer is alive, and is removed when that ends.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tempfile::TempPath;

use super::cache_dir::{CacheDir, CacheLocation, DRAFT, random_number};
use super::claim::{self, lock_scope, mount_scope};
use crate::error::Result;
use crate::rows::StoredFile;
use crate::store::FileInfo;
use crate::task::CancelToken;

/// Readers are many, so they beat slowly.
const BEAT: Duration = Duration::from_secs(12);
/// In an object store, a process that is silent for this long is taken to have died.
pub(super) const SILENCE: Duration = Duration::from_secs(30);

pub(crate) struct Lease {
    dir: CacheDir,
    name: String,
    /// In a folder, the file with its lock.
    file: Option<File>,
    /// In an object store, what keeps writing it.
    beating: Mutex<Option<Box<dyn Send>>>,
    process: u32,
}

impl Lease {
    /// In a folder, a dash and the scope of the lock are added to `name`.
    pub(super) fn hold(
        dir: &CacheDir,
        name: &str,
        text: &str,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let folder = match &dir.location {
            CacheLocation::Folder(folder) => folder,
            CacheLocation::Bucket(remote_dir) => {
                remote_dir.write(name, text.to_owned().into(), cancel)?;
                return Self::keep(dir, name.into(), text, BEAT);
            }
        };
        dir.create()?;
        // It gets its name only once it is locked, since it would be taken for dead before.
        let path = folder.join(format!("{name}.{:016x}.{DRAFT}", random_number()));
        let create = || {
            let held = StoredFile { file: File::create_new(&path)?, path, end: 0.into() };
            let draft = TempPath::try_from_path(&held.path)?;
            held.file.lock()?;
            (&held.file).write_all(text.as_bytes())?;
            let name = format!("{name}-{:016x}", lock_scope(&held).unwrap_or(0));
            draft.persist(folder.join(&name))?;
            Ok::<_, io::Error>((name, Some(held.file)))
        };
        let (name, file) = create().map_err(|cause| dir.unusable(cause))?;
        Ok(Self {
            dir: dir.clone(),
            name,
            file,
            beating: Mutex::default(),
            process: std::process::id(),
        })
    }

    /// For an object that is there already. It gets new contents, after `text`, every `period`.
    pub(super) fn keep(dir: &CacheDir, name: String, text: &str, period: Duration) -> Result<Self> {
        let beating = dir.remote_dir().map(|it| it.keep_fresh(&name, text, period)).transpose()?;
        let beating = Mutex::new(beating.map(|beating| Box::new(beating) as _));
        Ok(Self { dir: dir.clone(), name, file: None, beating, process: std::process::id() })
    }

    /// For a file that is there already, and that `file` has locked.
    pub(super) fn of_lock(dir: &CacheDir, name: String, file: File) -> Self {
        let (dir, file) = (dir.clone(), Some(file));
        Self { dir, name, file, beating: Mutex::default(), process: std::process::id() }
    }

    /// For the machines that this one's locks do not reach.
    pub(super) fn touch(&self) {
        self.file.iter().for_each(|file| _ = file.set_modified(SystemTime::now()));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let beating = self.beating.get_mut().take();
        if self.process != std::process::id() {
            // After a fork, it is the parent's.
            return std::mem::forget(beating);
        }
        drop(beating);
        // If this fails, the lease runs out.
        let _ = self.dir.remove(&[&self.name], &CancelToken::for_cleanup());
    }
}

/// Whether `item`, which [`Lease::hold`] wrote, may still be held.
pub(super) fn is_alive(dir: &CacheDir, item: &FileInfo) -> bool {
    let Some(path) = dir.path(&item.name) else { return is_fresh(item) };
    let file = match File::open(path) {
        Ok(file) => file,
        Err(cause) => return cause.kind() != io::ErrorKind::NotFound,
    };
    let own_scope = mount_scope(&file).map(|scope| format!("-{scope:016x}"));
    let is_within_reach = own_scope.is_some_and(|scope| item.name.ends_with(&scope));
    file.try_lock_shared().is_err()
        || !is_within_reach && item.modified.elapsed().unwrap_or_default() < claim::SILENCE
}

/// For an object in a store.
pub(super) fn is_fresh(item: &FileInfo) -> bool {
    item.modified.elapsed().unwrap_or_default() < SILENCE
}
