//! What the built-in functions and large constants will take, worked out before they run.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, IntervalMonthDayNanoType, Schema, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::Literal;

use super::step::{ExprNode, ExprStep};
use crate::error::{Error, Result};
use crate::query::allowance::charge;
use crate::query::builtin::builtin_name;
use crate::query::order::ordinals;
use crate::rows::{array_bytes, row_bytes};

/// A chunk's worth of copies of a smaller constant is within the allowance.
const SMALL_CONSTANT_BYTES: usize = 128;
const CONSTANT: &str = "constant";

/// DataFusion copies a constant for each row, wherever a function wants arrays.
pub(super) fn charged_constant(node: &ExprNode, schema: &Schema) -> Result<Option<ExprNode>> {
    let Some(constant) = node.downcast_ref::<Literal>() else { return Ok(None) };
    let bytes = array_bytes(&constant.value().to_array()?);
    if bytes <= SMALL_CONSTANT_BYTES {
        return Ok(None);
    }
    let field = node.return_field(schema)?;
    Ok(Some(ExprStep::new(CONSTANT, vec![Arc::clone(node)], field, move |only, batch| {
        charge(bytes.saturating_mul(batch.num_rows()), "a constant")?;
        Ok(only[0].evaluate(batch)?)
    })))
}

/// The value of what [`charged_constant`] gave.
pub(super) fn large_constant(node: &ExprNode) -> Option<&ScalarValue> {
    node.downcast_ref::<ExprStep>().filter(|step| step.is_named(CONSTANT))?;
    Some(node.children()[0].downcast_ref::<Literal>()?.value())
}

pub(super) fn charged_call(node: &ExprNode, schema: &Schema) -> Result<ExprNode> {
    let (Some(call), return_field) =
        (node.downcast_ref::<ScalarFunctionExpr>(), node.return_field(schema)?)
    else {
        return Ok(Arc::clone(node));
    };
    let gives = return_field.data_type();
    let takes_a_part =
        matches!(builtin_name(call.fun()), "get_field" | "array_element" | "array_slice");
    if gives.is_primitive() || *gives == DataType::Boolean || takes_a_part {
        return Ok(Arc::clone(node));
    }
    let (function, config_options) = (call.fun().clone(), Arc::new(call.config_options().clone()));
    let arg_fields =
        call.args().iter().map(|each| each.return_field(schema)).collect::<Result<Vec<_>, _>>()?;
    ExprStep::instead("call", node, schema, move |arguments, batch| {
        let (name, rows) = (function.name(), batch.num_rows());
        let (mut args, mut held) = (Vec::new(), 0);
        for argument in arguments {
            let value = argument.evaluate(batch)?;
            if let (ColumnarValue::Array(values), true) = (&value, arguments.len() > 1) {
                // Many arguments can each be a copy of one column.
                held += array_bytes(values);
                charge(held / 2, name)?;
            }
            args.push(value);
        }
        let are_constant = args.iter().all(|each| matches!(each, ColumnarValue::Scalar(_)));
        let number_rows = if are_constant { rows.min(1) } else { rows };
        charge(multiplied_bytes(name, &args, number_rows)? as usize, name)?;
        let value = function.invoke_with_args(ScalarFunctionArgs {
            args,
            arg_fields: arg_fields.clone(),
            number_rows,
            return_field: Arc::clone(&return_field),
            config_options: Arc::clone(&config_options),
        })?;
        match value {
            ColumnarValue::Array(values) if values.len() == rows => {
                Ok(ColumnarValue::Array(values))
            }
            ColumnarValue::Array(values) if values.len() == 1 && are_constant => {
                charge(array_bytes(&values).saturating_mul(rows), name)?;
                Ok(ColumnarValue::Scalar(ScalarValue::try_from_array(&values, 0)?))
            }
            ColumnarValue::Array(_) => Err(Error::internal(format!("{name} lost rows"))),
            constant => Ok(constant),
        }
    })
}

/// For a function whose result can be any multiple of its arguments, about its size. Floats,
/// since the products can pass any integer.
fn multiplied_bytes(name: &str, arguments: &[ColumnarValue], rows: usize) -> Result<f64> {
    let each = |at: usize, measure: &dyn Fn(&ArrayRef) -> Result<Vec<f64>>| match &arguments[at] {
        ColumnarValue::Array(values) => measure(values),
        ColumnarValue::Scalar(value) => Ok(vec![measure(&value.to_array()?)?[0]; rows]),
    };
    let (number, size) = (|at| each(at, &numbers), |at| each(at, &sizes));
    let product = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a.max(0.0) * b).sum();
    let constant = |value: f64| vec![value; rows];
    Ok(match (name, arguments.len()) {
        ("range" | "generate_series", 1) => product(number(0)?, constant(8.0)),
        ("range" | "generate_series", count) => {
            let steps = if count > 2 { number(2)? } else { constant(1.0) };
            let spans = number(1)?.into_iter().zip(number(0)?).map(|(end, start)| end - start);
            let items = spans.zip(steps).map(|(span, step)| span / step);
            product(items.filter(|items| items.is_finite()).collect(), constant(8.0))
        }
        ("repeat" | "array_repeat", 2) => product(number(1)?, size(0)?),
        ("array_resize", 2) => product(number(1)?, constant(16.0)),
        ("array_resize", 3) => product(number(1)?, size(2)?),
        ("lpad" | "rpad", 2..) => product(number(1)?, constant(2.0)),
        ("replace", 3) => {
            let places = size(0)?.into_iter().zip(size(1)?).map(|(all, one)| all / one.max(1.0));
            product(places.collect(), size(2)?)
        }
        ("regexp_replace", 4) => product(size(0)?, size(2)?),
        ("array_to_string", 2..) => product(each(0, &lengths)?, size(1)?),
        ("array_replace_all" | "array_replace_n", 3..) => product(each(0, &lengths)?, size(2)?),
        _ => 0.0,
    })
}

/// Times and intervals count in seconds. A null is NaN, which makes nothing.
fn numbers(values: &ArrayRef) -> Result<Vec<f64>> {
    const DAY: f64 = 86_400.0;
    let unit = match values.data_type() {
        DataType::Interval(_) => {
            let interval = DataType::Interval(arrow::datatypes::IntervalUnit::MonthDayNano);
            let values = cast(values, &interval)?;
            let seconds = values.as_primitive::<IntervalMonthDayNanoType>().iter().map(|it| {
                it.map_or(f64::NAN, |it| {
                    (f64::from(it.months) * 30.0 + f64::from(it.days)) * DAY
                        + it.nanoseconds as f64 / 1e9
                })
            });
            return Ok(seconds.collect());
        }
        DataType::Date32 => DAY,
        DataType::Date64 | DataType::Timestamp(TimeUnit::Millisecond, _) => 1e-3,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1e-6,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => 1e-9,
        _ => 1.0,
    };
    Ok(ordinals(values)?.iter().map(|it| it.map_or(f64::NAN, |it| it as f64 * unit)).collect())
}

fn sizes(values: &ArrayRef) -> Result<Vec<f64>> {
    let offset_bytes = match values.data_type() {
        DataType::Utf8 => 4.0,
        DataType::LargeUtf8 => 8.0,
        DataType::Utf8View => 16.0,
        _ => 0.0,
    };
    let sizes = row_bytes(std::slice::from_ref(values), values.len()).into_iter();
    Ok(sizes.map(|bytes| f64::from(bytes) - offset_bytes).collect())
}

/// The items of each list.
pub(super) fn lengths(lists: &ArrayRef) -> Result<Vec<f64>> {
    if !lists.data_type().is_list() {
        return Ok(vec![0.0; lists.len()]);
    }
    let lengths = cast(&arrow::compute::kernels::length::length(lists)?, &DataType::Int64)?;
    Ok(lengths.as_primitive::<Int64Type>().iter().map(|it| it.unwrap_or(0) as f64).collect())
}
