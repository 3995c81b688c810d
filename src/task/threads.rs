//! Running jobs side by side, on as many threads as the memory allows.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::cancel::CancelToken;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, MIB, Pool, Reservation, system};

/// What each thread reserves for the chunks in its hands and the temporaries of expressions.
const SCRATCH_BYTES: usize = 6 * MIB;
/// A thread is started only for this much of the pool. It usually needs a run and a reader.
const THREAD_BYTES: usize = 40 * MIB;
/// Plans and expressions are walked by recursion. Only the pages that are touched count.
const STACK_BYTES: usize = 64 * MIB;

#[derive(Clone)]
pub(crate) struct Threads {
    pub count: usize,
    pub pool: Arc<Pool>,
    pub cancel: CancelToken,
}

impl Threads {
    /// The threads that the pool has room for.
    pub fn affordable(&self) -> usize {
        (self.pool.budget().pool_bytes / THREAD_BYTES).clamp(1, self.count)
    }

    /// Runs `job` for each of `0..count`, and gives the results in order. A job gets these threads
    /// with a token that the failure of another cancels.
    ///
    /// A job that runs out of memory beside others is run again with one thread fewer, so a job
    /// must leave nothing behind when it fails. Only running out alone is an error.
    pub fn map<T: Send>(
        &self,
        count: usize,
        job: impl Fn(usize, &Self) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let threads = self.affordable().min(count);
        let scope = Self { cancel: self.cancel.child(), ..self.clone() };
        let waiting = Mutex::new((0..count).rev().collect::<Vec<_>>());
        let done = Mutex::new(Vec::with_capacity(count));
        let failure = Mutex::new(None);
        let drain = |alone: bool| {
            while let Some(index) = { waiting.lock().pop() } {
                let result = guarded(|| {
                    scope.cancel.check()?;
                    let _scratch = reserve_scratch(&self.pool)?;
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
                        return scope.cancel.cancel();
                    }
                }
            }
        };
        if threads > 1 {
            std::thread::scope(|threads_scope| {
                // If the system refuses a thread, the others, or the last pass below, take its
                // share.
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

/// Held by each thread while it runs a task.
pub(crate) fn reserve_scratch(pool: &Arc<Pool>) -> Result<Reservation> {
    pool.reserve(Kind::Query, SCRATCH_BYTES, "a thread")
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
