//! The rows of a table.

use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::relation::{Flow, Operator, Relation, Sink};
use crate::source::Scan;
use crate::task::TaskContext;

impl Relation {
    pub(super) fn of_scan(schema: &SchemaRef, scan: Compiled<Box<dyn Scan>>) -> Self {
        Self::new(schema, scan.partitions(), scan.estimated_bytes(), ScanTable { scan })
    }
}

#[derive(Deserialize, Serialize)]
struct ScanTable {
    scan: Compiled<Box<dyn Scan>>,
}

#[typetag::serde]
impl Operator for ScanTable {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.scan.open(partition, &context.cancel)?.try_for_each(|batch| {
            let batch = batch?;
            context.monitor.add_rows(batch.num_rows());
            sink(batch)
        })
    }
}
