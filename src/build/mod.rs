//! Runs the once-only half of a plan as stages: first what its functions learn and load, then the
//! query, into the snapshot.

mod fit;
mod growing;
mod progressive;
mod query;
mod reuse;
mod tables;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::error::Result;
use crate::plan::{Plan, View};
use crate::rows::Target;
use crate::snapshot::{ShardCache, ShardCounts, Snapshot, SnapshotRequest};
use crate::spec::Settings;
use crate::task::{Driver, LocalRunner, Runner, TaskContext};
use growing::ProgressiveBuild;
#[cfg(feature = "cluster")]
pub(crate) use tables::FUNCTION_TABLES;
pub(crate) use tables::FunctionTables;

/// Other machines that can run a build's stages.
pub(crate) trait Cluster: Send + Sync {
    /// For the stages of the snapshot `key`, whose rows go to the cache under that key.
    fn runner(&self, plan: &Arc<Plan>, key: u128, context: &TaskContext)
    -> Result<Arc<dyn Runner>>;
}

pub(crate) struct Build {
    pub plan: Arc<Plan>,
    /// For an interleave, the build of each view. They share all that their functions need.
    views: Vec<Self>,
    /// Which of those this is.
    view: Option<usize>,
    settings: Settings,
    spec_name: String,
    local: Arc<LocalRunner>,
    cluster: Option<Arc<dyn Cluster>>,
    tables: Arc<FunctionTables>,
    /// Where the fitted state is still to be saved. Whoever learns or loads holds this lock.
    save_to: Arc<Mutex<Option<PathBuf>>>,
    /// A hash of the folder that `save_fitted` wrote, once it has.
    saved_digest: Arc<OnceLock<String>>,
    /// Locked for as long as it takes to build.
    snapshot: Mutex<Option<BuiltSnapshot>>,
    progressive: Mutex<Option<Arc<ProgressiveBuild>>>,
    shard_counts: Arc<Mutex<ShardCounts>>,
}

#[derive(Clone)]
pub(crate) struct BuiltSnapshot {
    pub snapshot: Arc<Snapshot>,
    /// This process has made some of its rows, and not found them all in the cache.
    pub is_new: bool,
}

impl Build {
    pub fn new(
        plan: Plan,
        settings: &Settings,
        spec_name: &str,
        cluster: Option<Box<dyn Cluster>>,
    ) -> Self {
        let (plan, cluster) = (Arc::new(plan), cluster.map(Arc::from));
        let (tables, local) =
            (FunctionTables::new(&plan, settings.threads), LocalRunner::new(settings.threads));
        let save_to = Arc::new(Mutex::new(settings.save_fitted.clone()));
        let (saved_digest, shard_counts) = (Arc::default(), Arc::default());
        let build = |view: Option<usize>, views| Self {
            plan: Arc::clone(&plan),
            views,
            view,
            settings: settings.clone(),
            spec_name: match view {
                Some(view) => format!("{spec_name} ({})", plan.views[view].name),
                None => spec_name.into(),
            },
            local: Arc::clone(&local),
            cluster: cluster.clone(),
            tables: Arc::clone(&tables),
            save_to: Arc::clone(&save_to),
            saved_digest: Arc::clone(&saved_digest),
            snapshot: Mutex::default(),
            progressive: Mutex::default(),
            shard_counts: Arc::clone(&shard_counts),
        };
        build(None, (0..plan.views.len()).map(|view| build(Some(view), Vec::new())).collect())
    }

    /// The builds whose snapshots an epoch reads: one for each view of an interleave, or else this.
    pub fn parts(&self) -> &[Self] {
        if self.views.is_empty() { std::slice::from_ref(self) } else { &self.views }
    }

    fn view(&self) -> Option<&View> {
        Some(&self.plan.views[self.view?])
    }

    /// What a run that loads the fitted state that this one has saved will know it by.
    pub fn saved_digest(&self) -> Option<String> {
        self.saved_digest.get().cloned()
    }

    fn local_driver(&self, context: &TaskContext) -> Driver {
        Driver::new(Arc::clone(&self.local) as _, context)
    }

    /// For the stages of the snapshot `key`.
    fn driver(&self, key: u128, context: &TaskContext) -> Result<Driver> {
        match &self.cluster {
            Some(cluster) => Ok(Driver::new(cluster.runner(&self.plan, key, context)?, context)),
            None => Ok(self.local_driver(context)),
        }
    }

    /// The shards that this process has built, and those that it has found.
    pub fn shard_counts(&self) -> [u64; 2] {
        let ShardCounts { built, reused, .. } = *self.shard_counts.lock();
        [built, reused]
    }

    fn shard_cache(&self, context: &TaskContext) -> Result<Option<ShardCache>> {
        let open =
            |cache| ShardCache::new(&cache, self.settings.threads, self.cluster.is_some(), context);
        self.settings.cache().map(open).transpose()
    }

    /// Opens the snapshot that `request` describes, or has `build` make it, with what it keeps in
    /// `shards`. With no cache, it goes to `target`.
    fn open_or_build(
        &self,
        request: &SnapshotRequest,
        target: &Target,
        shards: Option<&ShardCache>,
        context: &TaskContext,
        build: &dyn Fn(&Target) -> Result<Snapshot>,
    ) -> Result<(Snapshot, bool)> {
        let Some(cache) = self.settings.cache() else { return Ok((build(target)?, true)) };
        let opened = cache.open_or_build(request, context, &|target| {
            let mut snapshot = build(target)?;
            if let Some(shards) = shards {
                // The list would grow with a large one, whose first shards are so evicted sooner.
                snapshot.made_from =
                    if snapshot.is_large() { Default::default() } else { shards.keys() };
                snapshot.cuts = snapshot.cuts.plus(shards.counts().reused_cuts);
            }
            Ok(snapshot)
        })?;
        if let Some(shards) = shards {
            let (mut all, own) = (self.shard_counts.lock(), shards.counts());
            (all.built, all.reused) = (all.built + own.built, all.reused + own.reused);
            shards.release();
        }
        cache.settle(context).map(|()| opened)
    }
}
