//! The Kafka topics that hold write-ahead logs, and the regions that log to them.

use std::sync::Arc;

use super::keys::{TopicNameKey, TopicRegionKey};
use super::manager::KeyManager;
use super::values::{Marker, TopicName};
use super::{KeyValue, Transaction};
use crate::error::{Result, refuse};

pub(crate) struct TopicMetadataManager {
    names: KeyManager<TopicNameKey>,
    regions: KeyManager<TopicRegionKey>,
}

fn name_key(topic: &str) -> TopicNameKey {
    TopicNameKey { topic: topic.to_owned() }
}

/// A table has one region, whose number is 0.
fn region_key(topic: &str, table_id: u32) -> TopicRegionKey {
    TopicRegionKey { topic: topic.to_owned(), region_id: u64::from(table_id) << 32 }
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
        self.names.create(transaction, &name_key(topic), &TopicName { pruned_entry_id: None })?;
        self.regions.create(transaction, &region_key(topic, table_id), &Marker {})
    }

    /// Each topic, and the table that logs to it.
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
        self.names.put(transaction, &name_key(topic), &TopicName { pruned_entry_id })
    }

    pub(crate) fn drop(&self, transaction: &mut Transaction, topic: &str, table_id: u32) {
        self.names.delete(transaction, &name_key(topic));
        self.regions.delete(transaction, &region_key(topic, table_id));
    }
}
