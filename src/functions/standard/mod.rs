//! Functions that DuckDB and Spark have, and DataFusion lacks.

pub(super) mod json;
mod json_path;
pub(super) mod length;
pub(super) mod logarithms;
pub(super) mod mode;
pub(super) mod planned;
pub(super) mod regexp;
mod text;
pub(super) mod times;
