//! Going to where a saved state stopped.

use super::core::{Core, OtherRows, PlanStamp};
use crate::epoch::State;
use crate::error::{Error, Result};
use crate::plan::Pins;
use crate::spec::{Settings, Shuffle};
use crate::task::TaskContext;
use crate::warning::Warning;

impl Core {
    pub fn resume(&self, state: &State, context: &TaskContext) -> Result<()> {
        let mut now = self.state();
        state.check_run(&now)?;
        self.check_lanes_and_shares(state)?;
        let Settings { rank, world, refresh, .. } = self.settings;
        if let (Some((saved_rank, _)), Some(segment)) =
            (state.place.stream, state.place.taken.last())
            && (saved_rank, segment.division.world) != (rank as u64, world as u64)
        {
            let saved_world = segment.division.world;
            return Err(Error::state(format!("the state is of rank {saved_rank} of {saved_world}, and this is rank {rank} of {world}"))
                .with_help("within an epoch of the streaming shuffle, each rank resumes from its own state, on the same world"));
        }

        let mut listing = context.cancel.lock(&self.listing)?;
        let listing = listing.as_mut().ok_or_else(Error::closed)?;
        // Between two epochs, a run that takes in new files has no use for the old ones.
        let takes_new_files = refresh && state.step() == 0;
        let keeps_files = !takes_new_files && !state.origin.has_files_of(&now.origin);
        let keeps_order = state.format != now.format && self.settings.shuffle != Shuffle::Streaming;
        let mut replanned = None;
        if keeps_files || keeps_order {
            let files = if keeps_files { &state.origin } else { &now.origin }.kept_files();
            let build =
                self.replan(listing, Pins { files, format: Some(state.format) }, context)?;
            let planned = PlanStamp::of(&build.plan)?;
            let listed = std::mem::replace(&mut now.origin, planned.origin.clone());
            replanned = Some((build, planned, listed));
        }
        let touched = if takes_new_files { None } else { state.check_against(&now)? };
        if let Some((build, planned, listed)) = replanned {
            for (all, kept) in listed.file_tables().zip(planned.origin.file_tables()) {
                let count = all.files.saturating_sub(kept.files);
                if count > 0 && all.read != kept.read && !refresh {
                    context.monitor.warn(Warning::NewerFiles, format_args!(
                        "the run goes on with the {} files of {} that it began with, and leaves out {count} that \
                         have landed since; refresh = 'epoch' takes them in",
                        kept.files, kept.name
                    ));
                }
            }
            context.monitor.check_warnings()?;
            self.replace_build(build, planned)?;
            listing.announced = None;
        }
        // If it takes new files, it lists them when the epoch starts, as the other ranks do.
        listing.epoch = state.place.epoch.wrapping_sub(takes_new_files.into());
        self.go_to_state(state, touched, takes_new_files, context)
    }

    fn check_lanes_and_shares(&self, state: &State) -> Result<()> {
        let refuse = |what: String, cure: &str| {
            Err(Error::state(format!("the state cannot be resumed: {what}")).with_help(cure))
        };
        let cure = match state.interleave {
            Some(_) => "an interleave keeps its lanes from its first step on, so go on as it began",
            None => "go on as the epoch began, and change it in a state from between two epochs",
        };
        match (state.divisions().next().map(|it| it.lanes), self.settings.global_batch) {
            (Some(None), Some(_)) => {
                return refuse("it has no global_batch, and this run has".into(), cure);
            }
            (Some(Some(_)), None) => {
                return refuse("it has a global_batch, and this run has none".into(), cure);
            }
            (Some(Some(lanes)), Some(rows)) if !rows.is_multiple_of(lanes) => {
                return refuse(
                    format!(
                        "it has {lanes} lanes, and global_batch, {rows}, is no multiple of that"
                    ),
                    cure,
                );
            }
            _ => {}
        }
        match (&state.interleave, &self.position.lock().planned.shares) {
            (Some(then), Some(now)) if now.digest_before(then.steps) != then.shares => refuse(
                format!("the shares of the {} steps that it has taken have changed", then.steps),
                &format!(
                    "keep those as they were, and give the new shares from step {} or later",
                    then.steps
                ),
            ),
            _ => Ok(()),
        }
    }

    /// `touched` is the error to raise if the rows are not those of the state.
    fn go_to_state(
        &self,
        state: &State,
        touched: Option<Error>,
        takes_new_files: bool,
        context: &TaskContext,
    ) -> Result<()> {
        let (build, mut position) = (self.build()?, self.position.lock());
        let may_be_reordered = state.is_of_version_1() && build.plan.blocking.is_some();
        let is_corrected = state.revision < position.planned.revision;
        position.must_compare_rows = touched.is_some();
        // Within an epoch, other rows would be lost or repeated, even if no file has changed.
        position.if_rows_differ =
            touched.map(OtherRows::Refuse).or((state.step() > 0).then(|| {
                let error =
                    Error::state("the state cannot be resumed: the query now gives other rows");
                let help =
                    "if it calls now() or a function of your own, keep its rows with --cache";
                match (may_be_reordered, is_corrected) {
                    (true, _) => OtherRows::StartAgain,
                    (false, true) => OtherRows::Warn,
                    (false, false) => OtherRows::Refuse(error.with_help(help)),
                }
            }));
        position.turns.disown();
        if let Some(interleave) = &state.interleave {
            self.divisions.lock().clone_from(&interleave.divisions);
            self.go_on_from(self.run_step(state.place.epoch, &state.place.taken));
        }
        (position.place, position.resumed) = (state.place.clone(), true);
        position.rows = state.rows.clone().filter(|_| !takes_new_files);
        // Where the epoch starts must be settled before anyone asks.
        if matches!(position.if_rows_differ, Some(OtherRows::StartAgain)) {
            if state.rows.is_some() {
                drop(position);
                return self.snapshot(&build, context).map(drop);
            } else if is_corrected {
                self.start_again(&mut position);
            }
        }
        context.monitor.check_warnings()
    }
}
