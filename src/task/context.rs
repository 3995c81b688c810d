//! What a task runs with.

use std::sync::Arc;

use super::cancel::CancelToken;
use super::threads::Threads;
use crate::memory::Pool;
use crate::monitor::Monitor;
use crate::tuning::Tuning;

/// Nothing in it tells where the task runs, or may change its result.
#[derive(Clone)]
pub(crate) struct TaskContext {
    pub pool: Arc<Pool>,
    pub cancel: CancelToken,
    pub monitor: Monitor,
    pub tuning: Tuning,
}

impl TaskContext {
    pub fn with_cancel(&self, cancel: CancelToken) -> Self {
        Self { cancel, ..self.clone() }
    }

    /// For work that can be cancelled without the rest.
    pub fn child(&self) -> Self {
        self.with_cancel(self.cancel.child())
    }

    pub fn threads(&self, count: usize) -> Threads {
        Threads { count, pool: Arc::clone(&self.pool), cancel: self.cancel.clone() }
    }
}
