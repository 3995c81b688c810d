//! Tables: what a query reads, in partitions that the data alone fixes.
//!
//! Every kind implements [`Table`]. For files, `list` finds them, a format in `formats` works out
//! their schemas and reads one split of one file, and `file_scan` gathers splits into partitions
//! and gives every batch the table's types and a bounded size.

mod absent;
mod as_trained;
mod cells;
mod checked;
mod choice;
mod chunk;
mod compression;
mod conform;
mod faults;
mod file;
mod file_columns;
mod file_group;
mod file_rows;
mod file_scan;
mod file_table;
mod format;
pub(crate) mod formats;
mod hive;
mod inspections;
mod list;
mod memory;
mod opened;
mod options;
mod partitioning;
mod provider;
mod request;
mod schema;
mod series;
mod table;
mod tensor;
#[cfg(test)]
mod tests;
mod text;
mod trace;

pub(crate) use absent::AbsentTable;
pub(crate) use as_trained::{as_trained, place_of};
pub(crate) use choice::{FileChoice, KeptFiles};
pub(crate) use file::{Inode, SourceContext};
pub(crate) use file_group::{FileGroup, ScannedFiles};
pub(crate) use file_table::FileTable;
pub(crate) use inspections::Inspections;
pub(crate) use memory::MemoryTable;
pub(crate) use partitioning::Partitioning;
pub(crate) use provider::ProviderTable;
pub(crate) use request::Request;
pub(crate) use series::Series;
pub(crate) use table::{FileRow, RowFilter, Scan, Table};
pub(crate) use trace::{PLACE, Places, RECORD, place_type};
