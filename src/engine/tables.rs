//! Stored tables and materialized views while the engine runs: who reads them, and the order of their writes.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tidegate_actors::clock::Clock;
use tidegate_actors::message::{Chunk, Epoch, Epochs};
use tidegate_actors::operator::Audience;
use tidegate_actors::runtime::FlowHandle;
use tidegate_actors::state::shared::Trimmer;
use tidegate_actors::state::{RowCodec, StateTableId, Store, record};
use tidegate_actors::{Error, Result};
use tokio::sync::{RwLock, broadcast, watch};

use super::stored::StoredTable;
use super::wal::Wal;
use crate::catalog::TableInfo;

/// How many chunks an uncommitted subscriber may be behind.
const UNCOMMITTED_CHUNKS: usize = 1024;

/// What belongs to no table and no flow, whose ids start at 1.
pub(super) const ENGINE_STATE: StateTableId = StateTableId { owner: 0, number: 0 };
const REMOVED: &[u8] = b"removed";

/// No table or flow that is gone had a later epoch.
pub(super) fn last_removed_epoch(store: &Store) -> Result<Epoch> {
    Ok(record::get(store, ENGINE_STATE, REMOVED)?.unwrap_or_default())
}

/// What the writers and the readers of one table share.
pub(crate) struct Channel {
    /// The running flows that read it, unless a test drives them.
    pub(super) readers: Mutex<BTreeMap<u32, FlowHandle>>,
    pub(crate) commits: watch::Sender<()>,
    /// Counts those, for the flows whose side input it is.
    pub(super) changes: Arc<AtomicU64>,
    pub(crate) uncommitted: broadcast::Sender<Chunk>,
    /// An `UPDATE` or a `DELETE` holds it alone, from its read to its write.
    pub(super) statements: RwLock<()>,
    pub(super) trimmer: Mutex<Trimmer>,
    /// It holds the results of all writes up to this epoch.
    pub(super) fresh_through: AtomicU64,
    pub(super) unread_bytes: AtomicUsize,
    pub(crate) is_dropped: AtomicBool,
    pub(super) wal: OnceLock<Wal>,
}

impl Default for Channel {
    fn default() -> Self {
        Self {
            readers: Mutex::default(),
            commits: watch::Sender::default(),
            changes: Arc::default(),
            uncommitted: broadcast::Sender::new(UNCOMMITTED_CHUNKS),
            statements: RwLock::default(),
            trimmer: Mutex::default(),
            fresh_through: AtomicU64::default(),
            unread_bytes: AtomicUsize::default(),
            is_dropped: AtomicBool::default(),
            wal: OnceLock::new(),
        }
    }
}

impl Channel {
    /// Tells flows and subscribers that there is more, and the flows whether to commit it at once.
    pub(super) fn announce(&self, commit: bool) {
        self.changes.fetch_add(1, SeqCst);
        self.readers.lock().values().for_each(|flow| flow.nudge(commit));
        self.commits.send_replace(());
    }
}

impl Audience for Channel {
    fn on_changes(&self, changes: &Chunk) {
        if self.uncommitted.receiver_count() > 0 {
            drop(self.uncommitted.send(changes.clone()));
        }
    }

    fn on_commit(&self, _: Epoch, _: bool) -> Result<()> {
        self.announce(true);
        Ok(())
    }
}

pub(crate) struct Tables {
    store: Arc<Store>,
    clock: Clock,
    epochs: Epochs,
    /// Held from a write's epoch to its end, so that a write is visible once a later one is.
    writing: Arc<Mutex<()>>,
    channels: Mutex<HashMap<u32, Arc<Channel>>>,
    /// The writers that a program has asked for. It holds them weakly, so that they keep no store open.
    writers: Mutex<HashMap<u32, Arc<StoredTable>>>,
    /// A writer of each table that has a write-ahead log.
    pub(super) logged: Arc<Mutex<BTreeMap<u32, Arc<StoredTable>>>>,
    /// How many subscribers want uncommitted changes of a result that only a barrier brings out.
    pub(crate) impatient: Arc<AtomicUsize>,
}

impl Tables {
    pub(super) fn new(store: Arc<Store>, clock: Clock, epochs: Epochs) -> Self {
        Self {
            store,
            clock,
            epochs,
            writing: Arc::default(),
            channels: Mutex::default(),
            writers: Mutex::default(),
            logged: Arc::default(),
            impatient: Arc::default(),
        }
    }

    pub(crate) fn channel(&self, table: u32) -> Arc<Channel> {
        Arc::clone(self.channels.lock().entry(table).or_default())
    }

    pub(super) fn add_reader(&self, table: u32, flow: u32, handle: FlowHandle) {
        self.channel(table).readers.lock().insert(flow, handle);
    }

    pub(super) fn remove_reader(&self, flow: u32) {
        self.channels.lock().values().for_each(|channel| drop(channel.readers.lock().remove(&flow)));
    }

    /// Ends a table's writers and subscribers, and removes its rows.
    pub(super) fn remove(&self, table: u32) -> Result<()> {
        let (_writing, channel) =
            (self.writing.lock(), self.channels.lock().remove(&table).unwrap_or_default());
        self.writers.lock().remove(&table);
        self.logged.lock().remove(&table);
        channel.is_dropped.store(true, SeqCst);
        channel.announce(false);
        self.remove_state(table)
    }

    /// Removes all that a table or a flow has stored. Its epochs are never used again.
    pub(super) fn remove_state(&self, owner: u32) -> Result<()> {
        self.store.write_unsynced(&[record::put(ENGINE_STATE, REMOVED, &self.epochs.last())?])?;
        self.store.remove_owner(owner)
    }

    /// An epoch that is later than every write so far.
    pub(crate) fn fresh_epoch(&self) -> Epoch {
        self.between_writes(|| self.epochs.next())
    }

    /// An epoch up to which every write is visible.
    pub(super) fn written(&self) -> Epoch {
        let _writing = self.writing.lock();
        self.epochs.last()
    }

    /// Runs `work` while no write is under way.
    pub(super) fn between_writes<T>(&self, work: impl FnOnce() -> T) -> T {
        let _writing = self.writing.lock();
        work()
    }

    pub(crate) fn writer(&self, table: &TableInfo) -> Result<Weak<StoredTable>> {
        let writer = self.stored(table)?;
        Ok(Arc::downgrade(self.writers.lock().entry(table.id).or_insert_with(|| Arc::new(writer))))
    }

    pub(crate) fn stored(&self, table: &TableInfo) -> Result<StoredTable> {
        let (types, key) = (table.physical_types(), table.physical_key());
        Ok(StoredTable {
            clock: self.clock.clone(),
            epochs: self.epochs.clone(),
            writing: Arc::clone(&self.writing),
            impatient: Arc::clone(&self.impatient),
            shared: table
                .shared(&self.store)
                .ok_or_else(|| Error::Internal("the table holds no rows".to_owned()))?,
            channel: self.channel(table.id),
            values: RowCodec::for_values(&types)?,
            keys: RowCodec::for_keys(&key.iter().map(|&column| types[column].clone()).collect::<Vec<_>>())?,
            key,
            ages: table.options.contains_key("retention"),
            name: table.label(),
        })
    }
}
