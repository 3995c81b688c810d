//! `random()`. The planner sees this stand-in; the operator that evaluates it supplies the draws.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{ScalarUDF, Volatility, create_udf};

use crate::error::Error;
use crate::query::RANDOM;

pub(super) fn function() -> ScalarUDF {
    let refuse = |_: &[_]| {
        Err(Error::spec("random() cannot stand here")
            .with_help("draw it in a subquery, as a column")
            .into())
    };
    create_udf(
        RANDOM,
        vec![DataType::Int64],
        DataType::Float64,
        Volatility::Volatile,
        Arc::new(refuse),
    )
}
