//! The partitions of flows that this node of a cluster has. The cluster decides when each starts and stops.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidegate_actors::metrics::{self as names, Metrics};
use tidegate_actors::runtime::{FlowHandle, Journal};
use tidegate_actors::side_input::SideInputSpec;
use tidegate_actors::state::StateTableId;
use tidegate_actors::state::shared::{PinnedTable, SharedTable};

use super::flows::{Launch, Running};
use super::observe::{Observed, Standing};
use super::tables::ENGINE_STATE;
use super::{Engine, settings};
use crate::catalog::{FIRST_TEMPORARY_ID, FlowInfo, TableInfo};
use crate::connector::Connector;
use crate::connector::remote::Remote;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Links, SINK_STATE, Sink, StreamPlan};

/// A flow as all its partitions on this node share it.
pub(crate) struct Blueprint {
    pub(crate) flow: FlowInfo,
    pub(crate) plan: Arc<StreamPlan>,
    /// Its sink, if that is a topic.
    pub(crate) topic: Option<Arc<dyn Remote>>,
    pub(crate) metrics: Metrics,
    sink: TableInfo,
    side_inputs: Vec<SideInputSpec>,
    observed: Arc<Observed>,
}

#[derive(Clone)]
enum Stage {
    Restoring,
    Running(Running),
    Down(Error),
}

impl Stage {
    const NAMES: [&str; 3] = ["restoring", "running", "down"];

    fn name(&self) -> &'static str {
        Self::NAMES[match self {
            Self::Restoring => 0,
            Self::Running(_) => 1,
            Self::Down(_) => 2,
        }]
    }
}

/// What this node has of one flow.
#[derive(Default)]
pub(super) struct Placed {
    partitions: BTreeMap<u32, Stage>,
    restarts: u64,
}

impl Placed {
    fn running(&self) -> impl Iterator<Item = &Running> {
        self.partitions
            .values()
            .filter_map(|stage| if let Stage::Running(running) = stage { Some(running) } else { None })
    }
}

impl Engine {
    fn rows_of_partition(&self, flow: &FlowInfo, view: &TableInfo, partition: u32) -> Option<SharedTable> {
        let id = StateTableId { owner: flow.owner_of(partition), number: SINK_STATE };
        Some(SharedTable { id, ..view.shared(&self.store)? })
    }

    /// Plans a flow. It needs a stack that is deep enough for that.
    pub(crate) fn blueprint(&self, flow: FlowInfo) -> Result<Blueprint> {
        let (sink, plan) = (self.catalog.tables.get(flow.sink)?, Arc::new(self.replan(&flow)?));
        if self.catalog.topics.of_flow(flow.id)?.len() != plan.shuffles() + 1 {
            let why = "its topics do not fit the plan that this build makes of its SQL; use the Tidegate that made it, or DROP the flow";
            return Err(Error::new(ErrorKind::Unreadable, why));
        }
        let (connector, metrics) = (Connector::of(&sink)?, self.metrics.labelled("flow", &flow.label()));
        connector.check_variables()?;
        Ok(Blueprint {
            side_inputs: self.side_inputs_of(&plan, &flow.label(), &BTreeMap::new())?,
            topic: connector.remote().cloned(),
            observed: self.observe(&flow.label(), &plan, Some(&sink)),
            flow,
            plan,
            metrics,
            sink,
        })
    }

    /// Starts the actors of a partition whose state is restored.
    pub(crate) fn launch_partition(
        &self,
        blueprint: &Blueprint,
        journal: Arc<dyn Journal>,
        links: Arc<dyn Links>,
    ) -> Result<FlowHandle> {
        let (Blueprint { flow, sink, .. }, partition) = (blueprint, journal.share().index);
        let sink = match (self.rows_of_partition(flow, sink, partition), &blueprint.topic) {
            (Some(rows), _) => Sink::Table(rows, None),
            (None, Some(remote)) => Sink::Journal(Arc::clone(remote)),
            (None, None) => {
                Sink::Connector { connector: Box::new(Connector::of(sink)?), token: flow.token.clone() }
            }
        };
        let running = self.launch(Launch {
            id: flow.owner_of(partition),
            name: flow.label(),
            observed: Arc::clone(&blueprint.observed),
            plan: Arc::clone(&blueprint.plan),
            side_inputs: blueprint.side_inputs.clone(),
            sink,
            max_rejected_rows: settings::max_rejected_rows(&flow.options)?,
            partition: Some((journal, links)),
        });
        let handle = running.handle.clone();
        self.set_stage(flow.id, partition, Stage::Running(running));
        Ok(handle)
    }

    fn set_stage(&self, flow: u32, partition: u32, stage: Stage) {
        self.placed.lock().entry(flow).or_default().partitions.insert(partition, stage);
    }

    /// Says that a partition's state is about to be restored, and is not to be read.
    pub(crate) fn partition_restores(&self, flow: u32, partition: u32) {
        self.set_stage(flow, partition, Stage::Restoring);
    }

    pub(crate) fn partition_failed(&self, flow: &FlowInfo, partition: u32, error: Error) {
        self.set_stage(flow.id, partition, Stage::Down(error));
        self.placed.lock().entry(flow.id).or_default().restarts += 1;
        self.metrics.labelled("flow", &flow.label()).counter(names::RESTARTS).increment(1);
    }

    /// Forgets the partitions that are not `kept`, which goes by a flow's id and a partition.
    pub(crate) fn retain_partitions(&self, kept: impl Fn(u32, u32) -> bool) {
        self.placed.lock().retain(|&flow, placed| {
            placed.partitions.retain(|&partition, _| kept(flow, partition));
            !placed.partitions.is_empty()
        });
    }

    /// Removes a flow's metrics.
    pub(crate) fn forget_series(&self, label: &str) {
        let _no_sample = self.sampled.lock();
        self.registry.remove("flow", label);
    }

    /// The last commit of a view's partition, if that runs here.
    pub(crate) fn pin_partition(&self, view: &TableInfo, partition: u32) -> Result<Option<PinnedTable>> {
        let writers = self.catalog.writers()?;
        let Some((_, flow)) = writers.iter().find(|(sink, _)| sink.id == view.id) else { return Ok(None) };
        // Under the lock, no restore can begin.
        let placed = self.placed.lock();
        match placed.get(&flow.id).and_then(|placed| placed.partitions.get(&partition)) {
            Some(Stage::Running(_)) => {
                Ok(self.rows_of_partition(flow, view, partition).map(|rows| rows.pin()).transpose()?)
            }
            Some(Stage::Down(error)) if error.kind() != ErrorKind::Unavailable => Err(error.clone()),
            _ => Ok(None),
        }
    }

    /// Those that run, by flow.
    pub(super) fn running_partitions(&self) -> Vec<Vec<Running>> {
        let placed = self.placed.lock();
        placed
            .values()
            .map(|placed| Vec::from_iter(placed.running().cloned()))
            .filter(|own| !own.is_empty())
            .collect()
    }

    pub(super) fn standing_of_partitions(&self, flow: &FlowInfo) -> Standing {
        let placed = self.placed.lock();
        let Some(placed) = placed.get(&flow.id) else {
            return Standing { state: "elsewhere", restarts: 0, error: None, running: Vec::new() };
        };
        let failure = placed.partitions.iter().find_map(|(partition, stage)| match stage {
            Stage::Down(error) => Some((error.kind(), format!("partition {partition}: {error}"))),
            _ => None,
        });
        let running = Vec::from_iter(placed.running().cloned());
        let state = match failure {
            Some((ErrorKind::Unavailable, _)) => "restarting",
            Some(_) => "failed",
            None if running.len() < placed.partitions.len() => "restoring",
            None => "running",
        };
        Standing { state, restarts: placed.restarts, error: failure.map(|(_, why)| why), running }
    }

    /// What a partition does, if it is on this node.
    pub(super) fn stage_of(&self, flow: u32, partition: u32) -> Option<&'static str> {
        self.placed.lock().get(&flow)?.partitions.get(&partition).map(Stage::name)
    }

    pub(super) fn sample_cluster(&self) -> Result<()> {
        self.metrics.gauge(names::CLUSTER_NODE).set(self.node);
        self.metrics.gauge(names::CLUSTER_NODES).set(self.catalog.nodes.all()?.len() as f64);
        for (_, flow) in &*self.catalog.writers()? {
            let (metrics, mut stages) = (self.metrics.labelled("flow", &flow.label()), Vec::new());
            for (partition, &node) in (0u32..).zip(&flow.partitions) {
                metrics
                    .labelled("partition", &partition.to_string())
                    .gauge(names::CLUSTER_ASSIGNMENT)
                    .set(node);
                stages.extend(self.stage_of(flow.id, partition));
            }
            for name in Stage::NAMES {
                let count = stages.iter().filter(|stage| **stage == name).count();
                metrics.labelled("state", name).gauge(names::CLUSTER_PARTITIONS).set(count as f64);
            }
            metrics.gauge(names::FLOW_UP).set(f64::from(!stages.contains(&"down")));
        }
        Ok(())
    }

    /// Stops the mirrors whose tables have changed or gone.
    pub(crate) fn stop_outdated_mirrors(&self) {
        let is_current = |table: &TableInfo| {
            self.catalog.tables.get(table.id).is_ok_and(|now| now.version == table.version)
        };
        for mirror in self.running_mirrors().iter().filter(|mirror| !mirror.plan.tables().all(is_current)) {
            futures::executor::block_on(self.end_mirror(mirror.id));
        }
    }

    /// Removes the state that belongs to no table, and to no partition that is `kept`.
    pub(crate) fn remove_state_but(&self, kept: &BTreeSet<u32>) -> Result<()> {
        for owner in self.store.owners()? {
            let is_engines = owner == ENGINE_STATE.owner || owner >= FIRST_TEMPORARY_ID;
            let is_mirrors =
                self.mirrors.lock().contains_key(&owner) || self.catalog.tables.get(owner).is_ok();
            if !is_engines && !is_mirrors && !kept.contains(&owner) {
                self.store.remove_owner(owner)?;
            }
        }
        Ok(())
    }
}
