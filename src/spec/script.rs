//! A spec's statements: settings, macros, views and tables, and one query.

use std::io::Read;
use std::path::{Path, PathBuf};

use sqlparser::ast::helpers::stmt_create_table::CreateTableBuilder;
use sqlparser::ast::{
    CreateTable, CreateTableOptions, CreateView, Ident, ObjectName, Query, Set, Statement,
};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use xxhash_rust::xxh3::Xxh3;

use super::dialect::SpecDialect;
use super::macros::Macros;
use super::params::Assignment;
use super::syntax::{ViewDefinition, convert_span, single_name, span_of};
use super::tables::{PathSpans, name_parameters};
use super::tokens::respell_tokens;
use super::walk::walk;
use super::{refuse, size};
use crate::error::{Error, Result, Span};
use crate::memory::MIB;

const MAX_SPEC_BYTES: usize = MIB;
const MAX_TOKENS: usize = 200_000;
/// Brackets and subqueries inside each other.
const MAX_NESTING: usize = 200;

/// A spec as the user gave it.
#[derive(Clone, Debug)]
pub(crate) struct SpecText {
    /// What errors call it.
    pub name: String,
    pub sql: String,
    /// Where its relative paths start.
    pub base: PathBuf,
}

impl SpecText {
    pub fn inline(sql: &str) -> Self {
        let base = std::env::current_dir().unwrap_or_else(|_| ".".into());
        Self { name: "<sql>".into(), sql: sql.trim_start_matches('\u{feff}').into(), base }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_SPEC_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| {
                Error::spec(format!("cannot read the spec {name}: {cause}"))
                    .with_help("give the path of a .sql file, or the SQL itself with -c")
            })?;
        let encoding = encoding_rs::Encoding::for_bom(&bytes)
            .map_or(encoding_rs::UTF_8, |(encoding, _)| encoding);
        let (sql, malformed) = encoding.decode_with_bom_removal(&bytes);
        if malformed || sql.contains('\0') {
            return Err(Error::spec(format!("the spec {name} is not UTF-8 text")).with_help(
                "save it as UTF-8; if it is a data file, query it: -c \"SELECT * FROM 'its path'\"",
            ));
        }
        let whole = std::path::absolute(path).unwrap_or_else(|_| path.into());
        // A pipe such as /dev/stdin has no folder of its own.
        let base = whole.parent().filter(|_| path.is_file() && !whole.starts_with("/dev"));
        let inline = Self::inline(&sql);
        Ok(Self { name, base: base.map_or(inline.base, Path::to_path_buf), sql: inline.sql })
    }
}

#[derive(Clone)]
pub(crate) struct Script {
    /// `SET loader.name = value`.
    pub settings: Vec<Assignment>,
    /// `SET param.name = value`: what a parameter is unless the caller gives it.
    pub defaults: Vec<Assignment>,
    pub definitions: Vec<ViewDefinition>,
    pub query: Box<Query>,
    pub query_span: Option<Span>,
    /// A hash of all but the settings, comments, spacing and the case of keywords.
    pub digest: u64,
}

impl Script {
    pub fn parse(sql: &str) -> Result<Self> {
        let mut tokens = tokenize(sql)?;
        let (digest, mut paths) = (digest(&tokens), PathSpans::new(&tokens));
        let end = tokens.last().and_then(|token| convert_span(token.span));
        tokens = respell_tokens(tokens)?;
        name_parameters(&mut tokens);
        let mut macros = Macros::default();
        let mut parser = Parser::new(&SpecDialect)
            .with_recursion_limit(MAX_NESTING)
            .with_tokens_with_locations(tokens);
        let (mut settings, mut defaults, mut definitions) = (Vec::new(), Vec::new(), Vec::new());
        let mut found: Option<(Box<Query>, Option<Span>)> = None;
        loop {
            while parser.consume_token(&Token::SemiColon) {}
            let first = parser.peek_token();
            let span = convert_span(first.span);
            if first.token == Token::EOF {
                break;
            }
            if found.is_some() {
                return Err(Error::spec("a spec ends with its one query, but a statement follows it")
                    .with_help("put settings and views first, and turn an earlier query into CREATE VIEW name AS …")
                    .at(span));
            }
            refuse::statement(&first)?;
            let statement =
                parser.parse_statement().and_then(|statement| match parser.peek_token() {
                    next if matches!(next.token, Token::SemiColon | Token::EOF) => Ok(statement),
                    next => parser.expected("the end of the statement", next),
                });
            let mut statement = statement.map_err(|error| syntax_error(error).at(end))?;
            if let Statement::Query(query)
            | Statement::CreateView(CreateView { query, .. })
            | Statement::CreateTable(CreateTable { query: Some(query), .. }) = &mut statement
            {
                macros.expand(query).map_err(|error| error.at(span))?;
            }
            match statement {
                Statement::CreateMacro { name, args, definition, .. } => {
                    (macros.define(&name, args.unwrap_or_default(), definition))
                        .map_err(|error| error.at(span))?
                }
                Statement::Query(query) => found = Some((query, span)),
                Statement::CreateView(view) => {
                    definitions.push(ViewDefinition::of_view(view, span)?)
                }
                Statement::CreateTable(table) => {
                    definitions.push(ViewDefinition::of_table(table, span)?)
                }
                Statement::Set(set) => match assignment(set).map_err(|error| error.at(span))? {
                    (true, setting) => settings.push(setting),
                    (false, default) => defaults.push(default),
                },
                _ => return Err(refuse::only_reads("this statement").at(span)),
            }
        }
        let (query, query_span) = found.ok_or_else(|| {
            Error::spec("the spec has no query").with_help("end it with a SELECT").at(end)
        })?;
        let mut script = Self { settings, defaults, definitions, query, query_span, digest };
        for query in script.queries_mut() {
            refuse::clauses(query)?;
            walk(query, &mut paths)?;
        }
        size::check(&mut script.definitions, &mut script.query, script.query_span)?;
        Ok(script)
    }

    pub fn queries_mut(&mut self) -> impl Iterator<Item = &mut Query> {
        self.definitions
            .iter_mut()
            .map(|definition| &mut *definition.query)
            .chain([&mut *self.query])
    }
}

fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    let too_large = |limit: String| {
        Error::spec(format!("the spec is over the limit of {limit}"))
            .with_help("keep long lists of values in a file, and join to it")
    };
    if sql.len() > MAX_SPEC_BYTES {
        return Err(too_large("1 MiB".into()));
    }
    let mut tokens =
        Tokenizer::new(&SpecDialect, sql).tokenize_with_location().map_err(|error| {
            let (line, column) = (error.location.line as usize, error.location.column as usize);
            Error::spec(format!("syntax error: {}", error.message)).at(Span {
                line,
                column,
                width: 1,
            })
        })?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    if tokens.len() > MAX_TOKENS {
        return Err(too_large(format!("{MAX_TOKENS} words and symbols")));
    }
    Ok(tokens)
}

fn digest(tokens: &[TokenWithSpan]) -> u64 {
    let mut hasher = Xxh3::new();
    for statement in tokens.split(|token| token.token == Token::SemiColon) {
        if let Some(TokenWithSpan { token: Token::Word(word), .. }) = statement.first()
            && word.keyword == Keyword::SET
        {
            continue;
        }
        for token in statement {
            let text = match &token.token {
                Token::Word(word)
                    if word.quote_style.is_none() && word.keyword != Keyword::NoKeyword =>
                {
                    word.value.to_uppercase()
                }
                other => other.to_string(),
            };
            hasher.update(&(text.len() as u64).to_le_bytes());
            hasher.update(text.as_bytes());
        }
    }
    hasher.digest()
}

/// The parser gives the place only as words at the end of its message.
fn syntax_error(error: ParserError) -> Error {
    let message = match error {
        ParserError::ParserError(message) | ParserError::TokenizerError(message) => message,
        ParserError::RecursionLimitExceeded => {
            return Error::spec(format!("the spec nests more than {MAX_NESTING} levels deep"))
                .with_help("move inner parts into views");
        }
    };
    let placed = message.rsplit_once(" at Line: ").and_then(|(what, place)| {
        let (line, column) = place.split_once(", Column: ")?;
        Some((what, Span { line: line.parse().ok()?, column: column.parse().ok()?, width: 1 }))
    });
    let what =
        placed.map_or(message.as_str(), |(what, _)| what).replacen("Expected:", "expected", 1);
    Error::spec(format!(
        "syntax error: {}",
        what.replacen("found: EOF", "found: the end of the spec", 1)
    ))
    .at(placed.map(|(_, span)| span))
}

/// Also tells whether it is a setting rather than a parameter's default.
fn assignment(set: Set) -> Result<(bool, Assignment)> {
    let form = "write SET loader.name = value for a setting, or SET param.name = value for a parameter's default";
    let Set::SingleAssignment { scope: None, hivevar: false, variable, mut values } = set else {
        return Err(Error::spec("this form of SET is not supported").with_help(form));
    };
    let span = span_of(&variable);
    let parts: Vec<_> = variable
        .0
        .iter()
        .filter_map(|part| part.as_ident())
        .map(|part| part.value.as_str())
        .collect();
    match (parts.as_slice(), values.pop()) {
        ([group, name], Some(value))
            if values.is_empty() && group.eq_ignore_ascii_case("loader") =>
        {
            Ok((true, Assignment { name: name.to_lowercase(), value, span }))
        }
        ([group, name], Some(value))
            if values.is_empty() && group.eq_ignore_ascii_case("param") =>
        {
            Ok((false, Assignment { name: (*name).into(), value, span }))
        }
        _ => Err(Error::spec(format!("a spec cannot set {variable}")).with_help(form).at(span)),
    }
}

impl ViewDefinition {
    fn new(
        name: &ObjectName,
        columns: Vec<Ident>,
        query: Box<Query>,
        computed: bool,
        span: Option<Span>,
    ) -> Result<Self> {
        let name =
            single_name(name).filter(|name| name.quote_style != Some('\'')).ok_or_else(|| {
                Error::spec(format!("{name} cannot name a view or table"))
                    .with_help("use one plain word")
                    .at(span_of(name))
            })?;
        Ok(Self { name: name.clone(), columns, query, computed, span })
    }

    fn of_view(view: CreateView, span: Option<Span>) -> Result<Self> {
        let plain = matches!(view.options, CreateTableOptions::None)
            && !(view.secure
                || view.if_not_exists
                || view.with_no_schema_binding
                || view.copy_grants)
            && view.cluster_by.is_empty()
            && view.to.is_none()
            && view.params.is_none()
            && view
                .columns
                .iter()
                .all(|column| column.data_type.is_none() && column.options.is_none());
        if !plain {
            return Err(Error::spec("a view takes no options")
                .with_help("write CREATE VIEW name AS SELECT …")
                .at(span));
        }
        let columns = view.columns.into_iter().map(|column| column.name).collect();
        Self::new(&view.name, columns, view.query, view.materialized, span)
    }

    fn of_table(mut table: CreateTable, span: Option<Span>) -> Result<Self> {
        let query = table.query.take();
        (table.temporary, table.or_replace) = (false, false);
        let plain = CreateTableBuilder::new(table.name.clone()).build();
        match query {
            Some(query) if table.to_string() == plain.to_string() => {
                Self::new(&table.name, Vec::new(), query, true, span)
            }
            _ => Err(Error::spec("a table is defined by a query, with no columns or options of its own")
                .with_help("write CREATE TABLE name AS SELECT …; to read a file, put its quoted path after FROM")
                .at(span)),
        }
    }
}
