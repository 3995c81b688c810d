//! The stage that stores a relation's rows in their order.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

use super::relation::{Halt, Operator, Relation, settle};
use super::stored::{BucketedRun, SPILL, StoredRows};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::rows::{Arena, Codec, ROW_OVERHEAD_BYTES, Run, batch_bytes, sent};
use crate::task::{Driver, Memo, Stage, TaskContext, register_stage};

impl Relation {
    /// Runs this relation now, and gives one that reads the stored rows.
    pub(super) fn stored(&self, driver: &Driver) -> Result<Self> {
        Ok(self.store(driver)?.into_relation(driver.tuning().partition_bytes))
    }

    /// As [`then`](Self::then), for a row-wise operator that keeps a table of `bytes` in memory.
    pub(super) fn then_pinning<O: Operator + 'static>(
        mut self,
        bytes: usize,
        schema: &SchemaRef,
        operator: impl FnOnce(Self) -> O,
        driver: &Driver,
    ) -> Result<Self> {
        // A long chain of joins would hold all their tables at once.
        if self.pinned_bytes + bytes > 2 * driver.tuning().part_bytes {
            self = self.stored(driver)?;
        }
        let row_wise = self.row_wise.take();
        let mut joined = self.then(schema, operator);
        joined.pinned_bytes += bytes;
        joined.row_wise = row_wise;
        Ok(joined)
    }

    pub(super) fn store(&self, driver: &Driver) -> Result<StoredRows> {
        let stored = self.store_if_within(usize::MAX, driver)?;
        stored.ok_or_else(|| Error::internal("stored rows outgrew the address space"))
    }

    /// Gives up as soon as the rows' footprint is more than `max_bytes`.
    pub(super) fn store_if_within(
        &self,
        max_bytes: usize,
        driver: &Driver,
    ) -> Result<Option<StoredRows>> {
        let codec = Codec::new(&self.schema)?;
        let stage = StoreRows { input: self.clone(), codec, max_bytes, seen: Memo::default() };
        let Some(outputs) = driver.run(&stage)?.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let bytes: usize = outputs.iter().map(|(_, bytes)| bytes).sum();
        let runs = outputs.into_iter().flat_map(|(runs, _)| runs).collect();
        Ok((bytes <= max_bytes).then_some(StoredRows { codec: stage.codec, runs, buckets: 0..1 }))
    }
}

/// A task gives its runs and their footprint, or nothing once the whole is known to be too large.
#[derive(Deserialize, Serialize)]
struct StoreRows {
    input: Relation,
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
    max_bytes: usize,
    /// Only saves work, since the driver adds the footprints up again.
    #[serde(skip)]
    seen: Memo<SeenBytes>,
}

register_stage!(StoreRows);

impl Stage for StoreRows {
    type Output = Option<(Vec<BucketedRun>, usize)>;

    fn tasks(&self) -> usize {
        self.input.partitions
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let seen = self.seen.get_or_make(|| {
            let by_task = (0..self.tasks()).map(|_| AtomicUsize::new(0)).collect();
            Ok(SeenBytes { by_task, total: AtomicUsize::new(0) })
        })?;
        let is_over = || seen.total.load(Ordering::Relaxed) > self.max_bytes;
        if is_over() {
            return Ok(None);
        }
        let (mut writer, mut bytes) = (RowWriter::with_codec(&self.codec, context), 0);
        settle(self.input.run(task, context, &mut |batch| {
            bytes += batch_bytes(&batch) + batch.num_rows() * ROW_OVERHEAD_BYTES;
            let counted = seen.by_task[task].fetch_max(bytes, Ordering::Relaxed);
            seen.total.fetch_add(bytes.saturating_sub(counted), Ordering::Relaxed);
            if is_over() { Err(Halt::Enough) } else { Ok(writer.write(&batch)?) }
        }))?;
        if is_over() { Ok(None) } else { Ok(Some((writer.into_runs()?, bytes))) }
    }
}

struct SeenBytes {
    /// So that a task that runs twice counts once.
    by_task: Vec<AtomicUsize>,
    total: AtomicUsize,
}

/// Stores rows in their order, on this thread.
pub(crate) struct RowWriter<'a> {
    codec: Arc<Codec>,
    arena: Arena,
    runs: Vec<BucketedRun>,
    context: &'a TaskContext,
}

impl<'a> RowWriter<'a> {
    pub fn new(schema: &SchemaRef, context: &'a TaskContext) -> Result<Self> {
        Ok(Self::with_codec(&Codec::new(schema)?, context))
    }

    fn with_codec(codec: &Arc<Codec>, context: &'a TaskContext) -> Self {
        let arena = Arena::new(codec, Kind::Query, context.tuning.run_bytes, &context.pool);
        Self { codec: Arc::clone(codec), arena, runs: Vec::new(), context }
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.arena.extend(batch, None, |full| {
            whole_run(full, self.context).map(|run| self.runs.push(run))
        })
    }

    pub fn finish(self) -> Result<Relation> {
        let (codec, partition_bytes) =
            (Arc::clone(&self.codec), self.context.tuning.partition_bytes);
        Ok(StoredRows { codec, runs: self.into_runs()?.into(), buckets: 0..1 }
            .into_relation(partition_bytes))
    }

    fn into_runs(mut self) -> Result<Vec<BucketedRun>> {
        if self.arena.rows() > 0 {
            self.runs.push(whole_run(&self.arena, self.context)?);
        }
        Ok(self.runs)
    }
}

fn whole_run(arena: &Arena, context: &TaskContext) -> Result<BucketedRun> {
    let run = Run::write_evenly(arena, &arena.order(), &SPILL, context)?;
    Ok(BucketedRun { starts: [0, run.all().end as u32].into(), run })
}
