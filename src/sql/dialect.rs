//! Flink's dialect, for sqlparser.

use std::any::TypeId;

use datafusion::sql::sqlparser::ast::{Expr, Query};
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::syntax::{call, plain_arguments};

/// The function that holds a table argument and its keys.
pub(super) const PARTITION_BY: &str = "PARTITION BY";

#[derive(Debug)]
pub(super) struct Flink;

impl Dialect for Flink {
    /// Some syntax parses only for dialects that sqlparser knows by type.
    fn dialect(&self) -> TypeId {
        TypeId::of::<GenericDialect>()
    }

    fn is_delimited_identifier_start(&self, c: char) -> bool {
        c == '`' || c == '"'
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '$'
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_group_by_expr(&self) -> bool {
        true
    }

    fn supports_match_recognize(&self) -> bool {
        true
    }

    fn supports_window_function_null_treatment_arg(&self) -> bool {
        true
    }

    fn supports_table_versioning(&self) -> bool {
        true
    }

    fn supports_unicode_string_literal(&self) -> bool {
        true
    }

    fn supports_parens_around_table_factor(&self) -> bool {
        true
    }

    /// Reads the argument `TABLE t` as the subquery `SELECT * FROM t`, so that `t` is resolved like any table.
    fn parse_prefix(&self, parser: &mut Parser<'_>) -> Option<Result<Expr, ParserError>> {
        let is_argument = parser.peek_keyword(Keyword::TABLE)
            && matches!(parser.peek_nth_token(1).token, Token::Word(_) | Token::LParen);
        is_argument.then(|| parse_table_argument(parser))
    }
}

fn parse_table_argument(parser: &mut Parser<'_>) -> Result<Expr, ParserError> {
    parser.advance_token();
    let table = if parser.peek_token().token == Token::LParen {
        parser.parse_expr()?
    } else {
        let mut tokens = [Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")]
            .map(TokenWithSpan::wrap)
            .to_vec();
        let start = parser.index();
        parser.parse_object_name(false)?;
        tokens.extend((start..parser.index()).map(|index| parser.token_at(index).clone()));
        Expr::Subquery(Parser::new(&Flink).with_tokens_with_locations(tokens).parse_query()?)
    };
    if !parser.parse_keywords(&[Keyword::PARTITION, Keyword::BY]) {
        return Ok(table);
    }
    let mut keys = match parser.parse_expr()? {
        Expr::Tuple(keys) => keys,
        key => vec![key],
    };
    // A bare name cannot be the next argument, so it is another key.
    while matches!(parser.peek_tokens(), [Token::Comma, Token::Word(_), Token::Comma | Token::RParen]) {
        parser.advance_token();
        keys.push(parser.parse_expr()?);
    }
    Ok(call(PARTITION_BY, [table].into_iter().chain(keys)))
}

/// The query and the partition keys of a table argument.
pub(super) fn table_argument(argument: &Expr) -> Option<(&Query, Vec<&Expr>)> {
    match argument {
        Expr::Subquery(query) => Some((query, Vec::new())),
        Expr::Function(function) if function.name.to_string() == format!("`{PARTITION_BY}`") => {
            let arguments = plain_arguments(function)?;
            Some((table_argument(arguments.first()?)?.0, arguments[1..].to_vec()))
        }
        _ => None,
    }
}
