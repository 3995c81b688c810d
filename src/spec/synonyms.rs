//! Other dialects' operators, types and clauses, as the ones of ours that mean the same.

use std::ops::ControlFlow;

use sqlparser::ast::{
    ArrayElemTypeDef, BinaryOperator, DataType, Expr, Function, JoinOperator, Query, Select,
    SelectFlavor, TableFactor, UnaryOperator, Value, VisitorMut, WindowFrameBound, WindowSpec,
    WindowType,
};

use super::dialect::POWER;
use super::params::Params;
use super::syntax::{call, flow, literal};
use super::template::{filled, parsed};
use super::walk::walk;
use super::{asof, call_forms, row_values, sampling, unnests};
use crate::error::{Error, Result};
use crate::functions::{INTERVAL, NAMED};

/// The types that DataFusion knows by other names.
const TYPES: &[(&str, &[&str])] = &[
    ("TINYINT", &["BYTE"]),
    ("SMALLINT", &["INT16", "SHORT"]),
    ("INT", &["INT32", "SIGNED"]),
    ("BIGINT", &["INT64"]),
    ("TINYINT UNSIGNED", &["UTINYINT", "UINT8"]),
    ("SMALLINT UNSIGNED", &["USMALLINT", "UINT16"]),
    ("INT UNSIGNED", &["UINTEGER", "UINT32"]),
    ("BIGINT UNSIGNED", &["UBIGINT", "UINT64"]),
    ("DECIMAL(38, 0)", &["HUGEINT"]),
    ("FLOAT", &["FLOAT32"]),
    ("DOUBLE", &["FLOAT64"]),
    ("TIMESTAMP", &["DATETIME", "TIMESTAMP_NTZ"]),
    ("BYTEA", &["BLOB", "BYTES", "BINARY", "VARBINARY"]),
    ("TEXT", &["JSON"]),
];

pub(crate) fn replace_synonyms(query: &mut Query, params: &Params) -> Result<()> {
    walk(query, &mut Synonyms { params })
}

struct Synonyms<'a> {
    params: &'a Params,
}

impl VisitorMut for Synonyms<'_> {
    type Break = Error;

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        flow(self.select(select))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        let TableFactor::NestedJoin { table_with_joins, .. } = table else {
            return ControlFlow::Continue(());
        };
        flow(table_with_joins.joins.iter_mut().try_for_each(|it| join(&mut it.join_operator)))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        flow(self.before(expr))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        flow(self.after(expr))
    }
}

fn join(operator: &mut JoinOperator) -> Result<()> {
    match operator {
        JoinOperator::Semi(on) => *operator = JoinOperator::LeftSemi(on.clone()),
        JoinOperator::Anti(on) => *operator = JoinOperator::LeftAnti(on.clone()),
        _ => {}
    }
    asof::mark(operator)
}

impl Synonyms<'_> {
    fn select(&self, select: &mut Select) -> Result<()> {
        select.flavor = SelectFlavor::Standard;
        sampling::place_sample(select)?;
        unnests::expand(select, self.params)?;
        select.selection.iter_mut().try_for_each(row_values::in_filter)?;
        for window in &mut select.named_window {
            if let sqlparser::ast::NamedWindowExpr::WindowSpec(window) = &mut window.1 {
                self.frame(window)?;
            }
        }
        let mut joins = select.from.iter_mut().flat_map(|from| &mut from.joins);
        joins.try_for_each(|it| join(&mut it.join_operator))
    }

    fn before(&self, expr: &mut Expr) -> Result<()> {
        match expr {
            // As in DuckDB, the sign belongs to the base.
            Expr::UnaryOp { op: UnaryOperator::Minus, expr: inner } if is_power(inner) => {
                let mut power = (**inner).clone();
                let mut base = &mut power;
                while is_power(base) {
                    let Expr::BinaryOp { left, .. } = base else { break };
                    base = left;
                }
                *base = Expr::UnaryOp { op: UnaryOperator::Minus, expr: Box::new(base.clone()) };
                *expr = power;
            }
            Expr::CompoundFieldAccess { .. } | Expr::Function(_) => {
                call_forms::method_as_call(expr)
            }
            _ => {}
        }
        if let Expr::Function(Function { over: Some(WindowType::WindowSpec(window)), .. }) = expr {
            self.frame(window)?;
        }
        call_forms::unit_as_text(expr)?;
        call_forms::other_arguments(expr, self.params)
    }

    fn after(&self, expr: &mut Expr) -> Result<()> {
        use BinaryOperator::{Arrow, DuckIntegerDivide, HashArrow, LongArrow};
        let powers = is_power(expr);
        *expr = match expr {
            Expr::BinaryOp { left, op, right } => {
                let form = match op {
                    _ if powers => "power(CAST(__0 AS DOUBLE), CAST(__1 AS DOUBLE))",
                    // The marker keeps it from being warned of as a slip.
                    DuckIntegerDivide => &format!("{NAMED}(__0, '//') / __1"),
                    Arrow | HashArrow => "json_extract(__0, __1)",
                    LongArrow => "json_extract_string(__0, __1)",
                    _ => return Ok(()),
                };
                filled(form, &[left, right])?
            }
            Expr::RLike { negated, expr, pattern, .. } => {
                let not = if *negated { "NOT " } else { "" };
                filled(&format!("{not}regexp_like(__0, __1)"), &[expr, pattern])?
            }
            // DataFusion would match any part of the text.
            Expr::SimilarTo { negated, expr, pattern, escape_char: None } => {
                let not = if *negated { "NOT " } else { "" };
                filled(&format!("{not}regexp_like(__0, '^(?:' || __1 || ')$')"), &[expr, pattern])?
            }
            Expr::Interval(interval) => match (&mut *interval.value, &interval.leading_field) {
                (value @ Expr::Value(_), _) => return self.bind(value),
                (Expr::UnaryOp { expr, .. }, _) if matches!(**expr, Expr::Value(_)) => {
                    return Ok(());
                }
                (count, Some(unit)) => {
                    call(INTERVAL, [count.clone(), literal(&unit.to_string().into())])
                }
                (text, None) => filled("CAST(__0 AS INTERVAL)", &[text])?,
            },
            // DataFusion's TIMESTAMPTZ has no zone, so this would take UTC's clock for a local one.
            Expr::AtTimeZone { timestamp, .. } if is_instant(timestamp) => {
                **timestamp = filled("(__0 AT TIME ZONE 'UTC')", &[timestamp])?;
                return Ok(());
            }
            Expr::Cast { data_type, .. } => return rename_type(data_type),
            Expr::TypedString(typed) => return rename_type(&mut typed.data_type),
            Expr::InSubquery { .. } => return row_values::in_subquery(expr),
            _ => return Ok(()),
        };
        Ok(())
    }

    fn bind(&self, expr: &mut Expr) -> Result<()> {
        if matches!(expr, Expr::Value(value) if matches!(value.value, Value::Placeholder(_))) {
            *expr = literal(&self.params.constant(expr)?);
        }
        Ok(())
    }

    /// DataFusion takes an interval in a frame only as quoted text.
    fn frame(&self, window: &mut WindowSpec) -> Result<()> {
        let Some(frame) = &mut window.window_frame else { return Ok(()) };
        for bound in frame.end_bound.iter_mut().chain([&mut frame.start_bound]) {
            let (WindowFrameBound::Preceding(Some(offset))
            | WindowFrameBound::Following(Some(offset))) = bound
            else {
                continue;
            };
            let as_text = |value: &Expr| match self.params.constant(value)? {
                crate::Value::Text(text) => Ok::<_, Error>(text),
                other => Ok(other.to_string()),
            };
            match &mut **offset {
                Expr::Interval(interval) => {
                    *interval.value = literal(&as_text(&interval.value)?.into())
                }
                Expr::Value(_) => {
                    let text = as_text(offset)?;
                    if super::syntax::number(&text).is_none() {
                        **offset = filled("INTERVAL __0", &[&literal(&text.into())])?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn is_instant(expr: &Expr) -> bool {
    use sqlparser::ast::{DataType, TimezoneInfo, TypedString};
    match expr {
        Expr::Nested(inner) => is_instant(inner),
        Expr::Cast { data_type, .. } | Expr::TypedString(TypedString { data_type, .. }) => {
            matches!(
                data_type,
                DataType::Timestamp(_, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone)
            )
        }
        _ => false,
    }
}

fn is_power(expr: &Expr) -> bool {
    matches!(expr, Expr::BinaryOp { op: BinaryOperator::Custom(op), .. } if op == POWER)
}

fn rename_type(data_type: &mut DataType) -> Result<()> {
    if let DataType::Array(
        ArrayElemTypeDef::SquareBracket(item, _) | ArrayElemTypeDef::AngleBracket(item),
    ) = data_type
    {
        return rename_type(item);
    }
    let name = data_type.to_string().to_uppercase();
    // Spark's cast of a time to it counts seconds, and ours would count the time's own unit.
    if name == "LONG" {
        return Err(Error::spec("there is no type LONG")
            .with_help("write BIGINT, or unix_timestamp(ts) for a time's seconds"));
    }
    if let Some((ours, _)) = TYPES.iter().find(|(_, others)| others.contains(&name.as_str())) {
        *data_type = parsed(ours, |parser| parser.parse_data_type())?;
    }
    Ok(())
}
