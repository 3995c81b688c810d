//! The SQL functions that are ours, one to a file.

mod random;

use std::sync::Arc;

use datafusion::logical_expr::ScalarUDF;

pub(crate) fn all() -> Vec<Arc<ScalarUDF>> {
    vec![Arc::new(random::function())]
}

/// Whether, in the final select list, the named function runs on each batch rather than once.
pub(crate) fn is_late(name: &str) -> bool {
    name == crate::query::RANDOM
}
