//! A folder on this machine that keeps the blocks which its ranks have downloaded.
//!
//! Each run has a sparse file. A block is there if it matches its checksum, so ranks need not agree
//! on anything, and no crash or eviction can mislead one.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_128;

use super::run::{Run, sound_rows};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Kind};
use crate::task::TaskContext;
use crate::warning::Warning;

const EXTENSION: &str = "blocks";
/// Holds the length of all the files together. Whoever adds or removes one has its lock.
const TOTAL: &str = "sql-loader-blocks.total";

pub(crate) struct LocalCache {
    dir: PathBuf,
    most_bytes: u64,
    /// What was used since stays. An epoch reads all once, so to evict that would keep nothing.
    started: SystemTime,
    is_full: AtomicBool,
}

impl LocalCache {
    pub fn open(dir: &Path, most_bytes: Option<u64>) -> Result<Self> {
        let cache = Self {
            dir: dir.into(),
            most_bytes: most_bytes.unwrap_or(u64::MAX),
            started: SystemTime::now(),
            is_full: AtomicBool::new(false),
        };
        let count = || {
            std::fs::create_dir_all(dir)?;
            cache.lock_total()?.write_all_at(&cache.shrink(cache.most_bytes)?.to_le_bytes(), 0)
        };
        count().map_err(|cause| {
            Error::io(format_args!("use {} as a local cache", dir.display()), cause)
                .with_help("name a writable folder on this machine with --local-cache")
        })?;
        Ok(cache)
    }

    fn path(&self, run: &Run) -> PathBuf {
        // Neither is enough: a shard can be built again with other rows, and checksums are short.
        let place = run.remote_range(run.all()).map(|(part, range)| (part.id(), range));
        let name = xxh3_128(format!("{:?}", (place, run.digest)).as_bytes());
        self.dir.join(format!("v2-{name:032x}.{EXTENSION}"))
    }

    /// Gives `take` each of `blocks` that is here, with its offset in the run. Returns the others.
    pub(super) fn read(
        &self,
        run: &Run,
        blocks: Range<usize>,
        take: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
        context: &TaskContext,
    ) -> Result<Vec<Range<usize>>> {
        let Ok(file) = File::open(self.path(run)) else { return Ok(vec![blocks]) };
        let _ = file.set_modified(SystemTime::now());
        let largest = blocks.clone().map(|block| run.bytes_in(block..block + 1).len()).max();
        let mut buffer =
            Buffer::new(&context.pool, Kind::Readers, largest.unwrap_or(0), "a block of rows")?;
        let mut lacking: Vec<Range<usize>> = Vec::new();
        for block in blocks {
            context.cancel.check()?;
            let range = run.bytes_in(block..block + 1);
            let bytes = &mut buffer[..range.len()];
            let is_read = file.read_exact_at(bytes, range.start as u64).is_ok();
            match lacking.last_mut() {
                _ if is_read && sound_rows(block, bytes).is_some() => take(range.start, bytes)?,
                Some(last) if last.end == block => last.end += 1,
                _ => lacking.push(block..block + 1),
            }
        }
        Ok(lacking)
    }

    /// Keeps `bytes` of `run`, if there is room. The run goes on without them if that fails.
    pub(super) fn write(&self, run: &Run, offset: usize, bytes: &[u8], context: &TaskContext) {
        let written = match File::options().write(true).open(self.path(run)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => self.create(run),
            opened => opened.map(Some),
        }
        .and_then(|file| file.map_or(Ok(()), |file| file.write_all_at(bytes, offset as u64)));
        if let Err(cause) = written {
            self.is_full.store(true, Ordering::Relaxed);
            context.monitor.warn(
                Warning::CacheSize,
                format_args!("{} keeps no more downloads: {cause}", self.dir.display()),
            );
        }
    }

    /// `None` if there is no room for all of the run.
    fn create(&self, run: &Run) -> io::Result<Option<File>> {
        if self.is_full.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let (total, len, mut used) = (self.lock_total()?, run.bytes() as u64, [0; 8]);
        total.read_exact_at(&mut used, 0)?;
        let mut used = u64::from_le_bytes(used);
        if used.saturating_add(len) > self.most_bytes {
            // Shrinking lists the whole folder, so it frees more than one run needs.
            used = self.shrink(self.most_bytes.saturating_sub(len.max(self.most_bytes / 16)))?;
        }
        let is_full = used.saturating_add(len) > self.most_bytes;
        let is_new = !is_full && !self.path(run).exists();
        self.is_full.store(is_full, Ordering::Relaxed);
        total.write_all_at(&(used + if is_new { len } else { 0 }).to_le_bytes(), 0)?;
        let create = || {
            let file =
                File::options().write(true).create(true).truncate(false).open(self.path(run))?;
            file.set_len(len).map(|()| file)
        };
        (!is_full).then(create).transpose()
    }

    fn lock_total(&self) -> io::Result<File> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(self.dir.join(TOTAL))?;
        file.lock().map(|()| file)
    }

    /// Removes what was used least recently, down to `most_bytes`. Gives the bytes that are left.
    fn shrink(&self, most_bytes: u64) -> io::Result<u64> {
        let mut files = Vec::new();
        for entry in std::fs::read_dir(&self.dir)? {
            let (path, metadata) = entry.and_then(|it| Ok((it.path(), it.metadata()?)))?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with("v2-") && path.extension() == Some(EXTENSION.as_ref()) {
                files.push((metadata.modified()?, metadata.len(), path));
            }
        }
        files.sort_unstable();
        let mut used: u64 = files.iter().map(|file| file.1).sum();
        for (_, len, path) in files.into_iter().take_while(|file| file.0 < self.started) {
            if used > most_bytes {
                std::fs::remove_file(path)?;
                used -= len;
            }
        }
        Ok(used)
    }
}
