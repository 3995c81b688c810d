//! Runs a subquery for all the outer values that it reads at once, by joining it to those.
//!
//! This is Neumann and Kemper's general way, for what `correlated.rs` cannot take apart.

use std::sync::Arc;

use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType};
use datafusion::error::Result;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprFunctionExt, FetchType, Filter, Join, Limit, LogicalPlan,
    LogicalPlanBuilder, Operator, Projection, SkipType, Sort, SortExpr, Union, Window, binary_expr,
    lit,
};

use super::correlated::{Uncorrelated, or_of_nothing, unsupported};

/// `None` if `subquery` reads nothing of `outer`.
pub(super) fn join_to_domain(
    subquery: &LogicalPlan,
    outer: &LogicalPlan,
    names: &AliasGenerator,
) -> Result<Option<Uncorrelated>> {
    let mut read = outer_references(subquery)?;
    read.retain(|it| matches!(it, Expr::OuterReferenceColumn(_, column) if outer.schema().has_column(column)));
    let columns = read.iter().filter_map(|it| match it {
        Expr::OuterReferenceColumn(_, column) => Some((column.clone(), names.next("__outer"))),
        _ => None,
    });
    let columns: Vec<_> = columns.collect();
    if columns.is_empty() {
        return Ok(None);
    }
    let values = columns.iter().map(|(column, name)| Expr::Column(column.clone()).alias(name));
    let values = Projection::try_new(values.collect(), Arc::new(outer.clone()))?;
    let keys = columns.iter().map(|it| unqualified(&it.1)).collect();
    let distinct = Aggregate::try_new(Arc::new(LogicalPlan::Projection(values)), keys, Vec::new())?;
    let domain = Domain { values: LogicalPlan::Aggregate(distinct), columns, names };
    let conditions =
        read.into_iter().zip(domain.keys()).map(|(outer, own)| same(outer, own)).collect();
    let is_single = unwrapped(subquery).max_rows().is_some_and(|rows| rows <= 1);
    let (plan, carried) =
        (domain.join(subquery)?, domain.columns.into_iter().map(|it| it.1).collect());
    Ok(Some(Uncorrelated { plan, conditions, carried, fixed: Some(Vec::new()), is_single }))
}

fn outer_references(plan: &LogicalPlan) -> Result<Vec<Expr>> {
    let mut found = Vec::<Expr>::new();
    plan.apply_with_subqueries(|step| {
        step.apply_expressions(|expr| {
            expr.apply(|part| {
                if let Expr::OuterReferenceColumn(_, column) = part
                    && !found
                        .iter()
                        .any(|it| matches!(it, Expr::OuterReferenceColumn(_, own) if own == column))
                {
                    found.push(part.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(found)
}

fn unwrapped(plan: &LogicalPlan) -> &LogicalPlan {
    if let LogicalPlan::Subquery(inner) = plan { unwrapped(&inner.subquery) } else { plan }
}

fn unqualified(name: &str) -> Expr {
    Expr::Column(Column::new_unqualified(name))
}

fn same(a: Expr, b: Expr) -> Expr {
    binary_expr(a, Operator::IsNotDistinctFrom, b)
}

fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

/// The distinct outer values.
struct Domain<'a> {
    values: LogicalPlan,
    /// Each outer column, and its name here.
    columns: Vec<(Column, String)>,
    names: &'a AliasGenerator,
}

impl Domain<'_> {
    fn keys(&self) -> Vec<Expr> {
        self.columns.iter().map(|it| unqualified(&it.1)).collect()
    }

    fn is_read_by(&self, plan: &LogicalPlan) -> Result<bool> {
        let is_ours = |it: &Expr| matches!(it, Expr::OuterReferenceColumn(_, column) if self.columns.iter().any(|it| it.0 == *column));
        Ok(outer_references(plan)?.iter().any(is_ours))
    }

    fn bound(&self, expr: &Expr) -> Result<Expr> {
        let bound = expr.clone().unalias_nested().data.transform_up(|part| {
            let Expr::OuterReferenceColumn(_, column) = &part else {
                return Ok(Transformed::no(part));
            };
            let own = self.columns.iter().find(|it| it.0 == *column);
            Ok(own.map_or(Transformed::no(part), |own| Transformed::yes(unqualified(&own.1))))
        });
        Ok(bound?.data)
    }

    fn all_bound(&self, exprs: &[Expr]) -> Result<Vec<Expr>> {
        exprs.iter().map(|expr| self.bound(expr)).collect()
    }

    fn order(&self, sort: &Sort) -> Result<Vec<SortExpr>> {
        sort.expr.iter().map(|key| Ok(key.with_expr(self.bound(&key.expr)?))).collect()
    }

    /// `values` under the names of `step`'s columns, and then the domain's.
    fn named_as(
        &self,
        step: &LogicalPlan,
        values: Vec<Expr>,
        input: LogicalPlan,
    ) -> Result<LogicalPlan> {
        let named = values.into_iter().zip(step.schema().iter()).map(|(value, (table, field))| {
            let is_named = value.try_as_col() == Some(&Column::new(table.cloned(), field.name()));
            if is_named { value } else { value.alias_qualified(table.cloned(), field.name()) }
        });
        Projection::try_new(named.chain(self.keys()).collect(), Arc::new(input))
            .map(LogicalPlan::Projection)
    }

    /// As [`Self::named_as`], for an `input` that has `step`'s columns in order, among the
    /// domain's.
    fn tidied(&self, step: &LogicalPlan, input: LogicalPlan) -> Result<LogicalPlan> {
        let (keys, mut own) = (self.keys(), columns_of(&input));
        own.retain(|column| !keys.contains(column));
        self.named_as(step, own, input)
    }

    /// The rows of `step` for each value of the domain, whose columns come last.
    fn join(&self, step: &LogicalPlan) -> Result<LogicalPlan> {
        if !self.is_read_by(step)? {
            return LogicalPlanBuilder::from(step.clone()).cross_join(self.values.clone())?.build();
        }
        let input = || self.join(step.inputs()[0]).map(Arc::new);
        let joined = match step {
            LogicalPlan::Subquery(inner) => self.join(&inner.subquery)?,
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Extension(_) => {
                Arc::unwrap_or_clone(input()?)
            }
            LogicalPlan::Projection(select) => {
                return self.named_as(
                    step,
                    self.all_bound(&select.expr)?,
                    Arc::unwrap_or_clone(input()?),
                );
            }
            LogicalPlan::Filter(filter) => {
                LogicalPlan::Filter(Filter::try_new(self.bound(&filter.predicate)?, input()?)?)
            }
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
                LogicalPlan::Sort(Sort { expr: self.order(sort)?, input: input()?, fetch: None })
            }
            LogicalPlan::Limit(limit) => self.limited(limit, &limit.input)?,
            LogicalPlan::Distinct(Distinct::All(_)) => {
                LogicalPlan::Distinct(Distinct::All(input()?))
            }
            LogicalPlan::Aggregate(group)
                if !matches!(group.group_expr[..], [Expr::GroupingSet(_)]) =>
            {
                self.aggregated(group)?
            }
            LogicalPlan::Window(window) => {
                let mut calls = self.all_bound(&window.window_expr)?;
                for call in &mut calls {
                    if let Expr::WindowFunction(own) = call {
                        own.params.partition_by.extend(self.keys());
                    }
                    *call = call.clone().alias(self.names.next("__window"));
                }
                LogicalPlan::Window(Window::try_new(calls, input()?)?)
            }
            LogicalPlan::Unnest(unnest) => LogicalPlanBuilder::from(input()?)
                .unnest_columns_with_options(unnest.exec_columns.clone(), unnest.options.clone())?
                .build()?,
            LogicalPlan::Union(union) => {
                let arms = union.inputs.iter().map(|arm| self.join(arm).map(Arc::new));
                LogicalPlan::Union(Union::try_new_with_loose_types(arms.collect::<Result<_>>()?)?)
            }
            LogicalPlan::Join(join) => self.joined(join)?,
            _ => return Err(unsupported("in VALUES or beside grouping sets")),
        };
        self.tidied(step, joined)
    }

    fn limited(&self, limit: &Limit, input: &LogicalPlan) -> Result<LogicalPlan> {
        let (rows, order) = match input {
            LogicalPlan::Projection(select) if matches!(*select.input, LogicalPlan::Sort(_)) => {
                return self.named_as(
                    input,
                    self.all_bound(&select.expr)?,
                    self.limited(limit, &select.input)?,
                );
            }
            LogicalPlan::Sort(sort) => (&*sort.input, self.order(sort)?),
            other => (other, Vec::new()),
        };
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(unsupported("in its LIMIT"));
        };
        let (name, rows) = (self.names.next("__place"), self.join(rows)?);
        let place = row_number().partition_by(self.keys()).order_by(order).build()?.alias(&name);
        let end = fetch.map_or(u64::MAX, |fetch| skip.saturating_add(fetch) as u64);
        let is_kept =
            unqualified(&name).gt(lit(skip as u64)).and(unqualified(&name).lt_eq(lit(end)));
        let own = columns_of(&rows);
        let numbered = LogicalPlan::Window(Window::try_new(vec![place], Arc::new(rows))?);
        LogicalPlanBuilder::from(numbered).filter(is_kept)?.project(own)?.build()
    }

    fn aggregated(&self, group: &Aggregate) -> Result<LogicalPlan> {
        let named = |exprs| {
            let bound = self.all_bound(exprs)?.into_iter();
            Ok::<_, datafusion::error::DataFusionError>(Vec::from_iter(
                bound.map(|it| it.alias(self.names.next("__value"))),
            ))
        };
        let (keys, input) =
            ([named(&group.group_expr)?, self.keys()].concat(), self.join(&group.input)?);
        let groups = LogicalPlan::Aggregate(Aggregate::try_new(
            Arc::new(input),
            keys,
            named(&group.aggr_expr)?,
        )?);
        if !group.group_expr.is_empty() {
            return Ok(groups);
        }
        // A total has its row even for a value that no row matches.
        let totals = columns_of(&groups).split_off(self.columns.len());
        let totals = totals.into_iter().zip(&group.aggr_expr).map(|(total, measure)| {
            Ok(or_of_nothing(total, measure, group.input.schema())?
                .alias(self.names.next("__value")))
        });
        let columns = [totals.collect::<Result<Vec<_>>>()?, self.keys()].concat();
        let (groups, is_same) = self.renamed(groups)?;
        LogicalPlanBuilder::from(self.values.clone())
            .join_on(groups, JoinType::Left, is_same)?
            .project(columns)?
            .build()
    }

    /// `plan` with other names for the domain's columns, and the test that they equal the usual
    /// ones.
    fn renamed(&self, plan: LogicalPlan) -> Result<(LogicalPlan, Option<Expr>)> {
        let (keys, mut tests) = (self.keys(), Vec::new());
        let columns = columns_of(&plan).into_iter().map(|column| {
            if !keys.contains(&column) {
                return column;
            }
            let name = self.names.next("__outer");
            tests.push(same(column.clone(), unqualified(&name)));
            column.alias(name)
        });
        let renamed = Projection::try_new(columns.collect(), Arc::new(plan))?;
        Ok((LogicalPlan::Projection(renamed), conjunction(tests)))
    }

    fn joined(&self, join: &Join) -> Result<LogicalPlan> {
        use JoinType::*;
        if !matches!(join.join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark) {
            return Err(unsupported("inside a RIGHT or FULL join"));
        }
        let filter = join.filter.as_ref().map(|filter| self.bound(filter)).transpose()?;
        let own = columns_of(&LogicalPlan::Join(join.clone()));
        let (right, is_same) = match self.is_read_by(&join.right)? {
            true if join.null_aware
                || join.join_type == LeftMark
                || crate::query::AsOfTerms::of(join).is_some() =>
            {
                return Err(unsupported("inside an ASOF join or a further subquery"));
            }
            true => self.renamed(self.join(&join.right)?)?,
            false => (LogicalPlan::clone(&join.right), None),
        };
        let (left, right) = (Arc::new(self.join(&join.left)?), Arc::new(right));
        let filter = conjunction(filter.into_iter().chain(is_same));
        let joined =
            LogicalPlan::Join(Join { left, right, filter, ..join.clone() }).recompute_schema()?;
        Projection::try_new([own, self.keys()].concat(), Arc::new(joined))
            .map(LogicalPlan::Projection)
    }
}
