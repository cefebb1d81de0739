//! A producer, whose calls fail once its broker has made no progress for the timeout.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tidegate_actors::Result;

use super::cluster::{Client, Cluster, Context};

const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) type NewRecord<'a> = BaseRecord<'a, [u8], [u8]>;

impl Client for BaseProducer<Context> {
    fn inner(&self) -> &rdkafka::client::Client<Context> {
        self.client()
    }

    fn serve(&self) {
        (0..16).for_each(|_| self.poll(Duration::ZERO));
    }
}

pub(crate) struct Writer {
    producer: BaseProducer<Context>,
    cluster: Cluster,
    /// What a failure says that it did not do.
    writing: String,
}

impl Writer {
    /// With a transactional `id`, it shuts out the producers that had it, and ends their transaction.
    pub(crate) fn open(
        cluster: &Cluster,
        topic: &str,
        id: Option<&str>,
        settings: &[(&str, &str)],
    ) -> Result<Self> {
        // Java's partitioner, so that a key has one partition whichever client writes it.
        let defaults = [
            ("partitioner", "murmur2_random"),
            ("enable.idempotence", "true"),
            ("queue.buffering.max.kbytes", "32768"),
        ];
        let fixed = [settings, &Vec::from_iter(id.map(|id| ("transactional.id", id)))].concat();
        let producer: BaseProducer<Context> = cluster.client(&defaults, &fixed)?;
        producer.context().watched.get_or_init(|| topic.to_owned());
        cluster.wait_for_topic(&producer, topic)?;
        if id.is_some() {
            cluster
                .ask(&producer, "start a transactional producer", |wait| producer.init_transactions(wait))?;
        }
        Ok(Self {
            producer,
            cluster: cluster.clone(),
            writing: format!("take records for the topic `{topic}`"),
        })
    }

    pub(crate) fn begin(&self) -> Result<()> {
        self.producer
            .begin_transaction()
            .map_err(|error| self.cluster.failure(&self.producer, "begin a transaction", &error))
    }

    /// Waits until no more than `most` records are on their way.
    fn drain_to(&self, most: i32) -> Result<()> {
        let (mut least, mut moved) = (i32::MAX, Instant::now());
        loop {
            let waiting = self.producer.in_flight_count();
            if waiting < least {
                (least, moved) = (waiting, Instant::now());
            }
            let timed_out =
                (moved.elapsed() > self.cluster.timeout).then_some(KafkaError::Flush(Code::MessageTimedOut));
            let undelivered = self.producer.context().undelivered.lock().take();
            match undelivered.or(timed_out) {
                Some(error) => return Err(self.give_up(&error)),
                None if waiting <= most => return Ok(()),
                None => self.producer.poll(POLL_INTERVAL),
            }
        }
    }

    /// An open transaction would hold up the topic's readers until it timed out.
    fn give_up(&self, error: &KafkaError) -> tidegate_actors::Error {
        let failure = self.cluster.failure(&self.producer, &self.writing, error);
        if !failure.is_transient() {
            self.abort();
        }
        failure
    }

    /// Gives up its transaction, if the broker hears that at once.
    pub(crate) fn abort(&self) {
        self.producer.purge(rdkafka::producer::PurgeConfig::default().queue());
        drop(self.producer.flush(Duration::from_secs(1)));
        drop(self.producer.abort_transaction(Duration::from_secs(1)));
    }

    /// Whether a later producer with its transactional id has shut it out.
    pub(crate) fn is_fenced(&self) -> bool {
        matches!(self.producer.client().fatal_error(), Some((Code::Fenced | Code::ProducerFenced, _)))
    }

    /// Makes sure of a further topic that it is to write to.
    pub(crate) fn wait_for_topic(&self, topic: &str) -> Result<()> {
        self.cluster.wait_for_topic(&self.producer, topic)
    }

    pub(crate) fn serve(&self) {
        self.producer.serve();
    }

    pub(crate) fn send(&self, mut record: NewRecord<'_>) -> Result<()> {
        loop {
            match self.producer.send(record) {
                Ok(()) => return Ok(()),
                Err((KafkaError::MessageProduction(Code::QueueFull), refused)) => {
                    record = refused;
                    self.drain_to(self.producer.in_flight_count() * 3 / 4)?;
                }
                Err((error, _)) => {
                    // An earlier record's failure is the cause.
                    self.producer.serve();
                    let undelivered = self.producer.context().undelivered.lock().take();
                    return Err(self.give_up(&undelivered.unwrap_or(error)));
                }
            }
        }
    }

    /// Waits until the broker has all that was sent.
    pub(crate) fn flush(&self) -> Result<()> {
        self.drain_to(0)
    }

    pub(crate) fn commit(&self) -> Result<()> {
        self.flush()?;
        self.producer
            .commit_transaction(self.cluster.timeout)
            .map_err(|error| self.cluster.failure(&self.producer, "commit a transaction", &error))
    }

    /// The greatest offset that a record was given in its first topic, unless only failures are reported.
    pub(crate) fn last_offset(&self) -> i64 {
        self.producer.context().last_offset.load(SeqCst)
    }
}
