//! A connection to PostgreSQL. Names are quoted, and each column's values are bound as one array.
//!
//! A transaction first moves the flow's mark from where this connection last saw it. That locks the mark's row, so the next
//! connection waits for the outcome of a commit that is in doubt, and no two connections deliver one epoch.

use std::error::Error as _;
use std::path::Path;
use std::time::Duration;

use arrow::array::{Array, AsArray};
use hashbrown::HashSet;
use tidegate_actors::message::{Chunk, Epoch, EventTime};
use tidegate_actors::{Error, IoContext, Result};
use tokio::runtime::{Builder, Runtime};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Statement};

use super::{MARKS_TABLE, PostgresTable};
use crate::catalog::{Column, SqlType};
use crate::connector::remote::{Connection, MARK_FORMAT, Mark, Sender};

/// By its name as it is written, or else in lower case.
const FIND_TABLE: &str = "SELECT c.oid, n.nspname::text, c.relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relname::text IN ($2, lower($2)) AND c.relkind IN ('r', 'p', 'v', 'f')
    AND CASE WHEN $1::text IS NULL THEN pg_table_is_visible(c.oid) ELSE n.nspname::text IN ($1, lower($1)) END
    ORDER BY c.relname::text = $2 DESC, n.nspname::text = $1 DESC LIMIT 1";
/// The types have no lengths, since a cast to one would cut a value short where an assignment refuses it.
const FIND_COLUMNS: &str = "SELECT a.attname::text, format_type(COALESCE(NULLIF(t.typbasetype, 0), t.oid), -1), t.typcategory = 'A'
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";

/// A column's quoted name, and what makes its value of the text `v.c{place}`.
type Assignment = (String, String);

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

/// PostgreSQL's counterpart of a type.
fn type_name(sql_type: &SqlType) -> String {
    match sql_type {
        SqlType::TinyInt => "SMALLINT".to_owned(),
        SqlType::Float => "REAL".to_owned(),
        SqlType::Double => "DOUBLE PRECISION".to_owned(),
        SqlType::String => "TEXT".to_owned(),
        SqlType::Bytes => "BYTEA".to_owned(),
        SqlType::Timestamp(_) => "TIMESTAMP".to_owned(),
        SqlType::TimestampLtz(_) => "TIMESTAMPTZ".to_owned(),
        SqlType::Array(_) | SqlType::Map(..) | SqlType::Row(_) => "JSONB".to_owned(),
        same => same.to_string(),
    }
}

/// Runs requests to their end, or to a timeout.
struct Driver {
    runtime: Option<Runtime>,
    server: String,
    timeout: Duration,
}

impl Drop for Driver {
    fn drop(&mut self) {
        // A plain drop would panic on another runtime's thread.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Driver {
    fn run<T>(
        &self,
        what: &str,
        request: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let (Self { server, timeout, .. }, runtime) = (self, self.runtime.as_ref().ok_or(Error::Stopped)?);
        let error = match runtime.block_on(async { tokio::time::timeout(*timeout, request).await }) {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => error,
            Err(_) => {
                return Err(Error::Unavailable(format!(
                    "{server} did not {what} within the 'connection.max-retry-timeout' of {timeout:?}"
                )));
            }
        };
        let Some(refusal) = error.as_db_error() else {
            let cause = error.source().map_or_else(String::new, |cause| format!(": {cause}"));
            return Err(Error::Unavailable(format!("{server} did not {what}: {error}{cause}")));
        };
        let detail = refusal.detail().map_or_else(String::new, |detail| format!(" ({detail})"));
        let why = format!("{server} would not {what}: {}{detail}", refusal.message());
        Err(match refusal.code().code().get(..2).unwrap_or_default() {
            _ if *refusal.code() == SqlState::INVALID_COLUMN_REFERENCE => Error::Input(format!(
                "{why}; give it a primary key or a unique index on the columns of the PRIMARY KEY here"
            )),
            "28" | "3D" => Error::Input(format!("{why}; check the table's 'url', 'username' and 'password'")),
            "21" | "22" | "23" | "42" | "P0" => {
                Error::Input(format!("{why}. The rows are kept; change the table there, and run again"))
            }
            _ => Error::Unavailable(why),
        })
    }
}

pub(super) struct Session {
    client: Client,
    driver: Driver,
    /// What a failure says that it did not do.
    writing: String,
    key: Vec<usize>,
    insert: Statement,
    /// Absent with no key.
    delete: Option<Statement>,
    move_mark: Statement,
    token: String,
    /// The epoch of the mark on the server; 0 for none.
    marked: Epoch,
}

impl PostgresTable {
    /// Its schema and its full name there, quoted, and its columns.
    fn find(&self, driver: &Driver, client: &Client) -> Result<(String, String, Vec<Assignment>)> {
        let Some(found) =
            driver.run("look the table up", client.query_opt(FIND_TABLE, &[&self.schema, &self.table]))?
        else {
            let name =
                Vec::from_iter(self.schema.iter().chain([&self.table]).map(|part| quoted(part))).join(".");
            let columns = self
                .columns
                .iter()
                .map(|column| format!("{} {}", quoted(&column.name), type_name(&column.sql_type)));
            let key = (!self.key.is_empty()).then(|| {
                format!("PRIMARY KEY ({})", list(self.key.iter().map(|&key| quoted(&self.columns[key].name))))
            });
            return Err(Error::Input(format!(
                "{} has no table {name}; correct the 'table-name', or make it there with CREATE TABLE {name} ({})",
                driver.server,
                list(columns.chain(key))
            )));
        };
        let schema = quoted(found.get(1));
        let table = format!("{schema}.{}", quoted(found.get(2)));
        let rows =
            driver.run("list the table's columns", client.query(FIND_COLUMNS, &[&found.get::<_, u32>(0)]))?;
        let known: Vec<(&str, &str, bool)> =
            rows.iter().map(|row| (row.get(0), row.get(1), row.get(2))).collect();
        let column = |(place, column): (usize, &Column)| {
            let exact = known.iter().find(|(name, ..)| *name == column.name);
            let Some((name, to, is_array)) =
                exact.or_else(|| known.iter().find(|(name, ..)| name.to_lowercase() == column.folded_name()))
            else {
                let names = list(known.iter().map(|(name, ..)| quoted(name)));
                return Err(Error::Input(format!(
                    "{table} has no column `{}`, only {names}; add it there, or rename it here",
                    column.name
                )));
            };
            let value = match column.sql_type {
                SqlType::Bytes if *to == "bytea" => format!("decode(v.c{place}, 'base64')"),
                SqlType::Array(_) if *is_array => {
                    format!(
                        "CASE WHEN v.c{place} IS NOT NULL THEN ARRAY(SELECT json_array_elements_text(v.c{place}::json))::{to} END"
                    )
                }
                _ => format!("v.c{place}::{to}"),
            };
            Ok((quoted(name), value))
        };
        let columns = self.columns.iter().enumerate().map(column).collect::<Result<_>>()?;
        Ok((schema, table, columns))
    }

    /// The statements that insert or upsert rows, and that delete them by key.
    fn statements(&self, table: &str, columns: &[Assignment]) -> (String, Option<String>) {
        let values = |places: &[usize]| {
            let arrays = list((1..=places.len()).map(|number| format!("${number}::text[]")));
            format!("unnest({arrays}) AS v({})", list(places.iter().map(|place| format!("c{place}"))))
        };
        let (all, name) = (Vec::from_iter(0..columns.len()), |&place: &usize| columns[place].0.clone());
        let insert = format!(
            "INSERT INTO {table} ({}) SELECT {} FROM {}",
            list(all.iter().map(name)),
            list(columns.iter().map(|(_, value)| value.clone())),
            values(&all)
        );
        if self.key.is_empty() {
            return (insert, None);
        }
        let others = list(
            all.iter()
                .filter(|place| !self.key.contains(place))
                .map(|place| format!("{0} = EXCLUDED.{0}", name(place))),
        );
        let action = if others.is_empty() { "NOTHING".to_owned() } else { format!("UPDATE SET {others}") };
        let is_same =
            Vec::from_iter(self.key.iter().map(|&key| format!("t.{} = {}", columns[key].0, columns[key].1)))
                .join(" AND ");
        (
            format!("{insert} ON CONFLICT ({}) DO {action}", list(self.key.iter().map(name))),
            Some(format!("DELETE FROM {table} AS t USING {} WHERE {is_same}", values(&self.key))),
        )
    }
}

/// Makes sure of the table `marks` and of the flow's row in it, and reads that.
fn read_mark(driver: &Driver, client: &Client, marks: &str, sender: &Sender) -> Result<Option<Mark>> {
    // Even IF NOT EXISTS needs the right to create. The lock keeps two flows from doing it at once.
    if driver.run("look a table up", client.query_one("SELECT to_regclass($1) IS NULL", &[&marks]))?.get(0) {
        let create = format!(
            "SELECT pg_advisory_xact_lock(hashtext('{MARKS_TABLE}')); CREATE TABLE IF NOT EXISTS {marks}
             (token TEXT PRIMARY KEY, flow TEXT NOT NULL, format INT NOT NULL, epoch BIGINT NOT NULL, sealed_ms BIGINT NOT NULL)"
        );
        driver.run(&format!("create {marks}"), client.batch_execute(&create))?;
    }
    let claim = format!(
        "INSERT INTO {marks} (token, flow, format, epoch, sealed_ms) VALUES ($1, $2, {MARK_FORMAT}, 0, 0)
         ON CONFLICT (token) DO UPDATE SET flow = EXCLUDED.flow RETURNING format::bigint, epoch::bigint, sealed_ms::bigint"
    );
    let row =
        driver.run(&format!("read {marks}"), client.query_one(&claim, &[&sender.token, &sender.name]))?;
    match [0, 1, 2].map(|column| row.try_get::<_, i64>(column).ok()) {
        [Some(format), Some(epoch), Some(sealed)] if format == i64::from(MARK_FORMAT) => {
            Ok((epoch > 0).then_some(Mark { epoch: Epoch(epoch as u64), sealed: EventTime(sealed) }))
        }
        _ => Err(Error::Corrupt(format!(
            "this flow's row in {marks} is not in format {MARK_FORMAT}; use the Tidegate that wrote it"
        ))),
    }
}

impl Session {
    pub(super) fn open(
        table: &PostgresTable,
        base_dir: &Path,
        sender: &Sender,
    ) -> Result<(Self, Option<Mark>)> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .build()
            .during("start a client for", Path::new("PostgreSQL"))?;
        let (tasks, tls) = (runtime.handle().clone(), table.address.tls(base_dir).map_err(Error::Input));
        let driver =
            Driver { runtime: Some(runtime), server: format!("{:?}", table.address), timeout: table.timeout };
        let (client, connection) = driver.run("take a connection", table.address.config.connect(tls?))?;
        tasks.spawn(connection);
        // A statement or a connection that is given up on must not go on holding its locks.
        let settings = format!(
            "SET TimeZone = 'UTC'; SET statement_timeout = {0}; SET idle_in_transaction_session_timeout = {0}",
            (table.timeout.as_millis() + 1000).min(i32::MAX as u128)
        );
        driver.run("take its settings", client.batch_execute(&settings))?;
        let (schema, name, columns) = table.find(&driver, &client)?;
        let (marks, writing) = (format!("{schema}.{MARKS_TABLE}"), format!("take rows for {name}"));
        let mark = read_mark(&driver, &client, &marks, sender)?;
        let (insert, delete) = table.statements(&name, &columns);
        let prepare = |sql: &str| driver.run(&writing, client.prepare(sql));
        let session = Self {
            insert: prepare(&insert)?,
            delete: delete.as_deref().map(prepare).transpose()?,
            move_mark: prepare(&format!(
                "UPDATE {marks} SET epoch = $3, sealed_ms = $4 WHERE token = $1 AND epoch = $2"
            ))?,
            key: table.key.clone(),
            token: sender.token.clone(),
            marked: mark.map(|mark| mark.epoch).unwrap_or_default(),
            client,
            driver,
            writing,
        };
        Ok((session, mark))
    }

    /// Runs a statement on some columns of some rows.
    fn execute(
        &self,
        statement: &Statement,
        records: &Chunk,
        columns: &[usize],
        rows: &[usize],
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let arrays: Vec<Vec<_>> = columns
            .iter()
            .map(|&column| rows.iter().map(|&row| text(records, column, row)).collect())
            .collect();
        let parameters: Vec<_> = arrays.iter().map(|array| array as &(dyn ToSql + Sync)).collect();
        self.driver.run(&self.writing, self.client.execute(statement, &parameters)).map(drop)
    }
}

fn text(records: &Chunk, column: usize, row: usize) -> Option<&str> {
    let texts = records.columns()[column].as_string_view();
    texts.is_valid(row).then(|| texts.value(row))
}

impl Connection for Session {
    fn begin(&mut self, mark: Mark) -> Result<()> {
        self.driver.run("begin a transaction", self.client.batch_execute("BEGIN"))?;
        let parameters: [&(dyn ToSql + Sync); 4] =
            [&self.token, &(self.marked.0 as i64), &(mark.epoch.0 as i64), &mark.sealed.0];
        match self.driver.run("record an epoch", self.client.execute(&self.move_mark, &parameters))? {
            1 => Ok(()),
            _ => Err(Error::Unavailable(format!(
                "this flow's row in {MARKS_TABLE} was changed by another connection"
            ))),
        }
    }

    fn write(&mut self, records: &Chunk) -> Result<()> {
        let (mut rows, all) = (Vec::from_iter(0..records.len()), Vec::from_iter(0..records.columns().len()));
        if let Some(delete) = &self.delete {
            // Only a key's last change counts, and one statement may not change a row twice.
            let mut seen = HashSet::new();
            rows.reverse();
            rows.retain(|&row| {
                seen.insert(Vec::from_iter(self.key.iter().map(|&column| text(records, column, row))))
            });
            rows.reverse();
            let deleted: Vec<_> = rows.extract_if(.., |row| records.kind(*row).retracts()).collect();
            self.execute(delete, records, &self.key, &deleted)?;
        }
        self.execute(&self.insert, records, &all, &rows)
    }

    fn commit(&mut self, mark: Mark) -> Result<()> {
        self.driver.run("commit", self.client.batch_execute("COMMIT"))?;
        self.marked = mark.epoch;
        Ok(())
    }
}
