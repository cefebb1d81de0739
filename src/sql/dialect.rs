//! Flink's dialect, for sqlparser.

use std::any::TypeId;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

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
        is_argument.then(|| table_argument(parser))
    }
}

fn table_argument(parser: &mut Parser<'_>) -> Result<Expr, ParserError> {
    parser.advance_token();
    let mut tokens = [Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")]
        .map(TokenWithSpan::wrap)
        .to_vec();
    if parser.peek_token().token == Token::LParen {
        return parser.parse_expr();
    }
    let start = parser.index();
    parser.parse_object_name(false)?;
    tokens.extend((start..parser.index()).map(|index| parser.token_at(index).clone()));
    // The window function that takes this is refused by name when it is planned.
    if parser.parse_keywords(&[Keyword::PARTITION, Keyword::BY]) {
        parser.parse_expr()?;
    }
    Ok(Expr::Subquery(Parser::new(&Flink).with_tokens_with_locations(tokens).parse_query()?))
}
