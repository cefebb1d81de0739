//! The catalog: what exists, under typed keys in a key-value store. The key layout is GreptimeDB's idea.
//!
//! The rest of the code reads through the managers. Each create, rename or drop is one
//! [`Transaction`], to which any manager may add.

mod flows;
mod indexes;
mod keys;
mod kv;
mod manager;
mod tables;
mod topics;
mod types;
mod values;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub(crate) use flows::FlowMetadataManager;
pub(crate) use indexes::{
    BucketFile, IndexContent, IndexDefinition, IndexEntry, IndexHead, IndexMetadataManager, IndexState,
    IndexedFile, SourceFile,
};
pub(crate) use keys::TableName;
pub(crate) use kv::{KeyValue, RocksDbKeyValue, Transaction};
use parking_lot::Mutex;
pub(crate) use tables::TableMetadataManager;
pub(crate) use topics::TopicMetadataManager;
pub(crate) use types::SqlType;
pub(crate) use values::{
    Column, FlowInfo, Insert, Metadata, Options, StateSlot, StoredQuery, TableInfo, TableKind, ViewInfo,
    WatermarkSpec, quoted,
};

use self::keys::SequenceKey;
use self::manager::KeyManager;
use self::values::Sequence;
use crate::error::{Error, ErrorKind, Result};

/// The catalog that a session starts in.
pub(crate) const DEFAULT_CATALOG: &str = "tidegate";
/// The schema that a session starts in, and that every new catalog has.
pub(crate) const DEFAULT_SCHEMA: &str = "public";
/// An embedded engine is this node, for tables and for flows.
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
    /// As of a version.
    writers: Mutex<Option<(u64, Writers)>>,
}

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
        let key = SequenceKey { name: "id".to_owned() };
        loop {
            let mut transaction = Transaction::default();
            let last =
                self.sequence.get_for_update(&mut transaction, &key)?.map_or(0, |sequence| sequence.last);
            if last + 1 >= FIRST_TEMPORARY_ID {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "this state folder has used all its ids; start a new one",
                ));
            }
            self.sequence.put(&mut transaction, &key, &Sequence { last: last + 1 })?;
            if self.kv.transact(&transaction)? {
                return Ok(last + 1);
            }
        }
    }

    /// Applies what `stage` adds to one transaction. Repeating one that was applied succeeds.
    pub(crate) fn change(&self, stage: impl FnOnce(&mut Transaction) -> Result<()>) -> Result<()> {
        let mut transaction = Transaction::default();
        stage(&mut transaction)?;
        let applied = Transaction { expected: transaction.changes.clone(), changes: Default::default() };
        self.version.fetch_add(1, SeqCst);
        let is_applied = self.kv.transact(&transaction)? || self.kv.transact(&applied)?;
        self.version.fetch_add(1, SeqCst);
        if is_applied {
            return Ok(());
        }
        Err(Error::invalid("the name is taken, or the object changed meanwhile; look at it and try again"))
    }

    /// A number that moves before and after each change.
    pub(crate) fn version(&self) -> u64 {
        self.version.load(SeqCst)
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
