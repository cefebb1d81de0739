//! Flows whose sink is a stored table, or a program's own.
//!
//! Such a flow commits its changes to a log of its own, from which they are then handed over. A stored table takes each piece in
//! one write with the log's position, and so exactly once. A program's sink gets a whole epoch again if it did not get to its end.

use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_actors::Result;
use tidegate_actors::message::{Epoch, EventTime};
use tidegate_actors::operator::Audience;
use tidegate_actors::state::shared::{Keep, Keeping, Position, SharedTable, Trimmer};
use tidegate_actors::state::{RowCodec, StateTableId, record};

use super::Engine;
use super::tables::StoredTable;
use crate::catalog::{Column, TableInfo, TableKind};
use crate::connector::{Connector, CustomSink, Kind};
use crate::plan::SINK_STATE;

const DRAINED: &[u8] = b"drained";

enum Target {
    Stored(StoredTable),
    Custom(Arc<dyn CustomSink>, Vec<Column>),
}

pub(super) struct Drain {
    pub(super) log: SharedTable,
    target: Target,
    codec: RowCodec,
    batch_rows: usize,
    trimmer: Mutex<Trimmer>,
}

impl Engine {
    /// The drain of a flow, if its sink needs one.
    pub(super) fn drain(&self, flow: u32, sink: &TableInfo) -> crate::Result<Option<Drain>> {
        let target = match Connector::of(sink)?.kind {
            Kind::Custom(options) => {
                Target::Custom(options.find(&self.config.connectors.sinks, "sink")?, sink.physical_columns())
            }
            _ if sink.kind == TableKind::Stored => Target::Stored(self.tables.stored(sink)?),
            _ => return Ok(None),
        };
        Ok(Some(Drain {
            log: SharedTable {
                store: Arc::clone(&self.store),
                id: StateTableId { owner: flow, number: SINK_STATE },
                keeping: Keeping::Nothing,
            },
            target,
            codec: RowCodec::for_values(&sink.physical_types())?,
            batch_rows: self.config.batch_rows,
            trimmer: Mutex::default(),
        }))
    }
}

impl Audience for Drain {
    fn on_commit(&self) -> Result<()> {
        let (mut trimmer, SharedTable { store, id, .. }) = (self.trimmer.lock(), &self.log);
        let mut position = record::get(store, *id, DRAINED)?.unwrap_or(Position::after(Epoch::default()));
        let head = Some(self.log.head()?);
        if position.whole_epoch() >= head {
            return Ok(());
        }
        while position.whole_epoch() < head {
            let piece = self.log.read(&mut position, self.batch_rows, 1)?;
            let (epoch, is_last, changes) = (
                piece.epoch.unwrap_or_default(),
                position.whole_epoch().is_some(),
                piece.decode(&self.codec)?,
            );
            match &self.target {
                _ if changes.is_empty() => {}
                Target::Stored(table) => {
                    // An `UPDATE` may be waiting for this thread. The next commit goes on from here.
                    let Ok(_no_statement) = table.channel.statements.try_read() else { return Ok(()) };
                    table.apply(&changes, true, |transaction| {
                        transaction.put_record(*id, DRAINED, &position).map(|()| true)
                    })?;
                    continue;
                }
                Target::Custom(sink, columns) => sink.write(epoch, is_last, changes, columns)?,
            }
            if is_last {
                store.write_unsynced(&[record::put(*id, DRAINED, &position)?])?;
            }
        }
        trimmer.trim(
            &self.log,
            Keep { after: position.epoch.unwrap_or_default(), since: EventTime::END, bytes: 0 },
        )
    }

    fn catches_up(&self) -> bool {
        true
    }

    fn is_slow(&self) -> bool {
        matches!(self.target, Target::Custom(..))
    }
}
