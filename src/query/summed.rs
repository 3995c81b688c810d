//! A `GROUP BY` for callers that have rows but no SQL.

use std::sync::Arc;

use datafusion::common::{Column, DFSchema};
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::AggregateFunction;

use super::Relation;
use super::aggregate::Aggregate;
use super::measure::Measure;
use crate::error::Result;
use crate::work::Work;

impl Relation {
    /// Sums the last column, an Int64, over the rows that agree on all the others.
    pub fn summed(self, props: &ExecutionProps, work: &Work) -> Result<Self> {
        let (schema, last) = (Arc::clone(&self.schema), self.schema.fields().len() - 1);
        let column = Expr::Column(Column::new_unqualified(schema.field(last).name()));
        let call =
            AggregateFunction::new_udf(sum_udaf(), vec![column], false, None, Vec::new(), None);
        let measure = Measure::new(call, &DFSchema::try_from(Arc::clone(&schema))?, props)?;
        Aggregate { keys: (0..last).collect(), measures: vec![measure], schema }.run(self, work)
    }
}
