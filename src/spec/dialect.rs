//! The SQL that specs are written in: the generic dialect's query syntax, with lambdas.

use std::any::TypeId;

use sqlparser::ast::Expr;
use sqlparser::dialect::{Dialect, GenericDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};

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

    /// The parser's own rule reads `a IS DISTINCT FROM b AND c` as `a IS DISTINCT FROM (b AND c)`.
    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        use Keyword::{DISTINCT, FROM, IS, NOT};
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
        supports_select_wildcard_exclude supports_select_wildcard_replace
        supports_string_escape_constant supports_struct_literal supports_unicode_string_literal
        supports_window_clause_named_window_reference supports_window_function_null_treatment_arg
    }

    // These are parsed only to be refused by name.
    enable! { supports_limit_by supports_prewhere supports_select_format supports_settings }
}
