//! A stage as a DataFusion plan, which Ballista cuts into tasks, and the codec that carries it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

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
use super::request::{JobRequest, PIECE_BYTES};
use super::secret::{Secret, refusal};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::MIB;
use crate::rows::UnsyncedFiles;
use crate::task::{CancelToken, on_own_thread};

/// A job with more of our tasks gives several to each of Ballista's, which each take milliseconds
/// to deal, and room in the scheduler.
const TASKS_FOR_A_SLOT: usize = 16;
const MOST_TASKS: usize = 4096;
/// Ballista's limit on a gRPC message.
pub(super) const MESSAGE_BYTES: usize = 16 * MIB;
/// No message of Ballista's own starts with this, since a field's number is never 0.
const MARK: &[u8] = b"\0sql-loader ";
/// Ballista tries a task again at once, so a fault that passes is given this long.
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
enum JobStep {
    /// Takes the number and the input of each task, and gives its report, in rows that fit a
    /// message.
    Run,
    /// Passes all the reports on, so that the client fetches one file.
    Gather,
}

/// How many of Ballista's tasks run so many of ours. `slots` asks the scheduler.
pub(super) fn job_size(tasks: usize, slots: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let slots = if tasks > TASKS_FOR_A_SLOT { slots()?.max(1) } else { 1 };
    Ok(tasks.min(TASKS_FOR_A_SLOT * slots).min(MOST_TASKS))
}

fn schema() -> SchemaRef {
    let fields = [("task", DataType::UInt64), ("bytes", DataType::Binary)];
    Arc::new(Schema::new(fields.map(|(name, type_)| Field::new(name, type_, false)).to_vec()))
}

fn batch(entries: &[(usize, &[u8])]) -> Result<RecordBatch> {
    let tasks = UInt64Array::from_iter_values(entries.iter().map(|entry| entry.0 as u64));
    let bytes = BinaryArray::from_iter_values(entries.iter().map(|entry| entry.1));
    Ok(RecordBatch::try_new(schema(), vec![Arc::new(tasks) as ArrayRef, Arc::new(bytes)])?)
}

pub(super) fn entries(batch: &RecordBatch) -> impl Iterator<Item = (usize, &[u8])> {
    let tasks = batch.column(0).as_primitive::<UInt64Type>().values().iter();
    tasks
        .zip(batch.column(1).as_binary::<i32>().iter().flatten())
        .map(|(&task, it)| (task as usize, it))
}

/// The plan that runs `tasks`, each with its input, in so many `groups`, and gathers their reports.
pub(super) fn job_plan(
    request: &JobRequest,
    tasks: &[(usize, &[u8])],
    groups: usize,
    release: &str,
    secret: &Secret,
) -> Result<Arc<dyn ExecutionPlan>> {
    let node = |step, request: String, input| {
        let message =
            TaskMessage { release: release.into(), user_agent: secret.user_agent(), step, request };
        StageExec::new(message, input, None)
    };
    let inputs = (0..groups).map(|first| {
        Ok(vec![batch(&Vec::from_iter(tasks[first..].iter().step_by(groups).copied()))?])
    });
    let inputs =
        MemorySourceConfig::try_new_exec(&inputs.collect::<Result<Vec<_>>>()?, schema(), None)?;
    let run = node(JobStep::Run, serde_json::to_string(request).map_err(Error::internal)?, inputs);
    Ok(node(JobStep::Gather, String::new(), Arc::new(CoalescePartitionsExec::new(run))))
}

/// Every release can read this much, so it can say that it is the wrong one.
#[derive(Deserialize)]
struct Greeting {
    release: String,
}

#[derive(Clone, Deserialize, Serialize)]
struct TaskMessage {
    release: String,
    /// Has the secret, for an executor's second port, which Ballista gives no way to guard.
    user_agent: String,
    step: JobStep,
    /// As JSON, which only an executor of the same release reads.
    request: String,
}

#[derive(Clone)]
pub(super) struct StageExec {
    message: Arc<TaskMessage>,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    /// Only on an executor.
    server: Option<Arc<TaskServer>>,
    cancel: CancelToken,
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
        let cancel = CancelToken::default();
        Arc::new(Self { message: message.into(), input, properties, server, cancel })
    }

    pub fn with_cancel(&self, cancel: CancelToken) -> Self {
        Self { cancel, ..self.clone() }
    }
}

fn run(
    server: &TaskServer,
    message: &TaskMessage,
    input: &[RecordBatch],
    cancel: &CancelToken,
) -> Result<RecordBatch> {
    server.check_release(&message.release)?;
    let request = serde_json::from_str(&message.request).map_err(Error::internal)?;
    let unsynced = UnsyncedFiles::default();
    let run = |(task, input)| {
        let report = server.run_task(&request, task, input, &unsynced, cancel)?;
        Ok((task, postcard::to_stdvec(&report).map_err(Error::internal)?))
    };
    let reports = input.iter().flat_map(entries).map(run).collect::<Result<Vec<_>>>()?;
    unsynced.sync().map_err(|error| server.as_own(error))?;
    let rows = (reports.iter())
        .flat_map(|(task, report)| report.chunks(PIECE_BYTES).map(|piece| (*task, piece)));
    batch(&Vec::from_iter(rows))
}

/// Ballista runs a task again only after an error of this one variant.
pub(super) fn sealed(error: Error) -> DataFusionError {
    match error.kind() {
        ErrorKind::Io => DataFusionError::IoError(std::io::Error::other(seal(&error))),
        _ => DataFusionError::Execution(seal(&error)),
    }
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
        if let JobStep::Gather = message.step {
            return Ok(input);
        }
        let cancel = self.cancel.clone();
        let output = async move {
            let input: Vec<_> = input.try_collect().await?;
            let task = move || on_own_thread(|| run(&server, &message, &input, &cancel));
            let outcome =
                tokio::task::spawn_blocking(task).await.map_err(Error::internal).flatten();
            if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Io) {
                tokio::time::sleep(PAUSE).await;
            }
            outcome.map_err(sealed)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema(), futures::stream::once(output))))
    }
}

fn only(inputs: &[Arc<dyn ExecutionPlan>]) -> Result<Arc<dyn ExecutionPlan>> {
    inputs.first().cloned().ok_or_else(|| Error::internal("a stage has no input"))
}

/// Leaves the message out, since it holds the secret.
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
        if server.as_ref().is_some_and(|server| !server.secret.admits(&message.user_agent)) {
            return Err(sealed(refusal("an executor")));
        }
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
