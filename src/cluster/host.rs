//! Starts and ends the replicas of an executor, and passes Ballista's tasks to them.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use parking_lot::{Mutex, RwLock};

use super::notes::Notes;
use super::order::{Order, check_release, release};
use super::replica::{Call, Follower};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::system;
use crate::monitor::Monitor;
use crate::work::{Role, Work, guarded, other_files, thread};

pub(crate) type Log = Arc<dyn Fn(&str) + Send + Sync>;

pub(crate) struct Host {
    /// What messages call this executor.
    name: String,
    work: Work,
    /// Plans an order's spec, and runs its build.
    build: fn(&Order, Work) -> Result<()>,
    log: Log,
    turns: Arc<RwLock<()>>,
    /// By the number of their order, each with the round that it was last sent to.
    replicas: Mutex<HashMap<u64, (usize, Arc<Running>)>>,
}

/// A replica's thread, which ends when this is dropped.
struct Running {
    calls: Option<mpsc::Sender<Call>>,
    thread: Option<JoinHandle<()>>,
    notes: Notes,
    work: Work,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.work.stop();
        self.calls = None;
        self.thread.take().map(JoinHandle::join);
    }
}

impl Host {
    pub fn new(name: String, work: Work, build: fn(&Order, Work) -> Result<()>, log: Log) -> Self {
        Self { name, work, build, log, turns: Arc::default(), replicas: Mutex::default() }
    }

    pub(super) fn check_release(&self, clients: &str) -> Result<()> {
        check_release(clients, &release(&self.work.tuning), &self.name)
    }

    /// Runs a job of `round`, and gives its entry for the journal.
    pub(super) fn run_job(
        &self,
        order: &Order,
        round: usize,
        job: usize,
        stop: &Arc<AtomicBool>,
    ) -> Result<Vec<u8>> {
        self.call(order, round, Some(job), stop)
    }

    /// Records the `entries` of the round before `round`, if there is one, and notes what is next.
    pub(super) fn advance(
        &self,
        order: &Order,
        round: usize,
        entries: Vec<u8>,
        stop: &Arc<AtomicBool>,
    ) -> Result<()> {
        if let Some(finished) = round.checked_sub(1) {
            let notes = self.replicas.lock().get(&order.number).map(|it| it.1.notes.clone());
            (notes.map_or_else(|| Notes::open(order), Ok))
                .and_then(|notes| notes.write_journal(finished, entries, &self.work))
                .map_err(|error| self.blamed(error))?;
        }
        self.call(order, round, None, stop).map(drop)
    }

    fn blamed(&self, error: Error) -> Error {
        error.within(format_args!("on {}", self.name))
    }

    fn call(
        &self,
        order: &Order,
        round: usize,
        job: Option<usize>,
        stop: &Arc<AtomicBool>,
    ) -> Result<Vec<u8>> {
        let mut work = self.work.clone();
        work.stops.push(Arc::clone(stop));
        loop {
            work.check()?;
            let (reply, answer) = mpsc::channel();
            let call = Call { round, job, stop: Arc::clone(stop), reply };
            let replica = self.send(order, call).map_err(|error| self.blamed(error))?;
            let outcome = loop {
                match answer.recv_timeout(std::time::Duration::from_millis(100)) {
                    Err(mpsc::RecvTimeoutError::Timeout) if work.check().is_ok() => {}
                    outcome => break outcome.unwrap_or_else(|_| Err(Error::closed())),
                }
            };
            let Err(error) = outcome else { return outcome };
            let is_ours = |known: &Arc<Running>| Arc::ptr_eq(known, &replica);
            self.replicas.lock().retain(|_, (_, known)| !is_ours(known));
            // Otherwise the replica ended of itself, just before the call.
            if error.kind() != ErrorKind::Closed {
                return Err(self.blamed(error));
            }
        }
    }

    fn send(&self, order: &Order, call: Call) -> Result<Arc<Running>> {
        let mut replicas = self.replicas.lock();
        // A replica cannot go back, so a task that is run again late needs a new one.
        if let Some((round, replica)) =
            replicas.get_mut(&order.number).filter(|it| it.0 <= call.round)
        {
            *round = call.round;
            replica.calls.iter().next().map(|calls| calls.send(call));
            return Ok(Arc::clone(replica));
        }
        // Those of earlier builds may hold much of the memory.
        replicas.retain(|_, (_, replica)| Arc::strong_count(replica) > 1);
        let round = call.round;
        let replica = Arc::new(self.start(order, call)?);
        replicas.insert(order.number, (round, Arc::clone(&replica)));
        Ok(replica)
    }

    fn start(&self, order: &Order, first: Call) -> Result<Running> {
        let (notes, (calls, inbox)) = (Notes::open(order)?, mpsc::channel());
        let _ = calls.send(first);
        let (turns, log) = (Arc::clone(&self.turns), Arc::clone(&self.log));
        let follower = Arc::new(Follower::new(order.key, notes.clone(), inbox, turns, log));
        let work = Work { monitor: Monitor::default(), ..self.work.scope() };
        let (order, build, own_notes, own_work) =
            (order.clone(), self.build, notes.clone(), work.clone());
        let thread = thread().spawn(move || {
            let outcome = guarded(|| {
                own_notes.check_announced(&own_work)?;
                build(
                    &order,
                    Work { role: Some(Role::Executor(Arc::clone(&follower) as _)), ..own_work },
                )
            });
            follower.fail(&outcome.err().unwrap_or_else(other_files));
            system::trim_heap();
        });
        let thread = Some(thread.map_err(|cause| Error::io("start a thread", cause))?);
        Ok(Running { calls: Some(calls), thread, notes, work })
    }
}
