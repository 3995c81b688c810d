//! Functions that only steer DataFusion's planner, and are gone before the query runs.

use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

/// `__named(x, label)` is `x`, under a name that no other expression has.
pub(crate) const NAMED: &str = "__named";
/// What [`NAMED`] calls the argument of a macro, within a subquery of that macro.
pub(crate) const MACRO_ARGUMENT: &str = "__macro_argument";
/// `__whole(x)` is `x`, as an integer if it is a decimal with no fraction.
pub(crate) const WHOLE: &str = "__whole";
/// `__unnest(list)` is `unnest(list)`, for us to plan.
pub(crate) const UNNEST: &str = "__unnest";
/// `__as_of(condition)` is the condition of an as-of join. It alone stays until that is compiled.
pub(crate) const AS_OF: &str = "__as_of";

#[derive(Debug, PartialEq, Eq, Hash)]
struct Marker(&'static str, Signature);

pub(super) fn functions() -> [ScalarUDF; 4] {
    [NAMED, WHOLE, UNNEST, AS_OF]
        .map(|name| Marker(name, Signature::variadic_any(Volatility::Immutable)).into())
}

impl ScalarUDFImpl for Marker {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(match (self.0, &arguments[0]) {
            (WHOLE, DataType::Decimal128(_, 0) | DataType::UInt64) => DataType::Int64,
            (
                UNNEST,
                DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
            ) => item.data_type().clone(),
            (UNNEST, _) => return plan_err!("unnest takes a list here"),
            (_, other) => other.clone(),
        })
    }

    fn simplify(
        &self,
        mut arguments: Vec<Expr>,
        context: &SimplifyContext,
    ) -> Result<ExprSimplifyResult> {
        if self.0 == AS_OF {
            return Ok(ExprSimplifyResult::Original(arguments));
        }
        let value = arguments.swap_remove(0);
        let data_type = self.return_type(&[context.get_data_type(&value)?])?;
        Ok(ExprSimplifyResult::Simplified(value.cast_to(&data_type, context.schema())?))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        call.args[0].cast_to(call.return_type(), None)
    }
}
