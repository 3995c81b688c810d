//! Runs one of DataFusion's streaming operators on this thread, a chunk at a time.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;

use super::relation::{Flow, Sink};
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::rows::batch_bytes;

pub(super) struct PushOperator {
    /// Never holds more than one chunk: the output is drained after each.
    input: UnboundedSender<RecordBatch>,
    output: SendableRecordBatchStream,
    rows_in: usize,
    bytes_in: usize,
    rows_out: usize,
}

#[derive(Debug)]
struct PushedInput(SchemaRef, Mutex<Option<UnboundedReceiver<RecordBatch>>>);

impl PartitionStream for PushedInput {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let chunks = futures::stream::iter(self.1.lock().take()).flatten().map(Ok);
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), chunks))
    }
}

impl PushOperator {
    pub fn new(
        schema: &SchemaRef,
        pool: &Arc<Pool>,
        operator: impl FnOnce(Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>>,
    ) -> Result<Self> {
        let (input, receiver) = unbounded();
        let inlet = Arc::new(PushedInput(Arc::clone(schema), Mutex::new(Some(receiver))));
        let source =
            StreamingTableExec::try_new(Arc::clone(schema), vec![inlet], None, [], false, None)?;
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::clone(pool) as _)
            .with_disk_manager_builder(
                DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled),
            );
        let context = Arc::new(TaskContext::default().with_runtime(runtime.build_arc()?));
        let output = operator(Arc::new(source))?.execute(0, context)?;
        Ok(Self { input, output, rows_in: 0, bytes_in: 0, rows_out: 0 })
    }

    /// Gives the operator a chunk, and `sink` whatever it can make so far.
    pub fn push(&mut self, batch: RecordBatch, sink: Sink) -> Flow {
        self.rows_in += batch.num_rows();
        self.bytes_in += batch_bytes(&batch);
        self.input.unbounded_send(batch).map_err(Error::internal)?;
        while let Some(Some(batch)) = self.output.next().now_or_never() {
            let batch = batch?;
            self.rows_out += batch.num_rows();
            sink(batch)?;
        }
        Ok(())
    }

    /// For an operator that gives a row for each row: about how much it has yet to give.
    pub fn held_bytes(&self) -> usize {
        self.rows_in.saturating_sub(self.rows_out) * self.bytes_in.div_ceil(self.rows_in.max(1))
    }

    pub fn finish(mut self, sink: Sink) -> Flow {
        self.input.close_channel();
        loop {
            match self.output.next().now_or_never() {
                Some(Some(batch)) => sink(batch?)?,
                Some(None) => return Ok(()),
                None => {
                    return Err(
                        Error::internal("an operator waits although its input has ended").into()
                    );
                }
            }
        }
    }
}
