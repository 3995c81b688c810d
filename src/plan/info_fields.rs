//! Whether a spec needs the `ok` of `image_info` or `audio_info`, which takes decoding.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};

use super::inspect::visit_steps;
use crate::error::Result;
use crate::functions::{Call, Need, OK, leaf_type};
use crate::query::builtin_name;

/// False only if every such struct is just passed on, until another of its fields is taken.
pub(super) fn uses_ok(plan: &LogicalPlan) -> Result<bool> {
    let has_any = |schema: &DFSchema| schema.fields().iter().any(|it| has_ok(it.data_type()));
    let mut is_used = has_any(plan.schema());
    visit_steps(plan, &mut |step| {
        let mut schema = DFSchema::empty();
        step.inputs().into_iter().for_each(|input| schema.merge(input.schema()));
        // These compare or take apart whole rows, and name no expression for it.
        let takes_rows = matches!(
            step,
            LogicalPlan::Distinct(_) | LogicalPlan::Unnest(_) | LogicalPlan::Subquery(_)
        );
        is_used |= takes_rows && has_any(&schema);
        let passes = matches!(step, LogicalPlan::Projection(_));
        step.apply_expressions(|expr| {
            is_used |= reads_ok(expr, passes, &schema);
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(())
    })?;
    Ok(is_used)
}

fn has_ok(data_type: &DataType) -> bool {
    matches!(leaf_type(data_type), DataType::Struct(fields) if fields.find(OK).is_some())
}

/// `is_passed` if whatever takes `expr`'s value does not look at `ok`.
fn reads_ok(expr: &Expr, is_passed: bool, schema: &DFSchema) -> bool {
    let call = Call::of(expr).map(|(call, _)| call);
    match expr {
        Expr::Alias(alias) => return reads_ok(&alias.expr, is_passed, schema),
        // The view of a lookup is a plan of its own.
        _ if call.is_some_and(|call| matches!(call.need(), Some(Need::Loaded(_)))) => return true,
        Expr::ScalarFunction(field) if builtin_name(&*field.func) == "get_field" => {
            if let [inner, Expr::Literal(ScalarValue::Utf8(Some(name)), _)] = &field.args[..] {
                return reads_ok(inner, !name.eq_ignore_ascii_case(OK), schema);
            }
        }
        _ => {}
    }
    let may_be_info = call.is_some()
        || matches!(
            expr,
            Expr::Column(_) | Expr::OuterReferenceColumn(..) | Expr::ScalarSubquery(_)
        );
    let mut is_read =
        may_be_info && !is_passed && expr.get_type(schema).as_ref().map_or(true, has_ok);
    let _ = expr.apply_children(|child| {
        is_read |= reads_ok(child, false, schema);
        Ok(TreeNodeRecursion::Continue)
    });
    is_read
}
