//! A spec as text and as a syntax tree: parsing, settings, parameters, and the passes that turn
//! our SQL into DataFusion's.

mod arguments;
mod calls;
mod clarify;
mod columns;
mod constant;
mod dialect;
mod named_windows;
mod names;
mod outputs;
mod params;
mod refuse;
mod rewrite;
mod sampling;
mod script;
mod settings;
mod shadowing;
mod size;
mod tables;
mod using;
mod walk;

pub(crate) use calls::{Calls, Host};
pub(crate) use clarify::clarify;
pub(crate) use names::{KnownNames, respell};
pub(crate) use outputs::{Ending, Item, take_ending, take_items};
pub(crate) use params::{Params, Use};
pub(crate) use rewrite::Rewriter;
pub(crate) use sampling::{expand_mixes, expand_samples};
pub(crate) use script::{Script, Text};
pub use settings::Setting;
pub(crate) use settings::{Settings, Shuffle, with_settings};
pub(crate) use shadowing::{mark_unnests, unmark_unnests};
pub(crate) use tables::{TableRequest, replace_tables};

pub(crate) use walk::{each_expr, walk};

use std::ops::ControlFlow;

use sqlparser::ast::{AccessExpr, Expr, Ident, ObjectName, Spanned, Subscript};

use crate::error::{Error, Result, Span};

/// Where a node stands in the spec, or `None` for one that a pass made.
pub(crate) fn span_of(node: &impl Spanned) -> Option<Span> {
    convert_span(node.span())
}

fn convert_span(span: sqlparser::tokenizer::Span) -> Option<Span> {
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
fn single_name(name: &ObjectName) -> Option<&Ident> {
    if let [part] = name.0.as_slice() { part.as_ident() } else { None }
}

/// The name of the function that `expr` calls, in lower case.
fn called_name(expr: &Expr) -> Option<String> {
    let Expr::Function(call) = expr else { return None };
    single_name(&call.name).map(|name| name.value.to_lowercase())
}

/// The indexes, and the bounds of the slices.
fn subscripts(accesses: &mut [AccessExpr]) -> Vec<&mut Expr> {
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
fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

fn finished(flow: ControlFlow<Error>) -> Result<()> {
    flow.break_value().map_or(Ok(()), Err)
}
