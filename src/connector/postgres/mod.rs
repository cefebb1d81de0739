//! The connector `jdbc`, a sink for PostgreSQL. A record is a row's values as text, which the server casts to its columns' types.

mod address;
mod session;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, BooleanArray, StringViewBuilder};
use arrow::datatypes::DataType;
use tidegate_actors::message::Chunk;
use tidegate_actors::rejects::Rejects;

use self::address::Address;
use self::session::Session;
use super::options::Reader;
use super::remote::{Connection, Mark, Remote, Sender};
use super::secrets;
use crate::catalog::{Column, TableInfo};
use crate::error::{Result, refuse};
use crate::format::ColumnText;

const OPTIONS: [&str; 6] =
    ["url", "table-name", "username", "password", "driver", "connection.max-retry-timeout"];
/// Where marks are, in the schema of the table that they are about.
const MARKS_TABLE: &str = "tidegate_commits";

#[derive(Debug)]
pub(super) struct PostgresTable {
    name: String,
    address: Address,
    schema: Option<String>,
    table: String,
    columns: Vec<Column>,
    key: Vec<usize>,
    /// For one statement.
    timeout: Duration,
}

/// The parts of `table` or `schema.table`. One in double quotes may hold anything.
fn name_parts(text: &str) -> Result<Vec<String>, String> {
    let (mut parts, mut is_quoted, mut chars) = (vec![String::new()], false, text.chars().peekable());
    while let Some(char) = chars.next() {
        match char {
            '"' if !(is_quoted && chars.next_if_eq(&'"').is_some()) => is_quoted = !is_quoted,
            '.' if !is_quoted => parts.push(String::new()),
            _ => parts.iter_mut().next_back().into_iter().for_each(|part| part.push(char)),
        }
    }
    let is_valid = !is_quoted && parts.len() <= 2 && parts.iter().all(|part| !part.is_empty());
    is_valid.then_some(parts).ok_or_else(|| {
        "expected 'table' or 'schema.table'; put a name that holds a dot in double quotes".to_owned()
    })
}

impl PostgresTable {
    /// Also returns the options that are ignored.
    pub(super) fn read(options: &Reader<'_>, table: &TableInfo) -> Result<(Self, Vec<String>)> {
        let ignored = options.check_names(&OPTIONS)?;
        let is_unset = options.text("url").is_some_and(secrets::has_variable);
        let address = options.parsed("url", Address::parse)?.or_else(|| is_unset.then(Address::default));
        let Some((mut address, mut parts)) = address.zip(options.parsed("table-name", name_parts)?) else {
            refuse!("it needs a 'url', such as 'jdbc:postgresql://localhost:5432/shop', and a 'table-name'")
        };
        if let Some(user) = options.text("username") {
            address.config.user(user);
        }
        if let Some(password) = options.text("password") {
            address.config.password(password);
        }
        if table.primary_key.iter().any(|&key| table.columns[key].computed.is_some()) {
            refuse!("its PRIMARY KEY has a computed column, which is not written; use plain columns");
        }
        let table = Self {
            name: table.label(),
            table: parts.pop().unwrap_or_default(),
            schema: parts.pop().or(address.schema.clone()),
            address,
            columns: table.physical_columns(),
            key: table.physical_key(),
            timeout: options
                .duration("connection.max-retry-timeout")?
                .unwrap_or(Duration::from_secs(30))
                .max(Duration::from_secs(1)),
        };
        Ok((table, ignored))
    }
}

impl Remote for PostgresTable {
    fn unreadable(&self) -> Option<&'static str> {
        Some("'jdbc' is only a sink; read a database's changes as 'debezium-json'")
    }

    fn unwritable(&self, updating: bool) -> Option<&'static str> {
        (updating && self.key.is_empty())
            .then_some("the query updates rows that it has written, so the table needs a PRIMARY KEY, such as the query's GROUP BY keys")
    }

    fn files(&self) -> Result<Vec<&str>, String> {
        Ok(self.address.files())
    }

    fn upserts(&self) -> bool {
        !self.key.is_empty()
    }

    fn record_types(&self) -> Vec<DataType> {
        vec![DataType::Utf8View; self.columns.len()]
    }

    fn encode(&self, changes: Chunk, rejects: &mut Rejects) -> tidegate_actors::Result<Chunk> {
        let (mut columns, mut keep, mut scratch) =
            (Vec::<ArrayRef>::new(), vec![true; changes.len()], String::new());
        for (place, (values, column)) in changes.columns().iter().zip(&self.columns).enumerate() {
            let (values, mut texts) =
                (ColumnText::new(values)?, StringViewBuilder::with_capacity(changes.len()));
            for (row, keep) in keep.iter_mut().enumerate() {
                let text = values.text(row, &mut scratch)?;
                let fault = match text {
                    None => self.key.contains(&place).then_some("is NULL, and in the PRIMARY KEY"),
                    Some(text) => {
                        text.contains('\0').then_some("holds a NUL character, which PostgreSQL's text cannot")
                    }
                };
                if let Some(fault) = fault.filter(|_| std::mem::take(keep)) {
                    rejects.error(
                        &changes,
                        row,
                        &format!("table `{}` cannot take a row: `{}` {fault}", self.name, column.name),
                    )?;
                }
                texts.append_option(text);
            }
            columns.push(Arc::new(texts.finish()));
        }
        changes.with_columns(columns)?.filter(&BooleanArray::from(keep))
    }

    fn connect(
        &self,
        base_dir: &Path,
        sender: &Sender,
    ) -> tidegate_actors::Result<(Box<dyn Connection>, Option<Mark>)> {
        let (session, mark) = Session::open(self, base_dir, sender)?;
        Ok((Box::new(session), mark))
    }

    fn how_to_overrule(&self, sender: &Sender) -> String {
        format!("run DELETE FROM {MARKS_TABLE} WHERE token = '{}' there", sender.token)
    }
}
