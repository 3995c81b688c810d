//! Constants, between the syntax tree and [`Value`].

use sqlparser::ast::{self, Array, DictionaryField, Expr, UnaryOperator};

use super::arguments::{parts, plain_arguments};
use super::params::Params;
use super::syntax::{called_name, number, span_of};
use crate::error::{Error, Result};
use crate::value::Value;

impl Params {
    /// The value of a literal, a parameter, or a list or struct of them. A bare word is text.
    pub(crate) fn constant(&self, expr: &Expr) -> Result<Value> {
        let not_constant = || {
            Error::spec("this must be a constant")
                .with_help("write a number, quoted text, a list, or a $parameter")
                .at(span_of(expr))
        };
        Ok(match expr {
            Expr::Value(literal) => match &literal.value {
                ast::Value::Placeholder(_) => self.lookup(literal)?.clone(),
                ast::Value::Number(digits, _) => {
                    number(&digits.replace('_', "")).ok_or_else(not_constant)?
                }
                ast::Value::Boolean(value) => Value::Bool(*value),
                ast::Value::Null => Value::Null,
                other => Value::Text(other.clone().into_string().ok_or_else(not_constant)?),
            },
            Expr::Identifier(word) => Value::Text(word.value.clone()),
            Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Plus, expr: inner } => {
                self.constant(inner)?
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match self.constant(expr)? {
                value @ (Value::Int(_) | Value::Text(_)) if value.as_int().is_some() => {
                    Value::Int(value.as_int().and_then(i128::checked_neg).ok_or_else(not_constant)?)
                }
                value => Value::Float(-value.as_float().ok_or_else(not_constant)?),
            },
            Expr::BinaryOp { left, op: ast::BinaryOperator::StringConcat, right } => {
                let text = |side| match self.constant(side)? {
                    Value::Text(text) => Ok(text),
                    Value::Int(number) => Ok(number.to_string()),
                    _ => Err(not_constant()),
                };
                Value::Text(text(left)? + &text(right)?)
            }
            Expr::Array(Array { elem, .. }) => {
                Value::List(elem.iter().map(|item| self.constant(item)).collect::<Result<_>>()?)
            }
            // What most lists are rewritten to.
            Expr::Function(list) if called_name(expr).is_some_and(|it| it == "make_array") => {
                let items = plain_arguments("a list", list)?.iter();
                Value::List(items.map(|item| self.constant(parts(item)?.1)).collect::<Result<_>>()?)
            }
            Expr::Dictionary(fields) => {
                let field = |field: &DictionaryField| {
                    Ok((field.key.value.clone(), self.constant(&field.value)?))
                };
                Value::Struct(fields.iter().map(field).collect::<Result<_>>()?)
            }
            _ => return Err(not_constant()),
        })
    }

    /// A constant whole number, at least `least`. `what` names it in the error.
    pub(crate) fn count(&self, expr: &Expr, least: u64, what: &str) -> Result<u64> {
        whole_number(&self.constant(expr)?, least, what).map_err(|error| error.at(span_of(expr)))
    }
}

pub(super) fn whole_number(value: &Value, least: u64, what: &str) -> Result<u64> {
    let number = value
        .as_int()
        .and_then(|number| u64::try_from(number).ok())
        .filter(|&number| number >= least);
    number.ok_or_else(|| {
        Error::spec(format!("{what} must be a whole number from {least}, not {value}"))
    })
}
