//! One pass over one epoch, as a blocking iterator or an async stream.

use std::ops::ControlFlow;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Loader;
use super::core::{Core, EpochThread};
use super::counters::MAKING_BATCHES;
use super::rounds::Round;
use super::seek::FoundStep;
use crate::batch::Batch;
use crate::build::Build;
use crate::epoch::{Cursor, Division, Place, Segment};
use crate::error::{Error, Result};
use crate::feed::{
    self, Effort, Feed, LateColumns, Made, PartitionFeed, Queue, SnapshotFeed, StreamedRows, Taken,
    ViewFeed, streaming_shuffle,
};
use crate::spec::Shuffle;
use crate::task::{TaskContext, guarded, on_own_thread, thread};

/// A long wait is counted in slices, each under the stage that the loader was then in.
const WAIT_SLICE: Duration = Duration::from_millis(50);
/// Python's `list` starts a pass and then asks for its length, which builds the snapshot. A pass that
/// had set out without one would run the query a second time, so it waits this long to be asked.
const WAIT_FOR_CALLER: Duration = Duration::from_millis(250);

/// The batches of one epoch. Dropping it stops the work.
///
/// It ends after the first error.
pub struct Epoch {
    loader: Loader,
    /// Tells this pass from the loader's others.
    id: u64,
    queue: Arc<Queue>,
    context: TaskContext,
    number: u64,
    /// The segments of this epoch under other divisions, before a resume.
    earlier: Vec<Segment>,
    division: Division,
    /// The batch that the caller gets next.
    next: Cursor,
    known: Arc<KnownOfEpoch>,
    real_rows: usize,
    skipped_rows: Vec<usize>,
    failed_rows: u64,
    finished: bool,
}

/// What its threads have found out, which outlasts a pause.
#[derive(Default)]
struct KnownOfEpoch {
    /// The key of the plan whose rows it gives.
    key: OnceLock<u128>,
    /// The step at which it ends.
    end: OnceLock<u64>,
    /// It began without a snapshot, so it goes on without one.
    unstored: AtomicBool,
    has_counted_dropped: AtomicBool,
}

impl Epoch {
    pub(super) fn start(loader: Loader, number: u64) -> Result<Self> {
        let id = loader.core().start_turn(number)?;
        loader.core().results.lock().insert(id, None);
        let (earlier, next) = loader.core().start_of(number);
        let mut epoch = Self {
            queue: Arc::default(),
            context: loader.core().context.child(),
            division: loader.core().division(&earlier),
            loader,
            id,
            number,
            earlier,
            next,
            known: Arc::default(),
            real_rows: 0,
            skipped_rows: Vec::new(),
            failed_rows: 0,
            finished: false,
        };
        epoch.start_thread()?;
        Ok(epoch)
    }

    fn start_thread(&mut self) -> Result<()> {
        let core = self.loader.core();
        let mut passes = core.passes.lock();
        core.context.cancel.check()?;
        // Epochs that were dropped may still hold memory, so the new thread waits for them first.
        let dropped = passes
            .extract_if(.., |pass| pass.queue.strong_count() == 0 || pass.cancel.check().is_err());
        let dropped: Vec<JoinHandle<()>> = dropped.filter_map(|pass| pass.thread).collect();
        let (queue, context) = (Arc::<Queue>::default(), core.context.child());
        let producer = EpochProducer {
            core: Arc::clone(core),
            queue: Arc::clone(&queue),
            known: Arc::clone(&self.known),
            id: self.id,
            number: self.number,
            earlier: self.earlier.clone(),
            start: self.next,
        };
        let own_context = context.clone();
        let spawned = thread().spawn(move || {
            dropped.into_iter().for_each(|thread| _ = thread.join());
            producer.queue.end(guarded(|| producer.run(&own_context)));
        });
        let thread = Some(spawned.map_err(|cause| Error::io("start a thread", cause))?);
        passes.push(EpochThread {
            thread,
            queue: Arc::downgrade(&queue),
            cancel: context.cancel.clone(),
        });
        (self.queue, self.context) = (queue, context);
        Ok(())
    }

    /// Like [`next`](Iterator::next), but gives `Pending` if no batch comes within `timeout`, so
    /// that the caller can show progress or look for an interrupt.
    pub fn next_within(&mut self, timeout: Duration) -> Poll<Option<Result<Batch>>> {
        if let ready @ Poll::Ready(_) = self.poll(None, None) {
            return ready;
        }
        let started = Instant::now();
        loop {
            let (since, stage) = (Instant::now(), self.context.monitor.progress().stage);
            let next = self
                .poll(Some(since + timeout.saturating_sub(since - started).min(WAIT_SLICE)), None);
            // At the start of an epoch, its thread has not entered a stage yet.
            let stage =
                if stage.is_empty() { self.context.monitor.progress().stage } else { stage };
            self.loader.core().counters.note_wait(stage, since.elapsed());
            if next.is_ready() || started.elapsed() >= timeout {
                return next;
            }
        }
    }

    /// The step at which the epoch ends, if the loader knows it yet.
    pub fn steps(&self) -> Option<u64> {
        self.known.end.get().copied()
    }

    /// The rows of the last batch that are not copies made by `last = pad`. They come first.
    pub fn real_rows(&self) -> usize {
        self.real_rows
    }

    /// Those of the [`real_rows`](Self::real_rows) that only stand in for rows of `skip_rows`, or
    /// for bad ones.
    pub fn skipped_rows(&self) -> &[usize] {
        &self.skipped_rows
    }

    /// The same batches as a `Stream`, for any async runtime. Waiting for one blocks no thread.
    pub fn into_stream(self) -> BatchStream {
        BatchStream(self)
    }

    fn poll(
        &mut self,
        deadline: Option<Instant>,
        waker: Option<&Waker>,
    ) -> Poll<Option<Result<Batch>>> {
        if self.finished {
            return Poll::Ready(None);
        }
        let may_go_on = self.loader.core().position.lock().turns.check(self.id);
        if let Err(error) = may_go_on {
            self.finish();
            return Poll::Ready(Some(Err(error)));
        }
        let taken = self.context.cancel.check().map(|()| self.queue.take(deadline, waker));
        // Making this very batch may have raised a warning.
        let taken = taken.and_then(|taken| self.context.monitor.check_warnings().map(|()| taken));
        let mut outcome = match taken {
            Ok(Taken::NotYet) => return Poll::Pending,
            Ok(Taken::Batch(_)) if self.is_outdated() => Err(outdated()),
            Ok(Taken::Batch(made)) => match self.count_failures(&made) {
                Ok(()) => return Poll::Ready(Some(Ok(self.deliver(made)))),
                Err(error) => Err(error),
            },
            Ok(Taken::End(outcome)) => outcome,
            Err(stopped) => Err(stopped),
        };
        // Only a pause stops an epoch's work and not its loader's.
        if outcome.is_err()
            && self.context.cancel.check().is_err()
            && self.loader.core().context.cancel.check().is_ok()
        {
            outcome = self.start_thread();
            if outcome.is_ok() {
                return self.poll(deadline, waker);
            }
        }
        if outcome.is_ok() {
            self.move_to(Place { epoch: self.number + 1, ..Place::default() });
        }
        self.finish();
        Poll::Ready(outcome.err().map(|error| Err(self.loader.core().placed(error))))
    }

    /// A state would then describe its place among other rows.
    fn is_outdated(&self) -> bool {
        self.known
            .key
            .get()
            .is_some_and(|&key| key != self.loader.core().position.lock().planned.key)
    }

    fn count_failures(&mut self, made: &Made) -> Result<()> {
        if made.failed.is_empty() {
            return Ok(());
        }
        self.failed_rows += made.failed.len() as u64;
        let earlier = self.earlier.iter().map(|it| it.steps * it.division.rows());
        let rows =
            earlier.sum::<u64>() + self.steps().unwrap_or(made.next.step) * self.division.rows();
        let step = FoundStep {
            earlier: self.earlier.clone(),
            own: made.next.step - 1,
            is_of_another: false,
        };
        let rows = (rows, self.steps().is_some());
        self.loader.core().note_failures(&made.failed, (self.number, step), self.failed_rows, rows)
    }

    fn deliver(&mut self, mut made: Made) -> Batch {
        let core = self.loader.core();
        core.note_delivery(&mut made);
        (self.next, self.real_rows, self.skipped_rows) = (made.next, made.real, made.skipped);
        self.move_to(match self.steps() {
            Some(end) if made.next.step >= end => {
                Place { epoch: self.number + 1, ..Place::default() }
            }
            _ => {
                let own = Segment { division: self.division, steps: made.next.step };
                let stream = (core.settings.shuffle == Shuffle::Streaming)
                    .then_some((core.settings.rank as u64, made.next));
                Place { epoch: self.number, taken: [&self.earlier[..], &[own]].concat(), stream }
            }
        });
        made.batch
    }

    fn move_to(&self, place: Place) {
        let mut position = self.loader.core().position.lock();
        position.turns.note_batch(self.id, &place);
        (position.place, position.resumed) = (place, false);
    }

    fn finish(&mut self) {
        let core = self.loader.core();
        self.finished = true;
        self.context.cancel.cancel();
        self.queue.abandon();
        let result = core.results.lock().remove(&self.id).flatten();
        if result.is_some() {
            // It is freed by recursion, which may be deeper than the caller's stack.
            let _ = on_own_thread(|| {
                drop(result);
                Ok(())
            });
        }
        let mut position = core.position.lock();
        if let Some(place) = position.turns.end(self.id, self.number) {
            (position.place, position.resumed) = (place, false);
        }
    }
}

impl Iterator for Epoch {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        loop {
            if let Poll::Ready(next) = self.next_within(Duration::MAX) {
                return next;
            }
        }
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        self.finish();
    }
}

impl std::fmt::Debug for Epoch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Epoch").field("number", &self.number).finish_non_exhaustive()
    }
}

/// The batches of one epoch as an async stream, from [`Epoch::into_stream`].
///
/// ```
/// use futures::TryStreamExt;
///
/// # #[tokio::main]
/// # async fn main() -> sql_loader::Result<()> {
/// let loader = sql_loader::Loader::builder().spec("SELECT * FROM range(10)").build()?;
/// let mut batches = loader.epoch(0)?.into_stream();
/// while let Some(batch) = batches.try_next().await? {
///     assert_eq!(batch.rows(), 10);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct BatchStream(Epoch);

impl futures::Stream for BatchStream {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Result<Batch>>> {
        self.0.poll(None, Some(task.waker()))
    }
}

fn outdated() -> Error {
    Error::state("the loader has gone on to other files since this loop began")
        .with_help("start a new loop")
}

/// The thread behind an epoch.
struct EpochProducer {
    core: Arc<Core>,
    queue: Arc<Queue>,
    known: Arc<KnownOfEpoch>,
    id: u64,
    number: u64,
    earlier: Vec<Segment>,
    start: Cursor,
}

impl EpochProducer {
    fn run(&self, context: &TaskContext) -> Result<()> {
        let (core, build) = (&self.core, &self.core.build_for(self.number, context)?);
        let plan = &build.plan;
        if *self.known.key.get_or_init(|| plan.key) != plan.key {
            return Err(outdated());
        }
        if core.settings.epochs > 1 || self.number > 0 {
            plan.warn_of_fixed_draw(&context.monitor);
        }
        let exprs = &plan.late.clone().seeded(core.settings.seed, Some(self.number));
        let name_row = &|own, row| {
            let step = FoundStep { earlier: self.earlier.clone(), own, is_of_another: false };
            core.name_row(self.number, &step, row, context)
        };
        let late = LateColumns { exprs, skips_bad_rows: core.settings.on_error, name_row };
        let deliver = |open: &dyn Fn(Cursor, Effort) -> Result<Box<dyn Feed>>,
                       start,
                       relieve: &dyn Fn() -> Result<bool>,
                       stage| {
            build.prepare_batches(context)?;
            let _stage = context.monitor.enter(stage);
            let (making, to) = ((late, &plan.batcher), (&*self.queue, &core.counters.timers));
            feed::run(open, start, making, to, core.settings.threads, relieve, context)
        };
        if let Some(partitions) = self.unstored_partitions(build, context)? {
            partitions.steps.map(|steps| self.known.end.set(steps));
            return deliver(
                &|start, effort| {
                    Ok(Box::new(PartitionFeed::new(&partitions, start, effort, context)))
                },
                self.start,
                &|| Ok(false),
                "streaming batches",
            );
        }
        core.stated_steps(build, &self.earlier)?.map(|steps| self.known.end.set(steps));
        let gatherer = &core.gatherer(build);
        if !plan.views.is_empty() {
            core.warn_of_waiting(build, self.number, context);
            core.go_on_from(
                core.run_step(self.number, &self.earlier).saturating_add(self.start.step),
            );
            let share =
                core.view_share(build, (self.number, &self.earlier), self.start.step, context)?;
            let open = |start, _| Ok(Box::new(ViewFeed::new(&share, gatherer, start)) as _);
            return deliver(&open, self.start, &|| Ok(false), MAKING_BATCHES);
        }
        core.each_round(build, (self.number, &self.earlier), context, &mut |round| {
            let Round { share, is_last, relieve } = round;
            let (share, step) = (Arc::new(share), self.start.step);
            let end = share.first_step + share.schedule.steps;
            if is_last && !self.known.has_counted_dropped.swap(true, Ordering::Relaxed) {
                let _ = self.known.end.set(end);
                core.counters.dropped_rows.fetch_add(share.schedule.dropped, Ordering::Relaxed);
            }
            if step >= end && !is_last {
                return Ok(ControlFlow::Continue(()));
            }
            deliver(
                &|start, effort| {
                    Ok(Box::new(SnapshotFeed::new(&share, gatherer, start, effort, context)))
                },
                Cursor { step: step.max(share.first_step), ..self.start },
                relieve,
                MAKING_BATCHES,
            )
            .map(ControlFlow::Continue)
        })
    }

    /// The query's partitions, if this epoch needs no snapshot.
    fn unstored_partitions(
        &self,
        build: &Build,
        context: &TaskContext,
    ) -> Result<Option<StreamedRows>> {
        let (core, plan, settings) = (&self.core, &build.plan, &self.core.settings);
        if let Some(Some(partitions)) = core.results.lock().get(&self.id) {
            return Ok(Some(partitions.clone()));
        }
        let streams = settings.shuffle == Shuffle::Streaming;
        let once = !plan.ending.shuffled
            && settings.world == 1
            && settings.epochs == 1
            && settings.cache.is_none()
            && settings.steps_per_epoch.is_none()
            && settings.global_batch.is_none()
            && settings.skip_rows.is_none()
            && !plan.arrangement.packs;
        let from_start = self.earlier.is_empty()
            && self.start == Cursor::default()
            && !core.position.lock().must_compare_rows;
        let lacks_snapshot = || {
            if !build.has_snapshot() {
                self.queue.wait_for_caller(WAIT_FOR_CALLER);
            }
            !build.has_snapshot()
        };
        // A second pass shows that there will be more, so it stores the rows.
        if !(streams
            || self.known.unstored.load(Ordering::Relaxed)
            || once
                && from_start
                && !core.counters.streamed.load(Ordering::Relaxed)
                && lacks_snapshot()
                && !core.counters.streamed.swap(true, Ordering::Relaxed))
        {
            return Ok(None);
        }
        self.known.unstored.store(true, Ordering::Relaxed);
        let (mut rows, mut lap) = (build.unstored_rows(context)?, 0);
        if streams {
            let endless = settings.steps_per_epoch.is_some();
            (rows, lap) = streaming_shuffle(
                rows,
                [settings.seed, self.number],
                [settings.rank, settings.world],
                endless,
                &context.tuning,
            )?;
        }
        let partitions = StreamedRows {
            rows,
            batch: settings.batch,
            last: settings.last,
            steps: settings.steps_per_epoch,
            lap,
            first_position: (settings.rank as u64) << 48,
            dropped: Arc::clone(&core.counters.dropped_rows),
        };
        // There is no entry if the pass has been dropped meanwhile.
        if let Some(result) = core.results.lock().get_mut(&self.id) {
            *result = Some(partitions.clone());
        }
        Ok(Some(partitions))
    }
}

impl Loader {
    /// Starts making the batches of epoch `epoch`, and returns at once.
    ///
    /// After [`resume`](Self::resume), the state's epoch starts where the state stopped.
    pub fn epoch(&self, epoch: u64) -> Result<Epoch> {
        Epoch::start(self.clone(), epoch).map_err(|error| self.core().placed(error))
    }
}
