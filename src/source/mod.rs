//! Paths, formats and schemas: files as tables that are read in fixed pieces.
//!
//! `list` finds the files. A format's folder works out their schemas and reads one part of one file.
//! `table` makes one table of them: it gathers parts into pieces, and gives every batch the table's
//! types and a bounded size.

mod blobs;
mod cells;
mod chunk;
mod conform;
mod csv;
mod file;
mod format;
mod hive;
mod ipc;
pub(crate) mod json;
mod lines;
mod list;
mod npy;
mod options;
mod parquet;
mod schema;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod trace;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExpr;

pub(crate) use self::schema::Disagreements;
pub(crate) use self::store::{Item, Shelf, is_url};
pub(crate) use self::trace::{PLACE, Places, RECORD, place_type};
use crate::error::Result;
use crate::value::Value;
use crate::work::{Batches, Work};

/// A table as a spec names it: a quoted path, or a call such as `read_csv(path, header => false)`.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// One of [`FUNCTIONS`], or `None` for a bare path.
    pub function: Option<String>,
    /// Files, folders, globs or URLs.
    pub paths: Vec<String>,
    /// The named arguments, with names in lower case.
    pub options: BTreeMap<String, Value>,
    /// Where a relative path starts.
    pub base: PathBuf,
}

/// The table functions that read files.
pub(crate) const FUNCTIONS: &[&str] =
    &["read_parquet", "read_csv", "read_json", "read_text", "read_arrow", "read_npy", "read_files"];

/// Finds the files and works out their schema.
pub(crate) fn open(request: &Request, work: &Work) -> Result<Arc<dyn Table>> {
    let _stage = work.monitor.enter("inspecting files");
    Ok(Arc::new(table::FileTable::open(request, work)?))
}

pub(crate) trait Table: Debug + Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// The files as they were when listed, in the order they are read.
    fn files(&self) -> Vec<FileStamp>;

    /// For each of [`files`](Self::files), whether its partition can hold a row that passes `filter`.
    fn files_passing(&self, filter: Option<Arc<dyn PhysicalExpr>>) -> Result<Vec<bool>>;

    fn disagreements(&self) -> &Disagreements;

    /// For each column, the bytes that the files say hold any of its whole numbers unsigned, or 0.
    fn widths(&self) -> Vec<u8>;

    /// Lines for `describe`: the format, and whatever was detected.
    fn notes(&self) -> Vec<String>;

    /// The same with the hidden columns [`PLACE`] and [`RECORD`], unless it has a name of theirs.
    fn traced(&self, _places: &Places) -> Option<Arc<dyn Table>> {
        None
    }

    /// The keys that lead to `column` in a [`RECORD`], if its type was inferred from such records.
    fn path_in_record(&self, _column: &str) -> Option<Vec<String>> {
        None
    }

    /// Plans a read of `columns`, which may be none. Rows that cannot pass `filter`, which is over
    /// the whole schema, may be left out; the query applies it again.
    fn scan(
        &self,
        columns: &[usize],
        filter: Option<Arc<dyn PhysicalExpr>>,
        cut: Cut,
    ) -> Result<Arc<dyn Scan>>;
}

/// How a scan is divided into pieces. It depends on the files and the filter alone.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cut {
    /// Pieces that are cheap to read: about this many stored bytes, never less than a row group.
    Whole { stored_bytes: usize },
    /// Pieces of about this many decoded bytes, even inside a row group, for the streaming shuffle.
    Slices { decoded_bytes: usize },
}

pub(crate) trait Scan: Debug + Send + Sync {
    /// One after another, the pieces give the rows in source order.
    fn pieces(&self) -> usize;

    /// A rough size of the decoded rows, to choose the small side of a join.
    fn estimated_bytes(&self) -> u64;

    /// Reads one piece. It may be read again, and from any thread.
    fn open(&self, piece: usize, work: &Work) -> Result<Batches>;
}

/// What tells whether a file has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FileStamp {
    /// The absolute path or the URL, with no secrets.
    pub location: String,
    /// The path below the folder that the spec names, which stays the same when the data is moved.
    pub name: String,
    pub bytes: u64,
    /// Times of change, or an ETag.
    pub version: String,
}
