//! The threads beside a scan of Kafka, which make the calls that block. One finds partitions and their ends, and the other
//! commits offsets to the group. Neither is waited for: each ends by itself once its scan is gone.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer as _};
use regex::Regex;
use tidegate_actors::state::Share;
use tidegate_actors::{Error, IoContext, Result, catch_panic};
use xxhash_rust::xxh3::xxh3_64;

use super::cluster::{Client, Cluster, Consumer, PartitionId, list_of};
use super::queue::{Queue, Signal};
use super::{Bound, KafkaTable, Topics};
use crate::connector::Reading;

/// How soon a broker that has gone is noticed.
const TICK: Duration = Duration::from_millis(250);

/// Kafka's own, and those of clusters.
static INTERNAL_TOPIC: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^__|^tidegate\.[A-Za-z0-9-]+-[0-9a-f]{8}\.(nodes|[0-9]+\.(log|shuffle-[0-9]+))$")
        .expect("the pattern is valid")
});

/// A partition that is being fetched.
pub(super) struct Fetch {
    pub(super) queue: Queue,
    /// Whether the last event was the partition's end.
    pub(super) is_at_end: bool,
}

#[derive(Clone)]
pub(super) struct Partition {
    pub(super) fetch: Arc<Mutex<Fetch>>,
    pub(super) start: i64,
    /// Where a bounded table ends, if that does not move.
    pub(super) stop: Option<i64>,
    /// How far it must be read for the last look.
    pub(super) target: i64,
}

#[derive(Default)]
pub(super) struct Findings {
    /// The number of the last look that was answered, from 1.
    pub(super) answered: u64,
    pub(super) partitions: BTreeMap<PartitionId, Partition>,
    pub(super) failure: Option<Error>,
}

/// What a scan shares with its threads.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) signal: Arc<Signal>,
    pub(super) asked: AtomicU64,
    /// Whether the flow has had a look before.
    pub(super) resumes: AtomicBool,
    pub(super) findings: Mutex<Findings>,
}

/// Offsets for the group. Whoever waits for them hears by the drop of the sender.
pub(super) type GroupCommit = (Vec<(PartitionId, i64)>, Option<mpsc::Sender<()>>);

pub(super) struct Watcher {
    pub(super) table: Arc<KafkaTable>,
    pub(super) cluster: Cluster,
    pub(super) reading: Reading,
    pub(super) share: Option<Share>,
    pub(super) shared: Arc<Shared>,
    /// The offsets of the checkpoint.
    pub(super) stored: BTreeMap<PartitionId, i64>,
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let name = "tidegate-kafka";
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(work)
        .map(drop)
        .during("start the thread", Path::new(name))
}

impl Watcher {
    /// It looks again at each of `looks`, and ends with them.
    pub(super) fn start(
        self,
        looks: mpsc::Receiver<()>,
        commits: Option<mpsc::Receiver<GroupCommit>>,
    ) -> Result<()> {
        spawn(move || {
            if let Err(error) = catch_panic(|| self.run(&looks, commits)) {
                self.shared.findings.lock().failure = Some(error);
                self.shared.signal.raise();
            }
        })
    }

    fn run(&self, looks: &mpsc::Receiver<()>, commits: Option<mpsc::Receiver<GroupCommit>>) -> Result<()> {
        let consumer = self.cluster.consumer(&[])?;
        if let Some(commits) = commits {
            let (consumer, table) = (Arc::clone(&consumer), self.table.name.clone());
            spawn(move || commit_offsets(&consumer, &commits, &table))?;
        }
        let (mut answered, mut looked) = (0, Instant::now());
        loop {
            consumer.serve();
            let asked = self.shared.asked.load(SeqCst);
            let is_due = self.reading.follows
                && self.table.discovery_interval.is_some_and(|interval| looked.elapsed() >= interval);
            if asked > answered || is_due {
                let partitions = self.look(&consumer, answered == 0)?;
                *self.shared.findings.lock() = Findings { answered: asked, partitions, failure: None };
                self.shared.signal.raise();
                (answered, looked) = (asked, Instant::now());
            } else if consumer.context().is_down.load(SeqCst) {
                self.list(&consumer)?;
            }
            if looks.recv_timeout(TICK) == Err(RecvTimeoutError::Disconnected) {
                return Ok(());
            }
        }
    }

    fn list(&self, consumer: &Consumer) -> Result<Vec<PartitionId>> {
        let mut all = Vec::new();
        match &self.table.topics {
            Topics::Matching(pattern) => {
                all = self.cluster.partitions(consumer, None)?;
                all.retain(|(topic, _)| {
                    pattern.is_match(topic)
                        && !INTERNAL_TOPIC.is_match(topic)
                        && *topic != self.table.marks_topic
                });
            }
            Topics::Named(topics) => {
                for topic in topics {
                    let own = self.cluster.partitions(consumer, Some(topic))?;
                    all.extend(
                        Some(own).filter(|own| !own.is_empty()).ok_or_else(|| self.cluster.missing(topic))?,
                    );
                }
            }
        }
        // Stored offsets depend on this.
        let number = |(topic, partition): &PartitionId| (xxh3_64(topic.as_bytes()) >> 32) + *partition as u64;
        all.retain(|id| self.share.is_none_or(|share| share.takes(number(id))));
        Ok(all)
    }

    /// The offset that `bound` names in each partition, where it names one that does not move.
    fn resolve(&self, consumer: &Consumer, bound: &Bound, ids: &[PartitionId]) -> Result<Vec<Option<i64>>> {
        match bound {
            Bound::Earliest | Bound::Latest => Ok(vec![None; ids.len()]),
            Bound::Group => self.cluster.offsets(consumer, ids, Offset::Stored),
            &Bound::Time(millis) => self.cluster.offsets(consumer, ids, Offset::Offset(millis)),
            Bound::Offsets(offsets) => {
                Ok(ids.iter().map(|(_, partition)| offsets.get(partition).copied()).collect())
            }
        }
    }

    /// Where a partition is read from if its offsets are `held`, and the table's start names no offset in it.
    fn default_start(&self, (topic, partition): &PartitionId, held: &std::ops::Range<i64>) -> Result<i64> {
        match (&self.table.start, self.table.properties.get("auto.offset.reset")) {
            (Bound::Latest | Bound::Time(_), _) | (Bound::Group, Some("latest" | "largest" | "end")) => {
                Ok(held.end)
            }
            (Bound::Group, Some("none" | "error")) => Err(Error::Input(format!(
                "the group has no offset for partition {partition} of the topic `{topic}`; set 'properties.auto.offset.reset' or 'scan.startup.mode'"
            ))),
            _ => Ok(held.start),
        }
    }

    /// `offset`, if it is among those that are `held`.
    fn checked(
        &self,
        (topic, partition): &PartitionId,
        offset: i64,
        held: &std::ops::Range<i64>,
    ) -> Result<i64> {
        let loss = if offset < held.start {
            format!(
                "offsets {offset} to {} were deleted before they were read, as by the topic's retention",
                held.start - 1
            )
        } else if offset > held.end {
            format!(
                "offset {offset} is next, and the partition ends at {}, as if the topic was made anew",
                held.end
            )
        } else {
            return Ok(offset);
        };
        let (loss, table) =
            (format!("partition {partition} of the topic `{topic}`: {loss}"), &self.table.name);
        if !self.table.skips_lost {
            return Err(Error::Input(format!(
                "{loss}. To go on from its first record, set 'on-lost-offsets' = 'skip' on table `{table}`; that keeps the state"
            )));
        }
        tracing::warn!("table `{table}`, {loss}. Reading goes on at offset {}", held.start);
        Ok(held.start)
    }

    /// The partitions as they are now. It starts to fetch the new ones.
    fn look(&self, consumer: &Arc<Consumer>, is_first: bool) -> Result<BTreeMap<PartitionId, Partition>> {
        let (ids, mut partitions) = (self.list(consumer)?, self.shared.findings.lock().partitions.clone());
        let new: Vec<_> = ids.iter().filter(|id| !partitions.contains_key(id)).cloned().collect();
        // A partition that appears later is read whole.
        let is_new_flow = is_first && self.stored.is_empty() && !self.shared.resumes.load(SeqCst);
        let starts =
            self.resolve(consumer, if is_new_flow { &self.table.start } else { &Bound::Earliest }, &new)?;
        let firsts = self.cluster.offsets(consumer, &new, Offset::Beginning)?;
        let ends: BTreeMap<_, _> =
            ids.iter().zip(self.cluster.offsets(consumer, &ids, Offset::End)?).collect();
        for (place, id) in new.iter().enumerate() {
            let held = firsts[place].unwrap_or(0)..ends[id].unwrap_or(0);
            let start = match self.stored.get(id).copied().or(starts[place]) {
                Some(offset) => self.checked(id, offset, &held)?,
                None if is_new_flow => self.default_start(id, &held)?,
                None => held.start,
            };
            let fetch =
                Fetch { queue: Queue::open(consumer, id, start, &self.shared.signal)?, is_at_end: false };
            partitions.insert(
                id.clone(),
                Partition { fetch: Arc::new(Mutex::new(fetch)), start, stop: None, target: start },
            );
        }
        // After the ends, so that no record before one of them is past a time that is still to come.
        let open = Vec::from_iter(ids.iter().filter(|id| partitions[id].stop.is_none()).cloned());
        let stops = self.resolve(consumer, self.table.stop.as_ref().unwrap_or(&Bound::Latest), &open)?;
        let stops: BTreeMap<_, _> = open.iter().zip(stops).collect();
        for (id, partition) in &mut partitions {
            let at_start = matches!(self.table.stop, Some(Bound::Group)).then_some(partition.start);
            partition.stop = partition.stop.or(stops.get(id).copied().flatten()).or(at_start);
            let end = ends.get(id).copied().flatten().unwrap_or(partition.target);
            // A run that reads to the end waits for a stop that is yet to be written.
            partition.target = partition
                .stop
                .map_or(end, |stop| if self.reading.closes_windows { stop } else { stop.min(end) });
        }
        Ok(partitions)
    }
}

/// The group's offsets are only for lag tools, so a failure is no more than a warning.
fn commit_offsets(consumer: &Consumer, commits: &mpsc::Receiver<GroupCommit>, table: &str) {
    let (mut unsent, mut has_warned) = (BTreeMap::new(), false);
    while let Ok(first) = commits.recv() {
        let (offsets, _waiting): (Vec<_>, Vec<_>) = [first].into_iter().chain(commits.try_iter()).unzip();
        unsent.extend(offsets.into_iter().flatten());
        if unsent.is_empty() {
            continue;
        }
        let list = list_of(unsent.iter().map(|(id, &offset)| (id, Offset::Offset(offset))));
        match list.and_then(|list| consumer.commit(&list, CommitMode::Sync)) {
            Ok(()) => unsent.clear(),
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(
                    "table `{table}`: its offsets are in the checkpoint, and its group did not take them: {error}"
                )
            }
            Err(_) => {}
        }
    }
}
