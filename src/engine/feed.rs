//! Follows the changes of a table or a view, for a program's subscription or for `SUBSCRIBE`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array, StringViewArray, new_null_array};
use arrow::datatypes::DataType;
use futures::future::select_all;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tidegate_actors::message::{Chunk, Epoch};
use tidegate_actors::state::RowCodec;
use tidegate_actors::state::shared::{Position, SharedTable};
use tokio::sync::{broadcast, watch};

use super::{Answer, Channel, Engine, Session};
use crate::catalog::{TableInfo, TableKind};
use crate::connector::Delivery;
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::sql::{Name, Parameter, Start};

const PIECE_ROWS: usize = 4096;
/// How long a subscription is quiet before it looks at its flows, and again if a statement has stopped one.
const QUIET: Duration = Duration::from_millis(50);

/// The `op` of the row that ends an epoch of a `SUBSCRIBE`.
pub(crate) const COMMIT: &str = "commit";

/// The engine's side of a subscription.
pub(crate) struct Feed {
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
    pub(crate) fn open(engine: Arc<Engine>, info: TableInfo, start: Start) -> Result<Self> {
        let Some(table) = info.shared(&engine.store) else {
            refuse!(
                "`{}` keeps no rows, so it has no changes; subscribe to a materialized view of it",
                info.label()
            )
        };
        if engine.cluster().is_some() {
            refuse!(
                "in a cluster nothing can subscribe to `{}`, whose partitions share no order of changes; write its rows to a topic, and read that",
                info.label()
            );
        }
        let (channel, is_early) = (
            engine.tables.channel(info.id),
            start == Start::Uncommitted && info.kind == TableKind::MaterializedView,
        );
        let position = match start {
            Start::After(epoch) if !table.has_epoch(epoch)? => {
                let why = match epoch.0 < table.floor()?.0 {
                    true => "have left its log; raise its 'log.retention' or 'log.max-size', and",
                    false => {
                        "are unknown: it is another table's epoch, or from before this one was made again or reset;"
                    }
                };
                return Err(Error::new(
                    ErrorKind::Gone,
                    format!(
                        "the changes of `{}` after epoch {} {why} start with a backfill",
                        info.label(),
                        epoch.0
                    ),
                ));
            }
            Start::After(epoch) => Position::after(epoch),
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
    fn read(&mut self) -> Result<Option<(Chunk, Delivery)>> {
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
            return Ok(Some((piece.decode(&self.codec)?, delivery)));
        }
        Ok(None)
    }

    pub(crate) async fn next(&mut self) -> Result<(Chunk, Delivery)> {
        loop {
            self.commits.mark_unchanged();
            if self.channel.is_dropped.load(SeqCst) {
                return Err(Error::new(
                    ErrorKind::Gone,
                    format!(
                        "`{}` was dropped, or its rows were reset; start again with a backfill",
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
                    return Ok((Result::map_err(chunk, behind)?, Delivery::default()));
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

/// Changes as rows of a `SUBSCRIBE`, and after an epoch's last ones the row that says so.
fn as_rows(changes: &Chunk, delivery: Delivery) -> Result<Vec<Chunk>> {
    let epoch = delivery.epoch.map(|epoch| epoch.0 as i64);
    let rows = |ops: Vec<&str>, values: Vec<ArrayRef>| {
        let count = ops.len();
        let own: [ArrayRef; 2] =
            [Arc::new(Int64Array::from(vec![epoch; count])), Arc::new(StringViewArray::from(ops))];
        Ok(Chunk::new([&own[..], &values].concat(), count)?)
    };
    let ops = (0..changes.len()).map(|row| changes.kind(row).symbol()).collect();
    let nulls = || changes.columns().iter().map(|column| new_null_array(column.data_type(), 1)).collect();
    [rows(ops, changes.columns().to_vec())]
        .into_iter()
        .chain(delivery.is_last.then(|| rows(vec![COMMIT], nulls())))
        .collect()
}

impl Session {
    pub(super) async fn subscribe(&self, name: &Name, start: Option<Start>) -> Result<Answer> {
        if !self.streams {
            refuse!(
                "SUBSCRIBE has no end, and this call gives all its rows at once; use Engine::subscribe, or over HTTP the table's /changes"
            );
        }
        let start = match (start, &self.parameters[..]) {
            (Some(start), []) => start,
            (None, [Parameter::Null | Parameter::Typed(None, _)]) => Start::Backfill,
            (None, [Parameter::Typed(Some(text), _)]) if let Ok(epoch) = text.parse() => {
                Start::After(Epoch(epoch))
            }
            _ => refuse!(
                "the one parameter that SUBSCRIBE takes is AFTER $1: an epoch, or NULL for a backfill"
            ),
        };
        let table = self.existing_table(name)?;
        let own = [("epoch".to_owned(), DataType::Int64), ("op".to_owned(), DataType::Utf8View)];
        let columns =
            table.physical_columns().into_iter().map(|column| (column.name, column.sql_type.arrow()));
        let (names, types) = own.into_iter().chain(columns).unzip();
        let feed = Feed::open(Arc::clone(&self.engine), table, start)?;
        if self.waits_for_flows {
            self.engine.resume().await?;
        }
        let pieces = stream::try_unfold(feed, |mut feed| async move {
            let (changes, delivery) = feed.next().await?;
            Ok::<_, Error>(Some((stream::iter(as_rows(&changes, delivery)?).map(Ok), feed)))
        });
        Ok(Answer::of(names, types, true, pieces.try_flatten().boxed()))
    }
}
