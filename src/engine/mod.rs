//! The engine: one state folder, its catalog, and the flows that run on it.
//!
//! A [`Session`] runs statements. Defining a flow only stores it; flows start when a statement reads
//! results or the script ends, so every definition of a script is checked before a row is read.

mod backup;
mod container;
mod create;
mod define;
mod drain;
mod feed;
mod flows;
mod folder;
mod indexes;
mod inspect;
mod membership;
mod mirror;
mod observe;
mod outbox;
mod partitions;
#[cfg(feature = "cli")]
mod prepare;
mod query;
mod remove;
mod replace;
mod session;
mod settings;
mod show;
mod side_inputs;
mod system;
mod tables;
mod upkeep;
mod wal;
mod write;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use backup::{backup, restore};
pub(crate) use feed::{COMMIT, Feed};
pub(crate) use inspect::FlowReport;
pub(crate) use membership::{Cluster, Views};
pub(crate) use observe::{count, describe_rejects};
use parking_lot::Mutex;
pub(crate) use partitions::Blueprint;
pub(crate) use query::Answer;
pub(crate) use session::{Choices, Session, guarded};
use tables::Tables;
pub(crate) use tables::{Channel, StoredTable};
use tidegate_actors::clock::Clock;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::Epochs;
use tidegate_actors::metrics::{Metrics, Registry};
use tidegate_actors::runtime::{CommitHook, Ledger, Runtime, RuntimeConfig};
use tidegate_actors::state::{Store, VirtualNode};
pub(crate) use upkeep::UPKEEP_INTERVAL;
pub(crate) use write::fit;

use self::folder::StateFolder;
use crate::catalog::{Catalog, FIRST_TEMPORARY_ID, KeyValue, LOCAL_NODE, RocksDbKeyValue, Transaction};
use crate::connector::manual::Instruments;
use crate::connector::{BaseDir, CustomConnectors};
use crate::error::{Error, Result, refuse};
use crate::index::{IndexSetup, Indexes, Resources, Schedule};
use crate::plan::Until;
use crate::side_input::SideInputs;
use crate::sql::{Extensions, Planner};

/// The stack of a thread that plans statements. Planning recurses as deep as a statement is nested.
pub(crate) const PLANNING_STACK_BYTES: usize = 256 << 20;

const MIN_MEMORY_BYTES: usize = 16 << 20;
const DEFAULT_MEMORY_BYTES: usize = 1 << 30;
const MAX_BATCH_ROWS: usize = 1 << 20;

/// What an engine may do to its state folder.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Owner,
    /// Statements change a temporary copy of the catalog, and touch nothing else.
    DryRun,
    /// It reads the last commit, which another process may own, and runs no stored flow.
    ReadOnly,
}

/// How an engine runs.
#[derive(Clone)]
pub(crate) struct Config {
    /// Without one the state is temporary.
    pub(crate) state_dir: Option<PathBuf>,
    /// Where relative paths start. It is absolute.
    pub(crate) base_dir: BaseDir,
    pub(crate) workers: usize,
    pub(crate) memory_bytes: usize,
    pub(crate) batch_rows: usize,
    /// Without one, barriers come on request and under memory pressure only.
    pub(crate) checkpoint_interval: Option<Duration>,
    pub(crate) until: Until,
    pub(crate) access: Access,
    /// Whether it runs until it is closed, whatever its input.
    pub(crate) is_long_lived: bool,
    /// Whether every `CREATE` is `CREATE OR REPLACE`.
    pub(crate) replaces_all: bool,
    pub(crate) clock: Clock,
    pub(crate) extensions: Extensions,
    pub(crate) connectors: CustomConnectors,
    /// Where metrics go in place of the engine's own recorder.
    pub(crate) recorder: Option<Arc<dyn metrics::Recorder + Send + Sync>>,
    pub(crate) instruments: Option<Arc<Instruments>>,
    pub(crate) commit_hook: Option<CommitHook>,
    /// With one, the flows run in a simulation.
    pub(crate) seed: Option<u64>,
    pub(crate) cluster: Option<Cluster>,
}

impl Config {
    pub(crate) fn new(base_dir: PathBuf) -> Self {
        Self {
            state_dir: None,
            base_dir: base_dir.into(),
            workers: std::thread::available_parallelism()
                .map_or(1, usize::from)
                .min(VirtualNode::COUNT.into()),
            memory_bytes: container::most_memory_bytes()
                .unwrap_or(usize::MAX)
                .clamp(MIN_MEMORY_BYTES, DEFAULT_MEMORY_BYTES),
            batch_rows: 4096,
            checkpoint_interval: Some(Duration::from_secs(1)),
            until: Until::Stopped,
            access: Access::Owner,
            is_long_lived: false,
            replaces_all: false,
            clock: Clock::default(),
            extensions: Extensions::default(),
            connectors: CustomConnectors::default(),
            recorder: None,
            instruments: None,
            commit_hook: None,
            seed: None,
            cluster: None,
        }
    }

    /// How many threads may scan tables for queries, or compute a server's queries, at once.
    pub(crate) fn query_threads(&self) -> usize {
        self.workers.div_ceil(2)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=VirtualNode::COUNT.into()).contains(&self.workers) {
            refuse!("the number of workers must be from 1 to {}, not {}", VirtualNode::COUNT, self.workers);
        } else if self.memory_bytes < MIN_MEMORY_BYTES {
            refuse!("the memory budget must be at least {}MiB", MIN_MEMORY_BYTES >> 20);
        } else if !(1..=MAX_BATCH_ROWS).contains(&self.batch_rows) {
            refuse!("the rows in a batch must be from 1 to {MAX_BATCH_ROWS}, not {}", self.batch_rows);
        } else if self.checkpoint_interval.is_some_and(|interval| interval < Duration::from_millis(1)) {
            refuse!("the checkpoint interval must be at least 1ms");
        }
        Ok(())
    }
}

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
    /// Opens or creates the state. No flow runs yet.
    pub(crate) fn open(config: Config) -> Result<Arc<Self>> {
        config.check()?;
        if let Some(most) = container::most_memory_bytes().filter(|most| *most < config.memory_bytes) {
            tracing::warn!(
                "the container's limit leaves room for a memory budget of {}MiB, so the system may kill this process",
                most >> 20
            );
        }
        let memory = MemoryBudget::new(config.memory_bytes);
        let lasting = config.state_dir.as_deref().filter(|_| config.access == Access::Owner);
        let folder = lasting.map_or_else(StateFolder::temporary, StateFolder::claim)?;
        let scratch = Arc::new(Store::open(&folder.store_path(), memory.store_bytes(), lasting.is_some())?);
        folder.mark_created(&config.base_dir)?;
        let original = config.state_dir.as_deref().filter(|_| lasting.is_none());
        let store =
            match original.map(|folder| Ok::<_, Error>((folder, open_last_commit(folder)?))).transpose()? {
                Some((folder, None)) if config.access == Access::ReadOnly => {
                    refuse!("{} holds no state; name a state folder", folder.display())
                }
                Some((_, Some(store))) if config.access == Access::ReadOnly => store,
                Some((_, Some(store))) => copy_catalog(store, &scratch).map(|()| Arc::clone(&scratch))?,
                _ => Arc::clone(&scratch),
            };
        let epochs = Epochs::default();
        let (catalog, node) = match &config.cluster {
            Some(cluster) => {
                let node = cluster.node_of(&store)?;
                let mut queries = store.owners()?.into_iter().filter(|&owner| owner >= FIRST_TEMPORARY_ID);
                queries.try_for_each(|owner| store.remove_owner(owner))?;
                (Arc::clone(&cluster.catalog), node)
            }
            None => {
                membership::refuse_if_of_node(&store)?;
                (Arc::new(Catalog::open(Arc::new(RocksDbKeyValue::new(Arc::clone(&store))))?), LOCAL_NODE)
            }
        };
        if config.access == Access::Owner && config.cluster.is_none() {
            remove_orphans(&catalog, &store)?;
            pass_stored_epochs(&catalog, &store, &epochs)?;
        }

        let registry = Arc::new(Registry::default());
        let planner = Planner::new(system::schemas(), memory.share_bytes(), config.extensions.clone())?;
        let metrics = Metrics::new(config.recorder.clone().unwrap_or_else(|| Arc::clone(&registry) as _));
        let indexes = Arc::new(Indexes::new(IndexSetup {
            catalog: Arc::clone(&catalog),
            store: Arc::clone(&store),
            root: folder.indexes_path(original),
            shared: config.cluster.as_ref().map(|cluster| (node, cluster.info.indexes())),
            base_dir: config.base_dir.clone(),
            resources: Resources {
                threads: config.workers,
                memory_bytes: memory.share_bytes() / config.workers,
                syncs: lasting.is_some(),
            },
            touches_files: config.access == Access::Owner,
            clock: config.clock.clone(),
            metrics: metrics.clone(),
        }));
        indexes.remove_orphans()?;
        let side_inputs =
            Arc::new(SideInputs::new(Arc::clone(&indexes), Arc::clone(&memory), folder.clear_spill()?));
        let runtime = Runtime::start(RuntimeConfig {
            store: Arc::clone(&scratch),
            clock: config.clock.clone(),
            epochs: epochs.clone(),
            memory: Arc::clone(&memory),
            metrics: metrics.clone(),
            workers: config.workers,
            batch_rows: config.batch_rows,
            checkpoint_interval: config.checkpoint_interval,
            commit_hook: config.commit_hook.clone(),
            seed: config.seed,
        })?;
        let engine = Arc::new(Self {
            watchers: Mutex::default(),
            runtime,
            schedule: Arc::new(Schedule::new(&indexes)),
            indexes,
            side_inputs,
            flows: Mutex::default(),
            placed: Mutex::default(),
            node,
            mirrors: Mutex::default(),
            past: Mutex::default(),
            queries: Default::default(),
            turns: query::Turns::new(config.query_threads()),
            catalog,
            planner,
            definitions: Default::default(),
            tables: Tables::new(Arc::clone(&store), config.clock.clone(), epochs),
            store,
            scratch,
            registry,
            metrics,
            memory,
            sampled: Mutex::default(),
            config,
            folder,
        });
        engine.sample().and_then(|()| engine.attach_logs()).map(|()| engine)
    }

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

/// The last commit of a state folder, if it has one. Its owner may remove a file while it is opened.
fn open_last_commit(state_dir: &Path) -> Result<Option<Arc<Store>>> {
    let Some(path) = StateFolder::existing_store(state_dir)? else { return Ok(None) };
    let store = (0..5)
        .fold(Store::open_read_only(&path), |opened, _| opened.or_else(|_| Store::open_read_only(&path)))?;
    membership::refuse_if_of_node(&store).map(|()| Some(Arc::new(store)))
}

fn copy_catalog(from: Arc<Store>, to: &Arc<Store>) -> Result<()> {
    let changes =
        RocksDbKeyValue::new(from).list("")?.into_iter().map(|(key, value)| (key, Some(value))).collect();
    RocksDbKeyValue::new(Arc::clone(to)).transact(&Transaction { changes, ..Default::default() }).map(drop)
}

fn pass_stored_epochs(catalog: &Catalog, store: &Arc<Store>, epochs: &Epochs) -> Result<()> {
    epochs.pass(tables::last_removed_epoch(store)?);
    for (_, table) in catalog.topics.all()? {
        epochs.pass(wal::last_queued(store, table)?);
    }
    for flow in catalog.flows.all()? {
        epochs.pass(Ledger::read(store, flow.id)?.epoch);
    }
    for table in catalog.tables.on_node(LOCAL_NODE)? {
        epochs.pass(
            catalog
                .tables
                .get(table.table_id)?
                .shared(store)
                .map(|table| table.head())
                .transpose()?
                .unwrap_or_default(),
        );
    }
    Ok(())
}

/// Removes the state that a crash left of a query, or of a flow or view in the middle of its `DROP`.
fn remove_orphans(catalog: &Catalog, store: &Store) -> Result<()> {
    let tables = catalog.tables.on_node(LOCAL_NODE)?.into_iter().map(|table| table.table_id);
    let known: HashSet<_> = tables
        .chain(catalog.flows.on_node(LOCAL_NODE)?.iter().map(|flow| flow.id))
        .chain([tables::ENGINE_STATE.owner])
        .collect();
    Ok(store
        .owners()?
        .into_iter()
        .filter(|owner| !known.contains(owner))
        .try_for_each(|owner| store.remove_owner(owner))?)
}
