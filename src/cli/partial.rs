//! A file that appears whole or not at all.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::guard;

/// It is written under a hidden name beside its own, and removed unless it is kept.
pub struct PartialFile {
    path: PathBuf,
    hidden: Option<PathBuf>,
}

impl PartialFile {
    pub fn create(path: &Path) -> io::Result<(Self, File)> {
        // A device, a pipe or a link, such as /dev/stdout, is written through and never replaced.
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Ok((Self { path: path.into(), hidden: None }, File::create(path)?));
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let hidden = path.with_file_name(format!(".{name}.{}.partial", std::process::id()));
        let file = File::create(guard::UNFINISHED.lock().insert(hidden.clone()))?;
        Ok((Self { path: path.into(), hidden: Some(hidden) }, file))
    }

    pub fn keep(mut self) -> io::Result<()> {
        self.hidden.iter().try_for_each(|hidden| std::fs::rename(hidden, &self.path))?;
        self.hidden = None;
        Ok(())
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        let _ = self.hidden.as_ref().map(std::fs::remove_file);
    }
}
