//! What a client's statement is: one of ours, a query of `pg_catalog`, or one of the few that drivers send on their own.

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::wire::{Fault, Reply};
use super::{catalog, settings};
use crate::engine::Session;
use crate::error::{Error, Place};
use crate::server::client::check_size;
use crate::sql::{Action, Piece, Statement, parse_script, split_script};

pub(super) enum Command {
    Own(Box<Statement>),
    /// `COPY (...) TO STDOUT`, which is how `psql` shows rows as they come.
    Copy(Box<Statement>),
    Catalog(Box<ast::Statement>),
    Begin,
    Commit,
    Rollback,
    /// With no value, back to the default.
    Set(String, Option<String>),
    Show(String),
    /// One prepared statement, or all.
    Deallocate(Option<String>),
    /// `DISCARD ALL`, or with `false` only `RESET ALL`.
    Reset(bool),
    /// It has no effect here.
    Nothing,
}

/// A command, and where it is in what the client sent.
pub(super) struct Parsed {
    pub(super) command: Command,
    /// What `CommandComplete` calls it.
    pub(super) tag: String,
    origin: Origin,
}

/// The text that an error's line and column are in, and how many characters come before that.
struct Origin(String, usize);

impl Origin {
    fn blame(&self, error: Error) -> Fault {
        let position = error.place().map(|Place { line, column }| {
            let lines = self.0.split_inclusive('\n').take(line as usize - 1);
            self.1 + lines.map(|line| line.chars().count()).sum::<usize>() + column as usize
        });
        let mut fault = Fault::from(error);
        if let Fault::Error(report) = &mut fault {
            report.position = position.map(|position| position.to_string());
        }
        fault
    }
}

impl Parsed {
    /// The error, with the place that `psql` points at.
    pub(super) fn blame(&self, error: Error) -> Fault {
        self.origin.blame(error)
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.origin.0.len()
    }
}

/// The words and symbols of a statement. Unquoted words are in lower case, and a string is its quote and then its text.
fn words(piece: &Piece) -> Vec<String> {
    let word = |(token, _): &(Token, usize)| match token {
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        Token::Word(word) => word.value.clone(),
        Token::SingleQuotedString(text) => format!("'{text}"),
        other => other.to_string(),
    };
    piece.tokens.iter().map(word).collect()
}

fn housekeeping(words: &[&str]) -> Reply<Option<Command>> {
    let unsupported = |message| Err(Fault::error("0A000", message));
    let value = |words: &[&str]| {
        let text = words.iter().map(|word| word.strip_prefix('\'').unwrap_or(word)).collect::<String>();
        (words != ["default"]).then_some(text)
    };
    let is_strict = ["serializable", "repeatable", "only"].iter().any(|word| words.contains(word));
    Ok(Some(match words {
        ["begin", ..]
        | ["start", "transaction", ..]
        | ["set", "transaction", ..]
        | ["set", "session", "characteristics", ..]
            if is_strict =>
        {
            return unsupported(
                "each statement commits on its own, so a transaction is never READ ONLY or more than READ COMMITTED; leave that out",
            );
        }
        ["begin", ..] | ["start", "transaction", ..] => Command::Begin,
        ["commit" | "end"] | ["commit" | "end", "work" | "transaction"] => Command::Commit,
        ["rollback" | "abort"] | ["rollback" | "abort", "work" | "transaction"] => Command::Rollback,
        ["savepoint" | "release" | "rollback", ..] => {
            return unsupported(
                "each statement commits on its own, so there are no savepoints; use autocommit",
            );
        }
        ["declare" | "fetch" | "prepare", ..] => {
            return unsupported(
                "cursors and PREPARE are not supported; use the driver's own streaming and parameters, or COPY (...) TO STDOUT",
            );
        }
        ["set", "transaction", ..]
        | ["set", "session", "characteristics", ..]
        | ["unlisten", ..]
        | ["close", "all"] => Command::Nothing,
        ["set", "local", ..] => {
            return unsupported("each statement commits on its own, so there is no SET LOCAL; use SET");
        }
        ["set", "session", rest @ ..] => return housekeeping(&[&["set"], rest].concat()),
        ["set", "time", "zone", zone @ ..] => Command::Set("timezone".to_owned(), value(zone)),
        ["set", name, "=" | "to", given @ ..] if !name.starts_with('\'') => {
            Command::Set((*name).to_owned(), value(given))
        }
        ["reset", "all"] => Command::Reset(false),
        ["reset", name] if !name.starts_with('\'') => Command::Set((*name).to_owned(), None),
        ["show", "transaction", "isolation", "level"] => Command::Show("transaction_isolation".to_owned()),
        ["show", "time", "zone"] => Command::Show("timezone".to_owned()),
        ["show", name] if settings::default(name).is_some() => Command::Show((*name).to_owned()),
        ["deallocate", name] | ["deallocate", "prepare", name] => {
            Command::Deallocate((*name != "all").then(|| (*name).to_owned()))
        }
        ["discard", "all"] => Command::Reset(true),
        _ => return Ok(None),
    }))
}

fn tag(words: &[&str]) -> String {
    match words {
        ["create" | "drop" | "alter", rest @ ..] => {
            let mut kind = rest.iter().skip_while(|word| ["or", "replace", "temporary"].contains(word));
            let kind = kind
                .next()
                .map_or("", |&kind| if kind == "materialized" { "materialized view" } else { kind });
            format!("{} {kind}", words[0])
        }
        ["insert" | "execute" | "statement", ..] => "create flow".to_owned(),
        ["start", ..] => "begin".to_owned(),
        ["end", ..] => "commit".to_owned(),
        ["abort", ..] => "rollback".to_owned(),
        [first, second @ ("all" | "flow" | "index"), ..] => format!("{first} {second}"),
        _ => words.first().copied().unwrap_or_default().to_owned(),
    }
    .to_uppercase()
}

/// The `piece` of `sql` has so many characters `before` it.
fn parse_one(sql: &str, piece: &Piece, before: usize, session: &Session) -> Reply<Parsed> {
    let words = words(piece);
    let words = Vec::from_iter(words.iter().map(String::as_str));
    let (is_copy, mut span) = (words.first() == Some(&"copy"), piece.span.clone());
    if is_copy {
        let ["copy", "(", _, .., ")", "to", "stdout"] = words[..] else {
            let message = "the one form of COPY is COPY (query) TO STDOUT; to load rows, use INSERT, a 'filesystem' table, or the HTTP API";
            return Err(Fault::error("0A000", message));
        };
        span = piece.tokens[2].1..piece.tokens[words.len() - 3].1;
    }
    let origin =
        Origin(sql[span.clone()].to_owned(), before + sql[piece.span.start..span.start].chars().count());
    if let Some(command) = housekeeping(&words)? {
        return Ok(Parsed { command, tag: tag(&words), origin });
    }
    let own = parse_script(&origin.0).and_then(|statements| {
        <[_; 1]>::try_from(statements).map_err(|_| Error::invalid("expected one statement"))
    });
    // A table of the user's may have a name or a column that starts with `pg_`.
    let is_ours = |[statement]: &[Statement; 1]| match &statement.action {
        Action::Query(query) => {
            query.reads_tables()
                && !query
                    .tables()
                    .iter()
                    .any(|name| catalog::has_table(name) && session.existing_table(name).is_err())
        }
        _ => true,
    };
    let command = match own {
        _ if !is_copy
            && catalog::is_named_in(&words)
            && !own.as_ref().is_ok_and(is_ours)
            && let Some(query) = catalog::parse(&origin.0) =>
        {
            Command::Catalog(query)
        }
        Ok([statement]) if is_copy && statement.action.has_rows() => Command::Copy(Box::new(statement)),
        Ok(_) if is_copy => return Err(Fault::error("42000", "COPY takes a statement that has rows")),
        Ok([statement]) => Command::Own(Box::new(statement)),
        Err(error) => return Err(origin.blame(error)),
    };
    Ok(Parsed { command, tag: tag(&words), origin })
}

/// Every statement of a script, or the first fault.
pub(super) fn parse(sql: &str, session: &Session) -> Reply<Vec<Parsed>> {
    check_size(sql)?;
    let pieces = split_script(sql).map_err(|error| Origin(sql.to_owned(), 0).blame(error))?;
    let mut before = (0, 0);
    let parse = |piece: &Piece| {
        before = (piece.span.start, before.1 + sql[before.0..piece.span.start].chars().count());
        parse_one(sql, piece, before.1, session)
    };
    pieces.iter().map(parse).collect()
}
