//! Indexes: for each name a head, and an append-only log of entries.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_actors::rejects::RejectedRow;

use super::keys::{IndexHeadKey, IndexLogKey};
use super::manager::KeyManager;
use super::{KeyValue, Options, TableName, Transaction};
use crate::error::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum IndexState {
    Active,
    Deleted,
    DoesNotExist,
    Creating,
    Deleting,
    Restoring,
    Vacuuming,
    VacuumingOutdated,
    Refreshing,
    Optimizing,
    Cancelling,
}

impl IndexState {
    pub(crate) fn is_stable(self) -> bool {
        matches!(self, Self::Active | Self::Deleted | Self::DoesNotExist)
    }
}

impl fmt::Display for IndexState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// A file of a table. One whose size or time differs is another file.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SourceFile {
    /// Its path below the table's folder.
    pub(crate) name: String,
    pub(crate) bytes: u64,
    pub(crate) modified_ns: u64,
}

/// A source file whose rows are in an index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexedFile {
    /// The fragment of its rows' lineage.
    pub(crate) id: u32,
    pub(crate) file: SourceFile,
    pub(crate) rows: u64,
    /// How many of its records were set aside.
    pub(crate) rejected: u64,
}

/// Sorted rows of one bucket.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BucketFile {
    /// The id of the entry that began the action which wrote it.
    pub(crate) folder: u32,
    pub(crate) bucket: u16,
    pub(crate) bytes: u64,
    pub(crate) rows: u64,
    /// The least and the greatest id of its rows' source files.
    pub(crate) sources: (u32, u32),
    /// The XXH3 of its directory of pages.
    pub(crate) checksum: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexDefinition {
    pub(crate) table_id: u32,
    /// The names of columns, in lower case.
    pub(crate) indexed: Vec<String>,
    pub(crate) included: Vec<String>,
    pub(crate) buckets: u16,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct IndexContent {
    /// A hash of how the table's files were decoded.
    pub(crate) reading: u64,
    pub(crate) files: Vec<BucketFile>,
    pub(crate) sources: Vec<IndexedFile>,
    pub(crate) next_source: u32,
    /// What a quick refresh found: files that are not indexed, and ids of `sources` that are gone.
    pub(crate) appended: Vec<SourceFile>,
    pub(crate) deleted: Vec<u32>,
    /// The first records that were set aside, each with its source file's id.
    pub(crate) rejected: Vec<(u32, RejectedRow)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IndexEntry {
    pub(crate) state: IndexState,
    /// The action that wrote it, in words.
    pub(crate) action: String,
    pub(crate) is_scheduled: bool,
    pub(crate) time_ms: i64,
    /// In a cluster, the one that wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) node: Option<u32>,
    pub(crate) definition: IndexDefinition,
    /// Empty in a transient entry.
    pub(crate) content: IndexContent,
}

/// Where an index's log stands.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IndexHead {
    pub(crate) id: u32,
    pub(crate) name: TableName,
    /// The last part of its name, as it was written.
    pub(crate) spelling: String,
    pub(crate) table_id: u32,
    /// The id and the state of the newest entry, and of the last stable one.
    pub(crate) newest: (u32, IndexState),
    pub(crate) stable: Option<(u32, IndexState)>,
    pub(crate) options: Options,
}

impl IndexHead {
    /// The name to show.
    pub(crate) fn label(&self) -> String {
        TableName { table: self.spelling.clone(), ..self.name.clone() }.to_string()
    }

    pub(crate) fn exists(&self) -> bool {
        self.newest.1 != IndexState::DoesNotExist
    }

    /// The id of the entry that readers use, if they may use one.
    pub(crate) fn readable(&self) -> Option<u32> {
        self.stable.filter(|&(_, state)| state == IndexState::Active).map(|(id, _)| id)
    }
}

fn head_key(name: &TableName) -> IndexHeadKey {
    IndexHeadKey { catalog: name.catalog.clone(), schema: name.schema.clone(), index: name.table.clone() }
}

pub(crate) struct IndexMetadataManager {
    kv: Arc<dyn KeyValue>,
    heads: KeyManager<IndexHeadKey>,
    log: KeyManager<IndexLogKey>,
}

impl IndexMetadataManager {
    pub(super) fn new(kv: &Arc<dyn KeyValue>) -> Self {
        Self { kv: Arc::clone(kv), heads: KeyManager::new(kv), log: KeyManager::new(kv) }
    }

    /// Every index that has a log.
    pub(crate) fn all(&self) -> Result<Vec<IndexHead>> {
        Ok(self.heads.list(&[])?.into_iter().map(|(_, head)| head).collect())
    }

    pub(crate) fn find(&self, name: &TableName) -> Result<Option<IndexHead>> {
        self.heads.get(&head_key(name))
    }

    pub(crate) fn entry(&self, index_id: u32, entry_id: u32) -> Result<IndexEntry> {
        self.log.get(&IndexLogKey { index_id, entry_id })?.ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, format!("the log of index {index_id} has no entry {entry_id}"))
        })
    }

    /// Adds `entry` as the newest of `head`. False if the log has one with that id, or if the index has gone.
    pub(crate) fn append(&self, head: &IndexHead, entry: &IndexEntry) -> Result<bool> {
        let (mut transaction, entry_id) = (Transaction::default(), head.newest.0);
        let before = self.heads.get_for_update(&mut transaction, &head_key(&head.name))?;
        if before.map(|before| (before.id, before.newest.0 + 1))
            != (entry_id > 0).then_some((head.id, entry_id))
        {
            return Ok(false);
        }
        self.log.create(&mut transaction, &IndexLogKey { index_id: head.id, entry_id }, entry)?;
        self.heads.put(&mut transaction, &head_key(&head.name), head)?;
        self.kv.transact(&transaction)
    }

    /// Changes the options that no entry depends on.
    pub(crate) fn set_options(
        &self,
        transaction: &mut Transaction,
        name: &TableName,
        options: &Options,
    ) -> Result<()> {
        let Some(head) = self.heads.get_for_update(transaction, &head_key(name))? else { return Ok(()) };
        self.heads.put(transaction, &head_key(name), &IndexHead { options: options.clone(), ..head })
    }

    /// Removes an index and its log.
    pub(crate) fn drop(&self, transaction: &mut Transaction, name: &TableName) -> Result<()> {
        let Some(head) = self.heads.get_for_update(transaction, &head_key(name))? else { return Ok(()) };
        (0..=head.newest.0)
            .for_each(|entry_id| self.log.delete(transaction, &IndexLogKey { index_id: head.id, entry_id }));
        self.heads.delete(transaction, &head_key(name));
        Ok(())
    }
}
