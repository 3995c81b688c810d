//! Runs the tasks that Ballista gives an executor.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::files::{BuildFile, BuildFiles};
use super::message::MessageCodec;
use super::release::check_release;
use super::request::{SentSpec, StageRequest, TaskReport};
use super::steps::NumberedPlan;
use crate::build::{FUNCTION_TABLES, FunctionTables};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{show_bytes, system};
use crate::plan::Plan;
use crate::snapshot::{CacheFiles, random_number};
use crate::task::{
    AnyStage, CancelToken, LocalRunner, Memo, Runner, TaskContext, Threads, guarded,
    reserve_scratch, thread,
};

/// A plan that has had no task for this long frees its memory. A later task plans again.
const IDLE: Duration = Duration::from_secs(60);
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

pub(crate) type Log = Arc<dyn Fn(&str) + Send + Sync>;

/// Plans a client's spec on these threads, and gives what its tasks run with.
pub(crate) type PlanSpec = fn(&SentSpec, &Threads) -> Result<(Plan, TaskContext)>;

pub(crate) struct TaskServer {
    /// What messages call this executor.
    name: String,
    release: String,
    threads: Threads,
    plan: PlanSpec,
    log: Log,
    /// Shared by all tasks, so that one can run alone.
    running: RwLock<()>,
    /// By the client's loader.
    sessions: Mutex<HashMap<u64, SessionSlot>>,
}

struct SessionSlot {
    session: Arc<Memo<PlanSession>>,
    last_used: Instant,
}

/// What an executor keeps between the tasks of one loader. All of it can be made again.
struct PlanSession {
    id: u64,
    context: TaskContext,
    plan: Arc<NumberedPlan>,
    tables: Arc<FunctionTables>,
    cache: CacheFiles,
    local: Arc<LocalRunner>,
    latest: Mutex<Option<Arc<OpenStage>>>,
}

struct OpenStage {
    /// The build, and the stage's number in it.
    id: (u64, usize),
    stage: Box<dyn AnyStage>,
    rows_before: u64,
    last_progress: Mutex<Instant>,
}

impl TaskServer {
    pub fn start(
        name: String,
        release: String,
        threads: Threads,
        plan: PlanSpec,
        log: Log,
    ) -> Result<Arc<Self>> {
        let (running, sessions) = Default::default();
        let server = Arc::new(Self { name, release, threads, plan, log, running, sessions });
        let watched = Arc::downgrade(&server);
        let watch = move || {
            while watched
                .upgrade()
                .inspect(|server| server.forget(|slot| slot.last_used.elapsed() > IDLE))
                .is_some()
            {
                std::thread::sleep(IDLE / 8);
            }
        };
        thread().spawn(watch).map_err(|cause| Error::io("start a thread", cause))?;
        Ok(server)
    }

    pub(super) fn check_release(&self, clients: &str) -> Result<()> {
        check_release(clients, &self.release, &self.name)
    }

    /// Gives the task's report.
    pub(super) fn run_task(
        &self,
        request: &StageRequest,
        task: usize,
        cancel: &CancelToken,
    ) -> Result<Vec<u8>> {
        self.in_session(request, cancel, |session, files, context| {
            let codec =
                MessageCodec { plan: Arc::clone(&session.plan), exchange: Arc::new(files.clone()) };
            let (open, started) =
                (session.open_stage(request, files, &codec, context)?, Instant::now());
            let outcome = self.alone_if_need_be(|| {
                let _scratch = reserve_scratch(&context.pool)?;
                codec.encode(&*guarded(|| open.stage.run_task(task, context))?, context)
            });
            let said = match &outcome {
                Ok((_, bytes)) => format!("wrote {}", show_bytes(*bytes)),
                Err(error) => error.message().into(),
            };
            let (label, count, seconds) =
                (&request.label, open.stage.task_count(), started.elapsed().as_secs_f64());
            (self.log)(&format!("{label}, task {} of {count}, {seconds:.2} s: {said}", task + 1));
            let output = outcome?.0;
            context.cancel.check()?;
            if let Some(mut last) =
                open.last_progress.try_lock().filter(|it| it.elapsed() > PROGRESS_EVERY)
            {
                *last = Instant::now();
                let rows = context.monitor.rows().saturating_sub(open.rows_before);
                files.write_progress(request.stage, session.id, rows, &context.cancel)?;
            }
            let report = TaskReport { output, warnings: context.monitor.take_warnings() };
            postcard::to_stdvec(&report).map_err(Error::internal)
        })
    }

    /// Stores the reports of all of a stage's tasks, for the client.
    pub(super) fn gather(
        &self,
        request: &StageRequest,
        reports: Vec<u8>,
        cancel: &CancelToken,
    ) -> Result<()> {
        self.in_session(request, cancel, |_, files, _| {
            files.write(BuildFile::Reports(request.stage), reports, cancel)
        })
    }

    fn alone_if_need_be<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let beside_others = {
            let _shared = self.running.read();
            attempt()
        };
        match beside_others {
            Err(error) if error.kind() == ErrorKind::Memory => {
                let _alone = self.running.write();
                system::trim_heap();
                attempt()
            }
            outcome => outcome,
        }
    }

    fn in_session<T>(
        &self,
        request: &StageRequest,
        cancel: &CancelToken,
        call: impl FnOnce(&PlanSession, &BuildFiles, &TaskContext) -> Result<T>,
    ) -> Result<T> {
        let slot = self.slot(request.loader);
        let outcome = slot.get_or_make(|| self.open_session(request, cancel)).and_then(|session| {
            let context =
                session.context.with_cancel(cancel.clone().watching(&session.context.monitor));
            call(&session, &BuildFiles::new(&session.cache, request.key, request.build), &context)
        });
        // After a failure, its tables may be half loaded, or its token cancelled.
        if outcome.is_err() {
            self.sessions.lock().retain(|_, known| !Arc::ptr_eq(&known.session, &slot));
        }
        outcome.map_err(|error| error.within(format_args!("on {}", self.name)))
    }

    fn slot(&self, loader: u64) -> Arc<Memo<PlanSession>> {
        // Those of earlier loaders may hold much of the memory.
        if !self.sessions.lock().contains_key(&loader) {
            self.forget(|_| true);
        }
        let (mut sessions, last_used) = (self.sessions.lock(), Instant::now());
        let slot = sessions
            .entry(loader)
            .or_insert_with(|| SessionSlot { session: Arc::default(), last_used });
        slot.last_used = last_used;
        Arc::clone(&slot.session)
    }

    /// Frees the sessions that pass `test` and have no task.
    fn forget(&self, test: impl Fn(&SessionSlot) -> bool) {
        let is_unwanted =
            |_: &u64, slot: &mut SessionSlot| Arc::strong_count(&slot.session) == 1 && test(slot);
        if self.sessions.lock().extract_if(is_unwanted).count() > 0 {
            system::trim_heap();
        }
    }

    fn open_session(&self, request: &StageRequest, cancel: &CancelToken) -> Result<PlanSession> {
        const SAME_FILES: &str = "the client and every executor must see the spec's files, unchanged, at the same paths or URLs, and each needs its own credentials";
        let cache = CacheFiles::open(&request.spec.cache, request.key, &self.threads.pool)?;
        BuildFiles::new(&cache, request.key, request.build).check_announced(cancel)?;
        let threads = Threads { cancel: cancel.clone(), ..self.threads.clone() };
        let (plan, context) =
            (self.plan)(&request.spec, &threads).map_err(|error| error.with_help(SAME_FILES))?;
        let plan = NumberedPlan::new(&Arc::new(plan))?;
        if plan.digest != request.plan_digest {
            return Err(Error::setting("the spec's files are not the ones that the client sees")
                .with_help(SAME_FILES));
        }
        // The client has given those of planning itself.
        context.monitor.take_warnings();
        Ok(PlanSession {
            id: random_number(),
            tables: FunctionTables::new(&plan.plan, threads.count),
            local: LocalRunner::new(threads.count),
            latest: Mutex::default(),
            context,
            plan,
            cache,
        })
    }
}

impl PlanSession {
    /// Reads a stage once for all of its tasks here, after the broadcasts that came before it.
    fn open_stage(
        &self,
        request: &StageRequest,
        files: &BuildFiles,
        codec: &MessageCodec,
        context: &TaskContext,
    ) -> Result<Arc<OpenStage>> {
        let (id, mut latest) = ((request.build, request.stage), context.cancel.lock(&self.latest)?);
        // The last one may hold the tables of joins.
        latest.take_if(|open| open.id != id);
        if let Some(open) = &*latest {
            return Ok(Arc::clone(open));
        }
        let read = |file| -> Result<Box<dyn AnyStage>> {
            let bytes = files.read(file, &context.cancel)?;
            FUNCTION_TABLES.set(&self.tables, || {
                codec.decode(&bytes, context, |from| erased_serde::deserialize(from))
            })
        };
        for &id in request.broadcasts.iter().filter(|&&id| !self.local.has_broadcast(id)) {
            self.local.broadcast(id, &*read(BuildFile::Broadcast(id))?, context)?;
            system::trim_heap();
        }
        let stage = read(BuildFile::Stage(request.stage))?;
        let (rows_before, last_progress) = (context.monitor.rows(), Mutex::new(Instant::now()));
        Ok(Arc::clone(latest.insert(Arc::new(OpenStage { id, stage, rows_before, last_progress }))))
    }
}
