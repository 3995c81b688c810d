//! What the once-only half of a plan does that the settings must allow for.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility};

use crate::error::{Error, Result};
use crate::functions::{Call, CallEnvironment};
use crate::query::{Input, InputKind, RANDOM};
use crate::spec::{Ending, Settings, Shuffle};

#[derive(Default)]
pub(super) struct Facts {
    /// It calls `random()`, so its rows depend on the seed.
    pub draws: bool,
    /// The first step that needs more than one row at a time.
    pub blocking: Option<&'static str>,
    /// The first such step that is no join. A join to a small table goes row by row.
    pub blocking_besides_joins: Option<&'static str>,
    /// It tokenizes, which takes far longer than reading.
    pub is_costly: bool,
    /// A function that differs from run to run, where it could change which rows exist.
    unsteady: Option<String>,
    /// Such a function, anywhere.
    pub changing: Option<String>,
    pub notes: Vec<String>,
}

/// Shows `visit` each step of `plan`, of its subqueries, and of the tables that it computes.
pub(super) fn visit_steps(
    plan: &LogicalPlan,
    visit: &mut dyn FnMut(&LogicalPlan) -> Result<()>,
) -> Result<()> {
    let (mut waiting, mut seen) = (vec![plan.clone()], Vec::new());
    while let Some(plan) = waiting.pop() {
        plan.apply_with_subqueries(|step| {
            visit(step)?;
            if let LogicalPlan::TableScan(scan) = step
                && let Some(Input {
                    label,
                    kind: InputKind::Computed { plan, .. } | InputKind::View(plan),
                    ..
                }) = Input::of(&scan.source)
                && !seen.contains(label)
            {
                seen.push(label.clone());
                waiting.push(plan.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    Ok(())
}

pub(super) fn visit_exprs(step: &LogicalPlan, mut visit: impl FnMut(&Expr)) -> Result<()> {
    step.apply_expressions(|expr| {
        expr.apply(|part| {
            visit(part);
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(())
}

pub(super) fn inspect(plan: &LogicalPlan) -> Result<Facts> {
    let mut facts = Facts::default();
    // The projections at the top only compute values; everything below may choose rows.
    let mut at_top = true;
    visit_steps(plan, &mut |step| {
        at_top &= matches!(step, LogicalPlan::Projection(_));
        facts.blocking = facts.blocking.or(blocking_name(step));
        if !matches!(step, LogicalPlan::Join(_)) {
            facts.blocking_besides_joins = facts.blocking_besides_joins.or(blocking_name(step));
        }
        if let LogicalPlan::Limit(limit) = step
            && !is_sorted(&limit.input)
        {
            facts.note(
                "LIMIT with no ORDER BY takes the first rows in the loader's fixed order".into(),
            );
        }
        visit_exprs(step, |expr| match expr {
            _ if Call::of(expr).is_some_and(|(call, _)| call.is_costly()) => facts.is_costly = true,
            Expr::ScalarFunction(call) if call.name() == RANDOM => {
                facts.draws = true;
                facts.note("random() in the part that runs once is drawn from the seed, the same in every epoch".into());
            }
            Expr::ScalarFunction(call)
                if call.func.signature().volatility != Volatility::Immutable
                    && call.args.is_empty()
                    || call.func.signature().volatility == Volatility::Volatile =>
            {
                facts.note(format!(
                    "{}() differs from run to run; a cache keeps its first values",
                    call.name()
                ));
                facts.changing = facts.changing.take().or(Some(call.name().into()));
                facts.unsteady = facts.unsteady.take().or((!at_top).then(|| call.name().into()));
            }
            Expr::AggregateFunction(call)
                if call.params.order_by.is_empty()
                    && matches!(
                        call.func.name(),
                        "array_agg"
                            | "string_agg"
                            | "first_value"
                            | "last_value"
                            | "nth_value"
                            | "any_value"
                    ) =>
            {
                facts.note(format!(
                    "{} with no ORDER BY takes its rows in the loader's fixed order",
                    call.func.name()
                ));
            }
            _ => {}
        })
    })?;
    Ok(facts)
}

/// Refuses to let a cache keep what a foreign function gives, if nothing says when that changes.
pub(super) fn check_versions(plan: &LogicalPlan, shared: &CallEnvironment) -> Result<()> {
    let mut found = None;
    visit_steps(plan, &mut |step| {
        visit_exprs(step, |expr| {
            let call = Call::of(expr).and_then(|(call, _)| Some((call.foreign_name()?, call.span)));
            let call = call.filter(|(name, _)| shared.foreign[*name].version().is_none());
            found = found.take().or(call.map(|(name, span)| (name.to_owned(), span)));
        })
    })?;
    let Some((name, span)) = found else { return Ok(()) };
    Err(Error::setting(format!(
        "the cache would keep what {name} gives, and could not tell when its code changes"
    ))
    .with_help("pass sql_loader.function(…, version=\"1\"), and change the version with the code")
    .at(span))
}

/// Whether `plan` draws at random, other than in a `CREATE TABLE … AS`, which asks for one draw.
pub(super) fn repeats_draw(plan: &LogicalPlan) -> Result<bool> {
    let mut draws = false;
    plan.apply_with_subqueries(|step| {
        visit_exprs(step, |expr| {
            draws |= !super::out_of_fold::draws_folds(step)
                && matches!(expr, Expr::ScalarFunction(call) if call.name() == RANDOM)
        })?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(draws)
}

fn is_sorted(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => is_sorted(&projection.input),
        other => matches!(other, LogicalPlan::Sort(_)),
    }
}

pub(super) fn blocking_name(step: &LogicalPlan) -> Option<&'static str> {
    match step {
        LogicalPlan::Join(_) => Some("a join"),
        LogicalPlan::Aggregate(_) => Some("an aggregate"),
        LogicalPlan::Distinct(_) => Some("DISTINCT or UNION"),
        LogicalPlan::Window(_) => Some("a window function"),
        LogicalPlan::Sort(_) => Some("a sort"),
        LogicalPlan::Limit(_) => Some("an inner LIMIT"),
        LogicalPlan::Subquery(_) => Some("a subquery in an expression"),
        LogicalPlan::TableScan(scan) => {
            matches!(Input::of(&scan.source)?.kind, InputKind::Computed { .. })
                .then_some("CREATE TABLE … AS")
        }
        _ => None,
    }
}

impl Facts {
    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub fn check_ranks(&self, settings: &Settings) -> Result<()> {
        if let Some(function) =
            self.unsteady.as_ref().filter(|_| settings.world > 1 && settings.cache.is_none())
        {
            return Err(Error::setting(format!(
                "{function}() could give each rank different rows"
            ))
            .with_help("let the ranks share one --cache, or pass the value in as a parameter"));
        }
        Ok(())
    }

    pub fn check(&self, settings: &Settings, ending: &Ending) -> Result<()> {
        self.check_ranks(settings)?;
        if settings.shuffle != Shuffle::Streaming {
            let is_cut = ending.limit.is_some() || ending.offset > 0;
            return match settings.steps_per_epoch.filter(|_| is_cut) {
                Some(_) => Err(Error::setting(
                    "steps_per_epoch and a last LIMIT both say how long an epoch is",
                )
                .with_help("leave out one or the other")),
                None => Ok(()),
            };
        }
        if let Some(step) = self.blocking {
            return Err(Error::setting(format!(
                "the streaming shuffle is for row-wise queries, and this one has {step}"
            ))
            .with_help("use --shuffle global"));
        }
        if !ending.shuffled || ending.limit.is_some() || ending.offset > 0 {
            return Err(Error::setting(
                "the streaming shuffle needs a query that ends with ORDER BY random()",
            )
            .with_help(
                "end it so; to shorten each epoch, use --steps-per-epoch in place of LIMIT",
            ));
        }
        Ok(())
    }
}
