//! A rule of the optimizer, whether ours or a guarded one of DataFusion.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};

use crate::task::CancelToken;

pub(super) type Rewritten = Result<Transformed<LogicalPlan>>;

type Rewrite = dyn Fn(LogicalPlan, &dyn OptimizerConfig) -> Rewritten + Send + Sync;

pub(super) struct Rule {
    pub name: String,
    pub order: Option<ApplyOrder>,
    pub rewrite: Box<Rewrite>,
    /// Whether the plan can run without it.
    pub is_optional: bool,
    pub cancel: CancelToken,
}

impl Rule {
    pub fn ours(
        name: &str,
        order: ApplyOrder,
        rewrite: fn(LogicalPlan, &dyn OptimizerConfig) -> Rewritten,
    ) -> Self {
        Self {
            name: name.into(),
            order: Some(order),
            rewrite: Box::new(rewrite),
            is_optional: true,
            cancel: CancelToken::default(),
        }
    }

    pub fn theirs(rule: impl OptimizerRule + Send + Sync + 'static) -> Self {
        let (name, order) = (rule.name().into(), rule.apply_order());
        let rewrite =
            Box::new(move |plan, config: &dyn OptimizerConfig| rule.rewrite(plan, config));
        Self { name, order, rewrite, is_optional: true, cancel: CancelToken::default() }
    }

    pub fn only_if(self, is_sound: fn(&LogicalPlan) -> bool) -> Self {
        let rewrite = self.rewrite;
        let guarded = move |plan, config: &dyn OptimizerConfig| match is_sound(&plan) {
            true => rewrite(plan, config),
            false => Ok(Transformed::no(plan)),
        };
        Self { rewrite: Box::new(guarded), ..self }
    }

    pub fn needed(self) -> Self {
        Self { is_optional: false, ..self }
    }
}

impl OptimizerRule for Rule {
    fn name(&self) -> &str {
        &self.name
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.order
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        self.cancel.check()?;
        (self.rewrite)(plan, config)
    }
}

impl std::fmt::Debug for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

pub(super) fn apply(
    rules: Vec<Rule>,
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
    cancel: &CancelToken,
) -> Result<LogicalPlan> {
    let rules =
        rules.into_iter().map(|rule| Arc::new(Rule { cancel: cancel.clone(), ..rule }) as _);
    Optimizer::with_rules(rules.collect()).optimize(plan, config, |_, _| {})
}

/// How many nodes `expr` has.
pub(super) fn size(expr: &Expr) -> usize {
    let mut nodes = 0;
    let _ = expr.exists(|_| {
        nodes += 1;
        Ok(false)
    });
    nodes
}
