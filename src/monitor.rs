//! Watching and stopping a loader from another thread.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::message::printable;
use crate::warning::{Policy, Warning};

/// Thousands of files can each have the same fault.
const MOST_OF_A_KIND: usize = 50;

/// A handle on a loader's progress and warnings, which can also stop it.
///
/// Give one to [`Builder::monitor`](crate::Builder::monitor) to watch the files being inspected,
/// before there is a loader to ask.
#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<MonitorState>, Arc<WarningFilter>);

/// Each loader's own, since several may share a monitor.
#[derive(Debug, Default)]
struct WarningFilter {
    policy: Policy,
    /// The first warning that `strict` made an error of.
    refused: OnceLock<Error>,
}

#[derive(Debug, Default)]
struct MonitorState {
    stopped: AtomicBool,
    rows: AtomicU64,
    stages: Mutex<Stages>,
    warnings: Mutex<Warnings>,
}

#[derive(Debug, Default)]
struct Stages {
    current: Option<(&'static str, Instant)>,
    seconds: BTreeMap<&'static str, f64>,
}

#[derive(Debug, Default)]
struct Warnings {
    all: Vec<String>,
    taken: usize,
}

/// What a loader is doing now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// A few words for a person, such as `shuffling`. Empty when the loader is idle.
    pub stage: &'static str,
    /// Rows that the stage has handled.
    pub rows: u64,
    /// Seconds since the stage began.
    pub seconds: f64,
}

impl Monitor {
    /// What the loader is doing now.
    pub fn progress(&self) -> Progress {
        let current = self.0.stages.lock().current;
        current.map_or_else(Progress::default, |(stage, since)| Progress {
            stage,
            rows: self.rows(),
            seconds: since.elapsed().as_secs_f64(),
        })
    }

    /// The warnings since the last call. Each is also logged through `tracing`.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut warnings = self.0.warnings.lock();
        let first = warnings.taken;
        warnings.taken = warnings.all.len();
        warnings.all[first..].to_vec()
    }

    /// Makes the loader's work, now and later, end with [`ErrorKind::Closed`](crate::ErrorKind).
    pub fn stop(&self) {
        self.0.stopped.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.0.stopped.load(Ordering::Relaxed)
    }

    /// A handle on the same monitor, whose warnings follow `policy`.
    pub(crate) fn with_policy(&self, policy: Policy) -> Self {
        Self(Arc::clone(&self.0), Arc::new(WarningFilter { policy, refused: OnceLock::new() }))
    }

    /// Under `strict`, the work fails at its next [`check_warnings`](Self::check_warnings).
    pub(crate) fn warn(&self, kind: Warning, message: impl std::fmt::Display) {
        let (WarningFilter { policy, refused }, name) = (&*self.1, kind.name());
        if policy.allowed.contains(&kind) {
            return;
        }
        if !policy.strict {
            let tag = format!(" [{name}]");
            let told = self.0.warnings.lock().all.iter().filter(|it| it.ends_with(&tag)).count();
            return match told < MOST_OF_A_KIND {
                true => self.tell(printable(&message.to_string()) + &tag),
                false => self.tell(format!("further warnings of this kind are not shown{tag}")),
            };
        }
        let help =
            format!("strict makes this warning an error; if it is meant, add {name} to allow");
        let _ = refused.set(Error::data(format_args!("{message} [{name}]")).with_help(help));
    }

    pub(crate) fn check_warnings(&self) -> Result<()> {
        self.1.refused.get().cloned().map_or(Ok(()), Err)
    }

    /// The same words again are dropped.
    pub(crate) fn tell(&self, warning: String) {
        let mut warnings = self.0.warnings.lock();
        if !warnings.all.contains(&warning) {
            tracing::warn!("{warning}");
            warnings.all.push(warning);
        }
    }

    /// Since a stage was last entered or left.
    pub(crate) fn rows(&self) -> u64 {
        self.0.rows.load(Ordering::Relaxed)
    }

    pub(crate) fn add_rows(&self, rows: usize) {
        self.0.rows.fetch_add(rows as u64, Ordering::Relaxed);
    }

    /// Shows `stage`, and counts time under it, until the result is dropped.
    pub(crate) fn enter(&self, stage: &'static str) -> StageTimer {
        tracing::debug!(stage);
        StageTimer { monitor: self.clone(), outer: self.switch(Some(stage)) }
    }

    pub(crate) fn seconds_by_stage(&self) -> BTreeMap<&'static str, f64> {
        let stages = self.0.stages.lock();
        let mut seconds = stages.seconds.clone();
        if let Some((stage, since)) = stages.current {
            *seconds.entry(stage).or_default() += since.elapsed().as_secs_f64();
        }
        seconds
    }

    fn switch(&self, stage: Option<&'static str>) -> Option<&'static str> {
        let mut stages = self.0.stages.lock();
        self.0.rows.store(0, Ordering::Relaxed);
        let next = stage.map(|stage| (stage, Instant::now()));
        let (ended, since) = std::mem::replace(&mut stages.current, next)?;
        *stages.seconds.entry(ended).or_default() += since.elapsed().as_secs_f64();
        Some(ended)
    }
}

pub(crate) struct StageTimer {
    monitor: Monitor,
    outer: Option<&'static str>,
}

impl Drop for StageTimer {
    fn drop(&mut self) {
        self.monitor.switch(self.outer);
    }
}
