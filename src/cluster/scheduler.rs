//! A connection to Ballista's scheduler, behind calls that block.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use ballista_core::client::BallistaClient;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    self, CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobStatusParams,
    KeyValuePair, execute_query_result, job_status,
};
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use tonic::transport::{Channel, Endpoint};

use super::failure::unseal;
use super::job::{MESSAGE_BYTES, PlanCodec, entries};
use super::request::LostExecutors;
use super::secret::{Secret, refusal};
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::task::CancelToken;

const CONNECT_TIME: Duration = Duration::from_secs(3);
const REQUEST_TIME: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

fn unreachable(address: &str, cause: impl std::fmt::Display) -> Error {
    Error::io(format_args!("reach a scheduler at {address}"), cause.to_string()).with_help(
        "start one with loader cluster scheduler --listen HOST:PORT, and check the address",
    )
}

pub(crate) struct SchedulerStatus {
    /// Where it answers.
    pub address: SocketAddr,
    /// From where it was asked.
    pub own_address: IpAddr,
    pub has_executor: bool,
    /// Of the job that was asked about.
    pub finished_tasks: usize,
    pub slots: usize,
}

pub(crate) fn reach(address: &str, job: &str, secret: &Secret) -> Result<SchedulerStatus> {
    let ask = |at: SocketAddr| {
        let mut stream = TcpStream::connect_timeout(&at, CONNECT_TIME)?;
        stream.set_read_timeout(Some(CONNECT_TIME))?;
        let headers =
            format!("Host: {at}\r\nUser-Agent: {}\r\nConnection: close", secret.user_agent());
        stream
            .write_all(format!("GET /progress?{job} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
        let mut response = String::new();
        (&stream).take(4096).read_to_string(&mut response)?;
        Ok::<_, std::io::Error>((at, stream.local_addr()?.ip(), response))
    };
    let mut last = None;
    let found =
        resolve(address)?.into_iter().find_map(|at| ask(at).map_err(|it| last = Some(it)).ok());
    let (at, own_address, response) = found
        .ok_or_else(|| unreachable(address, last.map(|it| it.to_string()).unwrap_or_default()))?;
    let counts = response.lines().last().and_then(|body| body.split_once(' '));
    match (response.get(..12), counts.and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()))) {
        (Some(status @ ("HTTP/1.1 200" | "HTTP/1.1 503")), Some((finished_tasks, slots))) => {
            let has_executor = status.ends_with("200");
            Ok(SchedulerStatus { address: at, own_address, has_executor, finished_tasks, slots })
        }
        (Some("HTTP/1.1 401"), _) => Err(refusal(format_args!("the scheduler at {address}"))),
        _ => Err(unreachable(address, "what listens there does not answer as one of this version")),
    }
}

pub(super) struct Connection {
    address: SocketAddr,
    secret: Secret,
    client: SchedulerGrpcClient<Channel>,
    runtime: tokio::runtime::Runtime,
    session: String,
}

impl Connection {
    pub fn open(address: SocketAddr, secret: &Secret, session: u64) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::io("start a client", cause))?;
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .and_then(|it| it.user_agent(secret.user_agent()))
            .map_err(Error::internal)?;
        let endpoint = endpoint.connect_timeout(CONNECT_TIME).timeout(REQUEST_TIME);
        let client = SchedulerGrpcClient::new(runtime.block_on(async { endpoint.connect_lazy() }));
        Ok(Self {
            address,
            secret: secret.clone(),
            client,
            runtime,
            session: format!("{session:x}"),
        })
    }

    fn block_on<T>(&self, work: impl Future<Output = T>, cancel: &CancelToken) -> Result<T> {
        self.runtime.block_on(async {
            let mut work = std::pin::pin!(work);
            loop {
                match tokio::time::timeout(POLL, &mut work).await {
                    Ok(outcome) => return Ok(outcome),
                    Err(_) => cancel.check()?,
                }
            }
        })
    }

    fn wait<T>(
        &self,
        request: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
        cancel: &CancelToken,
    ) -> Result<T> {
        let response = self.block_on(request, cancel)?.map(tonic::Response::into_inner);
        response.map_err(|status| unreachable(&self.address.to_string(), status.message()))
    }

    /// Gives the id of the job.
    pub fn submit(&self, plan: Arc<dyn ExecutionPlan>, cancel: &CancelToken) -> Result<String> {
        let plan = datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec(
            plan,
            &PlanCodec::Client,
        )?;
        let settings = [
            (ballista_core::config::BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, "1"),
            // The other way takes a buffer of 8 MiB for each report.
            (ballista_core::config::BALLISTA_SHUFFLE_READER_REMOTE_PREFER_FLIGHT, "true"),
        ];
        let pair = |(key, value): (&str, &str)| KeyValuePair {
            key: key.into(),
            value: Some(value.into()),
        };
        let mut request = tonic::Request::new(ExecuteQueryParams {
            query: Some(Query::PhysicalPlan(plan.into())),
            session_id: self.session.clone(),
            settings: settings.map(pair).into(),
            operation_id: String::new(),
        });
        ballista_core::version::insert_version_header(request.metadata_mut());
        match self.wait(self.client.clone().execute_query(request), cancel)?.result {
            Some(execute_query_result::Result::Success(accepted)) => Ok(accepted.job_id),
            refusal => Err(unseal(&format!("{refusal:?}")).unwrap_or_else(|| {
                Error::setting(format!("the scheduler at {} cannot read our plans", self.address))
                    .with_help("start it with loader cluster scheduler, of the client's version")
            })),
        }
    }

    /// Where the job's output is, once it is done. Fails if the job has.
    pub fn output(&self, job: &str, cancel: &CancelToken) -> Result<Option<PartitionLocation>> {
        let request = GetJobStatusParams { job_id: job.into() };
        let answer = self.wait(self.client.clone().get_job_status(request), cancel)?;
        match answer.status.and_then(|status| status.status) {
            Some(job_status::Status::Successful(mut done)) => {
                let location: protobuf::PartitionLocation = (done.partition_location.pop())
                    .ok_or_else(|| Error::internal("a job has no output"))?;
                location.try_into().map(Some).map_err(Error::internal)
            }
            Some(job_status::Status::Failed(failed)) => {
                Err(unseal(&failed.error).unwrap_or_else(|| {
                    Error::io("build the snapshot on the cluster", failed.error).with_help(
                        "see what the executors printed, and that some are still running",
                    )
                }))
            }
            _ => Ok(None),
        }
    }

    /// The bytes of each task's report, which `memory` then covers, unless their executor is gone.
    pub fn reports(
        &self,
        output: &PartitionLocation,
        memory: &mut Reservation,
        cancel: &CancelToken,
    ) -> Result<Result<BTreeMap<usize, Vec<u8>>, LostExecutors>> {
        let (executor, host) = (&output.executor_meta, self.address.to_string());
        let fetch = async {
            let (host, port) = (host.rsplit_once(':').map_or("", |it| it.0), self.address.port());
            let connections = self.secret.on_flight_connections();
            let mut proxy =
                BallistaClient::try_new(host, port, MESSAGE_BYTES, false, connections, 1, 0, 0, 0)
                    .await?;
            let (id, file, layout) = (&output.partition_id, output.file_id, output.layout());
            let (host, port) = (&executor.host, executor.port);
            let mut batches = proxy
                .fetch_partition_proxied(&executor.id, id, file, layout, host, port, true)
                .await?;
            let mut reports = BTreeMap::<usize, Vec<u8>>::new();
            while let Some(batch) = batches.try_next().await? {
                entries(&batch)
                    .for_each(|(task, bytes)| reports.entry(task).or_default().extend(bytes));
            }
            Ok::<_, BallistaError>(reports)
        };
        let bytes = output.partition_stats.num_bytes().unwrap_or(0) as usize;
        memory.resize(bytes, "the reports of a job")?;
        let address = format!("{}:{}", executor.host, executor.port);
        Ok(self.block_on(fetch, cancel)?.map_err(|cause| [(address, cause.to_string())].into()))
    }

    /// Has every executor remove the shuffle files of `job`.
    pub fn clean(&self, job: String, cancel: &CancelToken) -> Result<()> {
        let request = CleanJobDataParams { job_id: job, remove_stage_ids: Vec::new() };
        self.wait(self.client.clone().clean_job_data(request), cancel).map(drop)
    }

    pub fn cancel(&self, job: &str) {
        let request = CancelJobParams { job_id: job.into() };
        let _ = self.wait(self.client.clone().cancel_job(request), &CancelToken::for_cleanup());
    }
}

/// The addresses of `HOST:PORT`, which may have `http://` or `df://` before it.
pub(crate) fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let bare = address.split_once("://").map_or(address, |(_, rest)| rest).trim_end_matches('/');
    let wrong = |cause: &dyn std::fmt::Display| {
        Error::setting(format!("cannot use \"{address}\" as an address: {cause}"))
            .with_help("write it as HOST:PORT, such as 127.0.0.1:50050")
    };
    if address.starts_with("https://") {
        return Err(wrong(&"the cluster does not speak TLS"));
    }
    let found: Vec<_> = bare.to_socket_addrs().map_err(|cause| wrong(&cause))?.collect();
    if found.is_empty() { Err(wrong(&"the host has no address")) } else { Ok(found) }
}
