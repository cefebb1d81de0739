//! Creates, trims and deletes topics. Every call here may block.

use std::collections::{BTreeMap, BTreeSet};

use futures::executor::block_on;
use rdkafka::Offset;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tidegate_actors::{Error, Result};

use super::cluster::{Cluster, Consumer, Context, KEPT, PartitionId, list_of};

impl Cluster {
    fn admin(&self) -> Result<(AdminClient<Context>, AdminOptions)> {
        let options =
            AdminOptions::new().request_timeout(Some(self.timeout)).operation_timeout(Some(self.timeout));
        Ok((self.client(&[], &[])?, options))
    }

    /// Creates a topic, unless it exists, with the brokers' default number of replicas.
    pub(crate) fn create_topic(
        &self,
        consumer: &Consumer,
        topic: &str,
        partitions: u32,
        settings: &[(&str, &str)],
    ) -> Result<()> {
        let (admin, options) = self.admin()?;
        let new = NewTopic::new(topic, partitions as i32, TopicReplication::Fixed(-1));
        let new = settings.iter().fold(new, |new, (name, value)| new.set(name, value));
        let created =
            block_on(admin.create_topics([&new], &options)).and_then(|mut results| match results.pop() {
                Some(Err((_, code))) if code != Code::TopicAlreadyExists => Err(KafkaError::Global(code)),
                _ => Ok(()),
            });
        created.map_err(|error| self.failure(consumer, &format!("create the topic `{topic}`"), &error))?;
        self.wait_for_topic(consumer, topic)
    }

    pub(crate) fn delete_topics(&self, consumer: &Consumer, topics: &[&str]) -> Result<()> {
        let (admin, options) = self.admin()?;
        let deleted = block_on(admin.delete_topics(topics, &options)).and_then(|results| {
            let mut codes = results.into_iter().filter_map(|result| Some(result.err()?.1));
            codes
                .find(|&code| code != Code::UnknownTopicOrPartition)
                .map_or(Ok(()), |code| Err(KafkaError::Global(code)))
        });
        deleted.map_err(|error| {
            self.failure(consumer, &format!("delete the topics {}", topics.join(", ")), &error)
        })
    }

    /// Makes sure of a topic of Tidegate's own, with one partition, whose records never expire.
    pub(crate) fn ensure_topic(&self, consumer: &Consumer, topic: &str, is_compacted: bool) -> Result<()> {
        let exists = !self.partitions(consumer, Some(topic))?.is_empty();
        let policy = if is_compacted { "compact" } else { "delete" };
        if !exists {
            // Each start reads all of a compacted one, and only full segments are compacted.
            let settings = if is_compacted {
                &[("cleanup.policy", policy), ("segment.bytes", "4194304")][..]
            } else {
                &KEPT
            };
            return self.create_topic(consumer, topic, 1, settings);
        }
        let (admin, options) = self.admin()?;
        // A user who may not read the settings has to vouch for them.
        let settings = block_on(admin.describe_configs([&ResourceSpecifier::Topic(topic)], &options));
        let Some(Ok(settings)) = settings.ok().and_then(|mut settings| settings.pop()) else { return Ok(()) };
        let differs = |name, value| {
            settings.get(name).and_then(|entry| entry.value.as_deref()).is_some_and(|own| own != value)
        };
        let has_retention = differs("retention.ms", "-1") || differs("retention.bytes", "-1");
        if differs("cleanup.policy", policy) || (!is_compacted && has_retention) {
            let retention = if is_compacted { "" } else { ", retention.ms=-1 and retention.bytes=-1" };
            return Err(Error::Input(format!(
                "the topic `{topic}` could lose records that recovery needs; give it cleanup.policy={policy}{retention}"
            )));
        }
        Ok(())
    }

    /// Removes the records before an offset from each of some partitions.
    pub(crate) fn delete_before(&self, offsets: &BTreeMap<PartitionId, i64>) -> Result<()> {
        let (admin, options) = self.admin()?;
        let delete = || {
            let list = list_of(offsets.iter().map(|(id, &offset)| (id, Offset::Offset(offset))))?;
            block_on(admin.delete_records(&list, &options))?
                .elements()
                .iter()
                .try_for_each(|element| element.error())
        };
        delete().map_err(|error| {
            let topics = BTreeSet::from_iter(offsets.keys().map(|(topic, _)| format!("`{topic}`")));
            Error::Unavailable(format!(
                "Kafka at {} did not prune the topic {}: {error}",
                self.servers,
                Vec::from_iter(topics).join(", ")
            ))
        })
    }
}
