//! SQL text and its tokens.
//!
//! Names ignore case but print as written. No mode of DataFusion does both, so every word is folded
//! to lower case before it is parsed, and its spelling is kept beside it.

use std::collections::HashMap;
use std::ops::Range;

use datafusion::sql::sqlparser::ast::{self, Expr};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer, Whitespace};

use super::dialect::Flink;
use super::errors::{from_parser, place};
use super::prepare::prepare;
use super::tokens::respell;
use crate::error::{Error, Result};

/// The most tokens in one statement. Planning recurses over an expression, so its size needs a bound.
const MAX_STATEMENT_TOKENS: usize = 20_000;

/// A tokenized script.
pub(super) struct Text<'a> {
    sql: &'a str,
    /// As written.
    tokens: Vec<TokenWithSpan>,
    /// Where each token starts in `sql`, and then its end.
    offsets: Vec<usize>,
}

fn is_blank(token: &TokenWithSpan) -> bool {
    matches!(token.token, Token::Whitespace(_))
}

impl<'a> Text<'a> {
    pub(super) fn new(sql: &'a str) -> Result<Self> {
        let tokens = Tokenizer::new(&Flink, sql)
            .tokenize_with_location()
            .map_err(|cause| Error::invalid(cause.message).at(place(cause.location)))?;
        let (mut offsets, mut at, mut chars) = (Vec::new(), Location::new(1, 1), sql.chars());
        let (mut statement_tokens, mut in_values, mut depth) = (0, false, 0);
        // How many tokens came before the rows of the last `VALUES`, and the most that any row brought that to.
        let (mut before_rows, mut most) = (0, 0);
        for token in &tokens {
            while at < token.span.start
                && let Some(passed) = chars.next()
            {
                at = if passed == '\n' {
                    Location::new(at.line + 1, 1)
                } else {
                    Location::new(at.line, at.column + 1)
                };
            }
            offsets.push(sql.len() - chars.as_str().len());
            // The rows of a `VALUES` are side by side, so their number makes nothing deeper.
            in_values = keyword(token) == Keyword::VALUES
                || (in_values
                    && (depth > 0 || is_blank(token) || matches!(token.token, Token::LParen | Token::Comma)));
            depth = if in_values {
                depth + usize::from(token.token == Token::LParen)
                    - usize::from(token.token == Token::RParen && depth > 0)
            } else {
                0
            };
            if keyword(token) == Keyword::VALUES || !in_values {
                statement_tokens = most.max(statement_tokens);
                (before_rows, most) = (statement_tokens, 0);
            }
            match token.token {
                Token::SemiColon => (statement_tokens, before_rows, most) = (0, 0, 0),
                Token::Comma if in_values && depth == 0 => {
                    (most, statement_tokens) = (most.max(statement_tokens), before_rows)
                }
                _ => statement_tokens += usize::from(!is_blank(token)),
            }
            if statement_tokens > MAX_STATEMENT_TOKENS {
                return Err(Error::invalid(format!(
                    "the statement has over {MAX_STATEMENT_TOKENS} words and symbols; split it with views"
                ))
                .at(place(at)));
            }
            if matches!(&token.token, Token::Whitespace(Whitespace::MultiLineComment(hint)) if hint.starts_with('+') && hint.to_lowercase().contains("options"))
            {
                return Err(Error::invalid(
                    "OPTIONS hints are not supported; set the options in CREATE TABLE",
                )
                .at(place(at)));
            }
        }
        offsets.push(sql.len());
        Ok(Self { sql, tokens, offsets })
    }

    /// A parser over the folded tokens, which keep their indexes.
    pub(super) fn parser(&self) -> Parser<'static> {
        let mut tokens = self.folded();
        respell(&mut tokens, Some(&|tokens| self.slice(tokens)));
        Flink::parser(tokens)
    }

    /// One for the text of a nested type, which it leaves in its parts.
    pub(super) fn type_parser(&self) -> Parser<'static> {
        let mut tokens = self.folded();
        respell(&mut tokens, None);
        Flink::parser(tokens)
    }

    fn folded(&self) -> Vec<TokenWithSpan> {
        let mut tokens = self.tokens.clone();
        for token in &mut tokens {
            if let Token::Word(word) = &mut token.token {
                word.value = word.value.to_lowercase();
            }
        }
        tokens
    }

    /// The word at `index`, as it was written.
    pub(super) fn spelling(&self, index: usize) -> Option<&str> {
        if let Token::Word(word) = &self.tokens.get(index)?.token { Some(&word.value) } else { None }
    }

    /// The text of some tokens, without blanks and comments at either end.
    pub(super) fn slice(&self, tokens: Range<usize>) -> &'a str {
        let mut filled = tokens.filter(|&index| self.tokens.get(index).is_some_and(|token| !is_blank(token)));
        let first = filled.next();
        first
            .zip(filled.next_back().or(first))
            .map_or("", |(first, last)| &self.sql[self.offsets[first]..self.offsets[last + 1]])
    }

    pub(super) fn parse_query(&self, parser: &mut Parser<'_>) -> Result<Query> {
        let start = parser.index();
        let mut ast = parser.parse_query().map_err(from_parser)?;
        prepare(&mut ast)?;
        let (mut aliases, mut words, mut after_as) = (HashMap::new(), HashMap::new(), false);
        for token in self.tokens.iter().take(parser.index()).skip(start).filter(|token| !is_blank(token)) {
            if let Token::Word(word) = &token.token {
                if after_as {
                    aliases.entry(word.value.to_lowercase()).or_insert_with(|| word.value.clone());
                } else if word.keyword == Keyword::NoKeyword {
                    words.entry(word.value.to_lowercase()).or_insert_with(|| word.value.clone());
                }
            }
            after_as = keyword(token) == Keyword::AS;
        }
        words.extend(aliases);
        Ok(Query { ast, sql: self.slice(start..parser.index()).to_owned(), spellings: words })
    }
}

fn keyword(token: &TokenWithSpan) -> Keyword {
    if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword }
}

/// Whether a text that is being typed ends in a `;` that is outside any quotes, comment or statement set.
pub(crate) fn is_complete(sql: &str) -> bool {
    let tokens = match Tokenizer::new(&Flink, sql).tokenize_with_location() {
        Ok(tokens) => tokens.into_iter().filter(|token| !is_blank(token)).collect::<Vec<_>>(),
        Err(cause) => return !cause.message.starts_with("Unterminated") && !cause.message.contains("EOF"),
    };
    let count = |is: fn(&[TokenWithSpan]) -> bool| tokens.windows(2).filter(|pair| is(pair)).count();
    let opened = count(|pair| (keyword(&pair[0]), keyword(&pair[1])) == (Keyword::SET, Keyword::BEGIN));
    tokens.last().is_some_and(|last| last.token == Token::SemiColon)
        && opened <= count(|pair| pair[0].token == Token::SemiColon && keyword(&pair[1]) == Keyword::END)
}

/// One statement of a script.
pub(crate) struct Piece {
    pub(crate) span: Range<usize>,
    /// Its tokens that are not blank, each with where it starts in the script.
    pub(crate) tokens: Vec<(Token, usize)>,
}

/// Cuts a script at each `;` that is outside any quotes, comment or statement set. No piece is empty.
pub(crate) fn split_script(sql: &str) -> Result<Vec<Piece>> {
    let (text, mut pieces, mut tokens) = (Text::new(sql)?, Vec::new(), Vec::<(Token, usize)>::new());
    let (mut in_set, mut last) = (false, Keyword::NoKeyword);
    let end = TokenWithSpan::wrap(Token::EOF);
    for (token, &offset) in
        text.tokens.iter().chain([&end]).zip(&text.offsets).filter(|(token, _)| !is_blank(token))
    {
        let follows_statement = matches!(tokens.last(), Some((Token::SemiColon, _)));
        in_set = match (last, keyword(token)) {
            (Keyword::SET, Keyword::BEGIN) => true,
            (_, Keyword::END) if follows_statement => false,
            _ => in_set,
        };
        last = keyword(token);
        if token.token != Token::EOF && (in_set || token.token != Token::SemiColon) {
            tokens.push((token.token.clone(), offset));
        } else if let Some(&(_, start)) = tokens.first() {
            pieces.push(Piece { span: start..offset, tokens: std::mem::take(&mut tokens) });
        }
    }
    Ok(pieces)
}

/// Whether two texts differ only in blanks, comments, the case of words and the quotes around names.
pub(crate) fn same_sql(a: &str, b: &str) -> bool {
    let fold = |token: TokenWithSpan| match token.token {
        Token::Word(word) => Token::make_word(&word.value.to_lowercase(), Some('`')),
        other => other,
    };
    let tokens = |sql| {
        Text::new(sql).ok().map(|text| {
            text.tokens.into_iter().filter(|token| !is_blank(token)).map(fold).collect::<Vec<_>>()
        })
    };
    tokens(a) == tokens(b)
}

/// A parsed query.
#[derive(Debug, Clone)]
pub(crate) struct Query {
    pub(super) ast: Box<ast::Query>,
    pub(crate) sql: String,
    /// How it spells each folded name.
    pub(super) spellings: HashMap<String, String>,
}

impl Query {
    /// Parses a stored query. Its parts have no places, since it is in no script.
    pub(crate) fn parse(sql: &str) -> Result<Self> {
        let mut text = Text::new(sql)?;
        text.tokens.iter_mut().for_each(|token| token.span = Span::empty());
        text.parse_query(&mut text.parser())
    }
}

/// Parses a stored expression.
pub(super) fn parse_expr(sql: &str) -> Result<Expr> {
    let mut expr = Text::new(sql)?.parser().parse_expr().map_err(from_parser)?;
    prepare(&mut expr)?;
    Ok(expr)
}
