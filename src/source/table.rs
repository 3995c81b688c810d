//! The one trait for a table that is read in partitions.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::conjunction;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};

use super::chunk::Batches;
use super::file::FileStamp;
use super::file_group::ScannedFiles;
use super::partitioning::Partitioning;
use super::schema::Disagreements;
use super::trace::Places;
use crate::bad_rows::BadRow;
use crate::error::Result;
use crate::task::{CancelToken, Threads};

pub(crate) trait Table: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// Plans a read of `columns`, which may be none. Rows that cannot pass `filter` may be left
    /// out, and the query applies it again.
    fn scan(
        &self,
        columns: &[usize],
        filter: RowFilter,
        partitioning: Partitioning,
    ) -> Result<Box<dyn Scan>>;

    /// Whether [`scan`](Self::scan) has any use for a filter.
    fn takes_filters(&self) -> bool {
        false
    }

    /// How many rows it has, if that is known without reading them.
    fn rows(&self) -> Option<u64> {
        None
    }

    /// Whether it has only some of its rows, as [`FileChoice`](super::FileChoice) asked.
    fn is_sample(&self) -> bool {
        false
    }

    /// How many files its paths name, of which a sample has only a few.
    fn listed_files(&self) -> usize {
        0
    }

    /// Whether all of it must be read to learn its types, or where its rows start.
    fn is_surveyed(&self) -> bool {
        false
    }

    /// For `describe`: what it is, and then whatever was detected about it.
    fn describe(&self) -> Vec<String> {
        Vec::new()
    }

    /// The files as they were when listed, in the order they are read. They are part of the cache
    /// key, as [`version`](Self::version) is.
    fn files(&self) -> Vec<FileStamp> {
        Vec::new()
    }

    /// What changes when the rows do, if no file tells.
    fn version(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The version of a table with a log, which a resumed run asks for again.
    fn pinned_version(&self) -> Option<u64> {
        None
    }

    /// The rows that cannot be parsed, and that it leaves out.
    fn bad_rows(&self) -> Vec<BadRow> {
        Vec::new()
    }

    fn bad_count(&self) -> u64 {
        0
    }

    /// For each of [`files`](Self::files), whether it can hold a row that passes `filter`.
    fn files_passing(&self, _filter: RowFilter) -> Result<Vec<bool>> {
        Ok(Vec::new())
    }

    fn disagreements(&self) -> Option<&Disagreements> {
        None
    }

    /// For each column, the bytes that hold any of its whole numbers unsigned, or 0 if unknown.
    fn widths(&self) -> Vec<u8> {
        vec![0; self.schema().fields().len()]
    }

    /// The same with the hidden columns that say where each row is, if it can have them.
    fn traced(&self, _places: &Places) -> Option<Arc<dyn Table>> {
        None
    }

    /// The keys that lead to `column` in its JSON record, if its type was inferred from such
    /// records.
    fn path_in_record(&self, _column: &str) -> Option<Vec<String>> {
        None
    }
}

pub(crate) trait Scan: Send + Sync {
    /// One after another, the partitions give the rows in source order.
    fn partitions(&self) -> usize;

    /// A rough size of the decoded rows, to choose the small side of a join.
    fn estimated_bytes(&self) -> u64;

    /// A partition's number, counted from the first of its file where files are kept apart.
    fn number_in_file(&self, partition: usize) -> usize {
        partition
    }

    fn reads_files(&self) -> bool {
        false
    }

    /// `None` unless it [`reads_files`](Self::reads_files).
    fn files(&self) -> Option<ScannedFiles> {
        None
    }

    /// Where each of `rows` lies, if it reads files. Each is a partition and a number in it.
    /// `counts`, if known, are the rows of each partition, which spares counting them.
    fn file_rows(
        &self,
        rows: &[(usize, u64)],
        _counts: Option<&[u64]>,
        _threads: &Threads,
    ) -> Result<Vec<Option<FileRow>>> {
        Ok(vec![None; rows.len()])
    }

    /// Reads one partition. It may be read again, and from any thread.
    fn open(&self, partition: usize, cancel: &CancelToken) -> Result<Batches>;
}

/// A file as the spec spells it, and a row of it, counted from 0.
#[derive(Clone)]
pub(crate) struct FileRow {
    pub file: String,
    pub row: u64,
}

/// Conditions over a table's whole schema, all of which a wanted row meets.
#[derive(Clone, Copy)]
pub(crate) struct RowFilter<'a> {
    pub conditions: &'a [Expr],
    pub props: &'a ExecutionProps,
}

impl RowFilter<'_> {
    /// A filter that cannot be planned here is only not used.
    pub(super) fn planned(self, schema: SchemaRef) -> Option<Arc<dyn PhysicalExpr>> {
        let filter = conjunction(self.conditions.iter().cloned().map(unnormalize_col))?;
        let (whole, context) =
            (DFSchema::try_from(schema).ok()?, PhysicalPlanningContext::default());
        create_physical_expr(&filter, &whole, self.props, &context).ok()
    }
}
