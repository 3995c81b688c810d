//! What a loader's handles and threads share: the plan, the snapshot and the position.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::counters::{Closed, Counters};
use super::turns::Turns;
use crate::batch::TensorInfo;
use crate::build::Build;
use crate::epoch::{Batching, Cursor, Division, Origin, Place, Schedule, Segment, State};
use crate::error::{Error, Result};
use crate::feed::{Queue, Share, StreamedRows};
use crate::memory::system;
use crate::plan::Plan;
use crate::snapshot::{Arrangement, Buckets, Snapshot, Windows};
use crate::spec::{Settings, Shuffle, SpecText};
use crate::task::{CancelToken, TaskContext, on_own_thread};
use crate::warning::Warning;

pub(super) struct Core {
    pub text: SpecText,
    pub settings: Settings,
    pub tensors: Vec<TensorInfo>,
    pub context: TaskContext,
    pub position: Mutex<Position>,
    pub counters: Counters,
    /// The threads of the epochs that were started and not yet joined.
    pub passes: Mutex<Vec<EpochThread>>,
    /// What the query gave each open pass that has no snapshot, so that a pause does not lose it.
    pub results: Mutex<BTreeMap<u64, Option<StreamedRows>>>,
    /// `None` once closed.
    build: RwLock<Option<Arc<Build>>>,
    origin: Origin,
    /// Hashes of the tokenizers and fitted state that the functions read.
    function_files: BTreeMap<String, String>,
    /// The revision of results that the rows have.
    revision: u32,
    /// Locked for as long as the snapshot takes to build.
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    /// Read-locked by each call that works on the caller's thread, so that `close` can wait for it.
    calls: RwLock<()>,
}

pub(super) struct Position {
    pub place: Place,
    /// `place` came from a saved state, so its epoch starts there rather than at its beginning.
    pub resumed: bool,
    /// The hash of the snapshot's rows: our own or, until that is built, a saved state's.
    rows: Option<String>,
    /// What to do if the two differ.
    if_rows_differ: Option<OtherRows>,
    /// The files were touched since the state was saved, so only the rows can tell.
    pub must_compare_rows: bool,
    pub turns: Turns,
}

enum OtherRows {
    Refuse(Error),
    /// The state is from before results were corrected, which is reason enough.
    Warn,
}

pub(super) struct EpochThread {
    pub thread: Option<JoinHandle<()>>,
    pub queue: Weak<Queue>,
    pub cancel: CancelToken,
}

impl Core {
    pub fn new(
        text: SpecText,
        settings: Settings,
        build: Build,
        context: TaskContext,
    ) -> Result<Self> {
        let plan = Arc::clone(&build.plan);
        let place = Place { epoch: settings.epoch, ..Place::default() };
        Ok(Self {
            text,
            tensors: plan.batcher.tensors().to_vec(),
            position: Mutex::new(Position {
                place,
                resumed: false,
                rows: None,
                if_rows_differ: None,
                must_compare_rows: false,
                turns: Turns::default(),
            }),
            counters: Counters::default(),
            passes: Mutex::default(),
            results: Mutex::default(),
            origin: plan.origin()?,
            function_files: plan.function_files.clone(),
            revision: plan.revision,
            build: RwLock::new(Some(Arc::new(build))),
            snapshot: Mutex::default(),
            calls: RwLock::default(),
            settings,
            context,
        })
    }

    pub fn build(&self) -> Result<Arc<Build>> {
        self.build.read().clone().ok_or_else(Error::closed)
    }

    pub fn plan(&self) -> Result<Arc<Plan>> {
        Ok(Arc::clone(&self.build()?.plan))
    }

    /// Adds the line of the spec that `error` points at.
    pub fn placed(&self, error: Error) -> Error {
        error.quoting(&self.text.name, &self.text.sql)
    }

    pub fn blocking<T: Send>(
        &self,
        call: impl FnOnce(&Self, &TaskContext) -> Result<T> + Send,
    ) -> Result<T> {
        let _call = self.calls.read();
        on_own_thread(|| call(self, &self.context)).map_err(|error| self.placed(error))
    }

    pub fn division(&self) -> Division {
        Division {
            world: self.settings.world as u64,
            batch: self.settings.batch as u64,
            last: self.settings.last,
        }
    }

    pub fn has_snapshot(&self) -> bool {
        self.snapshot.try_lock().is_none_or(|snapshot| snapshot.is_some())
    }

    pub fn snapshot(&self, context: &TaskContext) -> Result<Arc<Snapshot>> {
        if self.settings.shuffle == Shuffle::Streaming {
            return Err(Error::setting("the streaming shuffle has no snapshot to prepare"));
        }
        let mut slot = context.cancel.lock(&self.snapshot)?;
        let snapshot = match &*slot {
            Some(snapshot) => Arc::clone(snapshot),
            None => Arc::clone(slot.insert(Arc::new(self.build_snapshot(context)?))),
        };
        let (mut position, rows) = (self.position.lock(), snapshot.digest());
        let differ = position.rows.as_ref().is_some_and(|saved| *saved != rows);
        match position.if_rows_differ.as_ref().filter(|_| differ) {
            Some(OtherRows::Refuse(error)) => return Err(error.clone()),
            Some(OtherRows::Warn) => context.monitor.warn(
                Warning::EarlierRevision,
                "the state is from an earlier release, whose rows for this query were not the same; \
                 the run goes on from its step, so the rest of this epoch may repeat or miss rows; \
                 to avoid that, start the epoch afresh with --epoch",
            ),
            None => {}
        }
        context.monitor.check_warnings()?;
        (position.rows, position.if_rows_differ, position.must_compare_rows) =
            (Some(rows), None, false);
        Ok(snapshot)
    }

    fn build_snapshot(&self, context: &TaskContext) -> Result<Snapshot> {
        let build = self.build()?;
        let (snapshot, is_new) = build.snapshot(context)?;
        if is_new {
            // What the readers freed would otherwise stay resident beside the epoch's windows.
            system::trim_heap();
        } else {
            build.plan.warn_of_cached_time(&context.monitor);
        }
        self.note_snapshot(&snapshot, is_new);
        Ok(snapshot)
    }

    pub fn set_epoch(&self, epoch: u64) -> Result<()> {
        self.go_to(epoch)?.turns.disown();
        Ok(())
    }

    /// Gives the position to a new pass over `epoch`, and that pass its id.
    pub fn start_turn(&self, epoch: u64) -> Result<u64> {
        let position = &mut *self.go_to(epoch)?;
        Ok(position.turns.start(position.place.clone()))
    }

    fn go_to(&self, epoch: u64) -> Result<MutexGuard<'_, Position>> {
        self.context.cancel.check()?;
        if epoch > 1 << 56 {
            return Err(Error::setting(format!("epoch {epoch} is over the limit of 2^56")));
        }
        let mut position = self.position.lock();
        if !(position.resumed && position.place.epoch == epoch) {
            (position.place, position.resumed) = (Place { epoch, ..Place::default() }, false);
        }
        Ok(position)
    }

    /// Where `epoch` would start: the segments that are over, and the next batch of this division.
    pub fn start_of(&self, epoch: u64) -> (Vec<Segment>, Cursor) {
        let position = self.position.lock();
        if !position.resumed || position.place.epoch != epoch {
            return Default::default();
        }
        let mut earlier = position.place.taken.clone();
        let step = earlier
            .pop_if(|segment| segment.division == self.division())
            .map_or(0, |segment| segment.steps);
        (
            earlier,
            position
                .place
                .stream
                .map_or(Cursor { step, ..Cursor::default() }, |(_, cursor)| cursor),
        )
    }

    /// This rank's share of what `earlier` segments have left of `epoch`.
    pub fn share(&self, epoch: u64, earlier: &[Segment], context: &TaskContext) -> Result<Share> {
        let (plan, snapshot, settings) = (self.plan()?, self.snapshot(context)?, &self.settings);
        let buckets = plan.bucket.map(|(column, _)| {
            let (fixed, multiple) = plan.batcher.outer_padding(column);
            Buckets {
                batch: settings.batch,
                max_tokens: settings.max_tokens,
                fixed: fixed.map(|length| length as u64),
                multiple: multiple as u64,
            }
        });
        let windows = Windows::new(&snapshot, settings.seed, epoch, buckets, context)?;
        let ends = windows.batch_ends(settings.threads, context)?;
        let in_turn = matches!(snapshot.arrangement, Arrangement::Ordered | Arrangement::Grouped);
        let batching = Batching { in_turn, ends: ends.as_deref() };

        let end = plan
            .ending
            .limit
            .map_or(u64::MAX, |limit| limit.saturating_add(plan.ending.offset))
            .min(snapshot.rows());
        let mut left: Vec<_> = std::iter::once(plan.ending.offset.min(end)..end).collect();
        for segment in earlier {
            left = Schedule::new(left, segment.division, batching)?.left_after(segment.steps);
        }
        Ok(Share {
            schedule: Schedule::new(left, self.division(), batching)?,
            windows,
            rank: settings.rank as u64,
            columns: (0..plan.stored.fields().len()).collect(),
            bytes_read: Arc::clone(&self.counters.snapshot_bytes_read),
        })
    }

    pub fn steps(
        &self,
        epoch: u64,
        (earlier, start): (Vec<Segment>, Cursor),
        context: &TaskContext,
    ) -> Result<Option<u64>> {
        let steps = match self.settings.shuffle {
            Shuffle::Streaming => self.settings.steps_per_epoch,
            Shuffle::Global => Some(self.share(epoch, &earlier, context)?.schedule.steps),
        };
        Ok(steps.map(|steps| steps.saturating_sub(start.step)))
    }

    pub fn state(&self) -> State {
        let settings = &self.settings;
        let streams = settings.shuffle == Shuffle::Streaming;
        let order = [
            ("seed", Some(settings.seed.to_string())),
            ("shuffle", streams.then(|| "streaming".into())),
            ("bucket_by", settings.bucket_by.clone()),
            ("pack", settings.pack.map(|length| length.to_string())),
            ("max_tokens", settings.max_tokens.map(|tokens| tokens.to_string())),
            (
                "batch",
                (streams || settings.bucket_by.is_some() && settings.max_tokens.is_none())
                    .then(|| settings.batch.to_string()),
            ),
            (
                "tuning",
                (settings.tuning.order_key() != crate::tuning::Tuning::default().order_key())
                    .then(|| format!("{:?}", settings.tuning.order_key())),
            ),
        ];
        let mut order: BTreeMap<_, _> =
            order.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        order.extend(self.function_files.clone());
        let saved_fitted = self.build().ok().and_then(|build| build.saved_digest());
        let Position { place, rows, .. } = &*self.position.lock();
        let mut state =
            State::new(place.clone(), order, self.origin.clone(), rows.clone(), self.revision);
        state.saved_fitted = saved_fitted;
        state
    }

    pub fn resume(&self, state: &State) -> Result<()> {
        let touched = state.check_against(&self.state())?;
        let Settings { rank, world, .. } = self.settings;
        if let (Some((saved_rank, _)), Some(segment)) =
            (state.place.stream, state.place.taken.last())
            && (saved_rank, segment.division.world) != (rank as u64, world as u64)
        {
            let saved_world = segment.division.world;
            return Err(Error::state(format!("the state is of rank {saved_rank} of {saved_world}, and this is rank {rank} of {world}"))
                .with_help("within an epoch of the streaming shuffle, each rank resumes from its own state, on the same world"));
        }
        let must_compare_rows = touched.is_some();
        // Within an epoch, other rows would be lost or repeated, even if no file has changed.
        let if_rows_differ = touched.map(OtherRows::Refuse).or((state.step() > 0).then(|| {
            if state.revision < self.revision {
                return OtherRows::Warn;
            }
            let error = Error::state("the state cannot be resumed: the query now gives other rows");
            OtherRows::Refuse(error.with_help(
                "if it calls now() or a function of your own, keep its rows with --cache",
            ))
        }));
        let mut position = self.position.lock();
        position.turns.disown();
        *position = Position {
            place: state.place.clone(),
            resumed: true,
            rows: state.rows.clone(),
            if_rows_differ,
            must_compare_rows,
            turns: std::mem::take(&mut position.turns),
        };
        Ok(())
    }

    pub fn end_threads(&self) {
        let passes = std::mem::take(&mut *self.passes.lock());
        // One may be waiting for another's snapshot, so all are stopped before any is joined.
        passes.iter().for_each(|pass| pass.cancel.cancel());
        for pass in passes {
            pass.queue.upgrade().inspect(|queue| queue.abandon());
            pass.thread.map(JoinHandle::join);
        }
    }

    pub fn close(&self) -> Closed {
        self.context.cancel.cancel();
        self.end_threads();
        let _no_calls = self.calls.write();
        let results = std::mem::take(&mut *self.results.lock());
        let held = (self.build.write().take(), self.snapshot.lock().take(), results);
        if held.0.is_some() {
            // A plan is freed by recursion, which may be deeper than the caller's stack.
            let _ = on_own_thread(|| {
                drop(held);
                Ok(())
            });
            self.context.pool.close();
            system::trim_heap();
        }
        self.closed_report()
    }
}
