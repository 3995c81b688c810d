//! The threads that turn a feed's jobs into batches.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Feed, Gathered, Job, Made, Queue, Rows};
use crate::batch::{Batch, Batcher, Tally};
use crate::epoch::Cursor;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, MIB, Reservation, system};
use crate::query::Exprs;
use crate::rows::batch_bytes;
use crate::work::{Work, guarded, thread};

/// How much may be in hand at once. It is lowered until the work fits in memory.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub threads: usize,
    pub reads_ahead: bool,
}

/// Nanoseconds that all workers together have spent on each step of making a batch.
#[derive(Default)]
pub(crate) struct Timers {
    pub reading: AtomicU64,
    pub computing: AtomicU64,
    pub filling: AtomicU64,
}

/// Fills `queue` from `start` to the end of the epoch.
pub(crate) fn run(
    open: &dyn Fn(Cursor, Effort) -> Result<Box<dyn Feed>>,
    mut start: Cursor,
    (late, batcher): (&Exprs, &Batcher),
    (queue, timers): (&Queue, &Timers),
    work: &Work,
) -> Result<()> {
    // A worker here needs far less than one that runs the query.
    let threads = (work.pool.budget().pool_bytes / (16 * MIB)).clamp(1, work.threads);
    let mut effort = Effort { threads, reads_ahead: true };
    loop {
        let attempt = Attempt {
            claims: Mutex::new((open(start, effort)?, start)),
            failures: Mutex::default(),
            callers_batch: Mutex::new(work.pool.nothing(Kind::Prefetch)),
            least_slots: if effort.reads_ahead { effort.threads + 1 } else { 1 },
            as_stored: OnceLock::new(),
            late,
            batcher,
            queue,
            timers,
        };
        std::thread::scope(|scope| {
            for _ in 1..effort.threads {
                let _ = thread().spawn_scoped(scope, || attempt.work(work));
            }
            attempt.work(work);
        });
        queue.rewind();
        // The earliest failure is the one that a single thread would have met.
        let Some((_, (cursor, error))) = attempt.failures.lock().pop_first() else { return Ok(()) };
        if error.kind() != ErrorKind::Memory || !effort.reads_ahead {
            return Err(error);
        }
        tracing::debug!(%error, "going on with less in hand");
        effort = Effort { threads: effort.threads.div_ceil(2), reads_ahead: effort.threads > 1 };
        start = cursor;
        drop(attempt);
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
    late: &'a Exprs,
    batcher: &'a Batcher,
    queue: &'a Queue,
    timers: &'a Timers,
}

impl Attempt<'_> {
    fn work(&self, work: &Work) {
        loop {
            let mut claims = self.claims.lock();
            let cursor = claims.1;
            let mut started = Instant::now();
            if let Some(read_ahead) = claims.0.read_ahead() {
                drop(claims);
                let _ = guarded(|| {
                    read_ahead(work);
                    Ok(())
                });
                lap(&mut started, &self.timers.reading);
                continue;
            }
            let claimed = guarded(|| {
                let Some(slot) = self.queue.claim(self.least_slots, work)? else { return Ok(None) };
                started = Instant::now();
                Ok(claims.0.next(work)?.map(|job| (slot, job)))
            });
            let outcome = match claimed {
                Ok(Some((slot, job))) => {
                    claims.1 = job.next;
                    drop(claims);
                    guarded(|| self.make(slot, job, started, work))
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

    fn make(&self, slot: u64, job: Job, mut since: Instant, work: &Work) -> Result<()> {
        let Gathered { rows, positions, real, mut memory } = (job.gather)(work)?;
        lap(&mut since, &self.timers.reading);
        let (batch, tally) = match self.make_from_stored(&rows, real, work) {
            Some(made) => {
                drop(rows);
                made
            }
            None => {
                let rows = match rows {
                    Rows::Decoded(rows) => rows,
                    Rows::Stored(rows) => rows.decode(&mut memory)?,
                };
                lap(&mut since, &self.timers.reading);
                let numbers = positions.iter().cloned().flatten().cycle();
                let columns = self.late.evaluate(&rows, numbers)?;
                if self.late.computes() {
                    memory.grow(batch_bytes(&columns), "the late columns of a batch")?;
                }
                lap(&mut since, &self.timers.computing);
                self.batcher.make(&columns, real, &work.pool)?
            }
        };
        drop(memory);
        self.callers_batch.lock().cover(batch.bytes(), "the batch that the caller holds")?;
        lap(&mut since, &self.timers.filling);
        self.queue.fill(slot, Made { batch, tally, real, next: job.next });
        Ok(())
    }

    fn make_from_stored(&self, rows: &Rows, real: usize, work: &Work) -> Option<(Batch, Tally)> {
        let Rows::Stored(rows) = rows else { return None };
        let columns = self.as_stored.get_or_init(|| {
            let columns = self.late.passed_columns()?;
            self.batcher.can_take_stored(rows.codec(), &columns).then_some(columns)
        });
        let columns = columns.as_ref()?;
        self.batcher.make_from_stored((rows.codec(), &rows.rows()), columns, real, &work.pool)
    }
}

/// Adds the time `since` to `timer`, and starts the next lap.
fn lap(since: &mut Instant, timer: &AtomicU64) {
    let now = Instant::now();
    timer.fetch_add((now - std::mem::replace(since, now)).as_nanos() as u64, Ordering::Relaxed);
}
