//! What decides the order of an epoch's rows, and the parts of that which outlast an epoch.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::core::Core;
use super::kept::KeptOrders;
use crate::build::Build;
use crate::epoch::{Division, MOST_ROWS, Segment};
use crate::error::{Error, Result};
use crate::feed::{Gatherer, ViewShare};
use crate::random::mix;
use crate::snapshot::{
    Buckets, EpochRules, PlaceIndex, RowOrder, SkippedRows, Snapshot, ViewPasses, WindowSize,
    has_length,
};
use crate::task::TaskContext;

impl Core {
    pub fn gatherer(&self, build: &Build) -> Arc<Gatherer> {
        Arc::new(Gatherer {
            local_cache: self.local_cache.clone(),
            columns: build.plan.stored.fields().len(),
            packing: build
                .plan
                .packing
                .clone()
                .filter(|_| build.plan.arrangement.packs || self.skips_rows()),
            bytes_read: Arc::clone(&self.counters.snapshot_bytes_read),
        })
    }

    pub fn skips_rows(&self) -> bool {
        self.kept.lock().places.as_ref().is_some_and(|places| !places.sorted.is_empty())
    }

    /// The snapshot of each of the build's parts.
    pub fn snapshots(&self, build: &Build, context: &TaskContext) -> Result<Vec<Arc<Snapshot>>> {
        self.snapshot(build, context)?;
        build.parts().iter().map(|part| Ok(part.snapshot(context)?.0.snapshot)).collect()
    }

    /// The lanes that an epoch of `rows` is read in. An order must be kept, a bucketed batch is of
    /// one window, and a few small windows would be a poor sample for a `LIMIT`.
    pub fn lanes_in_use(&self, build: &Build, division: Division, rows: &Snapshot) -> u64 {
        let (plan, row_bytes) = (&build.plan, rows.bytes() / rows.rows().max(1));
        let least = 2 * self.context.tuning.run_bytes as u64;
        let is_few = plan.ending.limit.is_some_and(|it| it.saturating_mul(row_bytes) < least);
        let is_plain = plan.arrangement.order == RowOrder::Shuffled && plan.bucketed.is_none();
        division.lanes.filter(|_| is_plain && !is_few).unwrap_or(1)
    }

    /// For the rows of the build's part `part`.
    pub fn rules(
        &self,
        build: &Build,
        part: usize,
        epoch: u64,
        lanes: u64,
        context: &TaskContext,
    ) -> Result<EpochRules> {
        let (plan, settings) = (&build.plan, &self.settings);
        let buckets = plan.bucketed.zip(plan.arrangement.size).map(|(output, stored)| {
            let (fixed, multiple) = plan.batcher.outer_padding(output);
            Buckets {
                batch: settings.global_batch.map_or(settings.batch, |rows| rows as usize),
                max_tokens: settings.max_tokens,
                by_number: !has_length(plan.stored.field(stored).data_type()),
                fixed: fixed.map(|length| length as u64),
                multiple: multiple as u64,
            }
        });
        let packing = settings.epoch_packing();
        let split =
            packing.filter(|it| it.0 == crate::epoch::PackMode::Split).map(|it| it.1 as usize);
        // A view's order does not depend on the other views' names.
        let name = plan.views.get(part).map(|view| xxh3_64(view.name.to_lowercase().as_bytes()));
        Ok(EpochRules {
            key: [name.map_or(settings.seed, |name| mix(settings.seed) ^ name), epoch],
            window_size: WindowSize::new(lanes, build.parts().len(), split, &context.tuning),
            buckets,
            packing,
            skipped: self.skipped(build, context)?.get(part).cloned(),
        })
    }

    /// For each of the build's parts, or for none if no row is skipped.
    fn skipped(&self, build: &Build, context: &TaskContext) -> Result<Vec<Arc<SkippedRows>>> {
        let places = self.kept.lock().places.clone();
        let Some(places) = places.filter(|places| !places.sorted.is_empty()) else {
            return Ok(Vec::new());
        };
        if let Some(skipped) = KeptOrders::found(&self.kept.lock().skipped, build.plan.key) {
            return Ok(skipped);
        }
        let (mut all, mut rest, mut first) = (Vec::new(), &places.sorted[..], 0);
        for snapshot in self.snapshots(build, context)? {
            let end = first + PlaceIndex::new(&snapshot.provenance(context)?.partitions).rows();
            let own =
                rest.split_off(..rest.partition_point(|&place| place < end)).unwrap_or_default();
            let own: Vec<_> = own.iter().map(|place| place - first).collect();
            all.push(Arc::new(SkippedRows::new(&snapshot, &own, self.settings.threads, context)?));
            first = end;
        }
        if let Some(place) = rest.first() {
            return Err(Error::setting(format!(
                "skip_rows has the place {place}, and the query has {first} rows"
            ))
            .with_help("give the column \"row\" of a trace of this query; places count from 0"));
        }
        self.kept.lock().skipped = Some((build.plan.key, all.clone()));
        Ok(all)
    }

    /// This rank's part of what `earlier` segments have left of an interleave's `epoch`.
    pub fn view_share(
        &self,
        build: &Build,
        (epoch, earlier): (u64, &[Segment]),
        step: u64,
        context: &TaskContext,
    ) -> Result<ViewShare> {
        let (plan, settings, division) = (&build.plan, &self.settings, self.division(earlier));
        let (first_step, steps) =
            (self.run_step(epoch, earlier), self.wanted_steps(earlier).unwrap_or(0));
        let divisions = self.divisions_at(first_step.saturating_add(step));
        let most = divisions.iter().map(|it| it.1.rows()).max().unwrap_or(1);
        if first_step.saturating_add(steps).saturating_mul(most) >= MOST_ROWS {
            return Err(Error::setting(
                "by the end of this epoch, the interleave would have given over 2^62 rows",
            )
            .with_help("lower steps_per_epoch, or the epoch"));
        }
        let key = (plan.key, division.lanes.unwrap_or(1));
        let known = KeptOrders::found(&self.kept.lock().views, key);
        let views = known.map_or_else(|| self.view_passes(build, key.1, context), Ok)?;
        self.kept.lock().views = Some((key, Arc::clone(&views)));
        let (shares, place) = (plan.shares.clone(), [settings.rank as u64, settings.world as u64]);
        Ok(ViewShare { views, shares, divisions, place, first_step, steps })
    }

    fn view_passes(
        &self,
        build: &Build,
        lanes: u64,
        context: &TaskContext,
    ) -> Result<Arc<[ViewPasses]>> {
        let passes = |(view, snapshot): (usize, Arc<Snapshot>)| {
            let rules = self.rules(build, view, 0, lanes, context)?;
            let passes = ViewPasses::new(
                &build.plan.views[view].name,
                snapshot,
                rules,
                self.settings.threads,
            );
            build.plan.shares.ever_has(view).then(|| passes.length(0, context)).transpose()?;
            Ok(passes)
        };
        self.snapshots(build, context)?.into_iter().enumerate().map(passes).collect()
    }
}
