//! The engine: one state folder, its catalog, and the flows that run on it.
//!
//! A [`Session`] runs statements. Defining a flow only stores it; flows start when a statement reads
//! results or the script ends, so every definition of a script is checked before a row is read.

mod backup;
mod config;
mod container;
mod create;
mod define;
mod difference;
mod draft;
mod drain;
mod feed;
mod flows;
mod folder;
mod graph;
mod indexes;
mod inspect;
mod membership;
mod mirror;
mod names;
mod observe;
mod open;
mod outbox;
mod partitions;
#[cfg(feature = "cli")]
mod prepare;
mod query;
mod remove;
mod replace;
mod session;
mod settings;
mod settle;
mod show;
mod side_inputs;
mod sinks;
mod stored;
mod system;
mod tables;
mod upkeep;
mod wal;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tables::Tables;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::metrics::{Metrics, Registry};
use tidegate_actors::runtime::Runtime;
use tidegate_actors::state::Store;

use self::folder::StateFolder;
use crate::catalog::Catalog;
use crate::error::Result;
use crate::index::{Indexes, Schedule};
use crate::side_input::SideInputs;
use crate::sql::Planner;

pub(crate) use backup::{backup, restore};
pub(crate) use config::{Access, Config};
pub(crate) use feed::{COMMIT, Feed};
pub(crate) use inspect::FlowReport;
pub(crate) use membership::{Cluster, Views};
pub(crate) use observe::count;
pub(crate) use partitions::Blueprint;
pub(crate) use query::Answer;
pub(crate) use session::{Choices, Session, guarded};
pub(crate) use stored::StoredTable;
pub(crate) use tables::Channel;
pub(crate) use upkeep::UPKEEP_INTERVAL;
pub(crate) use write::fit;

/// The stack of a thread that plans statements. Planning recurses as deep as a statement is nested.
pub(crate) const PLANNING_STACK_BYTES: usize = 256 << 20;

/// Dropping it stops its flows with no further commit, as a crash would.
pub(crate) struct Engine {
    // Fields drop in order: the threads, then all that hold the store, then its folder.
    watchers: Mutex<side_inputs::Watchers>,
    pub(crate) runtime: Runtime,
    flows: Mutex<BTreeMap<u32, flows::Slot>>,
    /// In a cluster, which runs no flow whole. By the ids of their flows.
    placed: Mutex<BTreeMap<u32, partitions::Placed>>,
    pub(crate) node: u32,
    /// By the ids of their tables.
    mirrors: Mutex<BTreeMap<u32, flows::Running>>,
    past: Mutex<inspect::Past>,
    queries: query::Queries,
    pub(crate) turns: Arc<query::Turns>,
    /// A statement that changes definitions holds it alone, and a flow starts under it.
    definitions: tokio::sync::RwLock<()>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) indexes: Arc<Indexes>,
    schedule: Arc<Schedule>,
    side_inputs: Arc<SideInputs>,
    planner: Planner,
    pub(crate) tables: Tables,
    pub(crate) store: Arc<Store>,
    /// Where the flows of queries keep their state: the same store, unless that is read-only.
    scratch: Arc<Store>,
    /// Empty if the metrics go to the host's recorder.
    registry: Arc<Registry>,
    pub(crate) metrics: Metrics,
    memory: Arc<MemoryBudget>,
    /// When the gauges were last set. It is held while they are.
    sampled: Mutex<Option<Instant>>,
    pub(crate) config: Config,
    folder: StateFolder,
}

impl Engine {
    #[cfg(feature = "cli")]
    pub(crate) fn has_catalog(&self, name: &str) -> Result<bool> {
        self.catalog.tables.has_catalog(name)
    }

    /// Every schema of a catalog, with its tables and views.
    #[cfg(feature = "cli")]
    pub(crate) fn schemas(&self, catalog: &str) -> Result<Vec<(String, Vec<crate::catalog::TableInfo>)>> {
        let tables = &self.catalog.tables;
        tables
            .schemas(catalog)?
            .into_iter()
            .map(|schema| Ok((schema.clone(), tables.list(catalog, &schema)?)))
            .collect()
    }

    /// A number that moves when a definition does.
    pub(crate) fn catalog_version(&self) -> u64 {
        self.catalog.version()
    }

    /// The metrics, in Prometheus's text format.
    pub(crate) fn render_metrics(&self) -> String {
        self.registry.render()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.side_inputs.close();
        self.indexes.close();
    }
}
