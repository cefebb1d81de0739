//! Flows. One with P partitions and S sources has 2 + P(2 + S) keys.

use std::sync::Arc;

use super::keys::{FlowInfoKey, FlowNameKey, FlowRouteKey, FlownodeFlowKey, TableFlowKey};
use super::manager::KeyManager;
use super::values::{FlowId, FlowRoute, Marker};
use super::{FlowInfo, KeyValue, Transaction};
use crate::error::{Error, ErrorKind, Result, refuse};

/// The key families of flows. Methods that take a [`Transaction`] change nothing until it is applied.
pub(crate) struct FlowMetadataManager {
    infos: KeyManager<FlowInfoKey>,
    names: KeyManager<FlowNameKey>,
    routes: KeyManager<FlowRouteKey>,
    flownodes: KeyManager<FlownodeFlowKey>,
    sources: KeyManager<TableFlowKey>,
}

fn name_key(catalog: &str, name: &str) -> FlowNameKey {
    FlowNameKey { catalog: catalog.to_owned(), flow_name: name.to_lowercase() }
}

/// The keys of each of a flow's partitions.
fn partition_keys(
    flow: &FlowInfo,
) -> impl Iterator<Item = (FlowRouteKey, FlownodeFlowKey, Vec<TableFlowKey>)> {
    let flow_id = flow.id;
    (0..).zip(&flow.partitions).map(move |(partition_id, &flownode_id)| {
        let sources = flow.sources.iter().map(|&table_id| TableFlowKey {
            table_id,
            flownode_id,
            flow_id,
            partition_id,
        });
        (
            FlowRouteKey { flow_id, partition_id },
            FlownodeFlowKey { flownode_id, flow_id, partition_id },
            sources.collect(),
        )
    })
}

impl FlowMetadataManager {
    pub(super) fn new(kv: &Arc<dyn KeyValue>) -> Self {
        Self {
            infos: KeyManager::new(kv),
            names: KeyManager::new(kv),
            routes: KeyManager::new(kv),
            flownodes: KeyManager::new(kv),
            sources: KeyManager::new(kv),
        }
    }

    pub(crate) fn find(&self, catalog: &str, name: &str) -> Result<Option<FlowInfo>> {
        self.names.get(&name_key(catalog, name))?.map(|id| self.get(id.flow_id)).transpose()
    }

    pub(crate) fn find_id(&self, flow_id: u32) -> Result<Option<FlowInfo>> {
        self.infos.get(&FlowInfoKey { flow_id })
    }

    pub(crate) fn get(&self, flow_id: u32) -> Result<FlowInfo> {
        let missing = || {
            Error::new(
                ErrorKind::Unreadable,
                format!("the catalog names flow {flow_id}, and does not hold it"),
            )
        };
        self.find_id(flow_id)?.ok_or_else(missing)
    }

    fn get_each(&self, ids: impl Iterator<Item = u32>) -> Result<Vec<FlowInfo>> {
        ids.collect::<std::collections::BTreeSet<_>>().into_iter().map(|id| self.get(id)).collect()
    }

    /// Every flow, by id.
    pub(crate) fn all(&self) -> Result<Vec<FlowInfo>> {
        Ok(self.infos.list(&[])?.into_iter().map(|(_, flow)| flow).collect())
    }

    /// The flows that have a partition on a node, by id.
    pub(crate) fn on_node(&self, flownode_id: u32) -> Result<Vec<FlowInfo>> {
        self.get_each(self.flownodes.list(&[&flownode_id])?.into_iter().map(|(key, _)| key.flow_id))
    }

    /// The partitions that a node has, each after its flow's id.
    pub(crate) fn partitions_on(&self, flownode_id: u32) -> Result<Vec<(u32, u32)>> {
        Ok(self
            .flownodes
            .list(&[&flownode_id])?
            .into_iter()
            .map(|(key, _)| (key.flow_id, key.partition_id))
            .collect())
    }

    /// The node that has a partition.
    pub(crate) fn route(&self, flow_id: u32, partition_id: u32) -> Result<Option<u32>> {
        Ok(self.routes.get(&FlowRouteKey { flow_id, partition_id })?.map(|route| route.flownode_id))
    }

    /// Gives some of a flow's partitions to a node. That is no change of its definition. Returns it as it was and as it will be.
    pub(crate) fn assign(
        &self,
        transaction: &mut Transaction,
        flow_id: u32,
        partitions: &[u32],
        node: u32,
    ) -> Result<Option<[FlowInfo; 2]>> {
        let key = FlowInfoKey { flow_id };
        let Some(current) = self.infos.get_for_update(transaction, &key)? else { return Ok(None) };
        let mut next = current.clone();
        (0..)
            .zip(&mut next.partitions)
            .filter(|(partition, _)| partitions.contains(partition))
            .for_each(|(_, own)| *own = node);
        self.delete_partitions(transaction, &current);
        self.put_partitions(transaction, &next)?;
        self.infos.put(transaction, &key, &next).map(|()| Some([current, next]))
    }

    /// The flows that read a table, by id.
    pub(crate) fn reading(&self, table_id: u32) -> Result<Vec<FlowInfo>> {
        self.get_each(self.sources.list(&[&table_id])?.into_iter().map(|(key, _)| key.flow_id))
    }

    /// The flows that write a table, by id.
    pub(crate) fn writing(&self, table_id: u32) -> Result<Vec<FlowInfo>> {
        Ok(self.all()?.into_iter().filter(|flow| flow.sink == table_id).collect())
    }

    pub(crate) fn create(&self, transaction: &mut Transaction, flow: &FlowInfo) -> Result<()> {
        self.names.create(transaction, &name_key(&flow.catalog, &flow.name), &FlowId { flow_id: flow.id })?;
        self.infos.create(transaction, &FlowInfoKey { flow_id: flow.id }, flow)?;
        self.put_partitions(transaction, flow)
    }

    /// Replaces `current` with `next`, which may have another name. Of two updates from one version, one wins.
    pub(crate) fn update(
        &self,
        transaction: &mut Transaction,
        current: &FlowInfo,
        next: FlowInfo,
    ) -> Result<()> {
        let key = FlowInfoKey { flow_id: current.id };
        let next = FlowInfo { id: current.id, version: current.version + 1, ..next };
        let stored = self.infos.get_for_update(transaction, &key)?;
        if stored.as_ref() != Some(current) && stored.as_ref() != Some(&next) {
            refuse!("flow `{}` changed meanwhile; look at it and try again", current.label());
        }
        let (old_name, new_name) =
            (name_key(&current.catalog, &current.name), name_key(&next.catalog, &next.name));
        if old_name != new_name {
            self.names.delete(transaction, &old_name);
            self.names.create(transaction, &new_name, &FlowId { flow_id: next.id })?;
        }
        self.delete_partitions(transaction, current);
        self.put_partitions(transaction, &next)?;
        self.infos.put(transaction, &key, &next)
    }

    pub(crate) fn drop(&self, transaction: &mut Transaction, flow_id: u32) -> Result<()> {
        let key = FlowInfoKey { flow_id };
        if let Some(flow) = self.infos.get_for_update(transaction, &key)? {
            self.infos.delete(transaction, &key);
            self.names.delete(transaction, &name_key(&flow.catalog, &flow.name));
            self.delete_partitions(transaction, &flow);
        }
        Ok(())
    }

    fn put_partitions(&self, transaction: &mut Transaction, flow: &FlowInfo) -> Result<()> {
        for (route, flownode, sources) in partition_keys(flow) {
            self.routes.put(transaction, &route, &FlowRoute { flownode_id: flownode.flownode_id })?;
            self.flownodes.put(transaction, &flownode, &Marker {})?;
            sources.iter().try_for_each(|source| self.sources.put(transaction, source, &Marker {}))?;
        }
        Ok(())
    }

    fn delete_partitions(&self, transaction: &mut Transaction, flow: &FlowInfo) {
        for (route, flownode, sources) in partition_keys(flow) {
            self.routes.delete(transaction, &route);
            self.flownodes.delete(transaction, &flownode);
            sources.iter().for_each(|source| self.sources.delete(transaction, source));
        }
    }
}
