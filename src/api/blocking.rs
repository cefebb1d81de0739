//! The same engine, for a program that has no executor. Each call blocks its thread until it is done.
//!
//! ```
//! let engine = tidegate::Engine::builder().open_blocking()?;
//! engine.execute("CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW s AS SELECT SUM(v) AS total FROM t").run()?;
//!
//! let table = engine.table("t")?;
//! table.send([(1,)])?;
//! table.append_once("me", 1, [(2,)])?;
//! let epoch = table.append([(3,)])?;
//! assert_eq!(engine.query("SELECT total + $1 FROM s").bind(10).after(epoch).run()?.deserialize::<(i64,)>()?, [(16,)]);
//!
//! engine.execute("DELETE FROM t WHERE v = $1").bind(3).run()?;
//! engine.flush()?;
//! let changes = engine.subscribe("s").backfill().run()?.next().unwrap()?;
//! assert_eq!(changes.rows().deserialize::<(i64,)>()?, [(3,)]);
//! assert!(engine.render_metrics().contains("tidegate_rows_in_total"));
//! engine.close()?;
//! # Ok::<(), tidegate::Error>(())
//! ```

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use super::{Changes, Epoch, IntoRows, Parameter, Rows};
use crate::error::Result;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Unlike an executor's, this may be called inside any other. Tokio's budget for a task would otherwise never be renewed.
pub(super) fn wait<F: IntoFuture>(work: F) -> F::Output {
    let (mut work, waker) =
        (pin!(tokio::task::unconstrained(work.into_future())), Arc::new(Unpark(thread::current())).into());
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// The twin of [`crate::Engine`]. [`EngineBuilder::open_blocking`](crate::EngineBuilder::open_blocking) makes one, and [the module](self) has an example.
#[derive(Debug, Clone)]
pub struct Engine(pub(super) super::Engine);

impl Engine {
    /// See [`crate::Engine::execute`].
    pub fn execute(&self, sql: &str) -> Execute {
        Execute(self.0.execute(sql))
    }

    /// See [`crate::Engine::query`].
    pub fn query(&self, sql: &str) -> Query {
        Query(self.0.query(sql))
    }

    /// See [`crate::Engine::table`].
    pub fn table(&self, name: &str) -> Result<Table> {
        self.0.table(name).map(Table)
    }

    /// See [`crate::Engine::subscribe`].
    pub fn subscribe(&self, name: &str) -> Subscribe {
        Subscribe(self.0.subscribe(name))
    }

    /// See [`crate::Engine::flush`].
    pub fn flush(&self) -> Result<()> {
        wait(self.0.flush())
    }

    /// See [`crate::Engine::backup`].
    pub fn backup(&self, folder: impl Into<std::path::PathBuf>) -> Result<()> {
        wait(self.0.backup(folder))
    }

    /// See [`crate::Engine::render_metrics`].
    pub fn render_metrics(&self) -> String {
        self.0.render_metrics()
    }

    /// See [`crate::Engine::close`].
    pub fn close(self) -> Result<()> {
        wait(self.0.close())
    }
}

/// The twin of [`crate::Execute`].
#[derive(Debug)]
#[must_use = "it runs when run() is called"]
pub struct Execute(super::Execute);

impl Execute {
    /// See [`crate::Execute::bind`].
    pub fn bind(self, value: impl Into<Parameter>) -> Self {
        Self(self.0.bind(value))
    }

    /// Runs it.
    pub fn run(self) -> Result<Epoch> {
        wait(self.0)
    }
}

/// The twin of [`crate::Query`].
#[derive(Debug)]
#[must_use = "it runs when run() is called"]
pub struct Query(super::Query);

impl Query {
    /// See [`crate::Query::bind`].
    pub fn bind(self, value: impl Into<Parameter>) -> Self {
        Self(self.0.bind(value))
    }

    /// See [`crate::Query::after`].
    pub fn after(self, epoch: Epoch) -> Self {
        Self(self.0.after(epoch))
    }

    /// Runs it.
    pub fn run(self) -> Result<Rows> {
        wait(self.0)
    }
}

/// The twin of [`crate::Table`].
#[derive(Debug, Clone)]
pub struct Table(super::Table);

impl Table {
    /// See [`crate::Table::append`].
    pub fn append(&self, rows: impl IntoRows) -> Result<Epoch> {
        wait(self.0.append(rows))
    }

    /// See [`crate::Table::append_once`].
    pub fn append_once(&self, producer: &str, sequence: u64, rows: impl IntoRows) -> Result<Epoch> {
        wait(self.0.append_once(producer, sequence, rows))
    }

    /// See [`crate::Table::send`].
    pub fn send(&self, rows: impl IntoRows) -> Result<()> {
        wait(self.0.send(rows))
    }
}

/// The twin of [`crate::Subscribe`].
#[derive(Debug)]
#[must_use = "it starts when run() is called"]
pub struct Subscribe(super::Subscribe);

impl Subscribe {
    /// See [`crate::Subscribe::after`].
    pub fn after(self, epoch: Epoch) -> Self {
        Self(self.0.after(epoch))
    }

    /// See [`crate::Subscribe::backfill`].
    pub fn backfill(self) -> Self {
        Self(self.0.backfill())
    }

    /// See [`crate::Subscribe::uncommitted`].
    pub fn uncommitted(self) -> Self {
        Self(self.0.uncommitted())
    }

    /// Starts it.
    pub fn run(self) -> Result<Subscription> {
        wait(self.0).map(Subscription)
    }
}

/// The twin of [`crate::Subscription`], as an iterator that waits for each item.
#[derive(Debug)]
pub struct Subscription(super::Subscription);

impl Iterator for Subscription {
    type Item = Result<Changes>;

    fn next(&mut self) -> Option<Self::Item> {
        wait(self.0.next()).transpose()
    }
}
