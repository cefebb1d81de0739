//! Stored tables and materialized views while the engine runs: who reads them, and writes to the stored ones.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use arrow::array::{Array, BinaryArray};
use parking_lot::Mutex;
use tidegate_actors::clock::Clock;
use tidegate_actors::message::{ChangeKind, Chunk, Epoch, Epochs};
use tidegate_actors::operator::Audience;
use tidegate_actors::runtime::FlowHandle;
use tidegate_actors::state::shared::{SharedTable, Transaction, Trimmer};
use tidegate_actors::state::{RowCodec, StateTableId, Store, record};
use tidegate_actors::{Error, Result};
use tokio::sync::{RwLock, broadcast, watch};

use super::wal::Wal;
use crate::catalog::TableInfo;

/// How many chunks an uncommitted subscriber may be behind.
const UNCOMMITTED_CHUNKS: usize = 1024;
/// After this many bytes, writers wait until the table's flows have read them.
const MAX_UNREAD_BYTES: usize = 32 << 20;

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
    readers: Mutex<BTreeMap<u32, FlowHandle>>,
    pub(crate) commits: watch::Sender<()>,
    /// Counts those, for the flows whose side input it is.
    pub(super) changes: Arc<AtomicU64>,
    pub(crate) uncommitted: broadcast::Sender<Chunk>,
    /// An `UPDATE` or a `DELETE` holds it alone, from its read to its write.
    pub(super) statements: RwLock<()>,
    pub(super) trimmer: Mutex<Trimmer>,
    /// It holds the results of all writes up to this epoch.
    pub(super) fresh_through: AtomicU64,
    unread_bytes: AtomicUsize,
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
    fn announce(&self, commit: bool) {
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

/// Writes one stored table. Its chunks have the table's physical columns.
pub(crate) struct StoredTable {
    clock: Clock,
    pub(super) epochs: Epochs,
    writing: Arc<Mutex<()>>,
    impatient: Arc<AtomicUsize>,
    pub(super) shared: SharedTable,
    pub(super) channel: Arc<Channel>,
    pub(super) values: RowCodec,
    keys: RowCodec,
    key: Vec<usize>,
    ages: bool,
    pub(super) name: String,
}

impl StoredTable {
    fn encode(&self, rows: &Chunk) -> Result<(BinaryArray, BinaryArray)> {
        let key: Vec<_> = self.key.iter().map(|&column| Arc::clone(&rows.columns()[column])).collect();
        Ok((self.keys.encode(&key, rows.len())?, self.values.encode(rows.columns(), rows.len())?))
    }

    /// Runs `work` while no other write is under way.
    pub(super) fn unless_dropped<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _writing = self.writing.lock();
        if self.channel.is_dropped.load(SeqCst) {
            return Err(Error::Input(format!("table `{}` was dropped", self.name)));
        }
        work()
    }

    /// Makes one write, with no sync. Returns the table's last epoch that changed it.
    fn write(&self, commit: bool, stage: impl FnOnce(&mut Transaction<'_>) -> Result<()>) -> Result<Epoch> {
        let head = self.unless_dropped(|| {
            self.shared.store.ensure_open()?;
            let mut transaction = self.shared.begin(self.epochs.next());
            stage(&mut transaction)?;
            transaction.commit(self.clock.now(), self.ages)?;
            self.shared.head()
        })?;
        self.channel.announce(commit || self.impatient.load(SeqCst) > 0);
        Ok(head)
    }

    /// Applies `changes`, unless `admit` says no. That may add to the write. With a key, a row replaces the one that has it.
    pub(super) fn apply(
        &self,
        changes: &Chunk,
        commit: bool,
        admit: impl FnOnce(&mut Transaction<'_>) -> Result<bool>,
    ) -> Result<Epoch> {
        let (keys, values) = self.encode(changes)?;
        self.channel.unread_bytes.fetch_add(values.value_data().len() + 32 * values.len(), SeqCst);
        self.write(commit, |transaction| {
            if !admit(transaction)? {
                return Ok(());
            } else if self.key.is_empty() {
                values.iter().flatten().for_each(|row| transaction.append(row));
                return Ok(());
            }
            let is_replaced = |&row: &usize| {
                changes.kind(row) == ChangeKind::UpdateBefore && keys.value(row) == keys.value(row + 1)
            };
            let rows = (0..changes.len()).filter(|row| !is_replaced(row));
            transaction.put(
                rows.map(|row| (keys.value(row), (!changes.kind(row).retracts()).then(|| values.value(row)))),
            )
        })
    }

    /// Adds rows with no commit, if that takes no waiting.
    pub(crate) fn append_at_once(&self, rows: &Chunk) -> Option<Result<Epoch>> {
        let _no_statement = self
            .channel
            .statements
            .try_read()
            .ok()
            .filter(|_| self.channel.unread_bytes.load(SeqCst) <= MAX_UNREAD_BYTES)?;
        Some(
            self.apply(rows, false, |transaction| {
                self.log(transaction, (None, Some(rows)), None).map(|()| true)
            }),
        )
    }

    /// Adds rows once there is room, unless the `producer` has sent that sequence number or a later one. It says whether it did.
    pub(crate) async fn append(
        &self,
        rows: &Chunk,
        producer: Option<(&str, u64)>,
        commit: bool,
    ) -> Result<(Epoch, bool)> {
        if self.channel.unread_bytes.load(SeqCst) > MAX_UNREAD_BYTES {
            let reads: Vec<_> = self.channel.readers.lock().values().map(FlowHandle::read_input).collect();
            // A flow that has failed holds nobody up. The log keeps its rows.
            futures::future::join_all(reads).await;
            self.channel.unread_bytes.store(0, SeqCst);
        }
        let _no_statement = self.channel.statements.read().await;
        let mut is_new = false;
        let epoch = self.apply(rows, commit, |transaction| {
            is_new = self.is_new(transaction, producer)?;
            Ok(is_new && self.log(transaction, (None, Some(rows)), producer).map(|()| true)?)
        })?;
        Ok((epoch, is_new))
    }

    /// Whether a `producer` has sent neither this sequence number nor a later one. If so, it now has.
    pub(super) fn is_new(
        &self,
        transaction: &mut Transaction<'_>,
        producer: Option<(&str, u64)>,
    ) -> Result<bool> {
        let Some((producer, sequence)) = producer else { return Ok(true) };
        let name = [b"producer/", producer.as_bytes()].concat();
        let is_new =
            record::get::<u64>(&self.shared.store, self.shared.id, &name)?.is_none_or(|last| sequence > last);
        if is_new {
            transaction.put_record(self.shared.id, &name, &sequence).map(|()| true)
        } else {
            Ok(false)
        }
    }

    /// Replaces each row of `before` with the same row of `after`, or deletes it.
    pub(super) fn replace(&self, before: &Chunk, after: Option<&Chunk>) -> Result<Epoch> {
        self.replace_and(before, after, |transaction| self.log(transaction, (Some(before), after), None))
    }

    /// That, with what `add` adds to the write.
    pub(super) fn replace_and(
        &self,
        before: &Chunk,
        after: Option<&Chunk>,
        add: impl FnOnce(&mut Transaction<'_>) -> Result<()>,
    ) -> Result<Epoch> {
        let ((old_keys, old_values), new) =
            (self.encode(before)?, after.map(|after| self.encode(after)).transpose()?);
        self.write(true, |transaction| {
            add(transaction)?;
            if self.key.is_empty() {
                return transaction.replace_rows((0..before.len()).map(|row| (old_values.value(row), new.as_ref().map(|(_, values)| values.value(row)))));
            }
            let new: Vec<_> = new.iter().flat_map(|(keys, values)| keys.iter().flatten().zip(values)).collect();
            let (old, mut taken) = (old_keys.iter().flatten().collect::<HashSet<_>>(), HashSet::new());
            // A replay meets rows that their retention had removed.
            let is_replay = self.channel.wal.get().is_some_and(|wal| wal.check_replayed().is_err());
            for &(key, _) in &new {
                if !taken.insert(key) || (!is_replay && !old.contains(key) && !self.shared.get(key)?.is_empty()) {
                    return Err(Error::Input(format!("the UPDATE would give two rows of `{}` one primary key. Nothing was changed; DELETE the other row first", self.name)));
                }
            }
            transaction.put(old_keys.iter().flatten().filter(|key| !taken.contains(key)).map(|key| (key, None)).chain(new))
        })
    }

    /// Makes all that was written durable, also in its write-ahead log.
    pub(crate) fn sync(&self) -> Result<()> {
        self.shared.store.sync().and_then(|()| self.ship())
    }
}
