//! The catalog: what exists, under typed keys in a key-value store. The key layout is GreptimeDB's idea.
//!
//! The rest of the code reads through the managers. Each create, rename or drop is one
//! [`Transaction`], to which any manager may add.

#[cfg(feature = "cluster")]
mod etcd;
mod flows;
mod indexes;
mod keys;
mod kv;
mod manager;
mod nodes;
mod tables;
mod topics;
mod types;
mod values;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

#[cfg(feature = "cluster")]
pub(crate) use etcd::EtcdKeyValue;
pub(crate) use flows::FlowMetadataManager;
pub(crate) use indexes::{
    BucketFile, IndexContent, IndexDefinition, IndexEntry, IndexHead, IndexMetadataManager, IndexState,
    IndexedFile, SourceFile,
};
pub(crate) use keys::TableName;
pub(crate) use kv::{KeyValue, RocksDbKeyValue, Transaction};
pub(crate) use nodes::{ClusterInfo, NodeInfo, NodeMetadataManager};
use parking_lot::Mutex;
pub(crate) use tables::TableMetadataManager;
pub(crate) use topics::TopicMetadataManager;
pub(crate) use types::SqlType;
pub(crate) use values::{
    Column, FlowInfo, Insert, Metadata, Options, Snapshot, StateSlot, StoredQuery, TableInfo, TableKind,
    ViewInfo, WatermarkSpec, quoted,
};

use self::keys::SequenceKey;
use self::manager::KeyManager;
use self::values::Sequence;
use crate::error::{Error, ErrorKind, Result};

/// The catalog that a session starts in.
pub(crate) const DEFAULT_CATALOG: &str = "tidegate";
/// The schema that a session starts in, and that every new catalog has.
pub(crate) const DEFAULT_SCHEMA: &str = "public";
/// An embedded engine is this node, for tables and for flows. In a cluster it is none.
pub(crate) const LOCAL_NODE: u32 = 0;
/// Ids from here up are for the state of running queries, and are never in the catalog.
pub(crate) const FIRST_TEMPORARY_ID: u32 = 1 << 31;

/// The managers over one store.
pub(crate) struct Catalog {
    kv: Arc<dyn KeyValue>,
    sequence: KeyManager<SequenceKey>,
    version: AtomicU64,
    pub(crate) tables: TableMetadataManager,
    pub(crate) flows: FlowMetadataManager,
    pub(crate) indexes: IndexMetadataManager,
    pub(crate) topics: TopicMetadataManager,
    pub(crate) nodes: NodeMetadataManager,
    /// While a statement of a cluster changes definitions, the count of such changes that it knows of.
    definitions: Mutex<Option<u32>>,
    /// As of a version.
    writers: Mutex<Option<(u64, Writers)>>,
}

/// See [`Catalog::isolate`].
pub(crate) struct Isolation<'a>(&'a Catalog);

impl Drop for Isolation<'_> {
    fn drop(&mut self) {
        *self.0.definitions.lock() = None;
    }
}

/// The sequence that counts a cluster's changes of definitions.
const DEFINITIONS: &str = "definitions";

type Writers = Arc<[(TableInfo, FlowInfo)]>;

impl Catalog {
    /// Opens the catalog in `kv`, and gives a new one its default catalog and schema.
    pub(crate) fn open(kv: Arc<dyn KeyValue>) -> Result<Self> {
        let catalog = Self {
            sequence: KeyManager::new(&kv),
            version: AtomicU64::default(),
            tables: TableMetadataManager::new(&kv),
            flows: FlowMetadataManager::new(&kv),
            indexes: IndexMetadataManager::new(&kv),
            topics: TopicMetadataManager::new(&kv),
            nodes: NodeMetadataManager::new(&kv),
            definitions: Mutex::default(),
            writers: Mutex::default(),
            kv,
        };
        if !catalog.tables.has_catalog(DEFAULT_CATALOG)? {
            catalog.change(|transaction| catalog.tables.create_catalog(transaction, DEFAULT_CATALOG))?;
        }
        Ok(catalog)
    }

    /// An id for a table, a view, a flow or an index. None is given twice, even after a drop.
    pub(crate) fn next_id(&self) -> Result<u32> {
        self.next_ids(1)
    }

    /// The first of `count` such ids in a row.
    pub(crate) fn next_ids(&self, count: u32) -> Result<u32> {
        self.update(|transaction| self.advance(transaction, "id", count))
    }

    /// An id for a node of a cluster, from 1.
    pub(crate) fn next_node_id(&self) -> Result<u32> {
        self.update(|transaction| self.advance(transaction, "node", 1))
    }

    /// Takes the next `count` numbers of a sequence, and returns the first.
    fn advance(&self, transaction: &mut Transaction, name: &str, count: u32) -> Result<u32> {
        let key = SequenceKey { name: name.to_owned() };
        let last = self.sequence.get_for_update(transaction, &key)?.map_or(0, |sequence| sequence.last);
        if last + count >= FIRST_TEMPORARY_ID {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "this catalog has used all its ids; start a new one",
            ));
        }
        self.sequence.put(transaction, &key, &Sequence { last: last + count }).map(|()| last + 1)
    }

    /// Applies what `stage` adds to one transaction, and stages it again if what that read has changed meanwhile.
    pub(crate) fn update<T>(&self, stage: impl Fn(&mut Transaction) -> Result<T>) -> Result<T> {
        loop {
            let mut transaction = Transaction::default();
            let staged = stage(&mut transaction)?;
            if self.kv.transact(&transaction)? {
                return Ok(staged);
            }
        }
    }

    /// Applies what `stage` adds to one transaction. Repeating one that was applied succeeds.
    pub(crate) fn change(&self, stage: impl FnOnce(&mut Transaction) -> Result<()>) -> Result<()> {
        let (mut transaction, mut known) = (Transaction::default(), self.definitions.lock());
        let next = known.map(|_| self.advance(&mut transaction, DEFINITIONS, 1)).transpose()?;
        stage(&mut transaction)?;
        let applied = Transaction { expected: transaction.changes.clone(), changes: Default::default() };
        self.version.fetch_add(1, SeqCst);
        let is_applied = next == known.map(|known| known + 1)
            && (self.kv.transact(&transaction)? || self.kv.transact(&applied)?);
        self.version.fetch_add(1, SeqCst);
        if is_applied {
            *known = next;
            return Ok(());
        }
        Err(Error::invalid("the name is taken, or the object changed meanwhile; look at it and try again"))
    }

    /// Brings it up to date. While the result lasts, a change fails if another node has changed any definition since then,
    /// so what a statement has checked still holds when it is applied.
    pub(crate) fn isolate(&self) -> Result<Isolation<'_>> {
        self.kv.refresh()?;
        let last = self.sequence.get(&SequenceKey { name: DEFINITIONS.to_owned() })?;
        *self.definitions.lock() = Some(last.map_or(0, |sequence| sequence.last));
        Ok(Isolation(self))
    }

    /// Makes reads see what other nodes have written so far.
    pub(crate) fn refresh(&self) -> Result<()> {
        self.kv.refresh()
    }

    /// The same, unless the store is known to be down. Reads then see what they last saw.
    pub(crate) fn refresh_if_up(&self) {
        if !self.kv.is_down() {
            drop(self.kv.refresh());
        }
    }

    /// A number that moves before and after each change.
    pub(crate) fn version(&self) -> u64 {
        self.version.load(SeqCst) + self.kv.generation()
    }

    /// Every flow with its sink, by id. Each flow's start asks several times, so this is read once for each version.
    pub(crate) fn writers(&self) -> Result<Writers> {
        let (mut known, version) = (self.writers.lock(), self.version());
        if let Some((_, writers)) = known.as_ref().filter(|(read_at, _)| *read_at == version) {
            return Ok(Arc::clone(writers));
        }
        let with_sink = |flow: FlowInfo| Ok((self.tables.get(flow.sink)?, flow));
        let writers: Writers = self.flows.all()?.into_iter().map(with_sink).collect::<Result<_>>()?;
        *known = Some((version, Arc::clone(&writers)));
        Ok(writers)
    }

    /// Every key with its value as it is stored.
    pub(crate) fn dump(&self) -> Result<Vec<(String, Vec<u8>)>> {
        self.kv.list("")
    }
}

#[cfg(test)]
mod tests;
