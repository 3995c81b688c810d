//! Quoted paths and table functions, which become plain names that the planner can look up.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

use sqlparser::ast::{
    self, Expr, FunctionArg, Ident, ObjectName, ObjectNamePart, Query, TableFactor, VisitorMut,
};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{self, Token, TokenWithSpan};

use super::arguments::{assigned, parts};
use super::params::Params;
use super::reader_options;
use super::syntax::{convert_span, flow, single_name, span_of};
use super::template::{quoted, table_alias};
use super::walk::{each_expr, walk};
use crate::error::{Error, Result};
use crate::source::Request;
use crate::source::formats::read_functions;
use crate::value::Value;

const SERIES: [&str; 2] = ["range", "generate_series"];

pub(crate) enum TableRequest {
    Files(Request),
    Series { start: i64, step: i64, count: u64 },
}

/// A table as the spec names it.
pub(crate) struct TableCall {
    /// Its path as it is written, whatever the parameters in that are.
    pub spelling: String,
    /// Its alias, its file's name, and those parameters.
    pub names: Vec<String>,
    /// This is an error where a parameter has no value, which not every use of a spec needs.
    pub request: Result<TableRequest>,
}

/// Gives each such table to `open`, and puts the name that it returns in its place.
pub(crate) fn replace_tables(
    query: &mut Query,
    params: &Params,
    base: &Path,
    open: &mut dyn FnMut(TableCall) -> Result<String>,
) -> Result<()> {
    walk(query, &mut Replacer { params, base, open })
}

/// The parser takes only a name as a table, so a parameter that could be one is given to it as one.
pub(super) fn name_parameters(tokens: &mut [TokenWithSpan]) {
    for at in 1..tokens.len() {
        if let [Token::Word(before), Token::Placeholder(name)] =
            [at - 1, at].map(|at| &tokens[at].token)
            && matches!(before.keyword, Keyword::FROM | Keyword::JOIN)
            && name.starts_with('$')
        {
            tokens[at].token = Token::make_word(name, None);
        }
    }
}

/// The parameter that [`name_parameters`] made `word` of.
fn parameter(word: &Ident) -> Option<Expr> {
    (word.quote_style.is_none() && word.value.starts_with('$'))
        .then(|| Expr::Value(ast::Value::Placeholder(word.value.clone()).with_span(word.span)))
}

/// Where each quoted text that could be a table first stands. The parser forgets it for a name.
pub(super) struct PathSpans(BTreeMap<String, tokenizer::Span>);

impl PathSpans {
    pub fn new(tokens: &[TokenWithSpan]) -> Self {
        let spans =
            tokens.windows(2).rev().filter_map(|pair| match (&pair[0].token, &pair[1].token) {
                (
                    Token::Word(_) | Token::Comma | Token::LParen,
                    Token::SingleQuotedString(text),
                ) => Some((text.clone(), pair[1].span)),
                _ => None,
            });
        Self(spans.collect())
    }
}

impl VisitorMut for PathSpans {
    type Break = Error;

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Table { name, .. } = table
            && let [ObjectNamePart::Identifier(path)] = name.0.as_mut_slice()
            && let Some(span) = self.0.get(&path.value).filter(|_| path.quote_style == Some('\''))
        {
            path.span = *span;
        }
        ControlFlow::Continue(())
    }

    /// A parameter can also follow the `FROM` of `substring`, `extract` and their like.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        if let Expr::Identifier(word) = expr
            && let Some(parameter) = parameter(word)
        {
            *expr = parameter;
        }
        ControlFlow::Continue(())
    }
}

struct Replacer<'a> {
    params: &'a Params,
    base: &'a Path,
    open: &'a mut dyn FnMut(TableCall) -> Result<String>,
}

impl VisitorMut for Replacer<'_> {
    type Break = Error;

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        let TableFactor::Table { name, alias, args, .. } = table else {
            return ControlFlow::Continue(());
        };
        let Some(word) = single_name(name).cloned() else { return ControlFlow::Continue(()) };
        let mut path = match args.as_ref().and_then(|call| parts(call.args.first()?).ok()) {
            Some((_, path)) => path.clone(),
            None => parameter(&word)
                .unwrap_or_else(|| super::syntax::literal(&word.value.as_str().into())),
        };
        let request = match args.take() {
            Some(call) => {
                self.call(reader_options::function(&word.value.to_lowercase()), &call.args)
            }
            None if word.quote_style == Some('\'') => {
                Ok(self.files(None, vec![word.value.clone()], BTreeMap::new()))
            }
            None => match parameter(&word) {
                Some(path) => self.params.constant(&path).and_then(|path| {
                    let paths = paths_in(Some(path)).ok_or_else(|| {
                        Error::spec(format!("{word} must be a path, or a list of paths"))
                    })?;
                    Ok(self.files(None, paths, BTreeMap::new()))
                }),
                None => return ControlFlow::Continue(()),
            },
        };
        let own_name = match &request {
            _ if parameter(&word).is_some() => word.value[1..].into(),
            Ok(TableRequest::Files(request)) => stem(&request.paths[0]),
            _ => word.value.to_lowercase(),
        };
        let alias = alias.get_or_insert_with(|| table_alias(quoted(&own_name), []));
        let mut names = vec![alias.name.value.clone(), own_name];
        let _ = each_expr(&mut path, &mut |part| {
            if let Expr::Value(ast::ValueWithSpan {
                value: ast::Value::Placeholder(name), ..
            }) = part
            {
                names.push(name.trim_start_matches('$').into());
            }
            Ok(())
        });
        let replaced =
            (self.open)(TableCall { spelling: path.to_string(), names, request }).map(|opened| {
                *name = ObjectName::from(vec![Ident::with_quote_and_span('"', word.span, opened)])
            });
        flow(replaced.map_err(|error| error.at(convert_span(word.span))))
    }
}

impl Replacer<'_> {
    fn files(
        &self,
        function: Option<&str>,
        paths: Vec<String>,
        options: BTreeMap<String, Value>,
    ) -> TableRequest {
        TableRequest::Files(Request {
            function: function.map(Into::into),
            paths,
            options,
            base: self.base.into(),
        })
    }

    fn call(&self, function: &str, arguments: &[FunctionArg]) -> Result<TableRequest> {
        if SERIES.contains(&function) {
            return self.series(function, arguments);
        }
        if read_functions().all(|known| known != function) {
            return Err(Error::spec(format!("unknown table function \"{function}\""))
                .suggest(function, read_functions().chain(SERIES).chain(["mix"])));
        }
        let usage = || format!("write {function}('path', option => value, …)");
        let mut options = BTreeMap::new();
        for (position, argument) in arguments.iter().enumerate() {
            let (name, value) =
                assigned(argument).map_or_else(|| parts(argument), |it| Ok((Some(it.0), it.1)))?;
            let name = match name {
                Some(name) => name.value.to_lowercase(),
                None if position == 0 => "path".into(),
                None => {
                    return Err(Error::spec("only the path may have no name")
                        .with_help(usage())
                        .at(span_of(argument)));
                }
            };
            if options.insert(name.clone(), self.params.constant(value)?).is_some() {
                return Err(Error::spec(format!("{function} is given \"{name}\" twice"))
                    .at(span_of(argument)));
            }
        }
        match paths_in(options.remove("path")) {
            Some(paths) => {
                Ok(self.files(Some(function), paths, reader_options::translate(function, options)?))
            }
            None => Err(Error::spec(format!("{function} needs a path, or a list of paths"))
                .with_help(usage())),
        }
    }

    /// `range` stops before its end, and `generate_series` at it.
    fn series(&self, function: &str, arguments: &[FunctionArg]) -> Result<TableRequest> {
        let wrong = || {
            Error::spec(format!(
                "{function} takes one to three whole numbers, and a step that is not 0"
            ))
            .with_help(format!(
                "write {function}(end), {function}(start, end) or {function}(start, end, step)"
            ))
        };
        let number = |argument| match parts(argument)? {
            (None, value) => self
                .params
                .constant(value)?
                .as_int()
                .and_then(|value| i64::try_from(value).ok())
                .ok_or_else(wrong),
            _ => Err(wrong()),
        };
        let (start, end, step) = match arguments.iter().map(number).collect::<Result<Vec<_>>>()?[..]
        {
            [end] => (0, end, 1),
            [start, end] => (start, end, 1),
            [start, end, step] if step != 0 => (start, end, step),
            _ => return Err(wrong()),
        };
        let distance = (i128::from(end) - i128::from(start)) * i128::from(step.signum())
            + i128::from(function != "range");
        let count = (distance.max(0) as u128).div_ceil(step.unsigned_abs().into());
        Ok(TableRequest::Series { start, step, count: count.try_into().map_err(|_| wrong())? })
    }
}

/// A path, or a list of them that is not empty.
fn paths_in(value: Option<Value>) -> Option<Vec<String>> {
    let paths = match value? {
        Value::List(paths) => paths,
        one => vec![one],
    };
    let paths: Vec<_> =
        paths.iter().map(|path| path.as_text().map(Into::into)).collect::<Option<_>>()?;
    Some(paths).filter(|paths| !paths.is_empty())
}

/// What a path's columns can be qualified with: `users` for `data/users.csv` or `users/*.parquet`.
fn stem(path: &str) -> String {
    let path =
        if path.contains("://") { path.split(['?', '#']).next().unwrap_or(path) } else { path };
    let names = path.rsplit('/').filter(|part| !part.contains(['*', '?', '[', '{', '@', ':']));
    names
        .filter_map(|part| part.split('.').next())
        .find(|name| !name.is_empty())
        .unwrap_or("files")
        .into()
}
