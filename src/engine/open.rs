//! Opens an engine on its state folder.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tables::Tables;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::Epochs;
use tidegate_actors::metrics::{Metrics, Registry};
use tidegate_actors::runtime::{Ledger, Runtime, RuntimeConfig};
use tidegate_actors::state::Store;

use super::config::{Access, Config};
use super::folder::{StateFolder, last_base_dir};
use super::sinks::check_sinks_stay;
use super::{Engine, container, membership, query, system, tables, wal};
use crate::catalog::{Catalog, FIRST_TEMPORARY_ID, KeyValue, LOCAL_NODE, RocksDbKeyValue, Transaction};
use crate::error::{Error, Result, refuse};
use crate::index::{IndexSetup, Indexes, Resources, Schedule};
use crate::side_input::SideInputs;
use crate::sql::Planner;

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
        folder.mark_created()?;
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
            check_sinks_stay(&catalog, &last_base_dir(folder.path())?, &config.base_dir)?;
        }
        folder.note_base_dir(&config.base_dir)?;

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
