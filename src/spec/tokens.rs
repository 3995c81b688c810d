//! Syntax that the parser lacks, respelt as syntax that it has. Later passes know the markers.

use std::collections::VecDeque;

use sqlparser::keywords::Keyword::{self, *};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::dialect::{SpecDialect, at_this_level};
use super::syntax::convert_span;
use crate::error::{Error, Result};
use crate::query::Exclusion;

/// A first table `__sample(size, is_percent)` stands for `USING SAMPLE`.
pub(super) const SAMPLE_MARK: &str = "__sample";
/// An aggregate `__keys(a, b)` stands for the `GROUP BY` of a `PIVOT` statement.
pub(super) const KEYS_MARK: &str = "__keys";

type Tokens = Vec<TokenWithSpan>;

pub(super) fn respell_tokens(tokens: Tokens) -> Result<Tokens> {
    let mut respeller = Respeller {
        rest: tokens.into(),
        done: Vec::new(),
        outer: Vec::new(),
        level: Nesting::top(0),
    };
    while let Some(token) = respeller.rest.pop_front() {
        let span = convert_span(token.span);
        respeller.take(token).map_err(|error| error.at(span))?;
    }
    Ok(respeller.done)
}

/// What lies within one pair of brackets, or in a statement outside any.
#[derive(Default)]
struct Nesting {
    /// The place of its first token.
    start: usize,
    /// The word before the bracket, in lower case.
    call: String,
    is_query: bool,
    /// Of the present arm of a `UNION`.
    has_select: bool,
    /// The place after its `FROM`.
    tables: Option<usize>,
}

impl Nesting {
    fn top(start: usize) -> Self {
        Self { start, is_query: true, ..Self::default() }
    }
}

struct Respeller {
    rest: VecDeque<TokenWithSpan>,
    done: Tokens,
    outer: Vec<Nesting>,
    level: Nesting,
}

fn keyword(token: Option<&TokenWithSpan>) -> Keyword {
    match token.map(|it| &it.token) {
        Some(Token::Word(word)) if word.quote_style.is_none() => word.keyword,
        _ => NoKeyword,
    }
}

fn word(token: Option<&TokenWithSpan>) -> String {
    match token.map(|it| &it.token) {
        Some(Token::Word(word)) => word.value.to_lowercase(),
        _ => String::new(),
    }
}

fn ours(sql: &str) -> Tokens {
    let tokens = Tokenizer::new(&SpecDialect, sql).tokenize().unwrap_or_default().into_iter();
    tokens.filter(|it| !matches!(it, Token::Whitespace(_))).map(TokenWithSpan::wrap).collect()
}

impl Respeller {
    fn ahead(&self, at: usize) -> Keyword {
        keyword(self.rest.get(at))
    }

    fn is_ahead(&self, at: usize, token: &Token) -> bool {
        self.rest.get(at).is_some_and(|it| it.token == *token)
    }

    fn behind(&self, back: usize) -> Option<&TokenWithSpan> {
        self.done.get(self.done.len().checked_sub(back)?)
    }

    fn is_behind(&self, back: usize, token: &Token) -> bool {
        self.behind(back).is_some_and(|it| it.token == *token)
    }

    /// The first of `wanted` that is still to come at this level.
    fn find(&self, wanted: &[Keyword]) -> Option<(usize, Keyword)> {
        let places = at_this_level(self.rest.iter().map(|it| &it.token)).map(|it| it.0);
        let is_field = |at: usize| at > 0 && self.is_ahead(at - 1, &Token::Period);
        places.map(|at| (at, self.ahead(at))).find(|it| wanted.contains(&it.1) && !is_field(it.0))
    }

    fn put_ahead(&mut self, at: usize, tokens: Tokens) {
        tokens.into_iter().rev().for_each(|token| self.rest.insert(at, token));
    }

    fn take(&mut self, mut token: TokenWithSpan) -> Result<()> {
        let own = if self.is_behind(1, &Token::Period) { NoKeyword } else { keyword(Some(&token)) };
        let is_first = self.done.len() == self.level.start;
        let starts_query = (is_first && self.level.call != "trim" || self.level.is_query)
            && !self.level.has_select
            && self.level.tables.is_none();
        match (&token.token, own) {
            (Token::LParen, _) => {
                let (start, call) = (self.done.len() + 1, word(self.behind(1)));
                let inner = Nesting { start, call, ..Nesting::default() };
                self.outer.push(std::mem::replace(&mut self.level, inner));
            }
            (Token::RParen, _) => self.level = self.outer.pop().unwrap_or_default(),
            (Token::SemiColon, _) => self.level = Nesting::top(self.done.len() + 1),
            (Token::Arrow, _) if self.is_json_arrow() => token.token = Token::HashArrow,
            (Token::Mod, _) if (2..=4).any(|back| keyword(self.behind(back)) == TABLESAMPLE) => {
                token.token = Token::make_keyword("PERCENT");
            }
            (Token::SingleQuotedRawStringLiteral(text), _) => {
                token.token = Token::SingleQuotedString(text.clone())
            }
            (_, FILTER)
                if self.is_behind(1, &Token::RParen)
                    && self.is_ahead(0, &Token::LParen)
                    && self.ahead(1) != WHERE
                    && self.level.tables.is_none() =>
            {
                self.put_ahead(1, ours("WHERE"));
            }
            _ if keyword(self.behind(1)) == SET && word(Some(&token)) == "variable" => {
                return Err(Error::spec("a spec has parameters in place of variables")
                    .with_help("write SET param.name = value, and read it as $name"));
            }
            (_, TYPE) if keyword(self.behind(1)) == CREATE => {
                return Err(Error::spec("a spec defines no types")
                    .with_help("number the values of an enum with list_position(['a', 'b'], x), or with label_encode(x)"));
            }
            (_, SELECT) => (self.level.is_query, self.level.has_select) = (true, true),
            (_, WITH) if is_first => self.level.is_query = true,
            (_, UNION | INTERSECT | EXCEPT) if !self.is_behind(1, &Token::Mul) => {
                self.level = Nesting::top(self.level.start);
            }
            (_, FROM) if self.level.tables.is_none() && keyword(self.behind(1)) != DISTINCT => {
                let next = || self.find(&[SELECT, UNION, INTERSECT, EXCEPT]).map(|it| it.1);
                if starts_query && next() != Some(SELECT) {
                    self.done.extend(ours("SELECT *"));
                }
                self.level.tables = Some(self.done.len() + 1);
            }
            (_, FUNCTION)
                if matches!(keyword(self.behind(1)), CREATE | REPLACE | TEMP | TEMPORARY)
                    && starts_query =>
            {
                token.token = Token::make_keyword("MACRO");
            }
            (_, PIVOT | UNPIVOT) if starts_query && self.is_pivot_statement() => {
                return self.pivot_statement(own);
            }
            (_, ASOF) if self.follows_operand() => self.asof()?,
            (_, EXCLUDE) if self.follows_bound() && self.exclusion() => return Ok(()),
            (_, USING) if self.ahead(0) == SAMPLE => return self.sample(),
            // Before a condition, it is an alias.
            _ if self.ahead(0) == JOIN
                && word(Some(&token)) == "positional"
                && self.find(&[ON, USING]).is_none() =>
            {
                return Err(Error::spec("POSITIONAL JOIN is not supported").with_help(
                    "select row_number() OVER () AS n on each side, and FULL JOIN them USING (n)",
                ));
            }
            _ => {}
        }
        self.done.push(token);
        Ok(())
    }

    /// The parser takes any `name -> …` for a lambda.
    fn is_json_arrow(&self) -> bool {
        use Token::{Number, SingleQuotedString};
        let call = self.level.call.as_str();
        let takes_lambda = ["array_", "list_"].iter().any(|start| call.starts_with(start))
            || ["transform", "filter", "apply", "any_match", "forall"].contains(&call);
        matches!(self.rest.front().map(|it| &it.token), Some(SingleQuotedString(_) | Number(..)))
            && !word(self.behind(1)).is_empty()
            && !(takes_lambda && self.is_behind(2, &Token::Comma))
    }

    fn follows_bound(&self) -> bool {
        matches!(keyword(self.behind(1)), PRECEDING | FOLLOWING | ROW)
    }

    /// Otherwise the word at hand is itself a table or a column.
    fn follows_operand(&self) -> bool {
        use Token::{Number, Placeholder, RBracket, RParen, SingleQuotedString, Word};
        let last = self.behind(1);
        let ends = |it: &TokenWithSpan| {
            matches!(
                it.token,
                Word(_) | Number(..) | SingleQuotedString(_) | Placeholder(_) | RParen | RBracket
            )
        };
        last.is_some_and(ends) && !matches!(keyword(last), FROM | JOIN | AS | ON | AND | OR | NOT)
    }

    /// DuckDB's form becomes Snowflake's, with a match condition that says whether it is `LEFT`.
    fn asof(&mut self) -> Result<()> {
        let kinds =
            (0..2).take_while(|&at| matches!(self.ahead(at), LEFT | RIGHT | FULL | INNER | OUTER));
        let words = kinds.count();
        if self.ahead(words) != JOIN {
            return Ok(());
        }
        let kind = self.ahead(0);
        if matches!(kind, RIGHT | FULL) {
            return Err(Error::spec("an ASOF join is an inner or a LEFT one")
                .with_help("write ASOF LEFT JOIN, after the table whose rows are all to be kept"));
        }
        self.rest.drain(..words);
        match self.find(&[MATCH_CONDITION, ON, USING]) {
            Some((_, MATCH_CONDITION)) => {}
            Some((at, _)) => {
                self.put_ahead(at, ours(&format!("MATCH_CONDITION ({})", kind == LEFT)))
            }
            None => {
                return Err(Error::spec("an ASOF join needs a condition")
                    .with_help("write ON a.key = b.key AND a.ts >= b.ts"));
            }
        }
        Ok(())
    }

    /// A frame's `EXCLUDE` becomes a constant first key of its window's `PARTITION BY`.
    fn exclusion(&mut self) -> bool {
        let (exclusion, words) = match (self.ahead(0), self.ahead(1)) {
            (CURRENT, ROW) => (Some(Exclusion::CurrentRow), 2),
            (GROUP, _) => (Some(Exclusion::Group), 1),
            (TIES, _) => (Some(Exclusion::Ties), 1),
            (NO, _) if word(self.rest.get(1)) == "others" => (None, 2),
            _ => return false,
        };
        self.rest.drain(..words);
        let Some(key) = exclusion.map(Exclusion::key) else { return true };
        let start = self.level.start;
        let (at, sql) = match keyword(self.done.get(start)) {
            PARTITION => (start + 2, format!("('{key}'),")),
            ORDER | ROWS | RANGE | GROUPS => (start, format!("PARTITION BY ('{key}')")),
            _ => (start + 1, format!("PARTITION BY ('{key}')")),
        };
        let at = at.min(self.done.len());
        self.done.splice(at..at, ours(&sql));
        true
    }

    fn sample(&mut self) -> Result<()> {
        let wrong = |what: &str| {
            Error::spec(format!("USING SAMPLE {what}"))
                .with_help("write USING SAMPLE 10% or USING SAMPLE 1000 ROWS, and pass --seed")
        };
        self.rest.pop_front();
        let is_in_call = self.is_ahead(1, &Token::LParen) && !word(self.rest.front()).is_empty();
        self.rest.drain(..2 * usize::from(is_in_call));
        let is_size =
            |it: &TokenWithSpan| matches!(it.token, Token::Number(..) | Token::Placeholder(_));
        let size = self.rest.pop_front().filter(is_size).ok_or_else(|| wrong("needs a size"))?;
        let is_percent = self.is_ahead(0, &Token::Mod) || self.ahead(0) == PERCENT;
        self.rest.drain(..usize::from(is_percent || self.ahead(0) == ROWS));
        self.rest.drain(..usize::from(is_in_call && self.is_ahead(0, &Token::RParen)));
        let has_method = self.is_ahead(0, &Token::LParen) && self.is_ahead(2, &Token::RParen);
        self.rest.drain(..3 * usize::from(has_method));
        if self.is_ahead(0, &Token::LParen) || self.ahead(0) == REPEATABLE {
            return Err(wrong("is drawn from the loader's seed, so it takes none of its own"));
        }
        let at = self.level.tables.ok_or_else(|| wrong("comes after FROM"))?;
        let mark =
            [ours(&format!("{SAMPLE_MARK}(")), vec![size], ours(&format!(", {is_percent}),"))];
        self.done.splice(at..at, mark.concat());
        Ok(())
    }

    /// `pivot` can also name a view, or a column in brackets.
    fn is_pivot_statement(&self) -> bool {
        let is_name = matches!(self.ahead(0), AS | JOIN | LEFT | RIGHT | INNER | FULL | CROSS);
        !is_name && matches!(self.find(&[ON, JOIN, SELECT, AS]), Some((1.., ON)))
    }

    /// DuckDB's `PIVOT t ON …` and `UNPIVOT t ON …` become the standard's forms.
    fn pivot_statement(&mut self, kind: Keyword) -> Result<()> {
        let ends = [ON, USING, GROUP, INTO, ORDER, LIMIT];
        let mut part = |opening: &[Keyword]| {
            (opening.iter().enumerate()).all(|(at, word)| self.ahead(at) == *word).then(|| {
                self.rest.drain(..opening.len());
                let own = at_this_level(self.rest.iter().map(|it| &it.token)).map(|it| it.0 + 1);
                let end = self.find(&ends).map(|it| it.0).or(own.last()).unwrap_or(0);
                Vec::from_iter(self.rest.drain(..end))
            })
        };
        let (table, on) = (part(&[]).unwrap_or_default(), part(&[ON]).unwrap_or_default());
        let clause = if kind == PIVOT {
            if !on.iter().any(|token| keyword(Some(token)) == IN) {
                return Err(unlisted_values());
            }
            let using = part(&[USING]).unwrap_or_else(|| ours("count(*)"));
            let is_operator =
                |it: &Token| matches!(it, Token::Plus | Token::Minus | Token::Mul | Token::Div);
            if at_this_level(using.iter().map(|it| &it.token)).any(|it| is_operator(it.1)) {
                return Err(Error::spec("each item of PIVOT's USING is one call of an aggregate")
                    .with_help(
                        "list the calls, and compute with their columns in an outer query",
                    ));
            }
            let keys =
                part(&[GROUP, BY]).map(|keys| [ours(&format!(", {KEYS_MARK}(")), keys, ours(")")]);
            [ours("PIVOT ("), using, keys.unwrap_or_default().concat(), ours("FOR"), on, ours(")")]
                .concat()
        } else {
            let names = part(&[INTO, NAME]).unwrap_or_else(|| ours("name VALUE value"));
            let (name, value) = (names.iter().take(1).cloned(), names.iter().skip(2).cloned());
            let (name, value) = (name.collect(), value.collect());
            [ours("UNPIVOT ("), value, ours("FOR"), name, ours("IN ("), on, ours("))")].concat()
        };
        self.put_ahead(0, [ours("SELECT * FROM"), table, clause].concat());
        Ok(())
    }
}

pub(super) fn unlisted_values() -> Error {
    Error::spec("PIVOT needs its values listed, or the tensors would change with the data")
        .with_help("name them, as in kind IN ('view', 'buy')")
}
