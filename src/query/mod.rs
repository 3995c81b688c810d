//! Runs DataFusion's logical plan inside the memory limit, in an order that the data alone fixes.
//!
//! A [`Relation`] is a tree of operators with a list of partitions, each of which one task runs
//! from start to end. A row-wise operator reads the same partition of its input. The others first
//! run a stage that stores their input, split by a hash or a range of its key into parts of a fixed
//! size, and then work on one part at a time. More memory means more threads and less disk, never
//! another algorithm, which is why it cannot change the order.
//!
//! Expressions, `unnest` and most accumulators are DataFusion's own.

mod accumulators;
mod aggregate;
mod allowance;
mod asof;
mod asof_condition;
mod asof_table;
mod bucket_writer;
mod builtin;
mod compile;
mod compiled;
mod exprs;
mod grouping_sets;
mod groups;
mod hash;
mod inequalities;
mod input;
mod integer_keys;
mod join;
mod join_index;
mod join_output;
mod join_table;
mod keys;
mod large_group;
mod lookup_table;
mod loser_tree;
mod lower;
mod measure;
mod merge;
mod order;
mod predicate;
mod project;
mod push_operator;
mod quantile;
mod range_index;
mod range_join;
mod relation;
mod repartition;
mod row_wise;
mod scalar;
mod scan;
mod sequence;
mod serving;
mod sort;
mod source_rows;
mod store;
mod stored;
mod take;
mod unnest;
mod values;
mod window;

pub(crate) use allowance::charge;
pub(crate) use asof_condition::AsOfTerms;
pub(crate) use builtin::{builtin_name, builtin_window_name, is_builtin};
pub(crate) use compile::Compiler;
#[cfg(feature = "cluster")]
pub(crate) use compiled::{PLAN_STEPS, PlanSteps, StepBinding, StepValue};
pub(crate) use exprs::{Exprs, RANDOM, random_site};
pub(crate) use input::{Input, InputKind};
pub(crate) use keys::KeySource;
pub(crate) use lower::Lowering;
pub(crate) use order::canonical;
pub(crate) use relation::{Flow, Halt, Operator, Relation, Reuse, Sink, settle};
pub(crate) use row_wise::RowWise;
pub(crate) use serving::PreparedPlan;
pub(crate) use store::RowWriter;
pub(crate) use window::Exclusion;
