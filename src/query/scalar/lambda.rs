//! A lambda sees each value from outside it repeated for each item of the list.

use std::sync::Arc;

use arrow::array::{AsArray, Float64Array, RecordBatch};
use arrow::datatypes::{Float64Type, Schema};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_expr::expressions::{Column, LambdaExpr, LambdaVariable};

use super::size::lengths;
use super::step::{ExprNode, ExprStep};
use crate::error::Result;
use crate::query::allowance::charge;
use crate::random::Rng;
use crate::rows::row_bytes;

/// For a call of a list and a lambda: charges the repeated values, and draws for each item.
pub(super) fn corrected(call: &ExprNode, schema: &Schema, draws: &[usize]) -> Result<ExprNode> {
    let [list, lambda] = call.children()[..] else { return Ok(Arc::clone(call)) };
    let Some(function) = lambda.downcast_ref::<LambdaExpr>() else { return Ok(Arc::clone(call)) };
    let (mut drawn, mut large) = (vec![Arc::clone(function.body())], vec![Arc::clone(list)]);
    for value in captured(lambda)? {
        if value.downcast_ref::<Column>().is_some_and(|it| draws.contains(&it.index())) {
            drawn.push(value);
        } else if !value.data_type(schema)?.is_primitive() {
            large.push(value);
        }
    }
    let step = |name,
                mut nodes: Vec<ExprNode>,
                run: fn(&[ExprNode], &RecordBatch) -> _|
     -> Result<ExprNode> {
        let field = nodes[0].return_field(schema)?;
        Ok(if nodes.len() == 1 { nodes.remove(0) } else { ExprStep::new(name, nodes, field, run) })
    };
    let body = step("draws", drawn, with_draws_for_each_item)?;
    let children =
        vec![step("list", large, charged_list)?, Arc::clone(lambda).with_new_children(vec![body])?];
    Ok(Arc::clone(call).with_new_children(children)?)
}

/// The columns, and the parameters of outer lambdas, that `lambda` reads.
fn captured(lambda: &ExprNode) -> Result<Vec<ExprNode>> {
    let (mut declared, mut found) = (Vec::new(), Vec::new());
    lambda.apply(|node| {
        declared.extend(node.downcast_ref::<LambdaExpr>().into_iter().flat_map(|it| it.params()));
        let variable = node.downcast_ref::<LambdaVariable>();
        let is_outer = variable.is_some_and(|it| declared.iter().all(|own| *own != it.name()));
        if (is_outer || node.is::<Column>()) && !found.contains(node) {
            found.push(Arc::clone(node));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

fn charged_list(
    nodes: &[ExprNode],
    batch: &RecordBatch,
) -> Result<datafusion::logical_expr::ColumnarValue> {
    let rows = batch.num_rows();
    let values = nodes.iter().map(|node| Ok(node.evaluate(batch)?.into_array(rows)?));
    let values = values.collect::<Result<Vec<_>>>()?;
    let sizes = row_bytes(&values[1..], rows).into_iter().zip(lengths(&values[0])?);
    let bytes: f64 = sizes.map(|(bytes, items)| f64::from(bytes) * items).sum();
    charge(bytes as usize, "a lambda, which copies what it reads from outside for each item,")?;
    Ok(Arc::clone(&values[0]).into())
}

/// A row's items lie together, each with the row's draw. That and an item's place give its own.
fn with_draws_for_each_item(
    nodes: &[ExprNode],
    batch: &RecordBatch,
) -> Result<datafusion::logical_expr::ColumnarValue> {
    let mut columns = batch.columns().to_vec();
    for column in nodes[1..].iter().filter_map(|node| node.downcast_ref::<Column>()) {
        let of_rows = batch.column(column.index()).as_primitive::<Float64Type>().values();
        let of_items = of_rows.chunk_by(|a, b| a == b).flat_map(|items| {
            let rng = Rng::new("item", &[items[0].to_bits()]);
            (0..items.len() as u64).map(move |place| rng.fraction_at(place))
        });
        columns[column.index()] = Arc::new(Float64Array::from(of_items.collect::<Vec<_>>()));
    }
    Ok(nodes[0].evaluate(&RecordBatch::try_new(batch.schema(), columns)?)?)
}
