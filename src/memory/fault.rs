//! The failures that tests inject.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::monitor::Monitor;

/// Strikes on the nth call, counted from 1, or never for 0.
pub(crate) struct Fault {
    nth: u64,
    calls: AtomicU64,
    monitor: Monitor,
}

impl Fault {
    pub fn on_call(nth: u64, monitor: &Monitor) -> Self {
        Self { nth, calls: AtomicU64::new(0), monitor: monitor.clone() }
    }

    pub fn strikes(&self) -> bool {
        let strikes = self.nth != 0 && self.calls.fetch_add(1, Ordering::Relaxed) + 1 == self.nth;
        if strikes {
            self.monitor.tell("a fault was injected".into());
        }
        strikes
    }
}
