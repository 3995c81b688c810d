//! A step that passes its rows on, and keeps DataFusion from seeing two steps together.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, FunctionalDependencies};
use datafusion::error::Result;
use datafusion::logical_expr::{
    Expr, Extension, LogicalPlan, Projection, UserDefinedLogicalNodeCore,
};
use datafusion::optimizer::OptimizerConfig;

use super::rule::Rewritten;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Barrier {
    input: LogicalPlan,
    /// The input's, with no functional dependencies.
    schema: DFSchemaRef,
    /// Nothing that is done above it changes how its input is run.
    is_opaque: bool,
}

impl Barrier {
    fn new(input: LogicalPlan, is_opaque: bool) -> Result<Self> {
        let schema = input.schema().as_ref().clone();
        let schema =
            Arc::new(schema.with_functional_dependencies(FunctionalDependencies::empty())?);
        Ok(Self { input, schema, is_opaque })
    }
}

/// For a plan that is to be run twice. Its draws, its ties and the last digits of its sums follow
/// from the order of its rows, which the optimizer could make differ.
pub(super) fn repeatable(plan: &LogicalPlan) -> Result<LogicalPlan> {
    use LogicalPlan::{Aggregate, Distinct, Limit, Window};
    let minds_order = |step: &LogicalPlan| {
        Ok(matches!(step, Aggregate(_) | Distinct(_) | Limit(_) | Window(_))
            || step.expressions().iter().any(Expr::is_volatile))
    };
    Ok(match plan.exists(minds_order)? {
        true => {
            LogicalPlan::Extension(Extension { node: Arc::new(Barrier::new(plan.clone(), true)?) })
        }
        false => plan.clone(),
    })
}

pub(super) fn place(plan: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    fn rebuild(plan: LogicalPlan) -> Rewritten {
        let below =
            plan.map_subqueries(rebuild)?.transform_data(|plan| plan.map_children(rebuild))?;
        let (mut plan, mut changed) = (below.data, below.transformed);
        if needs_one(&plan) {
            let barrier = |input| {
                let node = Arc::new(Barrier::new(input, false)?);
                Ok(Transformed::yes(LogicalPlan::Extension(Extension { node })))
            };
            (plan, changed) = (plan.map_children(barrier)?.data, true);
        }
        Ok(if changed { Transformed::yes(plan.recompute_schema()?) } else { Transformed::no(plan) })
    }
    rebuild(plan)
}

fn needs_one(plan: &LogicalPlan) -> bool {
    match plan {
        // DataFusion says that a key of the input still tells these steps' rows apart.
        LogicalPlan::Aggregate(_) | LogicalPlan::Unnest(_) => {
            !plan.inputs()[0].schema().functional_dependencies().is_empty()
        }
        LogicalPlan::Projection(upper) => match &*upper.input {
            LogicalPlan::Projection(lower) => redefines(lower) || upper.expr.iter().any(captures),
            _ => false,
        },
        _ => false,
    }
}

/// As in `x + 1 AS x`. Of two such that are alike, DataFusion would drop one.
fn redefines(select: &Projection) -> bool {
    let mut columns = select.schema.columns().into_iter().zip(&select.expr);
    columns.any(|(column, expr)| {
        !matches!(expr, Expr::Column(_)) && expr.column_refs().contains(&column)
    })
}

/// Whether a lambda reads a column. Put in its place, that would be computed or drawn for each
/// item.
pub(super) fn captures(expr: &Expr) -> bool {
    expr.exists(|part| Ok(matches!(part, Expr::Lambda(_)) && part.any_column_refs()))
        .unwrap_or(true)
}

impl PartialOrd for Barrier {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.input.partial_cmp(&other.input)
    }
}

impl UserDefinedLogicalNodeCore for Barrier {
    fn name(&self) -> &str {
        "Barrier"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        let fields = self.schema.fields().iter().filter(|_| self.is_opaque);
        fields.map(|field| field.name().clone()).collect()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Self::new(inputs.swap_remove(0), self.is_opaque)
    }

    fn necessary_children_exprs(&self, wanted: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![if self.is_opaque {
            (0..self.schema.fields().len()).collect()
        } else {
            wanted.to_vec()
        }])
    }

    fn supports_limit_pushdown(&self) -> bool {
        !self.is_opaque
    }
}
