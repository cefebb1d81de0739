//! Flows whose sink is a stored table, or a program's own.
//!
//! Such a flow commits its changes to a log of its own, from which they are then handed over. A stored table takes each piece in
//! one write with the log's position, and so exactly once. A program's sink gets a whole epoch again if it did not get to its end.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_actors::Result;
use tidegate_actors::message::{Epoch, EventTime};
use tidegate_actors::operator::Audience;
use tidegate_actors::state::shared::{Keep, Keeping, Position, SharedTable, Trimmer};
use tidegate_actors::state::{RowCodec, StateTableId, Store, record};

use super::Engine;
use super::stored::StoredTable;
use crate::catalog::{Column, FlowInfo, TableInfo, TableKind};
use crate::connector::{Connector, CustomSink, Delivery, Kind};
use crate::plan::SINK_STATE;

const DRAINED: &[u8] = b"drained";

thread_local! {
    /// The store of the engine whose sink this thread serves. Such a thread serves nothing else.
    static SINK_OF: Cell<*const Store> = const { Cell::new(std::ptr::null()) };
}

enum Target {
    Stored(StoredTable),
    /// With the flow's name.
    Custom(Arc<dyn CustomSink>, Vec<Column>, Arc<str>),
}

pub(super) struct Drain {
    pub(super) log: SharedTable,
    target: Target,
    codec: RowCodec,
    batch_rows: usize,
    trimmer: Mutex<Trimmer>,
}

impl Engine {
    /// Whether the caller is one of its sinks, which would wait for itself if it waited for flows.
    pub(crate) fn is_called_by_sink(&self) -> bool {
        SINK_OF.get() == Arc::as_ptr(&self.store)
    }

    /// Where a flow's output waits for its sink.
    pub(super) fn sink_log(&self, flow: &FlowInfo) -> SharedTable {
        let id = StateTableId { owner: flow.id, number: SINK_STATE };
        SharedTable { store: Arc::clone(&self.store), id, keeping: Keeping::Nothing }
    }

    /// The drain of a flow, if its sink needs one.
    pub(super) fn drain(&self, flow: &FlowInfo, sink: &TableInfo) -> crate::Result<Option<Drain>> {
        let target = match Connector::of(sink)?.kind {
            Kind::Custom(options) => Target::Custom(
                options.find(&self.config.connectors.sinks, "sink")?,
                sink.physical_columns(),
                flow.label().into(),
            ),
            _ if sink.kind == TableKind::Stored => Target::Stored(self.tables.stored(sink)?),
            _ => return Ok(None),
        };
        Ok(Some(Drain {
            log: self.sink_log(flow),
            target,
            codec: RowCodec::for_values(&sink.physical_types())?,
            batch_rows: self.config.batch_rows,
            trimmer: Mutex::default(),
        }))
    }
}

impl Audience for Drain {
    fn on_commit(&self, epoch: Epoch, _: bool) -> Result<()> {
        let (mut trimmer, SharedTable { store, id, .. }) = (self.trimmer.lock(), &self.log);
        let mut position = record::get(store, *id, DRAINED)?.unwrap_or(Position::after(Epoch::default()));
        // A later epoch may be written and not yet synced.
        let head = self.log.last_sealed(position.epoch.unwrap_or_default(), epoch)?.map(|(head, _)| head);
        if position.whole_epoch() >= head {
            return Ok(());
        }
        while position.whole_epoch() < head {
            let is_first = position.whole_epoch().is_some();
            let piece = self.log.read(&mut position, self.batch_rows, 1)?;
            let (epoch, is_last, changes) =
                (piece.epoch, position.whole_epoch().is_some(), piece.decode(&self.codec)?);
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
                Target::Custom(sink, columns, flow) => {
                    SINK_OF.set(Arc::as_ptr(store));
                    sink.write(
                        changes,
                        columns,
                        Delivery { flow: Some(Arc::clone(flow)), epoch, is_first, is_last },
                    )?
                }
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
