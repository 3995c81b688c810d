//! The two servers of a cluster: Ballista's own, with our codec and our executors' memory limit.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::metrics::ExecutorMetricCollectionPolicy;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

use crate::cluster::{PlanCodec, TaskServer, reach, release_name, resolve};
use crate::error::{Error, Result};
use crate::loader::{Builder, plan_sent_spec};
use crate::message::printable;
use crate::task::on_own_thread;
use crate::tuning::Tuning;
use crate::value::Value;

/// The scheduler may be starting along with its executors.
const SCHEDULER_TIME: Duration = Duration::from_secs(5);

fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).and_then(|it| it.local_addr().map(|at| (it, at)));
    bound.map_err(|cause| {
        Error::io(format_args!("listen on {address}"), cause)
            .with_help("name another address with --listen")
    })
}

fn serve<E: std::fmt::Display>(server: impl Future<Output = Result<(), E>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_stack_size(16 << 20)
        .enable_all()
        .build()
        .map_err(|cause| Error::io("start a server", cause))?;
    let outcome = runtime.block_on(server).map_err(|cause| Error::io("serve", cause.to_string()));
    runtime.shutdown_background();
    outcome
}

/// Deals the work of [`Builder::cluster`] to executors. It reads no data.
///
/// Anyone who can reach its port can read what the executors can. It has no authentication.
#[derive(Clone, Debug)]
#[must_use]
pub struct Scheduler {
    listen: String,
    executor_timeout: Duration,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self { listen: "127.0.0.1:50050".into(), executor_timeout: Duration::from_secs(30) }
    }
}

impl Scheduler {
    /// `HOST:PORT`, where port 0 takes a free one. Default: `127.0.0.1:50050`.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// How long an executor may be silent before its work goes to others. Default: 30 s. At least 3
    /// s.
    pub fn executor_timeout(self, executor_timeout: Duration) -> Self {
        Self { executor_timeout, ..self }
    }

    /// Serves until the process ends. `log` gets a line for a person when it listens.
    pub fn run(self, log: impl Fn(&str) + Send + Sync + 'static) -> Result<()> {
        let (listener, address) = bind(resolve(&self.listen)?[0])?;
        let timeout = self.executor_timeout.as_secs().max(3);
        let config = SchedulerConfig {
            bind_host: address.ip().to_string(),
            bind_port: address.port(),
            external_host: address.ip().to_string(),
            executor_timeout_seconds: timeout,
            expire_dead_executor_interval_seconds: 1,
            executor_termination_grace_period: 0,
            no_executors_grace_period_seconds: timeout,
            finished_job_data_clean_up_interval_seconds: 10,
            finished_job_state_clean_up_interval_seconds: 600,
            override_physical_codec: Some(Arc::new(PlanCodec::Scheduler(release_name(
                &Tuning::default(),
            )))),
            ..SchedulerConfig::default()
        };
        on_own_thread(|| {
            serve(async {
                listener.set_nonblocking(true)?;
                let listener = tokio::net::TcpListener::from_std(listener)?;
                let cluster = BallistaCluster::new_from_config(&config).await?;
                let scheduler =
                    create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, config.into())
                        .await?;
                log(&format!("the scheduler listens on {address}"));
                start_grpc_service_with_listener(listener, scheduler).await
            })
        })
    }
}

/// Runs the tasks of clients' builds, inside a memory limit.
///
/// Anyone who can reach its ports, or its scheduler's, can read what it can. Ballista handles
/// SIGINT and SIGTERM while it runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Executor {
    scheduler: String,
    listen: String,
    advertise: Option<String>,
    settings: Builder,
}

impl Executor {
    /// An executor for the scheduler at `HOST:PORT`.
    pub fn new(scheduler: impl Into<String>) -> Self {
        let (listen, settings) = ("127.0.0.1:0".into(), Builder::default());
        Self { scheduler: scheduler.into(), listen, advertise: None, settings }
    }

    /// `HOST:PORT`. It takes that port and the next, or two free ones for 0. Default:
    /// `127.0.0.1:0`.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// The host under which the others reach it. Default: the one that it listens on.
    pub fn advertise(self, host: impl Into<String>) -> Self {
        Self { advertise: Some(host.into()), ..self }
    }

    /// Sets `memory`, `threads`, `spill_dir` or `max_spill`. The client decides the rest.
    pub fn set(self, name: &str, value: impl Into<Value>) -> Self {
        Self { settings: self.settings.set(name, value), ..self }
    }

    /// As [`Builder::limit_whole_process`].
    pub fn limit_whole_process(self, notify: fn(usize)) -> Self {
        Self { settings: self.settings.limit_whole_process(notify), ..self }
    }

    /// As [`Builder::reclaim_with`].
    pub fn reclaim_with(self, reclaim: fn()) -> Self {
        Self { settings: self.settings.reclaim_with(reclaim), ..self }
    }

    /// Serves until it is told to end. `log` gets a line for a person for each task.
    pub fn run(self, log: impl Fn(&str) + Send + Sync + 'static) -> Result<()> {
        let (threads, release) = self.settings.executor_threads()?;
        let started = Instant::now();
        let scheduler = loop {
            match reach(&self.scheduler) {
                Err(error)
                    if error.kind() == crate::ErrorKind::Io
                        && started.elapsed() < SCHEDULER_TIME =>
                {
                    std::thread::sleep(Duration::from_millis(100));
                }
                reached => break reached?.0,
            }
        };
        // Ballista binds the ports itself, so these are only held until it starts.
        let wanted = resolve(&self.listen)?[0];
        let next_port = if wanted.port() == 0 { 0 } else { wanted.port().wrapping_add(1) };
        let ports = [bind(wanted)?, bind(SocketAddr::new(wanted.ip(), next_port))?];
        let [data, control] = ports.map(|(_, address)| address);
        let bracketed = |at: SocketAddr| at.to_string().rsplit_once(':').map(|it| it.0.to_owned());
        // With none, the scheduler uses the address that the executor calls from.
        let host = self.advertise.or(bracketed(data).filter(|_| !data.ip().is_unspecified()));
        let name = format!("the executor {}:{}", host.as_deref().unwrap_or("on port"), data.port());

        let dir = threads.pool.spill.dir().unwrap_or_else(std::env::temp_dir);
        let work_dir = std::fs::create_dir_all(&dir)
            .and_then(|()| tempfile::Builder::new().prefix("sql-loader-executor-").tempdir_in(&dir))
            .map_err(|cause| Error::io(format_args!("use {}", dir.display()), cause))?;
        let (slots, log) =
            (threads.affordable(), Arc::new(move |line: &str| log(&printable(line))));
        log(&format!("{name} joins {scheduler}, and runs {slots} at a time"));
        let config = ExecutorProcessConfig {
            bind_host: bracketed(data).unwrap_or_default(),
            external_host: host,
            port: data.port(),
            grpc_port: control.port(),
            scheduler_host: bracketed(scheduler).unwrap_or_default(),
            scheduler_port: scheduler.port(),
            vcores: slots,
            work_dir: Some(work_dir.path().display().to_string()),
            executor_heartbeat_interval_seconds: 1,
            metric_collection_policy: ExecutorMetricCollectionPolicy::Off,
            // Ballista's own pool would only see the tasks' short reports.
            memory_pool_size: Some(0),
            override_physical_codec: Some(Arc::new(PlanCodec::Executor(TaskServer::start(
                name,
                release,
                threads,
                plan_sent_spec,
                log,
            )?))),
            ..ExecutorProcessConfig::default()
        };
        on_own_thread(|| serve(start_executor_process(config.into())))
    }
}
