//! Runs DataFusion's logical plan inside the memory limit, in an order that the data alone fixes.
//!
//! A [`Relation`] is a list of pieces, each of which one thread runs from start to end. Row-wise
//! operators wrap a piece. The others first store their input, split by a hash or a range of its
//! key into parts of a fixed size, and then work on one part at a time. More memory means more
//! threads and less disk, never another algorithm, which is why it cannot change the order.
//!
//! Expressions, `unnest` and most accumulators are DataFusion's own.

mod accumulators;
mod aggregate;
mod allowance;
mod builtin;
mod driven;
mod exprs;
mod groups;
mod hash;
mod inequalities;
mod join;
mod join_table;
mod lower;
mod measure;
mod order;
mod part;
mod partition;
mod quantile;
mod range_index;
mod range_join;
mod relation;
mod scalar;
mod sort;
mod summed;
mod tabled;
mod tables;
mod take;
mod unnest;
mod window;

pub(crate) use builtin::is_builtin;
pub(crate) use exprs::{Exprs, RANDOM};
pub(crate) use lower::{Lowering, scan_filter};
pub(crate) use relation::{Relation, batch_of};
pub(crate) use tables::{Input, InputKind, MemoryTable, Series};
