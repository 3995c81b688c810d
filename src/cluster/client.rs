//! Submits the rounds of a build, one after another. It handles no rows.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::notes::{Next, Notes};
use super::scheduler::Connection;
use super::{Order, Recipe, reach, release, tasks};
use crate::error::{Error, Result};
use crate::snapshot::Depot;
use crate::work::{Client, Work};

/// Executors may be starting along with the client.
const EXECUTOR_TIME: Duration = Duration::from_secs(10);
const PROGRESS_EVERY: Duration = Duration::from_secs(1);
const PLANNING: &str = "planning on the cluster";
/// Progress names its stage by a constant, so an executor's word for it is looked up.
const STAGES: [&str; 10] = [
    "running the query",
    "aggregating",
    "computing windows",
    "fitting",
    "joining",
    "shuffling",
    "shuffling again",
    "sorting",
    "storing a table",
    "storing rows",
];

pub(crate) struct ClusterClient {
    pub address: String,
    pub recipe: Recipe,
}

impl Client for ClusterClient {
    fn build(&self, key: u128, work: &Work) -> Result<Vec<u8>> {
        let order = Order { recipe: self.recipe.clone(), key, number: Depot::random_number() };
        let scheduler = Connection::open(self.wait_for_an_executor(work)?, order.number)?;
        let notes = Notes::open(&order)?;
        notes.announce(work)?;
        let head = self.run_rounds(&order, &scheduler, &notes, work);
        notes.withdraw();
        head
    }
}

impl ClusterClient {
    fn run_rounds(
        &self,
        order: &Order,
        scheduler: &Connection,
        notes: &Notes,
        work: &Work,
    ) -> Result<Vec<u8>> {
        let (mut round, mut jobs, mut stage) = (0, 0, PLANNING);
        loop {
            let _stage = work.monitor.enter(stage);
            let job =
                scheduler.submit(tasks::plan(order, &release(&work.tuning), round, jobs)?, work)?;
            let rows = || notes.rows(round.saturating_sub(1), work);
            self.wait(scheduler, &job, rows, work).inspect_err(|_| scheduler.cancel(&job))?;
            match notes.next(round, work)? {
                Next::Done(head) => return Ok(head),
                Next::Round(next) => {
                    stage = STAGES.into_iter().find(|&it| it == next.stage).unwrap_or(STAGES[0]);
                    (round, jobs) = (round + 1, next.jobs);
                }
            }
        }
    }

    fn wait_for_an_executor(&self, work: &Work) -> Result<SocketAddr> {
        let (started, mut stage) = (Instant::now(), None);
        loop {
            if let (address, true) = reach(&self.address)? {
                return Ok(address);
            }
            if started.elapsed() > EXECUTOR_TIME {
                let address = &self.address;
                return Err(Error::io(
                    format_args!("use the cluster at {address}"),
                    "it has no executor",
                )
                .with_help(format!(
                    "start one with loader cluster executor --scheduler {address}"
                )));
            }
            stage.get_or_insert_with(|| {
                work.monitor.enter("waiting for an executor to join the cluster")
            });
            work.check()?;
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn wait(
        &self,
        scheduler: &Connection,
        job: &str,
        rows: impl Fn() -> Result<u64>,
        work: &Work,
    ) -> Result<()> {
        let (started, mut looked) = (Instant::now(), Instant::now());
        while !scheduler.is_done(job, work)? {
            work.check()?;
            if looked.elapsed() > PROGRESS_EVERY {
                work.monitor
                    .add_rows(rows()?.saturating_sub(work.monitor.progress().rows) as usize);
                // A job that is submitted as the last executor goes would wait for ever.
                self.wait_for_an_executor(work)?;
                looked = Instant::now();
            }
            let pause = started.elapsed() / 20;
            std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(100)));
        }
        Ok(())
    }
}
