//! Batches cut straight from a relation's partitions, with no snapshot. Threads read ahead, in
//! order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_arrays};

use super::{Effort, Feed, Gathered, Job, JobRows};
use crate::epoch::{Cursor, Last};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::query::{Halt, Relation, settle};
use crate::rows::{CHUNK_BYTES, batch_bytes, batch_of};
use crate::task::{TaskContext, guarded, reserve_scratch, thread};
use crate::warning::Warning;

#[derive(Clone)]
pub(crate) struct StreamedRows {
    pub rows: Relation,
    pub batch: usize,
    pub last: Last,
    /// Take exactly so many batches. The partitions then go on without end, and repeat after `lap`.
    pub steps: Option<u64>,
    pub lap: usize,
    /// Added to the rows' positions, so that ranks draw different random numbers.
    pub first_position: u64,
    pub dropped: Arc<AtomicU64>,
}

type Chunk = (RecordBatch, Arc<Reservation>);

/// A chunk of few rows holds more than their bytes, so only so many of those may wait.
fn weight(chunk: &Reservation) -> usize {
    chunk.bytes().max(CHUNK_BYTES / 8)
}

struct ReaderThread {
    chunks: Receiver<Result<Chunk>>,
    /// Told the [`weight`] of each chunk that is taken.
    taken: Sender<usize>,
    thread: JoinHandle<()>,
}

pub(crate) struct PartitionFeed {
    partitions: StreamedRows,
    cursor: Cursor,
    /// The rows to pass over at the start of the first partition.
    skip: u64,
    /// The rest of the chunk that the last batch ended in.
    rest: Option<Chunk>,
    /// One for the cursor's partition, and for each of the next few.
    readers: VecDeque<ReaderThread>,
    max_readers: usize,
    /// What each reader may have waiting.
    bytes_ahead: usize,
    empty_partitions: usize,
    scope: TaskContext,
}

impl PartitionFeed {
    pub fn new(
        partitions: &StreamedRows,
        start: Cursor,
        effort: Effort,
        context: &TaskContext,
    ) -> Self {
        let max_readers = context.threads(effort.threads).affordable();
        let share = context.pool.budget().pool_bytes / 4 / max_readers;
        Self {
            partitions: partitions.clone(),
            cursor: start,
            skip: start.row,
            rest: None,
            readers: VecDeque::new(),
            max_readers,
            bytes_ahead: if max_readers > 1 {
                share.clamp(2 * CHUNK_BYTES, 64 * CHUNK_BYTES)
            } else {
                usize::from(effort.reads_ahead) * CHUNK_BYTES
            },
            empty_partitions: 0,
            scope: context.child(),
        }
    }

    fn start_readers(&mut self) -> Result<()> {
        let first = self.cursor.partition as usize;
        for partition in first + self.readers.len()
            ..(first + self.max_readers).min(self.partitions.rows.partitions)
        {
            let ((sender, chunks), (taken, sizes)) = (channel(), channel());
            let (bytes_ahead, mut waiting) = (self.bytes_ahead, 0);
            let (rows, context) = (self.partitions.rows.clone(), self.scope.clone());
            let read = move || {
                let outcome = guarded(|| {
                    let _scratch = reserve_scratch(&context.pool)?;
                    settle(rows.run(partition, &context, &mut |chunk| {
                        let memory = context.pool.reserve(
                            Kind::Prefetch,
                            batch_bytes(&chunk),
                            "rows that wait for a batch",
                        )?;
                        waiting += weight(&memory);
                        sender.send(Ok((chunk, Arc::new(memory)))).map_err(|_| Halt::Enough)?;
                        waiting -= sizes.try_iter().sum::<usize>();
                        while waiting > bytes_ahead {
                            waiting -= sizes.recv().map_err(|_| Halt::Enough)?;
                        }
                        Ok(())
                    }))
                });
                if let Err(error) = outcome {
                    let _ = sender.send(Err(error));
                }
            };
            let thread =
                thread().spawn(read).map_err(|cause| Error::io("start a thread", cause))?;
            self.readers.push_back(ReaderThread { chunks, taken, thread });
        }
        Ok(())
    }

    fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        while self.rest.is_none() {
            self.start_readers()?;
            let Some(reader) = self.readers.front() else { break };
            if let Ok(chunk) = reader.chunks.recv() {
                let (chunk, memory) = chunk?;
                let _ = reader.taken.send(weight(&memory));
                let skipped = self.skip.min(chunk.num_rows() as u64) as usize;
                self.skip -= skipped as u64;
                self.rest = (skipped < chunk.num_rows())
                    .then(|| (chunk.slice(skipped, chunk.num_rows() - skipped), memory));
                continue;
            }
            self.readers.pop_front().map(|reader| reader.thread.join());
            self.empty_partitions =
                if self.cursor.row == 0 { self.empty_partitions + 1 } else { 0 };
            if self.partitions.steps.is_some() && self.empty_partitions > 4 * self.partitions.lap {
                return Err(Error::data("this rank finds no rows to take its steps with")
                    .with_help("check the query's filter, or use --shuffle global, which counts rows after filters"));
            }
            (self.cursor.partition, self.cursor.row, self.skip) = (self.cursor.partition + 1, 0, 0);
        }
        Ok(self.rest.take())
    }
}

impl Feed for PartitionFeed {
    fn next(&mut self, context: &TaskContext) -> Result<Option<Job>> {
        let StreamedRows { batch, last, steps, lap, .. } = self.partitions;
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
            self.partitions.dropped.fetch_add(real as u64, Ordering::Relaxed);
            return Ok(None);
        }
        if steps.is_some() && self.cursor.partition >= lap as u64 {
            context.monitor.warn(
                Warning::RepeatedRows,
                "steps_per_epoch is more than this rank has rows for, so some rows come twice in an epoch",
            );
        }
        let first = self.partitions.first_position + self.cursor.step * batch as u64;
        self.cursor.step += 1;
        let (schema, rows) = (
            Arc::clone(&self.partitions.rows.schema),
            if last == Last::Pad { batch } else { real },
        );
        let gather = Box::new(move |context: &TaskContext| {
            let bytes = parts
                .iter()
                .map(|(part, _)| batch_bytes(part))
                .sum::<usize>()
                .saturating_mul(rows.div_ceil(real));
            let memory = context.pool.reserve(
                Kind::Prefetch,
                bytes,
                format_args!("a batch of {rows} rows"),
            )?;
            let mut joined = concat_batches(&schema, parts.iter().map(|(part, _)| part))?;
            if rows > real {
                let repeated = UInt32Array::from_iter_values((0..real as u32).cycle().take(rows));
                joined = batch_of(&schema, take_arrays(joined.columns(), &repeated, None)?, rows)?;
            }
            let positions = std::iter::once(first..first + real as u64).collect();
            Ok(Gathered {
                rows: JobRows::Decoded(joined),
                positions,
                real,
                skipped: Vec::new(),
                memory,
            })
        });
        Ok(Some(Job { gather, next: self.cursor }))
    }
}

impl Drop for PartitionFeed {
    fn drop(&mut self) {
        self.scope.cancel.cancel();
        for ReaderThread { chunks, taken, thread } in self.readers.drain(..) {
            drop((chunks, taken));
            let _ = thread.join();
        }
    }
}
