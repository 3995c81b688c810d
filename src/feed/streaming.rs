//! The streaming shuffle: each window reads distant slices of the source, and permutes them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat, interleave, take};
use serde::{Deserialize, Serialize};

use crate::epoch::deal;
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::query::{Flow, Operator, Relation, Sink};
use crate::random::Rng;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, array_bytes, batch_bytes, batch_of};
use crate::task::TaskContext;
use crate::tuning::Tuning;

/// However few columns are selected, a window starts after reading at most this many slices.
const MAX_SLICES: usize = 256;
const BUFFER: &str = "the buffer of the streaming shuffle";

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
        let mut memory = context.pool.nothing(Kind::Shuffle);
        let (mut chunks, mut order) = (Vec::new(), Vec::new());
        for slice in hand {
            slices.read(slice as usize, context, |chunk| {
                memory.grow(batch_bytes(&chunk) + 16 * chunk.num_rows(), BUFFER)?;
                order.extend((0..chunk.num_rows() as u32).map(|row| (chunks.len() as u32, row)));
                chunks.push(chunk);
                Ok(())
            })?;
        }
        Rng::new("stream window", &[seed, epoch, round, window as u64]).shuffle(&mut order);
        let step = (CHUNK_BYTES * order.len() / memory.bytes().max(1)).clamp(1, CHUNK_ROWS);
        let mut columns = by_column(chunks, slices.schema.fields().len());
        let narrow = permute_narrow(&mut columns, &order, step, &mut memory)?;
        let mut narrow: Vec<_> = narrow.into_iter().map(Vec::into_iter).collect();
        let columns: Vec<Vec<&dyn Array>> =
            columns.iter().map(|arrays| arrays.iter().map(AsRef::as_ref).collect()).collect();
        order.chunks(step).try_for_each(|rows| {
            let rows: Vec<_> =
                rows.iter().map(|&(chunk, row)| (chunk as usize, row as usize)).collect();
            let permuted: Vec<_> = narrow.iter_mut().map(Iterator::next).collect();
            // The sink counts these from here on.
            let handed_over = permuted.iter().flatten().map(array_bytes).sum();
            memory.resize(memory.bytes().saturating_sub(handed_over), BUFFER)?;
            let picked = (permuted.into_iter().zip(&columns))
                .map(|(permuted, arrays)| permuted.map_or_else(|| interleave(arrays, &rows), Ok));
            sink(batch_of(&slices.schema, picked.collect::<Result<_, _>>()?, rows.len())?)
        })
    }
}

fn by_column(chunks: Vec<RecordBatch>, count: usize) -> Vec<Vec<ArrayRef>> {
    let column = |index| chunks.iter().map(|chunk| Arc::clone(chunk.column(index))).collect();
    (0..count).map(column).collect()
}

/// Takes the arrays of each column of numbers that is a small part of the window, and gives its
/// values in `order`, `step` to an array. One at a time, such a column stays in the processor's
/// cache. The other columns get no arrays.
fn permute_narrow(
    columns: &mut [Vec<ArrayRef>],
    order: &[(u32, u32)],
    step: usize,
    memory: &mut Reservation,
) -> Result<Vec<Vec<ArrayRef>>> {
    let (window_bytes, mut starts) = (memory.bytes(), vec![0]);
    let is_narrow = |arrays: &[ArrayRef]| {
        let width = arrays.first().and_then(|array| array.data_type().primitive_width());
        width.is_some_and(|width| width * order.len() <= window_bytes / 16)
    };
    let Some(first) = columns.iter().find(|arrays| is_narrow(arrays)) else {
        return Ok(vec![Vec::new(); columns.len()]);
    };
    for array in first {
        starts.push(starts[starts.len() - 1] + array.len() as u32);
    }
    memory.grow(window_bytes / 16, BUFFER)?;
    let place = |&(chunk, row): &(u32, u32)| starts[chunk as usize] + row;
    let places: Vec<_> =
        order.chunks(step).map(|it| UInt32Array::from_iter_values(it.iter().map(place))).collect();
    let permute = |arrays: &mut Vec<ArrayRef>| {
        if !is_narrow(arrays) {
            return Ok(Vec::new());
        }
        let whole = concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        arrays.clear();
        places.iter().map(|places| Ok(take(&whole, places, None)?)).collect()
    };
    columns.iter_mut().map(permute).collect()
}
