//! A build whose first rows are read while it runs.

use std::sync::Arc;

use parking_lot::Mutex;

use super::growing::ProgressiveBuild;
use super::{Build, BuiltSnapshot};
use crate::error::Result;
use crate::memory::Kind;
use crate::plan::Fingerprint;
use crate::rows::Target;
use crate::snapshot::{GrowingSnapshot, PartitionKeys, Snapshot};
use crate::task::TaskContext;
use crate::warning::Warning;

impl Build {
    /// Runs what must come before the query's last stage, and none of that.
    pub fn start_progressive(&self, context: &TaskContext) -> Result<Arc<ProgressiveBuild>> {
        match &mut *context.cancel.lock(&self.progressive)? {
            Some(started) => Ok(Arc::clone(started)),
            empty => Ok(Arc::clone(empty.insert(Arc::new(self.new_progressive(context)?)))),
        }
    }

    fn new_progressive(&self, context: &TaskContext) -> Result<ProgressiveBuild> {
        let (plan, seed, shards) = (&self.plan, self.settings.seed, self.shard_cache(context)?);
        let started = |like: &Snapshot, partitions, rows, shards| ProgressiveBuild {
            growing: GrowingSnapshot::new(like, partitions, seed),
            rows: Mutex::new(rows),
            shards,
            finished: Mutex::default(),
        };
        let driver = &self.local_driver(context);
        if let (Some(cached), Some(own)) = (self.cached(context)?, &shards)
            && own.has_all(&cached.partitions, context)?
        {
            let keys = PartitionKeys::from(cached.partitions.clone());
            return Ok(started(&cached, keys.keys.len(), None, shards.zip(Some(keys))));
        }
        let learns = plan.needs.states().next().filter(|_| plan.needs.saved.is_none());
        if let Some((_, state)) = learns {
            let cure = "fit once with --save-fitted DIR, and then pass --fitted DIR";
            self.warn_of_late_start(
                &format!("{} must first see every row; {cure}", state.label()),
                context,
            );
        } else if let Some(step) = plan.blocking_besides_joins {
            self.warn_of_late_start(&format!("{step} must first be run"), context);
        }
        self.prepare_functions(false, &[], driver)?;
        let rows = self.rows(shards.as_ref(), driver)?;
        if rows.row_wise.is_none()
            && plan.blocking_besides_joins.is_none()
            && plan.blocking.is_some()
        {
            self.warn_of_late_start(
                "a join with no small side to look rows up in must first be run",
                context,
            );
        }
        let like = Snapshot::empty(&plan.stored, plan.arrangement, &rows.widths)?;
        let numbered = |partition| {
            Fingerprint::default().add(plan.key).add("named runs").add(partition).number()
        };
        let with_keys = |shards| {
            let keys = self.keys_of_snapshot(&rows, &shards, context)?;
            let keys =
                keys.unwrap_or_else(|| Vec::from_iter((0..rows.partitions).map(numbered)).into());
            Ok::<_, crate::Error>((shards, keys))
        };
        let shards = shards.map(with_keys).transpose()?;
        Ok(started(&like, rows.partitions, Some(rows), shards))
    }

    /// Builds what is left, or waits for the thread that is at it.
    pub fn finish_progressive(&self, context: &TaskContext) -> Result<BuiltSnapshot> {
        let build = self.start_progressive(context)?;
        let mut finished = context.cancel.lock(&build.finished)?;
        if let Some((snapshot, is_new)) = finished.clone() {
            return Ok(BuiltSnapshot { snapshot, is_new });
        }
        let (rows, driver) = (build.rows.lock().clone(), &self.local_driver(context));
        let shards = build.shards.as_ref().map(|(shards, keys)| (shards, keys));
        let whole = build.growing.finish(rows.as_ref(), shards, self.settings.threads, driver)?;
        let copy = |_: &Target| {
            let mut snapshot = whole.followed_by(&[]);
            snapshot.partitions = shards.map(|(_, keys)| keys.keys.clone()).unwrap_or_default();
            snapshot.cuts = self.cuts();
            Ok(snapshot)
        };
        let (target, shards) = (&Target::Temporary(Kind::Shuffle), shards.map(|it| it.0));
        let (snapshot, _) = self.open_or_build(&self.request(), target, shards, context, &copy)?;
        let (snapshot, is_new) =
            (Arc::new(snapshot), shards.is_none_or(|it| it.counts().built > 0));
        (*finished, *build.rows.lock()) = (Some((Arc::clone(&snapshot), is_new)), None);
        Ok(BuiltSnapshot { snapshot, is_new })
    }

    /// For a plan that has just been made, which has read such a table already.
    pub fn warn_of_survey(&self, context: &TaskContext) {
        for (label, table) in self.plan.tables().filter(|_| self.plan.is_progressive) {
            let bytes = || table.files().iter().map(|file| file.bytes).sum::<u64>();
            if table.is_surveyed() && bytes() > 8 * context.tuning.partition_bytes as u64 {
                let cure =
                    "give every column's type in types, and for a CSV file multiline => false";
                self.warn_of_late_start(
                    &format!("all of {label} is first read for its types; {cure}"),
                    context,
                );
            }
        }
    }

    /// `reason` completes "it cannot start at once, since …".
    pub fn warn_of_late_start(&self, reason: &str, context: &TaskContext) {
        let warning = format_args!("the progressive shuffle cannot start at once, since {reason}");
        context.monitor.warn(Warning::LateStart, warning);
    }
}
