//! A loader and its epochs. Each call that waits takes `show`: see [`wait::between_slices`].

use std::collections::BTreeMap;
use std::task::Poll;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::json;
use sql_loader::arrow::ipc::writer::StreamWriter;
use sql_loader::{Monitor, State};

use crate::arguments::{self, Given};
use crate::batch::Layout;
use crate::error::{ClosedError, raise};
use crate::owned::Owned;
use crate::wait;

/// How long freeing a loader waits for its threads, before it leaves them to end by themselves.
const DROP_WAIT: Duration = Duration::from_millis(200);

#[pyclass(frozen, module = "sql_loader._native")]
pub struct Loader(Owned<sql_loader::Loader>);

fn inherited() -> PyErr {
    ClosedError::new_err(
        "this pass belongs to the parent process\nhelp: after a fork, start a new loop over the loader",
    )
}

impl Loader {
    fn get(&self) -> PyResult<&sql_loader::Loader> {
        self.0.get().ok_or_else(inherited)
    }

    fn wait_for<T: Send + 'static>(
        &self,
        show: &Bound<PyAny>,
        call: impl FnOnce(&sql_loader::Loader) -> sql_loader::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let loader = self.get()?.clone();
        wait::run(&loader.monitor(), show, move || call(&loader))
    }
}

#[pymethods]
impl Loader {
    #[new]
    fn new(given: Given, show: &Bound<PyAny>) -> PyResult<Self> {
        let monitor = Monitor::default();
        let builder = arguments::builder(given, &monitor)?;
        Ok(Self(Owned::new(wait::run(&monitor, show, move || builder().build())?)))
    }

    fn start(&self) -> PyResult<Epoch> {
        let loader = self.get()?;
        let epoch = loader.epoch(loader.epochs().start).map_err(raise)?;
        Ok(Epoch {
            running: Owned::new((epoch, loader.clone())),
            layout: None,
            rows: Default::default(),
        })
    }

    /// The current epoch, and the one after the last that the settings ask for.
    fn epochs(&self) -> PyResult<(u64, u64)> {
        let epochs = self.get()?.epochs();
        Ok((epochs.start, epochs.end))
    }

    fn set_epoch(&self, epoch: u64) -> PyResult<()> {
        self.get()?.set_epoch(epoch).map_err(raise)
    }

    fn steps(&self, show: &Bound<PyAny>) -> PyResult<Option<u64>> {
        self.wait_for(show, |loader| loader.steps(loader.epochs().start))
    }

    fn whole_steps(&self, epoch: u64, show: &Bound<PyAny>) -> PyResult<Option<u64>> {
        self.wait_for(show, move |loader| loader.whole_steps(epoch))
    }

    /// The settings `world` and `batch`.
    fn division(&self) -> PyResult<(usize, usize)> {
        Ok(self.get()?.division())
    }

    fn prepare(&self, show: &Bound<PyAny>) -> PyResult<u64> {
        self.wait_for(show, sql_loader::Loader::prepare)
    }

    fn describe(&self, show: &Bound<PyAny>) -> PyResult<String> {
        self.wait_for(show, |loader| Ok(loader.describe()?.to_string()))
    }

    fn vocabulary_sizes(&self, show: &Bound<PyAny>) -> PyResult<BTreeMap<String, u64>> {
        self.wait_for(show, sql_loader::Loader::vocabulary_sizes)
    }

    fn state(&self) -> PyResult<String> {
        Ok(self.get()?.state().to_json())
    }

    fn resume(&self, state: &str, show: &Bound<PyAny>) -> PyResult<()> {
        let state = State::from_json(state).map_err(raise)?;
        self.wait_for(show, move |loader| loader.resume(&state))
    }

    fn seek(&self, step: u64, show: &Bound<PyAny>) -> PyResult<()> {
        self.wait_for(show, move |loader| loader.seek(step))
    }

    /// As an Arrow IPC stream.
    fn trace(&self, epoch: u64, step: u64, show: &Bound<PyAny>) -> PyResult<Vec<u8>> {
        self.wait_for(show, move |loader| {
            let rows = loader.trace_epoch(epoch, step)?;
            let mut writer = StreamWriter::try_new(Vec::new(), &rows.schema())?;
            writer.write(&rows)?;
            Ok(writer.into_inner()?)
        })
    }

    fn bad_rows(&self, show: &Bound<PyAny>) -> PyResult<String> {
        self.wait_for(show, |loader| Ok(json!(loader.bad_rows()?).to_string()))
    }

    fn job_and_files(&self) -> PyResult<Option<(u128, u64)>> {
        self.get()?.job_and_files().map_err(raise)
    }

    fn tensors(&self) -> PyResult<String> {
        Ok(json!(self.get()?.tensors()).to_string())
    }

    fn stats(&self) -> PyResult<String> {
        Ok(json!(self.get()?.stats()).to_string())
    }

    fn warn(&self, name: &str, message: &str) -> PyResult<()> {
        self.get()?.warn(name, message).map_err(raise)
    }

    fn take_warnings(&self) -> PyResult<Vec<String>> {
        Ok(self.get()?.monitor().take_warnings())
    }

    fn pause(&self, py: Python) {
        self.0.get().inspect(|loader| py.detach(|| loader.pause()));
    }

    fn close(&self, py: Python) -> PyResult<String> {
        let loader = self.get()?.clone();
        let closing = wait::in_background(move || loader.close())?;
        Ok(json!(wait::receive(py, closing, || py.check_signals())?).to_string())
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(let_go);
    }
}

/// Drops what may be a loader's last handle. That waits for its threads, which may need the GIL to
/// free a table of the caller's, or be deep in a read that cannot be stopped.
fn let_go(loader: sql_loader::Loader) {
    if let Ok(dropped) = wait::in_background(move || drop(loader)) {
        Python::try_attach(|py| py.detach(move || _ = dropped.recv_timeout(DROP_WAIT)));
    }
}

#[pyclass(module = "sql_loader._native")]
pub struct Epoch {
    running: Owned<(sql_loader::Epoch, sql_loader::Loader)>,
    layout: Option<Layout>,
    rows: (usize, usize, Vec<usize>),
}

#[pymethods]
impl Epoch {
    fn next<'py>(&mut self, show: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let py = show.py();
        let (epoch, loader) = self.running.get_mut().ok_or_else(inherited)?;
        // The GIL is kept when a batch is ready: a busy thread would take milliseconds to return
        // it.
        let mut polled = epoch.next_within(Duration::ZERO);
        let next = loop {
            if let Poll::Ready(next) = polled {
                break next;
            }
            polled = py.detach(|| epoch.next_within(wait::SLICE));
            if polled.is_pending() {
                wait::between_slices(&loader.monitor(), show)?;
            }
        };
        let Some(batch) = next.transpose().map_err(raise)? else { return Ok(None) };
        self.rows = (batch.rows(), epoch.real_rows(), epoch.skipped_rows().to_vec());
        let layout = match &self.layout {
            Some(layout) => layout,
            None => self.layout.insert(Layout::of(py, &batch, loader.tensors())?),
        };
        layout.dict(py, batch).map(Some)
    }

    /// The rows of the last batch, how many of them are no padding, and which of those are skipped.
    fn rows(&self) -> (usize, usize, Vec<usize>) {
        self.rows.clone()
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        if let Some((epoch, loader)) = self.running.take() {
            drop(epoch);
            let_go(loader);
        }
    }
}
