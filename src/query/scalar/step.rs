//! A node of DataFusion's compiled expressions that runs a closure of ours.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;

use crate::error::Result;

/// Takes the children as they are now: DataFusion renumbers their columns in a lambda or a `CASE`.
pub(super) trait StepFn:
    Fn(&[ExprNode], &RecordBatch) -> Result<ColumnarValue> + Send + Sync + 'static
{
}

impl<F: Fn(&[ExprNode], &RecordBatch) -> Result<ColumnarValue> + Send + Sync + 'static> StepFn
    for F
{
}

#[derive(Clone)]
pub(super) struct ExprStep {
    name: &'static str,
    children: Vec<ExprNode>,
    field: FieldRef,
    run: Arc<dyn StepFn>,
}

impl ExprStep {
    #[expect(clippy::new_ret_no_self)]
    pub fn new(
        name: &'static str,
        children: Vec<ExprNode>,
        field: FieldRef,
        run: impl Fn(&[ExprNode], &RecordBatch) -> Result<ColumnarValue> + Send + Sync + 'static,
    ) -> ExprNode {
        Arc::new(Self { name, children, field, run: Arc::new(run) })
    }

    /// Takes the place of `node`, and its children.
    pub fn instead(
        name: &'static str,
        node: &ExprNode,
        schema: &Schema,
        run: impl Fn(&[ExprNode], &RecordBatch) -> Result<ColumnarValue> + Send + Sync + 'static,
    ) -> Result<ExprNode> {
        let children = node.children().into_iter().cloned().collect();
        Ok(Self::new(name, children, node.return_field(schema)?, run))
    }

    /// Takes the place of `node`, which has one child.
    pub fn unary(
        name: &'static str,
        node: &ExprNode,
        schema: &Schema,
        change: impl Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Result<ExprNode> {
        Self::instead(name, node, schema, move |only, batch| changed(&only[0], batch, &change))
    }

    /// Changes the values of `node`, and not their type.
    pub fn around(
        name: &'static str,
        node: &ExprNode,
        schema: &Schema,
        change: impl Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Result<ExprNode> {
        let run = move |only: &[ExprNode], batch: &RecordBatch| changed(&only[0], batch, &change);
        Ok(Self::new(name, vec![Arc::clone(node)], node.return_field(schema)?, run))
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name == name
    }
}

fn changed(
    node: &ExprNode,
    batch: &RecordBatch,
    change: impl Fn(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ColumnarValue> {
    Ok(match node.evaluate(batch)? {
        ColumnarValue::Array(values) => ColumnarValue::Array(change(&values)?),
        ColumnarValue::Scalar(value) => {
            ColumnarValue::Scalar(ScalarValue::try_from_array(&change(&value.to_array()?)?, 0)?)
        }
    })
}

impl PhysicalExpr for ExprStep {
    fn evaluate(&self, batch: &RecordBatch) -> datafusion::error::Result<ColumnarValue> {
        Ok((self.run)(&self.children, batch)?)
    }

    fn return_field(&self, _: &Schema) -> datafusion::error::Result<FieldRef> {
        Ok(Arc::clone(&self.field))
    }

    fn children(&self) -> Vec<&ExprNode> {
        self.children.iter().collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<ExprNode>,
    ) -> datafusion::error::Result<ExprNode> {
        Ok(Arc::new(Self { children, ..Self::clone(&self) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl fmt::Display for ExprStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_sql(f)
    }
}

impl fmt::Debug for ExprStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_sql(f)
    }
}

impl PartialEq for ExprStep {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.run, &other.run) && self.children == other.children
    }
}

impl Eq for ExprStep {}

impl Hash for ExprStep {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

pub(in crate::query) type ExprNode = Arc<dyn PhysicalExpr>;
