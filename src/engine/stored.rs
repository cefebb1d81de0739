//! Writes to a stored table.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use arrow::array::{Array, BinaryArray};
use parking_lot::Mutex;
use tidegate_actors::clock::Clock;
use tidegate_actors::message::{ChangeKind, Chunk, Epoch, Epochs};
use tidegate_actors::runtime::FlowHandle;
use tidegate_actors::state::shared::{SharedTable, Transaction};
use tidegate_actors::state::{RowCodec, record};
use tidegate_actors::{Error, Result};

use super::tables::Channel;

/// After this many bytes, writers wait until the table's flows have read them.
const MAX_UNREAD_BYTES: usize = 32 << 20;

/// Writes one stored table. Its chunks have the table's physical columns.
pub(crate) struct StoredTable {
    pub(super) clock: Clock,
    pub(super) epochs: Epochs,
    pub(super) writing: Arc<Mutex<()>>,
    pub(super) impatient: Arc<AtomicUsize>,
    pub(super) shared: SharedTable,
    pub(super) channel: Arc<Channel>,
    pub(super) values: RowCodec,
    pub(super) keys: RowCodec,
    pub(super) key: Vec<usize>,
    pub(super) ages: bool,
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
