//! Stored rows that can be read again: a whole result, or some hash buckets of one.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::relation::{Flow, Operator, Relation, Sink};
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::rows::{CHUNK_BYTES, Codec, LoadedRows, ROW_OVERHEAD_BYTES, Run, Target, sent};
use crate::task::TaskContext;
use crate::wire;

pub(super) const SPILL: Target = Target::Temporary(Kind::Query);

/// A run whose rows are in order of bucket.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct BucketedRun {
    #[serde(with = "sent::run")]
    pub run: Arc<Run>,
    /// The first block of each bucket, and then the number of blocks.
    #[serde(with = "wire::shared")]
    pub starts: Arc<[u32]>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct StoredRows {
    #[serde(with = "sent::codec")]
    pub(super) codec: Arc<Codec>,
    #[serde(with = "wire::shared")]
    pub(super) runs: Arc<[BucketedRun]>,
    pub(super) buckets: Range<usize>,
}

type BlockSpan<'a> = (&'a Run, Range<usize>);

impl StoredRows {
    fn spans(&self) -> impl Iterator<Item = BlockSpan<'_>> {
        let Range { start, end } = self.buckets;
        (self.runs.iter())
            .map(move |each| (&*each.run, each.starts[start] as usize..each.starts[end] as usize))
            .filter(|(_, blocks)| !blocks.is_empty())
    }

    pub fn footprint(&self) -> usize {
        self.spans().map(|(run, blocks)| run.footprint_in(blocks)).sum()
    }

    pub fn rows(&self) -> usize {
        self.spans().map(|(run, blocks)| run.rows_in(blocks)).sum()
    }

    /// The blocks in order, in groups of up to `max_footprint`, or one block if that is more.
    fn groups(&self, max_footprint: usize) -> Vec<Vec<BlockSpan<'_>>> {
        let mut groups: Vec<Vec<BlockSpan>> = Vec::new();
        let mut room = 0;
        for (run, blocks) in self.spans() {
            for block in blocks {
                let footprint = run.footprint_in(block..block + 1);
                if footprint > room {
                    groups.push(Vec::new());
                    room = max_footprint;
                }
                room = room.saturating_sub(footprint);
                let Some(group) = groups.last_mut() else { continue };
                match group.last_mut() {
                    Some((last, blocks)) if std::ptr::eq(*last, run) => blocks.end += 1,
                    _ => group.push((run, block..block + 1)),
                }
            }
        }
        groups
    }

    /// The rows in order, as parts of up to `max_footprint`, or of one block if that is more.
    pub fn split(&self, max_footprint: usize) -> Vec<Self> {
        let mut runs = self.runs.iter().map(|each| &each.run).peekable();
        let mut owned = |(run, blocks): BlockSpan| {
            while runs.next_if(|next| !std::ptr::eq(Arc::as_ptr(next), run)).is_some() {}
            let starts = [blocks.start as u32, blocks.end as u32].into();
            Some(BucketedRun { run: Arc::clone(runs.peek()?), starts })
        };
        let part = |spans: Vec<BlockSpan>| Self {
            codec: Arc::clone(&self.codec),
            runs: spans.into_iter().filter_map(&mut owned).collect(),
            buckets: 0..1,
        };
        self.groups(max_footprint).into_iter().map(part).collect()
    }

    /// All the rows as one batch, with what counts it. `what` names the work if that does not fit.
    pub fn load(&self, what: &str, context: &TaskContext) -> Result<(RecordBatch, Reservation)> {
        let spans: Vec<_> = self.spans().collect();
        let loaded = LoadedRows::read(&self.codec, &spans, Kind::Query, what, context)?;
        let rows = loaded.starts.len();
        let memory =
            context.pool.reserve(Kind::Query, loaded.bytes() + rows * ROW_OVERHEAD_BYTES, what)?;
        Ok((loaded.decode(0..rows)?, memory))
    }

    pub fn read(&self, context: &TaskContext, sink: Sink) -> Flow {
        self.groups(CHUNK_BYTES).iter().try_for_each(|group| {
            let loaded = LoadedRows::read(
                &self.codec,
                group,
                Kind::Query,
                "a block of spilled rows",
                context,
            )?;
            loaded.chunks().try_for_each(|chunk| sink(chunk?))
        })
    }

    /// The rows as a relation with a partition for each `partition_footprint` or so.
    pub fn into_relation(self, partition_footprint: usize) -> Relation {
        let mut partitions: Vec<Vec<BucketedRun>> = Vec::new();
        let mut footprint = 0;
        for run in self.runs.iter() {
            match partitions.last_mut() {
                Some(partition) if footprint < partition_footprint => partition.push(run.clone()),
                _ => {
                    partitions.push(vec![run.clone()]);
                    footprint = 0;
                }
            }
            let blocks =
                run.starts[self.buckets.start] as usize..run.starts[self.buckets.end] as usize;
            footprint += run.run.footprint_in(blocks);
        }
        let partitions: Vec<_> =
            partitions.into_iter().map(|runs| Self { runs: runs.into(), ..self.clone() }).collect();
        Relation::new(
            self.codec.schema(),
            partitions.len(),
            self.footprint() as u64,
            ReadStored { partitions },
        )
    }
}

#[derive(Deserialize, Serialize)]
struct ReadStored {
    partitions: Vec<StoredRows>,
}

#[typetag::serde]
impl Operator for ReadStored {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.partitions[partition].read(context, sink)
    }
}
