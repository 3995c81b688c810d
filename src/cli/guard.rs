//! What only a whole program may do: handle signals, and watch its own resident size.
//!
//! The pool cannot see inside an expression, so `repeat('x', 1e9)` would pass any limit. The
//! allocator here looks at the process's real size whenever a megabyte has been asked for,
//! and ends the program with an error before the limit is passed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGURG, SIGXFSZ};
use sql_loader::Monitor;

use crate::trim::{trim_code, trim_heap};

const MIB: usize = 1 << 20;
/// Each thread looks at the resident size after asking for this much.
const CHECK_EVERY_BYTES: usize = MIB;
/// For what all the threads may take before they next look.
const MARGIN_BYTES: usize = 6 * MIB;
/// How long a stopped run may take to tidy up before it is ended anyway.
const GRACE: Duration = Duration::from_millis(500);
const WAKE_UPS: u32 = 10;

static LIMIT_BYTES: AtomicUsize = AtomicUsize::new(usize::MAX);
/// Half of the grace has gone, so a write that still waits must fail.
static IS_OVERDUE: AtomicBool = AtomicBool::new(false);
static STATM: OnceLock<std::fs::File> = OnceLock::new();
/// The output file that is half written, which must not outlive the program.
pub static UNFINISHED: Mutex<Option<PathBuf>> = Mutex::new(None);

thread_local!(static UNCHECKED_BYTES: Cell<usize> = const { Cell::new(0) });

struct Guarded;

#[global_allocator]
static ALLOCATOR: Guarded = Guarded;

// SAFETY: every call is passed on unchanged to the system allocator. `admit` neither allocates
// nor unwinds.
unsafe impl GlobalAlloc for Guarded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        admit(layout.size());
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        admit(layout.size());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // The system grows a block in place, unless it is over-aligned as Arrow's buffers are.
        admit(if layout.align() > 16 { new_size } else { new_size.saturating_sub(layout.size()) });
        // SAFETY: as above.
        unsafe { System.realloc(pointer, layout, new_size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[inline]
fn admit(bytes: usize) {
    let unchecked = UNCHECKED_BYTES.get().saturating_add(bytes);
    UNCHECKED_BYTES.set(if unchecked < CHECK_EVERY_BYTES { unchecked } else { 0 });
    if unchecked >= CHECK_EVERY_BYTES {
        check(bytes);
    }
}

#[cold]
fn check(bytes: usize) {
    let limit = LIMIT_BYTES.load(Ordering::Relaxed);
    let wanted =
        || resident_bytes().unwrap_or(0).saturating_add(bytes).saturating_add(MARGIN_BYTES);
    if limit == usize::MAX || wanted() <= limit - limit / 16 {
        return;
    }
    trim_heap();
    if wanted() > limit {
        trim_code();
    }
    if wanted() > limit {
        give_up(bytes, wanted(), limit);
    }
}

fn give_up(bytes: usize, wanted: usize, limit: usize) -> ! {
    if LIMIT_BYTES.swap(usize::MAX, Ordering::Relaxed) == usize::MAX {
        // Another thread is already saying it.
        loop {
            std::thread::sleep(GRACE);
        }
    }
    let _ = writeln!(
        std::io::stderr(),
        "{}error: an expression is building a value that would pass the memory limit of {} MiB (it now asks for {} MiB more)\n\
         help: make the value smaller (look at repeat, range, array_agg and long lists), or raise --memory to at least {}MiB",
        if rustix::termios::isatty(std::io::stderr()) { "\r\x1b[K" } else { "" },
        limit / MIB,
        bytes.div_ceil(MIB),
        (wanted / MIB).saturating_mul(2).next_multiple_of(64),
    );
    end_now(1)
}

fn end_now(status: i32) -> ! {
    // Holding the lock to the end keeps the main thread from starting another file.
    let unfinished = UNFINISHED.try_lock();
    unfinished.iter().flat_map(|path| path.iter()).for_each(|path| _ = std::fs::remove_file(path));
    signal_hook::low_level::exit(status)
}

/// From now on, the program ends with an error rather than pass `limit_bytes`.
pub fn enforce(limit_bytes: usize) {
    if let Ok(file) = std::fs::File::open("/proc/self/statm") {
        STATM.get_or_init(|| file);
    }
    LIMIT_BYTES.store(limit_bytes, Ordering::Relaxed);
}

pub fn limit_bytes() -> Option<usize> {
    Some(LIMIT_BYTES.load(Ordering::Relaxed)).filter(|&limit| limit != usize::MAX)
}

pub fn resident_bytes() -> Option<usize> {
    let mut text = [0; 96];
    let len = rustix::io::pread(STATM.get()?, &mut text, 0).ok()?;
    let pages: usize = std::str::from_utf8(&text[..len]).ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}

pub fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// Left alone, glibc keeps ever larger freed blocks. These bounds keep the chunks that are made
/// and freed all the time, and give anything larger straight back.
pub fn tune_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes no pointers, and no other thread has started.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 * MIB as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 * MIB as i32);
    }
}

pub struct Interrupts(Arc<AtomicI32>);

/// On Ctrl-C or a request to end, stops the loader, and ends the program if that takes long.
pub fn watch_signals(monitor: &Monitor) -> Interrupts {
    let (received, monitor) = (Arc::new(AtomicI32::new(0)), monitor.clone());
    let interrupts = Interrupts(Arc::clone(&received));
    // SAFETY: the call takes nothing and cannot fail.
    let main_thread = unsafe { libc::pthread_self() } as usize;
    // With SIGXFSZ handled, a file that outgrows `ulimit -f` is an error and not a crash. SIGHUP is
    // left alone if it is ignored, as under nohup.
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    if let Ok(mut signals) =
        signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGXFSZ].into_iter().chain(hangup))
    {
        std::thread::spawn(move || {
            let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) else { return };
            received.store(signal, Ordering::Relaxed);
            monitor.stop();
            std::thread::sleep(GRACE / 2);
            IS_OVERDUE.store(true, Ordering::Relaxed);
            // More than once, since the thread may be just about to wait.
            for _ in 0..WAKE_UPS {
                wake(main_thread as libc::pthread_t);
                std::thread::sleep(GRACE / 2 / WAKE_UPS);
            }
            end_now(128 + signal)
        });
    }
    interrupts
}

/// Makes the system call that `thread` is waiting in return, with a signal that does nothing else.
fn wake(thread: libc::pthread_t) {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: all zeros is a valid `sigaction`, here without SA_RESTART, and its handler does
    // nothing. The thread is the main one, which lives as long as the process.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as extern "C" fn(i32) as usize;
        libc::sigaction(SIGURG, &action, std::ptr::null_mut());
        libc::pthread_kill(thread, SIGURG);
    }
}

/// A pipe whose reader may have stopped reading. After a signal, writing to it fails in time for
/// the run to save its state.
pub struct Interruptible(pub File);

impl Write for Interruptible {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match IS_OVERDUE.load(Ordering::Relaxed) {
            true => Err(io::Error::other("interrupted")),
            false => self.0.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Interrupts {
    pub fn signal(&self) -> Option<i32> {
        Some(self.0.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
    }

    /// The status that shells give a program which a signal ended.
    pub fn exit(&self) -> ExitCode {
        let _ = writeln!(std::io::stderr(), "interrupted");
        ExitCode::from(128 + self.signal().unwrap_or(0) as u8)
    }
}
