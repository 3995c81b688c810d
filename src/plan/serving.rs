//! Turns a training query into one over a request, whose rows it numbers and keeps.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, ScalarValue};
use datafusion::functions_aggregate::expr_fn::min;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Aggregate, Distinct, DistinctOn, Expr, Filter, LogicalPlan, LogicalPlanBuilder, Projection,
    SubqueryAlias, lit,
};

use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::query::{Input, InputKind};
use crate::warning::Warning;

/// The last column of the request's table: each row's place in it.
pub(crate) const REQUEST_ROW: &str = "__request_row";

/// What a plan for serving has beside its query.
#[derive(Clone)]
pub(crate) struct Served {
    /// The request's table, with [`REQUEST_ROW`].
    pub table: Arc<Input>,
    /// Whether each row of a request must give exactly one.
    pub is_row_wise: bool,
}

/// `whole` with null in each column that is not `used`, and then with [`REQUEST_ROW`].
///
/// The spec has read the request as `seen`, which lacks that column.
pub(super) fn adapt(
    whole: LogicalPlan,
    used: &[bool],
    (seen, table): (&Arc<Input>, &Arc<Input>),
    monitor: &Monitor,
) -> Result<(LogicalPlan, Served)> {
    let whole = with_tables_written_out(whole, seen)?;
    let (mut reads, mut path) = (0, vec![&whole]);
    whole.apply_with_subqueries(|step| {
        reads += usize::from(is_scan_of(step, seen));
        Ok(TreeNodeRecursion::Continue)
    })?;
    while let Some(input) =
        path.last().and_then(|step| step.inputs().into_iter().find(|it| is_over(it, seen)))
    {
        path.push(input);
    }
    if !path.last().is_some_and(|step| is_scan_of(step, seen)) {
        return Err(Error::setting(format!("the query's rows do not come from {}", seen.label))
            .with_help("name the table after its FROM as the input"));
    }
    let spans_rows = |step: &&LogicalPlan| {
        matches!(
            step,
            LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) | LogicalPlan::Distinct(_)
        )
    };
    let changes_rows =
        |step: &&LogicalPlan| spans_rows(step) || matches!(step, LogicalPlan::Unnest(_));
    if reads > 1 || path.iter().any(spans_rows) {
        monitor.warn(Warning::RequestRows, format_args!(
            "the query computes across the rows of {}, and will see only those of each request, and filter them as in training; \
             put all that training saw for a key in its request, or compute such features from a table of their own and join to it",
            seen.label
        ));
    }
    let last_change = path.iter().position(changes_rows);
    let numbered = Numbering { table, last_change }.step(&path, 0)?;
    let columns = numbered.schema().iter().zip(used).map(|((table, field), &is_used)| {
        let column = Expr::Column(Column::new(table.cloned(), field.name()));
        let null = || {
            ScalarValue::try_from(field.data_type())
                .map(|null| lit(null).alias_qualified(table.cloned(), field.name()))
        };
        if is_used { Ok(column) } else { null() }
    });
    let columns = columns.chain([Ok(row(&numbered)?)]).collect::<Result<_, _>>()?;
    let plan = LogicalPlan::Projection(Projection::try_new(columns, Arc::new(numbered))?);
    // Any other use of the request, as in a join of it to itself, reads the same rows.
    let plan = plan.transform_up_with_subqueries(|step| match is_scan_of(&step, seen) {
        true => {
            let own = step.schema().columns().into_iter().map(Expr::Column);
            Ok(Transformed::yes(
                LogicalPlanBuilder::from(scan(&step, table)?).project(own)?.build()?,
            ))
        }
        false => Ok(Transformed::no(step)),
    })?;
    Ok((plan.data, Served { table: Arc::clone(table), is_row_wise: last_change.is_none() }))
}

/// Drops each join of the request to a table of which no column is read, as that of the labels.
/// `plan` is optimized.
pub(super) fn without_unread_joins(
    plan: LogicalPlan,
    table: &Arc<Input>,
) -> Result<Transformed<LogicalPlan>> {
    Ok(plan.transform_down(|step| {
        let LogicalPlan::Projection(select) = &step else { return Ok(Transformed::no(step)) };
        let LogicalPlan::Join(join) = &*select.input else { return Ok(Transformed::no(step)) };
        let own = match [&join.left, &join.right].map(|side| is_over(side, table)) {
            [true, false] => &join.left,
            [false, true] => &join.right,
            _ => return Ok(Transformed::no(step)),
        };
        if !select.expr.iter().all(|expr| reads_only(expr, own.schema())) {
            return Ok(Transformed::no(step));
        }
        Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(
            select.expr.clone(),
            Arc::clone(own),
        )?)))
    })?)
}

fn reads_only(expr: &Expr, schema: &DFSchema) -> bool {
    expr.column_refs().into_iter().all(|column| schema.has_column(column))
}

fn is_scan_of(step: &LogicalPlan, table: &Arc<Input>) -> bool {
    matches!(step, LogicalPlan::TableScan(scan) if Input::of(&scan.source).is_some_and(|it| std::ptr::eq(it, &**table)))
}

fn is_over(step: &LogicalPlan, table: &Arc<Input>) -> bool {
    is_scan_of(step, table) || step.inputs().into_iter().any(|input| is_over(input, table))
}

/// A `CREATE TABLE … AS` over the request is computed for each, as a view would be.
fn with_tables_written_out(plan: LogicalPlan, request: &Arc<Input>) -> Result<LogicalPlan> {
    let written = plan.transform_up_with_subqueries(|step| {
        if let LogicalPlan::TableScan(scan) = &step
            && let Some(Input { kind: InputKind::Computed { plan, .. }, .. }) =
                Input::of(&scan.source)
            && let plan = with_tables_written_out(plan.clone(), request)?
            && is_over(&plan, request)
        {
            let named = SubqueryAlias::try_new(Arc::new(plan), scan.table_name.clone())?;
            return Ok(Transformed::yes(LogicalPlan::SubqueryAlias(named)));
        }
        Ok(Transformed::no(step))
    });
    Ok(written?.data)
}

/// Of `table`, under the name that `step` has.
fn scan(step: &LogicalPlan, table: &Arc<Input>) -> datafusion::error::Result<LogicalPlan> {
    let LogicalPlan::TableScan(own) = step else { return Ok(step.clone()) };
    LogicalPlanBuilder::scan(own.table_name.clone(), Arc::clone(table) as _, None)?.build()
}

fn row(plan: &LogicalPlan) -> datafusion::error::Result<Expr> {
    let (table, field) = plan.schema().qualified_field_with_unqualified_name(REQUEST_ROW)?;
    Ok(Expr::Column(Column::new(table.cloned(), field.name())))
}

struct Numbering<'a> {
    table: &'a Arc<Input>,
    /// The place in the path of the last step that gives other rows than it is given.
    last_change: Option<usize>,
}

impl Numbering<'_> {
    /// `path[at]` with [`REQUEST_ROW`]. The path leads down to the request.
    fn step(&self, path: &[&LogicalPlan], at: usize) -> Result<LogicalPlan> {
        let (step, Some(&below)) = (path[at], path.get(at + 1)) else {
            return Ok(scan(path[at], self.table)?);
        };
        let input = self.step(path, at + 1)?;
        let (row, feeds_change) = (row(&input)?, self.last_change.is_some_and(|last| at > last));
        let first_row = || vec![min(row.clone()).alias(REQUEST_ROW)];
        let refuse = |what: &str| {
            Err(Error::spec(format!("a request cannot stand in {what}"))
                .with_help("make that a view, and name the view as the input"))
        };
        Ok(match step {
            LogicalPlan::Projection(select) => {
                let columns = select.expr.iter().cloned().chain([row]).collect();
                LogicalPlan::Projection(Projection::try_new(columns, Arc::new(input))?)
            }
            LogicalPlan::Sort(_) | LogicalPlan::Limit(_) if !feeds_change => input,
            // It chooses the rows to train on, but for what it says of the tables that are joined.
            LogicalPlan::Filter(filter) if self.last_change.is_none() => {
                let own = path[at + 1..]
                    .iter()
                    .find(|it| !matches!(it, LogicalPlan::Join(_)))
                    .unwrap_or(&below);
                let joining = split_conjunction(&filter.predicate)
                    .into_iter()
                    .filter(|it| !reads_only(it, own.schema()));
                match conjunction(joining.cloned()) {
                    Some(predicate) => {
                        LogicalPlan::Filter(Filter::try_new(predicate, Arc::new(input))?)
                    }
                    None => input,
                }
            }
            LogicalPlan::Aggregate(group) => {
                let measures = [group.aggr_expr.clone(), first_row()].concat();
                LogicalPlan::Aggregate(Aggregate::try_new(
                    Arc::new(input),
                    group.group_expr.clone(),
                    measures,
                )?)
            }
            LogicalPlan::Distinct(Distinct::All(_)) => {
                let keys = step.schema().columns().into_iter().map(Expr::Column).collect();
                LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), keys, first_row())?)
            }
            LogicalPlan::Distinct(Distinct::On(own)) => {
                let columns = own.select_expr.iter().cloned().chain([row]).collect();
                let (keys, order) = (own.on_expr.clone(), own.sort_expr.clone());
                LogicalPlan::Distinct(Distinct::On(DistinctOn::try_new(
                    keys,
                    columns,
                    order,
                    Arc::new(input),
                )?))
            }
            LogicalPlan::Union(_) => return refuse("a UNION, a mix or an interleave"),
            LogicalPlan::Join(join) => {
                use JoinType::*;
                match (join.join_type, std::ptr::eq(&*join.left, below)) {
                    (LeftSemi | LeftAnti, true) if self.last_change.is_none() => input,
                    (Inner, _) | (Left | LeftSemi | LeftAnti, true) | (Right, false) => {
                        with_input(step, below, input)?
                    }
                    _ => return refuse("the side of a join that is filled with nulls"),
                }
            }
            _ => with_input(step, below, input)?,
        })
    }
}

/// `step` with `new` in place of its input `old`.
fn with_input(step: &LogicalPlan, old: &LogicalPlan, new: LogicalPlan) -> Result<LogicalPlan> {
    let inputs = step.inputs().into_iter().map(|input| std::ptr::eq(input, old));
    let (mut is_old, mut new) = (Vec::from_iter(inputs).into_iter(), Some(new));
    let step = step.clone().map_children(|own| {
        Ok(new
            .take_if(|_| is_old.next() == Some(true))
            .map_or(Transformed::no(own), Transformed::yes))
    })?;
    Ok(step.data.recompute_schema()?)
}
