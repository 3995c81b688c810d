//! Which files an epoch reads, and that all ranks read the same.

use std::sync::Arc;

use super::core::{Core, Listing, PlanStamp};
use crate::build::Build;
use crate::epoch::Origin;
use crate::error::{Error, Result};
use crate::plan::{Fingerprint, Pins};
use crate::snapshot::{CacheDir, Lease, agree_on_files, announce_files};
use crate::task::TaskContext;
use crate::warning::Warning;

const AS_OF: &str = "give every rank the same as_of, a time before the job started";

impl Core {
    /// The build whose rows `epoch` has.
    pub fn build_for(&self, epoch: u64, context: &TaskContext) -> Result<Arc<Build>> {
        let mut listing = context.cancel.lock(&self.listing)?;
        let listing = listing.as_mut().ok_or_else(Error::closed)?;
        // A look at the length of another epoch does not take files in for it.
        let is_current = self.position.lock().place.epoch == epoch;
        if self.settings.refresh && listing.epoch != epoch && is_current {
            self.refresh(listing, epoch, context)?;
            listing.epoch = epoch;
        }
        if listing.announced.is_none() {
            listing.announced = Some(self.announce(context)?);
        }
        self.build()
    }

    pub fn replan(&self, listing: &Listing, pins: Pins, context: &TaskContext) -> Result<Build> {
        let build = (listing.replan)(pins, context)?;
        if build.plan.batcher.tensors() != self.tensors {
            return Err(Error::data(
                "the files that have landed since the run began change its tensors",
            )
            .with_help("name the columns and cast them, or leave those files out with as_of"));
        }
        Ok(build)
    }

    fn refresh(&self, listing: &Listing, epoch: u64, context: &TaskContext) -> Result<()> {
        let format = Some(self.position.lock().planned.format);
        let plan = |files| {
            let build = self.replan(listing, Pins { files, format }, context)?;
            PlanStamp::of(&build.plan).map(|planned| (build, planned))
        };
        let (mut build, mut planned) = plan(Vec::new())?;
        if let Some(cache) = self.settings.cache.as_ref().filter(|_| self.settings.world > 1) {
            // A later run that began with other files has keys of its own.
            let before = self.plan()?.files_digest()?;
            let key = self.job().add(format_args!("{:?}", (epoch, before))).number();
            let dir = CacheDir::open(cache, &context.pool)?.shards();
            let own = serde_json::to_string(&planned.origin).map_err(Error::internal)?;
            let first = agree_on_files(&dir, key, own, &context.cancel)?;
            let first: Origin =
                serde_json::from_str(&first).unwrap_or_else(|_| planned.origin.clone());
            if !first.has_files_of(&planned.origin) {
                drop(build);
                (build, planned) = plan(first.kept_files())?;
                if !first.has_files_of(&planned.origin) {
                    return Err(Error::state(format!(
                        "the files that the first rank listed for epoch {epoch} have changed"
                    ))
                    .with_help(
                        "only add files while a job runs; after a change, empty the cache",
                    ));
                }
                context.monitor.warn(Warning::NewerFiles, format_args!(
                    "epoch {epoch} reads the files that the first rank to reach it listed, and not those that this one did"
                ));
            }
        }
        let is_same = self.position.lock().planned.key == planned.key;
        if is_same { Ok(()) } else { self.replace_build(build, planned) }
    }

    /// What the ranks of one job have in common.
    fn job(&self) -> Fingerprint {
        let (settings, mut job) = (&self.settings, Fingerprint::default());
        let base = std::path::absolute(self.text.base.join(".")).unwrap_or_default();
        let Origin { spec, params, .. } = &self.position.lock().planned.origin;
        job.add(format_args!("{:?}", (spec, params, base, settings.seed, settings.world)));
        job
    }

    /// For several ranks that read files: hashes of their job, and of those files' names and sizes.
    pub fn job_and_files(&self) -> Result<Option<(u128, u64)>> {
        if self.settings.world == 1 {
            return Ok(None);
        }
        Ok(self.plan()?.files_digest()?.map(|files| (self.job().number(), files)))
    }

    /// Fails if a running rank reads other files. It finds those that share the cache or, with no
    /// cache, the machine.
    fn announce(&self, context: &TaskContext) -> Result<Option<Lease>> {
        let Some((job, files)) = self.job_and_files()? else { return Ok(None) };
        let dir = match &self.settings.cache {
            Some(cache) => CacheDir::open(cache, &context.pool)?.shards(),
            None => CacheDir::open(&std::env::temp_dir(), &context.pool)?,
        };
        let rank = self.settings.rank;
        match announce_files(&dir, job, rank, files, &context.cancel) {
            Ok((_, Some(other))) => Err(Error::state(format!(
                "ranks {other} and {rank} see different files, so they would share some rows and miss others"
            ))
            .with_help(AS_OF)),
            // A rank that may not write there goes without.
            announced => Ok(announced.ok().map(|(lease, _)| lease)),
        }
    }
}
