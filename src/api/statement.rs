//! Statements that are about to run.

use std::time::SystemTime;

use futures::FutureExt;
use futures::future::BoxFuture;
use tidegate_actors::message;

use super::host::Link;
use super::{Epoch, Rows};
use crate::catalog::SqlType;
use crate::engine::Session;
use crate::error::{ErrorKind, Result, refuse};
use crate::sql::{self, Action, Statement, parse_script, parse_type};

/// A query that fails while definitions change is tried again, since it may have seen half of a change.
/// An attempt whose table was reset under it does not count, as no fault of the query can cause that.
const MAX_QUERY_ATTEMPTS: usize = 16;

/// A value for `$1`, `$2` and so on: a boolean, a number, a string, bytes, a [`SystemTime`] (to the millisecond), or an `Option` of one.
///
/// It is only ever a value, whatever its text. To bind a decimal, a date or a timestamp, use [`Parameter::typed`].
///
/// ```
/// # let engine = tidegate::Engine::builder().open_blocking()?;
/// let rows = engine.query("SELECT $1, $2 IS NULL").bind("'; DROP TABLE t").bind(None::<i64>).run()?;
/// assert_eq!(rows.deserialize::<(String, bool)>()?, [("'; DROP TABLE t".into(), true)]);
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Parameter(sql::Parameter);

impl Parameter {
    /// The value of `sql_type` that `text` spells, as by a `CAST`.
    ///
    /// ```
    /// # let engine = tidegate::Engine::builder().open_blocking()?;
    /// let price = tidegate::Parameter::typed("0.10", "DECIMAL(5, 2)")?;
    /// assert_eq!(engine.query("SELECT $1 + $1").bind(price).run()?.deserialize::<(String,)>()?, [("0.20".into(),)]);
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn typed(text: &str, sql_type: &str) -> Result<Self> {
        match parse_type(sql_type)
            .map_err(|error| error.unplaced().about(format_args!("the type {sql_type:?}")))?
        {
            nested @ (SqlType::Array(_) | SqlType::Map(..) | SqlType::Row(_)) => {
                refuse!("a parameter cannot be of type {nested}; bind each of its values")
            }
            plain => Ok(Self(sql::Parameter::Typed(Some(text.to_owned()), plain))),
        }
    }
}

macro_rules! parameters {
    ($($variant:ident: $($from:ty),*;)*) => {$($(
        impl From<$from> for Parameter {
            fn from(value: $from) -> Self {
                Self(sql::Parameter::$variant(value.into()))
            }
        }
    )*)*};
}

parameters! {
    Boolean: bool;
    Integer: i8, i16, i32, i64, u8, u16, u32, u64;
    Double: f32, f64;
    Text: &str, &String, String;
    Bytes: &[u8], Vec<u8>;
    Instant: SystemTime;
}

impl<T: Into<Self>> From<Option<T>> for Parameter {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self(sql::Parameter::Null), Into::into)
    }
}

/// A script. Awaiting it runs it, and gives an epoch for [`Query::after`]: that of its last change to a stored table, if it has one. All is durable by then.
///
/// ```
/// # #[tokio::main] async fn main() -> tidegate::Result<()> {
/// # let engine = tidegate::Engine::builder().open().await?;
/// engine.execute("CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW copy AS SELECT v FROM t").await?;
/// let epoch = engine.execute("INSERT INTO t VALUES (1)").await?;
/// assert_eq!(engine.query("SELECT * FROM copy").after(epoch).await?.len(), 1);
/// # engine.close().await }
/// ```
#[derive(Debug)]
#[must_use = "it runs when it is awaited"]
pub struct Execute {
    link: Link,
    sql: String,
    parameters: Vec<sql::Parameter>,
}

impl Execute {
    pub(super) fn new(link: Link, sql: &str) -> Self {
        Self { link, sql: sql.to_owned(), parameters: Vec::new() }
    }

    /// Binds the next parameter of one `INSERT` of `VALUES`, `UPDATE` or `DELETE`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE users (id BIGINT, name STRING)").await?;
    /// engine.execute("INSERT INTO users VALUES ($1, $2)").bind(7).bind("O'Neill").await?;
    /// # engine.close().await }
    /// ```
    pub fn bind(mut self, value: impl Into<Parameter>) -> Self {
        self.parameters.push(value.into().0);
        self
    }
}

impl IntoFuture for Execute {
    type Output = Result<Epoch>;
    type IntoFuture = BoxFuture<'static, Result<Epoch>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { link, sql, parameters } = self;
        let may_wait = link.check_may_wait();
        let run = link.run(|shared| async move {
            let statements = parse_script(&sql)?;
            if !parameters.is_empty() && statements.len() != 1 {
                refuse!(
                    "parameters are bound to one statement, and the script has {}; run each apart",
                    statements.len()
                );
            }
            let only_writes = statements.iter().all(|statement| match &statement.action {
                Action::Insert(_) => shared.session.lock().is_direct_insert(&statement.action),
                action => {
                    matches!(action, Action::Change { .. } | Action::CreateIndex(_) | Action::Index(..))
                }
            });
            // An action on an index may be long, and another script must be able to cancel it.
            let turn = if only_writes { None } else { Some(may_wait.map(|()| shared.scripts.lock())?.await) };
            let mut session = shared.session.lock().clone();
            session.parameters = parameters;
            let outcome = session.execute_all(&statements).await;
            let epoch = Epoch(std::mem::take(&mut session.last_write).0);
            if turn.is_some() {
                (session.parameters, session.changes) = Default::default();
                *shared.session.lock() = session;
                let epoch = if epoch == Epoch::default() {
                    Epoch(shared.engine.tables.fresh_epoch().0)
                } else {
                    epoch
                };
                return outcome.and(shared.engine.resume().await).map(|()| epoch);
            }
            outcome.map(|()| epoch)
        });
        run.boxed()
    }
}

/// A statement that has rows. Awaiting it runs it, and gives them all. Dropping its future cancels it.
///
/// A filter on a table's whole key, or on all of a view's `GROUP BY` keys, reads only that row.
///
/// ```
/// # #[tokio::main] async fn main() -> tidegate::Result<()> {
/// # let engine = tidegate::Engine::builder().open().await?;
/// engine.execute("CREATE TABLE t (id BIGINT PRIMARY KEY, name STRING); INSERT INTO t VALUES (1, 'a'), (2, 'b')").await?;
/// let rows = engine.query("SELECT name FROM t WHERE id = $1").bind(2).await?;
/// assert_eq!(rows.deserialize::<(String,)>()?, [("b".into(),)]);
/// # engine.close().await }
/// ```
#[derive(Debug)]
#[must_use = "it runs when it is awaited"]
pub struct Query {
    statement: Execute,
    after: Option<Epoch>,
}

impl Query {
    pub(super) fn new(link: Link, sql: &str) -> Self {
        Self { statement: Execute::new(link, sql), after: None }
    }

    /// Binds the next parameter. [`Query`] has an example.
    pub fn bind(self, value: impl Into<Parameter>) -> Self {
        Self { statement: self.statement.bind(value), ..self }
    }

    /// First waits until the views that it reads hold the results of the write that gave `epoch`. [`Execute`] has an example.
    pub fn after(self, epoch: Epoch) -> Self {
        Self { after: self.after.max(Some(epoch)), ..self }
    }
}

impl IntoFuture for Query {
    type Output = Result<Rows>;
    type IntoFuture = BoxFuture<'static, Result<Rows>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { statement: Execute { link, sql, parameters }, after } = self;
        let may_wait = after.map_or(Ok(()), |_| link.check_may_wait());
        let run = link.run_while_awaited(move |shared| async move {
            let (statements, mut session) =
                (may_wait.and(parse_script(&sql))?, shared.session.lock().clone());
            (session.parameters, session.after) = (parameters, after.map(|epoch| message::Epoch(epoch.0)));
            let mut attempts = 1..MAX_QUERY_ATTEMPTS;
            loop {
                let before = shared.engine.catalog_version();
                match all_rows(&mut session, &statements).await {
                    Err(error)
                        if shared.engine.catalog_version() != before
                            && (error.kind() == ErrorKind::Gone || attempts.next().is_some()) => {}
                    outcome => return outcome,
                }
            }
        });
        run.boxed()
    }
}

async fn all_rows(session: &mut Session, statements: &[Statement]) -> Result<Rows> {
    let mut answer = session.query_one(statements).await?;
    let mut rows = Rows::new(answer.names.iter().zip(answer.types.iter().cloned()));
    while let Some(chunk) = answer.next().await? {
        rows.push(&chunk)?;
    }
    Ok(rows)
}
