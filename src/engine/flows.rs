//! Starts, waits for and stops the stored flows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::future::{join_all, select_all};
use tidegate_actors::catch_panic;
use tidegate_actors::message::Epoch;
use tidegate_actors::metrics::FLOW_UP;
use tidegate_actors::operator::Audience;
use tidegate_actors::runtime::{FlowHandle, FlowSpec, FlowState, Journal};
use tidegate_actors::side_input::SideInputSpec;
use tidegate_actors::state::StateTableId;

use super::drain::Drain;
use super::observe::Observed;
use super::{Access, Engine, settings};
use crate::catalog::{FlowInfo, LOCAL_NODE, TableInfo, TableKind};
use crate::connector::scan::Progress;
use crate::connector::{Connector, FileSinkFolder, Kind};
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Links, SINK_STATE, Sink, StreamPlan, Surroundings, Until};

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

    fn connector_sink(&self, flow: &FlowInfo, table: &TableInfo) -> Result<Sink> {
        let (connector, is_test) = (Connector::of(table)?, self.config.instruments.is_some());
        if !is_test || connector.remote().is_none() {
            connector.check_variables().and(connector.check_paths(&self.config.base_dir))?;
        }
        if let Some(folder) = self.sink_folder(flow, table)? {
            // Should this fail, the flow tries again and says why.
            drop(folder.create());
            self.folder.claim_sink(&folder.lock_path())?;
            folder.check_is_not_ahead()?;
        }
        Ok(match connector.remote().filter(|_| !is_test) {
            Some(remote) => {
                let outbox = self.outbox(flow, table, remote)?;
                Sink::Remote(Arc::clone(remote), outbox.log.clone(), Arc::new(outbox))
            }
            None => Sink::Connector { connector: Box::new(connector), token: flow.token.clone() },
        })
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
    async fn ensure_started(&self, id: u32, failed: Option<&FlowInfo>) -> Option<Slot> {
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

    /// Puts each of `flows` after those whose output it reads.
    pub(super) fn in_order(&self, flows: Vec<FlowInfo>) -> Result<Vec<FlowInfo>> {
        let depth = |flow: FlowInfo| Ok((self.all_upstream_of(&flow.sources)?.len(), flow));
        let mut flows = flows.into_iter().map(depth).collect::<Result<Vec<_>>>()?;
        flows.sort_by_key(|(depth, _)| *depth);
        Ok(flows.into_iter().map(|(_, flow)| flow).collect())
    }

    fn runnable(&self) -> Result<Vec<FlowInfo>> {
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

    /// Runs every flow of this node until it has committed and shown what its input holds now.
    /// Returns the errors of those that failed, by id.
    pub(crate) async fn settle(&self) -> Result<BTreeMap<u32, Error>> {
        self.watch()?;
        let failures = self.settle_flows(self.runnable()?, true).await?;
        self.upkeep().map(|()| failures)
    }

    /// Settles the flows that `tables` depend on, and fails if one does.
    pub(super) async fn settle_upstream(&self, tables: &BTreeSet<u32>) -> Result<()> {
        let flows = self.all_upstream_of(&tables.iter().copied().collect::<Vec<_>>())?;
        self.settle_flows(flows, false).await?.into_values().next().map_or(Ok(()), Err)
    }

    /// Waits until `tables` hold the results of the writes up to `epoch`.
    pub(super) async fn catch_up_with(&self, epoch: Epoch, tables: &BTreeSet<u32>) -> Result<()> {
        let channels: Vec<_> = tables.iter().map(|&table| self.tables.channel(table)).collect();
        if channels.iter().any(|channel| channel.fresh_through.load(SeqCst) < epoch.0) {
            let written = self.tables.written();
            self.settle_upstream(tables).await?;
            channels.iter().for_each(|channel| _ = channel.fresh_through.fetch_max(written.0, SeqCst));
        }
        Ok(())
    }

    /// A flow that reads another's output goes after it. With `flush`, sinks show all they have.
    async fn settle_flows(&self, flows: Vec<FlowInfo>, flush: bool) -> Result<BTreeMap<u32, Error>> {
        // The partitions of a cluster share no moment at which all have caught up.
        let flows = flows.into_iter().filter(|_| self.cluster().is_none());
        let flows = flows.map(|flow| Ok((self.upstream_of(&flow.sources)?, flow)));
        let (mut waiting, mut failures) = (flows.collect::<Result<Vec<_>>>()?, BTreeMap::new());
        while !waiting.is_empty() {
            let unsettled: Vec<_> = waiting.iter().map(|(_, flow)| flow.id).collect();
            let ready: Vec<_> = waiting
                .extract_if(.., |(upstream, _)| upstream.iter().all(|flow| !unsettled.contains(&flow.id)))
                .collect();
            if ready.is_empty() {
                let names: Vec<_> = waiting.iter().map(|(_, flow)| format!("`{}`", flow.label())).collect();
                return Err(Error::invalid(format!(
                    "among the flows {}, some would read their own output; change a table's 'path'",
                    names.join(", ")
                )));
            }
            self.refresh_side_inputs(ready.iter().flat_map(|(_, flow)| flow.sources.clone()).collect())
                .await?;
            let mut waits = Vec::new();
            for (upstream, flow) in &ready {
                let writes_files =
                    self.catalog.tables.get(flow.sink).is_ok_and(|sink| sink.kind == TableKind::Connector);
                waits.push(self.settle_flow(
                    flow.id,
                    upstream.iter().find(|flow| failures.contains_key(&flow.id)),
                    flush || writes_files,
                ));
            }
            let outcomes = join_all(waits).await;
            failures.extend(
                ready.iter().zip(outcomes).filter_map(|((_, flow), outcome)| Some((flow.id, outcome.err()?))),
            );
        }
        Ok(failures)
    }

    async fn settle_flow(&self, id: u32, failed: Option<&FlowInfo>, flush: bool) -> Result<()> {
        while let Some(running) = self.ensure_started(id, failed).await.transpose()? {
            match running.handle.catch_up(flush).await {
                // A statement has stopped it meanwhile, to change it.
                Err(tidegate_actors::Error::Stopped)
                    if !self.flows.lock().get(&id).is_some_and(|slot| {
                        slot.as_ref().is_ok_and(|now| Arc::ptr_eq(&now.plan, &running.plan))
                    }) => {}
                outcome => return outcome.map(drop).map_err(|error| running.explain_failure(error)),
            }
        }
        Ok(())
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
        self.side_inputs.close();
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
        join_all(commits)
            .await
            .into_iter()
            .flatten()
            .chain(refusals)
            .chain(unshipped.into_iter().flatten())
            .collect()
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

    /// A flow's part of its sink's folder, if it has one that this engine may touch.
    pub(super) fn sink_folder(&self, flow: &FlowInfo, sink: &TableInfo) -> Result<Option<FileSinkFolder>> {
        if sink.kind != TableKind::Connector || self.config.access != Access::Owner {
            return Ok(None);
        }
        let connector = Connector::of(sink)?;
        let is_allowed = connector.check_paths(&self.config.base_dir).is_ok();
        let (Kind::Filesystem(options), true) = (connector.kind, is_allowed) else { return Ok(None) };
        Ok(Some(FileSinkFolder::new(
            &self.config.base_dir,
            &options,
            &flow.token,
            &self.store,
            StateTableId { owner: flow.id, number: SINK_STATE },
            self.folder.saved_path(),
        )))
    }

    /// Shows what a stopped flow has committed to its sink, before it leaves that for good.
    pub(super) fn release_sink(&self, flow: &FlowInfo) -> Result<()> {
        let sink = self.catalog.tables.get(flow.sink)?;
        let drain = |drain: Drain| catch_panic(|| drain.on_commit(Epoch(u64::MAX), true));
        if let Err(error) = self
            .drain(flow, &sink)
            .and_then(|own| Ok(own.map_or(Ok(()), drain)?))
            .and_then(|()| self.release_outbox(flow, &sink))
        {
            tracing::warn!(
                "flow `{}` may have committed rows that `{}` did not get: {error}",
                flow.label(),
                sink.label()
            );
        }
        let Some(folder) = self.sink_folder(flow, &sink)? else { return Ok(()) };
        self.folder.claim_sink(&folder.lock_path())?;
        let recovered = if folder.exists() { folder.recover() } else { Ok(()) };
        self.folder.release_sink(&folder.lock_path());
        match recovered {
            // Files that are lost must not stand in the way of starting afresh.
            Err(tidegate_actors::Error::Input(lost)) => {
                tracing::warn!("{lost}");
                Ok(())
            }
            recovered => Ok(recovered?),
        }
    }
}
