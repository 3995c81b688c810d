//! The threads that turn a feed's jobs into batches.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::late::LateColumns;
use super::queue::Queue;
use super::{Effort, Feed, Gathered, Job, JobRows, Made};
use crate::batch::{Batch, Batcher, Tally};
use crate::epoch::Cursor;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, MIB, Reservation, system};
use crate::rows::batch_bytes;
use crate::task::{TaskContext, guarded, thread};

/// Nanoseconds that all workers together have spent on each step of making a batch.
#[derive(Default)]
pub(crate) struct Timers {
    pub reading: AtomicU64,
    pub computing: AtomicU64,
    pub filling: AtomicU64,
}

/// Fills `queue` from `start` to the end of the feed. If memory is short even for one batch,
/// `relieve` is asked to end whatever else is using it, and says whether there was anything.
pub(crate) fn run(
    open: &dyn Fn(Cursor, Effort) -> Result<Box<dyn Feed>>,
    mut start: Cursor,
    (late, batcher): (LateColumns, &Batcher),
    (queue, timers): (&Queue, &Timers),
    threads: usize,
    relieve: &dyn Fn() -> Result<bool>,
    context: &TaskContext,
) -> Result<()> {
    // A worker here needs far less than one that runs the query.
    let threads = (context.pool.budget().pool_bytes / (16 * MIB)).clamp(1, threads);
    let mut effort = Effort { threads, reads_ahead: true };
    loop {
        let attempt = Attempt {
            claims: Mutex::new((open(start, effort)?, start)),
            failures: Mutex::default(),
            callers_batch: Mutex::new(context.pool.nothing(Kind::Prefetch)),
            least_slots: if effort.reads_ahead { effort.threads + 1 } else { 1 },
            as_stored: OnceLock::new(),
            late,
            batcher,
            queue,
            timers,
        };
        std::thread::scope(|scope| {
            for _ in 1..effort.threads {
                let _ = thread().spawn_scoped(scope, || attempt.work(context));
            }
            attempt.work(context);
        });
        queue.rewind();
        // The earliest failure is the one that a single thread would have met.
        let Some((_, (cursor, error))) = attempt.failures.lock().pop_first() else { return Ok(()) };
        drop(attempt);
        if error.kind() != ErrorKind::Memory {
            return Err(error);
        } else if effort.reads_ahead {
            tracing::debug!(%error, "going on with less in hand");
            effort =
                Effort { threads: effort.threads.div_ceil(2), reads_ahead: effort.threads > 1 };
        } else if relieve()? {
            effort = Effort { threads, reads_ahead: true };
        } else {
            return Err(error);
        }
        start = cursor;
        system::trim_heap();
    }
}

struct Attempt<'a> {
    /// The feed, and the batch that it gives next.
    claims: Mutex<(Box<dyn Feed>, Cursor)>,
    failures: Mutex<BTreeMap<u64, (Cursor, Error)>>,
    /// Room for the batch that the caller is working on, so that it fits in the limit too.
    callers_batch: Mutex<Reservation>,
    least_slots: usize,
    /// The stored column that each output is, if all can go straight from rows to tensors.
    as_stored: OnceLock<Option<Vec<usize>>>,
    late: LateColumns<'a>,
    batcher: &'a Batcher,
    queue: &'a Queue,
    timers: &'a Timers,
}

impl Attempt<'_> {
    fn work(&self, context: &TaskContext) {
        loop {
            let mut claims = self.claims.lock();
            let cursor = claims.1;
            let mut started = Instant::now();
            if let Some(read_ahead) = claims.0.read_ahead() {
                drop(claims);
                let _ = guarded(|| {
                    read_ahead(context);
                    Ok(())
                });
                lap(&mut started, &self.timers.reading);
                continue;
            }
            let claimed = guarded(|| {
                let Some(slot) = self.queue.claim(self.least_slots, &context.cancel)? else {
                    return Ok(None);
                };
                started = Instant::now();
                Ok(claims.0.next(context)?.map(|job| (slot, job)))
            });
            let outcome = match claimed {
                Ok(Some((slot, job))) => {
                    claims.1 = job.next;
                    drop(claims);
                    guarded(|| self.make(slot, job, started, context))
                }
                Ok(None) => return self.queue.halt(),
                Err(error) => {
                    // Before the feed is let go, since it cannot be asked again after an error.
                    self.queue.halt();
                    Err(error)
                }
            };
            if let Err(error) = outcome {
                self.failures.lock().entry(cursor.step).or_insert((cursor, error));
                return self.queue.halt();
            }
        }
    }

    fn make(&self, slot: u64, job: Job, mut since: Instant, context: &TaskContext) -> Result<()> {
        let Gathered { rows, positions, real, mut skipped, mut memory } = (job.gather)(context)?;
        let mut failed = Vec::new();
        lap(&mut since, &self.timers.reading);
        let (mut batch, mut tally) = match self.make_from_stored(&rows, real, context) {
            Some(made) => {
                drop((rows, memory));
                made
            }
            None => {
                let rows = match rows {
                    JobRows::Decoded(rows) => rows,
                    JobRows::Stored(rows) => rows.decode(&mut memory)?,
                };
                lap(&mut since, &self.timers.reading);
                let columns;
                (columns, failed) = self.late.evaluate(&rows, &positions, job.next.step - 1)?;
                failed.retain(|(row, _)| *row < real && skipped.binary_search(row).is_err());
                skipped.extend(failed.iter().map(|it| it.0));
                skipped.sort_unstable();
                if self.late.exprs.computes() {
                    memory.grow(batch_bytes(&columns), "the late columns of a batch")?;
                }
                lap(&mut since, &self.timers.computing);
                let made = match self.batcher.keeps_rows {
                    true => {
                        self.batcher.make_unpadded(&columns, (real, &skipped), &context.pool)?
                    }
                    false => self.batcher.make(&columns, real, &context.pool)?,
                };
                // First, or a buffer of the columns would count twice, and so not be kept.
                drop(memory);
                made
            }
        };
        self.batcher.take_census(&batch, &mut tally);
        self.batcher.mark_skipped(&mut batch, &skipped);
        self.callers_batch.lock().cover(batch.bytes(), "the batch that the caller holds")?;
        lap(&mut since, &self.timers.filling);
        self.queue.fill(slot, Made { batch, tally, real, skipped, failed, next: job.next });
        Ok(())
    }

    fn make_from_stored(
        &self,
        rows: &JobRows,
        real: usize,
        context: &TaskContext,
    ) -> Option<(Batch, Tally)> {
        let JobRows::Stored(rows) = rows else { return None };
        let columns = self.as_stored.get_or_init(|| {
            let columns = self.late.exprs.passed_columns()?;
            (rows.are_stored() && self.batcher.can_take_stored(rows.codec(), &columns))
                .then_some(columns)
        });
        let columns = columns.as_ref()?;
        self.batcher.make_from_stored((rows.codec(), &rows.rows()), columns, real, &context.pool)
    }
}

/// Adds the time `since` to `timer`, and starts the next lap.
fn lap(since: &mut Instant, timer: &AtomicU64) {
    let now = Instant::now();
    timer.fetch_add((now - std::mem::replace(since, now)).as_nanos() as u64, Ordering::Relaxed);
}
