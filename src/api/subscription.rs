//! Follows the changes of a table or a view.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use tidegate_actors::message::{self, Chunk};
use tidegate_actors::state::RowCodec;
use tidegate_actors::state::shared::{Position, SharedTable};
use tokio::sync::{broadcast, mpsc, watch};

use super::host::Link;
use super::{Changes, Epoch};
use crate::catalog::{TableInfo, TableKind};
use crate::connector::Delivery;
use crate::engine::{Channel, Engine, guarded};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::sql::parse_name;

const PIECE_ROWS: usize = 4096;
/// How long a subscription is quiet before it looks at its flows, and again if a statement has stopped one.
const QUIET: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Start {
    Now,
    After(Epoch),
    Backfill,
    Uncommitted,
}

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
        Self { start: Start::After(epoch), ..self }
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
            let mut feed = Feed::open(Arc::clone(&shared.engine), table, start)?;
            let (sender, receiver) = mpsc::channel(1);
            tokio::spawn(async move {
                let pass_on = async {
                    while sender.send(Ok(guarded(feed.next()).await?)).await.is_ok() {}
                    Ok(())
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

/// The engine's side of a subscription.
struct Feed {
    engine: Arc<Engine>,
    info: TableInfo,
    table: SharedTable,
    codec: RowCodec,
    channel: Arc<Channel>,
    commits: watch::Receiver<()>,
    position: Position,
    /// Whether it has given only part of an epoch, or of a backfill.
    is_midway: bool,
    start: Start,
    /// For the uncommitted changes of a view, which are not in its log yet.
    early: Option<broadcast::Receiver<Chunk>>,
    /// Whether it wants changes that only a barrier brings out.
    is_impatient: bool,
}

impl Feed {
    fn open(engine: Arc<Engine>, info: TableInfo, start: Start) -> Result<Self> {
        let Some(table) = info.shared(&engine.store) else {
            refuse!(
                "`{}` keeps no rows, so it has no changes; subscribe to a materialized view of it",
                info.label()
            )
        };
        let (channel, is_early) = (
            engine.tables.channel(info.id),
            start == Start::Uncommitted && info.kind == TableKind::MaterializedView,
        );
        let position = match start {
            Start::After(epoch) if !table.has_epoch(message::Epoch(epoch.0))? => {
                let why = match epoch.0 < table.floor()?.0 {
                    true => "have left its log; raise its 'log.retention' or 'log.max-size', and",
                    false => {
                        "are unknown: it is another table's epoch, or from before this one was made again or reset;"
                    }
                };
                return Err(Error::new(
                    ErrorKind::Gone,
                    format!(
                        "the changes of `{}` after epoch {epoch} {why} start with backfill()",
                        info.label()
                    ),
                ));
            }
            Start::After(epoch) => Position::after(message::Epoch(epoch.0)),
            Start::Backfill => Position::START,
            Start::Now | Start::Uncommitted => Position::after(table.head()?),
        };
        let is_impatient = is_early && engine.waits_for_barriers(info.id)?;
        let codec = RowCodec::for_values(&info.physical_types())?;
        engine.tables.impatient.fetch_add(usize::from(is_impatient), SeqCst);
        Ok(Self {
            commits: channel.commits.subscribe(),
            early: is_early.then(|| channel.uncommitted.subscribe()),
            engine,
            info,
            table,
            codec,
            channel,
            position,
            is_midway: false,
            start,
            is_impatient,
        })
    }

    /// The next changes in the log, if there are any.
    fn read(&mut self) -> Result<Option<Changes>> {
        while self.early.is_none() && self.position.whole_epoch() < Some(self.table.head()?) {
            let (was_backfilling, is_first) = (self.position.is_backfilling(), !self.is_midway);
            let piece = self.table.read(&mut self.position, PIECE_ROWS, 1).map_err(|error| match error {
                tidegate_actors::Error::Input(why) => {
                    Error::new(ErrorKind::Gone, format!("`{}`: {why}", self.info.label()))
                }
                other => other.into(),
            })?;
            let (whole, is_committed) = (self.position.whole_epoch(), self.start != Start::Uncommitted);
            if piece.is_empty() && !(was_backfilling && whole.is_some()) {
                continue;
            } else if is_committed && self.info.kind == TableKind::Stored {
                self.table.store.sync()?;
            }
            let epoch = if was_backfilling { whole } else { piece.epoch }.filter(|_| is_committed);
            self.is_midway = whole.is_none();
            let delivery = Delivery { flow: None, epoch, is_first, is_last: whole.is_some() };
            return Changes::new(&piece.decode(&self.codec)?, &self.info.physical_columns(), delivery)
                .map(Some);
        }
        Ok(None)
    }

    async fn next(&mut self) -> Result<Changes> {
        loop {
            self.commits.mark_unchanged();
            if self.channel.is_dropped.load(SeqCst) {
                return Err(Error::new(
                    ErrorKind::Gone,
                    format!(
                        "`{}` was dropped, or its rows were reset; start again with backfill()",
                        self.info.label()
                    ),
                ));
            } else if let Some(changes) = self.read()? {
                return Ok(changes);
            }
            let (engine, id) = (&self.engine, self.info.id);
            // Looking for flows reads the catalog, which a busy subscription should not wait for.
            let trouble = async {
                tokio::time::sleep(QUIET).await;
                match &engine.check_upstream(&[id])?[..] {
                    [] if engine.upstream_of(&[id])?.is_empty() => std::future::pending().await,
                    [] => {}
                    flows => drop(select_all(flows.iter().map(|flow| flow.failure().boxed())).await),
                }
                Ok::<_, Error>(())
            };
            let early = async { self.early.as_mut()?.recv().await.into() };
            tokio::select! {
                biased;
                Some(chunk) = early => {
                    let behind = |_| Error::new(ErrorKind::Gone, format!("the subscriber fell too far behind the uncommitted changes of `{}`; read faster, or follow the committed ones", self.info.label()));
                    return Changes::new(&Result::map_err(chunk, behind)?, &self.info.physical_columns(), Delivery::default());
                }
                _ = self.commits.changed() => {}
                outcome = trouble => outcome?,
            }
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.engine.tables.impatient.fetch_sub(usize::from(self.is_impatient), SeqCst);
    }
}
