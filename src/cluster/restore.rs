//! Brings a partition's state on this node up to its last commit: from what the disk has or else a snapshot, and then from the log.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_actors::metrics::{CLUSTER_REPLAYED, CLUSTER_RESTORES};
use tidegate_actors::state::{StateTableId, Store, Write, record};
use tidegate_actors::{Error, Result};

use super::changes::Replay;
use super::journal::LOG_FORMAT;
use super::partition::Host;
use super::{Context, snapshot};
use crate::catalog::Snapshot;
use crate::connector::kafka::cluster::Consumer;
use crate::connector::kafka::queue::Queue;

/// A record beside the partition's ledger. It is in no log and no snapshot, and is written after what it stands for.
pub(super) const POSITION: &[u8] = b"log position";
/// What an epoch costs a replay beyond its changes.
const EPOCH_BYTES: u64 = 1 << 10;

/// How far a copy of a partition's state has its log.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Position {
    /// The offset of the last record of an epoch.
    pub(super) entry_id: i64,
    pub(super) logged_bytes: u64,
}

pub(super) fn stored_position(store: &Store, owner: u32) -> Result<Option<Position>> {
    record::get(store, StateTableId::ledger(owner), POSITION)
}

impl Position {
    const START: Self = Self { entry_id: -1, logged_bytes: 0 };

    /// After an epoch with changes of that many `bytes`.
    pub(super) fn after(self, entry_id: i64, bytes: usize) -> Self {
        Self { entry_id, logged_bytes: self.logged_bytes + bytes as u64 + EPOCH_BYTES }
    }

    /// Whether the log goes on from here, though it is pruned up to a snapshot.
    pub(super) fn reaches(self, snapshot: Option<Snapshot>) -> bool {
        snapshot.is_none_or(|snapshot| snapshot.pruned_entry_id <= self.entry_id)
    }

    pub(super) fn write(self, owner: u32) -> Result<Write> {
        record::put(StateTableId::ledger(owner), POSITION, &self)
    }
}

/// The last writer must have been shut out, so that the log has no open transaction and gets no further one.
pub(super) fn restore(host: &Host, consumer: Arc<Consumer>) -> Result<Position> {
    let (Context { engine, kafka, .. }, owner, metrics) =
        (&*host.context, host.owner(), &host.blueprint.metrics);
    let (store, replayed) = (&engine.store, metrics.counter(CLUSTER_REPLAYED));
    store.ensure_open()?;
    let snapshot = snapshot::newest(host)?;
    let (from, mut position) = match stored_position(store, owner)?.filter(|own| own.reaches(snapshot)) {
        Some(position) => ("disk", position),
        None => {
            store.remove_owner(owner)?;
            let loaded = snapshot.map(|snapshot| snapshot::load(host, snapshot, &replayed)).transpose()?;
            loaded.map_or(("log", Position::START), |position| ("snapshot", position))
        }
    };
    let (id, mut replay, mut bytes) = ((host.log.clone(), host.share.index as i32), Replay::default(), 0);
    Queue::open(&consumer, &id, position.entry_id + 1, &Arc::default())?.take_all(kafka, |record| {
        host.check_goes_on()?;
        let Some([LOG_FORMAT, is_last, stretch @ ..]) = record.value() else {
            return Err(Error::Corrupt(format!(
                "offset {} of the topic `{}` is not in format {LOG_FORMAT}; use the Tidegate that wrote it",
                record.offset(),
                host.log
            )));
        };
        replay.feed(store, stretch)?;
        replayed.increment(stretch.len() as u64);
        bytes += stretch.len();
        if *is_last == 1 {
            position = position.after(record.offset(), std::mem::take(&mut bytes));
            replay.check_is_whole().and_then(|()| store.write_unsynced(&[position.write(owner)?]))?;
        }
        Ok(())
    })?;
    // Its last owner may have died between a snapshot and this.
    snapshot
        .into_iter()
        .for_each(|snapshot| host.context.may_prune(id.clone(), snapshot.pruned_entry_id + 1));
    ["disk", "snapshot", "log"].into_iter().for_each(|each| {
        metrics.labelled("from", each).counter(CLUSTER_RESTORES).increment((each == from).into())
    });
    Ok(position)
}
