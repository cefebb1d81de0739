//! Makes the catalog say what the group has decided, and this node run what the catalog says.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tidegate_actors::catch_panic;
use tidegate_actors::metrics::CLUSTER_FENCINGS;

use super::group::Group;
use super::partition::Partition;
use super::restore::stored_position;
use super::{Complaint, Context};
use crate::catalog::{FlowInfo, NodeInfo};
use crate::engine::Blueprint;
use crate::error::{Error, Result};

/// How soon it hears of another node's change.
const TICK: Duration = Duration::from_millis(200);
/// The time between two attempts to plan a flow, and between two looks for state that is of no use.
const SELDOM: Duration = Duration::from_secs(10);

/// A flow of the catalog, as it was defined when this node last looked.
struct Known {
    label: String,
    /// Those of the flow and of its tables.
    versions: Vec<u64>,
    /// Present while it has partitions here.
    blueprint: Option<Arc<Blueprint>>,
    failed_at: Option<Instant>,
    complaint: Complaint,
}

pub(super) struct Steward {
    context: Arc<Context>,
    group: Group,
    own: NodeInfo,
    flows: BTreeMap<u32, Known>,
    /// By a flow's id and a partition. One that is told to stop stays until it has.
    partitions: BTreeMap<(u32, u32), Partition>,
    /// The version of the catalog that it has fully acted on, and when that was.
    settled: Option<(u64, Instant)>,
    complaints: [Complaint; 2],
}

impl Steward {
    pub(super) fn new(context: Arc<Context>, group: Group, own: NodeInfo) -> Self {
        context.engine.metrics.counter(CLUSTER_FENCINGS).increment(0);
        let (flows, partitions, complaints) = Default::default();
        Self { context, group, own, flows, partitions, settled: None, complaints }
    }

    /// Runs until the node stops, or is no member any more.
    pub(super) fn run(mut self) -> Result<()> {
        let outcome = catch_panic(|| {
            while !self.context.is_stopping.load(SeqCst) {
                let given = self.group.poll(TICK)?;
                self.context.is_leader.store(given.contains(&0), SeqCst);
                let claimed = self.claim(&given);
                self.complaints[0]
                    .about("the catalog is not up to date, so no partition starts or moves", claimed);
                let followed = self.follow_catalog();
                self.complaints[1].about("the node could not follow the catalog, and tries again", followed);
            }
            Ok(())
        });
        self.partitions.values().for_each(Partition::stop);
        std::mem::take(&mut self.partitions).into_values().for_each(Partition::join);
        self.context.engine.retain_partitions(|_, _| false);
        Ok(outcome?)
    }

    /// Enters this node in the catalog, with the partitions that it was `given`.
    fn claim(&self, given: &[u32]) -> Result<()> {
        let (catalog, node) = (&self.context.catalog, self.context.engine.node);
        catalog.refresh()?;
        if catalog.nodes.get(node)?.is_none() && self.group.confirms(given) {
            catalog.update(|transaction| catalog.nodes.put(transaction, node, &self.own))?;
        }
        let lacks = |flow: &FlowInfo| {
            given
                .iter()
                .any(|&partition| flow.partitions.get(partition as usize).is_some_and(|&own| own != node))
        };
        for (sink, flow) in catalog.writers()?.iter().filter(|(_, flow)| lacks(flow)) {
            if !self.group.confirms(given) {
                break;
            }
            catalog.update(|transaction| {
                match catalog.flows.assign(transaction, flow.id, given, node)? {
                    Some([before, after]) if sink.keeping.is_some() => {
                        catalog.tables.place(transaction, sink.id, &before.partitions, &after.partitions)
                    }
                    _ => Ok(()),
                }
            })?;
        }
        Ok(())
    }

    fn versions_of(&self, flow: &FlowInfo) -> Result<Vec<u64>> {
        let tables = flow
            .sources
            .iter()
            .chain([&flow.sink])
            .map(|&table| Ok(self.context.catalog.tables.get(table)?.version));
        tables.chain([Ok(flow.version)]).collect()
    }

    fn follow_catalog(&mut self) -> Result<()> {
        let (context, version) = (Arc::clone(&self.context), self.context.catalog.version());
        if self.settled.is_some_and(|(settled, at)| settled == version && at.elapsed() < SELDOM) {
            return Ok(());
        }
        let (engine, catalog) = (&context.engine, &context.catalog);
        let wanted = BTreeSet::from_iter(catalog.flows.partitions_on(engine.node)?);
        let defined =
            catalog.flows.all()?.into_iter().map(|flow| Ok((flow.id, (self.versions_of(&flow)?, flow))));
        let defined = defined.collect::<Result<BTreeMap<_, _>>>()?;
        let is_current = |id: &u32, known: &Known| {
            defined.get(id).is_some_and(|(versions, _)| *versions == known.versions)
        };

        for (key @ (id, _), partition) in &self.partitions {
            if !wanted.contains(key) || !self.flows.get(id).is_some_and(|known| is_current(id, known)) {
                partition.stop();
            }
        }
        self.partitions
            .extract_if(.., |_, partition| partition.has_ended())
            .for_each(|(_, partition)| partition.join());
        engine.retain_partitions(|id, partition| {
            wanted.contains(&(id, partition)) || self.partitions.contains_key(&(id, partition))
        });
        self.flows.retain(|id, known| {
            let of_flow = (*id, 0)..=(*id, u32::MAX);
            let has_left = known.blueprint.is_some() && wanted.range(of_flow.clone()).next().is_none();
            let stays =
                self.partitions.range(of_flow).next().is_some() || (is_current(id, known) && !has_left);
            if !stays {
                engine.forget_series(&known.label);
            }
            stays
        });
        engine.stop_outdated_mirrors();

        for (id, (versions, flow)) in &defined {
            let (label, versions) = (flow.label(), versions.clone());
            let new = || Known {
                label,
                versions,
                blueprint: None,
                failed_at: None,
                complaint: Complaint::default(),
            };
            let known = self.flows.entry(*id).or_insert_with(new);
            let missing = Vec::from_iter(
                wanted.range((*id, 0)..=(*id, u32::MAX)).filter(|key| !self.partitions.contains_key(key)),
            );
            if missing.is_empty() || !is_current(id, known) {
                continue;
            }
            let Some(blueprint) = known.blueprint(&context, flow, &missing) else { continue };
            for &key in missing {
                self.partitions
                    .insert(key, Partition::start(Arc::clone(&context), Arc::clone(&blueprint), key.1)?);
            }
        }
        engine.watch()?;
        if !self.partitions.values().any(Partition::is_stopping) {
            self.remove_useless_state(defined.values().map(|(_, flow)| flow))?;
            self.settled = Some((version, Instant::now()));
        }
        Ok(())
    }

    /// The state of a partition that has moved away is kept for as long as its log reaches back to it.
    fn remove_useless_state<'a>(&self, flows: impl Iterator<Item = &'a FlowInfo>) -> Result<()> {
        let (Context { engine, catalog, info, .. }, mut kept) = (&*self.context, BTreeSet::new());
        for flow in flows {
            for partition in 0..info.partitions {
                let position = stored_position(&engine.store, flow.owner_of(partition))?;
                let snapshot = catalog.topics.snapshot(&info.log_topic(flow.id), flow.id, partition)?;
                if self.partitions.contains_key(&(flow.id, partition))
                    || position.is_some_and(|own| own.reaches(snapshot))
                {
                    kept.insert(flow.owner_of(partition));
                }
            }
        }
        engine.remove_state_but(&kept)
    }
}

impl Known {
    /// Nothing if the flow cannot be planned. Its `missing` partitions are then down.
    fn blueprint(
        &mut self,
        context: &Context,
        flow: &FlowInfo,
        missing: &[&(u32, u32)],
    ) -> Option<Arc<Blueprint>> {
        if self.blueprint.is_none() && self.failed_at.is_none_or(|at| at.elapsed() >= SELDOM) {
            let planned = catch_panic(|| Ok(context.engine.blueprint(flow.clone())))
                .unwrap_or_else(|panic| Err(Error::from(panic)));
            if let Err(error) = &planned {
                self.failed_at = Some(Instant::now());
                missing.iter().for_each(|(_, partition)| {
                    context.engine.partition_failed(flow, *partition, error.clone())
                });
            }
            self.blueprint =
                self.complaint.about(&format!("flow `{}` does not start", self.label), planned).map(Arc::new);
        }
        self.blueprint.clone()
    }
}
