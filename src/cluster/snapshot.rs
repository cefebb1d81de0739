//! Snapshots: all the state of a partition as one object, which lets its log be pruned.
//!
//! The object is `{flow}/{partition}/{pruned_entry_id}`. It holds `TGSTATE1`, and then a put for each key as [changes], in one zstd
//! frame with a checksum. One is taken when the log has grown by as much as the last one held, so they cost no more than the log does.

use std::io::{self, ErrorKind, Read, Write as _};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use metrics::Counter;
use tidegate_actors::metrics::CLUSTER_WRITTEN;
use tidegate_actors::state::{Change, OwnedState, StateTableId, Write, record};
use tidegate_actors::{Error, IoContext, Result};

use super::Context;
use super::changes::{self, Replay};
use super::partition::Host;
use super::restore::{POSITION, Position, stored_position};
use crate::catalog::Snapshot;
use crate::storage::objects::{self, Upload};

const FORMAT: &[u8; 8] = b"TGSTATE1";
const STRETCH_BYTES: usize = 1 << 20;

fn folder(host: &Host) -> PathBuf {
    host.context.info.snapshots().join(format!("{}/{}", host.blueprint.flow.id, host.share.index))
}

pub(super) fn newest(host: &Host) -> Result<Option<Snapshot>> {
    let topics = &host.context.catalog.topics;
    topics.snapshot(&host.log, host.blueprint.flow.id, host.share.index).map_err(crate::Error::into_runtime)
}

/// The state of a partition that runs, if it is time for a snapshot and the node takes no other.
pub(super) fn pin_if_due(host: &Host) -> Result<Option<OwnedState>> {
    let (Context { engine, snapshot_bytes, snapshotting, .. }, last) = (&*host.context, newest(host)?);
    let due_at = last.map_or(*snapshot_bytes, |last| last.logged_bytes + last.bytes.max(*snapshot_bytes));
    let is_due = stored_position(&engine.store, host.owner())?.is_some_and(|own| own.logged_bytes >= due_at);
    (is_due && !snapshotting.is_locked()).then(|| OwnedState::pin(&engine.store, host.owner())).transpose()
}

/// Returns the size of the changes.
fn upload(host: &Host, state: &OwnedState, path: &Path, is_cancelled: &AtomicBool) -> Result<u64> {
    let begin = || {
        let mut object = Upload::begin(path)?;
        object.write_all(FORMAT)?;
        let mut packed = zstd::Encoder::new(object, 1)?;
        packed.include_checksum(true).map(|()| packed)
    };
    let (mut packed, mut stretch, mut bytes) = (begin().during("write", path)?, Vec::new(), 0);
    let position = record::delete(StateTableId::ledger(host.owner()), POSITION);
    state.for_each(|key, value| {
        if !matches!(&position, Write::Delete(own) if own == key) {
            changes::put(&mut stretch, Change::Put(key, value));
        }
        if stretch.len() >= STRETCH_BYTES {
            packed.write_all(&stretch).during("write", path)?;
            bytes += stretch.drain(..).len();
        }
        if is_cancelled.load(SeqCst) { Err(Error::Stopped) } else { Ok(()) }
    })?;
    packed.write_all(&stretch).and_then(|()| packed.finish()?.finish()).during("write", path)?;
    Ok((bytes + stretch.len()) as u64)
}

/// It holds only what is committed, so a node that has lost the partition does no harm with it.
pub(super) fn take(host: &Host, state: OwnedState, is_cancelled: &AtomicBool) -> Result<()> {
    let (Context { catalog, snapshotting, .. }, folder) = (&*host.context, folder(host));
    let (Some(_turn), Some(position)) = (snapshotting.try_lock(), state.record::<Position>(0, POSITION)?)
    else {
        return Ok(());
    };
    let bytes = upload(host, &state, &folder.join(position.entry_id.to_string()), is_cancelled)?;
    host.blueprint.metrics.labelled("to", "snapshot").counter(CLUSTER_WRITTEN).increment(bytes);
    let snapshot =
        Snapshot { pruned_entry_id: position.entry_id, logged_bytes: position.logged_bytes, bytes };
    let region = (host.blueprint.flow.id, host.share.index);
    let recorded =
        catalog.update(|transaction| catalog.topics.put_snapshot(transaction, &host.log, region, snapshot));
    recorded.map_err(crate::Error::into_runtime)?;
    host.context.may_prune((host.log.clone(), host.share.index as i32), position.entry_id + 1);
    let names = objects::list(&folder).during("list", &folder)?.into_iter().map(|(name, _)| name);
    let older = names.filter(|name| name.parse().is_ok_and(|entry_id: i64| entry_id < position.entry_id));
    objects::remove(&folder, older).during("remove from", &folder)
}

/// Copies a snapshot into the store, which has nothing of the partition.
pub(super) fn load(host: &Host, snapshot: Snapshot, replayed: &Counter) -> Result<Position> {
    let (store, path) = (&host.context.engine.store, folder(host).join(snapshot.pruned_entry_id.to_string()));
    let damaged = |why: &dyn std::fmt::Display| {
        let flow = host.blueprint.flow.label();
        Error::Corrupt(format!(
            "the snapshot {} {why}; put it back, or DROP FLOW {flow} to start afresh",
            path.display()
        ))
    };
    let unreadable = |cause: io::Error| match cause.kind() {
        // If a newer one has replaced it, the next attempt knows that.
        ErrorKind::NotFound => Error::Unavailable(damaged(&"is gone").to_string()),
        _ if objects::is_outage(&cause) => {
            Error::Io { action: "read", path: path.clone(), cause: cause.into() }
        }
        _ => damaged(&format_args!("is damaged ({cause})")),
    };
    let (mut object, mut format) = (objects::reader(&path).map_err(unreadable)?, [0; FORMAT.len()]);
    object.read_exact(&mut format).map_err(unreadable)?;
    if format != *FORMAT {
        return Err(damaged(&"is damaged, or of a newer Tidegate"));
    }
    let (mut unpacked, mut replay, mut bytes) =
        (zstd::Decoder::new(object).map_err(unreadable)?, Replay::default(), 0);
    loop {
        let mut stretch = Vec::with_capacity(STRETCH_BYTES);
        if unpacked.by_ref().take(STRETCH_BYTES as u64).read_to_end(&mut stretch).map_err(unreadable)? == 0 {
            break;
        }
        host.check_goes_on().and_then(|()| replay.feed(store, &stretch))?;
        replayed.increment(stretch.len() as u64);
        bytes += stretch.len() as u64;
    }
    if bytes != snapshot.bytes || replay.check_is_whole().is_err() {
        return Err(damaged(&"is not the one that the catalog names"));
    }
    let position = Position { entry_id: snapshot.pruned_entry_id, logged_bytes: snapshot.logged_bytes };
    store.write_unsynced(&[position.write(host.owner())?]).map(|()| position)
}
