//! Submits the stages of a build, one after another. It handles no rows.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::files::{BuildFile, BuildFiles};
use super::job::job_plan;
use super::message::MessageCodec;
use super::release::release_name;
use super::request::{SentSpec, StageRequest, TaskReport};
use super::scheduler::{Connection, reach};
use super::steps::NumberedPlan;
use crate::build::Cluster;
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::snapshot::{CacheFiles, random_number};
use crate::task::{AnyStage, Runner, TaskContext, TaskOutput};

/// Executors may be starting along with the client.
const EXECUTOR_TIME: Duration = Duration::from_secs(10);
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct ClusterClient {
    address: String,
    spec: SentSpec,
    loader: u64,
}

impl ClusterClient {
    pub fn new(address: &str, spec: SentSpec) -> Self {
        Self { address: address.into(), spec, loader: random_number() }
    }
}

impl Cluster for ClusterClient {
    fn runner(
        &self,
        plan: &Arc<Plan>,
        key: u128,
        context: &TaskContext,
    ) -> Result<Arc<dyn Runner>> {
        let build = random_number();
        let scheduler = Connection::open(wait_for_an_executor(&self.address, context)?, build)?;
        let files =
            BuildFiles::new(&CacheFiles::open(&self.spec.cache, key, &context.pool)?, key, build);
        let codec =
            MessageCodec { plan: NumberedPlan::new(plan)?, exchange: Arc::new(files.clone()) };
        let (stages, broadcasts) = Default::default();
        let runner = ClusterRunner {
            client: self.clone(),
            scheduler,
            files,
            codec,
            build,
            stages,
            broadcasts,
        };
        runner.files.announce(&context.cancel)?;
        Ok(Arc::new(runner))
    }
}

struct ClusterRunner {
    client: ClusterClient,
    scheduler: Connection,
    files: BuildFiles,
    codec: MessageCodec,
    build: u64,
    /// How many have been submitted.
    stages: AtomicUsize,
    broadcasts: Mutex<Vec<usize>>,
}

impl Runner for ClusterRunner {
    fn run(&self, stage: &dyn AnyStage, context: &TaskContext) -> Result<Vec<Box<dyn TaskOutput>>> {
        let (tasks, cancel) = (stage.task_count(), &context.cancel);
        if tasks == 0 {
            return Ok(Vec::new());
        }
        let number = self.stages.fetch_add(1, Ordering::Relaxed);
        self.files.write(BuildFile::Stage(number), self.codec.encode(stage, context)?.0, cancel)?;
        let request = StageRequest {
            spec: self.client.spec.clone(),
            loader: self.client.loader,
            plan_digest: self.codec.plan.digest,
            key: self.files.key,
            build: self.build,
            stage: number,
            label: context.monitor.progress().stage.into(),
            broadcasts: self.broadcasts.lock().clone(),
        };
        let job = self
            .scheduler
            .submit(job_plan(&request, &release_name(&context.tuning), tasks)?, cancel)?;
        self.wait(&job, number, context).inspect_err(|_| self.scheduler.cancel(&job))?;

        let reports = self.files.read(BuildFile::Reports(number), cancel)?;
        let mut rest = &reports[..];
        let mut next = || {
            let report: TaskReport;
            (report, rest) = postcard::take_from_bytes(rest)
                .map_err(|cause| Error::io("read the reports of a stage", cause))?;
            report.warnings.into_iter().for_each(|warning| context.monitor.tell(warning));
            self.codec.decode(&report.output, context, |from| stage.read_output(from))
        };
        (0..tasks).map(|_| next()).collect()
    }

    fn broadcast(&self, id: usize, stage: &dyn AnyStage, context: &TaskContext) -> Result<()> {
        self.files.write(
            BuildFile::Broadcast(id),
            self.codec.encode(stage, context)?.0,
            &context.cancel,
        )?;
        self.broadcasts.lock().push(id);
        Ok(())
    }

    fn has_broadcast(&self, id: usize) -> bool {
        self.broadcasts.lock().contains(&id)
    }
}

impl Drop for ClusterRunner {
    fn drop(&mut self) {
        self.files.withdraw();
    }
}

impl ClusterRunner {
    fn wait(&self, job: &str, stage: usize, context: &TaskContext) -> Result<()> {
        let (started, mut looked, mut rows) = (Instant::now(), Instant::now(), 0);
        while !self.scheduler.is_done(job, &context.cancel)? {
            context.cancel.check()?;
            if looked.elapsed() > PROGRESS_EVERY {
                let more = self.files.progress(stage, &context.cancel)?.saturating_sub(rows);
                context.monitor.add_rows(more as usize);
                rows += more;
                // A job that is submitted as the last executor goes would wait for ever.
                wait_for_an_executor(&self.client.address, context)?;
                looked = Instant::now();
            }
            let pause = started.elapsed() / 20;
            std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(100)));
        }
        Ok(())
    }
}

fn wait_for_an_executor(address: &str, context: &TaskContext) -> Result<SocketAddr> {
    let (started, mut stage) = (Instant::now(), None);
    loop {
        if let (address, true) = reach(address)? {
            return Ok(address);
        }
        if started.elapsed() > EXECUTOR_TIME {
            return Err(Error::io(
                format_args!("use the cluster at {address}"),
                "it has no executor",
            )
            .with_help(format!("start one with loader cluster executor --scheduler {address}")));
        }
        stage.get_or_insert_with(|| {
            context.monitor.enter("waiting for an executor to join the cluster")
        });
        context.cancel.check()?;
        std::thread::sleep(Duration::from_millis(100));
    }
}
