//! An epoch as a series of rounds, each of which the ranks share.
//!
//! Under the global shuffle there is one. The first epoch of the progressive shuffle has one for
//! each time that the snapshot grows, and `steps_per_epoch` adds more if the rows run out. Rows
//! that fill no step of a round go on to the next.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::core::Core;
use crate::build::Build;
use crate::epoch::{Batching, Cursor, Division, Last, Schedule, Segment};
use crate::error::{Error, Result};
use crate::feed::Share;
use crate::snapshot::{EpochOrder, RowOrder, Snapshot};
use crate::spec::Shuffle;
use crate::task::{TaskContext, guarded, thread};
use crate::warning::Warning;

/// `steps_per_epoch` may take the rows at most so many times.
const MOST_LAPS: usize = 64;

/// Gives the rows of the rounds up to the one with that number, and whether those are all the rows.
type RoundSource<'a> = &'a dyn Fn(usize) -> Result<(Arc<Snapshot>, bool)>;

pub(super) struct Round<'a> {
    pub share: Share,
    pub is_last: bool,
    /// Waits for a build that is running in the background, and says whether there was one.
    pub relieve: &'a dyn Fn() -> Result<bool>,
}

impl Core {
    /// Gives `take` this rank's share of each round that `earlier` segments have left of `epoch`.
    pub fn each_round(
        &self,
        build: &Build,
        (epoch, earlier): (u64, &[Segment]),
        context: &TaskContext,
        take: &mut dyn FnMut(Round) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut deal = |source: RoundSource, relieve: &dyn Fn() -> Result<bool>| {
            let take = &mut |share, is_last| take(Round { share, is_last, relieve });
            self.deal(build, (epoch, earlier), source, context, take)
        };
        if !build.plan.is_progressive || epoch > 0 {
            self.warn_of_waiting(build, epoch, context);
            let whole = self.snapshot(build, context)?;
            return deal(&|_| Ok((Arc::clone(&whole), true)), &|| Ok(false));
        }
        let finish = |context: &TaskContext| {
            build.finish_progressive(context)?;
            self.snapshot(build, context).map(drop)
        };
        let growing = &build.start_progressive(context)?.growing;
        if self.skips_rows() && !build.is_built() && !build.is_cached(context) {
            build.warn_of_late_start("the places of skip_rows count through all rows", context);
        }
        if self.position.lock().must_compare_rows || self.skips_rows() {
            finish(context)?;
        }
        let behind = TaskContext { monitor: context.monitor.in_background(), ..context.child() };
        std::thread::scope(|scope| {
            // If it fails or does not start, this thread builds the rest when it needs it, with the
            // memory to itself, and so meets any error that lasts.
            let builder = thread().spawn_scoped(scope, || guarded(|| finish(&behind)));
            let is_building = || builder.as_ref().is_ok_and(|builder| !builder.is_finished());
            let source = |round: usize| {
                let mut stage = None;
                let (rows, is_all) = growing.rounds(round, &mut || {
                    stage.get_or_insert_with(|| context.monitor.enter("building the next rows"));
                    if is_building() { context.cancel.check() } else { finish(context) }
                })?;
                is_all.then(|| finish(context)).transpose()?;
                Ok((Arc::new(rows), is_all))
            };
            let relieve =
                || is_building().then(|| finish(context)).transpose().map(|it| it.is_some());
            let outcome = guarded(|| deal(&source, &relieve));
            behind.cancel.cancel();
            outcome
        })
    }

    pub fn warn_of_waiting(&self, build: &Build, epoch: u64, context: &TaskContext) {
        if let Some(reason) = &build.plan.waits_for_all
            && self.settings.shuffle == Shuffle::Progressive
            && (epoch == 0 && !build.has_snapshot() && !build.is_cached(context))
        {
            build.warn_of_late_start(
                &format!("the query must first be stored whole: {reason}"),
                context,
            );
        }
    }

    fn deal(
        &self,
        build: &Build,
        (epoch, earlier): (u64, &[Segment]),
        source: RoundSource,
        context: &TaskContext,
        take: &mut dyn FnMut(Share, bool) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (plan, settings) = (&build.plan, &self.settings);
        let division = self.division(earlier);
        let wanted = self.wanted_steps(earlier);
        let limit = plan.ending.limit.map_or(u64::MAX, |it| it.saturating_add(plan.ending.offset));
        let mut earlier: VecDeque<_> = earlier.iter().copied().collect();
        let (mut left, mut end, mut first_step) = (Vec::new(), plan.ending.offset, 0);
        // All the rows so far, once there are no new ones, and how often they have been repeated.
        let (mut all, mut laps): (Option<Arc<Snapshot>>, _) = (None, 0);
        'rounds: for round in 0.. {
            let (rows, is_all) = match all.take() {
                None => source(round)?,
                Some(before) => {
                    laps += 1;
                    (self.with_lap(&before, laps, build, context)?, true)
                }
            };
            all = is_all.then(|| Arc::clone(&rows));
            let lanes = self.lanes_in_use(build, division, &rows);
            let rules = self.rules(build, 0, epoch, lanes, context)?;
            let order = Arc::new(EpochOrder::new(&rows, rules, settings.threads, context)?);
            let ends = order.batch_ends(context)?;
            let in_turn = rows.arrangement.order != RowOrder::Shuffled;
            let is_final = is_all && wanted.is_none();
            let schedule = |left, division: Division, ranks: usize| {
                let last = if is_final { division.last } else { Last::Drop };
                let batching =
                    Batching { in_turn, ends: ends.as_deref(), lanes, ranks: ranks as u64 };
                Schedule::new(left, Division { last, ..division }, batching)
            };
            let start = std::mem::replace(&mut end, limit.min(order.total(is_final)));
            left.push(start.min(end)..end);
            while let Some(segment) = earlier.front_mut() {
                let taken = schedule(left, segment.division, 1)?;
                left = taken.left_after(segment.steps);
                if segment.steps > taken.steps && !is_final {
                    segment.steps -= taken.steps;
                    continue 'rounds;
                }
                earlier.pop_front();
            }
            let mut schedule = schedule(left, division, settings.world)?;
            left = schedule.left_after(schedule.steps);
            let is_last = is_final || wanted.is_some_and(|it| it <= first_step + schedule.steps);
            if let Some(wanted) = wanted {
                (schedule.steps, schedule.dropped) = (schedule.steps.min(wanted - first_step), 0);
            }
            let (rank, steps) = (settings.rank as u64, schedule.steps);
            let flow = take(Share { schedule, order, rank, first_step }, is_last)?;
            first_step += steps;
            if is_last || flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// `before`, and after it all the rows once more.
    fn with_lap(
        &self,
        before: &Snapshot,
        lap: usize,
        build: &Build,
        context: &TaskContext,
    ) -> Result<Arc<Snapshot>> {
        let whole = self.snapshot(build, context)?;
        if lap >= MOST_LAPS || whole.rows() == 0 {
            let rows = whole.rows();
            return Err(Error::setting(format!("steps_per_epoch would take the query's {rows} rows over {MOST_LAPS} times in an epoch"))
                .with_help("lower it, and run more epochs"));
        }
        context.monitor.warn(
            Warning::RepeatedRows,
            "steps_per_epoch is more than there are rows for, so some rows come twice in an epoch",
        );
        Ok(Arc::new(before.followed_by(&[&whole])))
    }

    /// What `earlier` segments have left of `steps_per_epoch`.
    pub fn wanted_steps(&self, earlier: &[Segment]) -> Option<u64> {
        let steps = self.settings.steps_per_epoch?;
        Some(earlier.iter().fold(steps, |left, segment| left.saturating_sub(segment.steps)))
    }

    /// The steps that follow `earlier` segments, if that is known with no snapshot.
    pub fn stated_steps(&self, build: &Build, earlier: &[Segment]) -> Result<Option<u64>> {
        if self.settings.shuffle == Shuffle::Streaming {
            return Ok(self.settings.steps_per_epoch);
        }
        let counts = build.plan.is_progressive && self.settings.max_tokens.is_none();
        let (None, Some(rows)) =
            (self.wanted_steps(earlier), build.plan.stated_rows().filter(|_| counts))
        else {
            return Ok(self.wanted_steps(earlier));
        };
        let schedule = |left, division, ranks| {
            Schedule::new(left, division, Batching { in_turn: true, ends: None, lanes: 1, ranks })
        };
        let mut left: Vec<Range<u64>> = std::iter::once(0..rows).collect();
        for segment in earlier {
            left = schedule(left, segment.division, 1)?.left_after(segment.steps);
        }
        Ok(Some(schedule(left, self.division(earlier), self.settings.world as u64)?.steps))
    }

    /// From where `epoch` would start or, unless it `resumes`, from its beginning.
    pub fn steps(&self, epoch: u64, resumes: bool, context: &TaskContext) -> Result<Option<u64>> {
        let build = &self.build_for(epoch, context)?;
        let (earlier, start): (_, Cursor) =
            if resumes { self.start_of(epoch) } else { Default::default() };
        let mut steps = self.stated_steps(build, &earlier)?;
        if steps.is_none() && self.settings.shuffle != Shuffle::Streaming {
            if build.plan.is_progressive
                && epoch == 0
                && !build.is_built()
                && !build.is_cached(context)
            {
                let reason = "the length of an epoch was asked for, and the rows must first be counted; set steps_per_epoch";
                build.warn_of_late_start(reason, context);
            }
            self.each_round(build, (epoch, &earlier), context, &mut |Round { share, .. }| {
                steps = Some(share.first_step + share.schedule.steps);
                Ok(ControlFlow::Continue(()))
            })?;
        }
        Ok(steps.map(|steps| steps.saturating_sub(start.step)))
    }
}
