//! Folds constants, and makes the few rewrites that joins and file statistics depend on. Each holds
//! for nulls and NaN too.

use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::functions::core::coalesce;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::{Between, Exists, InList, InSubquery, ScalarFunction};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::utils::{conjunction, merge_schema, split_conjunction};
use datafusion::logical_expr::{
    BinaryExpr, Case, Expr, LogicalPlan, Operator, Volatility, binary_expr, lit,
};
use datafusion::optimizer::OptimizerConfig;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::rule::{Rewritten, size};
use crate::query::{Exprs, builtin_name, is_builtin};
use crate::rows::batch_of;

/// An expression of up to so many nodes may be evaluated twice.
const CHEAP_NODES: usize = 8;

pub(super) fn step(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let schema = match &plan {
        LogicalPlan::TableScan(scan) => {
            DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())?
        }
        other => merge_schema(&other.inputs()),
    };
    let context = SimplifyContext::builder()
        .with_schema(Arc::new(schema))
        .with_config_options(config.options())
        .with_query_execution_start_time(config.query_execution_start_time())
        .build();
    let names = NamePreserver::new(&plan);
    let simplify = |expr: Expr| {
        let name = names.save(&expr);
        let simpler = expr.transform_up(|part| {
            Ok(Transformed::yes(folded(rewritten(part, &context)?, &context)?))
        })?;
        Ok(simpler.update_data(|expr| name.restore(expr)))
    };
    plan.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(simplify),
        other => simplify(other),
    })
}

fn folded(expr: Expr, context: &SimplifyContext) -> Result<Expr> {
    use Expr::*;
    let can_fold = match &expr {
        ScalarFunction(call) => call.func.signature().volatility != Volatility::Volatile,
        BinaryExpr(_) | Not(_) | Negative(_) | Between(_) | Case(_) | Cast(_) | TryCast(_)
        | InList(_) | Like(_) | SimilarTo(_) | IsNull(_) | IsNotNull(_) | IsTrue(_)
        | IsFalse(_) | IsUnknown(_) | IsNotTrue(_) | IsNotFalse(_) | IsNotUnknown(_) => true,
        _ => false,
    };
    let is_constant = |child: &Expr| match child {
        Literal(..) => Ok(TreeNodeRecursion::Continue),
        _ => Ok(TreeNodeRecursion::Stop),
    };
    if !can_fold || expr.apply_children(is_constant)? == TreeNodeRecursion::Stop {
        return Ok(expr);
    }
    let evaluate = || -> crate::Result<_> {
        let (mut props, nothing) = (ExecutionProps::new(), DFSchema::empty());
        props.config_options = Some(Arc::clone(context.config_options()));
        let compiled = Exprs::compile(std::slice::from_ref(&expr), &nothing, &props)?;
        let row = compiled.evaluate(&batch_of(nothing.inner(), Vec::new(), 1)?, 0..)?;
        Ok(ScalarValue::try_from_array(row.column(0), 0)?)
    };
    match evaluate() {
        Ok(value) => Ok(lit(value)),
        Err(error) if matches!(expr, Cast(_)) => Err(error.into()),
        // It fails again if a row ever needs it.
        Err(_) => Ok(expr),
    }
}

fn rewritten(expr: Expr, context: &SimplifyContext) -> Result<Expr> {
    let compare = |left, op, right| comparison(left, op, right, context);
    Ok(match expr {
        Expr::Alias(alias) => *alias.expr,
        Expr::Not(inner) => negated(*inner),
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            logical(*left, op, *right)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(op) => {
            compare(*left, op, *right)?
        }
        Expr::Between(Between { expr, negated: outside, low, high })
            if size(&expr) <= CHEAP_NODES && !expr.is_volatile() =>
        {
            let within = compare((*expr).clone(), Operator::GtEq, *low)?.and(compare(
                *expr,
                Operator::LtEq,
                *high,
            )?);
            if outside { negated(within) } else { within }
        }
        Expr::InList(InList { expr, mut list, negated }) if list.len() == 1 => match list.remove(0)
        {
            // `x IN ((SELECT …))`, with one pair of brackets too many.
            Expr::ScalarSubquery(subquery) => {
                Expr::InSubquery(InSubquery::new(expr, subquery, negated))
            }
            only => compare(*expr, if negated { Operator::NotEq } else { Operator::Eq }, only)?,
        },
        Expr::InList(test) => narrowed_list(test, context),
        Expr::ScalarFunction(call) => function(call, context)?,
        Expr::AggregateFunction(call) if !is_builtin(&*call.func) => match call.func.simplify() {
            Some(simplify) => simplify(call, context)?,
            None => Expr::AggregateFunction(call),
        },
        Expr::WindowFunction(call) => match call.simplify() {
            Some(simplify) => simplify(*call, context)?,
            None => Expr::WindowFunction(call),
        },
        other => other,
    })
}

fn is_comparison(op: Operator) -> bool {
    use Operator::*;
    matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq)
}

fn negated(expr: Expr) -> Expr {
    match expr {
        Expr::Not(inner) => *inner,
        Expr::IsNull(inner) => Expr::IsNotNull(inner),
        Expr::IsNotNull(inner) => Expr::IsNull(inner),
        Expr::InList(test) => Expr::InList(InList { negated: !test.negated, ..test }),
        Expr::InSubquery(test) => Expr::InSubquery(InSubquery { negated: !test.negated, ..test }),
        Expr::Exists(test) => Expr::Exists(Exists { negated: !test.negated, ..test }),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match (op, op.negate()) {
            (Operator::And, _) => negated(*left).or(negated(*right)),
            (Operator::Or, _) => negated(*left).and(negated(*right)),
            (_, Some(opposite)) => binary_expr(*left, opposite, *right),
            _ => !binary_expr(*left, op, *right),
        },
        other => !other,
    }
}

/// Drops a constant operand, and takes what both arms of an `OR` require out of it.
fn logical(left: Expr, op: Operator, right: Expr) -> Expr {
    let decides = op == Operator::Or;
    let constant = |expr: &Expr| match expr {
        Expr::Literal(ScalarValue::Boolean(value), _) => *value,
        _ => None,
    };
    match (constant(&left), constant(&right)) {
        (Some(value), _) => return if value == decides { left } else { right },
        (_, Some(value)) => return if value == decides { right } else { left },
        _ if op == Operator::And => return left.and(right),
        _ => {}
    }
    let arms = [&left, &right].map(split_conjunction);
    let is_common = |part: &&Expr| arms.iter().all(|arm| arm.contains(part)) && !part.is_volatile();
    let Some(common) = conjunction(arms[0].iter().copied().filter(is_common).cloned()) else {
        return left.or(right);
    };
    match [0, 1]
        .map(|arm| conjunction(arms[arm].iter().copied().filter(|it| !is_common(it)).cloned()))
    {
        [Some(left), Some(right)] => common.and(left.or(right)),
        _ => common,
    }
}

/// With any constant on the right, and in its column's own type where that is exact.
fn comparison(left: Expr, op: Operator, right: Expr, context: &SimplifyContext) -> Result<Expr> {
    let (expr, op, mut value) = match (left, right) {
        (expr, Expr::Literal(value, _)) => (expr, op, value),
        (Expr::Literal(value, _), expr) => (expr, op.swap().unwrap_or(op), value),
        (left, right) => return Ok(binary_expr(left, op, right)),
    };
    if value.is_null() {
        return Ok(lit(ScalarValue::Boolean(None)));
    }
    // DataFusion orders the constants of a filter by their bits.
    match &mut value {
        ScalarValue::Float64(Some(x)) => *x = if x.is_nan() { f64::NAN } else { *x + 0.0 },
        ScalarValue::Float32(Some(x)) => *x = if x.is_nan() { f32::NAN } else { *x + 0.0 },
        _ => {}
    }
    if let Some((inner, own)) = widened(&expr, context)
        && let Some(narrow) = exactly(&value, &own)
    {
        return Ok(binary_expr(inner.clone(), op, lit(narrow)));
    }
    let is_year = matches!(&expr, Expr::ScalarFunction(call)
        if builtin_name(&*call.func) == "date_part"
            && matches!(call.args[..], [_, Expr::Column(_)]));
    let compared = binary_expr(expr, op, lit(value));
    // DataFusion turns a year into a range of times, by which files are skipped.
    if is_year { ExprSimplifier::new(context.clone()).simplify(compared) } else { Ok(compared) }
}

fn narrowed_list(test: InList, context: &SimplifyContext) -> Expr {
    let narrowed = widened(&test.expr, context).and_then(|(inner, own)| {
        let list = test.list.iter().map(|item| exactly(item.as_literal()?, &own).map(lit));
        Some(inner.clone().in_list(list.collect::<Option<_>>()?, test.negated))
    });
    narrowed.unwrap_or(Expr::InList(test))
}

/// If `expr` is a cast that keeps values apart and in order, what it casts, and from which type.
fn widened<'a>(expr: &'a Expr, context: &SimplifyContext) -> Option<(&'a Expr, DataType)> {
    use DataType::*;
    let Expr::Cast(cast) = expr else { return None };
    let from = context.get_data_type(&cast.expr).ok()?;
    let keeps = match (&from, cast.field.data_type()) {
        (Decimal128(_, from), Decimal128(_, to)) => from <= to,
        (Timestamp(from, zone), Timestamp(to, other)) => from <= to && zone == other,
        (Date32, Timestamp(_, None) | Date64) => true,
        (from, Decimal128(_, scale)) => from.is_integer() && *scale >= 0,
        (from, to) => from.is_integer() && to.is_integer() || from.is_string() && to.is_string(),
    };
    keeps.then_some((&cast.expr, from))
}

fn exactly(value: &ScalarValue, to: &DataType) -> Option<ScalarValue> {
    value
        .cast_to(to)
        .ok()
        .filter(|narrow| narrow.cast_to(&value.data_type()).is_ok_and(|it| it == *value))
}

fn function(call: ScalarFunction, context: &SimplifyContext) -> Result<Expr> {
    let ScalarFunction { func, mut args } = call;
    let has_no_null = |list: &Expr| {
        matches!(
            list,
            Expr::Literal(ScalarValue::List(list), _) if list.values().logical_null_count() == 0
        )
    };
    match builtin_name(&*func) {
        "coalesce" | "nvl" => {
            let is_plain = |it: &Expr| {
                size(it) <= 2
                    && !it.exists(|it| Ok(matches!(it, Expr::ScalarFunction(_)))).unwrap_or(true)
            };
            let Some(last) = args.pop() else { return Ok(func.call(args)) };
            if !args.iter().all(is_plain) {
                return Ok(coalesce().call([args, vec![last]].concat()));
            }
            let arms: Vec<_> = args
                .into_iter()
                .map(|it| (Box::new(it.clone().is_not_null()), Box::new(it)))
                .collect();
            return Ok(if arms.is_empty() {
                last
            } else {
                Expr::Case(Case::new(None, arms, Some(Box::new(last))))
            });
        }
        // Their rewrites lose nulls, as in `power(x, 0)`.
        "power" | "log" => return Ok(func.call(args)),
        // With nothing but nulls and empty texts, it would be left with no argument.
        "concat" if args.iter().all(|it| it.as_literal().is_some()) => {
            return Ok(func.call(args));
        }
        "array_has" if !has_no_null(&args[0]) => return Ok(func.call(args)),
        _ => {}
    }
    Ok(match func.simplify(args, context)? {
        ExprSimplifyResult::Original(args) => Expr::ScalarFunction(ScalarFunction { func, args }),
        ExprSimplifyResult::Simplified(simpler) => simpler,
    })
}
