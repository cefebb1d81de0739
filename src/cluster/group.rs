//! Membership. The nodes are a consumer group on an empty topic, and who is given its partition N has partition N of every flow.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer as _};
use tidegate_actors::{Error, Result};

use super::Kafka;
use crate::catalog::ClusterInfo;
use crate::connector::kafka::cluster::{Client, Consumer, KEPT, list_of};

const CLIENT: &str = "tidegate-node-";

/// The name of both the group and its topic.
pub(super) fn name_of(info: &ClusterInfo) -> String {
    format!("{}nodes", info.prefix())
}

/// The ids of the nodes that Kafka counts as alive.
pub(super) fn members(kafka: &Kafka, consumer: &Consumer, info: &ClusterInfo) -> Result<BTreeSet<u32>> {
    let groups = kafka
        .ask(consumer, "list the nodes", |wait| consumer.fetch_group_list(Some(&name_of(info)), wait))?;
    let members = groups.groups().iter().flat_map(|group| group.members());
    Ok(members.filter_map(|member| member.client_id().strip_prefix(CLIENT)?.parse().ok()).collect())
}

pub(super) struct Group {
    consumer: Arc<Consumer>,
    topic: String,
}

impl Group {
    pub(super) fn join(kafka: &Kafka, info: &ClusterInfo, node: u32) -> Result<Self> {
        let (topic, client) = (name_of(info), format!("{CLIENT}{node}"));
        // Six seconds is the least that a broker allows by default.
        let defaults = [("session.timeout.ms", "6000"), ("heartbeat.interval.ms", "500")];
        let fixed = [
            ("group.id", &topic[..]),
            ("client.id", &client),
            // One that starts again within its session gets its own partitions back, and its disk has their state.
            ("group.instance.id", &client),
            ("partition.assignment.strategy", "cooperative-sticky"),
            ("enable.auto.commit", "false"),
            ("auto.offset.reset", "earliest"),
        ];
        let consumer = kafka.consumer_with(&defaults, &fixed)?;
        if kafka.partitions(&*consumer, Some(&topic))?.is_empty() {
            kafka.create_topic(&consumer, &topic, info.partitions, &KEPT)?;
        }
        consumer
            .subscribe(&[&topic])
            .map_err(|error| kafka.failure(&*consumer, "take a new node", &error))?;
        Ok(Self { consumer, topic })
    }

    /// Waits a moment for a rebalance, and returns the partitions that this node was last given.
    pub(super) fn poll(&self, wait: Duration) -> Result<Vec<u32>> {
        drop(self.consumer.poll(wait));
        self.consumer.serve();
        if let Some((_, why)) = self.consumer.client().fatal_error() {
            return Err(Error::Unavailable(format!(
                "Kafka has put this node out of its group: {why}. If a copy of its state folder runs too, give that one an empty folder"
            )));
        }
        let given = self.consumer.assignment().map_err(|error| Error::Internal(error.to_string()))?;
        Ok(given.elements().iter().map(|element| element.partition() as u32).collect())
    }

    /// Whether it has those partitions still. A node that was frozen takes a moment to learn that it has not.
    pub(super) fn confirms(&self, partitions: &[u32]) -> bool {
        let ids = Vec::from_iter(partitions.iter().map(|&partition| (self.topic.clone(), partition as i32)));
        // Only a member of the present generation may commit.
        let list = list_of(ids.iter().map(|id| (id, Offset::Offset(0))));
        list.and_then(|list| self.consumer.commit(&list, CommitMode::Sync)).is_ok()
    }
}
