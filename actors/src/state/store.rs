//! The RocksDB store: one instance, one block cache, one write-buffer budget.
//!
//! Each epoch is committed in one write, so recovery is opening it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rocksdb::{
    ColumnFamily, ColumnFamilyDescriptor, DB, Options, ReadOptions, Snapshot, WriteBatch, WriteOptions,
};

use super::ingest::SortedEpoch;
use super::witness::{Testimony, Witness, lost};
use super::write::{Change, Write};
use super::{Checkpoint, KeyRange, tuning};
use crate::{Error, Result};

/// Where a large epoch is written before RocksDB takes it in.
const EPOCH_FILE: &str = "epoch.new";
const COMPACTION_POLL: Duration = Duration::from_millis(2);
/// All writers wait while a batch is synced, and while an ingestion flushes the memtable. More than this is done beforehand.
const MAX_BLOCKING_SYNC_BYTES: u64 = 256 << 10;
const MAX_BLOCKING_FLUSH_BYTES: u64 = 2 << 20;

/// A column family.
#[derive(Debug, Clone, Copy)]
pub enum Family {
    /// State tables and records.
    State,
    /// The catalog's keys.
    Catalog,
}

impl Family {
    const ALL: [Self; 2] = [Self::State, Self::Catalog];

    fn name(self) -> &'static str {
        match self {
            Self::State => rocksdb::DEFAULT_COLUMN_FAMILY_NAME,
            Self::Catalog => "catalog",
        }
    }

    fn handle(self, db: &DB) -> Result<&ColumnFamily> {
        db.cf_handle(self.name()).ok_or_else(|| Error::Corrupt(format!("no column family `{}`", self.name())))
    }
}

type Pins<'a> = Mutex<HashMap<u64, Arc<Snapshot<'a>>>>;

self_cell::self_cell!(
    /// The database, and the snapshots that are kept of it.
    struct Open {
        owner: DB,
        #[not_covariant]
        dependent: Pins,
    }
);

impl Open {
    fn of(db: DB) -> Self {
        Self::new(db, |_| Pins::default())
    }
}

/// Keeps the state of one moment readable, until it is dropped or the store opens anew.
pub(super) struct Pin {
    store: Arc<Store>,
    number: u64,
}

impl Pin {
    pub(super) fn new(store: &Arc<Store>) -> Result<Self> {
        let (open, number) = (store.db.read_recursive(), store.pins.fetch_add(1, SeqCst));
        open.as_ref()
            .ok_or(Error::StoreClosed)?
            .with_dependent(|db, pins| pins.lock().insert(number, Arc::new(db.snapshot())).is_none());
        Ok(Self { store: Arc::clone(store), number })
    }

    pub(super) fn view<T>(&self, read: impl FnOnce(&View<'_>) -> Result<T>) -> Result<T> {
        self.store.db.read_recursive().as_ref().ok_or(Error::StoreClosed)?.with_dependent(|db, pins| {
            let snapshot = pins.lock().get(&self.number).cloned().ok_or(Error::StoreClosed)?;
            read(&View { db, family: Family::State.handle(db)?, snapshot: &snapshot })
        })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Some(open) = &*self.store.db.read_recursive() {
            open.with_dependent(|_, pins| drop(pins.lock().remove(&self.number)));
        }
    }
}

/// The store of one engine.
pub struct Store {
    path: PathBuf,
    options: Options,
    /// Only a durable store has one, and syncs its writes.
    witness: Option<Mutex<Witness>>,
    /// Absent between a failed write and a successful [`Self::reopen`].
    db: RwLock<Option<Open>>,
    /// How many [`Pin`]s were made.
    pins: AtomicU64,
    /// How many bytes were written with no sync, and how many of those a sync has covered since.
    unsynced: AtomicU64,
    synced: AtomicU64,
    /// Held during a sync.
    syncing: Mutex<()>,
    /// How long large epochs have waited for compaction.
    pub(super) waited_us: AtomicU64,
}

/// The state as of one moment.
pub(super) struct View<'a> {
    db: &'a DB,
    family: &'a ColumnFamily,
    snapshot: &'a Snapshot<'a>,
}

impl View<'_> {
    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.snapshot.get_cf(self.family, key)?)
    }

    /// As [`Store::scan`].
    pub(super) fn scan(
        &self,
        range: KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let mut options = ReadOptions::default();
        options.set_snapshot(self.snapshot);
        scan(self.db, self.family, options, range, visit)
    }
}

fn scan(
    db: &DB,
    family: &ColumnFamily,
    mut options: ReadOptions,
    range: KeyRange,
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
) -> Result<()> {
    options.set_iterate_upper_bound(range.end);
    let mut rows = db.raw_iterator_cf_opt(family, options);
    rows.seek(&range.start);
    while let Some((key, value)) = rows.item() {
        if !visit(key, value)? {
            break;
        }
        rows.next();
    }
    Ok(rows.status()?)
}

/// Some of RocksDB's reasons name no file.
fn refusal(path: &Path, cause: rocksdb::Error) -> Error {
    match Error::Store(cause) {
        error if error.is_transient() => error,
        error => Error::Corrupt(format!("{}: {error}", path.display())),
    }
}

fn open_db(path: &Path, options: &Options) -> Result<Open> {
    let families = Family::ALL.map(|family| ColumnFamilyDescriptor::new(family.name(), options.clone()));
    Ok(Open::of(DB::open_cf_descriptors(options, path, families).map_err(|cause| refusal(path, cause))?))
}

impl Store {
    fn of(path: &Path, options: Options, db: Open, witness: Option<Witness>) -> Self {
        Self {
            path: path.to_owned(),
            options,
            witness: witness.map(Mutex::new),
            db: RwLock::new(Some(db)),
            pins: AtomicU64::new(0),
            unsynced: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            syncing: Mutex::new(()),
            waited_us: AtomicU64::new(0),
        }
    }

    /// Opens or creates the store at `path`. Writes to a `durable` one are synced. One that has lost commits is refused, untouched.
    pub fn open(path: &Path, memory_bytes: usize, durable: bool) -> Result<Self> {
        // To open it for writing would remove the files that its damaged logs no longer name.
        if Testimony::read(path)?.is_some() {
            Self::open_read_only(path).map_err(|error| match error {
                // Only a reader beside the owner can miss a file for a moment.
                Error::Store(cause) if cause.as_ref().contains("No such file") => {
                    lost(path, &format!("a file is gone ({cause})"))
                }
                other => other,
            })?;
        }
        let options = tuning::store_options(memory_bytes)?;
        let db = open_db(path, &options)?;
        let witness =
            durable.then(|| Witness::open(path, db.borrow_owner().latest_sequence_number())).transpose()?;
        Ok(Self::of(path, options, db, witness))
    }

    /// Opens the last commit of a store that another process may own.
    pub fn open_read_only(path: &Path) -> Result<Self> {
        let (testimony, options) = (Testimony::read(path)?, tuning::reader_options());
        let db = DB::open_cf_for_read_only(&options, path, Family::ALL.map(Family::name), false);
        let db = db.map_err(|cause| refusal(path, cause))?;
        testimony.iter().try_for_each(|testimony| testimony.check(path, db.latest_sequence_number()))?;
        Ok(Self::of(path, options, Open::of(db), None))
    }

    /// Tells the witness that all up to `sequence` is durable. Should that fail, it only proves less.
    fn testify(&self, sequence: u64) {
        self.witness.iter().for_each(|witness| drop(witness.lock().note(sequence)));
    }

    fn apply(&self, db: &DB, batch: WriteBatch, syncs: bool) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let (mut options, syncs) = (WriteOptions::default(), syncs && self.witness.is_some());
        options.set_sync(syncs);
        let least = db.latest_sequence_number() + 1;
        db.write_opt(batch, &options)?;
        if syncs {
            self.testify(least);
        }
        Ok(())
    }

    /// Closes the store and opens it again. RocksDB refuses all writes after one has failed.
    pub(crate) fn reopen(&self) -> Result<()> {
        let mut db = self.db.write();
        *db = None;
        *db = Some(open_db(&self.path, &self.options)?);
        Ok(())
    }

    /// Tries again if the last [`Self::reopen`] failed.
    pub fn ensure_open(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.reopen() }
    }

    /// False from a failed write until it could be opened again.
    pub fn is_open(&self) -> bool {
        self.db.read_recursive().is_some()
    }

    pub(super) fn with<T>(
        &self,
        family: Family,
        work: impl FnOnce(&DB, &ColumnFamily) -> Result<T>,
    ) -> Result<T> {
        let db = self.db.read_recursive();
        let db = db.as_ref().ok_or(Error::StoreClosed)?.borrow_owner();
        work(db, family.handle(db)?)
    }

    /// One value.
    pub fn get(&self, family: Family, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.with(family, |db, family| Ok(db.get_cf(family, key)?))
    }

    /// Reads `keys` in one batch, and calls `found` with the place and value of each that exists.
    pub(super) fn get_many(
        &self,
        keys: &[Vec<u8>],
        mut found: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.with(Family::State, |db, family| {
            for (place, value) in db.batched_multi_get_cf(family, keys, false).into_iter().enumerate() {
                if let Some(value) = value? {
                    found(place, &value)?;
                }
            }
            Ok(())
        })
    }

    /// Visits one snapshot of `range` in key order, until `visit` returns false.
    pub fn scan(
        &self,
        family: Family,
        range: KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<()> {
        self.with(family, |db, family| scan(db, family, ReadOptions::default(), range, visit))
    }

    /// Reads every key and value, and so checks the checksums of their blocks.
    pub fn verify(&self) -> Result<()> {
        let all = Vec::new()..owner_range(u32::MAX).end;
        Family::ALL.into_iter().try_for_each(|family| self.scan(family, all.clone(), |_, _| Ok(true)))
    }

    pub(super) fn view<T>(&self, read: impl FnOnce(&View<'_>) -> Result<T>) -> Result<T> {
        self.with(Family::State, |db, family| read(&View { db, family, snapshot: &db.snapshot() }))
    }

    /// Applies `writes` atomically.
    pub fn write(&self, family: Family, writes: &[Write]) -> Result<()> {
        self.write_with(family, writes.iter().map(Write::as_change), true).map(drop)
    }

    /// Applies `writes` to the state atomically. They are durable after [`Self::sync`], or any later write that is synced.
    pub fn write_unsynced(&self, writes: &[Write]) -> Result<()> {
        self.replay(writes.iter().map(Write::as_change))
    }

    /// As [`Self::write_unsynced`].
    pub fn replay<'a>(&self, changes: impl IntoIterator<Item = Change<'a>>) -> Result<()> {
        self.unsynced.fetch_add(self.write_with(Family::State, changes.into_iter(), false)?, SeqCst);
        Ok(())
    }

    /// Returns the size of what it wrote.
    fn write_with<'a>(
        &self,
        family: Family,
        changes: impl Iterator<Item = Change<'a>>,
        sync: bool,
    ) -> Result<u64> {
        let written = self.with(family, |db, family| {
            let mut batch = WriteBatch::default();
            changes.for_each(|change| change.add_to(&mut batch, family));
            let bytes = if batch.is_empty() { 0 } else { batch.size_in_bytes() as u64 };
            self.apply(db, batch, sync).map(|()| bytes)
        });
        // Should that fail too, the store stays closed, and the next start of a flow tries again.
        written.inspect_err(|error| {
            // Other threads may be quicker to report that they found it closed.
            tracing::warn!("the state is opened anew after a failed write: {error}");
            drop(self.reopen());
        })
    }

    /// Makes all earlier writes durable. Callers that wait together share one sync.
    pub fn sync(&self) -> Result<()> {
        let (needed, _turn) = (self.unsynced.load(SeqCst), self.syncing.lock());
        if self.synced.load(SeqCst) < needed && self.witness.is_some() {
            let covered = self.unsynced.load(SeqCst);
            self.testify(self.with(Family::State, |db, _| {
                let sequence = db.latest_sequence_number();
                Ok(db.flush_wal(true).map(|()| sequence)?)
            })?);
            self.synced.store(covered, SeqCst);
        }
        Ok(())
    }

    /// Writes `checkpoints` in order, each atomically. Small ones share a batch. One thread at a time may call it.
    pub fn commit<'a>(&self, checkpoints: impl IntoIterator<Item = &'a Checkpoint>) -> Result<()> {
        let synced = self.synced.load(SeqCst);
        if self.unsynced.load(SeqCst) - synced > MAX_BLOCKING_SYNC_BYTES {
            self.sync()?;
        }
        self.with(Family::State, |db, family| {
            let mut batch = WriteBatch::default();
            for checkpoint in checkpoints {
                if let Some(epoch) = SortedEpoch::of(checkpoint) {
                    self.apply(db, std::mem::take(&mut batch), true)?;
                    // The epoch may name what was written ahead of it.
                    self.sync()?;
                    wait_for_compaction(db, family, &self.waited_us)?;
                    if property(db, family, "rocksdb.cur-size-active-mem-table")? > MAX_BLOCKING_FLUSH_BYTES {
                        db.flush_cf(family)?;
                    }
                    epoch.ingest(db, &tuning::epoch_options(&self.options), &self.path.join(EPOCH_FILE))?;
                    // It is in the manifest, and in no log.
                    self.testify(0);
                    continue;
                }
                checkpoint.changes().for_each(|change| change.add_to(&mut batch, family));
            }
            self.apply(db, batch, true)
        })
    }

    /// The ids of all who have state, ascending.
    pub fn owners(&self) -> Result<Vec<u32>> {
        let mut owners = Vec::new();
        let mut next = Some(0);
        while let Some(from) = next.take() {
            self.scan(
                Family::State,
                u32::to_be_bytes(from).to_vec()..owner_range(u32::MAX).end,
                |key, _| {
                    let owner =
                        key.first_chunk().ok_or_else(|| Error::Corrupt("a key is too short".to_owned()))?;
                    let owner = u32::from_be_bytes(*owner);
                    owners.push(owner);
                    next = owner.checked_add(1);
                    Ok(false)
                },
            )?;
        }
        Ok(owners)
    }

    /// Removes all state of `owner`.
    pub fn remove_owner(&self, owner: u32) -> Result<()> {
        self.write(Family::State, &[Write::DeleteRange(owner_range(owner))])
    }
}

pub(super) fn property(db: &DB, family: &ColumnFamily, name: &str) -> Result<u64> {
    Ok(db.property_int_value_cf(family, name)?.unwrap_or_default())
}

fn wait_for_compaction(db: &DB, family: &ColumnFamily, waited_us: &AtomicU64) -> Result<()> {
    let read = |name| property(db, family, name);
    while read("rocksdb.num-files-at-level0")? >= tuning::MAX_FRESH_FILES
        && read("rocksdb.num-running-compactions")? > 0
    {
        let since = Instant::now();
        std::thread::sleep(COMPACTION_POLL);
        waited_us.fetch_add(since.elapsed().as_micros() as u64, SeqCst);
    }
    Ok(())
}

pub(super) fn owner_range(owner: u32) -> KeyRange {
    let start = owner.to_be_bytes().to_vec();
    // No part has the number 0xff.
    let end = [&start[..], &[0xff]].concat();
    start..end
}
