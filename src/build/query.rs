//! The query's own rows.

use super::Build;
use crate::batch::Cuts;
use crate::error::Result;
use crate::memory::Kind;
use crate::query::Relation;
use crate::snapshot::{Arrangement, Snapshot, SnapshotRequest};
use crate::source::Partitioning;
use crate::spec::Shuffle;
use crate::task::{Driver, TaskContext};
use crate::tuning::Tuning;

impl Build {
    /// Also says whether it was built now, and not found in the cache.
    pub fn snapshot(&self, context: &TaskContext) -> Result<(Snapshot, bool)> {
        // First, so that a cache hit saves the fitted state too. Ranks have no cluster to learn on.
        self.prepare_functions(self.cluster.is_some(), &[], &self.local_driver(context))?;
        let plan = &self.plan;
        let arrangement = match (plan.bucket, plan.ending.shuffled, plan.ending.sorted) {
            (Some((_, stored)), ..) => Arrangement::Bucketed(stored),
            (None, false, _) => Arrangement::Ordered,
            (None, true, false) => Arrangement::Shuffled,
            (None, true, true) => Arrangement::Grouped,
        };
        let request = SnapshotRequest {
            key: plan.key,
            spec: &self.spec_name,
            schema: &plan.stored,
            arrangement,
        };
        let cuts = || Cuts { is_partial: false, ..plan.cuts() };
        self.open_or_build(&request, Kind::Shuffle, context, &|driver| self.rows(driver), &cuts)
    }

    /// For an epoch with no snapshot, which runs the relation's partitions itself.
    pub fn unstored_rows(&self, context: &TaskContext) -> Result<Relation> {
        self.rows(&self.local_driver(context))
    }

    fn rows(&self, driver: &Driver) -> Result<Relation> {
        let Tuning { run_bytes, partition_bytes, .. } = *driver.tuning();
        let partitioning = match self.settings.shuffle {
            Shuffle::Streaming => Partitioning::Slices { decoded_bytes: (run_bytes / 16).max(1) },
            Shuffle::Global => Partitioning::Whole { stored_bytes: partition_bytes },
        };
        self.prepare_functions(false, &self.plan.needs.for_query, driver)?;
        self.plan.run_once(partitioning, driver)
    }
}
