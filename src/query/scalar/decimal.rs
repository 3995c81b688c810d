//! A short way to add, subtract and multiply decimals whose digits fit in 64 bits.
//!
//! No such result overflows 128 bits, and Arrow's check for that costs far more than the product.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Datum, Decimal128Array, Scalar};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Schema};
use arrow::error::ArrowError;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::expressions::BinaryExpr;

use super::step::{ExprNode, ExprStep};
use crate::error::Result;

type ArrowKernel = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;

/// What takes the place of `node`, if it is such a sum, difference or product.
pub(super) fn arithmetic(node: &ExprNode, schema: &Schema) -> Result<Option<ExprNode>> {
    let Some(binary) = node.downcast_ref::<BinaryExpr>() else { return Ok(None) };
    let op = *binary.op();
    let general: ArrowKernel = match op {
        Operator::Plus => numeric::add,
        Operator::Minus => numeric::sub,
        Operator::Multiply => numeric::mul,
        _ => return Ok(None),
    };
    let (DataType::Decimal128(_, left_scale), DataType::Decimal128(_, right_scale)) =
        (binary.left().data_type(schema)?, binary.right().data_type(schema)?)
    else {
        return Ok(None);
    };
    let factor = |own: i8| 10i64.checked_pow(own.abs_diff(left_scale.max(right_scale)).into());
    let factors = factor(left_scale).zip(factor(right_scale));
    let step = ExprStep::instead("decimal", node, schema, move |sides, batch| {
        let values = [sides[0].evaluate(batch)?, sides[1].evaluate(batch)?];
        let [left, right] = values.each_ref().map(|value| match value {
            ColumnarValue::Array(values) => Ok(Arc::clone(values)),
            ColumnarValue::Scalar(value) => value.to_array(),
        });
        let (left, right) = (left?, right?);
        let are_constant = values.each_ref().map(|it| matches!(it, ColumnarValue::Scalar(_)));
        let short = match (op, factors) {
            (Operator::Multiply, _) => of_short([&left, &right], are_constant, product),
            (_, Some((first, second))) => {
                let second = if op == Operator::Minus { -second } else { second };
                of_short([&left, &right], are_constant, |a, b| {
                    product(a, first) + product(b, second)
                })
            }
            _ => None,
        };
        let result = match short {
            // Arrow still says what the type is.
            Some(values) => {
                let data_type = general(&left.slice(0, 0), &right.slice(0, 0))?.data_type().clone();
                Arc::new(Decimal128Array::from(values).with_data_type(data_type))
            }
            None => general(&*datum(left, are_constant[0]), &*datum(right, are_constant[1]))?,
        };
        Ok(match are_constant {
            [true, true] => ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?),
            _ => ColumnarValue::Array(result),
        })
    });
    step.map(Some)
}

fn product(a: i64, b: i64) -> i128 {
    i128::from(a) * i128::from(b)
}

fn datum(values: ArrayRef, is_constant: bool) -> Box<dyn Datum> {
    if is_constant { Box::new(Scalar::new(values)) } else { Box::new(values) }
}

/// `None` if any value is null, or too long.
fn of_short(
    sides: [&ArrayRef; 2],
    are_constant: [bool; 2],
    combine: impl Fn(i64, i64) -> i128,
) -> Option<Vec<i128>> {
    let [left, right] = sides.map(|side| {
        let values = side.as_primitive_opt::<Decimal128Type>().filter(|it| it.null_count() == 0)?;
        let lost = values.values().iter().fold(0, |lost, &it| lost | (it ^ i128::from(it as i64)));
        (lost == 0).then(|| values.values().iter().map(|&it| it as i64))
    });
    let (mut left, mut right) = (left?, right?);
    Some(match are_constant {
        [true, false] => left.next().map(|a| right.map(|b| combine(a, b)).collect())?,
        [false, true] => right.next().map(|b| left.map(|a| combine(a, b)).collect())?,
        _ => left.zip(right).map(|(a, b)| combine(a, b)).collect(),
    })
}
