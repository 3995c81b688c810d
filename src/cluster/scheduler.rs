//! A connection to Ballista's scheduler, behind calls that block.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, ExecuteQueryParams, GetJobStatusParams, KeyValuePair, execute_query_result,
    job_status,
};
use datafusion::physical_plan::ExecutionPlan;
use tonic::transport::{Channel, Endpoint};

use super::failure::unseal;
use super::job::PlanCodec;
use crate::error::{Error, Result};
use crate::task::CancelToken;

const CONNECT_TIME: Duration = Duration::from_secs(3);
const REQUEST_TIME: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

fn unreachable(address: &str, cause: impl std::fmt::Display) -> Error {
    Error::io(format_args!("reach a scheduler at {address}"), cause.to_string()).with_help(
        "start one with loader cluster scheduler --listen HOST:PORT, and check the address",
    )
}

/// The address at which the scheduler answers, and whether it has an executor.
pub(crate) fn reach(address: &str) -> Result<(SocketAddr, bool)> {
    let ask = |at: SocketAddr| {
        let mut stream = TcpStream::connect_timeout(&at, CONNECT_TIME)?;
        stream.set_read_timeout(Some(CONNECT_TIME))?;
        write!(stream, "GET /readyz HTTP/1.1\r\nHost: {at}\r\nConnection: close\r\n\r\n")?;
        let mut status = [0; 12];
        match stream.read_exact(&mut status).map(|()| &status) {
            Ok(b"HTTP/1.1 200") => Ok((at, true)),
            Ok(b"HTTP/1.1 503") => Ok((at, false)),
            _ => Err(std::io::Error::other("what listens there does not answer as one")),
        }
    };
    let mut last = None;
    let found =
        resolve(address)?.into_iter().find_map(|at| ask(at).map_err(|it| last = Some(it)).ok());
    found.ok_or_else(|| unreachable(address, last.map(|it| it.to_string()).unwrap_or_default()))
}

pub(super) struct Connection {
    address: String,
    client: SchedulerGrpcClient<Channel>,
    runtime: tokio::runtime::Runtime,
    session: String,
}

impl Connection {
    pub fn open(address: SocketAddr, session: u64) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::io("start a client", cause))?;
        let endpoint =
            Endpoint::from_shared(format!("http://{address}")).map_err(Error::internal)?;
        let endpoint = endpoint.connect_timeout(CONNECT_TIME).timeout(REQUEST_TIME);
        let client = SchedulerGrpcClient::new(runtime.block_on(async { endpoint.connect_lazy() }));
        Ok(Self { address: address.to_string(), client, runtime, session: format!("{session:x}") })
    }

    fn wait<T>(
        &self,
        request: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
        cancel: &CancelToken,
    ) -> Result<T> {
        self.runtime.block_on(async {
            let mut request = std::pin::pin!(request);
            loop {
                match tokio::time::timeout(POLL, &mut request).await {
                    Ok(Ok(response)) => return Ok(response.into_inner()),
                    Ok(Err(status)) => return Err(unreachable(&self.address, status.message())),
                    Err(_) => cancel.check()?,
                }
            }
        })
    }

    /// Gives the id of the job.
    pub fn submit(&self, plan: Arc<dyn ExecutionPlan>, cancel: &CancelToken) -> Result<String> {
        let plan = datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec(
            plan,
            &PlanCodec::Client,
        )?;
        let one_at_a_time = KeyValuePair {
            key: ballista_core::config::BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK.into(),
            value: Some("1".into()),
        };
        let mut request = tonic::Request::new(ExecuteQueryParams {
            query: Some(Query::PhysicalPlan(plan.into())),
            session_id: self.session.clone(),
            settings: vec![one_at_a_time],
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

    /// Fails if the job has.
    pub fn is_done(&self, job: &str, cancel: &CancelToken) -> Result<bool> {
        let request = GetJobStatusParams { job_id: job.into() };
        let answer = self.wait(self.client.clone().get_job_status(request), cancel)?;
        match answer.status.and_then(|status| status.status) {
            Some(job_status::Status::Successful(_)) => Ok(true),
            Some(job_status::Status::Failed(failed)) => {
                Err(unseal(&failed.error).unwrap_or_else(|| {
                    Error::io("build the snapshot on the cluster", failed.error).with_help(
                        "see what the executors printed, and that some are still running",
                    )
                }))
            }
            _ => Ok(false),
        }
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
