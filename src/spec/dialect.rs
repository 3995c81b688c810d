//! The SQL that specs are written in: the generic dialect's query syntax, with lambdas.

use std::any::TypeId;

use sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};
use sqlparser::dialect::{Dialect, GenericDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

/// The operator that `**` is parsed as.
pub(super) const POWER: &str = "**";
/// Just below that of `+`.
const CONCATENATION: u8 = 25;
/// Between those of `*` and `::`.
const TIGHT: u8 = 45;

#[derive(Debug)]
pub(super) struct SpecDialect;

macro_rules! enable {
    ($($feature:ident)*) => {$(
        fn $feature(&self) -> bool {
            true
        }
    )*};
}

impl Dialect for SpecDialect {
    /// The parser turns some syntax on by the dialect's type, not by asking it.
    fn dialect(&self) -> TypeId {
        TypeId::of::<GenericDialect>()
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_'
    }

    /// The parser's own rule reads `json ->> 'a' = 'b'` as `json ->> ('a' = 'b')`.
    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        // And `'a' || n % 3` as `('a' || n) % 3`.
        if parser.peek_token_ref().token == Token::StringConcat {
            return Some(Ok(CONCATENATION));
        }
        let is_arrow = matches!(
            parser.peek_token_ref().token,
            Token::Arrow | Token::HashArrow | Token::LongArrow
        );
        (is_arrow || is_power(parser)).then_some(Ok(TIGHT))
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        is_comprehension(parser).then(|| comprehension(parser))
    }

    /// The parser's own rule reads `a IS DISTINCT FROM b AND c` as `a IS DISTINCT FROM (b AND c)`.
    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        use Keyword::{DISTINCT, FROM, IS, NOT};
        let op = if is_power(parser) && parser.consume_tokens(&[Token::Mul, Token::Mul]) {
            Some(BinaryOperator::Custom(POWER.into()))
        } else {
            parser.parse_keyword(Keyword::DIV).then_some(BinaryOperator::DuckIntegerDivide)
        };
        if let Some(op) = op {
            let left = Box::new(left.clone());
            let right = parser.parse_subexpr(precedence).map(Box::new);
            return Some(right.map(|right| Expr::BinaryOp { left, op, right }));
        }
        if let Some(is_negated) = parse_in_list(parser) {
            return Some(parser.parse_subexpr(precedence).map(|list| {
                let test = super::syntax::call("array_has", [list, left.clone()]);
                if is_negated {
                    Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(test) }
                } else {
                    test
                }
            }));
        }
        let test = if parser.parse_keywords(&[IS, DISTINCT, FROM]) {
            Expr::IsDistinctFrom
        } else if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
            Expr::IsNotDistinctFrom
        } else {
            return None;
        };
        Some(
            parser
                .parse_subexpr(precedence)
                .map(|right| test(Box::new(left.clone()), Box::new(right))),
        )
    }

    enable! {
        allow_extract_custom allow_extract_single_quotes support_map_literal_syntax
        supports_array_typedef_with_brackets supports_bitwise_shift_operators
        supports_comma_separated_trim supports_dictionary_syntax supports_filter_during_aggregation
        supports_from_first_select supports_group_by_expr supports_lambda_functions
        supports_left_associative_joins_without_parens
        supports_named_fn_args_with_assignment_operator supports_nested_comments
        supports_numeric_literal_underscores supports_parens_around_table_factor
        supports_projection_trailing_commas supports_select_wildcard_except
        supports_select_wildcard_exclude supports_select_wildcard_rename
        supports_select_wildcard_replace
        supports_string_escape_constant supports_struct_literal supports_unicode_string_literal
        supports_window_clause_named_window_reference supports_window_function_null_treatment_arg
    }

    // These are parsed only to be refused by name.
    enable! { supports_limit_by supports_prewhere supports_select_format supports_settings }
}

fn is_power(parser: &Parser) -> bool {
    (0..2).all(|at| parser.peek_nth_token_ref(at).token == Token::Mul)
}

/// `IN` before a value that is a list, as in `x IN tags` or `x IN UNNEST(tags)`. Tells whether
/// `NOT` stood before it.
fn parse_in_list(parser: &mut Parser) -> Option<bool> {
    let is_negated = parser.peek_keyword(Keyword::NOT);
    let [word, next] =
        [0, 1].map(|at| &parser.peek_nth_token_ref(at + usize::from(is_negated)).token);
    if !matches!(word, Token::Word(word) if word.keyword == Keyword::IN) || *next == Token::LParen {
        return None;
    }
    for word in [Keyword::NOT, Keyword::IN, Keyword::UNNEST] {
        let _ = parser.parse_keyword(word);
    }
    Some(is_negated)
}

/// The tokens outside any further brackets, with their places, up to the end of their own.
pub(super) fn at_this_level<'a>(
    tokens: impl IntoIterator<Item = &'a Token>,
) -> impl Iterator<Item = (usize, &'a Token)> {
    let mut depth = 0usize;
    let within = tokens.into_iter().enumerate().map_while(move |(at, token)| {
        match token {
            Token::LParen | Token::LBracket | Token::LBrace => depth += 1,
            Token::RParen | Token::RBracket | Token::RBrace => depth = depth.checked_sub(1)?,
            Token::SemiColon | Token::EOF => return None,
            _ => {}
        }
        Some((depth == 0).then_some((at, token)))
    });
    within.flatten()
}

fn is_comprehension(parser: &Parser) -> bool {
    if parser.peek_token_ref().token != Token::LBracket {
        return false;
    }
    let rest = (parser.index()..).map(|at| &parser.token_at(at).token);
    let inside = rest.skip_while(|it| **it != Token::LBracket).skip(1);
    (at_this_level(inside).take_while(|it| *it.1 != Token::Comma))
        .any(|it| matches!(it.1, Token::Word(word) if word.keyword == Keyword::FOR))
}

/// `[f(x) FOR x IN xs IF test(x)]`.
fn comprehension(parser: &mut Parser) -> Result<Expr, ParserError> {
    use sqlparser::ast::{
        LambdaFunction, LambdaFunctionParameter, LambdaSyntax, OneOrManyWithParens,
    };
    parser.expect_token(&Token::LBracket)?;
    let item = parser.parse_expr()?;
    parser.expect_keyword(Keyword::FOR)?;
    let name = parser.parse_identifier()?;
    parser.expect_keyword(Keyword::IN)?;
    let mapped = |function, list, body| {
        let params = OneOrManyWithParens::One(LambdaFunctionParameter {
            name: name.clone(),
            data_type: None,
        });
        let lambda = LambdaFunction { params, body: Box::new(body), syntax: LambdaSyntax::Arrow };
        super::syntax::call(function, [list, Expr::Lambda(lambda)])
    };
    let mut list = parser.parse_expr()?;
    if parser.parse_keyword(Keyword::IF) {
        list = mapped("array_filter", list, parser.parse_expr()?);
    }
    parser.expect_token(&Token::RBracket)?;
    Ok(mapped("array_transform", list, item))
}
