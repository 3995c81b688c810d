//! What the operating system knows and does about memory and disks.
//!
//! The calls that only Linux has are hints, and do nothing elsewhere.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Returns the heap's free pages, which glibc would otherwise keep.
pub(crate) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes no pointers, and this thread is not inside the allocator.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The tightest memory limit of this process's control group and those above it.
pub(crate) fn container_limit() -> Option<usize> {
    // Version 1 spells "no limit" as a number near the largest.
    const UNLIMITED: usize = usize::MAX / 8;
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        (Path::new(group.trim_start_matches('/')).ancestors())
            .filter_map(|group| {
                std::fs::read_to_string(Path::new(root).join(group).join(file)).ok()
            })
            .filter_map(|limit| limit.trim().parse::<usize>().ok())
            .min()
    });
    limits.min().filter(|&limit| limit < UNLIMITED)
}

/// The first of the usual temporary folders that is writable and not held in RAM.
pub(crate) fn temporary_dir_on_disk() -> Option<PathBuf> {
    let home = std::env::home_dir();
    let cache = home.as_ref().map(|home| home.join(".cache"));
    [Some(std::env::temp_dir()), Some("/var/tmp".into()), cache, home, Some(".".into())]
        .into_iter()
        .flatten()
        .find(|dir| rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok() && !in_ram(dir))
}

fn in_ram(dir: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    cfg!(target_os = "linux")
        && rustix::fs::statfs(dir).is_ok_and(|fs| matches!(fs.f_type as u32, TMPFS | RAMFS))
}

/// This process's resident size, which is quick to read again and again.
pub(crate) struct Resident {
    statm: File,
    /// The program's own way to shrink it.
    pub reclaim: fn(),
}

impl Resident {
    pub fn open(reclaim: fn()) -> Option<Self> {
        Some(Self { statm: File::open("/proc/self/statm").ok()?, reclaim })
    }

    /// The size, and the part of it that files back, which is mostly code. Allocates nothing.
    pub fn bytes_and_file_backed(&self) -> Option<(usize, usize)> {
        let mut text = [0; 96];
        let len = rustix::io::pread(&self.statm, &mut text, 0).ok()?;
        let mut fields = std::str::from_utf8(&text[..len]).ok()?.split(' ').skip(1);
        let mut next = || Some(fields.next()?.parse::<usize>().ok()? * rustix::param::page_size());
        Some((next()?, next()?))
    }
}

/// The core that this thread is on for now.
pub(super) fn current_core() -> i32 {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no arguments, and changes nothing.
    return unsafe { libc::sched_getcpu() };
    #[cfg(not(target_os = "linux"))]
    0
}

/// Frees the disk under part of a file. Where that fails, it is freed when the file closes.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn punch_hole(file: &File, offset: u64, len: u64) {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::FallocateFlags as Flags;
        let _ = rustix::fs::fallocate(file, Flags::PUNCH_HOLE | Flags::KEEP_SIZE, offset, len);
    }
}

/// Starts writing `range` to the disk, and waits for it if `wait`.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn write_behind(file: &File, range: Range<u64>, wait: bool) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsRawFd;
        let waits = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
        let flags = libc::SYNC_FILE_RANGE_WRITE | if wait { waits } else { 0 };
        let (start, len) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the call takes no pointers, and the descriptor is open while `file` is borrowed.
        if unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, flags) } != 0 {
            let error = io::Error::last_os_error();
            // Some sandboxes lack the call. A failed write is reported once, so it must not be
            // lost.
            if matches!(error.raw_os_error(), Some(libc::EIO | libc::ENOSPC)) {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// Reads `bytes` at `offset` if the page cache has them. If not, starts fetching and says false.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn read_if_cached(file: &File, offset: u64, bytes: &mut [u8]) -> bool {
    #[cfg(target_os = "linux")]
    {
        use rustix::io::{ReadWriteFlags, preadv2};
        let len = bytes.len();
        if preadv2(file, &mut [io::IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT)
            == Ok(len)
        {
            return true;
        }
        let len = std::num::NonZero::new(len as u64);
        let _ = rustix::fs::fadvise(file, offset, len, rustix::fs::Advice::WillNeed);
    }
    false
}
