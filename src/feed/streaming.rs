//! The streaming shuffle: each window reads distant slices of the source, and permutes them.

use arrow::array::Array;
use arrow::compute::interleave;

use crate::epoch::deal;
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::query::{Relation, batch_of};
use crate::random::Rng;
use crate::rows::batch_bytes;
use crate::work::{CHUNK_BYTES, CHUNK_ROWS, Work};

/// However few columns are selected, a window starts after reading at most this many slices.
const MAX_SLICES: usize = 256;

/// One rank's windows as pieces, and how many of them cover its share once. If `endless`, more
/// follow, dealt afresh.
pub(crate) fn streaming_shuffle(
    slices: Relation,
    [seed, epoch]: [u64; 2],
    [rank, world]: [usize; 2],
    endless: bool,
    work: &Work,
) -> Result<(Relation, usize)> {
    let count = slices.pieces;
    if count < world && world > 1 {
        return Err(Error::setting(format!(
            "the source has {count} slices, too few to stream to {world} ranks"
        ))
        .with_help("use --shuffle global, which shares out single rows"));
    }
    let by_bytes = slices.estimated_bytes.div_ceil(2 * work.tuning.run_bytes as u64) as usize;
    let lap = by_bytes.max(count.div_ceil(MAX_SLICES)).div_ceil(world).min(count / world).max(1);
    let windows = Relation::new(
        &slices.schema.clone(),
        if endless { usize::MAX / 2 } else { lap },
        0,
        move |piece, work, sink| {
            let (round, window) = ((piece / lap) as u64, piece % lap * world + rank);
            // Each slice is a run of one block, so a window gets one from each stretch of the source.
            let hand = deal(
                std::iter::repeat_n(1, count),
                lap * world,
                Rng::new("stream", &[seed, epoch, round]),
            )
            .swap_remove(window);
            let mut memory = work.pool.nothing(Kind::Shuffle);
            let (mut chunks, mut order) = (Vec::new(), Vec::new());
            for slice in hand {
                slices.run(slice as usize, work, &mut |chunk| {
                    memory.grow(
                        batch_bytes(&chunk) + 16 * chunk.num_rows(),
                        "the buffer of the streaming shuffle",
                    )?;
                    order
                        .extend((0..chunk.num_rows() as u32).map(|row| (chunks.len() as u32, row)));
                    chunks.push(chunk);
                    Ok(())
                })?;
            }
            Rng::new("stream window", &[seed, epoch, round, window as u64]).shuffle(&mut order);
            let step = (CHUNK_BYTES * order.len() / memory.bytes().max(1)).clamp(1, CHUNK_ROWS);
            let columns: Vec<Vec<&dyn Array>> = (0..slices.schema.fields().len())
                .map(|column| chunks.iter().map(|chunk| chunk.column(column).as_ref()).collect())
                .collect();
            order.chunks(step).try_for_each(|rows| {
                let rows: Vec<_> =
                    rows.iter().map(|&(chunk, row)| (chunk as usize, row as usize)).collect();
                let picked = columns
                    .iter()
                    .map(|arrays| interleave(arrays, &rows))
                    .collect::<Result<_, _>>()?;
                sink(batch_of(&slices.schema, picked, rows.len())?)
            })
        },
    );
    Ok((windows, lap))
}
