//! Commits each epoch of a partition as one Kafka transaction: its output, its rows for other partitions, and its changes of state.
//! Positions in the inputs are state, so they are among those.
//!
//! A record of the log is the format in one byte, a byte that is 1 in the last of an epoch, and then a stretch of [changes].

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use metrics::Counter;
use tidegate_actors::barrier::Barrier;
use tidegate_actors::message::Chunk;
use tidegate_actors::metrics::{CLUSTER_WRITTEN, SINK_TRANSACTIONS};
use tidegate_actors::operator::Operator;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{Entry, Journal};
use tidegate_actors::state::{Checkpoint, Share};
use tidegate_actors::waker::Waker;
use tidegate_actors::{Error, Result};

use super::changes;
use super::partition::Host;
use super::restore::Position;
use crate::connector::kafka::send_records;
use crate::connector::kafka::writer::{NewRecord, Writer};
use crate::connector::remote::Remote;

pub(super) const LOG_FORMAT: u8 = 1;
/// Hosted brokers allow no more.
pub(super) const MAX_RECORD_BYTES: usize = 8_000_000;
const LOG_RECORD_BYTES: usize = 512 << 10;
/// An open transaction holds up the readers of its topics, so none begins before its epoch ends unless this much waits.
const MAX_HELD_BYTES: usize = 1 << 20;
/// An operator waits while this much of its output has not been sent. It must be more than what is held.
const MAX_POSTED_BYTES: usize = 2 * MAX_HELD_BYTES;

pub(super) enum Load {
    /// For a partition of a shuffle's topic.
    Message { topic: Arc<str>, partition: u32, bytes: Vec<u8> },
    /// For the sink.
    Records(Chunk),
}

/// What one operator has posted, and is not sent.
struct Posted {
    bytes: AtomicUsize,
    waker: Waker,
}

pub(super) struct Parcel {
    /// How many barriers came before it in this run.
    round: u64,
    load: Load,
    bytes: usize,
    posted: Arc<Posted>,
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if self.posted.bytes.fetch_sub(self.bytes, SeqCst) >= MAX_POSTED_BYTES {
            self.posted.waker.wake();
        }
    }
}

/// What the actors of a run send to its journal. An epoch's parcels come before its entry.
pub(super) enum Note {
    Parcel(Parcel),
    Entry(Box<Entry>),
}

pub(super) struct Inbox {
    pub(super) share: Share,
    pub(super) notes: Sender<Note>,
}

impl Journal for Inbox {
    fn share(&self) -> Share {
        self.share
    }

    fn append(&self, entry: Entry) {
        // With no receiver, the run is being stopped.
        drop(self.notes.send(Note::Entry(Box::new(entry))));
    }
}

/// One operator's way into the transactions.
pub(super) struct Post {
    notes: Sender<Note>,
    round: u64,
    posted: Arc<Posted>,
}

impl Post {
    pub(super) fn new(notes: &Sender<Note>, waker: &Waker) -> Self {
        Self {
            notes: notes.clone(),
            round: 0,
            posted: Arc::new(Posted { bytes: 0.into(), waker: waker.clone() }),
        }
    }

    pub(super) fn send(&self, load: Load) {
        let bytes = match &load {
            Load::Message { bytes, .. } => bytes.len(),
            Load::Records(records) => records.size_bytes(),
        };
        self.posted.bytes.fetch_add(bytes, SeqCst);
        drop(self.notes.send(Note::Parcel(Parcel {
            round: self.round,
            load,
            bytes,
            posted: Arc::clone(&self.posted),
        })));
    }

    pub(super) fn pass_barrier(&mut self) {
        self.round += 1;
    }

    pub(super) fn has_room(&self) -> bool {
        self.posted.bytes.load(SeqCst) < MAX_POSTED_BYTES
    }
}

/// The sink of a flow that writes to a topic.
pub(super) struct TopicSink {
    pub(super) remote: Arc<dyn Remote>,
    pub(super) post: Post,
}

impl Operator for TopicSink {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        self.remote.encode(chunk, rejects).map(|records| self.post.send(Load::Records(records)))
    }

    fn commit(&mut self, _: Barrier, _: &mut Checkpoint) -> Result<()> {
        self.post.pass_barrier();
        Ok(())
    }

    fn is_ready(&mut self) -> bool {
        self.post.has_room()
    }
}

/// After an error it is dropped, which gives up its transaction.
pub(super) struct Transactions<'a> {
    host: &'a Host,
    writer: &'a Writer,
    notes: Receiver<Note>,
    position: Position,
    /// The parcels that are not sent, by round, from that of the next commit on.
    waiting: VecDeque<Vec<Parcel>>,
    round: u64,
    /// Of the first of those.
    held_bytes: usize,
    is_open: bool,
    has_output: bool,
    /// Bytes for the log, and for shuffles.
    written: [Counter; 2],
    deliveries: Counter,
}

impl<'a> Transactions<'a> {
    pub(super) fn new(host: &'a Host, writer: &'a Writer, position: Position, notes: Receiver<Note>) -> Self {
        let metrics = &host.blueprint.metrics;
        Self {
            host,
            writer,
            notes,
            position,
            waiting: VecDeque::new(),
            round: 0,
            held_bytes: 0,
            is_open: false,
            has_output: false,
            written: ["log", "shuffle"].map(|to| metrics.labelled("to", to).counter(CLUSTER_WRITTEN)),
            deliveries: host
                .blueprint
                .topic
                .as_ref()
                .map_or_else(Counter::noop, |_| metrics.counter(SINK_TRANSACTIONS)),
        }
    }

    /// Handles one note, if one comes within `wait`.
    pub(super) fn work(&mut self, wait: Duration) -> Result<()> {
        match self.notes.recv_timeout(wait) {
            Ok(Note::Parcel(parcel)) => {
                let place = (parcel.round - self.round) as usize;
                self.waiting.resize_with(self.waiting.len().max(place + 1), Vec::new);
                self.held_bytes += if place == 0 { parcel.bytes } else { 0 };
                self.waiting[place].push(parcel);
            }
            Ok(Note::Entry(entry)) => self.commit(*entry)?,
            Err(_) => self.writer.serve(),
        }
        if self.held_bytes >= MAX_HELD_BYTES { self.send_held() } else { Ok(()) }
    }

    fn begin(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_open, true) { Ok(()) } else { self.writer.begin() }
    }

    fn send_held(&mut self) -> Result<()> {
        self.held_bytes = 0;
        for parcel in self.waiting.front_mut().map(std::mem::take).unwrap_or_default() {
            self.begin()?;
            match &parcel.load {
                Load::Message { topic, partition, bytes } => {
                    self.writer.send(NewRecord::to(topic).partition(*partition as i32).payload(bytes))?;
                    self.written[1].increment(bytes.len() as u64);
                }
                Load::Records(records) => {
                    let sink = self
                        .host
                        .blueprint
                        .topic
                        .as_ref()
                        .and_then(|sink| Some((sink.topic()?.1, sink.only_partition())));
                    let (topic, partition) =
                        sink.ok_or_else(|| Error::Internal("records have no topic".to_owned()))?;
                    send_records(self.writer, topic, partition, records)?;
                    self.has_output = true;
                }
            }
        }
        self.writer.serve();
        Ok(())
    }

    /// Logs the changes of `entry`, and returns their size.
    fn log(&self, entry: &Entry) -> Result<usize> {
        let (mut unsent, mut logged) = (Vec::new(), 0);
        let mut send = |stretch: &[u8], is_last: bool| {
            logged += stretch.len();
            let record = [&[LOG_FORMAT, is_last.into()], stretch].concat();
            self.writer
                .send(NewRecord::to(&self.host.log).partition(self.host.share.index as i32).payload(&record))
        };
        entry.for_each_change(|change| {
            changes::put(&mut unsent, change);
            if unsent.len() >= LOG_RECORD_BYTES {
                unsent.chunks(2 * LOG_RECORD_BYTES).try_for_each(|stretch| send(stretch, false))?;
                unsent.clear();
            }
            Ok(())
        })?;
        send(&unsent, true).map(|()| logged)
    }

    fn commit(&mut self, entry: Entry) -> Result<()> {
        self.send_held()?;
        let mut position = None;
        if self.is_open || !entry.is_empty() {
            self.begin()?;
            let logged = self.log(&entry)?;
            self.writer.commit()?;
            self.is_open = false;
            self.written[0].increment(logged as u64);
            self.deliveries.increment(std::mem::take(&mut self.has_output).into());
            self.position = self.position.after(self.writer.last_offset(), logged);
            position = Some(self.position.write(self.host.owner())?);
        }
        entry.accept(position);
        self.waiting.pop_front();
        self.round += 1;
        self.held_bytes = self.waiting.front().into_iter().flatten().map(|parcel| parcel.bytes).sum();
        Ok(())
    }
}

impl Drop for Transactions<'_> {
    fn drop(&mut self) {
        if self.is_open {
            self.writer.abort();
        }
    }
}
