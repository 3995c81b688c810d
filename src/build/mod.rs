//! Runs the once-only half of a plan as stages: first what its functions learn and load, then the
//! query, into the snapshot.

mod fit;
mod query;
mod tables;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::batch::Cuts;
use crate::error::Result;
use crate::memory::Kind;
use crate::plan::Plan;
use crate::query::Relation;
use crate::rows::Target;
use crate::snapshot::{Snapshot, SnapshotRequest, cache};
use crate::spec::Settings;
use crate::task::{Driver, LocalRunner, Runner, TaskContext};
pub(crate) use tables::{FUNCTION_TABLES, FunctionTables};

/// Other machines that can run a build's stages.
pub(crate) trait Cluster: Send + Sync {
    /// For the stages of the snapshot `key`, whose rows go to the cache under that key.
    fn runner(&self, plan: &Arc<Plan>, key: u128, context: &TaskContext)
    -> Result<Arc<dyn Runner>>;
}

pub(crate) struct Build {
    pub plan: Arc<Plan>,
    settings: Settings,
    spec_name: String,
    local: Arc<LocalRunner>,
    cluster: Option<Box<dyn Cluster>>,
    tables: Arc<FunctionTables>,
    /// Where the fitted state is still to be saved. Whoever learns or loads holds this lock.
    save_to: Mutex<Option<PathBuf>>,
    /// A hash of the folder that `save_fitted` wrote, once it has.
    saved_digest: OnceLock<String>,
}

impl Build {
    pub fn new(
        plan: Plan,
        settings: &Settings,
        spec_name: &str,
        cluster: Option<Box<dyn Cluster>>,
    ) -> Self {
        let plan = Arc::new(plan);
        Self {
            tables: FunctionTables::new(&plan, settings.threads),
            plan,
            settings: settings.clone(),
            spec_name: spec_name.into(),
            local: LocalRunner::new(settings.threads),
            cluster,
            save_to: Mutex::new(settings.save_fitted.clone()),
            saved_digest: OnceLock::new(),
        }
    }

    /// What a run that loads the fitted state that this one has saved will know it by.
    pub fn saved_digest(&self) -> Option<String> {
        self.saved_digest.get().cloned()
    }

    fn local_driver(&self, context: &TaskContext) -> Driver {
        Driver::new(Arc::clone(&self.local) as _, context)
    }

    /// Opens the snapshot that `request` describes, or builds it from `rows`. Says whether it
    /// built.
    fn open_or_build(
        &self,
        request: &SnapshotRequest,
        kind: Kind,
        context: &TaskContext,
        rows: &dyn Fn(&Driver) -> Result<Relation>,
        cuts: &dyn Fn() -> Cuts,
    ) -> Result<(Snapshot, bool)> {
        let build = |target: &Target| {
            let driver = match &self.cluster {
                Some(cluster) => {
                    Driver::new(cluster.runner(&self.plan, request.key, context)?, context)
                }
                None => self.local_driver(context),
            };
            let mut snapshot = Snapshot::build(
                rows(&driver)?,
                request.schema,
                request.arrangement,
                target,
                &driver,
            )?;
            snapshot.cuts = cuts();
            Ok(snapshot)
        };
        match &self.settings.cache {
            Some(dir) => cache::open_or_build(dir, request, context, &build),
            None => Ok((build(&Target::Temporary(kind))?, true)),
        }
    }
}
