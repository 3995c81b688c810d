//! What a loader's handles and threads share: the plan, the snapshot and the position.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::counters::{Closed, Counters};
use super::kept::KeptOrders;
use super::skip_rows::SkipPlaces;
use super::turns::Turns;
use crate::batch::TensorInfo;
use crate::build::{Build, BuiltSnapshot};
use crate::epoch::{
    Cursor, Division, Interleaved, Last, Origin, PackMode, Place, Segment, Shares, State, lanes_for,
};
use crate::error::{Error, Result};
use crate::feed::{Queue, StreamedRows};
use crate::memory::system;
use crate::plan::{Pins, Plan};
use crate::rows::LocalCache;
use crate::snapshot::{Lease, Snapshot};
use crate::spec::{Settings, Shuffle, SpecText};
use crate::task::{CancelToken, TaskContext, on_own_thread};
use crate::warning::Warning;

/// Plans the spec again, with the files that are there now.
pub(super) type Replan = Box<dyn Fn(Pins, &TaskContext) -> Result<Build> + Send>;

pub(super) struct Core {
    pub text: SpecText,
    pub settings: Settings,
    pub tensors: Vec<TensorInfo>,
    pub row_schema: arrow::datatypes::SchemaRef,
    /// Those whose values are counted, and whether each holds ids rather than floats.
    pub counted: Vec<(usize, bool)>,
    pub context: TaskContext,
    pub position: Mutex<Position>,
    /// For an interleave, each division that a resumed run has had, from its first step on.
    pub divisions: Mutex<Vec<(u64, Division)>>,
    pub kept: Mutex<KeptOrders>,
    pub counters: Counters,
    pub local_cache: Option<Arc<LocalCache>>,
    /// The threads of the epochs that were started and not yet joined.
    pub passes: Mutex<Vec<EpochThread>>,
    /// What the query gave each open pass that has no snapshot, so that a pause does not lose it.
    pub results: Mutex<BTreeMap<u64, Option<StreamedRows>>>,
    /// `None` once closed. Locked by whoever changes the files that are read.
    pub listing: Mutex<Option<Listing>>,
    /// `None` once closed.
    build: RwLock<Option<Arc<Build>>>,
    /// Read-locked by each call that works on the caller's thread, so that `close` can wait for it.
    calls: RwLock<()>,
}

pub(super) struct Listing {
    pub replan: Replan,
    /// The epoch that the files were listed for.
    pub epoch: u64,
    /// What tells the other ranks which files those are, once they have been compared.
    pub announced: Option<Option<Lease>>,
}

pub(super) struct Position {
    pub place: Place,
    /// `place` came from a saved state, so its epoch starts there rather than at its beginning.
    pub resumed: bool,
    pub planned: PlanStamp,
    /// The hash of the snapshot's rows: our own or, until that is built, a saved state's.
    pub rows: Option<String>,
    /// What to do if the two differ.
    pub if_rows_differ: Option<OtherRows>,
    /// The files were touched since the state was saved, so only the rows can tell.
    pub must_compare_rows: bool,
    pub turns: Turns,
}

/// What a state says of the plan, which is still asked for after the plan is freed.
pub(super) struct PlanStamp {
    pub key: u128,
    pub origin: Origin,
    /// Hashes of the tokenizers and fitted state that the functions read.
    function_files: BTreeMap<String, String>,
    pub revision: u32,
    pub format: u32,
    /// If it is an interleave.
    pub shares: Option<Shares>,
}

impl PlanStamp {
    pub fn of(plan: &Plan) -> Result<Self> {
        let Plan { key, revision, format, .. } = *plan;
        let function_files = plan.function_files.clone();
        let shares = (!plan.views.is_empty()).then(|| plan.shares.clone());
        Ok(Self { key, origin: plan.origin()?, function_files, revision, format, shares })
    }
}

pub(super) enum OtherRows {
    Refuse(Error),
    /// The state is from before results were corrected, which is reason enough.
    Warn,
    /// The state is of version 1, and a join or an aggregate may give its rows in another order.
    StartAgain,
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
        replan: Replan,
        context: TaskContext,
    ) -> Result<Self> {
        let plan = Arc::clone(&build.plan);
        let place = Place { epoch: settings.epoch, ..Place::default() };
        let places = settings.skip_rows.as_ref().map(|list| SkipPlaces::read(list, &context));
        Ok(Self {
            text,
            divisions: Mutex::default(),
            kept: Mutex::new(KeptOrders {
                places: places.transpose()?.map(Arc::new),
                ..KeptOrders::default()
            }),
            tensors: plan.batcher.tensors().to_vec(),
            row_schema: plan.batcher.unpadded_schema(),
            counted: plan.batcher.counted.iter().map(|it| (it.0, it.1.is_some())).collect(),
            position: Mutex::new(Position {
                place,
                resumed: false,
                planned: PlanStamp::of(&plan)?,
                rows: None,
                if_rows_differ: None,
                must_compare_rows: false,
                turns: Turns::default(),
            }),
            counters: Counters::default(),
            local_cache: (settings.local_cache.as_ref())
                .map(|dir| LocalCache::open(dir, settings.cache_size).map(Arc::new))
                .transpose()?,
            passes: Mutex::default(),
            results: Mutex::default(),
            listing: Mutex::new(Some(Listing { replan, epoch: settings.epoch, announced: None })),
            build: RwLock::new(Some(Arc::new(build))),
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

    /// Goes on with another plan of the same spec.
    pub fn replace_build(&self, build: Build, planned: PlanStamp) -> Result<()> {
        let mut position = self.position.lock();
        let old = self.build.write().as_mut().map(|own| std::mem::replace(own, Arc::new(build)));
        (position.planned, position.rows) = (planned, None);
        (position.if_rows_differ, position.must_compare_rows) = (None, false);
        drop(position);
        old.map(drop).ok_or_else(Error::closed)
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

    /// For the steps that follow `earlier` segments of an epoch, whose lanes it keeps.
    pub fn division(&self, earlier: &[Segment]) -> Division {
        let Settings { world, batch, last, global_batch, .. } = self.settings;
        let Some(rows) = global_batch else {
            return Division { world: world as u64, batch: batch as u64, last, lanes: None };
        };
        let first = self.divisions.lock().first().map(|it| it.1);
        let kept = first.or(earlier.first().map(|it| it.division)).and_then(|it| it.lanes);
        Division {
            world: 1,
            batch: rows,
            last,
            lanes: Some(kept.unwrap_or_else(|| lanes_for(rows))),
        }
    }

    /// For an interleave, the steps of the run up to the end of the segments `taken` of `epoch`.
    pub fn run_step(&self, epoch: u64, taken: &[Segment]) -> u64 {
        let before = epoch.saturating_mul(self.settings.steps_per_epoch.unwrap_or(0));
        taken.iter().fold(before, |steps, segment| steps.saturating_add(segment.steps))
    }

    /// For an interleave that goes on from `step` of the run: the divisions that it has had until
    /// then, and the present one.
    pub fn divisions_at(&self, step: u64) -> Vec<(u64, Division)> {
        // Its steps are always full.
        let present = Division { last: Last::Keep, ..self.division(&[]) };
        let mut all = self.divisions.lock().clone();
        all.retain(|it| it.0 < step);
        if all.last().is_none_or(|it| it.1 != present) {
            all.push((if all.is_empty() { 0 } else { step }, present));
        }
        all
    }

    /// Notes that an interleave has the present division from `step` of the run on.
    pub fn go_on_from(&self, step: u64) {
        let all = self.divisions_at(step);
        *self.divisions.lock() = all;
    }

    pub fn had_another_division(&self, step: u64) -> bool {
        let then = self.divisions.lock().iter().rfind(|it| it.0 <= step).copied();
        then.is_some_and(|it| it.1 != Division { last: Last::Keep, ..self.division(&[]) })
    }

    /// Builds or opens it, and checks it against a state that was resumed.
    pub fn snapshot(&self, build: &Build, context: &TaskContext) -> Result<Arc<Snapshot>> {
        if self.settings.shuffle == Shuffle::Streaming {
            return Err(Error::setting("the streaming shuffle has no snapshot to prepare"));
        }
        let (BuiltSnapshot { snapshot, is_new }, is_first) = build.snapshot(context)?;
        if is_first {
            match is_new {
                // What the readers freed would otherwise stay resident beside the epoch's windows.
                true => system::trim_heap(),
                false => build.plan.warn_of_cached_time(&context.monitor),
            }
            self.note_snapshot(&snapshot, is_new, build.shard_counts());
        }
        let (mut position, rows) = (self.position.lock(), snapshot.digest());
        if position.planned.key != build.plan.key {
            return Ok(snapshot);
        }
        let differ = position.rows.as_ref().is_some_and(|saved| *saved != rows);
        match position.if_rows_differ.as_ref().filter(|_| differ) {
            Some(OtherRows::Refuse(error)) => return Err(error.clone()),
            Some(OtherRows::Warn) => context.monitor.warn(
                Warning::EarlierRevision,
                "the state is from an earlier release, whose rows for this query were not the same; \
                 the run goes on from its step, so the rest of this epoch may repeat or miss rows; \
                 to avoid that, start the epoch afresh with --epoch",
            ),
            Some(OtherRows::StartAgain) => self.start_again(&mut position),
            None => {}
        }
        context.monitor.check_warnings()?;
        (position.rows, position.if_rows_differ, position.must_compare_rows) =
            (Some(rows), None, false);
        Ok(snapshot)
    }

    pub fn start_again(&self, position: &mut Position) {
        let epoch = position.place.epoch;
        position.place = Place { epoch, ..Place::default() };
        self.context.monitor.warn(Warning::EarlierRevision, format_args!(
            "the state is from an earlier release, whose rows for this query may not be the same or \
             come in the same order, so the run goes back to the start of epoch {epoch}"
        ));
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
        let division = self.division(&earlier[..earlier.len().saturating_sub(1)]);
        let step = earlier.pop_if(|it| it.division == division).map_or(0, |it| it.steps);
        (
            earlier,
            position
                .place
                .stream
                .map_or(Cursor { step, ..Cursor::default() }, |(_, cursor)| cursor),
        )
    }

    pub fn state(&self) -> State {
        let settings = &self.settings;
        let streams = settings.shuffle == Shuffle::Streaming;
        let shuffle =
            Shuffle::WORDS.iter().find(|it| it.1 == settings.shuffle && it.1 != Shuffle::Global);
        let mode =
            PackMode::WORDS.iter().find(|it| it.1 == settings.pack_mode && it.1 != PackMode::Whole);
        let order = [
            ("seed", Some(settings.seed.to_string())),
            ("shuffle", shuffle.map(|(word, _)| (*word).into())),
            ("bucket_by", settings.bucket_by.clone()),
            ("pack", settings.pack.map(|length| length.to_string())),
            ("pack_mode", mode.map(|(word, _)| (*word).into())),
            ("sample_by", settings.sample_by.clone()),
            ("max_tokens", settings.max_tokens.map(|tokens| tokens.to_string())),
            (
                "batch",
                (streams || settings.bucket_by.is_some() && settings.max_tokens.is_none())
                    .then(|| settings.global_batch.unwrap_or(settings.batch as u64).to_string()),
            ),
            (
                "tuning",
                (settings.tuning.order_key() != crate::tuning::Tuning::default().order_key())
                    .then(|| format!("{:?}", settings.tuning.order_key())),
            ),
        ];
        let mut order: BTreeMap<_, _> =
            order.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        let saved_fitted = self.build().ok().and_then(|build| build.saved_digest());
        let Position { place, rows, planned, .. } = &*self.position.lock();
        order.extend(planned.function_files.clone());
        let interleave = planned.shares.as_ref().map(|shares| {
            order.extend(
                settings.steps_per_epoch.map(|it| ("steps_per_epoch".into(), it.to_string())),
            );
            let steps = self.run_step(place.epoch, &place.taken);
            let mut divisions = self.divisions_at(steps);
            divisions.retain(|it| it.0 < steps);
            Interleaved { steps, shares: shares.digest_before(steps), divisions }
        });
        let (origin, versions) = (planned.origin.clone(), [planned.revision, planned.format]);
        let mut state = State::new(place.clone(), order, origin, rows.clone(), versions);
        (state.saved_fitted, state.interleave) = (saved_fitted, interleave);
        state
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
        let listing = self.listing.lock().take();
        let held =
            (self.build.write().take(), listing, results, std::mem::take(&mut *self.kept.lock()));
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
