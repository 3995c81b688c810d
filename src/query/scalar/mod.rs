//! Corrections to DataFusion's compiled expressions: overflow is an error, floats compare as SQL
//! says, each item of a list has its own draw, and large values are charged before they are built.

mod decimal;
mod interval;
mod lambda;
mod size;
mod step;
mod text_list;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BooleanArray, PrimitiveArray, Scalar, downcast_primitive_array,
};
use arrow::compute::kernels::numeric;
use arrow::compute::kernels::zip::zip;
use arrow::compute::take;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::functions::core::coalesce;
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, Literal, NegativeExpr,
    TryCastExpr, in_list,
};
use datafusion::physical_expr::{HigherOrderFunctionExpr, ScalarFunctionExpr};

use super::builtin::is_builtin;
use super::order::{canonical, has_floats};
use crate::error::Result;
pub(super) use step::ExprNode;
use step::ExprStep;

const CANONICAL: &str = "canonical";

/// The functions that compare their arguments, or the items of them.
const COMPARING: &[&str] = &[
    "array_distinct",
    "array_except",
    "array_has",
    "array_has_all",
    "array_has_any",
    "array_intersect",
    "array_max",
    "array_min",
    "array_position",
    "array_positions",
    "array_remove",
    "array_remove_all",
    "array_remove_n",
    "array_replace",
    "array_replace_all",
    "array_replace_n",
    "array_sort",
    "array_union",
    "greatest",
    "least",
    "nullif",
];

/// `draws` are the columns of `schema` that hold a random draw for each row.
pub(super) fn corrected(expr: ExprNode, schema: &Schema, draws: &[usize]) -> Result<ExprNode> {
    let expr = expr.transform_up(|node| {
        Ok(match correction(&node, schema, draws)? {
            Some(other) => Transformed::yes(other),
            None => Transformed::no(node),
        })
    });
    Ok(expr.data()?)
}

fn correction(node: &ExprNode, schema: &Schema, draws: &[usize]) -> Result<Option<ExprNode>> {
    let comparable = |node: &ExprNode| comparable(node, schema);
    let with_comparable_children = |node: &ExprNode| -> Result<ExprNode> {
        let children = node.children().into_iter().map(comparable).collect::<Result<_>>()?;
        Ok(Arc::clone(node).with_new_children(children)?)
    };
    if let Some(arithmetic) = decimal::arithmetic(node, schema)? {
        return Ok(Some(arithmetic));
    }
    if let Some(binary) = node.downcast_ref::<BinaryExpr>() {
        use Operator::*;
        return Ok(match binary.op() {
            Plus | Minus => {
                let (left, right) = (binary.left(), binary.right());
                let left = interval::checked(left, right, schema)?;
                let right = interval::checked(right, binary.left(), schema)?;
                Some(Arc::new(
                    BinaryExpr::new(left, *binary.op(), right).with_fail_on_overflow(true),
                ))
            }
            op if op.is_numerical_operators() => {
                Some(Arc::new(binary.clone().with_fail_on_overflow(true)))
            }
            Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom => {
                Some(with_comparable_children(node)?)
            }
            _ => None,
        });
    }
    if let Some(test) = node.downcast_ref::<InListExpr>() {
        let item = |item| comparable(item).and_then(|item| for_each_row(item, schema));
        let list = test.list().iter().map(item).collect::<Result<_>>()?;
        return Ok(Some(in_list(comparable(test.expr())?, list, &test.negated(), schema)?));
    }
    if let Some(case) = node.downcast_ref::<CaseExpr>()
        && let Some(subject) = case.expr()
    {
        let arms = (case.when_then_expr().iter())
            .map(|(when, then)| Ok((comparable(when)?, Arc::clone(then))))
            .collect::<Result<_>>()?;
        let case = CaseExpr::try_new(Some(comparable(subject)?), arms, case.else_expr().cloned())?;
        return Ok(Some(Arc::new(case)));
    }
    if let Some(arguments) = node.downcast_ref::<CaseExpr>().and_then(coalesced)
        && node.data_type(schema)?.is_primitive()
    {
        return first_valid(arguments, node, schema).map(Some);
    }
    if node.is::<NegativeExpr>() && node.data_type(schema)?.is_signed_integer() {
        return ExprStep::unary("-", node, schema, |values| Ok(numeric::neg(values)?)).map(Some);
    }
    if node.is::<CastExpr>() || node.is::<TryCastExpr>() {
        let (from, to) = (node.children()[0].data_type(schema)?, node.data_type(schema)?);
        if !(from.is_string() && to.is_list()) {
            return Ok(None);
        }
        let lenient = node.is::<TryCastExpr>();
        let parse = move |texts: &_| text_list::cast_text(texts, &to, lenient);
        return ExprStep::unary("CAST", node, schema, parse).map(Some);
    }
    if let Some(call) = node.downcast_ref::<ScalarFunctionExpr>().filter(|it| is_builtin(it.fun()))
    {
        let node = match call.name() {
            _ if *call.fun() == *coalesce() => {
                let arguments = node.children().into_iter().cloned().collect();
                return first_valid(arguments, node, schema).map(Some);
            }
            "array_element" => match item_of_constant(node, schema)? {
                Some(lookup) => return Ok(Some(lookup)),
                None => Arc::clone(node),
            },
            name if COMPARING.contains(&name) => with_comparable_children(node)?,
            _ => Arc::clone(node),
        };
        return size::charged_call(&node, schema).map(Some);
    }
    if node.is::<HigherOrderFunctionExpr>() {
        return lambda::corrected(node, schema, draws).map(Some);
    }
    size::charged_constant(node, schema)
}

fn comparable(node: &ExprNode, schema: &Schema) -> Result<ExprNode> {
    if !has_floats(&node.data_type(schema)?) {
        return Ok(Arc::clone(node));
    }
    if let Some(constant) = node.downcast_ref::<Literal>() {
        let value = ScalarValue::try_from_array(&canonical(&constant.value().to_array()?)?, 0)?;
        return Ok(Arc::new(Literal::new(value)));
    }
    ExprStep::around(CANONICAL, node, schema, canonical)
}

/// What [`comparable`] was given.
pub(super) fn before_canonical(node: &ExprNode) -> &ExprNode {
    let is_wrapped = node.downcast_ref::<ExprStep>().is_some_and(|step| step.is_named(CANONICAL));
    if is_wrapped { node.children()[0] } else { node }
}

/// `IN` takes an item for a constant if it gives a scalar for no rows, as a `CASE` or an `OR` does.
fn for_each_row(item: ExprNode, schema: &Schema) -> Result<ExprNode> {
    if item.is::<Literal>() || size::large_constant(&item).is_some() {
        return Ok(item);
    }
    let field = item.return_field(schema)?;
    Ok(ExprStep::new("each", vec![item], field, |only, batch| {
        Ok(ColumnarValue::Array(only[0].evaluate(batch)?.into_array(batch.num_rows())?))
    }))
}

/// The arguments of `coalesce(x, constant)`, if `case` is what that is planned as.
fn coalesced(case: &CaseExpr) -> Option<Vec<ExprNode>> {
    let ([(when, then)], None) = (case.when_then_expr(), case.expr()) else { return None };
    let constant = case.else_expr().filter(|it| it.is::<Literal>())?;
    let is_same = then.is::<Column>() && when.downcast_ref::<IsNotNullExpr>()?.arg() == then;
    is_same.then(|| vec![Arc::clone(then), Arc::clone(constant)])
}

/// `coalesce`, with each argument evaluated once, and only for the rows that need it.
fn first_valid(arguments: Vec<ExprNode>, call: &ExprNode, schema: &Schema) -> Result<ExprNode> {
    let data_type = call.data_type(schema)?;
    Ok(ExprStep::new("coalesce", arguments, call.return_field(schema)?, move |arguments, batch| {
        let rows = batch.num_rows();
        let typed = |value: ColumnarValue| value.cast_to(&data_type, None);
        let mut found = typed(arguments[0].evaluate(batch)?)?.into_array(rows)?;
        for next in &arguments[1..] {
            let Some(nulls) = found.logical_nulls().filter(|it| it.null_count() > 0) else { break };
            let missing = BooleanArray::new(!nulls.inner(), None);
            let more = match next.is::<Literal>() || next.is::<Column>() {
                true => next.evaluate(batch)?,
                false => next.evaluate_selection(batch, &missing)?,
            };
            found = match typed(more)? {
                ColumnarValue::Scalar(value) if data_type.is_primitive() && !value.is_null() => {
                    filled(&found, &missing, &value.to_array()?)?
                }
                ColumnarValue::Scalar(value) => zip(&missing, &value.to_scalar()?, &found)?,
                ColumnarValue::Array(values) => zip(&missing, &values, &found)?,
            };
        }
        Ok(ColumnarValue::Array(found))
    }))
}

/// Numbers with the one value of `constant` where they are `missing`. Arrow's `zip` copies each
/// stretch between two nulls by itself.
fn filled(numbers: &ArrayRef, missing: &BooleanArray, constant: &ArrayRef) -> Result<ArrayRef> {
    fn fill<T: ArrowPrimitiveType>(
        numbers: &PrimitiveArray<T>,
        missing: &BooleanArray,
        constant: T::Native,
    ) -> ArrayRef {
        let mut values = numbers.values().to_vec();
        missing.values().set_indices().for_each(|row| values[row] = constant);
        let array = PrimitiveArray::<T>::new(values.into(), None);
        Arc::new(array.with_data_type(numbers.data_type().clone()))
    }
    downcast_primitive_array!(
        (numbers, constant) => { Ok(fill(numbers, missing, constant.value(0))) }
        _ => Ok(zip(missing, &Scalar::new(constant), numbers)?)
    )
}

/// `list[index]` for a large constant list, which DataFusion would copy for each row.
fn item_of_constant(call: &ExprNode, schema: &Schema) -> Result<Option<ExprNode>> {
    use arrow::array::{AsArray, UInt32Array};
    let [list, index] = call.children()[..] else { return Ok(None) };
    let Some(ScalarValue::List(list)) = size::large_constant(list) else { return Ok(None) };
    let items = list.value(0);
    if list.is_null(0) || !items.data_type().is_primitive() && !items.data_type().is_string() {
        return Ok(None);
    }
    if index.data_type(schema)? != DataType::Int64 {
        return Ok(None);
    }
    let sizes = crate::rows::row_bytes(std::slice::from_ref(&items), items.len());
    let step = ExprStep::new("item", vec![Arc::clone(index)], call.return_field(schema)?, {
        move |index, batch| {
            let (count, index) =
                (items.len() as i64, index[0].evaluate(batch)?.into_array(batch.num_rows())?);
            let place = |index: i64| match index {
                1.. => Some(index - 1).filter(|&at| at < count),
                0 => None,
                _ => Some(count + index).filter(|&at| at >= 0),
            };
            let places: UInt32Array = (index.as_primitive::<arrow::datatypes::Int64Type>().iter())
                .map(|index| Some(place(index?)? as u32))
                .collect();
            let bytes = places.iter().flatten().map(|at| sizes[at as usize] as usize).sum();
            super::allowance::charge(bytes, "a list's item")?;
            Ok(ColumnarValue::Array(take(&items, &places, None)?))
        }
    });
    Ok(Some(step))
}
