//! What a plan's functions must learn or load before they run, and in what order.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection};

use super::catalog::Catalog;
use super::inspect::{inspect, visit_exprs, visit_steps};
use super::key::plan_key;
use super::lineage::LineageTracer;
use crate::error::{Error, Result};
use crate::functions::fitted::{self, FittedState, Saved, TrainedOn};
use crate::functions::{Call, Need};
use crate::message::shorten;
use crate::monitor::Monitor;
use crate::snapshot::cache::REVISION;
use crate::spec::{Settings, Shuffle};
use crate::warning::Warning;

pub(crate) struct NeedNode {
    pub need: Need,
    /// For a state that learns: the rows that reach each of its calls, and the call's argument.
    sources: Vec<(LogicalPlan, Expr)>,
    /// For a table, its optimized query.
    pub view: Option<LogicalPlan>,
    /// The nodes that those call.
    pub after: Vec<usize>,
    /// More than that of any node in `after`. The states of one level learn together.
    pub level: usize,
    /// Equal where what is learned or loaded is equal. `None` until it is worked out.
    identity: Option<String>,
}

/// One reading of some rows, with a column for each of `states`.
pub(crate) struct FitPass {
    pub level: usize,
    pub plan: LogicalPlan,
    pub states: Vec<usize>,
}

pub(crate) struct Needs {
    pub nodes: Vec<NeedNode>,
    pub passes: Vec<FitPass>,
    pub for_query: Vec<usize>,
    pub for_batches: Vec<usize>,
    pub saved: Option<Saved>,
    pub trained_on: TrainedOn,
    settings: Settings,
    is_served: bool,
    pub grows: bool,
    /// Sums what the states of one level have seen.
    pub summing: LogicalPlan,
}

impl Needs {
    /// Finds the calls of `whole`, and of the views that they read.
    pub(super) fn find(
        whole: &LogicalPlan,
        catalog: &Catalog,
        settings: &Settings,
    ) -> Result<Self> {
        let mut needs = Self {
            nodes: Vec::new(),
            passes: Vec::new(),
            for_query: Vec::new(),
            for_batches: Vec::new(),
            saved: settings
                .fitted
                .as_deref()
                .map(|dir| Saved::open(dir, &catalog.shared.threads.pool))
                .transpose()?,
            trained_on: TrainedOn {
                stacks: catalog.shared.stacks.clone(),
                tables: catalog.columns.clone(),
            },
            settings: settings.clone(),
            is_served: catalog.request.is_some(),
            grows: catalog.shared.grows_fitted,
            summing: fitted::summing_step()?,
        };
        let mut waiting = vec![whole.clone()];
        while let Some(plan) = waiting.pop() {
            visit_steps(&plan, &mut |step| {
                calls_of(step)?.iter().try_for_each(|call| needs.note(call, step, &mut waiting))
            })?;
        }
        needs.check_settings()?;
        needs.check_saved(&catalog.shared.monitor)?;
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
            self.nodes.push(NeedNode { need: need.clone(), sources, view, after, level, identity });
            self.nodes.len() - 1
        });
        let Need::Fitted(state) = need else { return Ok(()) };
        let argument = &arguments[0];
        let is_unbound =
            arguments.iter().any(|it| it.contains_outer() || super::cut::needs_lambda(it));
        let ([input], false) = (&step.inputs()[..], is_unbound) else {
            let name = call.definition.name;
            return Err(Error::spec(format!("{name} learns from a table's rows, so it cannot stand in a lambda, a join's condition or VALUES"))
                .with_help(format!("call it in a select list; {name}(xs) maps through a list by itself"))
                .at(call.span));
        };
        state
            .take_type(&argument.get_type(input.schema())?)
            .map_err(|error| error.at(call.span))?;
        let observed = match arguments {
            [_, label, _] => {
                datafusion::functions::expr_fn::r#struct(vec![argument.clone(), label.clone()])
            }
            _ => argument.clone(),
        };
        let learns = self.learns(&state);
        let (sources, source) = (&mut self.nodes[index].sources, ((*input).clone(), observed));
        // Negatives are drawn anew in each epoch, so they are no rows to learn from.
        let is_drawn = LineageTracer::new(&Monitor::default())
            .columns(&project(input, [argument])?)[0]
            .from_negatives;
        if learns && !is_drawn && !sources.contains(&source) {
            sources.push(source);
        }
        if state.has_targets() && sources.len() > 1 {
            return Err(Error::spec(format!(
                "two calls would learn {}, whose folds are those of one call",
                state.label()
            ))
            .with_help("give each its own name =>; to encode other rows, run again with --fitted")
            .at(call.span));
        }
        Ok(())
    }

    /// Otherwise it only loads.
    pub fn learns(&self, state: &FittedState) -> bool {
        self.saved.as_ref().is_none_or(|saved| {
            self.grows && (state.is_vocabulary() || state.has_targets() || !saved.has(state))
        })
    }

    /// Where the vocabulary is that `state` adds to, if it does.
    pub fn grown_from(&self, state: &FittedState) -> Option<&Saved> {
        self.saved.as_ref().filter(|saved| self.grows && state.is_vocabulary() && saved.has(state))
    }

    fn index_of(&self, need: &Need) -> Option<usize> {
        self.nodes.iter().position(|node| node.need == *need)
    }

    pub fn states(&self) -> impl Iterator<Item = (usize, &Arc<FittedState>)> {
        self.nodes.iter().enumerate().filter_map(|(index, node)| match &node.need {
            Need::Fitted(state) => Some((index, state)),
            Need::Loaded(_) => None,
        })
    }

    fn check_saved(&self, monitor: &Monitor) -> Result<()> {
        let (Some(saved), Some(dir)) = (&self.saved, &self.settings.fitted) else {
            let Some((_, state)) =
                self.states().find(|(node, _)| self.nodes[*node].sources.is_empty())
            else {
                return Ok(());
            };
            return Err(Error::spec(format!(
                "{} is only given negatives, which are drawn anew in each epoch, so it has no rows to learn from",
                state.label()
            ))
                .with_help("give it the name => of the call on the real ids"));
        };
        if saved.revision < REVISION {
            monitor.warn(Warning::EarlierRevision, format_args!(
                "the fitted state in {} was learned by an earlier release, and may rest on values that have since been corrected; \
                 to learn it again, run with --save-fitted and no --fitted",
                dir.display()
            ));
        }
        if self.grows {
            saved.check_renamed(&Vec::from_iter(self.states().map(|it| &**it.1)))?;
        }
        saved.check_stacks(&self.trained_on.stacks)
    }

    /// The optimized queries that are read besides the plan's own.
    pub(super) fn plans(&self) -> impl Iterator<Item = &LogicalPlan> {
        self.passes
            .iter()
            .map(|pass| &pass.plan)
            .chain(self.nodes.iter().filter_map(|node| node.view.as_ref()))
            .chain([&self.summing])
    }

    fn check_settings(&self) -> Result<()> {
        let Settings { fitted, shuffle, refresh, .. } = &self.settings;
        match self.states().next() {
            None if self.saved.as_ref().is_some_and(Saved::has_states) && !self.is_served => {
                Err(Error::setting("fitted has the state of fitted functions, and this spec has none")
                    .with_help("leave the setting out"))
            }
            Some((_, state)) if *shuffle == Shuffle::Streaming && fitted.is_none() => {
                Err(Error::setting(format!("the streaming shuffle starts at once, and {} must first see every row", state.label()))
                    .with_help("fit once with --shuffle global --save-fitted DIR, and then pass --fitted DIR"))
            }
            Some((_, state)) if *refresh && fitted.is_none() => {
                Err(Error::setting(format!("with refresh, {} would learn again in each epoch, and its results would move under the model", state.label()))
                    .with_help("fit once with --save-fitted DIR, and then pass --fitted DIR"))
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

    pub(super) fn called_in(&self, plan: &LogicalPlan) -> Result<Vec<usize>> {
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
            (Need::Fitted(state), Some(saved)) if !self.learns(state) => {
                (saved.check(state, false)?, Vec::new())
            }
            (Need::Fitted(state), _) => {
                let earlier =
                    self.grown_from(state).map(|saved| saved.check(state, true)).transpose()?;
                let plans = node.sources.iter().map(|(input, argument)| project(input, [argument]));
                (state.identity() + &earlier.unwrap_or_default(), plans.collect::<Result<_>>()?)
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
                plan_key(plan, &format!("{:?}", facts.draws.then_some(self.settings.seed)))?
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
        let identity = Some(text_digest(&(identity + &self.identity(&after))));
        let node = &mut self.nodes[index];
        (node.after, node.level, node.identity) = (after, level, identity);
        Ok(())
    }

    /// In an order of their own, since the order of the nodes follows the late columns too.
    pub fn identity(&self, nodes: &[usize]) -> String {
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
            Ok(FitPass { level, plan: catalog.optimize(project(input, arguments)?)?, states })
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
    pub fn loaded_digest(&self) -> Result<Option<String>> {
        self.saved.as_ref().map(|saved| self.digest_in(saved)).transpose()
    }

    /// A hash of what `saved` has for these states.
    pub fn digest_in(&self, saved: &Saved) -> Result<String> {
        let loaded = self
            .states()
            .filter(|(_, state)| !self.grows || saved.has(state) && !state.has_targets());
        let identities = loaded.map(|(_, state)| Ok(text_digest(&saved.check(state, self.grows)?)));
        Ok(text_digest(&String::from_iter(identities.collect::<Result<BTreeSet<_>>>()?)))
    }

    /// For `describe`.
    pub fn lines(&self) -> Vec<String> {
        let labels = |nodes: &mut dyn Iterator<Item = usize>| {
            let labels: Vec<_> = nodes.map(|node| label(&self.nodes[node].need)).collect();
            shorten(labels.join(", "))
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
}

pub(crate) fn text_digest(text: &str) -> String {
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
