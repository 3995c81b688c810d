//! The streaming shuffle: each window reads distant slices of the source, and permutes them.

use std::sync::Arc;

use arrow::array::Array;
use arrow::compute::interleave;
use serde::{Deserialize, Serialize};

use super::numbers::{NumberColumns, WINDOW};
use crate::epoch::deal;
use crate::error::{Error, Result};
use crate::memory::{Kind, system};
use crate::query::{Flow, Operator, Relation, Sink};
use crate::random::Rng;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, batch_bytes, batch_of};
use crate::task::TaskContext;
use crate::tuning::Tuning;

/// However few columns are selected, a window starts after reading at most this many slices.
const MAX_SLICES: usize = 256;

/// One rank's windows as partitions, and how many of them cover its share once. If `endless`, more
/// follow, dealt afresh.
pub(crate) fn streaming_shuffle(
    slices: Relation,
    [seed, epoch]: [u64; 2],
    [rank, world]: [usize; 2],
    endless: bool,
    tuning: &Tuning,
) -> Result<(Relation, usize)> {
    let count = slices.partitions;
    if count < world && world > 1 {
        return Err(Error::setting(format!(
            "the source has {count} slices, too few to stream to {world} ranks"
        ))
        .with_help("use --shuffle global, which shares out single rows"));
    }
    let by_bytes = slices.estimated_bytes.div_ceil(2 * tuning.run_bytes as u64) as usize;
    let lap = by_bytes.max(count.div_ceil(MAX_SLICES)).div_ceil(world).min(count / world).max(1);
    let (schema, partitions) =
        (Arc::clone(&slices.schema), if endless { usize::MAX / 2 } else { lap });
    let operator = StreamWindows { slices, seed, epoch, rank, world, lap };
    Ok((Relation::new(&schema, partitions, 0, operator), lap))
}

#[derive(Deserialize, Serialize)]
struct StreamWindows {
    slices: Relation,
    seed: u64,
    epoch: u64,
    rank: usize,
    world: usize,
    lap: usize,
}

#[typetag::serde]
impl Operator for StreamWindows {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let Self { ref slices, seed, epoch, rank, world, lap } = *self;
        let (round, window) = ((partition / lap) as u64, partition % lap * world + rank);
        // Each slice is a run of one block, so a window gets one from each stretch of the source.
        let hand = deal(
            std::iter::repeat_n(1, slices.partitions),
            lap * world,
            Rng::new("stream", &[seed, epoch, round]),
        )
        .swap_remove(window);
        let (schema, pool) = (&slices.schema, &context.pool);
        let mut numbers = NumberColumns::of(schema);
        let narrow = numbers.indices();
        let mut others = Vec::from_iter(0..schema.fields().len());
        others.retain(|index| narrow.binary_search(index).is_err());
        if !others.is_empty() {
            // The pool may since have lent the room of the last window to others.
            system::trim_heap();
        }
        let mut memory = pool.nothing(Kind::Shuffle);
        let (mut chunks, mut order, mut bytes) = (Vec::new(), Vec::new(), 0);
        for slice in hand {
            slices.read(slice as usize, context, |chunk| {
                let (rest, order_bytes) = (chunk.project(&others)?, 16 * chunk.num_rows());
                memory.grow(batch_bytes(&rest) + order_bytes, WINDOW)?;
                numbers.push(&chunk, pool)?;
                bytes += batch_bytes(&chunk) + order_bytes;
                order.extend((0..chunk.num_rows() as u32).map(|row| (chunks.len() as u32, row)));
                chunks.push(rest);
                Ok(())
            })?;
        }
        Rng::new("stream window", &[seed, epoch, round, window as u64]).shuffle(&mut order);
        numbers.permute(&order, pool)?;
        let step = (CHUNK_BYTES * order.len() / bytes.max(1)).clamp(1, CHUNK_ROWS);
        let others: Vec<Vec<&dyn Array>> = (0..others.len())
            .map(|column| chunks.iter().map(|chunk| chunk.column(column).as_ref()).collect())
            .collect();
        let mut order = order.iter().map(|&(chunk, row)| (chunk as usize, row as usize));
        for chunk in numbers.into_chunks() {
            let (count, permuted) = chunk?;
            for first in (0..count).step_by(step) {
                let rows: Vec<_> = order.by_ref().take(step.min(count - first)).collect();
                let picked = others.iter().map(|arrays| interleave(arrays, &rows));
                let mut picked = picked.collect::<Result<Vec<_>, _>>()?;
                for (&index, array) in narrow.iter().zip(&permuted) {
                    picked.insert(index, array.slice(first, rows.len()));
                }
                sink(batch_of(schema, picked, rows.len())?)?;
            }
        }
        Ok(())
    }
}
