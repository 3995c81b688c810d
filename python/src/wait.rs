//! Waiting without the GIL, in slices, so that Ctrl-C is heard and progress is shown.

use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::prelude::*;
use sql_loader::Monitor;

use crate::error::{InternalError, raise};

pub const SLICE: Duration = Duration::from_millis(50);

/// Runs Python's signal handlers, and calls `show(stage, rows, seconds, built, warnings)`.
pub fn between_slices(monitor: &Monitor, show: &Bound<PyAny>) -> PyResult<()> {
    show.py().check_signals()?;
    let progress = monitor.progress();
    let built = progress.built_share.map(|share| (share, progress.seconds_left));
    show.call1((progress.stage, progress.rows, progress.seconds, built, monitor.take_warnings()))?;
    Ok(())
}

pub fn in_background<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> PyResult<Receiver<T>> {
    let (sender, receiver) = channel();
    std::thread::Builder::new().name("sql-loader".into()).spawn(move || _ = sender.send(job()))?;
    Ok(receiver)
}

/// Waits for a job, and calls `between` after each slice.
pub fn receive<T: Send>(
    py: Python,
    mut receiver: Receiver<T>,
    between: impl Fn() -> PyResult<()>,
) -> PyResult<T> {
    loop {
        // A receiver is not `Sync`, so only a unique reference may leave the GIL.
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SLICE)) {
            Ok(outcome) => return Ok(outcome),
            Err(RecvTimeoutError::Timeout) => between()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(InternalError::new_err("a thread of the loader died"));
            }
        }
    }
}

/// Runs a blocking call of a loader. An interrupt stops that loader for good, and returns at once.
pub fn run<T: Send + 'static>(
    monitor: &Monitor,
    show: &Bound<PyAny>,
    job: impl FnOnce() -> sql_loader::Result<T> + Send + 'static,
) -> PyResult<T> {
    let outcome = receive(show.py(), in_background(job)?, || between_slices(monitor, show));
    outcome.inspect_err(|_| monitor.stop())?.map_err(raise)
}
