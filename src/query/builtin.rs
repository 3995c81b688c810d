//! Tells DataFusion's own functions from a caller's of the same name.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};

pub(crate) trait Function: PartialEq {
    fn builtin(&self) -> Option<&'static Self>;
}

macro_rules! functions {
    ($($type:ty: $all:ident),*) => {$(
        impl Function for $type {
            fn builtin(&self) -> Option<&'static Self> {
                static BY_NAME: LazyLock<HashMap<String, Arc<$type>>> = LazyLock::new(|| {
                    let all = SessionStateDefaults::$all().into_iter();
                    all.map(|function| (function.name().to_owned(), function)).collect()
                });
                BY_NAME.get(self.name()).map(AsRef::as_ref)
            }
        }
    )*};
}

functions!(
    ScalarUDF: default_scalar_functions,
    AggregateUDF: default_aggregate_functions,
    WindowUDF: default_window_functions
);

pub(crate) fn is_builtin<F: Function + 'static>(function: &F) -> bool {
    function.builtin() == Some(function)
}
