//! A round as a DataFusion plan, which Ballista cuts into tasks, and the codec that carries it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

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

use super::order::{check_release, seal};
use super::{Host, Order};
use crate::error::{Error, Result};

/// A round with more jobs gives several to each task, which keeps its plan small.
const MOST_TASKS: usize = 4096;
/// No message of Ballista's own starts with this, since a field's number is never 0.
const MARK: &[u8] = b"\0sql-loader ";

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
enum Step {
    /// Takes the numbers of jobs of this round, and gives each with its entry for the journal.
    Run(usize),
    /// Takes all the entries of the round before this one, and gives nothing.
    Advance(usize),
}

fn schema() -> SchemaRef {
    let fields = [("job", DataType::UInt64), ("entry", DataType::Binary)];
    Arc::new(Schema::new(fields.map(|(name, type_)| Field::new(name, type_, false)).to_vec()))
}

fn batch(entries: Vec<(usize, Vec<u8>)>) -> Result<RecordBatch> {
    let jobs = UInt64Array::from_iter_values(entries.iter().map(|entry| entry.0 as u64));
    let bytes = BinaryArray::from_iter_values(entries.iter().map(|entry| &entry.1));
    Ok(RecordBatch::try_new(schema(), vec![Arc::new(jobs) as ArrayRef, Arc::new(bytes)])?)
}

fn entries(batch: &RecordBatch) -> impl Iterator<Item = (usize, &[u8])> {
    let jobs = batch.column(0).as_primitive::<UInt64Type>().values().iter();
    jobs.zip(batch.column(1).as_binary::<i32>().iter().flatten())
        .map(|(&job, it)| (job as usize, it))
}

/// The plan that runs the `jobs` of the round before `round`, and then finds out about `round`.
pub(super) fn plan(
    order: &Order,
    release: &str,
    round: usize,
    jobs: usize,
) -> Result<Arc<dyn ExecutionPlan>> {
    let order: Arc<str> = serde_json::to_string(order)
        .map_err(|cause| Error::setting(format!("cannot send the spec to a cluster: {cause}")))?
        .into();
    let node = |step, input| {
        RoundExec::new(
            Message { release: release.into(), step, order: order.to_string() },
            input,
            None,
        )
    };
    let tasks = jobs.clamp(1, MOST_TASKS);
    let numbers = (0..tasks).map(|task| {
        Ok(vec![batch((task..jobs).step_by(tasks).map(|job| (job, Vec::new())).collect())?])
    });
    let numbers =
        MemorySourceConfig::try_new_exec(&numbers.collect::<Result<Vec<_>>>()?, schema(), None)?;
    let input: Arc<dyn ExecutionPlan> = match round.checked_sub(1) {
        Some(before) => Arc::new(CoalescePartitionsExec::new(node(Step::Run(before), numbers))),
        None => numbers,
    };
    Ok(node(Step::Advance(round), input))
}

/// Every release can read this much, so it can say that it is the wrong one.
#[derive(Deserialize)]
struct Greeting {
    release: String,
}

#[derive(Clone, Deserialize, Serialize)]
struct Message {
    release: String,
    step: Step,
    /// As JSON, which only an executor of the same release reads.
    order: String,
}

struct RoundExec {
    message: Arc<Message>,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    /// Only on an executor.
    host: Option<Arc<Host>>,
}

impl RoundExec {
    #[allow(clippy::new_ret_no_self)]
    fn new(
        message: impl Into<Arc<Message>>,
        input: Arc<dyn ExecutionPlan>,
        host: Option<Arc<Host>>,
    ) -> Arc<dyn ExecutionPlan> {
        let partitions = input.properties().partitioning.partition_count();
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(schema()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Final,
            Boundedness::Bounded,
        ));
        Arc::new(Self { message: message.into(), input, properties, host })
    }
}

fn run(
    host: &Host,
    message: &Message,
    input: &[RecordBatch],
    stop: &Arc<AtomicBool>,
) -> Result<RecordBatch> {
    host.check_release(&message.release)?;
    let order: Order = serde_json::from_str(&message.order).map_err(Error::internal)?;
    let mut input: Vec<_> = input.iter().flat_map(entries).collect();
    input.sort_unstable_by_key(|&(job, _)| job);
    match message.step {
        Step::Run(round) => {
            let run = |&(job, _): &(usize, _)| Ok((job, host.run_job(&order, round, job, stop)?));
            batch(input.iter().map(run).collect::<Result<_>>()?)
        }
        Step::Advance(round) => {
            let entries = input.iter().flat_map(|&(_, entry)| entry).copied().collect();
            host.advance(&order, round, entries, stop)?;
            batch(Vec::new())
        }
    }
}

/// Ballista cancels a task by dropping it.
struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn sealed(error: Error) -> DataFusionError {
    DataFusionError::Execution(seal(&error))
}

impl ExecutionPlan for RoundExec {
    fn name(&self) -> &str {
        "RoundExec"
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
        Ok(Self::new(Arc::clone(&self.message), only(&children)?, self.host.clone()))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Outcome<SendableRecordBatchStream> {
        let host =
            self.host.clone().ok_or_else(|| Error::internal("only an executor runs a round"))?;
        let (input, message) = (self.input.execute(partition, context)?, Arc::clone(&self.message));
        let output = async move {
            let input: Vec<_> = input.try_collect().await?;
            let guard = StopOnDrop(Arc::default());
            let stop = Arc::clone(&guard.0);
            let task = tokio::task::spawn_blocking(move || run(&host, &message, &input, &stop));
            task.await.map_err(Error::internal).flatten().map_err(sealed)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema(), futures::stream::once(output))))
    }
}

fn only(inputs: &[Arc<dyn ExecutionPlan>]) -> Result<Arc<dyn ExecutionPlan>> {
    inputs.first().cloned().ok_or_else(|| Error::internal("a round has no input"))
}

/// Leaves the order out, since a spec may hold a secret.
impl fmt::Debug for RoundExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "RoundExec: {:?}", self.message.step)
    }
}

impl DisplayAs for RoundExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Carries our node, and leaves the rest to Ballista's codec.
pub(crate) enum Codec {
    Client,
    /// With its release.
    Scheduler(String),
    Executor(Arc<Host>),
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Codec")
    }
}

impl PhysicalExtensionCodec for Codec {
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
        let message: Message = serde_json::from_slice(json).map_err(Error::internal)?;
        let host = if let Self::Executor(host) = self { Some(Arc::clone(host)) } else { None };
        Ok(RoundExec::new(message, only(inputs)?, host))
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Outcome<()> {
        let Some(round) = node.downcast_ref::<RoundExec>() else {
            return BallistaPhysicalExtensionCodec::default().try_encode(node, bytes, converter);
        };
        bytes.extend(MARK);
        Ok(serde_json::to_writer(bytes, &*round.message).map_err(Error::internal)?)
    }
}
