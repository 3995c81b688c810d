//! The input of an aggregate, a join or a fit, kept in shards for the next build.
//!
//! Each chunk is a run and comes back as it was, so no later sum or order can tell that it was
//! kept.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::shards::{PartitionKeys, ShardCache, ShardWriter};
use super::{Arrangement, Snapshot, StoredRun, TaskRuns};
use crate::error::Result;
use crate::memory::Kind;
use crate::query::{Flow, Operator, Relation, Sink};
use crate::rows::{CHUNK_BYTES, Codec, LoadedRows, Run, Target, batch_bytes, sent};
use crate::task::{Driver, TaskContext};

pub(crate) fn keep_chunks(
    rows: Relation,
    keys: &PartitionKeys,
    shards: &ShardCache,
    driver: &Driver,
) -> Result<Relation> {
    let _stage = driver.enter("storing rows for later builds");
    let like = Snapshot::empty(&rows.schema, Arrangement::ORDERED, &[])?;
    let writer = Arc::new(WriteChunks { rows: rows.clone(), codec: Arc::clone(&like.codec) });
    let partitions = shards.obtain_partitions(keys, &like, writer, driver)?;
    let partitions = partitions.into_iter().map(|task| task.runs).collect();
    let operator = ReadChunks { codec: Arc::clone(&like.codec), partitions };
    let mut kept = Relation::new(&rows.schema, rows.partitions, rows.estimated_bytes, operator);
    // These decide how later steps run, which must not depend on the cache.
    (kept.pinned_bytes, kept.widths) = (rows.pinned_bytes, rows.widths);
    Ok(kept)
}

#[derive(Deserialize, Serialize)]
struct WriteChunks {
    rows: Relation,
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
}

#[typetag::serde]
impl ShardWriter for WriteChunks {
    fn write(&self, partition: usize, target: &Target, context: &TaskContext) -> Result<TaskRuns> {
        let mut runs = Vec::new();
        self.rows.read(partition, context, |chunk| {
            let _memory =
                context.pool.reserve(Kind::Query, batch_bytes(&chunk), "rows to store")?;
            let (bytes, bounds) = self.codec.encode(&chunk)?;
            let row = |index: usize| &bytes[bounds[index] as usize..bounds[index + 1] as usize];
            runs.push(StoredRun::new(Run::write(row, &[chunk.num_rows()], target, context)?));
            Ok(())
        })?;
        Ok(TaskRuns { runs, partitions: Vec::new() })
    }
}

#[derive(Deserialize, Serialize)]
struct ReadChunks {
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
    partitions: Vec<Vec<StoredRun>>,
}

#[typetag::serde]
impl Operator for ReadChunks {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        // Several at a time, so that their requests to an object store overlap.
        const READ_BYTES: usize = 4 * CHUNK_BYTES;
        let mut runs = self.partitions[partition].iter().map(|run| &*run.rows).peekable();
        while let Some(first) = runs.next() {
            let (mut spans, mut bytes) = (vec![(first, first.all())], first.bytes());
            while let Some(run) = runs.next_if(|run| bytes + run.bytes() <= READ_BYTES) {
                spans.push((run, run.all()));
                bytes += run.bytes();
            }
            let loaded =
                LoadedRows::read(&self.codec, &spans, Kind::Query, "stored rows", context)?;
            let mut end = 0;
            for (run, blocks) in spans {
                let start = end;
                end += run.rows_in(blocks);
                sink(loaded.decode(start..end)?)?;
            }
        }
        Ok(())
    }
}
