//! Small helpers over the syntax tree, for all the passes.

use std::ops::ControlFlow;

use sqlparser::ast::{
    self, AccessExpr, Array, CastKind, DataType, DictionaryField, ExactNumberInfo, Expr, Function,
    FunctionArg, FunctionArgExpr, FunctionArgumentList, FunctionArguments, Ident, ObjectName,
    Query, Select, SetExpr, Spanned, Subscript,
};

use crate::error::{Error, Result, Span};
use crate::value::Value;

/// Where a node stands in the spec, or `None` for one that a pass made.
pub(crate) fn span_of(node: &impl Spanned) -> Option<Span> {
    convert_span(node.span())
}

pub(super) fn convert_span(span: sqlparser::tokenizer::Span) -> Option<Span> {
    let (start, end) = (span.start, span.end);
    let width =
        if end.line == start.line { end.column.saturating_sub(start.column) } else { u64::MAX };
    (start.line > 0).then_some(Span {
        line: start.line as usize,
        column: start.column as usize,
        width: width as usize,
    })
}

/// A name of one part, such as a function's.
pub(super) fn single_name(name: &ObjectName) -> Option<&Ident> {
    if let [part] = name.0.as_slice() { part.as_ident() } else { None }
}

/// The name of the function that `expr` calls, in lower case.
pub(super) fn called_name(expr: &Expr) -> Option<String> {
    let Expr::Function(call) = expr else { return None };
    single_name(&call.name).map(|name| name.value.to_lowercase())
}

/// The indexes, and the bounds of the slices.
pub(super) fn subscripts(accesses: &mut [AccessExpr]) -> Vec<&mut Expr> {
    let of_one = |access| match access {
        &mut AccessExpr::Subscript(Subscript::Index { ref mut index }) => vec![index],
        AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride }) => {
            [lower_bound, upper_bound, stride].into_iter().flatten().collect()
        }
        AccessExpr::Dot(_) => Vec::new(),
    };
    accesses.iter_mut().flat_map(of_one).collect()
}

/// sqlparser's visitors stop with a `ControlFlow`; our passes fail with a `Result`.
pub(super) fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

pub(super) fn finished(flow: ControlFlow<Error>) -> Result<()> {
    flow.break_value().map_or(Ok(()), Err)
}

pub(super) const LAYOUTS: [&str; 2] = ["pad", "ragged"];

/// The select list that names a query's columns.
pub(super) fn first_select(body: &mut SetExpr) -> Option<&mut Select> {
    match body {
        SetExpr::Select(select) => Some(select),
        SetExpr::Query(query) => first_select(&mut query.body),
        SetExpr::SetOperation { left, .. } => first_select(left),
        _ => None,
    }
}

/// `value` as a node of the tree. It is never parsed, so text stays text whatever it holds.
pub(crate) fn literal(value: &Value) -> Expr {
    match value {
        Value::Null => Expr::value(ast::Value::Null),
        Value::Bool(value) => Expr::value(ast::Value::Boolean(*value)),
        Value::Float(value) if !value.is_finite() => Expr::Cast {
            kind: CastKind::Cast,
            expr: Box::new(literal(&Value::Text(value.to_string()))),
            data_type: DataType::Double(ExactNumberInfo::None),
            array: false,
            format: None,
        },
        Value::Int(_) | Value::Float(_) => {
            Expr::value(ast::Value::Number(value.to_string(), false))
        }
        Value::Text(text) => Expr::value(ast::Value::SingleQuotedString(text.clone())),
        Value::List(items) => {
            Expr::Array(Array { elem: items.iter().map(literal).collect(), named: false })
        }
        Value::Struct(fields) => Expr::Dictionary(
            (fields.iter())
                .map(|(name, value)| DictionaryField {
                    key: Ident::with_quote('"', name),
                    value: Box::new(literal(value)),
                })
                .collect(),
        ),
    }
}

/// The number that `text` spells, if it spells a finite one.
pub(super) fn number(text: &str) -> Option<Value> {
    let text = text.trim();
    let float = || text.parse().ok().filter(|value: &f64| value.is_finite()).map(Value::Float);
    text.parse().ok().map(Value::Int).or_else(float)
}

pub(super) fn unnamed(value: Expr) -> FunctionArg {
    FunctionArg::Unnamed(FunctionArgExpr::Expr(value))
}

pub(super) fn call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let args = arguments.into_iter().map(unnamed).collect();
    Expr::Function(Function {
        name: ObjectName::from(vec![Ident::new(name)]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

#[derive(Clone)]
pub(crate) struct ViewDefinition {
    pub name: Ident,
    pub columns: Vec<Ident>,
    pub query: Box<Query>,
    /// A table, which is computed once, rather than a view.
    pub computed: bool,
    pub span: Option<Span>,
}
