//! Batches cut straight from a relation's pieces, with no snapshot. Threads read ahead, in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_arrays};

use super::{Effort, Feed, Gathered, Job, Rows};
use crate::epoch::{Cursor, Last};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::query::{Relation, batch_of};
use crate::rows::batch_bytes;
use crate::warning::Warning;
use crate::work::{CHUNK_BYTES, SCRATCH_BYTES, Work, guarded, thread};

#[derive(Clone)]
pub(crate) struct Pieces {
    pub rows: Relation,
    pub batch: usize,
    pub last: Last,
    /// Take exactly so many batches. The pieces then go on without end, and repeat after `lap`.
    pub steps: Option<u64>,
    pub lap: usize,
    /// Added to the rows' positions, so that ranks draw different random numbers.
    pub first_position: u64,
    pub dropped: Arc<AtomicU64>,
}

type Chunk = (RecordBatch, Arc<Reservation>);

struct Reader {
    chunks: Receiver<Result<Chunk>>,
    thread: JoinHandle<()>,
}

pub(crate) struct PieceFeed {
    pieces: Pieces,
    cursor: Cursor,
    /// The rows to pass over at the start of the first piece.
    skip: u64,
    /// The rest of the chunk that the last batch ended in.
    rest: Option<Chunk>,
    /// One for the cursor's piece, and for each of the next few.
    readers: VecDeque<Reader>,
    max_readers: usize,
    chunks_ahead: usize,
    empty_pieces: usize,
    scope: Work,
}

impl PieceFeed {
    pub fn new(pieces: &Pieces, start: Cursor, effort: Effort, work: &Work) -> Self {
        let max_readers = effort.threads.min(work.affordable_threads());
        let share = work.pool.budget().pool_bytes / 4 / max_readers / CHUNK_BYTES;
        Self {
            pieces: pieces.clone(),
            cursor: start,
            skip: start.row,
            rest: None,
            readers: VecDeque::new(),
            max_readers,
            chunks_ahead: if max_readers > 1 {
                share.clamp(2, 64)
            } else {
                usize::from(effort.reads_ahead)
            },
            empty_pieces: 0,
            scope: work.scope(),
        }
    }

    fn start_readers(&mut self) -> Result<()> {
        let first = self.cursor.piece as usize;
        for piece in
            first + self.readers.len()..(first + self.max_readers).min(self.pieces.rows.pieces)
        {
            let (sender, chunks) = sync_channel(self.chunks_ahead);
            let (rows, work) = (self.pieces.rows.clone(), self.scope.clone());
            let read = move || {
                let outcome = guarded(|| {
                    let _scratch = work.pool.reserve(Kind::Query, SCRATCH_BYTES, "a thread")?;
                    rows.run(piece, &work, &mut |chunk| {
                        let memory = work.pool.reserve(
                            Kind::Prefetch,
                            batch_bytes(&chunk),
                            "rows that wait for a batch",
                        )?;
                        sender.send(Ok((chunk, Arc::new(memory)))).map_err(|_| Error::closed())
                    })
                });
                if let Err(error) = outcome {
                    let _ = sender.send(Err(error));
                }
            };
            let thread =
                thread().spawn(read).map_err(|cause| Error::io("start a thread", cause))?;
            self.readers.push_back(Reader { chunks, thread });
        }
        Ok(())
    }

    fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        while self.rest.is_none() {
            self.start_readers()?;
            let Some(reader) = self.readers.front() else { break };
            if let Ok(chunk) = reader.chunks.recv() {
                let (chunk, memory) = chunk?;
                let skipped = self.skip.min(chunk.num_rows() as u64) as usize;
                self.skip -= skipped as u64;
                self.rest = (skipped < chunk.num_rows())
                    .then(|| (chunk.slice(skipped, chunk.num_rows() - skipped), memory));
                continue;
            }
            self.readers.pop_front().map(|reader| reader.thread.join());
            self.empty_pieces = if self.cursor.row == 0 { self.empty_pieces + 1 } else { 0 };
            if self.pieces.steps.is_some() && self.empty_pieces > 4 * self.pieces.lap {
                return Err(Error::data("this rank finds no rows to take its steps with")
                    .with_help("check the query's filter, or use --shuffle global, which counts rows after filters"));
            }
            (self.cursor.piece, self.cursor.row, self.skip) = (self.cursor.piece + 1, 0, 0);
        }
        Ok(self.rest.take())
    }
}

impl Feed for PieceFeed {
    fn next(&mut self, work: &Work) -> Result<Option<Job>> {
        let Pieces { batch, last, steps, lap, .. } = self.pieces;
        if steps.is_some_and(|steps| self.cursor.step >= steps) {
            return Ok(None);
        }
        let (mut parts, mut real) = (Vec::new(), 0);
        while real < batch {
            let Some((chunk, memory)) = self.next_chunk()? else { break };
            let taken = chunk.num_rows().min(batch - real);
            if taken < chunk.num_rows() {
                self.rest =
                    Some((chunk.slice(taken, chunk.num_rows() - taken), Arc::clone(&memory)));
            }
            parts.push((chunk.slice(0, taken), memory));
            real += taken;
            self.cursor.row += taken as u64;
        }
        if real == 0 || real < batch && last == Last::Drop {
            self.pieces.dropped.fetch_add(real as u64, Ordering::Relaxed);
            return Ok(None);
        }
        if steps.is_some() && self.cursor.piece >= lap as u64 {
            work.monitor.warn(Warning::RepeatedRows, "steps_per_epoch is more than this rank has rows for, so some rows come twice in an epoch");
        }
        let first = self.pieces.first_position + self.cursor.step * batch as u64;
        self.cursor.step += 1;
        let (schema, rows) =
            (Arc::clone(&self.pieces.rows.schema), if last == Last::Pad { batch } else { real });
        let gather = Box::new(move |work: &Work| {
            let bytes = parts
                .iter()
                .map(|(part, _)| batch_bytes(part))
                .sum::<usize>()
                .saturating_mul(rows.div_ceil(real));
            let memory =
                work.pool.reserve(Kind::Prefetch, bytes, format_args!("a batch of {rows} rows"))?;
            let mut joined = concat_batches(&schema, parts.iter().map(|(part, _)| part))?;
            if rows > real {
                let repeated = UInt32Array::from_iter_values((0..real as u32).cycle().take(rows));
                joined = batch_of(&schema, take_arrays(joined.columns(), &repeated, None)?, rows)?;
            }
            let positions = std::iter::once(first..first + real as u64).collect();
            Ok(Gathered { rows: Rows::Decoded(joined), positions, real, memory })
        });
        Ok(Some(Job { gather, next: self.cursor }))
    }
}

impl Drop for PieceFeed {
    fn drop(&mut self) {
        self.scope.stop();
        for Reader { chunks, thread } in self.readers.drain(..) {
            drop(chunks);
            let _ = thread.join();
        }
    }
}
