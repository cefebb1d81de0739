//! Reads a topic's partitions. Their offsets are in the checkpoint, and no call here waits for a broker.
//!
//! Unlike a file, a partition that is read to its end still holds the watermark back, until it has been quiet for the idle timeout.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_actors::barrier::Barrier;
use tidegate_actors::clock::Clock;
use tidegate_actors::message::EventTime;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::state::{Checkpoint, Environment, Share};
use tidegate_actors::waker::Waker;
use tidegate_actors::{Error, Result};

use super::cluster::{Cluster, PartitionId};
use super::decode::{Messages, RecordDecoder};
use super::queue::Event;
use super::watch::{GroupCommit, Partition, Shared, Watcher};
use super::{Bound, KafkaTable, Topics};
use crate::connector::Reading;
use crate::connector::scan::{Cursor, Decoded, Input, Read, ScanSetup};

const BLOCK_BYTES: usize = 1 << 20;
/// How long a barrier that shows everything waits for the group to have its offsets.
const GROUP_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct KafkaCursor {
    name: String,
    id: PartitionId,
    /// The next to be read.
    offset: i64,
    /// When it last had a record, on the wall clock. It is stored, so that runs from cron find a partition idle too.
    active: EventTime,
    /// How far this listing lets it read, and how far it must. Absent until its partition is found.
    #[serde(skip)]
    listed: Option<(i64, i64)>,
    #[serde(skip)]
    expects_more: bool,
}

impl Cursor for KafkaCursor {
    fn name(&self) -> &str {
        &self.name
    }

    fn remaining(&self) -> u64 {
        self.listed.map_or(0, |(end, _)| (end - self.offset).max(0) as u64)
    }

    fn expects_more(&self) -> bool {
        self.expects_more
    }
}

type Requests = (mpsc::Receiver<()>, Option<mpsc::Receiver<GroupCommit>>);

pub(super) struct KafkaInput {
    table: Arc<KafkaTable>,
    cluster: Cluster,
    decoder: RecordDecoder,
    reading: Reading,
    share: Option<Share>,
    idle_timeout: Option<Duration>,
    clock: Clock,
    batch_rows: usize,
    shared: Arc<Shared>,
    /// The look whose answer the last listing had.
    listed: AtomicU64,
    looks: mpsc::Sender<()>,
    commits: Option<mpsc::Sender<GroupCommit>>,
    /// The other ends of those, until the first listing starts the threads.
    unstarted: Mutex<Option<Requests>>,
}

impl KafkaInput {
    pub(super) fn new(
        table: Arc<KafkaTable>,
        base_dir: &Path,
        decoder: RecordDecoder,
        setup: &ScanSetup,
        environment: &Environment,
    ) -> Self {
        // Offsets at which it is to stop must stay where they are.
        let has_group = setup.reading.is_lasting
            && table.properties.get("group.id").is_some()
            && !matches!(table.stop, Some(Bound::Group));
        let ((looks, on_look), (commits, on_commit)) =
            (mpsc::channel(), has_group.then(mpsc::channel).unzip());
        Self {
            cluster: Cluster::new(&table.properties, base_dir),
            table,
            decoder,
            reading: setup.reading,
            share: environment.share,
            idle_timeout: setup.options.idle_timeout.filter(|_| setup.time.is_some()),
            clock: environment.clock.clone(),
            batch_rows: environment.batch_rows,
            shared: Arc::new(Shared { asked: 1.into(), ..Shared::default() }),
            listed: 0.into(),
            looks,
            commits,
            unstarted: Mutex::new(Some((on_look, on_commit))),
        }
    }

    fn partition(&self, cursor: &KafkaCursor) -> Result<Partition> {
        let findings = self.shared.findings.lock();
        findings.failure.clone().map_or(Ok(()), Err)?;
        findings
            .partitions
            .get(&cursor.id)
            .cloned()
            .ok_or_else(|| Error::Internal("a partition is not fetched".to_owned()))
    }

    fn expects_more(&self, cursor: &KafkaCursor, partition: &Partition) -> bool {
        let quiet_ms = self.clock.now().0.saturating_sub(cursor.active.0);
        !self.reading.closes_windows
            && partition.stop.is_none_or(|stop| cursor.offset < stop)
            && self.idle_timeout.is_none_or(|timeout| quiet_ms < timeout.as_millis() as i64)
    }

    fn update(&self, cursor: &mut KafkaCursor, partition: &Partition) {
        if cursor.listed.is_none() {
            cursor.offset = partition.start;
        }
        let (fetch, mut end) = (partition.fetch.lock(), partition.target);
        if self.reading.follows {
            // Up to either, a record or the partition's end is sure to come.
            end = end.max(cursor.offset + i64::from(!fetch.queue.is_empty()));
            end = end.max(if fetch.is_at_end { 0 } else { fetch.queue.high_watermark() });
        }
        cursor.listed = Some((end.max(cursor.offset), partition.target));
        cursor.expects_more = self.expects_more(cursor, partition);
    }
}

impl Input for KafkaInput {
    type Cursor = KafkaCursor;
    type Block = Messages;

    const IS_SPREAD: bool = true;
    const IS_DIVIDED: bool = true;

    fn add_reader(&self, waker: &Waker) {
        self.shared.signal.readers.lock().push(waker.clone());
    }

    fn take_news(&self) -> bool {
        self.shared.signal.has_news.swap(false, SeqCst)
    }

    fn look(&self) {
        self.shared.asked.fetch_add(1, SeqCst);
        // A watcher that has ended has left its failure.
        _ = self.looks.send(());
    }

    fn resume(&self) {
        self.shared.resumes.store(true, SeqCst);
    }

    fn is_awaited(&self) -> bool {
        self.listed.load(SeqCst) < self.shared.asked.load(SeqCst)
    }

    fn list(&self, known: &mut BTreeMap<u64, KafkaCursor>) -> Result<Vec<KafkaCursor>> {
        if let Some((looks, commits)) = self.unstarted.lock().take() {
            let stored = known.values().map(|cursor| (cursor.id.clone(), cursor.offset)).collect();
            let (table, cluster, shared) =
                (Arc::clone(&self.table), self.cluster.clone(), Arc::clone(&self.shared));
            Watcher { table, cluster, reading: self.reading, share: self.share, shared, stored }
                .start(looks, commits)?;
        }
        let findings = self.shared.findings.lock();
        findings.failure.clone().map_or(Ok(()), Err)?;
        self.listed.store(findings.answered, SeqCst);
        if findings.answered == 0 {
            known.values_mut().for_each(|cursor| cursor.expects_more = true);
            return Ok(Vec::new());
        }
        let mut unmatched: BTreeMap<_, _> = findings.partitions.iter().collect();
        let gone = known
            .extract_if(.., |_, cursor| !unmatched.contains_key(&cursor.id))
            .last()
            .map(|(_, cursor)| cursor.name);
        for cursor in known.values_mut() {
            unmatched.remove(&cursor.id).into_iter().for_each(|partition| self.update(cursor, partition));
        }
        if let (Some(gone), Topics::Named(_), false) = (gone, &self.table.topics, self.table.skips_lost) {
            return Err(Error::Input(format!(
                "{gone} is gone, as if the topic was made anew. To go on without it, set 'on-lost-offsets' = 'skip' on table `{}`",
                self.table.name
            )));
        }
        let start = |(id, partition): (&PartitionId, &Partition)| {
            let name = format!("topic `{}`, partition {}", id.0, id.1);
            let mut cursor = KafkaCursor {
                name,
                id: id.clone(),
                offset: 0,
                active: self.clock.now(),
                listed: None,
                expects_more: false,
            };
            self.update(&mut cursor, partition);
            cursor
        };
        Ok(unmatched.into_iter().map(start).collect())
    }

    fn listing_interval(&self) -> Option<Duration> {
        self.idle_timeout
            .map(|timeout| (timeout / 4).clamp(Duration::from_millis(10), Duration::from_secs(1)))
    }

    fn can_read(&self, cursor: &KafkaCursor) -> bool {
        !self.partition(cursor).is_ok_and(|partition| partition.fetch.lock().queue.is_empty())
    }

    fn read(&self, cursor: &mut KafkaCursor) -> Result<Read<Messages>> {
        let (partition, (end, target)) = (self.partition(cursor)?, cursor.listed.unwrap_or_default());
        let limit = if self.reading.follows { i64::MAX } else { end };
        let (fetch, mut block) = (&mut *partition.fetch.lock(), self.decoder.messages(cursor.id.clone()));
        fetch.queue.take(&self.cluster, |event| {
            (cursor.offset, fetch.is_at_end) = match event {
                Event::End(offset) => (offset.max(cursor.offset), true),
                Event::Record(record) if record.offset() >= limit => {
                    cursor.offset = cursor.offset.max(limit);
                    return Ok(ControlFlow::Break(()));
                }
                Event::Record(_) if block.len() >= self.batch_rows || block.bytes() >= BLOCK_BYTES => {
                    return Ok(ControlFlow::Break(()));
                }
                Event::Record(record) => {
                    block.push(record);
                    (record.offset() + 1, false)
                }
            };
            Ok(ControlFlow::Continue(()))
        })?;
        // What is left up to the high watermark is in a transaction that is still open.
        if fetch.is_at_end && cursor.offset >= target {
            cursor.listed = Some((cursor.offset, target));
        }
        if cursor.remaining() == 0 && self.reading.follows && !fetch.queue.is_empty() {
            self.shared.signal.has_news.store(true, SeqCst);
        }
        if block.len() > 0 {
            cursor.active = self.clock.now();
        }
        cursor.expects_more = self.expects_more(cursor, &partition);
        Ok(if block.len() > 0 { Read::Block(block) } else { Read::End })
    }

    fn is_past_listing(&self, _: &KafkaCursor) -> bool {
        self.reading.follows
    }

    fn decode(&self, block: Messages, rejects: &mut Rejects) -> Result<Decoded> {
        self.decoder.decode(block, rejects).map(Decoded::of)
    }

    fn on_barrier(&self, moved: &[&KafkaCursor], barrier: &Barrier, checkpoint: &mut Checkpoint) {
        let Some(commits) = self.commits.clone().filter(|_| barrier.flush || !moved.is_empty()) else {
            return;
        };
        let offsets = moved.iter().map(|cursor| (cursor.id.clone(), cursor.offset)).collect();
        let (done, on_done) = barrier.flush.then(mpsc::channel).unzip();
        checkpoint.after_commit(move || {
            if let (Ok(()), Some(on_done)) = (commits.send((offsets, done)), on_done) {
                _ = on_done.recv_timeout(GROUP_WAIT);
            }
            Ok(())
        });
    }
}
