//! The two servers of a cluster: Ballista's own, with our codec and our executors' memory limit.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::extension::SessionConfigExt;
use ballista_core::utils::default_config_producer;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::metrics::ExecutorMetricCollectionPolicy;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::create_scheduler;

use crate::cluster::{
    ExecutorSetup, OwnPlansOnly, PlanCodec, Secret, TaskServer, WorkDir, reach, release_name,
    resolve, scheduler_routes, shuffle_service,
};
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

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::io("serve", cause.to_string())
}

fn serve(threads: usize, server: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads.max(2))
        .thread_stack_size(16 << 20)
        .enable_all()
        .build()
        .map_err(|cause| Error::io("start a server", cause))?;
    let outcome = runtime.block_on(server);
    runtime.shutdown_background();
    outcome
}

/// Deals the work of [`Builder::cluster`] to executors. It reads no data.
///
/// Anyone who can reach its port can read what the executors can, unless the environment variable
/// `SQL_LOADER_CLUSTER_SECRET` is set. It must then be the same for the executors and the clients.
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
        let (timeout, secret) =
            (self.executor_timeout.as_secs().max(3), Secret::from_environment());
        let config = SchedulerConfig {
            bind_host: address.ip().to_string(),
            bind_port: address.port(),
            external_host: address.ip().to_string(),
            executor_timeout_seconds: timeout,
            expire_dead_executor_interval_seconds: 1,
            executor_termination_grace_period: 0,
            no_executors_grace_period_seconds: timeout,
            // A client has this long to fetch a job's reports.
            finished_job_data_clean_up_interval_seconds: 120,
            finished_job_state_clean_up_interval_seconds: 120,
            override_physical_codec: Some(Arc::new(PlanCodec::Scheduler(release_name(
                &Tuning::default(),
            )))),
            ..SchedulerConfig::default()
        };
        on_own_thread(|| {
            serve(2, async {
                listener.set_nonblocking(true).map_err(failure)?;
                let listener = tokio::net::TcpListener::from_std(listener).map_err(failure)?;
                let listener =
                    axum::serve::ListenerExt::tap_io(listener, |it| _ = it.set_nodelay(true));
                let cluster = BallistaCluster::new_from_config(&config).await.map_err(failure)?;
                let scheduler = create_scheduler(cluster, config.into()).await.map_err(failure)?;
                secret.warning(address).inspect(|warning| log(warning));
                log(&format!("the scheduler listens on {address}"));
                axum::serve(listener, scheduler_routes(scheduler, &secret)).await.map_err(failure)
            })
        })
    }
}

/// Runs the tasks of clients' builds, inside a memory limit.
///
/// Anyone who can reach its ports can read what it can, unless it has the [`Scheduler`]'s secret.
/// Ballista handles SIGINT and SIGTERM while it runs.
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
        let (started, secret) = (Instant::now(), Secret::from_environment());
        let status = loop {
            match reach(&self.scheduler, "", &secret) {
                Err(error)
                    if error.kind() == crate::ErrorKind::Io
                        && started.elapsed() < SCHEDULER_TIME =>
                {
                    std::thread::sleep(Duration::from_millis(100));
                }
                reached => break reached?,
            }
        };
        // Ballista binds the ports itself, so these are only held until it starts.
        let wanted = resolve(&self.listen)?[0];
        let next_port = if wanted.port() == 0 { 0 } else { wanted.port().wrapping_add(1) };
        let ports = [bind(wanted)?, bind(SocketAddr::new(wanted.ip(), next_port))?];
        let [data, control] = ports.map(|(_, address)| address);
        let bracketed = |ip: IpAddr| if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
        let own = if data.ip().is_unspecified() { status.own_address } else { data.ip() };
        let host = self.advertise.unwrap_or_else(|| bracketed(own));
        let (address, scheduler) = (format!("{host}:{}", data.port()), status.address);

        let work_dir =
            WorkDir::create(&threads.pool.spill.dir().unwrap_or_else(std::env::temp_dir))?;
        let (slots, log) =
            (threads.affordable(), Arc::new(move |line: &str| log(&printable(line))));
        secret.warning(data).inspect(|warning| log(warning));
        log(&format!("the executor {address} joins {scheduler}, and runs {slots} at a time"));
        let connections = secret.on_connections();
        let config = ExecutorProcessConfig {
            bind_host: bracketed(data.ip()),
            external_host: Some(host),
            port: data.port(),
            grpc_port: control.port(),
            scheduler_host: bracketed(scheduler.ip()),
            scheduler_port: scheduler.port(),
            vcores: slots,
            work_dir: Some(work_dir.path.display().to_string()),
            job_data_ttl_seconds: WorkDir::KEPT_FOR.as_secs(),
            job_data_clean_up_interval_seconds: WorkDir::KEPT_FOR.as_secs() / 8,
            executor_heartbeat_interval_seconds: 1,
            metric_collection_policy: ExecutorMetricCollectionPolicy::Off,
            // Ballista's own pool would only see the tasks' short reports.
            memory_pool_size: Some(0),
            override_arrow_flight_service: Some(shuffle_service(&secret, &threads)?),
            override_execution_engine: Some(Arc::new(OwnPlansOnly)),
            override_create_grpc_client_endpoint: Some(secret.on_connections()),
            override_config_producer: Some(Arc::new(move || {
                default_config_producer()
                    .with_ballista_override_create_grpc_client_endpoint(Arc::clone(&connections))
            })),
            ..ExecutorProcessConfig::default()
        };
        let (work_dir, plan) = (work_dir.path.clone(), plan_sent_spec as _);
        let setup = ExecutorSetup { address, work_dir, release, secret, threads, plan, log };
        on_own_thread(|| {
            serve(slots / 4, async {
                let codec = Arc::new(PlanCodec::Executor(TaskServer::start(setup)?));
                let config =
                    ExecutorProcessConfig { override_physical_codec: Some(codec), ..config };
                start_executor_process(config.into()).await.map_err(failure)
            })
        })
    }
}
