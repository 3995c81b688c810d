//! The shuffled passes over the views of an interleave.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Snapshot;
use super::order::EpochOrder;
use super::rules::EpochRules;
use crate::epoch::PackMode;
use crate::error::{Error, Result};
use crate::task::TaskContext;

/// It outlasts an epoch, since a pass does.
pub(crate) struct ViewPasses {
    name: String,
    snapshot: Arc<Snapshot>,
    /// With the number of the pass in place of the epoch.
    rules: EpochRules,
    threads: usize,
    known: Mutex<KnownPasses>,
}

#[derive(Default)]
struct KnownPasses {
    /// The last two that were asked for, since a step may have rows of both.
    latest: VecDeque<(u64, Arc<EpochOrder>)>,
    lengths: BTreeMap<u64, u64>,
}

impl ViewPasses {
    pub fn new(name: &str, snapshot: Arc<Snapshot>, rules: EpochRules, threads: usize) -> Self {
        Self { name: name.into(), snapshot, rules, threads, known: Mutex::default() }
    }

    /// Whether all have one length, which they do unless that depends on the order or the draws.
    pub fn are_equal(&self) -> bool {
        let is_drawn = self.snapshot.arrangement.weight.is_some();
        self.rules.packing.is_none_or(|(mode, _)| mode == PackMode::Concat && !is_drawn)
    }

    pub fn order(&self, pass: u64, context: &TaskContext) -> Result<Arc<EpochOrder>> {
        let known = &mut *context.cancel.lock(&self.known)?;
        if let Some((_, order)) = known.latest.iter().find(|it| it.0 == pass) {
            return Ok(Arc::clone(order));
        }
        known.latest.truncate(1);
        let rules = EpochRules { key: [self.rules.key[0], pass], ..self.rules.clone() };
        let order = Arc::new(EpochOrder::new(&self.snapshot, rules, self.threads, context)?);
        known.lengths.insert(if self.are_equal() { 0 } else { pass }, order.total(true));
        known.latest.push_front((pass, Arc::clone(&order)));
        Ok(order)
    }

    /// Only for a view that has a share. It is 0 only where a pass draws nothing but empty lists,
    /// and one soon after it does better.
    pub fn length(&self, pass: u64, context: &TaskContext) -> Result<u64> {
        const MOST_EMPTY_PASSES: u64 = 1000;
        let length = self.any_length(pass, context)?;
        let is_drawn = self.snapshot.arrangement.weight.is_some();
        let tried = if is_drawn && !self.are_equal() { MOST_EMPTY_PASSES } else { 1 };
        for later in pass..pass + tried {
            if length > 0 || self.any_length(later, context)? > 0 {
                return Ok(length);
            }
        }
        let what = if self.rules.packing.is_some() { "no tokens" } else { "no rows" };
        let cure = if is_drawn { "its filter and the sum of its weights" } else { "its filter" };
        Err(Error::data(format!("\"{}\" has a share, but {what}", self.name))
            .with_help(format!("check {cure}, or give it the share 0")))
    }

    fn any_length(&self, pass: u64, context: &TaskContext) -> Result<u64> {
        let key = if self.are_equal() { 0 } else { pass };
        let known = context.cancel.lock(&self.known)?.lengths.get(&key).copied();
        known.map_or_else(|| self.order(pass, context).map(|it| it.total(true)), Ok)
    }
}
