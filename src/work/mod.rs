//! What every stage works with, and the threads that run its pieces.

mod team;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use arrow::array::RecordBatch;
use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Fault, Kind, MIB, MIN_LIMIT_BYTES, Pool, Spill, system};
use crate::monitor::Monitor;
use crate::tuning::Tuning;
pub(crate) use team::{
    Client, Contents, Delivery, Parcel, Remote, Replica, Response, Role, fetch, other_files,
};

/// Rows on their way through the query.
pub(crate) type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// Record batches aim at this size, and have at most [`CHUNK_ROWS`] rows. One row may be larger.
pub(crate) const CHUNK_BYTES: usize = MIB;
pub(crate) const CHUNK_ROWS: usize = 8192;

/// What each thread reserves for the chunks in its hands and the temporaries of expressions.
pub(crate) const SCRATCH_BYTES: usize = 6 * MIB;
/// A thread is started only for this much of the pool. It usually needs a run and a reader.
const THREAD_BYTES: usize = 40 * MIB;
/// Plans and expressions are walked by recursion. Only the pages that are touched count.
const STACK_BYTES: usize = 64 * MIB;

/// The means of one loader. Clones share them.
#[derive(Clone)]
pub(crate) struct Work {
    pub pool: Arc<Pool>,
    pub spill: Arc<Spill>,
    pub monitor: Monitor,
    pub threads: usize,
    pub tuning: Tuning,
    /// The work stops when any of these is set. The last is this scope's own.
    pub stops: Vec<Arc<AtomicBool>>,
    /// `None` on one machine, and inside any job.
    pub role: Option<Role>,
}

impl Work {
    /// The means for small errands that belong to no loader.
    pub fn minimal() -> Self {
        let monitor = Monitor::default();
        Self {
            pool: Pool::new(MIN_LIMIT_BYTES, None, Fault::on_call(0, &monitor)),
            spill: Spill::new(None, None, Fault::on_call(0, &monitor)),
            monitor,
            threads: 1,
            tuning: Tuning::default(),
            stops: vec![Arc::default()],
            role: None,
        }
    }

    /// Tidies up after work that may have been stopped. It gives up after a few seconds.
    pub fn briefly<T>(errand: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let (work, (done, is_done)) = (&Self::minimal(), mpsc::channel::<()>());
        std::thread::scope(|scope| {
            let timer = thread().spawn_scoped(scope, move || {
                let _ = is_done.recv_timeout(Duration::from_secs(5));
                work.stop();
            });
            timer.map_err(|cause| Error::io("start a thread", cause))?;
            let _done = done;
            errand(work)
        })
    }
    /// The same means, for work that [`stop`](Self::stop) can end without ending the rest.
    pub fn scope(&self) -> Self {
        let mut scope = self.clone();
        scope.stops.push(Arc::default());
        scope
    }

    pub fn stop(&self) {
        if let Some(stop) = self.stops.last() {
            stop.store(true, Ordering::Relaxed);
        }
    }

    /// Fails once the work is stopped. Every loop that can run long calls this.
    pub fn check(&self) -> Result<()> {
        if self.monitor.is_stopped() || self.stops.iter().any(|stop| stop.load(Ordering::Relaxed)) {
            return Err(Error::closed());
        }
        self.monitor.check_warnings()
    }

    /// The threads that the pool has room for.
    pub fn affordable_threads(&self) -> usize {
        (self.pool.budget().pool_bytes / THREAD_BYTES).clamp(1, self.threads)
    }

    /// Runs `job` for each of `0..count` on as many threads as fit, and gives the results in order.
    ///
    /// A job that runs out of memory beside others is run again with one thread fewer, so a job
    /// must leave nothing behind when it fails. Only running out alone is an error.
    pub fn each<T: Send>(
        &self,
        count: usize,
        job: impl Fn(usize, &Work) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let threads = self.affordable_threads().min(count);
        let scope = Self { role: None, ..self.scope() };
        let waiting = Mutex::new((0..count).rev().collect::<Vec<_>>());
        let done = Mutex::new(Vec::with_capacity(count));
        let failure = Mutex::new(None);
        let drain = |alone: bool| {
            while let Some(index) = { waiting.lock().pop() } {
                let result = guarded(|| {
                    scope.check()?;
                    let _scratch = self.pool.reserve(Kind::Query, SCRATCH_BYTES, "a thread")?;
                    job(index, &scope)
                });
                match result {
                    Ok(value) => done.lock().push((index, value)),
                    Err(error) if error.kind() == ErrorKind::Memory && !alone => {
                        tracing::debug!(%error, "going on with one thread fewer");
                        waiting.lock().push(index);
                        return system::trim_heap();
                    }
                    Err(error) => {
                        failure.lock().get_or_insert(error);
                        return scope.stop();
                    }
                }
            }
        };
        if threads > 1 {
            std::thread::scope(|threads_scope| {
                // If the system refuses a thread, the others, or the last pass below, take its share.
                for _ in 1..threads {
                    let _ = thread().spawn_scoped(threads_scope, || drain(false));
                }
                drain(false);
            });
        }
        drain(true);
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }
        let mut done = done.into_inner();
        done.sort_unstable_by_key(|(index, _)| *index);
        Ok(done.into_iter().map(|(_, value)| value).collect())
    }
}

pub(crate) fn thread() -> std::thread::Builder {
    std::thread::Builder::new().name("sql-loader".into()).stack_size(STACK_BYTES)
}

/// Turns a panic into an error, so that no caller waits for a thread that has died.
pub(crate) fn guarded<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::internal(format!("internal error: {text}"))
            .with_help("please report this, with the spec that caused it"))
    })
}

/// Runs `job` on a thread with a deep stack and no async runtime, and waits for it.
pub(crate) fn on_own_thread<T: Send>(job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let handle = thread()
            .spawn_scoped(scope, || guarded(job))
            .map_err(|cause| Error::io("start a thread", cause))?;
        handle.join().unwrap_or_else(|_| Err(Error::internal("a thread died")))
    })
}
