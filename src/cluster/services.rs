//! Ballista's services, behind the secret and within an executor's memory limit.

use std::sync::Arc;

use arrow_flight::flight_service_server::FlightServiceServer;
use axum::Router;
use axum::extract::{RawQuery, State};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use ballista_core::flight_proxy_service::BallistaFlightProxyService;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_core::utils::{create_grpc_server, create_grpc_server_incoming};
use ballista_executor::ArrowFlightServerProvider;
use ballista_executor::flight_service::BallistaFlightService;
use ballista_scheduler::scheduler_server::SchedulerServer;
use ballista_scheduler::state::execution_stage::ExecutionStage;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use http::StatusCode;
use tonic::service::Routes;

use super::job::MESSAGE_BYTES;
use super::peers::{REQUEST_BYTES, range_service};
use super::secret::{Secret, guard};
use crate::error::Result;
use crate::memory::Kind;
use crate::task::Threads;

type Scheduler = SchedulerServer<LogicalPlanNode, PhysicalPlanNode>;

/// The proxy brings the reports of tasks to a client, which so needs only the scheduler's port.
pub(crate) fn scheduler_routes(scheduler: Scheduler, secret: &Secret) -> Router {
    let connections = secret.on_flight_connections();
    let proxy = BallistaFlightProxyService::new(MESSAGE_BYTES, MESSAGE_BYTES, false, connections);
    let grpc = SchedulerGrpcServer::new(scheduler.clone()).max_decoding_message_size(MESSAGE_BYTES);
    let grpc = Routes::new(grpc).add_service(FlightServiceServer::new(proxy)).into_axum_router();
    let own = Router::new().route("/progress", get(progress)).with_state(scheduler.clone());
    let probes = Router::new()
        .route("/healthz", get(async || StatusCode::OK))
        .route("/readyz", get(async move || readiness(&scheduler)));
    grpc.merge(own).layer(from_fn_with_state(secret.clone(), guard)).merge(probes)
}

fn readiness(scheduler: &Scheduler) -> StatusCode {
    if scheduler.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// How many tasks are done in the first stage of the job that the query names, and how many the
/// executors run at a time.
async fn progress(
    State(scheduler): State<Scheduler>,
    RawQuery(job): RawQuery,
) -> (StatusCode, String) {
    let jobs = scheduler.state.task_manager.get_running_job_cache();
    let mut done = 0;
    if let Some(job) = job.and_then(|job| jobs.get(&ballista_core::JobId::from(job)))
        && let Some(ExecutionStage::Running(stage)) =
            job.execution_graph.read().await.stages().get(&1)
    {
        done = stage.successful_tasks();
    }
    let executors =
        scheduler.state.executor_manager.get_executors_state().await.unwrap_or_default();
    let slots: u32 = executors.iter().map(|executor| executor.0.specification.vcores).sum();
    (readiness(&scheduler), format!("{done} {slots}"))
}

/// Serves an executor's rows, and through Ballista its reports. The memory for that is set aside.
pub(crate) fn shuffle_service(
    secret: &Secret,
    threads: &Threads,
) -> Result<Arc<ArrowFlightServerProvider>> {
    let (responses, secret) = (4 * threads.affordable(), secret.clone());
    let memory = threads.pool.reserve(Kind::Readers, responses * REQUEST_BYTES, "serving rows")?;
    Ok(Arc::new(move |work_dir, address, mut shutdown, config| {
        let _held = &memory;
        let routes =
            Routes::new(FlightServiceServer::new(BallistaFlightService::new(work_dir.clone())))
                .into_axum_router()
                .merge(range_service(work_dir.into(), responses))
                .layer(from_fn_with_state(secret.clone(), guard));
        tokio::spawn(async move {
            let incoming = create_grpc_server_incoming(address, &config)?;
            let server = create_grpc_server(&config).add_routes(routes.into());
            Ok(server.serve_with_incoming_shutdown(incoming, shutdown.recv()).await?)
        })
    }))
}
