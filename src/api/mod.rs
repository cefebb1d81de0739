//! The embedding API. All that is public here is a promise, so it stays small.

mod batch;
pub mod blocking;
mod builder;
mod convert;
pub mod extend;
mod host;
mod rows;
mod shape;
mod statement;
mod subscription;
mod table;

use std::path::PathBuf;
use std::sync::Arc;

pub use builder::EngineBuilder;
pub use convert::IntoRows;
pub use rows::{ChangeKind, Changes, Epoch, Rows};
pub use statement::{Execute, Parameter, Query};
pub use subscription::{Subscribe, Subscription};
pub use table::Table;

use self::host::Host;
use crate::error::Result;

/// A running stream processor: its catalog, its state and its flows. Clones share it.
///
/// It owns its threads, so its futures work on any executor, and two engines in one process share nothing.
/// When the last clone is dropped without [`close`](Self::close), its flows stop where they are and later go on from their last commit.
///
/// ```
/// # #[tokio::main] async fn main() -> tidegate::Result<()> {
/// let engine = tidegate::Engine::builder().open().await?;
/// engine.execute("CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW s AS SELECT SUM(v) AS total FROM t").await?;
/// let epoch = engine.table("t")?.append([(2,), (3,)]).await?;
/// let rows = engine.query("SELECT total FROM s").after(epoch).await?;
/// assert_eq!(rows.deserialize::<(i64,)>()?, [(5,)]);
/// engine.close().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Engine(Arc<Host>);

impl Engine {
    /// The choices for a new engine. With none made, its state is temporary.
    ///
    /// ```
    /// let engine = tidegate::Engine::builder().workers(2).open_blocking()?;
    /// # engine.close()?; Ok::<(), tidegate::Error>(())
    /// ```
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Runs the statements of a script in order, and starts the flows that they define. `SET` and `USE` last until the engine closes.
    ///
    /// Creating what exists with the same definition does nothing, so a program can run its script at every start.
    /// The statements before one that fails stay in force.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE t (v BIGINT); INSERT INTO t VALUES (1)").await?;
    /// assert_eq!(engine.query("SELECT * FROM t").await?.len(), 1);
    /// # engine.close().await }
    /// ```
    pub fn execute(&self, sql: &str) -> Execute {
        Execute::new(self.0.link(), sql)
    }

    /// Runs one `SELECT`, `SHOW`, `DESCRIBE` or `EXPLAIN`. It reads the last commit of tables and views, and does not wait for flows.
    ///
    /// It fails if a flow that it depends on has failed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// assert_eq!(engine.query("SELECT 6 * 7").await?.deserialize::<(i64,)>()?, [(42,)]);
    /// # engine.close().await }
    /// ```
    pub fn query(&self, sql: &str) -> Query {
        Query::new(self.0.link(), sql)
    }

    /// A writer of the stored table `name`, which is spelled as in SQL.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE t (v BIGINT)").await?;
    /// assert!(engine.table("t").is_ok() && engine.table("u").is_err());
    /// # engine.close().await }
    /// ```
    pub fn table(&self, name: &str) -> Result<Table> {
        Table::open(self.0.link(), name)
    }

    /// Follows the committed changes of a materialized view or a stored table, from now on.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW big AS SELECT v FROM t WHERE v > 9").await?;
    /// let mut big = engine.subscribe("big").await?;
    /// engine.table("t")?.append([(1,), (10,)]).await?;
    /// assert_eq!(big.next().await?.unwrap().rows().len(), 1);
    /// # engine.close().await }
    /// ```
    pub fn subscribe(&self, name: &str) -> Subscribe {
        Subscribe::new(self.0.link(), name)
    }

    /// Waits until every flow has committed, and its sink shows, all that its input holds now. Fails if a flow has.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW copy AS SELECT v FROM t").await?;
    /// engine.table("t")?.send([(1,)]).await?;
    /// engine.flush().await?;
    /// assert_eq!(engine.query("SELECT * FROM copy").await?.len(), 1);
    /// # engine.close().await }
    /// ```
    pub async fn flush(&self) -> Result<()> {
        self.0.link().check_may_wait()?;
        self.0.link().run(|shared| async move { shared.engine.settle().await?.into_values().next().map_or(Ok(()), Err) }).await
    }

    /// Copies the state, as of one moment, to a new or empty folder, from which [`restore`] makes a state folder. Flows go on meanwhile.
    ///
    /// It then prunes the write-ahead logs that are in Kafka, after which no earlier backup can recover their tables.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let (engine, folder) = (tidegate::Engine::builder().open().await?, tempfile::tempdir().unwrap());
    /// engine.execute("CREATE TABLE t (v BIGINT); INSERT INTO t VALUES (1)").await?;
    /// # let (backup, state) = (folder.path().join("backup"), folder.path().join("state"));
    /// engine.backup(&backup).await?;
    /// tidegate::restore(&backup, &state)?;
    /// let restored = tidegate::Engine::builder().state_dir(state).open().await?;
    /// assert_eq!(restored.query("SELECT * FROM t").await?.len(), 1);
    /// # restored.close().await?; engine.close().await }
    /// ```
    pub async fn backup(&self, folder: impl Into<PathBuf>) -> Result<()> {
        let folder = folder.into();
        let copy = |shared: Arc<host::Shared>| async {
            tokio::task::spawn_blocking(move || shared.engine.backup(&folder))
                .await
                .map_err(|_| host::cut_off())?
        };
        self.0.link().run(copy).await
    }

    /// The metrics, in Prometheus's text format. Empty if they go to a [recorder](EngineBuilder::recorder), or the engine is closed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// assert!(engine.render_metrics().contains("tidegate_state_store_bytes"));
    /// # engine.close().await }
    /// ```
    pub fn render_metrics(&self) -> String {
        self.0.link().shared().map(|shared| shared.engine.render_metrics()).unwrap_or_default()
    }

    /// Commits what the flows have read, stops all threads and frees the state folder. It closes every clone too.
    ///
    /// It returns the error of a flow that has failed, and is closed all the same.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// let other = engine.clone();
    /// engine.close().await?;
    /// assert!(other.query("SELECT 1").await.is_err());
    /// # Ok(()) }
    /// ```
    pub async fn close(self) -> Result<()> {
        self.0.close().await
    }
}

/// Makes `state_dir`, a new or empty folder, from a [backup](Engine::backup), and checks every byte on the way. It blocks.
///
/// A flow whose sink has rows that came after the backup then stops and says so, rather than write them twice.
pub fn restore(backup: impl AsRef<std::path::Path>, state_dir: impl AsRef<std::path::Path>) -> Result<()> {
    crate::engine::restore(backup.as_ref(), state_dir.as_ref())
}
