//! Flink's dialect, for sqlparser.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::{Expr, Query};
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use datafusion::sql::sqlparser::keywords::{Keyword, RESERVED_FOR_IDENTIFIER};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::syntax::{call, plain_arguments, text};
use super::tokens::ROWS_OF;

/// The function that holds a table argument and its keys.
pub(super) const PARTITION_BY: &str = "PARTITION BY";

/// Where `CAST(...)` or the like fails, sqlparser reads it again as a plain call, so each within another doubles its time.
const MAX_TERMS_READ_AGAIN: usize = 50_000;

thread_local! {
    /// The furthest token at which this thread's parser has begun a term, and how many terms it has begun since.
    static PROGRESS: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

fn is_stuck(parser: &Parser<'_>) -> bool {
    let (furthest, terms) = PROGRESS.get();
    PROGRESS.set(if parser.index() > furthest { (parser.index(), 0) } else { (furthest, terms + 1) });
    terms > MAX_TERMS_READ_AGAIN
}

#[derive(Debug)]
pub(super) struct Flink;

impl Flink {
    pub(super) fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
        PROGRESS.take();
        Parser::new(&Self).with_tokens_with_locations(tokens)
    }
}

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

    /// Else a `CASE` that fails is read as a name, and its fault goes untold.
    fn is_reserved_for_identifier(&self, keyword: Keyword) -> bool {
        keyword == Keyword::CASE || RESERVED_FOR_IDENTIFIER.contains(&keyword)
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

    /// PostgreSQL's drivers write a string with a backslash as `E'...'`.
    fn supports_string_escape_constant(&self) -> bool {
        true
    }

    fn supports_parens_around_table_factor(&self) -> bool {
        true
    }

    /// Reads the argument `TABLE t` as the subquery `SELECT * FROM t`, so that `t` is resolved like any table.
    fn parse_prefix(&self, parser: &mut Parser<'_>) -> Option<Result<Expr, ParserError>> {
        if is_stuck(parser) {
            return Some(Err(ParserError::RecursionLimitExceeded));
        } else if parser.index().checked_sub(2).is_some_and(
            |before| matches!(&parser.token_at(before).token, Token::Word(word) if word.value == ROWS_OF),
        ) {
            return Some(parser.parse_query().map(Expr::Subquery));
        }
        let is_argument = parser.peek_keyword(Keyword::TABLE)
            && matches!(parser.peek_nth_token(1).token, Token::Word(_) | Token::LParen);
        is_argument.then(|| parse_table_argument(parser))
    }

    fn parse_infix(&self, parser: &mut Parser<'_>, left: &Expr, _: u8) -> Option<Result<Expr, ParserError>> {
        // sqlparser would take all that follows for the right side, also an `AND`.
        let is_same = parser.parse_keywords(&[Keyword::IS, Keyword::NOT, Keyword::DISTINCT, Keyword::FROM]);
        if is_same || parser.parse_keywords(&[Keyword::IS, Keyword::DISTINCT, Keyword::FROM]) {
            let test = if is_same { Expr::IsNotDistinctFrom } else { Expr::IsDistinctFrom };
            return Some(
                parser
                    .parse_subexpr(self.prec_value(Precedence::Is))
                    .map(|right| test(Box::new(left.clone()), Box::new(right))),
            );
        }
        let negated = parser.parse_keywords(&[Keyword::IS, Keyword::NOT, Keyword::JSON]);
        if !negated && !parser.parse_keywords(&[Keyword::IS, Keyword::JSON]) {
            return None;
        }
        let kinds = [("value", ""), ("object", "{"), ("array", "["), ("scalar", "\"-0123456789tfn")];
        let kind = kinds
            .into_iter()
            .find(|(word, _)| parser.peek_token().token.to_string() == *word)
            .inspect(|_| parser.advance_token());
        let test = call("IS JSON", [left.clone(), text(kind.map_or("", |(_, starts)| starts))]);
        Some(Ok(if negated { Expr::IsFalse(Box::new(test)) } else { test }))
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
