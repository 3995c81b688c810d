//! Learns what the fitted functions need, and has the tables that functions read loaded.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::Build;
use super::tables::{LoadTable, TableContents};
use crate::error::{Error, Result};
use crate::functions::Need;
use crate::functions::fitted::{self, Saved};
use crate::memory::{Kind, system};
use crate::plan::NeedNode;
use crate::query::{Input, Lowering, PreparedPlan, Reuse};
use crate::rows::Target;
use crate::snapshot::cache::{REVISION, revised};
use crate::snapshot::{Arrangement, Snapshot, SnapshotRequest, VERSION};
use crate::source::Partitioning;
use crate::task::{Driver, TaskContext};

impl Build {
    /// Gets this process ready to compute the late columns.
    pub fn prepare_batches(&self, context: &TaskContext) -> Result<()> {
        self.prepare_functions(false, &self.plan.needs.for_batches, &self.local_driver(context))
    }

    /// Loads all that requests need, which `table` stands for.
    pub fn prepare_serving(&self, table: &Input, context: &TaskContext) -> Result<PreparedPlan> {
        let (needs, driver) = (&self.plan.needs, &self.local_driver(context));
        let nodes = [&needs.for_query[..], &needs.for_batches].concat();
        if let Some((_, state)) =
            needs.states().find(|it| needs.saved.is_none() && nodes.contains(&it.0))
        {
            return Err(Error::setting(format!(
                "{} has nothing to learn from in serving",
                state.label()
            ))
            .with_help("train with save_fitted, and pass that folder as fitted"));
        }
        self.prepare_functions(false, &nodes, driver)?;
        self.plan.prepare_serving(table, driver)
    }

    pub fn vocabulary_sizes(&self, context: &TaskContext) -> Result<BTreeMap<String, u64>> {
        self.prepare_functions(true, &[], &self.local_driver(context))?;
        Ok(self
            .plan
            .needs
            .states()
            .filter_map(|(_, state)| Some((state.name.clone(), state.size()?)))
            .collect())
    }

    /// Makes the needs `nodes` ready wherever `driver` runs tasks. It also saves the fitted state,
    /// if that is still to be done.
    pub(super) fn prepare_functions(
        &self,
        learns_all: bool,
        nodes: &[usize],
        driver: &Driver,
    ) -> Result<()> {
        let context = &driver.context;
        let mut save_to = context.cancel.lock(&self.save_to)?;
        if learns_all || save_to.is_some() {
            self.plan.needs.states().try_for_each(|(node, _)| self.learn(node, context))?;
        }
        if let Some(dir) = &*save_to {
            self.save(dir, context)?;
            *save_to = None;
        }
        self.broadcast(nodes, driver)
    }

    fn save(&self, dir: &Path, context: &TaskContext) -> Result<()> {
        let needs = &self.plan.needs;
        let states: Vec<_> = needs.states().map(|(_, state)| Arc::clone(state)).collect();
        let revision = needs.saved.as_ref().map_or(REVISION, |saved| saved.revision);
        fitted::save(dir, &states, &needs.trained_on, revision, needs.grows, context)?;
        let _ = self.saved_digest.set(needs.digest_in(&Saved::open(dir, &context.pool)?)?);
        Ok(())
    }

    fn broadcast(&self, nodes: &[usize], driver: &Driver) -> Result<()> {
        let (all, Driver { runner, context }) = (&self.plan.needs.nodes, driver);
        let mut nodes: Vec<_> =
            nodes.iter().copied().filter(|&node| !runner.has_broadcast(node)).collect();
        nodes.iter().try_for_each(|&node| self.learn(node, context))?;
        // Tokenizers must be in memory whole, and what a small vocabulary leaves goes to the rest.
        nodes.sort_by_key(|&node| match &all[node].need {
            Need::Loaded(table) => table.view().map(|_| u64::MAX),
            Need::Fitted(state) => Some(state.size().unwrap_or(0)),
        });
        for node in nodes {
            // An earlier one's view may have called it.
            if runner.has_broadcast(node) {
                continue;
            }
            let contents = match (&all[node].need, &all[node].view) {
                (Need::Fitted(state), _) => TableContents::Learned(state.learned()?.clone()),
                (Need::Loaded(_), Some(view)) => {
                    self.broadcast(&all[node].after, driver)?;
                    TableContents::Rows(Some(self.lowering(driver, &Ok).relation(view)?))
                }
                (Need::Loaded(_), None) => TableContents::Rows(None),
            };
            runner.broadcast(
                node,
                &LoadTable { tables: Arc::clone(&self.tables), node, contents },
                context,
            )?;
            system::trim_heap();
        }
        Ok(())
    }

    fn lowering<'a>(&'a self, driver: &'a Driver, reuse: Reuse<'a>) -> Lowering<'a> {
        let partitioning = Partitioning::Whole { stored_bytes: driver.tuning().partition_bytes };
        Lowering::new(&self.plan.compiler, driver, partitioning, reuse)
    }

    /// If `node` is a state, has it learn, along with the others of its level.
    fn learn(&self, node: usize, context: &TaskContext) -> Result<()> {
        let needs = &self.plan.needs;
        let NeedNode { need: Need::Fitted(state), level, .. } = &needs.nodes[node] else {
            return Ok(());
        };
        if state.has_learned() {
            return Ok(());
        }
        let _stage = context.monitor.enter("fitting");
        if let Some(saved) = needs.saved.as_ref().filter(|_| !needs.learns(state)) {
            return saved.load(state, context).map(|learned| state.set_learned(learned));
        }
        let mut alike: Vec<_> = needs
            .states()
            .filter(|(other, own)| needs.nodes[*other].level == *level && needs.learns(own))
            .collect();
        for (_, state) in &alike {
            if let Some(saved) = needs.grown_from(state) {
                state.set_earlier(saved.load(state, context)?);
            }
        }
        alike.sort_by_key(|(_, state)| &state.name);
        let (nodes, states): (Vec<_>, Vec<_>) =
            alike.into_iter().map(|(node, state)| (node, Arc::clone(state))).unzip();
        let shards = self.shard_cache(context)?;
        let rows = |driver: &Driver| {
            let reuse = |rows| self.reuse(rows, shards.as_ref(), driver);
            let after: Vec<_> =
                nodes.iter().flat_map(|&node| needs.nodes[node].after.clone()).collect();
            self.broadcast(&after, driver)?;
            let mut passes = Vec::new();
            for pass in needs.passes.iter().filter(|pass| pass.level == *level) {
                let owners = pass
                    .states
                    .iter()
                    .filter_map(|state| nodes.iter().position(|node| node == state));
                let rows = reuse(self.lowering(driver, &reuse).relation(&pass.plan)?)?;
                passes.push((rows, owners.collect()));
            }
            let group = |counts| self.lowering(driver, &Ok).over(&needs.summing, counts);
            let observed = fitted::observe(&states, passes);
            let counts = fitted::sum_counts(&states, observed, group, driver)?;
            fitted::reduce_states(&states, counts, driver)
        };
        // In a cache, what was learned is a small snapshot of its own.
        let key = format!("fitted {} {:?}", needs.identity(&nodes), context.tuning.order_key());
        let key = xxh3_128(key.as_bytes());
        let cache = self.settings.cache().filter(|it| !it.holds(VERSION, revised(key), context));
        let request = SnapshotRequest {
            key: revised(key),
            earlier_key: cache.and_then(|cache| Some(cache.find_earlier(key, key, context)?.0)),
            spec: &format!("{} (fitted)", self.spec_name),
            schema: &fitted::learned_schema(),
            arrangement: Arrangement::ORDERED,
        };
        let build = |target: &Target| {
            let driver = &self.driver(request.key, context)?;
            let rows = rows(driver)?;
            Snapshot::empty(request.schema, request.arrangement, &rows.widths)?
                .build(rows, target, driver)
        };
        let target = &Target::Temporary(Kind::Query);
        let (learned, _) =
            self.open_or_build(&request, target, shards.as_ref(), context, &build)?;
        fitted::adopt(&states, &Arc::new(learned), context)
    }
}
