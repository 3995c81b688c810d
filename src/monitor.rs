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
pub struct Monitor(Arc<MonitorState>, Arc<WarningFilter>, Ground);

/// Work in the background has stages of its own.
#[derive(Clone, Copy, Debug, Default)]
enum Ground {
    #[default]
    Fore,
    Back,
}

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
    /// By [`Ground`].
    rows: [AtomicU64; 2],
    stages: [Mutex<Stages>; 2],
    tasks: Mutex<Option<TaskCounts>>,
    warnings: Mutex<Warnings>,
}

#[derive(Debug, Default)]
struct Stages {
    current: Option<(&'static str, Instant)>,
    seconds: BTreeMap<&'static str, f64>,
}

#[derive(Debug)]
struct TaskCounts {
    total: usize,
    /// Those whose output was there from the start, and so say nothing of the pace.
    found: usize,
    done: usize,
    since: Instant,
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
    /// While a stage of the build runs, the share of it that is done. Under the progressive
    /// shuffle that goes on behind [`stage`](Self::stage).
    pub built_share: Option<f64>,
    /// An estimate of the seconds that the rest of it will take.
    pub seconds_left: Option<f64>,
}

impl Monitor {
    /// What the loader is doing now.
    pub fn progress(&self) -> Progress {
        let mut progress = Progress::default();
        if let Some((stage, since)) = self.stages().lock().current {
            (progress.stage, progress.rows) = (stage, self.rows());
            progress.seconds = since.elapsed().as_secs_f64();
        }
        if let Some(TaskCounts { total, found, done, since }) = *self.0.tasks.lock() {
            let pace = (done > 0).then(|| since.elapsed().as_secs_f64() / done as f64);
            progress.built_share = Some((found + done) as f64 / total as f64);
            progress.seconds_left = pace.map(|pace| pace * (total - found - done) as f64);
        }
        progress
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
        let filter = WarningFilter { policy, refused: OnceLock::new() };
        Self(Arc::clone(&self.0), Arc::new(filter), self.2)
    }

    /// A handle for a build that runs while batches are made.
    pub(crate) fn in_background(&self) -> Self {
        Self(Arc::clone(&self.0), Arc::clone(&self.1), Ground::Back)
    }

    fn stages(&self) -> &Mutex<Stages> {
        &self.0.stages[self.2 as usize]
    }

    /// Shows how many of a stage's `total` tasks are done, unless an outer stage is shown. The
    /// output of `found` of them is there already.
    pub(crate) fn count_tasks(&self, total: usize, found: usize) -> TaskCounter {
        let mut tasks = self.0.tasks.lock();
        let is_shown = tasks.is_none() && total > found.max(1);
        if is_shown {
            *tasks = Some(TaskCounts { total, found, done: 0, since: Instant::now() });
        }
        TaskCounter(is_shown.then(|| Arc::clone(&self.0)))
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
        self.0.rows[self.2 as usize].load(Ordering::Relaxed)
    }

    pub(crate) fn add_rows(&self, rows: usize) {
        self.0.rows[self.2 as usize].fetch_add(rows as u64, Ordering::Relaxed);
    }

    /// Shows `stage`, and counts time under it, until the result is dropped.
    pub(crate) fn enter(&self, stage: &'static str) -> StageTimer {
        tracing::debug!(stage);
        StageTimer { monitor: self.clone(), outer: self.switch(Some(stage)) }
    }

    pub(crate) fn seconds_by_stage(&self) -> BTreeMap<&'static str, f64> {
        let mut seconds = BTreeMap::new();
        for stages in self.0.stages.iter().map(Mutex::lock) {
            let current = stages.current.map(|(it, since)| (it, since.elapsed().as_secs_f64()));
            for (stage, more) in stages.seconds.clone().into_iter().chain(current) {
                *seconds.entry(stage).or_default() += more;
            }
        }
        seconds
    }

    fn switch(&self, stage: Option<&'static str>) -> Option<&'static str> {
        let mut stages = self.stages().lock();
        self.0.rows[self.2 as usize].store(0, Ordering::Relaxed);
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

pub(crate) struct TaskCounter(Option<Arc<MonitorState>>);

impl TaskCounter {
    #[cfg(feature = "cluster")]
    pub fn set(&self, done: usize) {
        let Some(state) = &self.0 else { return };
        if let Some(tasks) = &mut *state.tasks.lock() {
            tasks.done = done.clamp(tasks.done, tasks.total - tasks.found);
        }
    }

    pub fn add_one(&self) {
        let Some(state) = &self.0 else { return };
        if let Some(tasks) = &mut *state.tasks.lock() {
            tasks.done = (tasks.done + 1).min(tasks.total - tasks.found);
        }
    }
}

impl Drop for TaskCounter {
    fn drop(&mut self) {
        self.0.iter().for_each(|state| *state.tasks.lock() = None);
    }
}
