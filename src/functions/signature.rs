//! The parameters of our functions, and when a function runs.

use crate::value::Value;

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
    /// Whether a bare word is text. Where other engines take a column, it must not be.
    pub takes_word: bool,
    pub(super) about: &'static str,
}

impl Parameter {
    pub(super) const fn quoted(self) -> Self {
        Self { takes_word: false, ..self }
    }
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

impl Takes {
    pub fn default_value(self) -> Option<Value> {
        let Self::Default(sql) = self else { return None };
        let whole = || sql.parse().ok().map(Value::Int);
        let other = || sql.parse().map(Value::Bool).or(sql.parse().map(Value::Float)).ok();
        Some(whole().or_else(other).unwrap_or_else(|| sql.trim_matches('\'').into()))
    }
}

pub(super) const fn parameter(name: &'static str, takes: Takes, about: &'static str) -> Parameter {
    Parameter { name, takes, takes_word: true, about }
}
