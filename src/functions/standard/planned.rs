//! Functions that the planner puts in, and that no spec names.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::error::Error;

const TEXT_SLICE: &str = "__text_slice";
const ONLY_VALUE: &str = "__only_value";

/// The characters from `first` to `last`, counted from 1, or from the end if negative.
pub(crate) fn text_slice(text: Expr, first: Expr, last: Expr) -> Expr {
    PlannedFunction::call(TEXT_SLICE, vec![text, first, last])
}

/// The `value` of a subquery, which must not have a `count` of several rows.
pub(crate) fn only_value(value: Expr, count: Expr) -> Expr {
    PlannedFunction::call(ONLY_VALUE, vec![value, count])
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct PlannedFunction(&'static str, Signature);

impl PlannedFunction {
    fn call(name: &'static str, arguments: Vec<Expr>) -> Expr {
        ScalarUDF::from(Self(name, Signature::variadic_any(Volatility::Immutable))).call(arguments)
    }
}

impl ScalarUDFImpl for PlannedFunction {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = ColumnarValue::values_to_arrays(&call.args)?;
        let numbers = |at: usize| arguments[at].as_primitive::<Int64Type>().iter();
        if self.0 == TEXT_SLICE {
            let rows = arguments[0].as_string::<i32>().iter().zip(numbers(1).zip(numbers(2)));
            let slices = rows.map(|(text, (first, last))| Some(slice(text?, first?, last?)));
            return Ok(ColumnarValue::Array(Arc::new(StringArray::from_iter(slices))));
        }
        if numbers(1).any(|count| count > Some(1)) {
            return Err(Error::data("a subquery that is used as a value gave more than one row")
                .with_help("aggregate its rows, or add ORDER BY … LIMIT 1")
                .into());
        }
        Ok(ColumnarValue::Array(ArrayRef::clone(&arguments[0])))
    }
}

fn slice(text: &str, first: i64, last: i64) -> &str {
    let count = if first < 0 || last < 0 { text.chars().count() as i64 } else { 0 };
    let [first, last] = [first, last].map(|at| if at < 0 { count + 1 + at } else { at });
    let byte_of =
        |at: i64| text.char_indices().nth(at.max(0) as usize).map_or(text.len(), |it| it.0);
    text.get(byte_of(first.max(1) - 1)..byte_of(last)).unwrap_or_default()
}
