//! Reads a stored table or a materialized view as one partition: its rows, and then its changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_actors::message::{Epoch, SourcePolicy};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::state::shared::{Piece, Position, SharedTable};
use tidegate_actors::state::{RowCodec, StateTableId, Store};
use tidegate_actors::{Error, Result};

use super::options::{Reader, parse_size};
use super::remote::RemoteLog;
use super::rows::decoded_rows;
use super::scan::{Cursor, Decoded, Input, Read, Unit, stored_cursors};
use super::secrets::has_variable;
use crate::catalog::TableInfo;
use crate::error::refuse;

/// The options of both kinds of table, and then of stored ones.
pub(super) const LOG_OPTIONS: [&str; 2] = ["log.retention", "log.max-size"];
pub(super) const STORED_OPTIONS: [&str; 7] = [
    "retention",
    "wal.topic",
    "wal.properties.*",
    "on-error",
    "on-late",
    "watermark.max-future",
    "scan.watermark.idle-timeout",
];

#[derive(Debug, Clone, Copy)]
pub(crate) struct TableOptions {
    /// How long a row is kept after its last write.
    pub(crate) retention: Option<Duration>,
    /// How much of its log is kept for subscribers, beyond what flows have yet to read.
    pub(crate) log_retention: Duration,
    pub(crate) log_bytes: u64,
}

impl TableOptions {
    pub(super) fn read(options: &Reader<'_>) -> crate::Result<Self> {
        Ok(Self {
            retention: options.duration("retention")?,
            log_retention: options.duration("log.retention")?.unwrap_or(Duration::from_secs(3600)),
            log_bytes: options.parsed("log.max-size", parse_size)?.unwrap_or(64 << 20),
        })
    }
}

/// The write-ahead log that a stored table's options ask for. Those that have no effect are added to `ignored`.
#[cfg_attr(not(feature = "kafka"), expect(clippy::ptr_arg))]
pub(super) fn read_wal(
    options: &Reader<'_>,
    table: &TableInfo,
    ignored: &mut Vec<String>,
) -> crate::Result<Option<Arc<dyn RemoteLog>>> {
    match options.text("wal.topic") {
        // The catalog knows it by its name.
        Some(_) if table.options.get("wal.topic").is_some_and(|written| has_variable(written)) => {
            refuse!("'wal.topic' takes no variable; write the topic's name")
        }
        #[cfg(feature = "kafka")]
        Some(topic) => Ok(Some(Arc::new(super::kafka::KafkaLog::read(options, topic, ignored)?))),
        _ => match options.0.keys().find(|name| name.starts_with("wal.") && !ignored.contains(name)) {
            Some(name) => refuse!("'{name}' needs a 'wal.topic', and the crate's feature `kafka`"),
            None => Ok(None),
        },
    }
}

impl TableInfo {
    /// Where it keeps its rows, if it does.
    pub(crate) fn shared(&self, store: &Arc<Store>) -> Option<SharedTable> {
        Some(SharedTable {
            store: Arc::clone(store),
            id: StateTableId { owner: self.id, number: 0 },
            keeping: self.keeping?,
        })
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct TableCursor {
    position: Position,
    #[serde(skip)]
    head: Epoch,
}

impl Cursor for TableCursor {
    const UNIT: Option<Unit> = None;

    fn name(&self) -> &str {
        "its changes"
    }

    fn remaining(&self) -> u64 {
        u64::from(self.position.whole_epoch().is_none_or(|epoch| epoch < self.head))
    }
}

/// The last epoch of its table that a scan has committed whole, if it has committed a read.
pub(crate) fn epoch_read(store: &Store, scan: StateTableId) -> Result<Option<Epoch>> {
    Ok(stored_cursors::<TableCursor>(store, scan)?.pop().and_then(|cursor| cursor.position.epoch))
}

pub(super) struct TableInput {
    pub(super) table: SharedTable,
    pub(super) codec: RowCodec,
    pub(super) wanted: Vec<usize>,
    pub(super) source: Arc<SourcePolicy>,
    /// Whether the flow takes retractions from it.
    pub(super) updating: bool,
    /// Whether a backfill gives rows in another order than they were written in.
    pub(super) is_keyed: bool,
    pub(super) batch_rows: usize,
}

impl Input for TableInput {
    type Cursor = TableCursor;
    /// With whether it is of a backfill that goes on.
    type Block = (Piece, bool);

    fn list(&self, known: &mut BTreeMap<u64, TableCursor>) -> Result<Vec<TableCursor>> {
        let head = self.table.head()?;
        known.values_mut().for_each(|cursor| cursor.head = head);
        Ok(Vec::from_iter(known.is_empty().then_some(TableCursor { position: Position::START, head })))
    }

    fn listing_interval(&self) -> Option<Duration> {
        None
    }

    fn read(&self, cursor: &mut TableCursor) -> Result<Read<Self::Block>> {
        let was_backfilling = cursor.position.is_backfilling();
        let piece =
            self.table.read(&mut cursor.position, self.batch_rows, usize::MAX).map_err(
                |error| match error {
                    Error::Input(why) => Error::Input(format!("`{}`: {why}", self.source.name)),
                    error => error,
                },
            )?;
        Ok(Read::Block((piece, was_backfilling)))
    }

    fn is_past_listing(&self, cursor: &TableCursor) -> bool {
        cursor.position.is_past(cursor.head)
    }

    fn decode(&self, (piece, is_backfill): Self::Block, _: &mut Rejects) -> Result<Decoded> {
        let place = match piece.epoch.filter(|_| !is_backfill) {
            Some(epoch) => format!("`{}`, by epoch {}", self.source.name, epoch.0),
            None => format!("`{}`", self.source.name),
        };
        let (watermark, chunk) = (piece.watermark, piece.decode(&self.codec)?);
        if !self.updating && (0..chunk.len()).any(|row| chunk.kind(row).retracts()) {
            return Err(Error::Input(format!(
                "{place}: a row was changed or deleted, and this query needs a table that only gains rows; run it again"
            )));
        }
        let chunk = decoded_rows(chunk, &self.wanted, &self.source, move |_| place.clone())?;
        Ok(Decoded { chunk, watermark, is_unsorted: is_backfill && self.is_keyed })
    }
}
