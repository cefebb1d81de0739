//! The engine: one state folder, its catalog, and the flows that run on it.
//!
//! A [`Session`] runs statements. Defining a flow only stores it; flows start when a statement reads
//! results or the script ends, so every definition of a script is checked before a row is read.

mod create;
mod define;
mod flows;
mod folder;
mod inspect;
mod query;
mod remove;
mod session;
mod settings;
mod show;
mod system;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use inspect::FlowReport;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;
pub(crate) use query::Answer;
pub(crate) use session::Session;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::metrics::Metrics;
use tidegate_actors::runtime::{CommitHook, Runtime, RuntimeConfig};
use tidegate_actors::state::{Store, VirtualNode};

use self::folder::StateFolder;
use crate::catalog::{Catalog, KeyValue, LOCAL_NODE, RocksDbKeyValue, Transaction};
use crate::connector::manual::Instruments;
use crate::error::{Error, Result, refuse};
use crate::plan::Until;
use crate::sql::Planner;

/// The stack of a thread that plans statements. Planning recurses as deep as a statement is nested.
pub(crate) const PLANNING_STACK_BYTES: usize = 256 << 20;

const MIN_MEMORY_BYTES: usize = 16 << 20;
const MAX_BATCH_ROWS: usize = 1 << 20;
const LATENCY_BUCKETS_SECONDS: [f64; 12] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];

/// How an engine runs.
#[derive(Clone)]
pub(crate) struct Config {
    /// Without one the state is temporary.
    pub(crate) state_dir: Option<PathBuf>,
    /// Where relative paths start. It is absolute.
    pub(crate) base_dir: PathBuf,
    pub(crate) workers: usize,
    pub(crate) memory_bytes: usize,
    pub(crate) batch_rows: usize,
    /// Without one, barriers come on request and under memory pressure only.
    pub(crate) checkpoint_interval: Option<Duration>,
    pub(crate) until: Until,
    /// Statements change a temporary copy of the catalog, and touch nothing else.
    pub(crate) dry_run: bool,
    pub(crate) instruments: Option<Arc<Instruments>>,
    pub(crate) commit_hook: Option<CommitHook>,
}

impl Config {
    pub(crate) fn new(base_dir: PathBuf) -> Self {
        Self {
            state_dir: None,
            base_dir,
            workers: std::thread::available_parallelism()
                .map_or(1, usize::from)
                .min(VirtualNode::COUNT.into()),
            memory_bytes: 1 << 30,
            batch_rows: 4096,
            checkpoint_interval: Some(Duration::from_secs(1)),
            until: Until::Stopped,
            dry_run: false,
            instruments: None,
            commit_hook: None,
        }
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
    runtime: Runtime,
    flows: Mutex<BTreeMap<u32, flows::Slot>>,
    past: Mutex<inspect::Past>,
    queries: query::Queries,
    catalog: Catalog,
    planner: Planner,
    store: Arc<Store>,
    prometheus: PrometheusHandle,
    config: Config,
    _folder: StateFolder,
}

impl Engine {
    /// Opens or creates the state. No flow runs yet.
    pub(crate) fn open(config: Config) -> Result<Arc<Self>> {
        config.check()?;
        let memory = MemoryBudget::new(config.memory_bytes);
        let lasting = config.state_dir.as_deref().filter(|_| !config.dry_run);
        let folder = lasting.map_or_else(StateFolder::temporary, StateFolder::claim)?;
        let store = Arc::new(Store::open(&folder.store_path(), memory.share_bytes(), lasting.is_some())?);
        folder.mark_created()?;
        let kv = Arc::new(RocksDbKeyValue::new(Arc::clone(&store)));
        if let Some(original) = config.state_dir.as_deref().filter(|_| config.dry_run) {
            copy_catalog(original, &*kv)?;
        }
        let catalog = Catalog::open(kv)?;
        remove_orphans(&catalog, &store)?;

        let recorder = PrometheusBuilder::new()
            .set_buckets(&LATENCY_BUCKETS_SECONDS)
            .map_err(Error::internal)?
            .build_recorder();
        let prometheus = recorder.handle();
        let planner = Planner::new(system::schemas(), memory.share_bytes())?;
        let runtime = Runtime::start(RuntimeConfig {
            store: Arc::clone(&store),
            memory,
            metrics: Metrics::new(Arc::new(recorder)),
            workers: config.workers,
            batch_rows: config.batch_rows,
            checkpoint_interval: config.checkpoint_interval,
            commit_hook: config.commit_hook.clone(),
        })?;
        Ok(Arc::new(Self {
            runtime,
            flows: Mutex::default(),
            past: Mutex::default(),
            queries: Default::default(),
            catalog,
            planner,
            store,
            prometheus,
            config,
            _folder: folder,
        }))
    }

    /// The metrics, in Prometheus's text format.
    pub(crate) fn render_metrics(&self) -> String {
        self.prometheus.render()
    }

    /// Folds waiting samples into their histograms. Unless metrics are rendered, call it now and then.
    pub(crate) fn fold_metrics(&self) {
        self.prometheus.run_upkeep();
    }
}

/// Copies the last committed catalog of a state folder, which another process may own.
fn copy_catalog(state_dir: &Path, to: &dyn KeyValue) -> Result<()> {
    let Some(path) = StateFolder::existing_store(state_dir)? else { return Ok(()) };
    let entries = RocksDbKeyValue::new(Arc::new(Store::open_read_only(&path)?)).list("")?;
    let changes = entries.into_iter().map(|(key, value)| (key, Some(value))).collect();
    to.transact(&Transaction { changes, ..Default::default() }).map(drop)
}

/// Removes the state that a crash left of a query, or of a flow or view in the middle of its `DROP`.
fn remove_orphans(catalog: &Catalog, store: &Store) -> Result<()> {
    let tables = catalog.tables.on_node(LOCAL_NODE)?.into_iter().map(|table| table.table_id);
    let known: HashSet<_> =
        tables.chain(catalog.flows.on_node(LOCAL_NODE)?.iter().map(|flow| flow.id)).collect();
    Ok(store
        .owners()?
        .into_iter()
        .filter(|owner| !known.contains(owner))
        .try_for_each(|owner| store.remove_owner(owner))?)
}
