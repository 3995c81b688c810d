//! Stores rows as runs that are in order of bucket, and within a bucket as they came.
//!
//! Short rows are put in order a chunk at a time, while they are in the cache. A run is then
//! gathered from stretches of them, where each row by itself would cost a miss.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;

use super::groups::sort_by_group;
use super::stored::{BucketedRun, SPILL};
use crate::error::Result;
use crate::memory::Kind;
use crate::rows::{Arena, Codec, ROW_OVERHEAD_BYTES, Run, batch_bytes};
use crate::task::TaskContext;

const SHORT_ROW_BYTES: usize = 96;

pub(super) struct BucketWriter<'a> {
    arena: Arena,
    bucket_count: usize,
    /// For each stretch of the arena's rows: its bucket, and where it ends.
    buckets: Vec<u16>,
    ends: Vec<u32>,
    runs: Vec<BucketedRun>,
    context: &'a TaskContext,
}

impl<'a> BucketWriter<'a> {
    pub fn new(codec: &Arc<Codec>, bucket_count: usize, context: &'a TaskContext) -> Self {
        let arena = Arena::new(codec, Kind::Query, context.tuning.run_bytes, &context.pool);
        let (buckets, ends, runs) = Default::default();
        Self { arena, bucket_count, buckets, ends, runs, context }
    }

    pub fn write(&mut self, batch: &RecordBatch, buckets: &[u16]) -> Result<()> {
        let are_short = batch_bytes(batch) <= SHORT_ROW_BYTES * batch.num_rows();
        let mut first = 0;
        while first < batch.num_rows() {
            let before = self.arena.rows() as u32;
            first += self.arena.extend_in_order(batch, first, |count| {
                let own = &buckets[first..][..count];
                if !are_short {
                    self.buckets.extend(own);
                    self.ends.extend((before + 1..).take(count));
                    return None;
                }
                let (order, bounds) =
                    sort_by_group(own.iter().map(|&it| it.into()), self.bucket_count);
                for (bucket, pair) in (0..).zip(bounds.windows(2)).filter(|it| it.1[0] < it.1[1]) {
                    self.buckets.push(bucket);
                    self.ends.push(before + pair[1]);
                }
                Some(order)
            })?;
            if first < batch.num_rows() {
                self.write_run()?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<BucketedRun>> {
        if self.arena.rows() > 0 {
            self.write_run()?;
        }
        Ok(self.runs)
    }

    fn write_run(&mut self) -> Result<()> {
        let Self { arena, buckets, ends, context, .. } = self;
        let bytes = ends.len() * size_of::<Range<u32>>();
        let _memory = context.pool.reserve(Kind::Query, bytes, "the index of a run of rows")?;
        let (order, bounds) = sort_by_group(buckets.iter().map(|&it| it.into()), self.bucket_count);
        // A full bucket is usually one block. A hot one is cut, so that it can be read a little at a
        // time.
        let max_footprint = 4 * context.tuning.block_bytes;
        let footprint_of =
            |rows: &Range<u32>| arena.stretch(rows).len() + rows.len() * ROW_OVERHEAD_BYTES;
        let (mut stretches, mut rows) = (Vec::with_capacity(ends.len()), 0);
        let (mut cuts, mut rows_at_cuts, mut starts) = (Vec::new(), Vec::new(), vec![0]);
        for bucket in bounds.windows(2) {
            let (own, mut footprint) = (&order[bucket[0] as usize..bucket[1] as usize], 0);
            for (place, &stretch) in own.iter().enumerate() {
                let start = stretch.checked_sub(1).map_or(0, |earlier| ends[earlier as usize]);
                let mut rest = start..ends[stretch as usize];
                while !rest.is_empty() {
                    let fills =
                        |end: &u32| footprint + footprint_of(&(rest.start..*end)) >= max_footprint;
                    let end = Some(rest.end).filter(|end| !fills(end));
                    let end = end.or_else(|| (rest.start + 1..rest.end).find(fills));
                    let part = rest.start..end.unwrap_or(rest.end);
                    (footprint, rows) = (footprint + footprint_of(&part), rows + part.len());
                    rest.start = part.end;
                    stretches.push(part);
                    if footprint >= max_footprint || rest.is_empty() && place + 1 == own.len() {
                        cuts.push(stretches.len());
                        rows_at_cuts.push(rows);
                        footprint = 0;
                    }
                }
            }
            starts.push(cuts.len() as u32);
        }
        let stretch = |place: usize| arena.stretch(&stretches[place]);
        let run = Run::write_stretches(stretch, &cuts, &rows_at_cuts, &SPILL, context)?;
        self.runs.push(BucketedRun { run, starts: starts.into() });
        self.arena.clear();
        self.buckets.clear();
        self.ends.clear();
        Ok(())
    }
}
