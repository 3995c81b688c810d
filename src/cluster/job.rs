//! A stage as a DataFusion plan, which Ballista cuts into tasks, and the codec that carries it.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::{DataFusionError, Result as Outcome};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::executor::TaskServer;
use super::failure::seal;
use super::release::check_release;
use super::request::StageRequest;
use crate::error::{Error, Result};
use crate::task::{CancelToken, on_own_thread};

/// A stage with more tasks gives several to each of Ballista's, which keeps its plan small.
const MOST_TASKS: usize = 4096;
/// No message of Ballista's own starts with this, since a field's number is never 0.
const MARK: &[u8] = b"\0sql-loader ";

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
enum JobStep {
    /// Takes the numbers of tasks, and gives each with its report.
    Run,
    /// Takes all the reports, and gives nothing.
    Gather,
}

fn schema() -> SchemaRef {
    let fields = [("task", DataType::UInt64), ("report", DataType::Binary)];
    Arc::new(Schema::new(fields.map(|(name, type_)| Field::new(name, type_, false)).to_vec()))
}

fn batch(entries: Vec<(usize, Vec<u8>)>) -> Result<RecordBatch> {
    let tasks = UInt64Array::from_iter_values(entries.iter().map(|entry| entry.0 as u64));
    let bytes = BinaryArray::from_iter_values(entries.iter().map(|entry| &entry.1));
    Ok(RecordBatch::try_new(schema(), vec![Arc::new(tasks) as ArrayRef, Arc::new(bytes)])?)
}

fn entries(batch: &RecordBatch) -> impl Iterator<Item = (usize, &[u8])> {
    let tasks = batch.column(0).as_primitive::<UInt64Type>().values().iter();
    tasks
        .zip(batch.column(1).as_binary::<i32>().iter().flatten())
        .map(|(&task, it)| (task as usize, it))
}

/// The plan that runs a stage's tasks, and then gathers their reports.
pub(super) fn job_plan(
    request: &StageRequest,
    release: &str,
    tasks: usize,
) -> Result<Arc<dyn ExecutionPlan>> {
    let request = serde_json::to_string(request)
        .map_err(|cause| Error::setting(format!("cannot send the spec to a cluster: {cause}")))?;
    let node = |step, input| {
        StageExec::new(
            TaskMessage { release: release.into(), step, request: request.clone() },
            input,
            None,
        )
    };
    let groups = tasks.min(MOST_TASKS);
    let numbers = (0..groups).map(|first| {
        Ok(vec![batch((first..tasks).step_by(groups).map(|task| (task, Vec::new())).collect())?])
    });
    let numbers =
        MemorySourceConfig::try_new_exec(&numbers.collect::<Result<Vec<_>>>()?, schema(), None)?;
    Ok(node(JobStep::Gather, Arc::new(CoalescePartitionsExec::new(node(JobStep::Run, numbers)))))
}

/// Every release can read this much, so it can say that it is the wrong one.
#[derive(Deserialize)]
struct Greeting {
    release: String,
}

#[derive(Clone, Deserialize, Serialize)]
struct TaskMessage {
    release: String,
    step: JobStep,
    /// As JSON, which only an executor of the same release reads.
    request: String,
}

struct StageExec {
    message: Arc<TaskMessage>,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    /// Only on an executor.
    server: Option<Arc<TaskServer>>,
}

impl StageExec {
    #[allow(clippy::new_ret_no_self)]
    fn new(
        message: impl Into<Arc<TaskMessage>>,
        input: Arc<dyn ExecutionPlan>,
        server: Option<Arc<TaskServer>>,
    ) -> Arc<dyn ExecutionPlan> {
        let partitions = input.properties().partitioning.partition_count();
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(schema()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Final,
            Boundedness::Bounded,
        ));
        Arc::new(Self { message: message.into(), input, properties, server })
    }
}

fn run(
    server: &TaskServer,
    message: &TaskMessage,
    input: &[RecordBatch],
    cancel: &CancelToken,
) -> Result<RecordBatch> {
    server.check_release(&message.release)?;
    let request: StageRequest = serde_json::from_str(&message.request).map_err(Error::internal)?;
    let mut input: Vec<_> = input.iter().flat_map(entries).collect();
    input.sort_unstable_by_key(|&(task, _)| task);
    match message.step {
        JobStep::Run => {
            let run =
                |&(task, _): &(usize, _)| Ok((task, server.run_task(&request, task, cancel)?));
            batch(input.iter().map(run).collect::<Result<_>>()?)
        }
        JobStep::Gather => {
            server.gather(
                &request,
                input.iter().flat_map(|&(_, report)| report).copied().collect(),
                cancel,
            )?;
            batch(Vec::new())
        }
    }
}

/// Ballista cancels a task by dropping it.
struct CancelOnDrop(Option<CancelToken>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.as_ref().inspect(|token| token.cancel());
    }
}

fn sealed(error: Error) -> DataFusionError {
    DataFusionError::Execution(seal(&error))
}

impl ExecutionPlan for StageExec {
    fn name(&self) -> &str {
        "StageExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Outcome<TreeNodeRecursion>,
    ) -> Outcome<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Outcome<Arc<dyn ExecutionPlan>> {
        Ok(Self::new(Arc::clone(&self.message), only(&children)?, self.server.clone()))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Outcome<SendableRecordBatchStream> {
        let server =
            self.server.clone().ok_or_else(|| Error::internal("only an executor runs a stage"))?;
        let (input, message) = (self.input.execute(partition, context)?, Arc::clone(&self.message));
        let output = async move {
            let input: Vec<_> = input.try_collect().await?;
            let cancel = CancelToken::default();
            let mut guard = CancelOnDrop(Some(cancel.clone()));
            let task = move || on_own_thread(|| run(&server, &message, &input, &cancel));
            let outcome = tokio::task::spawn_blocking(task).await;
            // A plan that was made under this token goes on serving other tasks.
            guard.0 = None;
            outcome.map_err(Error::internal).flatten().map_err(sealed)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema(), futures::stream::once(output))))
    }
}

fn only(inputs: &[Arc<dyn ExecutionPlan>]) -> Result<Arc<dyn ExecutionPlan>> {
    inputs.first().cloned().ok_or_else(|| Error::internal("a stage has no input"))
}

/// Leaves the request out, since a spec may hold a secret.
impl fmt::Debug for StageExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "StageExec: {:?}", self.message.step)
    }
}

impl DisplayAs for StageExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Carries our node, and leaves the rest to Ballista's codec.
pub(crate) enum PlanCodec {
    Client,
    /// With its release.
    Scheduler(String),
    Executor(Arc<TaskServer>),
}

impl fmt::Debug for PlanCodec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Codec")
    }
}

impl PhysicalExtensionCodec for PlanCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Outcome<Arc<dyn ExecutionPlan>> {
        let Some(json) = bytes.strip_prefix(MARK) else {
            return BallistaPhysicalExtensionCodec::default()
                .try_decode(bytes, inputs, context, converter);
        };
        if let Self::Scheduler(ours) = self {
            let Greeting { release } = serde_json::from_slice(json).map_err(Error::internal)?;
            check_release(&release, ours, "the scheduler").map_err(sealed)?;
        }
        let message: TaskMessage = serde_json::from_slice(json).map_err(Error::internal)?;
        let server =
            if let Self::Executor(server) = self { Some(Arc::clone(server)) } else { None };
        Ok(StageExec::new(message, only(inputs)?, server))
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Outcome<()> {
        let Some(exec) = node.downcast_ref::<StageExec>() else {
            return BallistaPhysicalExtensionCodec::default().try_encode(node, bytes, converter);
        };
        bytes.extend(MARK);
        Ok(serde_json::to_writer(bytes, &*exec.message).map_err(Error::internal)?)
    }
}
