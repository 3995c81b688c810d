//! The public face of the crate: a [`Loader`], its builder, its epochs and its reports.

mod bad_rows;
mod builder;
mod core;
mod counters;
mod files;
mod iterate;
mod kept;
#[cfg(feature = "cluster")]
mod on_cluster;
mod orders;
mod report;
mod resume;
mod rounds;
mod seek;
mod skip_rows;
mod trace;
mod transform;
mod turns;
mod typed;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;

use crate::batch::TensorInfo;
use crate::epoch::State;
use crate::error::{Error, Result};
use crate::memory::MemoryReport;
use crate::monitor::Monitor;
use crate::warning::Warning;
pub use builder::Builder;
use core::Core;
pub use counters::Closed;
pub use iterate::{BatchStream, Epoch};
#[cfg(feature = "cluster")]
pub(crate) use on_cluster::plan_sent_spec;
pub use report::{Description, Stats};
pub use transform::Transform;

/// A planned spec, which gives the batches of any epoch.
///
/// It works on threads of its own, so it can be used inside or outside an async runtime. Clones
/// share one loader, which closes when the last clone and the last [`Epoch`](crate::Epoch) are
/// dropped.
///
/// ```
/// let loader = sql_loader::Loader::builder()
///     .spec("SELECT value AS id FROM range(10) ORDER BY random()")
///     .batch(4)
///     .build()?;
/// assert_eq!(loader.steps(0)?, Some(3));
/// for batch in loader.epoch(0)? {
///     let batch = batch?;
///     assert!(batch.tensor("id")?.as_slice::<i64>()?.iter().all(|id| (0..10).contains(id)));
/// }
/// # Ok::<(), sql_loader::Error>(())
/// ```
#[derive(Clone)]
pub struct Loader(Arc<Owner>);

/// The loader's threads hold the core too, so it is this that says when the caller is done.
struct Owner(Arc<Core>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Loader {
    fn core(&self) -> &Arc<Core> {
        &self.0.0
    }

    /// Moves the [`state`](Self::state) to the start of `epoch`, without starting it. A resumed
    /// state of that epoch keeps its place.
    pub fn set_epoch(&self, epoch: u64) -> Result<()> {
        self.core().set_epoch(epoch)
    }

    /// Ends the threads of every running [`Epoch`](crate::Epoch), and waits for them, so that the
    /// process can fork. Each epoch goes on where it stood when its next batch is asked for.
    pub fn pause(&self) {
        self.core().end_threads();
    }

    /// The epochs that are still to run: from the current one to the last that the settings
    /// `epoch` and `epochs` ask for.
    pub fn epochs(&self) -> Range<u64> {
        let settings = &self.core().settings;
        self.core().position.lock().place.epoch..settings.epoch + settings.epochs
    }

    /// How many batches [`epoch`](Self::epoch) would give. Every rank gets the same number.
    ///
    /// This blocks until the snapshot is built, unless the shuffle is progressive and the files or
    /// `steps_per_epoch` tell. It is `None` only for the streaming shuffle
    /// without `steps_per_epoch`.
    pub fn steps(&self, epoch: u64) -> Result<Option<u64>> {
        self.core().blocking(|core, context| core.steps(epoch, true, context))
    }

    /// Like [`steps`](Self::steps), but for the whole epoch, wherever a resumed state stands.
    pub fn whole_steps(&self, epoch: u64) -> Result<Option<u64>> {
        self.core().blocking(|core, context| core.steps(epoch, false, context))
    }

    /// The settings `world` and `batch`, which the Python package reports to trainers.
    #[doc(hidden)]
    pub fn division(&self) -> (usize, usize) {
        (self.core().settings.world, self.core().settings.batch)
    }

    /// For several ranks that read files: hashes of their job and of those files, which the Python
    /// package compares through a process group.
    #[doc(hidden)]
    pub fn job_and_files(&self) -> Result<Option<(u128, u64)>> {
        self.core().blocking(|core, _| core.job_and_files())
    }

    /// Whether [`Builder::preview`] has left rows out.
    #[doc(hidden)]
    pub fn is_preview(&self) -> bool {
        self.core().plan().is_ok_and(|plan| plan.tables().any(|(_, table)| table.is_sample()))
    }

    /// Gives a warning of the Python package's, by its name, under `allow` and `strict`.
    #[doc(hidden)]
    pub fn warn(&self, name: &str, message: &str) -> Result<()> {
        let kind = Warning::ALL.iter().find(|kind| kind.name() == name);
        let kind = kind.ok_or_else(|| Error::internal(format!("no warning is named {name}")))?;
        self.core().context.monitor.warn(*kind, message);
        self.core().context.monitor.check_warnings()
    }

    /// Builds the snapshot, or opens it from the cache, and gives its number of rows.
    pub fn prepare(&self) -> Result<u64> {
        self.core().blocking(|core, context| {
            let epoch = core.position.lock().place.epoch;
            Ok(core.snapshot(&*core.build_for(epoch, context)?, context)?.rows())
        })
    }

    /// Where the run stands, after the last batch that was delivered.
    ///
    /// With several [`Epoch`](crate::Epoch)s open, it describes the one that last started or gave a
    /// batch, and any older one then ends with an error, since this is no checkpoint of it. An
    /// epoch that was dropped after one batch or none, while another was open, leaves no trace.
    pub fn state(&self) -> State {
        let state = self.core().state();
        self.core().position.lock().turns.note_state_taken(&state.place);
        state
    }

    /// Goes to where `state` stopped, which may have been on another number of ranks.
    ///
    /// Fails, naming what changed, if the state is from another spec, other parameters, another
    /// seed or changed files. Files that have landed since are left out.
    ///
    /// ```
    /// use sql_loader::{Loader, State};
    ///
    /// let sql = "SELECT * FROM range(10) ORDER BY random()";
    /// let open = || Loader::builder().spec(sql).batch(4).build();
    /// let first = open()?;
    /// first.epoch(0)?.next();
    /// let saved = first.state().to_json();
    ///
    /// let second = open()?;
    /// second.resume(&State::from_json(&saved)?)?;
    /// assert_eq!(second.epoch(0)?.count(), 2);
    /// # Ok::<(), sql_loader::Error>(())
    /// ```
    pub fn resume(&self, state: &State) -> Result<()> {
        self.core().blocking(|core, context| core.resume(state, context))
    }

    /// The rows that `on_error = 'skip'` has left out: all that the tables cannot parse, and then
    /// the first 20,000 that have failed in this rank's batches.
    ///
    /// To find the files of the latter, this blocks until the snapshot is built.
    pub fn bad_rows(&self) -> Result<Vec<crate::BadRow>> {
        self.core().blocking(|core, context| core.bad_rows(context))
    }

    /// Goes to `step` of the current epoch, counted from 0, as if a state had been saved there.
    ///
    /// This blocks until it is known that the epoch has such a step.
    pub fn seek(&self, step: u64) -> Result<()> {
        self.core().blocking(|core, context| core.seek(step, context))
    }

    /// Which rows make this rank's batch at `step` of the current epoch, in the batch's order.
    ///
    /// `row` is a row's place in the query's unshuffled result, which `skip_rows` takes. A row-wise
    /// query also gives `file` and `file_row`; an interleave, `view`; `pack`, the `sequence` that a
    /// row is in; and a batch with `__real`, `real`. Steps and places count from 0.
    ///
    /// This blocks until the snapshot is built, and moves nothing.
    ///
    /// ```
    /// use sql_loader::arrow::array::AsArray;
    /// use sql_loader::arrow::datatypes::Int64Type;
    ///
    /// let sql = "SELECT value AS id FROM range(100) ORDER BY random()";
    /// let loader = sql_loader::Loader::builder().spec(sql).batch(8).build()?;
    /// let rows = loader.trace(3)?;
    /// loader.seek(3)?;
    /// let batch = loader.epoch(0)?.next().unwrap()?;
    /// assert_eq!(rows["row"].as_primitive::<Int64Type>().values(), batch.tensor("id")?.as_slice::<i64>()?);
    /// # Ok::<(), sql_loader::Error>(())
    /// ```
    pub fn trace(&self, step: u64) -> Result<RecordBatch> {
        self.trace_epoch(self.epochs().start, step)
    }

    /// As [`trace`](Self::trace), for a step of any epoch.
    pub fn trace_epoch(&self, epoch: u64, step: u64) -> Result<RecordBatch> {
        self.core().blocking(|core, context| core.trace(epoch, step, context))
    }

    /// The tensors that every batch has.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.core().tensors
    }

    /// The columns of the rows that [`Builder::keep_rows`] gives.
    #[doc(hidden)]
    pub fn row_schema(&self) -> arrow::datatypes::SchemaRef {
        Arc::clone(&self.core().row_schema)
    }

    /// How many ids each fitted vocabulary gives, by its name: the rows of its embedding table.
    ///
    /// This blocks until the fitted functions have learned.
    pub fn vocabulary_sizes(&self) -> Result<BTreeMap<String, u64>> {
        self.core().blocking(|core, context| core.build()?.vocabulary_sizes(context))
    }

    /// The tensors, the plan and the memory budget. It does not run the query.
    pub fn describe(&self) -> Result<Description> {
        self.core().describe()
    }

    /// Rows, batches, times by stage, and memory, so far.
    pub fn stats(&self) -> Stats {
        self.core().stats()
    }

    /// Current and peak bytes by kind, and bytes spilled.
    pub fn memory(&self) -> MemoryReport {
        self.core().memory()
    }

    /// A handle on this loader's progress and warnings.
    pub fn monitor(&self) -> Monitor {
        self.core().context.monitor.clone()
    }

    /// Stops the threads, removes the spill files, and gives memory back to the system.
    ///
    /// It is safe to call twice. Batches that the caller holds stay valid, and the report counts
    /// them. Afterwards, whatever needs the data fails with
    /// [`ErrorKind::Closed`](crate::ErrorKind).
    pub fn close(&self) -> Closed {
        self.core().close()
    }
}

impl std::fmt::Debug for Loader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loader").field("spec", &self.core().text.name).finish_non_exhaustive()
    }
}
