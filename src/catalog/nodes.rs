//! A cluster, and its nodes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::keys::{ClusterKey, NodeKey};
use super::manager::KeyManager;
use super::{KeyValue, Transaction};
use crate::error::Result;

/// What the first node decides for good.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClusterInfo {
    pub(crate) name: String,
    /// Random. It keeps a cluster from the topics and the objects of an earlier one with its name.
    pub(crate) token: String,
    /// Of each flow.
    pub(crate) partitions: u32,
    /// An `s3://` path.
    pub(crate) storage: String,
}

impl ClusterInfo {
    /// What the names of its topics, its group and its transactional ids start with.
    pub(crate) fn prefix(&self) -> String {
        format!("tidegate.{}-{}.", self.name, self.token)
    }

    pub(crate) fn log_topic(&self, flow_id: u32) -> String {
        format!("{}{flow_id}.log", self.prefix())
    }

    pub(crate) fn shuffle_topic(&self, flow_id: u32, number: usize) -> String {
        format!("{}{flow_id}.shuffle-{number}", self.prefix())
    }

    fn folder(&self, name: &str) -> PathBuf {
        Path::new(&self.storage).join(format!("{}-{}", self.name, self.token)).join(name)
    }

    /// It has a folder for each flow's id, and that one for each partition.
    pub(crate) fn snapshots(&self) -> PathBuf {
        self.folder("snapshots")
    }

    /// It has a folder for each index's id.
    pub(crate) fn indexes(&self) -> PathBuf {
        self.folder("indexes")
    }
}

/// A member of the cluster's consumer group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeInfo {
    /// The URL at which the others reach it.
    pub(crate) address: String,
    pub(crate) workers: usize,
    pub(crate) release: String,
}

pub(crate) struct NodeMetadataManager {
    clusters: KeyManager<ClusterKey>,
    nodes: KeyManager<NodeKey>,
}

impl NodeMetadataManager {
    pub(super) fn new(kv: &Arc<dyn KeyValue>) -> Self {
        Self { clusters: KeyManager::new(kv), nodes: KeyManager::new(kv) }
    }

    pub(crate) fn cluster(&self, name: &str) -> Result<Option<ClusterInfo>> {
        self.clusters.get(&ClusterKey { name: name.to_owned() })
    }

    pub(crate) fn create_cluster(&self, transaction: &mut Transaction, cluster: &ClusterInfo) -> Result<()> {
        self.clusters.create(transaction, &ClusterKey { name: cluster.name.clone() }, cluster)
    }

    pub(crate) fn get(&self, node_id: u32) -> Result<Option<NodeInfo>> {
        self.nodes.get(&NodeKey { node_id })
    }

    /// By id.
    pub(crate) fn all(&self) -> Result<Vec<(u32, NodeInfo)>> {
        Ok(self.nodes.list(&[])?.into_iter().map(|(key, node)| (key.node_id, node)).collect())
    }

    pub(crate) fn put(&self, transaction: &mut Transaction, node_id: u32, node: &NodeInfo) -> Result<()> {
        self.nodes.put(transaction, &NodeKey { node_id }, node)
    }

    pub(crate) fn drop(&self, transaction: &mut Transaction, node_id: u32) {
        self.nodes.delete(transaction, &NodeKey { node_id });
    }
}
