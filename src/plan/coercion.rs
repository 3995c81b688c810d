//! Runs before DataFusion casts operands to a common type, and takes the cases where it would
//! guess.

use arrow::datatypes::{DataType, TimeUnit};
use arrow::temporal_conversions::NANOSECONDS_IN_DAY;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::functions_nested::length::array_length_udf;
use datafusion::functions_nested::range::gen_series_udf;
use datafusion::logical_expr::expr::{ScalarFunction, WindowFunction};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, WindowFrameBound, WindowFrameUnits,
    cast, lit, when,
};

use crate::error::Error;
use crate::functions::{MACRO_ARGUMENT, NAMED};
use crate::query::{builtin_name, builtin_window_name};

pub(super) fn correct(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    plan.transform_up_with_subqueries(|step| {
        let (schema, names) = (merge_schema(&step.inputs()), NamePreserver::new(&step));
        if let LogicalPlan::Join(join) = &step {
            join.on.iter().try_for_each(|(left, right)| check_compared(left, [right], &schema))?;
        }
        step.map_expressions(|expr| {
            let corrected = expr.clone().transform_up(|part| correct_one(part, &schema))?;
            Ok(match corrected.transformed {
                true => Transformed::yes(names.save(&expr).restore(corrected.data)),
                false => corrected,
            })
        })
    })
}

fn correct_one(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use Operator::*;
    match &mut expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom,
            right,
        }) => check_compared(left, [&**right], schema)?,
        Expr::BinaryExpr(BinaryExpr { left, op: Plus | Minus, right }) => {
            let changed = keep_fraction(left, right, schema) || keep_fraction(right, left, schema);
            return Ok(Transformed::new_transformed(expr, changed));
        }
        Expr::Between(test) => check_compared(&test.expr, [&*test.low, &*test.high], schema)?,
        Expr::InList(test) => check_compared(&test.expr, &test.list, schema)?,
        Expr::InSubquery(test) => {
            check_compared(&test.expr, [&Expr::ScalarSubquery(test.subquery.clone())], schema)?
        }
        Expr::ScalarFunction(call) if builtin_name(&*call.func) == "character_length" => {
            // It would count the characters of the list as printed.
            if let [list] = &call.args[..]
                && list.get_type(schema).is_ok_and(|it| it.is_list())
            {
                let items = array_length_udf().call(vec![list.clone()]);
                return Ok(Transformed::yes(cast(items, DataType::Int32)));
            }
        }
        Expr::ScalarFunction(call) if call.name() == NAMED => check_captured(&call.args)?,
        Expr::ScalarFunction(call) => {
            return Ok(correct_dates(call, schema)?.map_or(Transformed::no(expr), Transformed::yes));
        }
        Expr::WindowFunction(call) => {
            let changed = correct_frame(call, schema)? | keep_default(call, schema);
            return Ok(Transformed::new_transformed(expr, changed));
        }
        _ => {}
    }
    Ok(Transformed::no(expr))
}

/// A macro's argument is of the calling query, so in its subquery it has only outer columns.
fn check_captured(marked: &[Expr]) -> Result<()> {
    let [value, label] = marked else { return Ok(()) };
    let captured = value.column_refs().into_iter().map(|it| &it.name).min();
    let Some(name) = captured.filter(|_| *label == lit(MACRO_ARGUMENT)) else { return Ok(()) };
    Err(Error::spec(format!(
        "a macro is given \"{name}\", and its subquery has a column of that name too"
    ))
    .with_help(format!(
        "pass it with its table, as in t.{name}, by an alias that the macro does not use"
    ))
    .into())
}

/// Over dates, DataFusion drops the hours of a step, and its `range` stops a whole step early.
fn correct_dates(call: &ScalarFunction, schema: &DFSchema) -> Result<Option<Expr>> {
    let (name @ ("range" | "generate_series"), [start, stop, step]) =
        (builtin_name(&*call.func), &call.args[..])
    else {
        return Ok(None);
    };
    let types = [start, stop].map(|end| end.get_type(schema).unwrap_or(DataType::Null));
    let is_date = |it: &DataType| matches!(it, DataType::Date32 | DataType::Date64);
    if !types.iter().any(is_date) || types.iter().any(|it| matches!(it, DataType::Timestamp(..))) {
        return Ok(None);
    }
    let [mut start, mut stop] = [start, stop].map(|end| cast(end.clone(), DataType::Date32));
    if keep_fraction(&mut start, step, schema) & keep_fraction(&mut stop, step, schema) {
        return Ok(Some(call.func.call(vec![start, stop, step.clone()])));
    } else if name != "range" {
        return Ok(None);
    }
    let day = || lit(ScalarValue::new_interval_mdn(0, 1, 0));
    let falls = (start.clone() + step.clone()).lt(start.clone());
    let last = when(falls, stop.clone() + day()).otherwise(stop - day())?;
    Ok(Some(gen_series_udf().call(vec![start, last, step.clone()])))
}

/// Gives `time` a finer unit if `interval` has a part of its own, which DataFusion would drop.
fn keep_fraction(time: &mut Expr, interval: &Expr, schema: &DFSchema) -> bool {
    let interval = match interval {
        Expr::Cast(to) => to.expr.as_literal().and_then(|it| it.cast_to(to.field.data_type()).ok()),
        other => other.as_literal().cloned(),
    };
    let Some(ScalarValue::IntervalMonthDayNano(Some(interval))) = interval else { return false };
    let (nanoseconds, zone) = match time.get_type(schema) {
        Ok(DataType::Date32) => (NANOSECONDS_IN_DAY, None),
        Ok(DataType::Timestamp(TimeUnit::Second, zone)) => (1_000_000_000, zone),
        Ok(DataType::Timestamp(TimeUnit::Millisecond, zone)) => (1_000_000, zone),
        _ => return false,
    };
    if interval.nanoseconds % nanoseconds == 0 {
        return false;
    }
    *time = cast(time.clone(), DataType::Timestamp(TimeUnit::Nanosecond, zone));
    true
}

/// DataFusion would cut the default of `lag(n, 1, 0.5)` to a whole number.
fn keep_default(call: &mut WindowFunction, schema: &DFSchema) -> bool {
    let is_shift = matches!(builtin_window_name(&call.fun), "lag" | "lead");
    let [value, _, Expr::Literal(ScalarValue::Float64(Some(default)), _)] =
        &mut call.params.args[..]
    else {
        return false;
    };
    let is_cut = default.fract() != 0.0 && value.get_type(schema).is_ok_and(|it| it.is_integer());
    if is_shift && is_cut {
        *value = cast(value.clone(), DataType::Float64);
    }
    is_shift && is_cut
}

/// DataFusion takes a whole number that is compared with a date as days since 1970.
fn check_compared<'a>(
    value: &Expr,
    others: impl IntoIterator<Item = &'a Expr>,
    schema: &DFSchema,
) -> Result<()> {
    let Ok(own) = value.get_type(schema) else { return Ok(()) };
    let is_time =
        |it: &DataType| matches!(it, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..));
    let clashes = |other: DataType| {
        own.is_integer() && is_time(&other) || is_time(&own) && other.is_integer()
    };
    if !others.into_iter().any(|other| other.get_type(schema).is_ok_and(clashes)) {
        return Ok(());
    }
    Err(Error::spec("a whole number is compared with a date or a time, and it could count days, seconds or anything else")
        .with_help("say which: to_timestamp_seconds(n), to_timestamp_millis(n), or n::INT::DATE for days since 1970")
        .into())
}

/// A bare number in a `RANGE` frame counts days over dates, where DataFusion would take months.
/// Tells whether the call changed.
fn correct_frame(call: &mut WindowFunction, schema: &DFSchema) -> Result<bool> {
    let frame = &mut call.params.window_frame;
    let (WindowFrameUnits::Range, [key]) = (frame.units, &mut call.params.order_by[..]) else {
        return Ok(false);
    };
    let (key_type, mut changed) = (key.expr.get_type(schema)?, false);
    for bound in [&mut frame.start_bound, &mut frame.end_bound] {
        let (WindowFrameBound::Preceding(ScalarValue::Utf8(Some(offset)))
        | WindowFrameBound::Following(ScalarValue::Utf8(Some(offset)))) = bound
        else {
            continue;
        };
        if offset.parse::<f64>().is_err() {
            continue;
        }
        match &key_type {
            DataType::Date32 | DataType::Date64 => *offset += " days",
            DataType::Timestamp(..) => {
                return Err(Error::spec(format!(
                    "the offset {offset} of a frame over times has no unit"
                ))
                .with_help(format!(
                    "write an interval, as in RANGE INTERVAL '{offset} days' PRECEDING"
                ))
                .into());
            }
            // DataFusion takes an offset that the key's type cannot hold as no bound at all.
            narrow
                if narrow.is_integer()
                    && ScalarValue::try_from_string(offset.clone(), narrow).is_err() =>
            {
                let wide =
                    if offset.parse::<i64>().is_ok() { DataType::Int64 } else { DataType::Float64 };
                key.expr = cast(key.expr.clone(), wide);
            }
            _ => continue,
        }
        changed = true;
    }
    Ok(changed)
}
