//! Writes to a stored table.

use std::sync::{Arc, Weak};

use super::convert::chunk_of;
use super::host::{Link, cut_off};
use super::{Epoch, IntoRows};
use crate::catalog::{TableInfo, TableKind};
use crate::engine::{StoredTable, guarded};
use crate::error::{Result, refuse};
use crate::sql::parse_name;

/// Adds rows to a stored table. In one with a primary key, a row replaces the row that has its key.
///
/// Each call is all or nothing. It waits while the table's flows are far behind.
///
/// ```
/// # #[tokio::main] async fn main() -> tidegate::Result<()> {
/// # let engine = tidegate::Engine::builder().open().await?;
/// engine.execute("CREATE TABLE prices (item STRING PRIMARY KEY, cents INT)").await?;
/// let prices = engine.table("prices")?;
/// prices.append([("tea", 250), ("tea", 270)]).await?;
/// assert_eq!(engine.query("SELECT cents FROM prices").await?.deserialize::<(i32,)>()?, [(270,)]);
/// # engine.close().await }
/// ```
#[derive(Debug, Clone)]
pub struct Table {
    link: Link,
    info: Arc<TableInfo>,
    columns: Arc<[crate::catalog::Column]>,
    writer: Weak<StoredTable>,
}

impl Table {
    pub(super) fn open(link: Link, name: &str) -> Result<Self> {
        let shared = link.shared()?;
        let info = shared.session.lock().existing_table(&parse_name(name)?)?;
        if info.kind != TableKind::Stored {
            refuse!("`{}` is not a stored table; a table with no 'connector' is", info.label());
        }
        Ok(Self {
            writer: shared.engine.tables.writer(&info)?,
            columns: info.physical_columns().into(),
            info: Arc::new(info),
            link,
        })
    }

    /// The rows are turned into columns at once, so the future does not hold them.
    fn write<R: IntoRows>(
        &self,
        rows: R,
        producer: Option<(&str, u64)>,
        is_durable: bool,
    ) -> impl Future<Output = Result<Epoch>> + Send + use<R> {
        let (table, rows, producer) = (
            self.clone(),
            chunk_of(&rows, &self.columns),
            producer.map(|(name, sequence)| (name.to_owned(), sequence)),
        );
        guarded(async move {
            let rows = rows.map_err(|error| error.about(format_args!("table `{}`", table.info.label())))?;
            let Some(writer) = table.writer.upgrade() else {
                table.link.shared()?;
                refuse!("table `{}` was dropped", table.info.label())
            };
            // The engine does not close while it is held.
            if !is_durable
                && let Some(written) = table.link.shared().map(|_open| writer.append_at_once(&rows))?
            {
                return Ok(Epoch(written?.0));
            }
            let write = table.link.runtime.spawn(async move {
                let (epoch, _) = writer
                    .append(
                        &rows,
                        producer.as_ref().map(|(name, sequence)| (&name[..], *sequence)),
                        is_durable,
                    )
                    .await?;
                if is_durable {
                    tokio::task::spawn_blocking(move || writer.sync()).await.map_err(|_| cut_off())??;
                }
                Ok(Epoch(epoch.0))
            });
            write.await.unwrap_or_else(|_| Err(cut_off()))
        })
    }

    /// Adds rows, and returns once they are on disk, and in the table's `'wal.topic'` if it has one. Calls that overlap share one sync. The table's flows commit as soon as they have read them.
    ///
    /// The epoch is for [`Query::after`](super::Query::after). [`Table`] has an example.
    pub fn append<R: IntoRows>(&self, rows: R) -> impl Future<Output = Result<Epoch>> + Send + use<R> {
        self.write(rows, None, true)
    }

    /// As [`append`](Self::append), but does nothing if `producer` has appended with this `sequence` number or a greater one. So a call can be retried safely.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE t (v BIGINT)").await?;
    /// for _attempt in 0..2 {
    ///     engine.table("t")?.append_once("till-3", 41, [(5,)]).await?;
    /// }
    /// assert_eq!(engine.query("SELECT * FROM t").await?.len(), 1);
    /// # engine.close().await }
    /// ```
    pub fn append_once<R: IntoRows>(
        &self,
        producer: &str,
        sequence: u64,
        rows: R,
    ) -> impl Future<Output = Result<Epoch>> + Send + use<R> {
        self.write(rows, Some((producer, sequence)), true)
    }

    /// Adds rows, and returns without waiting for the disk. They outlive the process at once, and the machine within about a second.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE clicks (page STRING)").await?;
    /// engine.table("clicks")?.send([("/home",)]).await?;
    /// # engine.close().await }
    /// ```
    pub fn send<R: IntoRows>(&self, rows: R) -> impl Future<Output = Result<()>> + Send + use<R> {
        futures::TryFutureExt::map_ok(self.write(rows, None, false), drop)
    }
}
