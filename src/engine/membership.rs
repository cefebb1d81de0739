//! An engine as a node of a cluster: what it is told of that, and what it refuses there.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tidegate_actors::message::Chunk;
use tidegate_actors::state::{Family, Store, record};

use super::Engine;
use super::tables::ENGINE_STATE;
use crate::catalog::{
    Catalog, ClusterInfo, FlowInfo, KeyValue, RocksDbKeyValue, TableInfo, TableKind, Transaction,
};
use crate::connector::{Connector, Kind};
use crate::error::{Result, refuse};
use crate::plan::StreamPlan;
use crate::storage::is_remote;

const MEMBER: &[u8] = b"member";

/// Reads materialized views from the nodes that have their partitions.
pub(crate) trait Views: Send + Sync {
    /// All the rows of one, or the one with an encoded `key`.
    fn rows(
        self: Arc<Self>,
        view: &TableInfo,
        partitions: u32,
        key: Option<Vec<u8>>,
    ) -> BoxStream<'static, Result<Chunk>>;
}

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) info: ClusterInfo,
    pub(crate) kafka_servers: String,
    /// Whether this is the node that does what one does for all. For a moment two may be.
    pub(crate) is_leader: Arc<AtomicBool>,
    pub(crate) views: Arc<dyn Views>,
}

/// Whose state a node's folder holds.
#[derive(Serialize, Deserialize)]
struct Member {
    cluster: String,
    token: String,
    node: u32,
}

pub(super) fn refuse_if_of_node(store: &Store) -> Result<()> {
    match record::get::<Member>(store, ENGINE_STATE, MEMBER)? {
        Some(Member { cluster, node, .. }) => refuse!(
            "the state folder is that of node {node} of the cluster `{cluster}`, and holds only copies of some of its state; only `tidegate serve --cluster {cluster}` opens it"
        ),
        None => Ok(()),
    }
}

impl Cluster {
    /// The id of the node whose folder has `store`. A new folder makes a new node.
    pub(super) fn node_of(&self, store: &Arc<Store>) -> Result<u32> {
        let ClusterInfo { name, token, .. } = &self.info;
        match record::get::<Member>(store, ENGINE_STATE, MEMBER)? {
            Some(member) if member.token == *token => return Ok(member.node),
            Some(member) if member.cluster == *name => refuse!(
                "the state folder is of an earlier cluster `{name}`, which this etcd does not know; check --etcd, or empty the folder to join the new one"
            ),
            Some(member) => {
                refuse!("the state folder is of the cluster `{}`; name another folder", member.cluster)
            }
            None if !RocksDbKeyValue::new(Arc::clone(store)).list("")?.is_empty() => {
                refuse!(
                    "the state folder holds the state of one machine, which a cluster cannot take over; name another folder"
                )
            }
            None => {}
        }
        let member =
            Member { cluster: name.clone(), token: token.clone(), node: self.catalog.next_node_id()? };
        store.write(Family::State, &[record::put(ENGINE_STATE, MEMBER, &member)?])?;
        Ok(member.node)
    }

    pub(super) fn check_table(&self, table: &TableInfo) -> Result<()> {
        match Connector::of(table)?.kind {
            _ if table.kind == TableKind::Stored => refuse!(
                "in a cluster `{}` cannot be a stored table, whose rows would be on one node's disk; give it 'connector' = 'kafka' or 'upsert-kafka'",
                table.label()
            ),
            Kind::Filesystem(files) if !is_remote(&files.path) => refuse!(
                "in a cluster `{}` cannot be local files, which only one node would see; give it an s3:// 'path'",
                table.label()
            ),
            _ => Ok(()),
        }
    }

    /// Refuses a plan that would take a materialized view's rows from this node's store.
    pub(super) fn check_inputs(&self, plan: &StreamPlan) -> Result<()> {
        match plan.tables().find(|table| table.keeping.is_some()) {
            Some(view) => refuse!(
                "in a cluster no flow can read the materialized view `{}`, whose partitions share no order of changes; make it a plain VIEW, or write its rows to a topic and read that",
                view.label()
            ),
            None => Ok(()),
        }
    }

    pub(super) fn check_flow(&self, sink: &TableInfo, plan: &StreamPlan) -> Result<()> {
        self.check_inputs(plan).and_then(|()| self.check_table(sink))?;
        let is_ours = |server: &str| self.kafka_servers.split(',').any(|own| own.trim() == server.trim());
        let why = match &Connector::of(sink)?.kind {
            Kind::Table(_) | Kind::Print(_) | Kind::Blackhole => return Ok(()),
            _ if sink.options.contains_key("properties.partitioner") => {
                "its records are sent by the cluster's own producers; move its 'properties.partitioner' to --kafka-config".to_owned()
            }
            Kind::Remote(remote) if let Some((servers, _)) = remote.topic() => match servers.split(',').any(is_ours) {
                true => return Ok(()),
                false => format!(
                    "its rows must commit in one transaction with the flow's state, which is in Kafka at {0}; set its 'properties.bootstrap.servers' to '{0}'",
                    self.kafka_servers
                ),
            },
            _ => "nothing would keep a node that has lost a partition from writing to it; write to a topic or a materialized view".to_owned(),
        };
        refuse!("in a cluster no flow can write `{}`: {why}", sink.label())
    }

    /// Adds the keys of a new flow's topics, and of its view's regions.
    pub(super) fn add_flow(
        &self,
        transaction: &mut Transaction,
        flow: &FlowInfo,
        sink: &TableInfo,
        plan: &StreamPlan,
    ) -> Result<()> {
        if sink.keeping.is_some() {
            self.catalog.tables.place(transaction, sink.id, &[], &flow.partitions)?;
        }
        let shuffles =
            Vec::from_iter((0..plan.shuffles()).map(|number| self.info.shuffle_topic(flow.id, number)));
        self.catalog.topics.create_for_flow(transaction, flow, &self.info.log_topic(flow.id), &shuffles)
    }
}

impl Engine {
    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        self.config.cluster.as_ref()
    }

    pub(super) fn refuse_replacement_in_cluster(&self, flow: &FlowInfo) -> Result<()> {
        match self.cluster() {
            Some(_) => refuse!(
                "in a cluster flow `{0}` and what it reads and writes cannot be replaced, since its shuffles hold rows of its present plan. Nothing was changed; add a new flow beside it, or DROP FLOW {0}",
                flow.label()
            ),
            None => Ok(()),
        }
    }
}
