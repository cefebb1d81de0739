//! The statement parser. Queries and expressions are sqlparser's; the statements around them are ours.

mod change;
mod index;
mod table;

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use tidegate_actors::message::Epoch;

use super::errors::{from_parser, place};
use super::text::Text;
use super::types::sql_type;
use super::{Action, Conflict, InsertStatement, Name, ObjectKind, Query, Start, Statement};
use crate::catalog::{Options, SqlType};
use crate::error::{Error, Place, Result};

/// Parses a whole script. Statements end in `;`, which the last may leave out.
pub(crate) fn parse_script(sql: &str) -> Result<Vec<Statement>> {
    let text = Text::new(sql.strip_prefix('\u{feff}').unwrap_or(sql))?;
    let mut script = Script { parser: text.parser(), text: &text, conflict: Conflict::Refuse };
    let mut statements = Vec::new();
    loop {
        while script.parser.consume_token(&Token::SemiColon) {}
        if script.is_at(&Token::EOF) {
            return Ok(statements);
        }
        let place = script.place();
        let action = script.action().map_err(|error| error.at(place))?;
        statements.push(Statement { action, conflict: std::mem::take(&mut script.conflict), place });
        if !script.is_at(&Token::EOF) {
            script.expect(&Token::SemiColon)?;
        }
    }
}

/// Parses a text that is one `thing`, and nothing else.
fn parse_whole<T>(sql: &str, thing: &str, parse: impl FnOnce(&mut Script<'_>) -> Result<T>) -> Result<T> {
    let text = Text::new(sql)?;
    let mut script = Script { parser: text.parser(), text: &text, conflict: Conflict::Refuse };
    let parsed = parse(&mut script)?;
    if script.is_at(&Token::EOF) {
        Ok(parsed)
    } else {
        Err(script.expected(&format!("the end of the {thing}")))
    }
}

/// Parses the name of a table or a flow.
pub(crate) fn parse_name(sql: &str) -> Result<Name> {
    parse_whole(sql, "name", |script| script.name())
}

pub(crate) fn parse_type(sql: &str) -> Result<SqlType> {
    parse_whole(sql, "type", |script| script.data_type())
}

/// What a program declares of a function: its name, its parameters, and its result.
pub(crate) fn parse_signature(sql: &str) -> Result<(String, Vec<SqlType>, SqlType)> {
    parse_whole(sql, "signature", |script| {
        let name = script.identifier()?.to_lowercase();
        let has_parameters =
            script.is_at(&Token::LParen) && !script.parser.consume_tokens(&[Token::LParen, Token::RParen]);
        let parameters = if has_parameters { script.list(Script::data_type)? } else { Vec::new() };
        script.needs("RETURNS")?;
        Ok((name, parameters, script.data_type()?))
    })
}

struct Script<'a> {
    text: &'a Text<'a>,
    parser: Parser<'static>,
    /// The current statement's.
    conflict: Conflict,
}

impl Script<'_> {
    fn place(&self) -> Place {
        place(self.parser.peek_token_ref().span.start)
    }

    fn is_at(&self, token: &Token) -> bool {
        self.parser.peek_token_ref().token == *token
    }

    fn refusal(&self, message: &str) -> Error {
        Error::invalid(message).at(self.place())
    }

    fn expected(&self, what: &str) -> Error {
        match &self.parser.peek_token_ref().token {
            Token::EOF => self.refusal(&format!("expected {what}, found the end of the text")),
            // It may be a password.
            Token::SingleQuotedString(_) => {
                self.refusal(&format!("expected {what}, found text in single quotes"))
            }
            found => self.refusal(&format!("expected {what}, found `{found}`")),
        }
    }

    fn expect(&mut self, token: &Token) -> Result<()> {
        if self.parser.consume_token(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// Whether the unquoted `words`, which are separated by spaces, come next.
    fn sees(&self, words: &str) -> bool {
        let is_next = |(ahead, word)| matches!(&self.parser.peek_nth_token_ref(ahead).token, Token::Word(found) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word));
        words.split(' ').enumerate().all(is_next)
    }

    /// Consumes `words` if they come next.
    fn takes(&mut self, words: &str) -> bool {
        let seen = self.sees(words);
        if seen {
            words.split(' ').for_each(|_| self.parser.advance_token());
        }
        seen
    }

    fn needs(&mut self, words: &str) -> Result<()> {
        if self.takes(words) { Ok(()) } else { Err(self.expected(words)) }
    }

    fn identifier(&mut self) -> Result<String> {
        if !matches!(&self.parser.peek_token_ref().token, Token::Word(word) if !word.value.is_empty()) {
            return Err(self.expected("a name"));
        }
        self.parser.advance_token();
        Ok(self.text.spelling(self.parser.get_current_index()).unwrap_or_default().to_owned())
    }

    fn name(&mut self) -> Result<Name> {
        let mut parts = vec![self.identifier()?];
        while parts.len() < 3 && self.parser.consume_token(&Token::Period) {
            parts.push(self.identifier()?);
        }
        Ok(Name(parts))
    }

    /// A name that may follow `condition`.
    fn name_after(&mut self, condition: &str) -> Result<Name> {
        if self.sees(condition) && self.conflict == Conflict::Replace {
            return Err(self.refusal("OR REPLACE and IF NOT EXISTS contradict each other; keep one"));
        } else if self.takes(condition) {
            self.conflict = Conflict::Ignore;
        }
        self.name()
    }

    fn string(&mut self) -> Result<String> {
        let Token::SingleQuotedString(text) = self.parser.peek_token().token else {
            return Err(self.expected("text in single quotes"));
        };
        self.parser.advance_token();
        Ok(text)
    }

    /// One or more items in parentheses.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect(&Token::LParen)?;
        let mut items = vec![item(self)?];
        while self.parser.consume_token(&Token::Comma) {
            items.push(item(self)?);
        }
        if self.parser.consume_token(&Token::RParen) { Ok(items) } else { Err(self.expected("`,` or `)`")) }
    }

    /// The names in parentheses that may come before a query.
    fn column_names(&mut self) -> Result<Vec<String>> {
        let is_list = self.is_at(&Token::LParen)
            && matches!(self.parser.peek_nth_token_ref(2).token, Token::Comma | Token::RParen);
        if is_list { self.list(Self::identifier) } else { Ok(Vec::new()) }
    }

    fn options(&mut self) -> Result<Options> {
        let mut options = Options::new();
        if self.takes("WITH") {
            self.list(|script| {
                let (place, name) = (script.place(), script.string()?);
                script.expect(&Token::Eq)?;
                if !matches!(script.parser.peek_token_ref().token, Token::SingleQuotedString(_)) {
                    return Err(script.refusal("expected the option's value, in single quotes"));
                }
                match options.insert(name.clone(), script.string()?) {
                    Some(_) => Err(Error::invalid(format!("the option '{name}' is given twice")).at(place)),
                    None => Ok(()),
                }
            })?;
        }
        Ok(options)
    }

    fn skip_comment(&mut self) -> Result<()> {
        if self.takes("COMMENT") { self.string().map(drop) } else { Ok(()) }
    }

    fn query(&mut self) -> Result<Query> {
        self.text.parse_query(&mut self.parser)
    }

    fn as_query(&mut self) -> Result<Query> {
        self.needs("AS")?;
        self.query()
    }

    /// The word for a kind of object, with `suffix` after it.
    fn object_kind(&mut self, suffix: &str) -> Result<ObjectKind> {
        use ObjectKind::*;
        let kinds = [
            ("CATALOG", Catalog),
            ("SCHEMA", Schema),
            ("DATABASE", Schema),
            ("TABLE", Table),
            ("VIEW", View),
            ("MATERIALIZED VIEW", MaterializedView),
            ("FLOW", Flow),
            (if suffix.is_empty() { "INDEX" } else { "INDEXE" }, Index),
        ];
        let words = kinds.map(|(words, _)| format!("{words}{suffix}"));
        match words.iter().position(|words| self.takes(words)) {
            Some(found) => Ok(kinds[found].1),
            None => Err(self.expected(&format!("one of {}", words.join(", ")))),
        }
    }

    fn action(&mut self) -> Result<Action> {
        Ok(if self.takes("CREATE") {
            self.create()?
        } else if self.sees("INSERT") {
            Action::Insert(vec![self.insert()?])
        } else if self.takes("EXECUTE STATEMENT SET") || self.takes("STATEMENT SET") {
            self.needs("BEGIN")?;
            let mut inserts = Vec::new();
            while inserts.is_empty() || !self.takes("END") {
                inserts.push(self.insert()?);
                self.expect(&Token::SemiColon)?;
            }
            Action::Insert(inserts)
        } else if self.takes("UPDATE") {
            self.update()?
        } else if self.takes("DELETE FROM") {
            self.delete()?
        } else if self.takes("DROP") {
            self.takes("TEMPORARY");
            let (kind, name) = (self.object_kind("")?, self.name_after("IF EXISTS")?);
            if kind == ObjectKind::Index {
                return Ok(Action::Index(name, crate::index::Action::Delete));
            }
            Action::Drop { kind, name, cascade: !self.takes("RESTRICT") && self.takes("CASCADE") }
        } else if self.takes("ALTER TABLE")
            || self.takes("ALTER VIEW")
            || self.takes("ALTER MATERIALIZED VIEW")
        {
            let name = self.name_after("IF EXISTS")?;
            if self.sees("SET") || self.sees("RESET") {
                return Err(self.refusal("to change an option, run CREATE OR REPLACE with it, which keeps the state that fits; SHOW CREATE gives the text"));
            }
            self.needs("RENAME TO")?;
            Action::Rename { name, to: self.name()? }
        } else if let Some(action) = self.index_action()? {
            action
        } else if self.takes("USE CATALOG") {
            Action::UseCatalog(self.name()?)
        } else if self.takes("USE") {
            Action::UseSchema(self.name()?)
        } else if self.takes("SET") {
            let name = self.string()?;
            self.expect(&Token::Eq)?;
            Action::Set(name, Some(self.string()?))
        } else if self.takes("RESET") {
            Action::Set(self.string()?, None)
        } else if self.takes("SUBSCRIBE TO") || self.takes("SUBSCRIBE") {
            Action::Subscribe(self.name()?, self.start()?)
        } else if self.takes("RESTART FLOW") {
            Action::RestartFlow(self.name()?)
        } else if self.takes("EXPLAIN WHY") {
            Action::ExplainWhy(self.name()?)
        } else if self.takes("EXPLAIN PLAN FOR") || self.takes("EXPLAIN") {
            if self.sees("EXPLAIN") {
                return Err(self.expected("a query or a flow"));
            }
            Action::Explain(Box::new(self.action()?))
        } else if self.takes("SHOW CREATE") {
            Action::ShowCreate(self.object_kind("")?, self.name()?)
        } else if self.takes("SHOW") {
            Action::Show(self.object_kind("S")?)
        } else if self.takes("DESCRIBE") || self.takes("DESC") {
            Action::Describe(self.name()?)
        } else if self.sees("SELECT")
            || self.sees("WITH")
            || self.sees("VALUES")
            || self.is_at(&Token::LParen)
        {
            Action::Query(self.query()?)
        } else {
            return Err(self.expected(
                "a statement: CREATE, INSERT, UPDATE, DELETE, SELECT, SUBSCRIBE, DROP, ALTER, RESTART FLOW, USE, SET, SHOW, DESCRIBE, EXPLAIN, or one on an index",
            ));
        })
    }

    fn start(&mut self) -> Result<Option<Start>> {
        if self.takes("WITH") {
            return self.needs("BACKFILL").map(|()| Some(Start::Backfill));
        } else if !self.takes("AFTER") {
            return Ok(Some(Start::Now));
        } else if self.parser.consume_token(&Token::Placeholder("$1".to_owned())) {
            return Ok(None);
        }
        let expected = self.expected("the number of an epoch, or $1");
        self.parser.parse_literal_uint().map(|epoch| Some(Start::After(Epoch(epoch)))).map_err(|_| expected)
    }

    fn insert(&mut self) -> Result<InsertStatement> {
        if self.sees("INSERT OVERWRITE") {
            return Err(self.refusal("INSERT OVERWRITE is not supported, since published files are never removed; empty the folder, and use INSERT INTO"));
        }
        self.needs("INSERT INTO")?;
        Ok(InsertStatement { table: self.name()?, columns: self.column_names()?, query: self.query()? })
    }

    fn create(&mut self) -> Result<Action> {
        if self.takes("OR REPLACE") {
            self.conflict = Conflict::Replace;
        }
        // A flow outlives its script, and so must the tables that it names.
        self.takes("TEMPORARY");
        if self.sees("FUNCTION") || self.sees("SYSTEM FUNCTION") {
            return Err(self.refusal(
                "there is no JVM to run a function in; add it in Rust, with EngineBuilder::function",
            ));
        }
        let (kind, name) = (self.object_kind("")?, self.name_after("IF NOT EXISTS")?);
        Ok(match kind {
            ObjectKind::Catalog => Action::CreateCatalog(name),
            ObjectKind::Schema => Action::CreateSchema(name),
            ObjectKind::Table => self.create_table(name)?,
            ObjectKind::View | ObjectKind::MaterializedView => {
                let columns = self.column_names()?;
                self.skip_comment()?;
                Action::CreateView {
                    name,
                    columns,
                    options: if kind == ObjectKind::View { Options::new() } else { self.options()? },
                    query: self.as_query()?,
                    materialized: kind == ObjectKind::MaterializedView,
                }
            }
            ObjectKind::Index => self.create_index(name)?,
            ObjectKind::Flow => {
                self.needs("SINK TO")?;
                Action::CreateFlow {
                    name,
                    insert: InsertStatement {
                        table: self.name()?,
                        columns: self.column_names()?,
                        query: self.as_query()?,
                    },
                }
            }
        })
    }

    fn data_type(&mut self) -> Result<SqlType> {
        let place = self.place();
        let written = self.parser.parse_data_type().map_err(from_parser);
        written.and_then(|written| sql_type(&written)).map_err(|error| error.at(place))
    }

    fn expr(&mut self) -> Result<datafusion::sql::sqlparser::ast::Expr> {
        self.parser.parse_expr().map_err(from_parser)
    }
}
