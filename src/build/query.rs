//! The query's own rows.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::{Build, BuiltSnapshot};
use crate::batch::Cuts;
use crate::error::Result;
use crate::memory::Kind;
use crate::query::{Relation, RowWise};
use crate::rows::Target;
use crate::snapshot::{RowOrder, ShardCache, Snapshot, SnapshotRequest, VERSION};
use crate::source::FileRow;
use crate::task::{Driver, TaskContext};

/// How far a build has come before it asks to be the only one.
enum Begun {
    No,
    Rows(Relation),
    Shards(Snapshot),
}

impl Build {
    /// The snapshot, and whether this call is the first to give it.
    pub fn snapshot(&self, context: &TaskContext) -> Result<(BuiltSnapshot, bool)> {
        match &mut *context.cancel.lock(&self.snapshot)? {
            Some(built) => Ok((built.clone(), false)),
            empty => Ok((empty.insert(self.new_snapshot(context)?).clone(), true)),
        }
    }

    /// It may still be being built.
    pub fn has_snapshot(&self) -> bool {
        self.snapshot.try_lock().is_none_or(|snapshot| snapshot.is_some())
    }

    pub fn is_built(&self) -> bool {
        self.snapshot.try_lock().is_some_and(|snapshot| snapshot.is_some())
    }

    pub(super) fn request(&self) -> SnapshotRequest<'_> {
        let plan = &self.plan;
        let (key, earlier_key) = (self.view().map_or(plan.key, |view| view.key), plan.earlier_key);
        SnapshotRequest {
            key,
            earlier_key,
            spec: &self.spec_name,
            schema: &plan.stored,
            arrangement: plan.arrangement,
        }
    }

    pub(super) fn cached(&self, context: &TaskContext) -> Result<Option<Snapshot>> {
        let Some(cache) = self.settings.cache() else { return Ok(None) };
        let found = cache.open(&self.request(), context)?;
        found.map(|snapshot| cache.settle(context).map(|()| snapshot)).transpose()
    }

    /// Whether the cache has the snapshot, sound or not.
    pub fn is_cached(&self, context: &TaskContext) -> bool {
        let holds = |part: &Self| {
            self.settings.cache().is_some_and(|it| it.holds(VERSION, part.request().key, context))
        };
        self.parts().iter().all(holds) || self.plan.earlier_key.is_some()
    }

    fn new_snapshot(&self, context: &TaskContext) -> Result<BuiltSnapshot> {
        let is_under_way = self.progressive.try_lock().is_none_or(|build| build.is_some());
        // First, so that a cache hit saves the fitted state too. Ranks have no cluster to learn on.
        self.prepare_functions(self.cluster.is_some(), &[], &self.local_driver(context))?;
        if !self.views.is_empty() {
            return self.all_views(context);
        } else if !is_under_way && let Some(snapshot) = self.cached(context)? {
            return Ok(BuiltSnapshot { snapshot: Arc::new(snapshot), is_new: false });
        } else if self.plan.is_progressive {
            return self.finish_progressive(context);
        }

        let (request, shards) = (self.request(), self.shard_cache(context)?);
        let (shards, temporary) = (shards.as_ref(), &Target::Temporary(Kind::Shuffle));
        let mut begun = Begun::No;
        if shards.is_some() && self.cluster.is_none() && self.is_likely_row_wise(context) {
            let driver = &self.local_driver(context);
            let rows = self.rows(shards, driver)?;
            begun = self
                .build_in_shards(&rows, shards, driver)?
                .map_or(Begun::Rows(rows), Begun::Shards);
        }
        let is_in_shards = Cell::new(matches!(begun, Begun::Shards(_)));
        let begun = RefCell::new(begun);
        let build = |target: &Target| {
            let driver = &self.driver(request.key, context)?;
            let mut snapshot = match begun.replace(Begun::No) {
                Begun::Shards(snapshot) => snapshot,
                Begun::Rows(rows) => self.build_whole(rows, target, driver)?,
                Begun::No => {
                    let rows = self.rows(shards, driver)?;
                    let sharded = self.build_in_shards(&rows, shards, driver)?;
                    is_in_shards.set(sharded.is_some());
                    sharded.map_or_else(|| self.build_whole(rows, target, driver), Ok)?
                }
            };
            if self.plan.format == VERSION && snapshot.needs_volumes(driver.tuning()) {
                is_in_shards.set(false);
                snapshot = snapshot.into_volumes(request.key, target, shards, driver)?;
            }
            snapshot.cuts = self.cuts().plus(driver.runner.cuts_elsewhere());
            Ok(snapshot)
        };
        let (snapshot, has_built) =
            self.open_or_build(&request, temporary, shards, context, &build)?;
        let is_new = match shards.filter(|_| is_in_shards.get()) {
            Some(shards) => shards.counts().built > 0,
            None => has_built,
        };
        Ok(BuiltSnapshot { snapshot: Arc::new(snapshot), is_new })
    }

    /// Even those with no share, so that a change of the shares builds nothing.
    fn all_views(&self, context: &TaskContext) -> Result<BuiltSnapshot> {
        let built = self.views.iter().map(|view| Ok(view.snapshot(context)?.0));
        let built = built.collect::<Result<Vec<_>>>()?;
        let views: Vec<_> = built.iter().map(|it| &*it.snapshot).collect();
        let mut all = views[0].followed_by(&views[1..]);
        all.cuts = views.iter().fold(Cuts::default(), |cuts, view| cuts.plus(view.cuts));
        Ok(BuiltSnapshot { snapshot: Arc::new(all), is_new: built.iter().any(|it| it.is_new) })
    }

    /// Whether each rank can start on the query by itself, and repeat little of the others' work.
    fn is_likely_row_wise(&self, context: &TaskContext) -> bool {
        let plan = &self.plan;
        let sizes =
            plan.tables().map(|(_, it)| it.files().iter().map(|file| file.bytes).sum::<u64>());
        let (all, largest) =
            sizes.fold((0, 0), |(all, largest), own| (all + own, own.max(largest)));
        let has_small_sides = all - largest <= context.tuning.part_bytes as u64;
        plan.blocking_besides_joins.is_none()
            && plan.packed_once.is_none()
            && !plan.ending.sorted
            && (plan.blocking.is_none() || has_small_sides && largest > 0)
    }

    fn is_by_file(&self, rows: &Relation) -> bool {
        self.plan.format == VERSION
            && self.plan.arrangement.order != RowOrder::Grouped
            && rows.row_wise.as_ref().is_some_and(RowWise::reads_only_files)
    }

    /// `None` if shards cannot hold `rows`.
    fn build_in_shards(
        &self,
        rows: &Relation,
        shards: Option<&ShardCache>,
        driver: &Driver,
    ) -> Result<Option<Snapshot>> {
        let Some(shards) = shards.filter(|_| self.is_by_file(rows)) else { return Ok(None) };
        let Some(keys) = self.keys_of_snapshot(rows, shards, &driver.context)? else {
            return Ok(None);
        };
        let like = Snapshot::empty(&self.plan.stored, self.plan.arrangement, &rows.widths)?;
        like.build_by_file(rows.clone(), &Target::default(), Some((shards, &keys)), driver)
            .map(Some)
    }

    fn build_whole(&self, rows: Relation, target: &Target, driver: &Driver) -> Result<Snapshot> {
        let like = Snapshot::empty(&self.plan.stored, self.plan.arrangement, &rows.widths)?;
        match self.is_by_file(&rows) {
            true => like.build_by_file(rows, target, None, driver),
            false if self.plan.format == VERSION => like.build_any_size(rows, target, driver),
            false => like.build(rows, target, driver),
        }
    }

    /// Those of the rows that this process has made.
    pub(super) fn cuts(&self) -> Cuts {
        Cuts { is_partial: false, ..self.plan.cuts() }
    }

    /// For an epoch with no snapshot, which runs the relation's partitions itself.
    pub fn unstored_rows(&self, context: &TaskContext) -> Result<Relation> {
        self.run_query(None, false, &self.local_driver(context))
    }

    /// As [`Plan::source_rows`](crate::plan::Plan::source_rows).
    pub fn source_rows(
        &self,
        rows: &[(usize, u64)],
        counts: &[u64],
        context: &TaskContext,
    ) -> Result<Vec<Option<FileRow>>> {
        let (driver, threads) =
            (&self.local_driver(context), &context.threads(self.settings.threads));
        if self.plan.drops_or_adds_rows() {
            self.prepare_functions(false, &self.plan.needs.for_query, driver)?;
        }
        self.plan.source_rows(self.view(), rows, counts, threads, driver)
    }

    pub(super) fn rows(&self, shards: Option<&ShardCache>, driver: &Driver) -> Result<Relation> {
        self.run_query(shards, true, driver)
    }

    fn run_query(
        &self,
        shards: Option<&ShardCache>,
        are_stored: bool,
        driver: &Driver,
    ) -> Result<Relation> {
        self.prepare_functions(false, &self.plan.needs.for_query, driver)?;
        self.plan.run_once(
            self.view(),
            are_stored,
            &|rows| self.reuse(rows, shards, driver),
            driver,
        )
    }
}
