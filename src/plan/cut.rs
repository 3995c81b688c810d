//! The cut: late functions in the final select list move after the snapshot, with whatever is
//! computed from them. The snapshot stores their arguments.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, DFSchemaRef};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, Sort};

use crate::error::Result;
use crate::functions;

pub(super) struct Cut {
    pub once: LogicalPlan,
    /// The columns of `once` that are stored. Any others are the keys of its sort.
    pub stored: DFSchemaRef,
    /// One for each column of the query, over `stored`.
    pub late: Vec<Expr>,
}

impl Cut {
    /// What each column that the cut has named holds, over the query's own columns.
    pub fn definitions(&self) -> HashMap<String, Expr> {
        let mut found = HashMap::new();
        let mut selects = Vec::new();
        let mut step = &self.once;
        while selects.len() < 2
            && matches!(
                step,
                LogicalPlan::Projection(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_)
            )
        {
            selects.extend(matches!(step, LogicalPlan::Projection(_)).then(|| step.expressions()));
            step = step.inputs()[0];
        }
        for expr in selects.into_iter().rev().flatten() {
            if let Expr::Alias(alias) = expr
                && ["early", "stored", "key"].iter().any(|it| {
                    alias.name.strip_prefix(it).is_some_and(|rest| rest.parse::<usize>().is_ok())
                })
            {
                let known = alias.expr.try_as_col().and_then(|it| found.get(&it.name)).cloned();
                found.insert(alias.name, known.unwrap_or(*alias.expr));
            }
        }
        found
    }
}

/// A plan, and expressions over its columns that give the original plan's columns.
struct Halves {
    once: LogicalPlan,
    late: Vec<Expr>,
    sort_keys: Vec<Expr>,
}

/// With `stores_constants`, a column that is a constant is stored like any other.
pub(super) fn cut(plan: LogicalPlan, keep_sort_keys: bool, stores_constants: bool) -> Result<Cut> {
    let Halves { once, late, sort_keys } = split(&plan, stores_constants)?;
    let read: std::collections::HashSet<_> =
        late.iter().flat_map(Expr::column_refs).cloned().collect();
    let stored: Vec<_> = once
        .schema()
        .columns()
        .into_iter()
        .filter(|column| read.contains(column))
        .map(Expr::Column)
        .collect();
    let (mut columns, late) = rename(stored, late, "stored")?;
    let count = columns.len();
    if keep_sort_keys {
        columns.extend(
            sort_keys.into_iter().enumerate().map(|(index, key)| key.alias(format!("key{index}"))),
        );
    }
    let once = LogicalPlan::Projection(Projection::try_new(columns, Arc::new(once))?);
    let stored =
        DFSchema::from_unqualified_fields(once.schema().fields()[..count].into(), HashMap::new())?;
    Ok(Cut { once, stored: Arc::new(stored), late })
}

/// The planner puts such a select above a sort by columns that are not selected.
pub(super) fn only_drops_sort_keys(select: &Projection) -> bool {
    matches!(*select.input, LogicalPlan::Sort(_))
        && select.expr.iter().all(|expr| matches!(expr, Expr::Column(_)))
}

fn split(plan: &LogicalPlan, stores_constants: bool) -> Result<Halves> {
    let whole = || Halves {
        once: plan.clone(),
        late: plan.schema().columns().into_iter().map(Expr::Column).collect(),
        sort_keys: Vec::new(),
    };
    match plan {
        LogicalPlan::Projection(top) if only_drops_sort_keys(top) => {
            let halves = split(&top.input, stores_constants)?;
            let late =
                top.expr.iter().map(|expr| substitute(expr, top.input.schema(), &halves.late));
            Ok(Halves { late: late.collect::<Result<_>>()?, ..halves })
        }
        LogicalPlan::Projection(select) => {
            let exprs: Vec<_> =
                select.expr.iter().map(|expr| expr.clone().unalias_nested().data).collect();
            let mut early = Vec::new();
            exprs
                .iter()
                .try_for_each(|expr| collect_early(expr, &functions::is_late, &mut early))?;
            let is_constant = |expr: &&Expr| !expr.any_column_refs() && !has_late(expr);
            early.extend(exprs.iter().filter(|_| stores_constants).filter(is_constant).cloned());
            // In an order of their own, so that moving or adding a late column stores the same
            // rows.
            early.sort_by_cached_key(|expr| format!("{expr}"));
            early.dedup();
            let (columns, late) = rename(early, exprs, "early")?;
            let once =
                LogicalPlan::Projection(Projection::try_new(columns, Arc::clone(&select.input))?);
            Ok(Halves { once, late, sort_keys: Vec::new() })
        }
        LogicalPlan::Sort(sort) => {
            let halves = split(&sort.input, stores_constants)?;
            let keys = sort
                .expr
                .iter()
                .map(|key| substitute(&key.expr, sort.input.schema(), &halves.late));
            let sort_keys = keys.collect::<Result<Vec<_>>>()?;
            if sort_keys.iter().any(has_late) {
                return Ok(Halves {
                    sort_keys: sort.expr.iter().map(|key| key.expr.clone()).collect(),
                    ..whole()
                });
            }
            let expr = sort
                .expr
                .iter()
                .zip(&sort_keys)
                .map(|(key, expr)| key.with_expr(expr.clone()))
                .collect();
            let once =
                LogicalPlan::Sort(Sort { expr, input: Arc::new(halves.once), fetch: sort.fetch });
            Ok(Halves { once, late: halves.late, sort_keys })
        }
        LogicalPlan::Limit(limit) => {
            let halves = split(&limit.input, stores_constants)?;
            let once = LogicalPlan::Limit(datafusion::logical_expr::Limit {
                input: Arc::new(halves.once),
                ..limit.clone()
            });
            Ok(Halves { once, ..halves })
        }
        _ => Ok(whole()),
    }
}

pub(super) fn contains(expr: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    expr.exists(|part| Ok(test(part))).unwrap_or(false)
}

pub(super) fn has_late(expr: &Expr) -> bool {
    contains(expr, functions::is_late)
}

/// Finds the largest parts of `expr` that read the data and have nothing that `is_late`.
pub(super) fn collect_early(
    expr: &Expr,
    is_late: &dyn Fn(&Expr) -> bool,
    early: &mut Vec<Expr>,
) -> Result<()> {
    expr.apply(|part| {
        let reads_data = contains(part, |inner| match inner {
            Expr::Column(_) | Expr::ScalarSubquery(_) | Expr::Exists(_) => true,
            Expr::InSubquery(_) | Expr::SetComparison(_) => true,
            Expr::ScalarFunction(call) => {
                call.func.signature().volatility != datafusion::logical_expr::Volatility::Immutable
            }
            _ => false,
        });
        if !reads_data {
            return Ok(TreeNodeRecursion::Jump);
        }
        if contains(part, is_late) || needs_lambda(part) {
            return Ok(TreeNodeRecursion::Continue);
        }
        early.push(part.clone());
        Ok(TreeNodeRecursion::Jump)
    })?;
    Ok(())
}

/// Whether `expr` is a lambda, or reads a parameter of one around it.
pub(super) fn needs_lambda(expr: &Expr) -> bool {
    let declares = |name: &String| {
        contains(expr, |part| matches!(part, Expr::Lambda(lambda) if lambda.params.contains(name)))
    };
    matches!(expr, Expr::Lambda(_))
        || contains(
            expr,
            |part| matches!(part, Expr::LambdaVariable(variable) if !declares(&variable.name)),
        )
}

/// Names each of `parts`, and makes `exprs` read them by those names.
pub(super) fn rename(
    parts: Vec<Expr>,
    exprs: Vec<Expr>,
    prefix: &str,
) -> Result<(Vec<Expr>, Vec<Expr>)> {
    let names: HashMap<&Expr, String> =
        parts.iter().enumerate().map(|(index, part)| (part, format!("{prefix}{index}"))).collect();
    let replace = |expr: Expr| match names.get(&expr) {
        Some(name) => Ok(Transformed::new(
            Expr::Column(Column::new_unqualified(name)),
            true,
            TreeNodeRecursion::Jump,
        )),
        None => Ok(Transformed::no(expr)),
    };
    let exprs = exprs
        .into_iter()
        .map(|expr| expr.transform_down(replace).data())
        .collect::<Result<_, _>>()?;
    Ok((
        parts
            .iter()
            .enumerate()
            .map(|(index, part)| part.clone().alias(format!("{prefix}{index}")))
            .collect(),
        exprs,
    ))
}

/// Replaces each column of `schema` in `expr` with the expression in its place in `values`.
pub(super) fn substitute(expr: &Expr, schema: &DFSchema, values: &[Expr]) -> Result<Expr> {
    let replaced = expr.clone().transform_up(|part| {
        Ok(match part.try_as_col().and_then(|column| schema.maybe_index_of_column(column)) {
            Some(index) => Transformed::yes(values[index].clone()),
            None => Transformed::no(part),
        })
    });
    Ok(replaced.data()?)
}
