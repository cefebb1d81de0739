//! Follows the changes of a table or a view.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tidegate_actors::message;
use tokio::sync::mpsc;

use super::host::Link;
use super::{Changes, Epoch};
use crate::engine::{Feed, guarded};
use crate::error::Result;
use crate::sql::{Start, parse_name};

/// Where a subscription is to start. Awaiting it starts it. Of its choices, the last counts.
///
/// ```
/// # #[tokio::main] async fn main() -> tidegate::Result<()> {
/// # let engine = tidegate::Engine::builder().open().await?;
/// engine.execute("CREATE TABLE t (v BIGINT)").await?;
/// let first = engine.table("t")?.append([(1,)]).await?;
/// engine.table("t")?.append([(2,)]).await?;
///
/// let mut resumed = engine.subscribe("t").after(first).await?;
/// assert_eq!(resumed.next().await?.unwrap().rows().deserialize::<(i64,)>()?, [(2,)]);
/// let mut whole = engine.subscribe("t").backfill().await?;
/// assert_eq!(whole.next().await?.unwrap().rows().len(), 2);
/// # engine.close().await }
/// ```
#[derive(Debug)]
#[must_use = "it starts when it is awaited"]
pub struct Subscribe {
    link: Link,
    name: String,
    start: Start,
}

impl Subscribe {
    pub(super) fn new(link: Link, name: &str) -> Self {
        Self { link, name: name.to_owned(), start: Start::Now }
    }

    /// Starts with the changes after one of this table's [completed epochs](Changes::completed_epoch), also across a restart. If some have left its log, or it
    /// was made again since, that is the error [`ErrorKind::Gone`], and never a gap.
    ///
    /// The log keeps what `'log.retention'` (an hour) and `'log.max-size'` (64 MiB) allow. [`Subscribe`] has an example.
    pub fn after(self, epoch: Epoch) -> Self {
        Self { start: Start::After(message::Epoch(epoch.0)), ..self }
    }

    /// Starts with the rows that are there, as inserts. From the first completed epoch on, the changes add up to the table. [`Subscribe`] has an example.
    pub fn backfill(self) -> Self {
        Self { start: Start::Backfill, ..self }
    }

    /// Delivers changes as they are made, before their commit. Some may come again after a failure. A subscriber that falls far behind gets an error.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> tidegate::Result<()> {
    /// # let engine = tidegate::Engine::builder().open().await?;
    /// engine.execute("CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW copy AS SELECT v FROM t").await?;
    /// let mut early = engine.subscribe("copy").uncommitted().await?;
    /// engine.table("t")?.send([(1,)]).await?;
    /// assert_eq!(early.next().await?.unwrap().epoch(), None);
    /// # engine.close().await }
    /// ```
    pub fn uncommitted(self) -> Self {
        Self { start: Start::Uncommitted, ..self }
    }
}

impl IntoFuture for Subscribe {
    type Output = Result<Subscription>;
    type IntoFuture = BoxFuture<'static, Result<Subscription>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { link, name, start } = self;
        let run = link.run(move |shared| async move {
            let table = shared.session.lock().existing_table(&parse_name(&name)?)?;
            let columns = table.physical_columns();
            let mut feed = Feed::open(Arc::clone(&shared.engine), table, start)?;
            let (sender, receiver) = mpsc::channel(1);
            tokio::spawn(async move {
                let pass_on = async {
                    loop {
                        let (chunk, delivery) = guarded(feed.next()).await?;
                        if sender.send(Ok(Changes::new(&chunk, &columns, delivery)?)).await.is_err() {
                            return Ok(());
                        }
                    }
                };
                if let Err(error) =
                    tokio::select! { outcome = pass_on => outcome, () = sender.closed() => Ok(()) }
                {
                    drop(sender.send(Err(error)).await);
                }
            });
            Ok(Subscription(receiver))
        });
        run.boxed()
    }
}

/// The changes of a table or a view. It holds no flow back, however slowly it is read.
///
/// ```
/// # #[tokio::main] async fn main() -> tidegate::Result<()> {
/// # let engine = tidegate::Engine::builder().open().await?;
/// engine.execute("CREATE TABLE t (v BIGINT)").await?;
/// let mut subscription = engine.subscribe("t").await?;
/// engine.close().await?;
/// assert!(subscription.next().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Subscription(mpsc::Receiver<Result<Changes>>);

impl Subscription {
    /// The next changes, or `None` once the engine is closed, even if some were left unread. It is safe to cancel. [`Subscription`] has an example.
    ///
    /// It fails, and then ends, if the table is dropped, if a flow that it depends on fails for good, or if it falls behind the table's log.
    pub async fn next(&mut self) -> Result<Option<Changes>> {
        self.0.recv().await.transpose()
    }
}
