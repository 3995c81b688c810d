//! Spill files. They have no name, so the system removes them however the process ends.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::budget::show_bytes;
use super::fault::Fault;
use super::report::Usage;
use super::system;
use crate::error::{Error, Result};

/// Writes to one file take turns in the kernel, so a few are open. All stages share them.
const FILES: usize = 4;
/// Extents start on a file system block, so that freeing one frees all of its disk.
const DISK_BLOCK_BYTES: u64 = 4096;

pub(crate) struct Spill {
    chosen_dir: Option<PathBuf>,
    max_bytes: Option<u64>,
    /// Under a container's limit, dirty pages count as memory until they are written out.
    write_through: bool,
    state: Mutex<SpillState>,
    fault: Fault,
}

#[derive(Default)]
struct SpillState {
    dir: Option<PathBuf>,
    /// Each file closes when its last extent goes. With it is the offset of its end.
    files: [(Weak<File>, u64); FILES],
    next_file: usize,
    usage: Usage,
    written_bytes: u64,
}

impl Spill {
    pub fn new(dir: Option<PathBuf>, max_bytes: Option<u64>, fault: Fault) -> Arc<Self> {
        Arc::new(Self {
            chosen_dir: dir,
            max_bytes,
            write_through: system::container_limit().is_some(),
            state: Mutex::default(),
            fault,
        })
    }

    /// The folder that spill files go to, if there is a suitable one.
    pub fn dir(&self) -> Option<PathBuf> {
        self.chosen_dir.clone().or_else(system::temporary_dir_on_disk)
    }

    pub fn max_bytes(&self) -> Option<u64> {
        self.max_bytes
    }

    /// Bytes on disk, and bytes written in all.
    pub fn usage(&self) -> (Usage, u64) {
        let state = self.state.lock();
        (state.usage, state.written_bytes)
    }

    /// Sets aside `len` bytes of a spill file, until the result is dropped.
    pub fn allocate(self: &Arc<Self>, len: u64) -> Result<Extent> {
        let mut state = self.state.lock();
        let total = state.usage.current_bytes as u64 + len;
        if let Some(max_bytes) = self.max_bytes.filter(|&max_bytes| total > max_bytes) {
            let cause = format!("it needs more than max_spill, {}", show_bytes(max_bytes));
            return Err(Error::io("spill this query", cause)
                .with_help("raise --max-spill or --memory, or select fewer rows or columns"));
        }
        let slot = state.next_file;
        state.next_file = (slot + 1) % FILES;
        let file = match state.files[slot].0.upgrade() {
            Some(file) => file,
            None => {
                let file = Arc::new(self.create_file(&mut state)?);
                state.files[slot] = (Arc::downgrade(&file), 0);
                file
            }
        };
        let start = state.files[slot].1;
        state.files[slot].1 += len.next_multiple_of(DISK_BLOCK_BYTES);
        state.usage.current_bytes = total as usize;
        state.usage.peak_bytes = state.usage.peak_bytes.max(total as usize);
        state.written_bytes += len;
        Ok(Extent { spill: Arc::clone(self), file, start, len })
    }

    /// For a stretch of another file that has just been written, as a spill file's would be.
    #[cfg(feature = "cluster")]
    pub fn write_through(&self, file: &File, range: std::ops::Range<u64>) -> Result<()> {
        let written = self.write_through.then(|| system::write_behind(file, range, true));
        written.unwrap_or(Ok(())).map_err(|cause| self.failure("write", cause))
    }

    /// A spill file for the caller alone, which is not counted with the others.
    pub fn whole_file(&self) -> Result<File> {
        self.create_file(&mut self.state.lock())
    }

    fn create_file(&self, state: &mut SpillState) -> Result<File> {
        let dir = state.dir.take().or_else(|| self.dir()).ok_or_else(|| {
            Error::io("spill", "no temporary folder is both writable and on a real disk")
                .with_help("name a folder with --spill-dir")
        })?;
        let dir = state.dir.insert(dir);
        std::fs::create_dir_all(&*dir).and_then(|()| tempfile::tempfile_in(&*dir)).map_err(
            |cause| {
                Error::io(format_args!("create a spill file in {}", dir.display()), cause)
                    .with_help("name a writable folder with --spill-dir")
            },
        )
    }

    fn failure(&self, action: &str, cause: io::Error) -> Error {
        let state = self.state.lock();
        let dir = state.dir.clone().unwrap_or_default();
        let so_far = show_bytes(state.usage.current_bytes as u64);
        Error::io(
            format_args!("{action} a spill file in {} (with {so_far} spilled)", dir.display()),
            cause,
        )
        .with_help("free some space there, or name a folder on a larger disk with --spill-dir")
    }
}

/// A stretch of a spill file.
pub(crate) struct Extent {
    spill: Arc<Spill>,
    file: Arc<File>,
    start: u64,
    len: u64,
}

impl Extent {
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        debug_assert!(offset + bytes.len() as u64 <= self.len);
        let written = if self.spill.fault.strikes() {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            self.file.write_all_at(bytes, self.start + offset)
        };
        written.map_err(|cause| self.spill.failure("write", cause))?;
        if self.spill.write_through {
            let (end, last) = (offset + bytes.len() as u64, self.len);
            system::write_behind(&self.file, self.start..self.start + end, end == last)
                .map_err(|cause| self.spill.failure("write", cause))?;
        }
        Ok(())
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        (self.file.read_exact_at(bytes, self.start + offset))
            .map_err(|cause| self.spill.failure("read", cause))
    }

    /// The file that holds the extent, and where in it the extent starts.
    pub fn location(&self) -> (&File, u64) {
        (&self.file, self.start)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.spill.state.lock().usage.current_bytes -= self.len as usize;
        if Arc::strong_count(&self.file) > 1 {
            system::punch_hole(&self.file, self.start, self.len.next_multiple_of(DISK_BLOCK_BYTES));
        }
    }
}
