//! Runs the tasks that Ballista gives an executor.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::message::{EncodedMessage, MessageCodec};
use super::peers::PeerClient;
use super::release::check_release;
use super::request::{
    JobRequest, SentSpec, StageInputs, StageRequest, TaskReport, TaskResult, Uploaded,
};
use super::secret::Secret;
use super::shuffle_files::ShuffleFiles;
use super::shuffle_reader::{ExecutorShuffle, ShuffleReader};
use super::steps::NumberedPlan;
use crate::batch::Cuts;
use crate::build::{FUNCTION_TABLES, FunctionTables};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Reservation, show_bytes, system};
use crate::monitor::Monitor;
use crate::plan::Plan;
use crate::random::mix;
use crate::rows::{BlockEnd, PartId, Run, UnsyncedFiles};
use crate::snapshot::{CacheFiles, random_number};
use crate::task::{
    AnyStage, CancelToken, LocalRunner, Memo, Runner, TaskContext, Threads, guarded,
    reserve_scratch, thread,
};
use crate::tuning::Tuning;

/// A plan that has had no task for this long frees its memory. A later task plans again.
const IDLE: Duration = Duration::from_secs(60);
/// The same, once another loader has come.
const IDLE_BESIDE_ANOTHER: Duration = Duration::from_secs(10);
const SAME_FILES: &str = "the client and every executor must see the spec's files, unchanged, at the same paths or URLs, and each needs its own credentials";

pub(crate) type Log = Arc<dyn Fn(&str) + Send + Sync>;

/// Plans a client's spec on these threads, and gives what its tasks run with.
pub(crate) type PlanSpec = fn(SentSpec, &Threads) -> Result<(Plan, TaskContext)>;

pub(crate) struct ExecutorSetup {
    /// `HOST:PORT`, where the others reach it.
    pub address: String,
    pub work_dir: PathBuf,
    pub release: String,
    pub secret: Secret,
    pub threads: Threads,
    pub plan: PlanSpec,
    pub log: Log,
}

pub(crate) struct TaskServer {
    /// What messages call this executor.
    name: String,
    release: String,
    pub(super) secret: Secret,
    threads: Threads,
    plan: PlanSpec,
    log: Log,
    shuffle: Arc<ExecutorShuffle>,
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
    context: TaskContext,
    plan: Arc<NumberedPlan>,
    tables: Arc<FunctionTables>,
    cache: CacheFiles,
    local: Arc<LocalRunner>,
    latest: Mutex<Option<Arc<OpenStage>>>,
    /// The last build that was seen to have this cache.
    seen_build: AtomicU64,
    reported_rows: AtomicU64,
}

struct OpenStage {
    request: u64,
    stage: Box<dyn AnyStage>,
    codec: MessageCodec,
}

impl TaskServer {
    /// Must be called on the runtime that is to fetch rows.
    pub fn start(setup: ExecutorSetup) -> Result<Arc<Self>> {
        let ExecutorSetup { address, work_dir, release, secret, threads, plan, log } = setup;
        let (name, (running, sessions, lost)) =
            (format!("the executor {address}"), Default::default());
        let peers = PeerClient::new(tokio::runtime::Handle::current(), secret.clone());
        let shuffle =
            Arc::new(ExecutorShuffle { files: ShuffleFiles::new(work_dir, address), peers, lost });
        let server = Arc::new(Self {
            name,
            release,
            secret,
            threads,
            plan,
            log,
            shuffle,
            running,
            sessions,
        });
        let watched = Arc::downgrade(&server);
        let watch = move || {
            while let Some(server) = watched.upgrade() {
                server.forget(IDLE);
                server.shuffle.files.recount();
                drop(server);
                std::thread::sleep(IDLE / 8);
            }
        };
        thread().spawn(watch).map_err(|cause| Error::io("start a thread", cause))?;
        Ok(server)
    }

    pub(super) fn check_release(&self, clients: &str) -> Result<()> {
        check_release(clients, &self.release, &self.name)
    }

    pub(super) fn run_task(
        &self,
        request: &JobRequest,
        task: usize,
        input: &[u8],
        unsynced: &UnsyncedFiles,
        cancel: &CancelToken,
    ) -> Result<TaskReport> {
        let done = |result| TaskReport::Done(Box::new(result));
        let report = match *request {
            JobRequest::Store { build, stage } => {
                let stored =
                    self.shuffle.files.append((build, stage), input, &self.context(cancel));
                stored.map(|it| done(TaskResult { shuffled: Some((it, 0)), ..Default::default() }))
            }
            JobRequest::Run(ref request) => {
                let lost =
                    || self.shuffle.lost.lock().get(&request.id).cloned().map(TaskReport::Lost);
                let run = || {
                    self.alone_if_need_be(request.loader, || {
                        self.in_session(request, task, unsynced, cancel)
                    })
                };
                lost().map_or_else(|| run().map(done).or_else(|error| lost().ok_or(error)), Ok)
            }
        };
        report.map_err(|error| self.as_own(error))
    }

    pub(super) fn as_own(&self, error: Error) -> Error {
        error.within(format_args!("on {}", self.name))
    }

    /// For work that belongs to no plan.
    fn context(&self, cancel: &CancelToken) -> TaskContext {
        let (pool, cancel) = (Arc::clone(&self.threads.pool), cancel.clone());
        TaskContext { pool, cancel, monitor: Monitor::default(), tuning: Tuning::default() }
    }

    fn alone_if_need_be<T>(&self, loader: u64, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let beside_others = {
            let _shared = self.running.read();
            attempt()
        };
        match beside_others {
            Err(error) if error.kind() == ErrorKind::Memory => {
                let _alone = self.running.write();
                self.sessions.lock().retain(|&other, _| other == loader);
                system::trim_heap();
                attempt()
            }
            outcome => outcome,
        }
    }

    fn in_session(
        &self,
        request: &StageRequest,
        task: usize,
        unsynced: &UnsyncedFiles,
        cancel: &CancelToken,
    ) -> Result<TaskResult> {
        self.shuffle.files.touch(request.build);
        let (slot, started, mut is_loaded) = (self.slot(request.loader), Instant::now(), false);
        let outcome = slot.get_or_make(|| self.open_session(request, cancel)).and_then(|session| {
            let context =
                &session.context.with_cancel(cancel.clone().watching(&session.context.monitor));
            let open = session.open_stage(request, &self.shuffle, context)?;
            is_loaded = true;
            let outcome = self.compute(request, task, &session, &open, unsynced, context);
            let said = match &outcome {
                Ok((_, bytes)) => format!("wrote {}", show_bytes(*bytes)),
                Err(error) => error.message().into(),
            };
            let (label, count, seconds) =
                (&request.label, open.stage.task_count(), started.elapsed().as_secs_f64());
            (self.log)(&format!(
                "stage {}, {label}, task {} of {count}, {seconds:.2} s: {said}",
                request.stage,
                task + 1
            ));
            outcome.map(|(result, _)| result)
        });
        // After a failure, its tables may be half loaded, or its token cancelled.
        if outcome.as_ref().is_err_and(|error| !is_loaded || error.kind() != ErrorKind::Memory) {
            self.sessions.lock().retain(|_, known| !Arc::ptr_eq(&known.session, &slot));
        }
        outcome
    }

    /// Also gives the bytes of the runs that the task made.
    fn compute(
        &self,
        request: &StageRequest,
        task: usize,
        session: &PlanSession,
        open: &OpenStage,
        unsynced: &UnsyncedFiles,
        context: &TaskContext,
    ) -> Result<(TaskResult, u64)> {
        let _scratch = reserve_scratch(&context.pool)?;
        let (output, cuts) = Cuts::during(|| guarded(|| open.stage.run_task(task, context)));
        let (is_final, number) = (open.stage.has_final_runs(), random_number());
        let part = match is_final {
            true => PartId::OfSnapshot(request.key, number),
            false => PartId::Shuffled(request.stage, task as u32),
        };
        let EncodedMessage { bytes: output, own_runs: runs, .. } =
            open.codec.encode(&*output?, part)?;
        let bytes = runs.iter().map(|run| run.bytes() as u64).sum();
        let digest = runs.iter().fold(bytes, |digest, run| mix(digest ^ run.digest));
        let mut shuffled = None;
        if is_final {
            session.cache.of_key(request.key).store_runs(number, runs, unsynced, context)?;
        } else if !runs.is_empty() {
            let location =
                self.shuffle.files.append_runs((request.build, request.stage), runs, context)?;
            shuffled = Some((location, digest));
        }
        context.cancel.check()?;
        let (warnings, rows) = (context.monitor.take_warnings(), context.monitor.rows());
        let rows = rows.saturating_sub(session.reported_rows.fetch_max(rows, Ordering::Relaxed));
        Ok((TaskResult { output, shuffled, warnings, rows, cuts }, bytes))
    }

    fn slot(&self, loader: u64) -> Arc<Memo<PlanSession>> {
        // Those of earlier loaders may hold much of the memory.
        if !self.sessions.lock().contains_key(&loader) {
            self.forget(IDLE_BESIDE_ANOTHER);
        }
        let (mut sessions, last_used) = (self.sessions.lock(), Instant::now());
        let slot = sessions
            .entry(loader)
            .or_insert_with(|| SessionSlot { session: Arc::default(), last_used });
        slot.last_used = last_used;
        Arc::clone(&slot.session)
    }

    /// Frees the sessions that have had no task for so long.
    fn forget(&self, idle: Duration) {
        let is_unwanted = |_: &u64, slot: &mut SessionSlot| {
            Arc::strong_count(&slot.session) == 1 && slot.last_used.elapsed() >= idle
        };
        if self.sessions.lock().extract_if(is_unwanted).count() > 0 {
            system::trim_heap();
        }
    }

    fn open_session(&self, request: &StageRequest, cancel: &CancelToken) -> Result<PlanSession> {
        let reader = request.reader(&self.shuffle, request.locations.clone());
        let (bytes, _memory) = download(&reader, request.spec, &self.context(cancel))?;
        let spec: SentSpec = postcard::from_bytes(&bytes).map_err(Error::internal)?;
        let cache = CacheFiles::open(&spec.cache, request.key, &self.threads.pool)?;
        (self.log)(&format!("planning {}", spec.name));
        let threads = Threads { cancel: cancel.clone(), ..self.threads.clone() };
        let (plan, context) = (self.plan)(spec, &threads).map_err(|error| match error.kind() {
            ErrorKind::Memory => error,
            _ => error.with_help(SAME_FILES),
        })?;
        let plan = NumberedPlan::new(&Arc::new(plan))?;
        if plan.digest != request.plan_digest {
            return Err(Error::setting("the spec's files are not the ones that the client sees")
                .with_help(SAME_FILES));
        }
        // The client has given those of planning itself.
        context.monitor.take_warnings();
        Ok(PlanSession {
            tables: FunctionTables::new(&plan.plan, threads.count),
            local: LocalRunner::new(threads.count),
            latest: Mutex::default(),
            seen_build: AtomicU64::new(0),
            reported_rows: context.monitor.rows().into(),
            context,
            plan,
            cache,
        })
    }
}

impl StageRequest {
    fn reader(
        &self,
        shuffle: &Arc<ExecutorShuffle>,
        locations: super::request::Locations,
    ) -> Arc<ShuffleReader> {
        ShuffleReader::new(shuffle, self.build, self.id, locations)
    }
}

fn download(
    reader: &Arc<ShuffleReader>,
    message: Uploaded,
    context: &TaskContext,
) -> Result<(Vec<u8>, Reservation)> {
    let (part, ends) =
        (reader.open(PartId::Uploaded(message.stage)), vec![BlockEnd(message.bytes, 1)]);
    Run::remote(&part, 0, ends, 0, &context.pool)?.read_only_block(context)
}

impl PlanSession {
    /// Reads a stage once for all of its tasks here, after the broadcasts that came before it.
    fn open_stage(
        &self,
        request: &StageRequest,
        shuffle: &Arc<ExecutorShuffle>,
        context: &TaskContext,
    ) -> Result<Arc<OpenStage>> {
        let mut latest = context.cancel.lock(&self.latest)?;
        // The last one may hold the tables of joins.
        latest.take_if(|open| open.request != request.id);
        if let Some(open) = &*latest {
            return Ok(Arc::clone(open));
        } else if self.seen_build.swap(request.build, Ordering::Relaxed) != request.build {
            self.cache.of_key(request.key).check_claimed(&context.cancel)?;
        }
        let reader = request.reader(shuffle, request.locations.clone());
        let (message, _memory) = download(&reader, request.message, context)?;
        let (inputs, stage): (StageInputs, _) =
            postcard::take_from_bytes(&message).map_err(Error::internal)?;
        let reader = request.reader(shuffle, inputs.locations);
        let codec = MessageCodec {
            plan: Arc::clone(&self.plan),
            cache: self.cache.clone(),
            pool: Arc::clone(&context.pool),
            open_shuffled: Arc::new({
                let reader = Arc::clone(&reader);
                move |id| reader.open(id)
            }),
        };
        let read = |bytes: &[u8]| -> Result<Box<dyn AnyStage>> {
            FUNCTION_TABLES
                .set(&self.tables, || codec.decode(bytes, |from| erased_serde::deserialize(from)))
        };
        for (id, message) in
            inputs.broadcasts.into_iter().filter(|it| !self.local.has_broadcast(it.0))
        {
            let broadcast = read(&download(&reader, message, context)?.0)?;
            self.local.broadcast(id, &*broadcast, context)?;
            system::trim_heap();
        }
        let stage = read(stage)?;
        Ok(Arc::clone(latest.insert(Arc::new(OpenStage { request: request.id, stage, codec }))))
    }
}
