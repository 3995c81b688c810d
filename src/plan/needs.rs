//! What a plan's functions must learn or load before they run, and the order in which they do.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection};
use parking_lot::Mutex;

use super::catalog::Catalog;
use super::identity;
use super::inspect::{inspect, visit_exprs, visit_steps};
use super::lineage::Tracer;
use crate::error::{Error, Result};
use crate::functions::fitted::{self, Saved, State};
use crate::functions::{Call, Need, Room};
use crate::memory::{Kind, system};
use crate::monitor::Monitor;
use crate::query::{Lowering, Relation};
use crate::rows::Target;
use crate::snapshot::cache::{self, REVISION};
use crate::snapshot::{Arrangement, Snapshot};
use crate::source::Cut;
use crate::spec::{Settings, Shuffle};
use crate::warning::Warning;
use crate::work::Work;

/// What is about to be done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Query,
    Batches,
    /// Only the states must have learned.
    Sizes,
    /// Nothing but what `save_fitted` asks for.
    Saving,
}

struct Node {
    need: Need,
    /// For a state that learns: the rows that reach each of its calls, and the call's argument.
    sources: Vec<(LogicalPlan, Expr)>,
    /// For a table, its optimized query.
    view: Option<LogicalPlan>,
    /// The nodes that those call.
    after: Vec<usize>,
    /// More than that of any node in `after`. The states of one level learn together.
    level: usize,
    /// Equal where what is learned or loaded is equal. `None` until it is worked out.
    identity: Option<String>,
}

/// One reading of some rows, with a column for each of `states`.
struct Pass {
    level: usize,
    plan: LogicalPlan,
    states: Vec<usize>,
}

pub(crate) struct Needs {
    nodes: Vec<Node>,
    passes: Vec<Pass>,
    for_query: Vec<usize>,
    for_batches: Vec<usize>,
    saved: Option<Saved>,
    stacks: Vec<Vec<String>>,
    /// A hash of the folder that `save_fitted` wrote, once it has.
    written: OnceLock<String>,
    settings: Settings,
    spec_name: String,
    props: ExecutionProps,
    progress: Mutex<Progress>,
}

struct Progress {
    ready: BTreeSet<usize>,
    /// Where the states are still to be saved.
    save_to: Option<PathBuf>,
    room: Option<Room>,
}

impl Needs {
    /// Finds the calls of `whole`, and of the views that they read.
    pub(super) fn find(
        whole: &LogicalPlan,
        catalog: &Catalog,
        settings: &Settings,
        spec_name: &str,
        work: &Work,
    ) -> Result<Self> {
        let mut needs = Self {
            nodes: Vec::new(),
            passes: Vec::new(),
            for_query: Vec::new(),
            for_batches: Vec::new(),
            saved: settings.fitted.as_deref().map(|dir| Saved::open(dir, work)).transpose()?,
            stacks: catalog.shared.stacks.clone(),
            written: OnceLock::new(),
            settings: settings.clone(),
            spec_name: spec_name.into(),
            props: catalog.props(),
            progress: Mutex::new(Progress {
                ready: BTreeSet::new(),
                save_to: settings.save_fitted.clone(),
                room: None,
            }),
        };
        let mut waiting = vec![whole.clone()];
        while let Some(plan) = waiting.pop() {
            visit_steps(&plan, &mut |step| {
                calls_of(step)?.iter().try_for_each(|call| needs.note(call, step, &mut waiting))
            })?;
        }
        needs.check_settings()?;
        needs.check_saved(work)?;
        (0..needs.nodes.len()).try_for_each(|node| needs.order(node, catalog, &mut Vec::new()))?;
        needs.plan_passes(catalog)?;
        Ok(needs)
    }

    fn note(
        &mut self,
        expr: &Expr,
        step: &LogicalPlan,
        waiting: &mut Vec<LogicalPlan>,
    ) -> Result<()> {
        let Some((call, arguments)) = Call::of(expr) else { return Ok(()) };
        let Some(need) = call.need() else { return Ok(()) };
        let index = self.index_of(&need).unwrap_or_else(|| {
            if let Need::Loaded(table) = &need {
                waiting.extend(table.view().cloned());
            }
            let (sources, view, after, level, identity) = Default::default();
            self.nodes.push(Node { need: need.clone(), sources, view, after, level, identity });
            self.nodes.len() - 1
        });
        let Need::Fitted(state) = need else { return Ok(()) };
        let argument = &arguments[0];
        let is_unbound = argument.contains_outer() || super::cut::needs_lambda(argument);
        let ([input], false) = (&step.inputs()[..], is_unbound) else {
            let name = call.definition.name;
            return Err(Error::spec(format!("{name} learns from a table's rows, so it cannot stand in a lambda, a join's condition or VALUES"))
                .with_help(format!("call it in a select list; {name}(xs) maps through a list by itself"))
                .at(call.span));
        };
        state
            .take_type(&argument.get_type(input.schema())?)
            .map_err(|error| error.at(call.span))?;
        let (sources, source) =
            (&mut self.nodes[index].sources, ((*input).clone(), argument.clone()));
        // Negatives are drawn anew in each epoch, so they are no rows to learn from.
        let is_drawn = Tracer::new(&Monitor::default()).columns(&project(input, [argument])?)[0]
            .from_negatives;
        if self.saved.is_none() && !is_drawn && !sources.contains(&source) {
            sources.push(source);
        }
        Ok(())
    }

    fn index_of(&self, need: &Need) -> Option<usize> {
        self.nodes.iter().position(|node| node.need == *need)
    }

    fn states(&self) -> impl Iterator<Item = (usize, &Arc<State>)> {
        self.nodes.iter().enumerate().filter_map(|(index, node)| match &node.need {
            Need::Fitted(state) => Some((index, state)),
            Need::Loaded(_) => None,
        })
    }

    fn check_saved(&self, work: &Work) -> Result<()> {
        let (Some(saved), Some(dir)) = (&self.saved, &self.settings.fitted) else {
            let Some((_, state)) =
                self.states().find(|(node, _)| self.nodes[*node].sources.is_empty())
            else {
                return Ok(());
            };
            return Err(Error::spec(format!("{} is only given negatives, which are drawn anew in each epoch, so it has no rows to learn from", state.label()))
                .with_help("give it the name => of the call on the real ids"));
        };
        if saved.revision < REVISION {
            work.monitor.warn(Warning::EarlierRevision, format_args!(
                "the fitted state in {} was learned by an earlier release, and may rest on values that have since been corrected; \
                 to learn it again, run with --save-fitted and no --fitted",
                dir.display()
            ));
        }
        saved.check_stacks(&self.stacks)
    }

    /// The optimized queries that are read besides the plan's own.
    pub(super) fn plans(&self) -> impl Iterator<Item = &LogicalPlan> {
        self.passes
            .iter()
            .map(|pass| &pass.plan)
            .chain(self.nodes.iter().filter_map(|node| node.view.as_ref()))
    }

    /// What [`Self::loaded_digest`] will be for a run that loads what this one has saved.
    pub fn saved_digest(&self) -> Option<String> {
        self.written.get().cloned()
    }

    fn check_settings(&self) -> Result<()> {
        let Settings { fitted, save_fitted, shuffle, .. } = &self.settings;
        match self.states().next() {
            None if fitted.is_some() || save_fitted.is_some() => {
                Err(Error::setting("fitted and save_fitted are for a spec with a fitted function, and this one has none")
                    .with_help("leave the setting out"))
            }
            Some((_, state)) if *shuffle == Shuffle::Streaming && fitted.is_none() => {
                Err(Error::setting(format!("the streaming shuffle starts at once, and {} must first see every row", state.label()))
                    .with_help("fit once with --shuffle global --save-fitted DIR, and then pass --fitted DIR"))
            }
            _ => Ok(()),
        }
    }

    /// The nodes that `exprs` call.
    fn called_by<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<usize> {
        let mut found = BTreeSet::new();
        for expr in exprs {
            let _ = expr.exists(|part| {
                found.extend(Call::of(part).and_then(|(call, _)| self.index_of(&call.need()?)));
                Ok(false)
            });
        }
        found.into_iter().collect()
    }

    fn called_in(&self, plan: &LogicalPlan) -> Result<Vec<usize>> {
        let mut calls = Vec::new();
        visit_steps(plan, &mut |step| calls_of(step).map(|found| calls.extend(found)))?;
        Ok(self.called_by(&calls))
    }

    /// Works out what `index` comes after, and its level and identity. `path` led here.
    fn order(&mut self, index: usize, catalog: &Catalog, path: &mut Vec<usize>) -> Result<()> {
        let node = &self.nodes[index];
        let (mut identity, plans) = match (&node.need, &self.saved) {
            _ if node.identity.is_some() => return Ok(()),
            (need, _) if path.contains(&index) => {
                return Err(Error::spec(format!(
                    "{} would have to learn from its own result",
                    label(need)
                ))
                .with_help("give the later call another name =>"));
            }
            (Need::Fitted(state), Some(saved)) => (saved.check(state)?, Vec::new()),
            (Need::Fitted(state), None) => {
                let plans = node.sources.iter().map(|(input, argument)| project(input, [argument]));
                (state.identity(), plans.collect::<Result<_>>()?)
            }
            (Need::Loaded(table), _) => {
                (String::new(), table.view().into_iter().cloned().collect())
            }
        };
        let (is_table, mut after) = (matches!(node.need, Need::Loaded(_)), Vec::new());
        for plan in &plans {
            let facts = inspect(plan)?;
            facts.check_ranks(&self.settings)?;
            identity += &format!(
                "{:x}",
                identity::key(plan, &format!("{:?}", facts.draws.then_some(self.settings.seed)))?
            );
            // The optimizer drops the columns that are not read, and the calls in them.
            if is_table || !self.called_in(plan)?.is_empty() {
                let optimized = catalog.optimize(plan.clone())?;
                after.extend(self.called_in(&optimized)?);
                self.nodes[index].view = is_table.then_some(optimized);
            }
        }
        path.push(index);
        after.iter().try_for_each(|&earlier| self.order(earlier, catalog, path))?;
        path.pop();
        let level = after.iter().map(|&earlier| self.nodes[earlier].level + 1).max().unwrap_or(0);
        let identity = Some(hash(&(identity + &self.identity(&after))));
        let node = &mut self.nodes[index];
        (node.after, node.level, node.identity) = (after, level, identity);
        Ok(())
    }

    /// In an order of their own, since the order of the nodes follows the late columns too.
    fn identity(&self, nodes: &[usize]) -> String {
        let all: BTreeSet<_> =
            nodes.iter().filter_map(|&node| self.nodes[node].identity.as_deref()).collect();
        all.into_iter().collect()
    }

    /// Calls of one level that read the same rows share a pass.
    fn plan_passes(&mut self, catalog: &Catalog) -> Result<()> {
        let mut groups: Vec<(usize, &LogicalPlan, Vec<_>)> = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            for (input, argument) in &node.sources {
                match groups
                    .iter_mut()
                    .find(|(level, rows, _)| *level == node.level && *rows == input)
                {
                    Some((.., calls)) => calls.push((index, argument)),
                    None => groups.push((node.level, input, vec![(index, argument)])),
                }
            }
        }
        let passes = groups.into_iter().map(|(level, input, calls)| {
            let (states, arguments): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
            Ok(Pass { level, plan: catalog.optimize(project(input, arguments)?)?, states })
        });
        self.passes = passes.collect::<Result<_>>()?;
        Ok(())
    }

    /// Notes what each half of the plan calls, and gives what the stored rows depend on by that.
    pub(super) fn settle(&mut self, once: &LogicalPlan, late: &[Expr]) -> Result<String> {
        (self.for_query, self.for_batches) = (self.called_in(once)?, self.called_by(late));
        Ok(self.identity(&self.for_query))
    }

    /// A hash of the fitted state that is loaded, if any is.
    pub fn loaded_digest(&self) -> Option<String> {
        let states: Vec<_> = self.states().map(|(index, _)| index).collect();
        self.saved.as_ref().map(|_| hash(&self.identity(&states)))
    }

    /// For `describe`.
    pub fn lines(&self) -> Vec<String> {
        let labels = |nodes: &mut dyn Iterator<Item = usize>| {
            let labels: Vec<_> = nodes.map(|node| label(&self.nodes[node].need)).collect();
            super::explain::shorten(labels.join(", "))
        };
        let passes = self.passes.iter().map(|pass| {
            format!("Learn, in one pass: {}", labels(&mut pass.states.iter().copied()))
        });
        let saved = self.settings.fitted.iter().map(|dir| {
            format!(
                "Load from {}: {}",
                dir.display(),
                labels(&mut self.states().map(|(index, _)| index))
            )
        });
        let tables = self.nodes.iter().filter(|node| matches!(node.need, Need::Loaded(_)));
        saved
            .chain(passes)
            .chain(tables.map(|node| format!("Load {}", label(&node.need))))
            .collect()
    }

    pub fn vocabulary_sizes(&self, work: &Work) -> Result<BTreeMap<String, u64>> {
        self.provide(Purpose::Sizes, work)?;
        Ok(self
            .states()
            .filter_map(|(_, state)| Some((state.name.clone(), state.size()?)))
            .collect())
    }

    /// Learns and loads what `purpose` needs and is not yet there, and saves it if asked to.
    pub fn provide(&self, purpose: Purpose, work: &Work) -> Result<()> {
        let mut progress = loop {
            work.check()?;
            if let Some(progress) = self.progress.try_lock_for(Duration::from_millis(50)) {
                break progress;
            }
        };
        if purpose == Purpose::Sizes || progress.save_to.is_some() {
            self.states().try_for_each(|(index, _)| self.learn(index, &mut progress, work))?;
        }
        if let Some(dir) = &progress.save_to {
            let states: Vec<_> = self.states().map(|(_, state)| Arc::clone(state)).collect();
            let revision = self.saved.as_ref().map_or(REVISION, |saved| saved.revision);
            fitted::save(dir, &states, &self.stacks, revision, work)?;
            let saved = Saved::open(dir, work)?;
            let identities = states.iter().map(|state| Ok(hash(&saved.check(state)?)));
            let _ = self
                .written
                .set(hash(&String::from_iter(identities.collect::<Result<BTreeSet<_>>>()?)));
            progress.save_to = None;
        }
        match purpose {
            Purpose::Query => self.make_ready(&self.for_query, &mut progress, work),
            Purpose::Batches => self.make_ready(&self.for_batches, &mut progress, work),
            Purpose::Sizes | Purpose::Saving => Ok(()),
        }
    }

    fn make_ready(&self, nodes: &[usize], progress: &mut Progress, work: &Work) -> Result<()> {
        let mut nodes: Vec<_> =
            nodes.iter().copied().filter(|node| !progress.ready.contains(node)).collect();
        nodes.iter().try_for_each(|&node| self.learn(node, progress, work))?;
        // Tokenizers must be in memory whole, and what a small vocabulary leaves goes to the rest.
        nodes.sort_by_key(|&node| match &self.nodes[node].need {
            Need::Loaded(table) => table.view().map(|_| u64::MAX),
            Need::Fitted(state) => Some(state.size().unwrap_or(0)),
        });
        for index in nodes {
            let node = &self.nodes[index];
            if progress.ready.contains(&index) {
                continue;
            }
            if let Some(view) = &node.view {
                self.make_ready(&node.after, progress, work)?;
                let rows = self.relation(view, work)?;
                self.load(index, Some(rows), progress, work)?;
            } else {
                self.load(index, None, progress, work)?;
            }
        }
        Ok(())
    }

    fn load(
        &self,
        index: usize,
        rows: Option<Relation>,
        progress: &mut Progress,
        work: &Work,
    ) -> Result<()> {
        let _stage = work.monitor.enter("loading tables");
        let takes_room = |node: &Node| node.view.is_some() || matches!(node.need, Need::Fitted(_));
        let waiting = (0..self.nodes.len())
            .filter(|node| !progress.ready.contains(node) && takes_room(&self.nodes[*node]));
        let room = progress.room.get_or_insert_with(|| Room::new(work));
        room.share(waiting.count(), |room| match &self.nodes[index].need {
            Need::Fitted(state) => state.index(room, work),
            Need::Loaded(table) => table.load(rows, room, work),
        })?;
        progress.ready.insert(index);
        system::trim_heap();
        Ok(())
    }

    fn relation(&self, plan: &LogicalPlan, work: &Work) -> Result<Relation> {
        let cut = Cut::Whole { stored_bytes: work.tuning.piece_bytes };
        Lowering::new(work, &self.props, self.settings.seed, cut).relation(plan)
    }

    /// If `index` is a state, has it learn, along with the others of its level.
    fn learn(&self, index: usize, progress: &mut Progress, work: &Work) -> Result<()> {
        let Node { need: Need::Fitted(state), level, .. } = &self.nodes[index] else {
            return Ok(());
        };
        if state.has_learned() {
            return Ok(());
        }
        let _stage = work.monitor.enter("fitting");
        if let Some(saved) = &self.saved {
            return saved.load(state, work);
        }
        let mut alike: Vec<_> =
            self.states().filter(|(other, _)| self.nodes[*other].level == *level).collect();
        alike.sort_by_key(|(_, state)| &state.name);
        let (nodes, states): (Vec<_>, Vec<_>) =
            alike.into_iter().map(|(node, state)| (node, Arc::clone(state))).unzip();
        let schema = fitted::learned_schema();
        let mut build = |target: &Target| {
            let after: Vec<_> =
                nodes.iter().flat_map(|&node| self.nodes[node].after.clone()).collect();
            self.make_ready(&after, progress, work)?;
            let mut passes = Vec::new();
            for pass in self.passes.iter().filter(|pass| pass.level == *level) {
                let owners = pass
                    .states
                    .iter()
                    .filter_map(|state| nodes.iter().position(|node| node == state));
                passes.push((self.relation(&pass.plan, work)?, owners.collect()));
            }
            let learned = fitted::learn(&states, passes, &self.props, work)?;
            Snapshot::build(learned, &schema, Arrangement::Ordered, target, work)
        };
        // In a cache, what was learned is a small snapshot of its own.
        let learned = match &self.settings.cache {
            Some(cache) => {
                let key = format!("fitted {} {:?}", self.identity(&nodes), work.tuning.order_key());
                let wanted = cache::Wanted {
                    key: cache::key_in(cache, xxhash_rust::xxh3::xxh3_128(key.as_bytes()), work),
                    spec: &format!("{} (fitted)", self.spec_name),
                    schema: &schema,
                    arrangement: Arrangement::Ordered,
                };
                cache::open_or_build(cache, &wanted, work, build)?.0
            }
            None => build(&Target::Temporary(Kind::Query))?,
        };
        fitted::adopt(&states, &Arc::new(learned), work)
    }
}

fn hash(text: &str) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(text.as_bytes()))
}

fn label(need: &Need) -> String {
    match need {
        Need::Fitted(state) => state.label(),
        Need::Loaded(table) => table.label(),
    }
}

fn calls_of(step: &LogicalPlan) -> Result<Vec<Expr>> {
    let mut calls = Vec::new();
    visit_exprs(step, |expr| calls.extend(Call::of(expr).map(|_| expr.clone())))?;
    Ok(calls)
}

fn project<'a>(
    input: &LogicalPlan,
    exprs: impl IntoIterator<Item = &'a Expr>,
) -> Result<LogicalPlan> {
    let named = exprs
        .into_iter()
        .enumerate()
        .map(|(index, expr)| expr.clone().alias(format!("fit{index}")));
    Ok(LogicalPlan::Projection(Projection::try_new(named.collect(), Arc::new(input.clone()))?))
}
