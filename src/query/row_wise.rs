//! Where the partitions of a row-wise relation come from.

use std::sync::Arc;

use datafusion::logical_expr::{LogicalPlan, TableSource};

use super::compiled::Compiled;
use crate::source::Scan;

type SourceScan = (Arc<dyn TableSource>, Compiled<Box<dyn Scan>>);

/// Each partition of the relation is made from one partition of a scan, and otherwise only from
/// what all partitions share, such as the small side of a join.
#[derive(Clone)]
pub(crate) struct RowWise {
    /// The step whose rows, or whose operands, the relation has.
    pub step: Arc<LogicalPlan>,
    /// Their partitions, one scan after another, are the relation's.
    pub scans: Vec<SourceScan>,
}

impl RowWise {
    pub fn reads_only_files(&self) -> bool {
        self.scans.iter().all(|(_, scan)| scan.reads_files())
    }
}
