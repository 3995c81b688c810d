//! `text[2:5]` and `text[1]`, which DataFusion takes only of lists.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawFieldAccessExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, GetFieldAccess, cast};

use crate::functions::text_slice;

#[derive(Debug)]
pub(super) struct TextSlices;

impl ExprPlanner for TextSlices {
    fn plan_field_access(
        &self,
        access: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        let bounds = match &access.field_access {
            _ if !access.expr.get_type(schema).is_ok_and(|it| it.is_string()) => None,
            GetFieldAccess::ListIndex { key } => Some([key, key]),
            GetFieldAccess::ListRange { start, stop, stride } => {
                matches!(**stride, Expr::Literal(ScalarValue::Int64(Some(1)), _))
                    .then_some([start, stop])
            }
            GetFieldAccess::NamedStructField { .. } => None,
        };
        let Some([first, last]) =
            bounds.map(|both| both.map(|it| cast((**it).clone(), DataType::Int64)))
        else {
            return Ok(PlannerResult::Original(access));
        };
        Ok(PlannerResult::Planned(text_slice(cast(access.expr, DataType::Utf8), first, last)))
    }
}
