//! A DataFusion `TableProvider` of the caller's, read as a stream inside the memory limit.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, Operator, TableProviderFilterPushDown};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::chunk::{Batches, next_chunk, until_error};
use super::partitioning::Partitioning;
use super::table::{RowFilter, Scan, Table};
use super::tensor::{shaped_batch, shaped_schema};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, Pool, Reservation};
use crate::message::printable;
use crate::rows::{
    batch_bytes, batch_of, least_row_bytes, most_chunk_rows, plain_schema, plain_type,
};
use crate::task::CancelToken;

/// What a provider is asked to make at once, where nothing tells how large its rows are.
const VARIABLE_ROWS: usize = 256;
const POLL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct ProviderTable {
    name: String,
    provider: Arc<dyn TableProvider>,
    version: String,
    schema: SchemaRef,
    pool: Arc<Pool>,
    /// For planning a scan, which a provider may do over a network.
    cancel: CancelToken,
    /// The most rows that any read of each partition has given.
    rows_seen: Arc<Mutex<HashMap<ScanId, Arc<AtomicU64>>>>,
}

/// The filters, the number of partitions, and one of them.
type ScanId = (Vec<Expr>, usize, usize);

impl ProviderTable {
    pub fn new(
        name: &str,
        provider: &Arc<dyn TableProvider>,
        version: &str,
        pool: &Arc<Pool>,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let schema = shaped_schema(&provider.schema()).and_then(|schema| plain_schema(&schema));
        Ok(Self {
            name: name.into(),
            provider: Arc::clone(provider),
            version: version.into(),
            schema: schema.map_err(|error| in_table(name, error))?,
            pool: Arc::clone(pool),
            cancel: cancel.clone(),
            rows_seen: Arc::default(),
        })
    }

    /// Nothing in it follows from the machine, so the partitions and their rows do not either.
    fn session(&self, schema: &Schema) -> Result<SessionState> {
        let is_fixed = schema.fields().iter().all(|field| field.data_type().is_primitive());
        let rows = most_chunk_rows(least_row_bytes(schema.fields()));
        let mut config = SessionConfig::new()
            .with_target_partitions(1)
            .with_batch_size(if is_fixed { rows } else { rows.min(VARIABLE_ROWS) });
        config.options_mut().execution.enable_file_stream_work_stealing = false;
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::clone(&self.pool) as _);
        let session = SessionStateBuilder::new_with_default_features().with_config(config);
        Ok(session.with_runtime_env(runtime.build_arc()?).build())
    }

    /// The conditions that the provider takes, among those that mean the same to it as to us.
    fn pushed_down(&self, filter: RowFilter) -> Result<Vec<Expr>> {
        let own = self.provider.schema();
        let is_plain = |part: &Expr| match part {
            // Our comparisons of NaN and of the two zeros are not Arrow's.
            Expr::Column(column) => own.field_with_name(&column.name).is_ok_and(|field| {
                let type_ = field.data_type();
                !type_.is_floating()
                    && !type_.is_nested()
                    && plain_type(type_).is_ok_and(|plain| plain == *type_)
            }),
            Expr::Literal(value, _) => !value.data_type().is_floating(),
            Expr::BinaryExpr(binary) => {
                use Operator::*;
                matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or)
            }
            Expr::InList(_) | Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::Not(_) => true,
            _ => false,
        };
        let plain = filter
            .conditions
            .iter()
            .filter(|it| it.exists(|part| Ok(!is_plain(part))).is_ok_and(|any| !any));
        let plain: Vec<_> = plain.cloned().map(unnormalize_col).collect();
        let support = self.provider.supports_filters_pushdown(&plain.iter().collect::<Vec<_>>())?;
        let taken = plain
            .into_iter()
            .zip(support)
            .filter(|(_, it)| *it != TableProviderFilterPushDown::Unsupported);
        Ok(taken.map(|(condition, _)| condition).collect())
    }

    fn plan(&self, columns: &[usize], filter: RowFilter) -> Result<ProviderScan> {
        let schema = Arc::new(self.schema.project(columns)?);
        let (session, filters) = (self.session(&schema)?, self.pushed_down(filter)?);
        let (runtime, columns) = (ProviderRuntime::start()?, columns.to_vec());
        let plan = runtime
            .wait(self.provider.scan(&session, Some(&columns), &filters, None), &self.cancel)?;
        let own = self.provider.schema().project(&columns)?;
        let names = |schema: &Schema| {
            schema.fields().iter().map(|it| it.name().clone()).collect::<Vec<_>>()
        };
        if names(&plan.schema()) != names(&own) {
            return Err(Error::data("its scan does not give the columns that were asked for")
                .with_help("have the provider apply the projection that scan is given"));
        }
        if plan.boundedness().is_unbounded() {
            return Err(Error::spec("its rows never end").with_help("give the provider a last row"));
        }
        let partitions = plan.output_partitioning().partition_count();
        let mut all = self.rows_seen.lock();
        let seen = |partition| {
            Arc::clone(all.entry((filters.clone(), partitions, partition)).or_default())
        };
        Ok(ProviderScan {
            table: self.clone(),
            rows_seen: (0..partitions).map(seen).collect(),
            runtime: Arc::new(runtime),
            schema,
            session,
            plan,
        })
    }
}

fn in_table(name: &str, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Closed => error,
        _ => error.within(format_args!("the table \"{name}\"")),
    }
}

impl Table for ProviderTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn scan(
        &self,
        columns: &[usize],
        filter: RowFilter,
        partitioning: Partitioning,
    ) -> Result<Box<dyn Scan>> {
        if let Partitioning::Slices { .. } = partitioning {
            let error = Error::setting(
                "the streaming shuffle reads slices from all over, and a provider gives only whole partitions",
            );
            return Err(in_table(&self.name, error).with_help("use the global shuffle"));
        }
        Ok(Box::new(self.plan(columns, filter).map_err(|error| in_table(&self.name, error))?))
    }

    fn takes_filters(&self) -> bool {
        true
    }

    fn describe(&self) -> Vec<String> {
        vec![printable(&format!("a table provider, version {}", self.version))]
    }

    fn version(&self) -> Result<Option<String>> {
        Ok(Some(format!("provider {}", self.version)))
    }
}

/// Drives the timers, sockets and spawned tasks of a provider. Our own threads poll its streams.
struct ProviderRuntime(Option<Runtime>);

impl ProviderRuntime {
    fn start() -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Ok(Self(Some(runtime.map_err(|cause| Error::io("start a thread", cause))?)))
    }

    fn wait<T>(
        &self,
        call: impl Future<Output = datafusion::error::Result<T>>,
        cancel: &CancelToken,
    ) -> Result<T> {
        self.0.as_ref().ok_or_else(Error::closed)?.block_on(async {
            let mut call = std::pin::pin!(call);
            loop {
                cancel.check()?;
                if let Ok(outcome) = tokio::time::timeout(POLL, &mut call).await {
                    return Ok(outcome?);
                }
            }
        })
    }
}

impl Drop for ProviderRuntime {
    /// A task of the provider's that blocks must not keep the loader from closing.
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

struct ProviderScan {
    table: ProviderTable,
    schema: SchemaRef,
    session: SessionState,
    plan: Arc<dyn ExecutionPlan>,
    rows_seen: Vec<Arc<AtomicU64>>,
    runtime: Arc<ProviderRuntime>,
}

impl Scan for ProviderScan {
    fn partitions(&self) -> usize {
        self.rows_seen.len()
    }

    fn estimated_bytes(&self) -> u64 {
        /// Large, so that a join reads the other side first.
        const UNKNOWN_BYTES: usize = 1 << 40;
        let bytes =
            self.table.provider.statistics().map_or(Precision::Absent, |it| it.total_byte_size);
        *bytes.get_value().unwrap_or(&UNKNOWN_BYTES) as u64
    }

    fn open(&self, partition: usize, cancel: &CancelToken) -> Result<Batches> {
        let name = self.table.name.clone();
        let start = async {
            reset_plan_states(Arc::clone(&self.plan))?.execute(partition, self.session.task_ctx())
        };
        let mut reader = ProviderReader {
            stream: self.runtime.wait(start, cancel).map_err(|error| in_table(&name, error))?,
            runtime: Arc::clone(&self.runtime),
            cancel: cancel.clone(),
            schema: Arc::clone(&self.schema),
            rest: None,
            rows: 0,
            rows_seen: Arc::clone(&self.rows_seen[partition]),
            memory: self.table.pool.nothing(Kind::Readers),
        };
        Ok(Box::new(until_error(move || {
            reader.next_chunk().map_err(|error| in_table(&name, error))
        })))
    }
}

struct ProviderReader {
    stream: SendableRecordBatchStream,
    runtime: Arc<ProviderRuntime>,
    cancel: CancelToken,
    schema: SchemaRef,
    /// The provider's last batch, and how many of its rows are given.
    rest: Option<(RecordBatch, usize)>,
    rows: u64,
    rows_seen: Arc<AtomicU64>,
    memory: Reservation,
}

impl ProviderReader {
    fn next_chunk(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            if let Some((batch, done)) =
                self.rest.take().filter(|(batch, done)| *done < batch.num_rows())
            {
                let chunk = next_chunk(
                    &batch,
                    done,
                    most_chunk_rows(least_row_bytes(self.schema.fields())),
                )?;
                self.rest = Some((batch, done + chunk.num_rows()));
                let chunk = shaped_batch(chunk)?;
                return batch_of(&self.schema, chunk.columns().to_vec(), chunk.num_rows())
                    .map(Some);
            }
            let Some(batch) = self.runtime.wait(self.stream.try_next(), &self.cancel)? else {
                break;
            };
            let what = format_args!("a batch of {} rows", batch.num_rows());
            self.memory.cover(batch_bytes(&batch), what)?;
            self.rows += batch.num_rows() as u64;
            self.rows_seen.fetch_max(self.rows, Ordering::Relaxed);
            self.rest = Some((batch, 0));
        }
        // A join, or a task that ran short of memory, reads a partition again.
        if self.rows < self.rows_seen.load(Ordering::Relaxed) {
            return Err(Error::data("it gave fewer rows when it was read again")
                .with_help("have each call of execute start from the partition's first row"));
        }
        Ok(None)
    }
}
