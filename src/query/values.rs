//! `VALUES`.

use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use super::relation::Relation;
use crate::error::Result;
use crate::rows::{batch_of, untyped};
use crate::task::{Driver, Stage, TaskContext, register_stage};
use crate::wire::InlineBatch;

/// Each row is compiled only as it is evaluated, since there may be very many.
pub(super) struct ValuesList {
    pub rows: Vec<Vec<Expr>>,
    pub schema: SchemaRef,
    pub props: ExecutionProps,
    pub seed: u64,
}

impl Relation {
    pub(super) fn of_values(list: Compiled<ValuesList>, driver: &Driver) -> Result<Self> {
        Ok(Self::of_batch(driver.run_one(&EvaluateValues { list })?.0))
    }
}

/// A stage, since a value may call a function whose table only tasks have.
#[derive(Deserialize, Serialize)]
struct EvaluateValues {
    list: Compiled<ValuesList>,
}

register_stage!(EvaluateValues);

impl Stage for EvaluateValues {
    type Output = InlineBatch;

    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, context: &TaskContext) -> Result<Self::Output> {
        let ValuesList { rows, schema, props, seed } = &*self.list;
        let (no_columns, one_row) = (DFSchema::empty(), untyped(Vec::new(), 1)?);
        let evaluate = |row: &Vec<Expr>| {
            context.cancel.check()?;
            let exprs =
                Exprs::compile(row, &no_columns, props)?.seeded(*seed, None).within(&context.pool);
            batch_of(schema, exprs.columns(&one_row, 0..)?, 1)
        };
        Ok(InlineBatch(concat_batches(
            schema,
            &rows.iter().map(evaluate).collect::<Result<Vec<_>>>()?,
        )?))
    }
}
