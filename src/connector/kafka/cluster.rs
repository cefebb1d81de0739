//! Makes clients for a cluster, asks it about its topics, and words its failures. Every call here may block for the timeout.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer as _, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use tidegate_actors::{Error, Result};

use super::properties::{Properties, is_file};

/// If no broker can be reached by then, a request is not given its whole timeout.
const FIRST_WAIT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// The settings of a topic whose records go only when they are pruned.
pub(crate) const KEPT: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")];

/// A topic, and the number of a partition.
pub(crate) type PartitionId = (String, i32);

/// What a client's own threads have told.
#[derive(Default)]
pub(crate) struct Context {
    /// Why the last connection failed. A request itself only times out.
    reason: Mutex<Option<String>>,
    pub(crate) is_down: AtomicBool,
    /// Why the first record that was not delivered was not.
    pub(crate) undelivered: Mutex<Option<KafkaError>>,
    /// The greatest offset that a record was given in the `watched` topic.
    pub(crate) last_offset: AtomicI64,
    pub(crate) watched: OnceLock<String>,
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility}: {message}");
        // Some failures, such as a certificate that is not trusted, are only logged.
        if facility == "FAIL" {
            self.error(KafkaError::Canceled, message.split_once("]: ").map_or(message, |(_, reason)| reason));
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown) => self.is_down.store(true, SeqCst),
            _ => *self.reason.lock() = Some(reason.split(" (after ").next().unwrap_or(reason).to_owned()),
        }
    }
}

impl ConsumerContext for Context {}

impl ProducerContext for Context {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        match result {
            Ok(record) if self.watched.get().is_none_or(|topic| topic != record.topic()) => {}
            Ok(record) => _ = self.last_offset.fetch_max(record.offset(), SeqCst),
            Err((error, _)) => _ = self.undelivered.lock().get_or_insert_with(|| error.clone()),
        }
    }
}

/// A consumer or a producer.
pub(crate) trait Client {
    fn inner(&self) -> &rdkafka::client::Client<Context>;

    /// Passes the events that wait to its context.
    fn serve(&self);
}

/// It is closed on a thread of its own, since that can take long when its broker is down.
pub(crate) struct Consumer(Option<BaseConsumer<Context>>);

impl std::ops::Deref for Consumer {
    type Target = BaseConsumer<Context>;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("it is there until it is dropped")
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let consumer = self.0.take();
        drop(std::thread::Builder::new().name("tidegate-kafka".to_owned()).spawn(move || drop(consumer)));
    }
}

impl Client for Consumer {
    fn inner(&self) -> &rdkafka::client::Client<Context> {
        self.client()
    }

    fn serve(&self) {
        // A poll does not tell an empty queue from a log line.
        (0..16).for_each(|_| drop(self.poll(Duration::ZERO)));
    }
}

#[derive(Clone)]
pub(crate) struct Cluster {
    values: BTreeMap<String, String>,
    pub(super) servers: String,
    pub(crate) timeout: Duration,
}

impl Cluster {
    pub(crate) fn new(properties: &Properties, base_dir: &Path) -> Self {
        // Initialized so, OpenSSL is not torn down at exit under a client that is still closing.
        openssl::init();
        let mut values = properties.values.clone();
        values.remove("auto.offset.reset");
        for (_, path) in values.iter_mut().filter(|(name, path)| is_file(name, path)) {
            *path = base_dir.join(&*path).to_string_lossy().into_owned();
        }
        Self { values, servers: properties.servers().to_owned(), timeout: properties.timeout }
    }

    /// The user's properties override the `defaults`, and the `fixed` ones override those.
    pub(crate) fn client<C: FromClientConfigAndContext<Context>>(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
    ) -> Result<C> {
        let mut config = ClientConfig::new();
        config.set("client.id", "tidegate").set("enable.metrics.push", "false");
        let own = self.values.iter().map(|(name, value)| (&name[..], &value[..]));
        for (name, value) in defaults.iter().copied().chain(own).chain(fixed.iter().copied()) {
            config.set(name, value);
        }
        config.create_with_context(Context::default()).map_err(|error| {
            let (KafkaError::ClientCreation(why) | KafkaError::ClientConfig(_, why, ..)) = error else {
                return Error::Input(
                    "a Kafka client could not be made; check the table's 'properties.*'".to_owned(),
                );
            };
            Error::Input(format!("a Kafka client could not be made: {why}; check the table's 'properties.*'"))
        })
    }

    /// A consumer that is given its partitions, and joins no group.
    pub(crate) fn consumer(&self, fixed: &[(&str, &str)]) -> Result<Arc<Consumer>> {
        let defaults = [
            ("group.id", "tidegate"),
            // Each partition has a queue of this size. A fetch that waits at one partition's end holds up the others'.
            ("queued.min.messages", "20000"),
            ("queued.max.messages.kbytes", "4096"),
            ("fetch.queue.backoff.ms", "5"),
            ("fetch.wait.max.ms", "50"),
        ];
        let own = [
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
        ];
        self.consumer_with(&defaults, &[&own, fixed].concat())
    }

    /// As [`Self::client`].
    pub(crate) fn consumer_with(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
    ) -> Result<Arc<Consumer>> {
        Ok(Arc::new(Consumer(Some(self.client(defaults, fixed)?))))
    }

    /// The error of a request to do `what`.
    pub(crate) fn failure(&self, client: &dyn Client, what: &str, error: &KafkaError) -> Error {
        client.serve();
        let (code, servers) = (error.rdkafka_error_code(), &self.servers);
        let why = match (error, code) {
            (KafkaError::Transaction(error), _) => error.string(),
            (_, Some(code)) => code.to_string(),
            _ => error.to_string(),
        };
        let remedy = match code {
            Some(
                Code::TopicAuthorizationFailed
                | Code::GroupAuthorizationFailed
                | Code::ClusterAuthorizationFailed
                | Code::TransactionalIdAuthorizationFailed,
            ) => "grant the table's user that right",
            Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => {
                "raise the topic's max.message.bytes. The rows are kept"
            }
            Some(Code::InvalidRecord) => {
                "a compacted topic needs a key, and a timestamp must be in the topic's range. The rows are kept"
            }
            Some(Code::InvalidTransactionTimeout) => "lower 'properties.transaction.timeout.ms'",
            Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch) => {
                return Error::Unavailable(format!(
                    "Kafka at {servers} would not {what}: {why}. Either a copy of this state runs too, or 'properties.transaction.timeout.ms' is too short"
                ));
            }
            _ => {
                let why = client.inner().context().reason.lock().clone().unwrap_or(why);
                return Error::Unavailable(format!("Kafka at {servers} did not {what}: {why}"));
            }
        };
        Error::Input(format!("Kafka at {servers} would not {what}: {why}; {remedy}"))
    }

    /// Makes a request, each time with how long it may wait, until it succeeds or time is up.
    pub(crate) fn ask<T>(
        &self,
        client: &dyn Client,
        what: &str,
        mut request: impl FnMut(Duration) -> KafkaResult<T>,
    ) -> Result<T> {
        let (started, context) = (Instant::now(), client.inner().context());
        let mut wait = FIRST_WAIT.min(self.timeout);
        loop {
            let error = match request(wait) {
                Ok(answer) => {
                    client.serve();
                    context.is_down.store(false, SeqCst);
                    *context.reason.lock() = None;
                    return Ok(answer);
                }
                Err(error) => self.failure(client, what, &error),
            };
            wait = self.timeout.saturating_sub(started.elapsed());
            if wait.is_zero()
                || !error.is_transient()
                || (context.is_down.load(SeqCst) && started.elapsed() >= FIRST_WAIT)
            {
                return Err(error);
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// The partitions of one topic, or of all. A topic that does not exist has none.
    pub(crate) fn partitions(&self, client: &dyn Client, topic: Option<&str>) -> Result<Vec<PartitionId>> {
        let what = topic
            .map_or_else(|| "list its topics".to_owned(), |topic| format!("describe the topic `{topic}`"));
        let list = |metadata: Metadata| {
            let error = metadata
                .topics()
                .iter()
                .filter(|_| topic.is_some())
                .find_map(|topic| topic.error().map(Code::from));
            if let Some(code) = error.filter(|&code| code != Code::UnknownTopicOrPartition) {
                return Err(KafkaError::MetadataFetch(code));
            }
            let topics = metadata.topics().iter();
            Ok(topics
                .flat_map(|topic| {
                    topic.partitions().iter().map(|partition| (topic.name().to_owned(), partition.id()))
                })
                .collect())
        };
        self.ask(client, &what, |wait| list(client.inner().fetch_metadata(topic, wait)?))
    }

    pub(crate) fn missing(&self, topic: &str) -> Error {
        Error::Unavailable(format!(
            "Kafka at {} has no topic `{topic}`; create it, or correct the table's 'topic'",
            self.servers
        ))
    }

    /// Waits for a topic that is being created.
    pub(crate) fn wait_for_topic(&self, client: &dyn Client, topic: &str) -> Result<()> {
        let started = Instant::now();
        while self.partitions(client, Some(topic))?.is_empty() {
            if started.elapsed() > self.timeout {
                return Err(self.missing(topic));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        Ok(())
    }

    /// For each partition, the offset of its start, its end, a time in milliseconds, or with `Stored` its group, if it has one.
    pub(crate) fn offsets(
        &self,
        consumer: &Consumer,
        partitions: &[PartitionId],
        of: Offset,
    ) -> Result<Vec<Option<i64>>> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let request = |wait| {
            let list = list_of(partitions.iter().map(|id| (id, of)))?;
            let found = if of == Offset::Stored {
                consumer.committed_offsets(list, wait)
            } else {
                consumer.offsets_for_times(list, wait)
            }?;
            found.elements().iter().try_for_each(|element| element.error())?;
            let found = found.to_topic_map();
            Ok(partitions
                .iter()
                .map(|id| if let Some(&Offset::Offset(offset)) = found.get(id) { Some(offset) } else { None })
                .collect())
        };
        self.ask(consumer, &format!("give the offsets of the topic `{}`", partitions[0].0), request)
    }
}

pub(crate) fn list_of<'a>(
    offsets: impl IntoIterator<Item = (&'a PartitionId, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in offsets {
        list.add_partition(topic, *partition).set_offset(offset)?;
    }
    Ok(list)
}
