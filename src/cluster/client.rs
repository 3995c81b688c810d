//! Submits the stages of a build, one after another. It handles no rows.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::job::{job_plan, job_size};
use super::lineage::{LeasedPart, Recipe, SentStage, ShuffleLineage};
use super::message::MessageCodec;
use super::release::release_name;
use super::request::{
    JobRequest, Locations, LostExecutors, PIECE_BYTES, SentSpec, StageInputs, StageRequest,
    TaskReport, TaskResult, Uploaded,
};
use super::scheduler::{Connection, SchedulerStatus, reach};
use super::secret::Secret;
use super::shuffle_files::job_name;
use super::steps::NumberedPlan;
use crate::batch::Cuts;
use crate::build::Cluster;
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::plan::Plan;
use crate::rows::{PartId, RemotePart, Run, RunReader, Target};
use crate::snapshot::{CacheFiles, random_number};
use crate::task::{AnyStage, CancelToken, Runner, TaskContext, TaskOutput};

/// Executors may be starting along with the client.
const EXECUTOR_TIME: Duration = Duration::from_secs(10);
const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// A stage with more is several jobs, which bounds the reports that are gathered at once.
const JOB_TASKS: usize = 32_768;
/// So many fit in a message to the scheduler.
const JOB_PIECES: usize = 4;

#[derive(Clone)]
pub(crate) struct ClusterClient {
    address: String,
    secret: Secret,
    cache: PathBuf,
    spec: Arc<Run>,
    loader: u64,
}

impl ClusterClient {
    pub fn new(address: &str, spec: &SentSpec, context: &TaskContext) -> Result<Self> {
        Ok(Self {
            address: address.into(),
            secret: Secret::from_environment(),
            cache: spec.cache.clone(),
            spec: as_run(&postcard::to_stdvec(spec).map_err(Error::internal)?, context)?,
            loader: random_number(),
        })
    }

    fn wait_for_an_executor(&self, job: &str, context: &TaskContext) -> Result<SchedulerStatus> {
        let (address, started, mut stage) = (&self.address, Instant::now(), None);
        loop {
            let status = reach(address, job, &self.secret)?;
            if status.has_executor {
                return Ok(status);
            } else if started.elapsed() > EXECUTOR_TIME {
                return Err(Error::io(
                    format_args!("use the cluster at {address}"),
                    "it has no executor",
                )
                .with_help(format!(
                    "start one with loader cluster executor --scheduler {address}"
                )));
            }
            stage.get_or_insert_with(|| {
                context.monitor.enter("waiting for an executor to join the cluster")
            });
            context.cancel.check()?;
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

fn as_run(message: &[u8], context: &TaskContext) -> Result<Arc<Run>> {
    if message.len() > i32::MAX as usize {
        return Err(Error::data("the description of a stage is over the limit of 2 GiB")
            .with_help(
                "build from fewer or larger files, or join and aggregate in several steps",
            ));
    }
    Run::write(|_| message, &[1], &Target::Temporary(Kind::Query), context)
}

impl Cluster for ClusterClient {
    fn runner(
        &self,
        plan: &Arc<Plan>,
        key: u128,
        context: &TaskContext,
    ) -> Result<Arc<dyn Runner>> {
        let (build, lineage) = (random_number(), Arc::new(Mutex::new(ShuffleLineage::default())));
        let scheduler =
            Connection::open(self.wait_for_an_executor("", context)?.address, &self.secret, build)?;
        let leases = Arc::clone(&lineage);
        let open_shuffled = Arc::new(move |id| {
            let (PartId::Shuffled(stage, _) | PartId::Uploaded(stage)) = id else {
                return Arc::new(LeasedPart { id, _lease: Arc::default() }) as _;
            };
            Arc::new(LeasedPart { id, _lease: leases.lock().lease(stage) }) as _
        });
        let codec = MessageCodec {
            plan: NumberedPlan::new(plan)?,
            cache: CacheFiles::open(&self.cache, key, &context.pool)?,
            pool: Arc::clone(&context.pool),
            open_shuffled,
        };
        let spec = add_upload(&lineage, None, vec![Arc::clone(&self.spec)]);
        let (client, (broadcasts, cuts)) = (self.clone(), Default::default());
        Ok(Arc::new(ClusterRunner {
            client,
            scheduler,
            codec,
            key,
            build,
            lineage,
            spec,
            broadcasts,
            cuts,
        }))
    }
}

/// It is sent once a stage needs it. The lease keeps it on the executors.
fn add_upload(
    lineage: &Mutex<ShuffleLineage>,
    stage: Option<u32>,
    runs: Vec<Arc<Run>>,
) -> (Uploaded, Arc<()>) {
    let (mut lineage, bytes) = (lineage.lock(), runs.iter().map(|run| run.bytes()).sum::<usize>());
    let stage = stage.unwrap_or_else(|| lineage.next_number());
    let lease = lineage.add(stage, Recipe::Upload(runs), bytes.div_ceil(PIECE_BYTES));
    (Uploaded { stage, bytes: bytes as u32 }, lease)
}

struct ClusterRunner {
    client: ClusterClient,
    scheduler: Connection,
    codec: MessageCodec,
    key: u128,
    build: u64,
    lineage: Arc<Mutex<ShuffleLineage>>,
    spec: (Uploaded, Arc<()>),
    broadcasts: Mutex<Vec<Broadcast>>,
    cuts: Mutex<Cuts>,
}

struct Broadcast {
    id: usize,
    message: Uploaded,
    /// An executor that joins late needs these too.
    inputs: Parts,
}

type Parts = Vec<Arc<dyn RemotePart>>;
type TakeResult<'a> = &'a mut dyn FnMut(usize, TaskResult) -> Result<()>;

impl Runner for ClusterRunner {
    fn run(&self, stage: &dyn AnyStage, context: &TaskContext) -> Result<Vec<Box<dyn TaskOutput>>> {
        let tasks = stage.task_count();
        if tasks == 0 {
            return Ok(Vec::new());
        }
        let (message, mut inputs) = self.encode(stage, context)?;
        let mut broadcasts = Vec::new();
        for broadcast in self.broadcasts.lock().iter() {
            broadcasts.push((broadcast.id, broadcast.message));
            inputs.extend(broadcast.inputs.iter().cloned());
        }
        let (label, ids) = (context.monitor.progress().stage, inputs.iter().map(|it| it.id()));
        let recipe = Recipe::Stage(SentStage { label, message, broadcasts, inputs: ids.collect() });
        let number = self.lineage.lock().next_number();
        let _lease = self.lineage.lock().add(number, recipe, tasks);
        self.clean(false, &context.cancel)?;

        let mut outputs = BTreeMap::new();
        let mut take = |task, result: TaskResult| {
            result.warnings.into_iter().for_each(|warning| context.monitor.tell(warning));
            context.monitor.add_rows(result.rows as usize);
            let mut cuts = self.cuts.lock();
            *cuts = cuts.plus(result.cuts);
            outputs
                .insert(task, self.codec.decode(&result.output, |from| stage.read_output(from))?);
            Ok(())
        };
        self.run_tasks(number, (0..tasks).collect(), &mut take, context)?;
        if !self.lineage.lock().has_outputs(number) {
            self.lineage.lock().forget_recipe(number);
        }
        Ok(outputs.into_values().collect())
    }

    fn broadcast(&self, id: usize, stage: &dyn AnyStage, context: &TaskContext) -> Result<()> {
        let (message, mut inputs) = self.encode(stage, context)?;
        let (message, _lease) = add_upload(&self.lineage, None, vec![message]);
        inputs.push(Arc::new(LeasedPart { id: PartId::Uploaded(message.stage), _lease }));
        self.broadcasts.lock().push(Broadcast { id, message, inputs });
        Ok(())
    }

    fn has_broadcast(&self, id: usize) -> bool {
        self.broadcasts.lock().iter().any(|broadcast| broadcast.id == id)
    }

    fn cuts_elsewhere(&self) -> Cuts {
        *self.cuts.lock()
    }
}

impl Drop for ClusterRunner {
    fn drop(&mut self) {
        // If this fails, the executors remove the files once they are old.
        let _ = self.clean(true, &CancelToken::for_cleanup());
    }
}

impl ClusterRunner {
    /// Also gives the parts of the shuffle that the stage reads.
    fn encode(&self, stage: &dyn AnyStage, context: &TaskContext) -> Result<(Arc<Run>, Parts)> {
        let number = self.lineage.lock().next_number();
        let mut message = self.codec.encode(stage, PartId::Uploaded(number))?;
        message.parts.retain(|id, _| matches!(id, PartId::Shuffled(..) | PartId::Uploaded(_)));
        let mut inputs: Vec<_> = message.parts.into_values().collect();
        if !message.own_runs.is_empty() {
            let (_, _lease) = add_upload(&self.lineage, Some(number), message.own_runs);
            inputs.push(Arc::new(LeasedPart { id: PartId::Uploaded(number), _lease }));
        }
        Ok((as_run(&message.bytes, context)?, inputs))
    }

    fn clean(&self, all: bool, cancel: &CancelToken) -> Result<()> {
        let unused = self.lineage.lock().take_unused(all);
        unused.into_iter().try_for_each(|it| self.scheduler.clean(job_name(self.build, it), cancel))
    }

    /// Has each of `tasks` run to its end, after whichever of their inputs are missing.
    fn run_tasks(
        &self,
        stage: u32,
        mut tasks: BTreeSet<usize>,
        take: TakeResult,
        context: &TaskContext,
    ) -> Result<()> {
        let recipe = self.lineage.lock().start(stage)?;
        while !tasks.is_empty() {
            let (wanted, mut lost) = (Vec::from_iter(tasks.iter().copied()), LostExecutors::new());
            let mut take = |task: usize, report| match report {
                TaskReport::Lost(executors) => {
                    lost.extend(executors);
                    Ok(())
                }
                TaskReport::Done(mut result) => {
                    tasks.remove(&task);
                    self.lineage.lock().note_output(stage, task, result.shuffled.take())?;
                    take(task, *result)
                }
            };
            match &*recipe {
                Recipe::Upload(runs) => self.upload(stage, runs, &wanted, &mut take, context)?,
                Recipe::Stage(sent) => self.submit(stage, sent, &wanted, &mut take, context)?,
            }
            if !lost.is_empty() {
                self.lineage.lock().lose(lost)?;
            } else if tasks.len() == wanted.len() {
                return Err(Error::internal("a job has run none of its tasks"));
            }
        }
        Ok(())
    }

    /// Where `parts` are, once they all are somewhere.
    fn locate(&self, parts: &[PartId], context: &TaskContext) -> Result<Locations> {
        loop {
            let found = self.lineage.lock().locate(parts);
            match found {
                Ok(locations) => return Ok(locations),
                Err(missing) => missing.into_iter().try_for_each(|(stage, tasks)| {
                    self.run_tasks(stage, tasks, &mut |_, _| Ok(()), context)
                })?,
            }
        }
    }

    fn upload(
        &self,
        stage: u32,
        runs: &[Arc<Run>],
        pieces: &[usize],
        take: &mut dyn FnMut(usize, TaskReport) -> Result<()>,
        context: &TaskContext,
    ) -> Result<()> {
        /// The plan, its protocol buffer, and the request.
        const COPIES: usize = 4;
        let len: usize = runs.iter().map(|run| run.bytes()).sum();
        let most = COPIES * len.min(JOB_PIECES * PIECE_BYTES);
        let _memory = context.pool.reserve(Kind::Query, most, "an upload to the cluster")?;
        pieces.chunks(JOB_PIECES).try_for_each(|pieces| {
            let read = |&piece: &usize| {
                let mut bytes = vec![0; PIECE_BYTES.min(len - piece * PIECE_BYTES)];
                RunReader::new(runs.to_vec())
                    .skip(piece * PIECE_BYTES)
                    .fill(&mut bytes, context)?;
                Ok(bytes)
            };
            let bytes = pieces.iter().map(read).collect::<Result<Vec<_>>>()?;
            let tasks = Vec::from_iter(pieces.iter().copied().zip(bytes.iter().map(Vec::as_slice)));
            self.run_job(
                &JobRequest::Store { build: self.build, stage },
                &tasks,
                &|_| {},
                take,
                context,
            )
        })
    }

    fn submit(
        &self,
        stage: u32,
        sent: &SentStage,
        tasks: &[usize],
        take: &mut dyn FnMut(usize, TaskReport) -> Result<()>,
        context: &TaskContext,
    ) -> Result<()> {
        let (locations, broadcasts) =
            (self.locate(&sent.inputs, context)?, sent.broadcasts.clone());
        let inputs = postcard::to_stdvec(&StageInputs { broadcasts, locations });
        let (mut bytes, (own, memory)) =
            (inputs.map_err(Error::internal)?, sent.message.read_only_block(context)?);
        bytes.extend(own);
        let (message, _lease) = add_upload(&self.lineage, None, vec![as_run(&bytes, context)?]);
        drop((bytes, memory));
        let uploads = [self.spec.0, message].map(|upload| PartId::Uploaded(upload.stage));
        let request = JobRequest::Run(Box::new(StageRequest {
            id: random_number(),
            loader: self.client.loader,
            plan_digest: self.codec.plan.digest,
            key: self.key,
            build: self.build,
            stage,
            label: sent.label.into(),
            spec: self.spec.0,
            message,
            locations: self.locate(&uploads, context)?,
        }));
        self.lineage.lock().forget_recipe(message.stage);
        let counter = context.monitor.count_tasks(tasks.len(), 0);
        for (earlier, some) in tasks.chunks(JOB_TASKS).enumerate() {
            let show = |done| counter.set(earlier * JOB_TASKS + done);
            let (some, mut is_lost) = (Vec::from_iter(some.iter().map(|&it| (it, &[][..]))), false);
            let mut take = |task, report| {
                is_lost |= matches!(report, TaskReport::Lost(_));
                take(task, report)
            };
            self.run_job(&request, &some, &show, &mut take, context)?;
            if is_lost {
                break;
            }
        }
        Ok(())
    }

    /// `show` is told about how many are done.
    fn run_job(
        &self,
        request: &JobRequest,
        tasks: &[(usize, &[u8])],
        show: &dyn Fn(usize),
        take: &mut dyn FnMut(usize, TaskReport) -> Result<()>,
        context: &TaskContext,
    ) -> Result<()> {
        let (scheduler, cancel) = (&self.scheduler, &context.cancel);
        let groups =
            job_size(tasks.len(), || Ok(self.client.wait_for_an_executor("", context)?.slots))?;
        let plan =
            job_plan(request, tasks, groups, &release_name(&context.tuning), &self.client.secret)?;
        let job = scheduler.submit(plan, cancel)?;
        let (started, mut looked) = (Instant::now(), Instant::now());
        let mut wait = || loop {
            if let Some(output) = scheduler.output(&job, cancel)? {
                return Ok::<_, Error>(output);
            } else if looked.elapsed() > PROGRESS_EVERY {
                // A job that is submitted as the last executor goes would wait for ever.
                show(
                    self.client.wait_for_an_executor(&job, context)?.finished_tasks * tasks.len()
                        / groups,
                );
                looked = Instant::now();
            }
            cancel.check()?;
            let pause = started.elapsed() / 20;
            std::thread::sleep(pause.clamp(Duration::from_millis(3), Duration::from_millis(50)));
        };
        let output = wait().inspect_err(|_| scheduler.cancel(&job))?;
        let mut memory = context.pool.nothing(Kind::Query);
        match scheduler.reports(&output, &mut memory, cancel)? {
            Err(lost) => take(tasks[0].0, TaskReport::Lost(lost)),
            Ok(reports) => reports.into_iter().try_for_each(|(task, bytes)| {
                take(task, postcard::from_bytes(&bytes).map_err(Error::internal)?)
            }),
        }
    }
}
