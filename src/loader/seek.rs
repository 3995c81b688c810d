//! Finding one step of an epoch.

use std::ops::ControlFlow;

use super::core::Core;
use super::rounds::Round;
use crate::build::Build;
use crate::epoch::{Place, Segment};
use crate::error::{Error, Result};
use crate::feed::Share;
use crate::spec::Shuffle;
use crate::task::TaskContext;

/// A step of an epoch, as the divisions that the run has had make it.
pub(super) struct FoundStep {
    /// Those of the steps before it that are not of the present division.
    pub earlier: Vec<Segment>,
    /// Its number after them.
    pub own: u64,
    /// The run took it under another division.
    pub is_of_another: bool,
}

impl Core {
    /// `call` is for the error.
    pub fn find_step(&self, call: &str, epoch: u64, step: u64) -> Result<FoundStep> {
        if self.settings.shuffle == Shuffle::Streaming {
            return Err(Error::setting(format!("{call} must find a step's rows, and the streaming shuffle only meets them as it reads"))
                .with_help("use --shuffle progressive, which also starts at once"));
        }
        let place = self.position.lock().place.clone();
        let taken = if place.epoch == epoch { place.taken } else { Vec::new() };
        let (mut earlier, mut own, mut is_of_another) = (Vec::new(), step, false);
        for (index, &segment) in taken.iter().enumerate() {
            let is_present = segment.division == self.division(&earlier);
            if is_present && (own < segment.steps || index + 1 == taken.len()) {
                break;
            }
            let steps = own.min(segment.steps);
            earlier.extend((steps > 0).then_some(Segment { steps, ..segment }));
            own -= steps;
            if steps < segment.steps {
                is_of_another = true;
                break;
            }
        }
        Ok(FoundStep { earlier, own, is_of_another })
    }

    /// Fails if the epoch ends before `step`, where that is known with no snapshot. Otherwise says
    /// whether it is known.
    pub fn check_stated(&self, build: &Build, epoch: u64, step: &FoundStep) -> Result<bool> {
        let steps = self.stated_steps(build, &step.earlier)?;
        steps
            .filter(|&steps| step.own >= steps)
            .map_or(Ok(()), |it| Err(step.past_the_end(epoch, it)))?;
        Ok(steps.is_some())
    }

    /// The share of the round that has `step`.
    pub fn share_of(
        &self,
        build: &Build,
        epoch: u64,
        step: &FoundStep,
        context: &TaskContext,
    ) -> Result<Share> {
        let (mut found, mut end) = (None, 0);
        self.each_round(build, (epoch, &step.earlier), context, &mut |Round { share, .. }| {
            end = share.first_step + share.schedule.steps;
            found = (step.own < end).then_some(share);
            Ok(if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        found.ok_or_else(|| step.past_the_end(epoch, end))
    }

    pub fn seek(&self, step: u64, context: &TaskContext) -> Result<()> {
        let epoch = self.position.lock().place.epoch;
        let (step, build) = (self.find_step("seek", epoch, step)?, self.build_for(epoch, context)?);
        if !self.check_stated(&build, epoch, &step)? {
            self.share_of(&build, epoch, &step, context)?;
        }
        let (FoundStep { earlier: mut taken, own, .. }, mut position) =
            (step, self.position.lock());
        let own = Segment { division: self.division(&taken), steps: own };
        taken.extend((own.steps > 0).then_some(own));
        position.turns.disown();
        (position.place, position.resumed) = (Place { epoch, taken, stream: None }, true);
        Ok(())
    }
}

impl FoundStep {
    /// `steps` follow the earlier segments.
    fn past_the_end(&self, epoch: u64, steps: u64) -> Error {
        let before: u64 = self.earlier.iter().map(|segment| segment.steps).sum();
        let (step, steps) = (before + self.own, before + steps);
        Error::setting(format!(
            "step {step} is past the end of epoch {epoch}, which has {steps} steps"
        ))
        .with_help("steps count from 0 in each epoch; for a later one, name the epoch too")
    }
}
