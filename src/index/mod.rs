//! Indexes over file tables. The life cycle and the hybrid scan are Microsoft Hyperspace's ideas.
//!
//! The catalog holds each index's log, and the state folder its files. An [`Action`] changes both.
//! A reader holds an [`IndexVersion`], which keeps a vacuum from its files.

mod action;
mod copies;
mod definition;
mod layout;
mod pages;
mod predicate;
mod query;
mod read;
mod scan;
mod schedule;
mod sort;
mod sweep;
mod version;
mod work;
mod write;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

pub(crate) use action::{Action, Control, Refresh};
pub(crate) use copies::Home;
pub(crate) use definition::IndexOptions;
pub(crate) use layout::Layout;
use parking_lot::{Condvar, Mutex};
pub(crate) use predicate::{Predicate, Values};
pub(crate) use query::IndexQuery;
pub(crate) use read::{Buckets, Hit, Probe, Request};
pub(crate) use scan::IndexScan;
pub(crate) use schedule::Schedule;
pub(crate) use sweep::{Mark, needed_files};
use tidegate_actors::clock::Clock;
use tidegate_actors::metrics::{INDEX_PAGES_READ, INDEX_ROWS_MASKED, Metrics};
use tidegate_actors::state::Store;
pub(crate) use version::{Difference, IndexVersion, without};
pub(crate) use write::{Output, Resources};

use crate::catalog::{Catalog, IndexContent, IndexDefinition, IndexHead, TableInfo, TableName};
use crate::error::Result;

/// What an engine gives its indexes.
pub(crate) struct IndexSetup {
    pub(crate) catalog: Arc<Catalog>,
    /// Holds the checkpoints that pin versions.
    pub(crate) store: Arc<Store>,
    /// Has a folder for each index.
    pub(crate) root: PathBuf,
    /// In a cluster: this node, and the folder in object storage that has every index.
    pub(crate) shared: Option<(u32, PathBuf)>,
    /// Where the paths of tables start.
    pub(crate) base_dir: crate::connector::BaseDir,
    pub(crate) resources: Resources,
    /// In a dry run, actions only write their entries.
    pub(crate) touches_files: bool,
    pub(crate) clock: Clock,
    pub(crate) metrics: Metrics,
}

/// How far an action has come.
pub(crate) struct ActionProgress {
    pub(crate) index: TableName,
    pub(crate) action: String,
    /// From 0 to 1.
    pub(crate) done: f64,
}

/// The indexes of an engine.
pub(crate) struct Indexes {
    pub(crate) setup: IndexSetup,
    /// By the ids of an index and an entry. A head is read under this lock, so a vacuum misses no reader.
    pins: Mutex<HashMap<(u32, u32), Weak<IndexVersion>>>,
    running: Mutex<BTreeMap<TableName, action::Running>>,
    /// Tells of the end of an action.
    ended: Condvar,
    is_closed: AtomicBool,
}

impl Indexes {
    pub(crate) fn new(setup: IndexSetup) -> Self {
        Self {
            setup,
            pins: Mutex::default(),
            running: Mutex::default(),
            ended: Condvar::new(),
            is_closed: false.into(),
        }
    }

    fn folder(&self, index_id: u32) -> PathBuf {
        self.setup.root.join(index_id.to_string())
    }

    fn metrics(&self, head: &IndexHead) -> Metrics {
        self.setup.metrics.labelled("index", &head.label())
    }

    /// The indexes of a table, in any state.
    pub(crate) fn of_table(&self, table_id: u32) -> Result<Vec<IndexHead>> {
        Ok(self.setup.catalog.indexes.all()?.into_iter().filter(|head| head.table_id == table_id).collect())
    }

    /// The last stable version of each active index that was built for `table` as it is now defined.
    pub(crate) fn readable(&self, table: &TableInfo) -> Result<Vec<Arc<IndexVersion>>> {
        let mut pins = self.pins.lock();
        let mut versions = Vec::new();
        for head in self.of_table(table.id)? {
            if let Some(entry_id) = head.readable() {
                versions.extend(self.pin(&mut pins, &head, entry_id, table)?);
            }
        }
        Ok(versions)
    }

    /// The version that a checkpoint names, unless its index has gone.
    pub(crate) fn checkpointed(&self, table: &TableInfo, name: &[u8]) -> Result<Option<Arc<IndexVersion>>> {
        // In a cluster no checkpoint keeps a vacuum from a version's files.
        let ids = IndexVersion::parse_name(name).filter(|_| self.setup.shared.is_none());
        let Some((index_id, entry_id)) = ids else { return Ok(None) };
        let mut pins = self.pins.lock();
        match self.of_table(table.id)?.iter().find(|head| head.id == index_id && head.exists()) {
            Some(head) => self.pin(&mut pins, head, entry_id, table),
            None => Ok(None),
        }
    }

    fn pin(
        &self,
        pins: &mut HashMap<(u32, u32), Weak<IndexVersion>>,
        head: &IndexHead,
        entry_id: u32,
        table: &TableInfo,
    ) -> Result<Option<Arc<IndexVersion>>> {
        let reading = definition::reading(table);
        if let Some(version) = pins.get(&(head.id, entry_id)).and_then(Weak::upgrade) {
            return Ok((version.content.reading == reading).then_some(version));
        }
        let entry = self.setup.catalog.indexes.entry(head.id, entry_id)?;
        if entry.content.reading != reading {
            return Ok(None);
        }
        let version = Arc::new(self.version(head, entry_id, &entry.definition, entry.content, table)?);
        pins.retain(|_, pin| pin.strong_count() > 0);
        pins.insert((head.id, entry_id), Arc::downgrade(&version));
        Ok(Some(version))
    }

    /// Whether its table has been given another path or format since the index was built.
    pub(crate) fn is_for_other_files(&self, head: &IndexHead, table: &TableInfo) -> Result<bool> {
        let entry = head.readable().map(|entry_id| self.entry(head, entry_id)).transpose()?;
        Ok(entry.is_some_and(|entry| entry.content.reading != definition::reading(table)))
    }

    fn version(
        &self,
        head: &IndexHead,
        entry_id: u32,
        definition: &IndexDefinition,
        content: IndexContent,
        table: &TableInfo,
    ) -> Result<IndexVersion> {
        let (columns, layout) = definition.layout(table)?;
        let (label, metrics) = (head.label(), self.metrics(head));
        let counters = [INDEX_PAGES_READ, INDEX_ROWS_MASKED].map(|metric| metrics.counter(metric));
        let remedy = format!("rebuild it with REFRESH INDEX {label} FULL");
        Ok(IndexVersion {
            buckets: Buckets::new(layout, self.home(head), &content.files, remedy, counters),
            ids: (head.id, entry_id),
            label,
            columns,
            indexed: definition.indexed.len(),
            content,
        })
    }
}
