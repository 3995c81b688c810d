//! Tells DataFusion's own functions from a caller's of the same name.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowFunctionDefinition, WindowUDF};

pub(crate) trait Builtin: PartialEq {
    fn builtin(&self) -> Option<&'static Self>;

    fn own_name(&self) -> &str;
}

macro_rules! functions {
    ($($type:ty: $all:ident),*) => {$(
        impl Builtin for $type {
            fn builtin(&self) -> Option<&'static Self> {
                static BY_NAME: LazyLock<HashMap<String, Arc<$type>>> = LazyLock::new(|| {
                    let all = SessionStateDefaults::$all().into_iter();
                    all.map(|function| (function.name().to_owned(), function)).collect()
                });
                BY_NAME.get(self.name()).map(AsRef::as_ref)
            }

            fn own_name(&self) -> &str {
                self.name()
            }
        }
    )*};
}

functions!(
    ScalarUDF: default_scalar_functions,
    AggregateUDF: default_aggregate_functions,
    WindowUDF: default_window_functions
);

pub(crate) fn is_builtin<F: Builtin + 'static>(function: &F) -> bool {
    function.builtin() == Some(function)
}

/// A caller's function has no name here, so that it is never taken for DataFusion's.
pub(crate) fn builtin_name<F: Builtin + 'static>(function: &F) -> &'static str {
    function.builtin().filter(|builtin| *builtin == function).map_or("", Builtin::own_name)
}

pub(crate) fn builtin_window_name(function: &WindowFunctionDefinition) -> &'static str {
    match function {
        WindowFunctionDefinition::AggregateUDF(function) => builtin_name(&**function),
        WindowFunctionDefinition::WindowUDF(function) => builtin_name(&**function),
    }
}
