//! Asking work on other threads to end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Error, Result};
use crate::monitor::Monitor;

/// Clones share one state.
#[derive(Clone)]
pub(crate) struct CancelToken {
    /// The ancestors' flags, and then its own.
    flags: Vec<Arc<AtomicBool>>,
    monitor: Option<Monitor>,
    deadline: Option<Instant>,
}

impl Default for CancelToken {
    fn default() -> Self {
        Self { flags: vec![Arc::default()], monitor: None, deadline: None }
    }
}

impl CancelToken {
    /// For tidying up after work that may have been cancelled. It gives up after a few seconds.
    pub fn for_cleanup() -> Self {
        Self { deadline: Some(Instant::now() + Duration::from_secs(5)), ..Self::default() }
    }

    /// The same token, which also fails once `monitor` is stopped or has refused a warning.
    pub fn watching(self, monitor: &Monitor) -> Self {
        Self { monitor: Some(monitor.clone()), ..self }
    }

    /// A token that is cancelled with this one, and can be cancelled without it.
    pub fn child(&self) -> Self {
        let mut child = self.clone();
        child.flags.push(Arc::default());
        child
    }

    pub fn cancel(&self) {
        self.flags.last().inspect(|own| own.store(true, Ordering::Relaxed));
    }

    /// Every loop that can run long calls this.
    pub fn check(&self) -> Result<()> {
        if self.flags.iter().any(|flag| flag.load(Ordering::Relaxed))
            || self.monitor.as_ref().is_some_and(Monitor::is_stopped)
            || self.deadline.is_some_and(|deadline| Instant::now() > deadline)
        {
            return Err(Error::closed());
        }
        self.monitor.as_ref().map_or(Ok(()), Monitor::check_warnings)
    }

    /// Waits for a lock that may be held for long.
    pub fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        loop {
            self.check()?;
            if let Some(guard) = mutex.try_lock_for(Duration::from_millis(50)) {
                return Ok(guard);
            }
        }
    }
}
