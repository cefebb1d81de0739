//! Starts and stops the stored flows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::{join_all, select_all};
use tidegate_actors::metrics::FLOW_UP;
use tidegate_actors::runtime::{FlowHandle, FlowSpec, FlowState, Journal};
use tidegate_actors::side_input::SideInputSpec;

use super::observe::Observed;
use super::{Access, Engine, settings};
use crate::catalog::{FlowInfo, LOCAL_NODE, TableInfo, TableKind};
use crate::connector::scan::Progress;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Links, Sink, StreamPlan, Surroundings, Until};

/// The restarts after which a flow that is meant to end gives up. One that follows its input never does, nor one in a long-lived engine.
const MAX_BOUNDED_RESTARTS: u32 = 4;

/// A flow that was started.
#[derive(Clone)]
pub(super) struct Running {
    pub(super) id: u32,
    pub(super) name: String,
    pub(super) handle: FlowHandle,
    pub(super) plan: Arc<StreamPlan>,
    pub(super) progress: Arc<Progress>,
    pub(super) observed: Arc<Observed>,
    /// Whether it waits for more input once it has caught up.
    pub(super) follows: bool,
}

impl Running {
    pub(super) fn explain_failure(&self, error: impl Into<Error>) -> Error {
        error.into().about(format_args!("flow `{}`", self.name))
    }
}

/// A flow that is about to start.
pub(super) struct Launch {
    /// The owner of its state.
    pub(super) id: u32,
    pub(super) name: String,
    pub(super) observed: Arc<Observed>,
    pub(super) plan: Arc<StreamPlan>,
    pub(super) side_inputs: Vec<SideInputSpec>,
    pub(super) sink: Sink,
    pub(super) max_rejected_rows: usize,
    pub(super) partition: Option<(Arc<dyn Journal>, Arc<dyn Links>)>,
}

/// A stored flow in this engine, or why it could not start.
pub(super) type Slot = Result<Running>;

/// A slot's flow, or why it could not start or has failed for good.
fn unless_failed(slot: &Slot) -> Result<&Running> {
    let running = slot.as_ref().map_err(Error::clone)?;
    match running.handle.status().state {
        FlowState::Failed(error) => Err(running.explain_failure(error)),
        _ => Ok(running),
    }
}

impl Engine {
    pub(super) fn follows(&self, plan: &StreamPlan) -> bool {
        plan.is_unbounded() && self.config.until != Until::CaughtUp
    }

    /// The meters of a flow that writes to `sink`. A query has none.
    pub(super) fn observe(&self, name: &str, plan: &StreamPlan, sink: Option<&TableInfo>) -> Arc<Observed> {
        let operators = sink.map_or_else(Vec::new, |sink| plan.outline(&sink.label()));
        Arc::new(Observed::new(
            operators,
            &self.metrics.labelled("flow", name),
            self.config.workers,
            self.config.clock.now(),
        ))
    }

    /// Starts the actors of a plan, from the last commit of its state.
    pub(super) fn launch(&self, launch: Launch) -> Running {
        let Launch { id, name, observed, plan, side_inputs, sink, max_rejected_rows, partition } = launch;
        let (follows, is_temporary, progress) =
            (self.follows(&plan), id >= crate::catalog::FIRST_TEMPORARY_ID, Arc::<Progress>::default());
        let (journal, links) = partition.unzip();
        let surroundings = Surroundings {
            meters: observed.meters.clone(),
            flow: id,
            sink,
            links,
            until: self.config.until,
            is_temporary,
            base_dir: self.config.base_dir.clone(),
            progress: Arc::clone(&progress),
            instruments: self.config.instruments.clone(),
            custom: self.config.connectors.clone(),
            store: Arc::clone(&self.store),
            indexes: Arc::clone(&self.indexes),
            saved_files: self.folder.saved_path(),
        };
        // A query has handed out rows that a restart would repeat, and a partition must first be restored.
        let restarts = !is_temporary && journal.is_none();
        let persists = self.config.is_long_lived && restarts;
        let max_restarts =
            if restarts { (persists || !follows).then_some(MAX_BOUNDED_RESTARTS) } else { Some(0) };
        let to_build = Arc::clone(&plan);
        let build = Box::new(move |graph: &mut _| to_build.build(graph, &surroundings));
        let handle = self.runtime.start_flow(FlowSpec {
            id,
            name: name.clone(),
            max_restarts,
            persists,
            is_query: is_temporary,
            max_rejected_rows,
            side_inputs,
            journal,
            build,
        });
        Running { id, name, handle, plan, progress, observed, follows }
    }

    fn start(&self, mut flow: FlowInfo, started: &BTreeMap<u32, Slot>) -> Slot {
        if flow.is_stale {
            self.refit(self.plan_stale(flow.clone())?)?;
            flow = self.catalog.flows.get(flow.id)?;
        }
        let (table, plan) = (self.catalog.tables.get(flow.sink)?, Arc::new(self.replan(&flow)?));
        self.remove_unused_state(&flow)?;
        let sink = match (self.drain(&flow, &table)?, table.shared(&self.store)) {
            (Some(drain), _) => Sink::Table(drain.log.clone(), Some(Arc::new(drain))),
            (None, Some(rows)) => Sink::Table(rows, Some(self.tables.channel(table.id))),
            (None, None) => self.connector_sink(&flow, &table)?,
        };
        let side_inputs = self.side_inputs_of(&plan, &flow.label(), started)?;
        let running = self.launch(Launch {
            id: flow.id,
            name: flow.label(),
            observed: self.observe(&flow.label(), &plan, Some(&table)),
            plan,
            side_inputs,
            sink,
            max_rejected_rows: settings::max_rejected_rows(&flow.options)?,
            partition: None,
        });
        // In a test, a flow reads and commits when it is told to.
        for (scan, _) in running
            .plan
            .scans()
            .filter(|(scan, _)| scan.table.keeping.is_some() && self.config.instruments.is_none())
        {
            self.tables.add_reader(scan.table.id, flow.id, running.handle.clone());
            running.handle.nudge(true);
        }
        Ok(running)
    }

    /// Starts a flow unless it was started already, or reads the output of the flow `failed`. Nothing if it has been dropped.
    pub(super) async fn ensure_started(&self, id: u32, failed: Option<&FlowInfo>) -> Option<Slot> {
        let _definitions = self.definitions.read().await;
        let mut flows = self.flows.lock();
        if let Some(Ok(running)) = flows.get(&id) {
            return Some(Ok(running.clone()));
        }
        let flow = self.catalog.flows.find_id(id).transpose()?;
        let slot = flow.and_then(|flow| {
            let (label, slot) = (
                flow.label(),
                match failed {
                    Some(failed) => Err(Error::new(
                        ErrorKind::Unavailable,
                        format!(
                            "not started, since it reads the output of flow `{}`, which failed",
                            failed.label()
                        ),
                    )),
                    None => self.start(flow, &flows),
                },
            );
            self.metrics.labelled("flow", &label).gauge(FLOW_UP).set(f64::from(slot.is_ok()));
            slot.map_err(|error| error.about(format_args!("flow `{label}`")))
        });
        flows.insert(id, slot.clone());
        Some(slot)
    }

    /// Starts every flow of this node at once, and returns their handles or why they could not start.
    pub(crate) async fn start_flows(&self) -> Result<Vec<Result<FlowHandle>>> {
        let mut started = Vec::new();
        self.watch()?;
        let (old, new): (Vec<_>, _) =
            self.runnable()?.into_iter().partition(|flow| self.flows.lock().contains_key(&flow.id));
        for flow in old.into_iter().chain(self.in_order(new)?) {
            started.extend(self.ensure_started(flow.id, None).await.map(|slot| Ok(slot?.handle)));
        }
        Ok(started)
    }

    pub(super) fn runnable(&self) -> Result<Vec<FlowInfo>> {
        if self.config.access == Access::Owner && self.cluster().is_none() {
            self.catalog.flows.on_node(LOCAL_NODE)
        } else {
            Ok(Vec::new())
        }
    }

    /// Starts every flow, and waits for none unless it must: a flow must not take files for the end of its input while another writes them.
    pub(crate) async fn resume(&self) -> Result<()> {
        for flow in self.runnable()?.iter().filter(|_| self.config.until == Until::End) {
            let mut writers = self.upstream_of(&flow.sources)?;
            writers.retain(|writer| {
                self.catalog.tables.get(writer.sink).is_ok_and(|sink| sink.kind == TableKind::Connector)
            });
            if !writers.is_empty() {
                return self.settle().await.map(drop);
            }
        }
        self.start_flows().await.map(drop)
    }

    /// Fails if a flow that `tables` depend on has failed for good. Else returns the running ones' handles.
    pub(crate) fn check_upstream(&self, tables: &[u32]) -> Result<Vec<FlowHandle>> {
        let upstream = self.all_upstream_of(tables)?;
        for table in tables.iter().chain(upstream.iter().flat_map(|flow| &flow.sources)) {
            self.check_replayed(*table)?;
        }
        let flows = self.flows.lock();
        let slots = upstream.iter().filter_map(|flow| flows.get(&flow.id));
        slots.map(|slot| Ok(unless_failed(slot)?.handle.clone())).collect()
    }

    /// Why each flow that has failed for good did.
    pub(crate) fn failures(&self) -> BTreeSet<String> {
        self.flows.lock().values().filter_map(|slot| Some(unless_failed(slot).err()?.to_string())).collect()
    }

    /// Whether some changes to a view come out only at a barrier, or wait for another flow's commit.
    pub(crate) fn waits_for_barriers(&self, view: u32) -> Result<bool> {
        let upstream = self.all_upstream_of(&[view])?;
        let [flow] = &upstream[..] else { return Ok(true) };
        Ok(self.running().iter().all(|running| running.id != flow.id || running.plan.waits_for_barriers()))
    }

    /// The flows, or in a cluster the partitions.
    pub(super) fn running(&self) -> Vec<Running> {
        self.running_by_flow().concat()
    }

    /// For each flow that runs, itself or its partitions.
    pub(super) fn running_by_flow(&self) -> Vec<Vec<Running>> {
        let whole = Vec::from_iter(self.flows.lock().values().flatten().map(|flow| vec![flow.clone()]));
        [whole, self.running_partitions()].concat()
    }

    /// Waits until a flow fails for good. Returns at once, with nothing, if no flow follows its input.
    pub(crate) async fn follow(&self) -> Result<()> {
        let running = self.running();
        if !running.iter().any(|flow| flow.follows) {
            return Ok(());
        }
        let (error, index, _) = select_all(running.iter().map(|flow| Box::pin(flow.handle.failure()))).await;
        Err(running[index].explain_failure(error))
    }

    /// Before closing: undoes the actions on indexes that run, and commits and shows what the flows have read so far.
    /// Returns the error of each that could not.
    pub(crate) async fn checkpoint(&self) -> Vec<Error> {
        self.indexes.close();
        let commits = self.running().into_iter().chain(self.running_mirrors()).map(|flow| async move {
            flow.handle.last_commit().await.err().map(|error| flow.explain_failure(error))
        });
        let logged = self.logged_tables();
        let ship = move || {
            Vec::from_iter(logged.iter().filter_map(|table| table.ship_at_close().err()).map(Error::from))
        };
        let unshipped = if self.tables.logged.lock().is_empty() {
            Ok(Vec::new())
        } else {
            tokio::task::spawn_blocking(ship).await
        };
        let refusals: Vec<_> =
            self.flows.lock().values().filter_map(|slot| slot.as_ref().err().cloned()).collect();
        let failures = join_all(commits).await;
        // No sooner, since a flow may have to load a side input on its way to the barrier.
        self.side_inputs.close();
        failures.into_iter().flatten().chain(refusals).chain(unshipped.into_iter().flatten()).collect()
    }

    /// Stops a flow at its last commit. The next [`Self::settle`] starts it again, as it is then defined.
    /// In a cluster, each node does both once it sees the change in the catalog.
    pub(super) async fn stop_flow(&self, id: u32) {
        if self.cluster().is_some() {
            return;
        }
        let slot = self.flows.lock().remove(&id);
        self.tables.remove_reader(id);
        if let Some(Ok(running)) = slot {
            running.handle.stop().await;
            self.past.lock().remember(&running);
        }
        if let Ok(flow) = self.catalog.flows.get(id) {
            self.registry.remove("flow", &flow.label());
        }
    }
}
