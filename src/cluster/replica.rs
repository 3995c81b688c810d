//! An executor's copy of one build. Its thread waits in each round, and runs the jobs it is given.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::Log;
use super::notes::{Next, Notes, Round};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, show_bytes, system};
use crate::snapshot::Depot;
use crate::work::{Delivery, Parcel, Replica, SCRATCH_BYTES, Work, guarded, thread};

/// A replica that gets no call for this long frees its memory. A later call starts another.
const IDLE: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Asks a replica to go on to `round`, and there to run a job or, with none, to say what is next.
pub(super) struct Call {
    pub round: usize,
    pub job: Option<usize>,
    pub stop: Arc<AtomicBool>,
    pub reply: Sender<Result<Vec<u8>>>,
}

pub(super) struct Follower {
    goal: u128,
    notes: Notes,
    inbox: Mutex<Inbox>,
    /// Shared by all jobs of the executor, so that one can run alone.
    turns: Arc<RwLock<()>>,
    log: Log,
    number: u64,
    last_progress: Mutex<Instant>,
}

struct Inbox {
    calls: Receiver<Call>,
    /// The call that the replica is going on for.
    held: Option<Call>,
    round: usize,
}

impl Inbox {
    /// `goes_on` is asked now and then, with how long it has been.
    fn next(&mut self, goes_on: impl Fn(Duration) -> bool) -> Result<Call> {
        let since = Instant::now();
        loop {
            match self.held.take().map_or_else(|| self.calls.recv_timeout(LOOK_EVERY), Ok) {
                Err(RecvTimeoutError::Timeout) if goes_on(since.elapsed()) => {}
                call => return call.map_err(|_| Error::closed()),
            }
        }
    }
}

impl Follower {
    pub fn new(
        goal: u128,
        notes: Notes,
        calls: Receiver<Call>,
        turns: Arc<RwLock<()>>,
        log: Log,
    ) -> Self {
        let inbox = Mutex::new(Inbox { calls, held: None, round: 0 });
        let (number, last_progress) = (Depot::random_number(), Mutex::new(Instant::now()));
        Self { goal, notes, inbox, turns, log, number, last_progress }
    }

    /// Tells those who wait why the build has ended.
    pub fn fail(&self, error: &Error) {
        let mut inbox = self.inbox.lock();
        for call in inbox.held.take().into_iter().chain(inbox.calls.try_iter()) {
            let _ = call.reply.send(Err(error.clone()));
        }
    }

    fn run_job(
        &self,
        round: usize,
        job: impl Fn() -> Result<Parcel>,
        work: &Work,
    ) -> Result<Vec<u8>> {
        let attempt = || {
            let _scratch = work.pool.reserve(Kind::Query, SCRATCH_BYTES, "a thread")?;
            self.notes.store(guarded(&job)?, work)
        };
        let beside_others = {
            let _turn = self.turns.read();
            attempt()
        };
        let entry = match beside_others {
            Err(error) if error.kind() == ErrorKind::Memory => {
                let _turn = self.turns.write();
                system::trim_heap();
                attempt()
            }
            outcome => outcome,
        }?;
        if let Some(mut last) = self.last_progress.try_lock().filter(|it| it.elapsed() > LOOK_EVERY)
        {
            *last = Instant::now();
            self.notes.write_rows(round, self.number, work.monitor.progress().rows, work)?;
        }
        Ok(entry)
    }
}

impl Replica for Follower {
    fn goal(&self) -> u128 {
        self.goal
    }

    fn round(
        &self,
        count: usize,
        job: &(dyn Fn(usize, &Work) -> Result<Parcel> + Sync),
        work: &Work,
    ) -> Result<Vec<Delivery>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        let (mut inbox, running) = (self.inbox.lock(), &AtomicUsize::new(0));
        let (round, stage) = (inbox.round, work.monitor.progress().stage);
        // So that the rows are counted from the start of the round.
        let _stage = work.monitor.enter(stage);
        let serve = |call: Call, index: usize| {
            let mut work = Work { role: None, ..work.clone() };
            work.stops.push(call.stop);
            let (started, bytes) = (Instant::now(), AtomicUsize::new(0));
            let measured = || {
                let parcel = job(index, &work)?;
                bytes.store(parcel.contents.iter().map(|it| it.bytes()).sum(), Ordering::Relaxed);
                Ok(parcel)
            };
            let entry = self.run_job(round, measured, &work);
            let outcome = match &entry {
                Ok(_) => format!("wrote {}", show_bytes(bytes.into_inner() as u64)),
                Err(error) => error.message().into(),
            };
            let (number, seconds) = (index + 1, started.elapsed().as_secs_f64());
            (self.log)(&format!("{stage}, piece {number} of {count}, {seconds:.2} s: {outcome}"));
            running.fetch_sub(1, Ordering::Relaxed);
            let _ = call.reply.send(entry);
        };
        std::thread::scope(|scope| {
            loop {
                // The client withdraws its announcement when the build is over.
                let call = inbox.next(|idle| {
                    running.load(Ordering::Relaxed) > 0
                        || idle < IDLE && self.notes.check_announced(work).is_ok()
                })?;
                match call.job {
                    _ if call.round > round => {
                        inbox.held = Some(call);
                        return Ok::<_, Error>(());
                    }
                    Some(index) if index < count => {
                        running.fetch_add(1, Ordering::Relaxed);
                        (thread().spawn_scoped(scope, move || serve(call, index)))
                            .map_err(|cause| Error::io("start a thread", cause))?;
                    }
                    Some(_) => {
                        _ = call.reply.send(Err(Error::internal("no such job in this round")))
                    }
                    None => {
                        let next = Next::Round(Round { jobs: count, stage: stage.into() });
                        let written = self.notes.write_next(round, &next, work);
                        let _ = call.reply.send(written.map(|()| Vec::new()));
                    }
                }
            }
        })?;
        inbox.round += 1;
        self.notes.journal(round, count, work)
    }

    fn finish(&self, head: Vec<u8>, work: &Work) -> Result<()> {
        let mut inbox = self.inbox.lock();
        let call = inbox.next(|_| false)?;
        let written = match (call.job, call.round == inbox.round) {
            (None, true) => self.notes.write_next(call.round, &Next::Done(head), work),
            _ => Err(Error::internal("a round was asked for after the last")),
        };
        let _ = call.reply.send(written.map(|()| Vec::new()));
        Ok(())
    }
}
