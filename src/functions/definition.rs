//! A function as the spec and the reference see it.

use std::sync::Arc;

use super::Site;
use super::call::Kernel;
use crate::error::Result;
use crate::value::Value;

pub(crate) struct Definition {
    pub name: &'static str,
    pub timing: Timing,
    pub parameters: &'static [Parameter],
    /// Markdown, whose first paragraph stands alone.
    pub(super) about: &'static str,
    /// A spec that runs in `queries/`, and then a `-- name: values` line for each tensor to check.
    pub(super) example: &'static str,
    pub(super) build: fn(&mut Site) -> Result<Arc<dyn Kernel>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    Once,
    /// Learns from its first argument, and then runs once.
    Fitted,
    /// In the final select list, runs on each batch.
    Late,
}

pub(crate) struct Parameter {
    pub name: &'static str,
    pub takes: Takes,
    pub(super) about: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Takes {
    Expression,
    /// One or more. The parameters after it need their names.
    Expressions,
    MaybeExpression,
    Constant,
    MaybeConstant,
    /// A constant with this default, spelled as in SQL.
    Default(&'static str),
}

pub(super) const fn parameter(name: &'static str, takes: Takes, about: &'static str) -> Parameter {
    Parameter { name, takes, about }
}

impl Takes {
    pub fn default_value(self) -> Option<Value> {
        let Self::Default(sql) = self else { return None };
        let whole = || sql.parse().ok().map(Value::Int);
        let other = || sql.parse().map(Value::Bool).or(sql.parse().map(Value::Float)).ok();
        Some(whole().or_else(other).unwrap_or_else(|| sql.trim_matches('\'').into()))
    }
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
