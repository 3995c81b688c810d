//! A function as the spec and the reference see it.

use std::sync::Arc;

use super::kernel::Kernel;
use super::signature::{Parameter, Takes, Timing};
use super::site::CallSite;
use crate::error::Result;

pub(crate) struct Definition {
    pub name: &'static str,
    pub timing: Timing,
    pub parameters: &'static [Parameter],
    /// Markdown, whose first paragraph stands alone.
    pub(super) about: &'static str,
    /// A spec that runs in `queries/`, and then a `-- name: values` line for each tensor to check.
    pub(super) example: &'static str,
    pub(super) build: fn(&mut CallSite) -> Result<Arc<dyn Kernel>>,
}

impl Definition {
    /// As in `hash_bucket(x, n, salt => 0)`.
    pub fn usage(&self) -> String {
        let spelled = self.parameters.iter().map(|Parameter { name, takes, .. }| match takes {
            Takes::Expression | Takes::Constant => (*name).to_owned(),
            Takes::Expressions => format!("{name}, …"),
            Takes::MaybeExpression | Takes::MaybeConstant => format!("{name} =>"),
            Takes::Default(value) => format!("{name} => {value}"),
        });
        format!("{}({})", self.name, spelled.collect::<Vec<_>>().join(", "))
    }
}
