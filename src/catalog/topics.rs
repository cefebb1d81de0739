//! The Kafka topics that Tidegate keeps for itself, and the regions that log to them.

use std::sync::Arc;

use super::keys::{TopicNameKey, TopicRegionKey};
use super::manager::KeyManager;
use super::values::{Snapshot, TopicName, TopicRegion};
use super::{FlowInfo, KeyValue, Transaction};
use crate::error::{Result, refuse};

pub(crate) struct TopicMetadataManager {
    names: KeyManager<TopicNameKey>,
    regions: KeyManager<TopicRegionKey>,
}

fn name_key(topic: &str) -> TopicNameKey {
    TopicNameKey { topic: topic.to_owned() }
}

/// A table has one region, whose number is 0. A flow has one for each partition.
fn region_key(topic: &str, owner_id: u32, number: u32) -> TopicRegionKey {
    TopicRegionKey { topic: topic.to_owned(), region_id: u64::from(owner_id) << 32 | u64::from(number) }
}

impl TopicMetadataManager {
    pub(super) fn new(kv: &Arc<dyn KeyValue>) -> Self {
        Self { names: KeyManager::new(kv), regions: KeyManager::new(kv) }
    }

    /// Gives a topic to a table's region.
    pub(crate) fn create(&self, transaction: &mut Transaction, topic: &str, table_id: u32) -> Result<()> {
        if !self.regions.list(&[&topic.to_owned()])?.is_empty() {
            refuse!("another table keeps its log in the topic `{topic}`; give each its own 'wal.topic'");
        }
        self.names.create(transaction, &name_key(topic), &TopicName::default())?;
        self.regions.create(transaction, &region_key(topic, table_id, 0), &TopicRegion::default())
    }

    /// On one machine: each topic, and the table that logs to it.
    pub(crate) fn all(&self) -> Result<Vec<(String, u32)>> {
        Ok(self
            .regions
            .list(&[])?
            .into_iter()
            .map(|(key, _)| (key.topic, (key.region_id >> 32) as u32))
            .collect())
    }

    pub(crate) fn pruned_entry_id(&self, topic: &str) -> Result<Option<i64>> {
        Ok(self.names.get(&name_key(topic))?.and_then(|name| name.pruned_entry_id))
    }

    /// Records that the entries up to `entry_id` may be gone, unless more are already.
    pub(crate) fn prune(&self, transaction: &mut Transaction, topic: &str, entry_id: i64) -> Result<()> {
        let Some(name) = self.names.get_for_update(transaction, &name_key(topic))? else { return Ok(()) };
        let pruned_entry_id = name.pruned_entry_id.max(Some(entry_id));
        self.names.put(transaction, &name_key(topic), &TopicName { pruned_entry_id, ..name })
    }

    pub(crate) fn drop(&self, transaction: &mut Transaction, topic: &str, table_id: u32) {
        self.names.delete(transaction, &name_key(topic));
        self.regions.delete(transaction, &region_key(topic, table_id, 0));
    }

    /// Gives a flow its `log`, with a region for each partition, and its `shuffles`.
    pub(crate) fn create_for_flow(
        &self,
        transaction: &mut Transaction,
        flow: &FlowInfo,
        log: &str,
        shuffles: &[String],
    ) -> Result<()> {
        let name = TopicName { flow_id: Some(flow.id), ..TopicName::default() };
        for topic in shuffles.iter().map(String::as_str).chain([log]) {
            self.names.create(transaction, &name_key(topic), &name)?;
        }
        (0..flow.partitions.len() as u32).try_for_each(|partition| {
            self.regions.create(transaction, &region_key(log, flow.id, partition), &TopicRegion::default())
        })
    }

    pub(crate) fn has(&self, topic: &str) -> Result<bool> {
        Ok(self.names.get(&name_key(topic))?.is_some())
    }

    /// A flow's topics, and whether each was created.
    pub(crate) fn of_flow(&self, flow_id: u32) -> Result<Vec<(String, bool)>> {
        let own = self.names.list(&[])?.into_iter().filter(|(_, name)| name.flow_id == Some(flow_id));
        Ok(own.map(|(key, name)| (key.topic, name.is_created)).collect())
    }

    pub(crate) fn mark_created(&self, transaction: &mut Transaction, topic: &str) -> Result<()> {
        let Some(name) = self.names.get_for_update(transaction, &name_key(topic))? else { return Ok(()) };
        self.names.put(transaction, &name_key(topic), &TopicName { is_created: true, ..name })
    }

    pub(crate) fn snapshot(&self, log: &str, flow_id: u32, partition: u32) -> Result<Option<Snapshot>> {
        Ok(self.regions.get(&region_key(log, flow_id, partition))?.and_then(|region| region.snapshot))
    }

    /// Records a partition's snapshot, unless it has a later one or is gone.
    pub(crate) fn put_snapshot(
        &self,
        transaction: &mut Transaction,
        log: &str,
        (flow_id, partition): (u32, u32),
        snapshot: Snapshot,
    ) -> Result<()> {
        let key = region_key(log, flow_id, partition);
        match self.regions.get_for_update(transaction, &key)? {
            Some(region)
                if region.snapshot.is_none_or(|last| last.pruned_entry_id < snapshot.pruned_entry_id) =>
            {
                self.regions.put(transaction, &key, &TopicRegion { snapshot: Some(snapshot) })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn drop_for_flow(&self, transaction: &mut Transaction, flow_id: u32) -> Result<()> {
        for (topic, _) in self.of_flow(flow_id)? {
            self.names.delete(transaction, &name_key(&topic));
            self.regions.list(&[&topic])?.iter().for_each(|(key, _)| self.regions.delete(transaction, key));
        }
        Ok(())
    }
}
