//! Turns subqueries into joins. Only a scalar one that reads nothing from outside stays, to be run
//! once.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinConstraint, JoinType, NullEquality, ScalarValue};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{Exists, InSubquery, SetComparison, SetQuantifier};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Case, Expr, FetchType, Filter, Join, Limit, LogicalPlan,
    LogicalPlanBuilder, Operator, SkipType, binary_expr, lit,
};
use datafusion::optimizer::OptimizerConfig;

use super::barrier;
use super::correlated::{
    Uncorrelated, grouped, is_correlated, or_of_nothing, pull_up, unsupported,
};
use super::domain::join_to_domain;
use super::rule::Rewritten;
use crate::functions::only_value;
use crate::plan::cut::substitute;

pub(super) fn join(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let names = &**config.alias_generator();
    let has_domain = &Cell::new(false);
    let outer = |input: LogicalPlan| Outer { rows: input.clone(), plan: input, names, has_domain };
    let joined = joined(&plan, &|input| Ok(outer(input.clone())))?;
    let joined = match has_domain.get() {
        true => self::joined(&plan, &|input| barrier::repeatable(input).map(outer))?,
        false => joined,
    };
    Ok(joined.map_or(Transformed::no(plan), Transformed::yes))
}

fn joined<'a>(
    plan: &LogicalPlan,
    outer: &dyn Fn(&LogicalPlan) -> Result<Outer<'a>>,
) -> Result<Option<LogicalPlan>> {
    let has_any = || plan.expressions().iter().any(needs_join);
    Ok(Some(match plan {
        LogicalPlan::Join(join) if is_lateral(&join.right) => outer(&join.left)?.lateral(join)?,
        LogicalPlan::Join(
            inner @ Join { join_type: JoinType::Inner, filter: Some(filter), .. },
        ) if filter.is_volatile() || needs_join(filter) => {
            // A draw in the condition samples the pairs, as one in WHERE does.
            let (after, within): (Vec<_>, Vec<_>) = split_conjunction(filter)
                .into_iter()
                .cloned()
                .partition(|it| it.is_volatile() || needs_join(it));
            outer(&LogicalPlan::Join(Join { filter: conjunction(within), ..inner.clone() }))?
                .filter(after)?
        }
        LogicalPlan::Filter(filter) if has_any() => {
            outer(&filter.input)?.filter(split_conjunction_owned(filter.predicate.clone()))?
        }
        LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) if has_any() => {
            let (mut outer, names) = (outer(plan.inputs()[0])?, NamePreserver::new(plan));
            let plan = plan.clone().map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(Transformed::yes(name.restore(outer.replace(expr, false)?)))
            })?;
            plan.data
                .map_children(|_| Ok(Transformed::yes(outer.plan.clone())))?
                .data
                .recompute_schema()?
        }
        _ => return Ok(None),
    }))
}

fn needs_join(expr: &Expr) -> bool {
    let is_one = |part: &Expr| match part {
        Expr::ScalarSubquery(inner) => is_correlated(&inner.subquery),
        other => matches!(other, Expr::Exists(_) | Expr::InSubquery(_) | Expr::SetComparison(_)),
    };
    expr.exists(|part| Ok(is_one(part))).unwrap_or(false)
}

fn is_lateral(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => is_lateral(&alias.input),
        other => matches!(other, LogicalPlan::Subquery(_)),
    }
}

/// The rows that a subquery is evaluated for, with what has been joined to them so far.
#[derive(Clone)]
struct Outer<'a> {
    plan: LogicalPlan,
    /// With nothing joined to them.
    rows: LogicalPlan,
    names: &'a AliasGenerator,
    /// Whether they are also read for their distinct values.
    has_domain: &'a Cell<bool>,
}

/// A subquery that runs once, under a name of its own.
struct Side {
    plan: LogicalPlan,
    name: String,
    columns: Vec<Expr>,
    conditions: Vec<Expr>,
}

/// A subquery that gives one row for each outer row, if `conditions` hold, as expressions over
/// that.
struct Total {
    columns: Vec<Expr>,
    conditions: Vec<Expr>,
}

impl Total {
    fn either(&self, value: Expr, otherwise: Option<Expr>) -> Expr {
        match conjunction(self.conditions.iter().cloned()) {
            Some(has_row) => case([(has_row, value)], otherwise),
            None => value,
        }
    }
}

fn case(arms: impl IntoIterator<Item = (Expr, Expr)>, otherwise: Option<Expr>) -> Expr {
    let arms = arms.into_iter().map(|(when, then)| (Box::new(when), Box::new(then)));
    Expr::Case(Case::new(None, arms.collect(), otherwise.map(Box::new)))
}

/// Whether a row exists does not depend on how many more are let through.
fn without_limit(plan: &LogicalPlan) -> &LogicalPlan {
    match plan {
        LogicalPlan::Limit(limit) if keeps_first(limit) && is_correlated(plan) => {
            without_limit(&limit.input)
        }
        other => other,
    }
}

fn keeps_first(limit: &Limit) -> bool {
    matches!(
        (limit.get_skip_type(), limit.get_fetch_type()),
        (Ok(SkipType::Literal(0)), Ok(FetchType::Literal(None | Some(1..))))
    )
}

impl Outer<'_> {
    fn filter(mut self, conjuncts: Vec<Expr>) -> Result<LogicalPlan> {
        let columns = self.plan.schema().columns();
        let mut rest = Vec::new();
        for conjunct in conjuncts {
            rest.extend((!self.keep_only(&conjunct)?).then_some(conjunct));
        }
        let rest = rest.into_iter().map(|it| self.replace(it, true)).collect::<Result<Vec<_>>>()?;
        if let Some(predicate) = conjunction(rest) {
            self.plan = LogicalPlan::Filter(Filter::try_new(predicate, Arc::new(self.plan))?);
        }
        if self.plan.schema().fields().len() == columns.len() {
            return Ok(self.plan);
        }
        LogicalPlanBuilder::from(self.plan).project(columns.into_iter().map(Expr::Column))?.build()
    }

    /// Filters by a semi or anti join, if `conjunct` allows that.
    fn keep_only(&mut self, conjunct: &Expr) -> Result<bool> {
        match conjunct {
            Expr::Exists(Exists { subquery, negated })
                if !is_total(without_limit(&subquery.subquery)) =>
            {
                let side = self.side(without_limit(&subquery.subquery))?;
                self.join(
                    if *negated { JoinType::LeftAnti } else { JoinType::LeftSemi },
                    side,
                    None,
                )?;
            }
            Expr::InSubquery(InSubquery { expr, subquery, negated })
                if !is_total(&subquery.subquery) && !needs_join(expr) =>
            {
                let is_plain = !is_correlated(&subquery.subquery) && !expr.contains_outer();
                if *negated && !is_plain {
                    return Ok(false);
                }
                let side = self.side(&subquery.subquery)?;
                let (value, item) = ((**expr).clone(), side.columns[0].clone());
                match negated {
                    true => {
                        self.attach(JoinType::LeftAnti, side.plan, vec![(value, item)], None)?
                    }
                    false => self.join(JoinType::LeftSemi, side, Some(value.eq(item)))?,
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// `expr` with no subquery that needs a join. With `as_filter`, false will do for unknown.
    fn replace(&mut self, expr: Expr, as_filter: bool) -> Result<Expr> {
        let passes_on =
            matches!(expr, Expr::BinaryExpr(BinaryExpr { op: Operator::And | Operator::Or, .. }));
        let inner = |child| self.replace(child, as_filter && passes_on).map(Transformed::yes);
        Ok(match expr.map_children(inner)?.data {
            Expr::ScalarSubquery(inner) if is_correlated(&inner.subquery) => {
                self.scalar(&inner.subquery)?
            }
            Expr::Exists(Exists { subquery, negated }) => {
                let subquery = without_limit(&subquery.subquery);
                let exists = match self.total(subquery) {
                    Some(total) => total.either(lit(true), Some(lit(false))),
                    None => self.mark(subquery, |_| None)?,
                };
                if negated { !exists } else { exists }
            }
            Expr::InSubquery(InSubquery { expr, subquery, negated }) => {
                let any =
                    self.any(*expr, Operator::Eq, &subquery.subquery, as_filter && !negated)?;
                if negated { !any } else { any }
            }
            Expr::SetComparison(SetComparison { expr, subquery, op, quantifier }) => {
                match (quantifier, op.negate()) {
                    (SetQuantifier::All, Some(opposite)) => {
                        !self.any(*expr, opposite, &subquery.subquery, false)?
                    }
                    (SetQuantifier::All, None) => {
                        return Err(unsupported("with this operator before ALL"));
                    }
                    (SetQuantifier::Any, _) => {
                        self.any(*expr, op, &subquery.subquery, as_filter)?
                    }
                }
            }
            other => other,
        })
    }

    fn scalar(&mut self, subquery: &LogicalPlan) -> Result<Expr> {
        if let Some(total) = self.total(subquery) {
            return Ok(total.either(total.columns[0].clone(), None));
        }
        let mut inner = self.uncorrelated(subquery, |it| it.is_single || it.fixed.is_some())?;
        let is_counted = !inner.is_single;
        if is_counted {
            let measures =
                vec![first_value(inner.own_columns().swap_remove(0), Vec::new()), count(lit(1))];
            inner = grouped(inner, &[], measures)?;
        }
        let side = self.named(inner)?;
        let value = side.columns[0].clone();
        let value = if is_counted { only_value(value, side.columns[1].clone()) } else { value };
        self.join(JoinType::Left, side, None)?;
        Ok(value)
    }

    /// `value op ANY (subquery)`, which is unknown if nothing passes and a null is compared.
    fn any(
        &mut self,
        value: Expr,
        op: Operator,
        subquery: &LogicalPlan,
        as_filter: bool,
    ) -> Result<Expr> {
        if let Some(total) = self.total(subquery) {
            return Ok(
                total.either(binary_expr(value, op, total.columns[0].clone()), Some(lit(false)))
            );
        }
        let passes = self.mark(subquery, |item| Some(binary_expr(value.clone(), op, item)))?;
        if as_filter {
            return Ok(passes);
        }
        let has_null = self.mark(subquery, |item| Some(item.is_null()))?;
        let unknown = has_null.or(value.is_null().and(self.mark(subquery, |_| None)?));
        Ok(case(
            [(passes, lit(true)), (unknown, lit(ScalarValue::Boolean(None)))],
            Some(lit(false)),
        ))
    }

    /// Whether the subquery has a row whose first column passes `test`.
    fn mark(
        &mut self,
        subquery: &LogicalPlan,
        test: impl FnOnce(Expr) -> Option<Expr>,
    ) -> Result<Expr> {
        let side = self.side(subquery)?;
        let (mark, test) =
            (Column::new(Some(side.name.as_str()), "mark"), test(side.columns[0].clone()));
        self.join(JoinType::LeftMark, side, test)?;
        Ok(Expr::Column(mark))
    }

    /// Joins the aggregate of a subquery that [`is_total`], if only equalities tie it to these
    /// rows.
    fn total(&mut self, subquery: &LogicalPlan) -> Option<Total> {
        let mut joined = is_total(subquery).then(|| self.clone())?;
        joined.over_total(subquery).ok().inspect(|_| *self = joined)
    }

    fn over_total(&mut self, step: &LogicalPlan) -> Result<Total> {
        if let LogicalPlan::Aggregate(aggregate) = step {
            return self.join_total(aggregate);
        }
        let input = step.inputs()[0];
        let mut total = self.over_total(input)?;
        let over = |expr: &Expr| self.bound(substitute(expr, input.schema(), &total.columns)?);
        match step {
            LogicalPlan::Projection(select) => {
                total.columns = select.expr.iter().map(over).collect::<Result<_>>()?
            }
            LogicalPlan::Filter(filter) => total.conditions.push(over(&filter.predicate)?),
            _ => {}
        }
        Ok(total)
    }

    fn join_total(&mut self, aggregate: &Aggregate) -> Result<Total> {
        if aggregate.aggr_expr.iter().any(Expr::contains_outer) {
            return Err(unsupported("inside an aggregate"));
        }
        let side = self.named(grouped(
            pull_up(&aggregate.input, self.names)?,
            &[],
            aggregate.aggr_expr.clone(),
        )?)?;
        let columns = side.columns.iter().zip(&aggregate.aggr_expr);
        let columns = columns.map(|(total, measure)| {
            or_of_nothing(total.clone(), measure, aggregate.input.schema())
        });
        let columns = columns.collect::<Result<_>>()?;
        self.join(JoinType::Left, side, None)?;
        Ok(Total { columns, conditions: Vec::new() })
    }

    fn lateral(mut self, join: &Join) -> Result<LogicalPlan> {
        if !matches!(join.join_type, JoinType::Inner | JoinType::Left) {
            return Err(unsupported("in this kind of join"));
        }
        let (left, right) = (self.plan.schema().columns(), join.right.schema());
        let keys = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
        let on = conjunction(keys.chain(join.filter.clone()));
        let on =
            |columns: &[Expr]| on.as_ref().map(|on| substitute(on, right, columns)).transpose();
        let columns = match self.total(&join.right) {
            Some(mut total) => {
                total.conditions.extend(on(&total.columns)?);
                if join.join_type == JoinType::Inner {
                    let conditions = std::mem::take(&mut total.conditions);
                    self.plan = self.clone().filter(conditions)?;
                }
                total.columns.iter().map(|column| total.either(column.clone(), None)).collect()
            }
            None => {
                let side = self.side(&join.right)?;
                let columns = side.columns.clone();
                self.join(join.join_type, side, on(&columns)?)?;
                columns
            }
        };
        let named = columns
            .into_iter()
            .zip(right.iter())
            .map(|(column, (table, field))| column.alias_qualified(table.cloned(), field.name()));
        LogicalPlanBuilder::from(self.plan)
            .project(left.into_iter().map(Expr::Column).chain(named))?
            .build()
    }

    fn side(&self, subquery: &LogicalPlan) -> Result<Side> {
        self.named(self.uncorrelated(subquery, |_| true)?)
    }

    /// By taking its conditions out, if the result `will_do`, and otherwise by a further join.
    fn uncorrelated(
        &self,
        subquery: &LogicalPlan,
        will_do: fn(&Uncorrelated) -> bool,
    ) -> Result<Uncorrelated> {
        let refusal = match pull_up(subquery, self.names) {
            Ok(inner) if will_do(&inner) => return Ok(inner),
            Ok(_) => unsupported("and could give several rows for one value"),
            Err(refusal) => refusal,
        };
        self.has_domain.set(true);
        join_to_domain(subquery, &self.rows, self.names)?.ok_or(refusal)
    }

    fn named(&self, inner: Uncorrelated) -> Result<Side> {
        let name = self.names.next("__subquery");
        let qualified = |column: &str| Expr::Column(Column::new(Some(name.as_str()), column));
        let mut own = inner.own_columns();
        own.extend(own.is_empty().then(|| lit(true)));
        let labels: Vec<_> = (0..own.len()).map(|index| format!("{name}_{index}")).collect();
        let exprs = own
            .into_iter()
            .zip(&labels)
            .map(|(column, label)| column.alias(label))
            .chain(inner.carried());
        let plan = LogicalPlanBuilder::from(inner.plan.clone())
            .project(exprs)?
            .alias(name.as_str())?
            .build()?;
        let conditions = inner.conditions.into_iter().map(|condition| {
            let carried = condition.transform_up(|part| match &part {
                Expr::Column(column) => Ok(Transformed::yes(qualified(&column.name))),
                _ => Ok(Transformed::no(part)),
            });
            self.bound(carried?.data)
        });
        let (columns, conditions) = (
            labels.iter().map(|label| qualified(label)).collect(),
            conditions.collect::<Result<_>>()?,
        );
        Ok(Side { plan, columns, conditions, name })
    }

    /// Makes columns of the references to this query. Those to one further out stay.
    fn bound(&self, expr: Expr) -> Result<Expr> {
        let bound = expr.transform_up(|part| match part {
            Expr::OuterReferenceColumn(_, column) if self.plan.schema().has_column(&column) => {
                Ok(Transformed::yes(Expr::Column(column)))
            }
            other => Ok(Transformed::no(other)),
        });
        Ok(bound?.data)
    }

    fn join(&mut self, kind: JoinType, side: Side, test: Option<Expr>) -> Result<()> {
        self.attach(
            kind,
            side.plan,
            Vec::new(),
            conjunction(test.into_iter().chain(side.conditions)),
        )
    }

    /// Only `NOT IN` has `keys` here, and it minds nulls.
    fn attach(
        &mut self,
        kind: JoinType,
        right: LogicalPlan,
        keys: Vec<(Expr, Expr)>,
        filter: Option<Expr>,
    ) -> Result<()> {
        let (left, right, minds_nulls) =
            (Arc::new(std::mem::take(&mut self.plan)), Arc::new(right), !keys.is_empty());
        let (constraint, nulls) = (JoinConstraint::On, NullEquality::NullEqualsNothing);
        self.plan = LogicalPlan::Join(Join::try_new(
            left,
            right,
            keys,
            filter,
            kind,
            constraint,
            nulls,
            minds_nulls,
        )?);
        Ok(())
    }
}

/// Whether `plan` is correlated, and computed from one aggregate with no keys.
fn is_total(plan: &LogicalPlan) -> bool {
    fn has_shape(plan: &LogicalPlan) -> bool {
        match plan {
            LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
            LogicalPlan::Limit(limit) => keeps_first(limit) && has_shape(&limit.input),
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Subquery(_)
            | LogicalPlan::Sort(_) => has_shape(plan.inputs()[0]),
            _ => false,
        }
    }
    has_shape(plan) && is_correlated(plan)
}
