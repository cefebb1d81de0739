//! A shuffle as a topic, which has a partition for each of the flow's.
//!
//! An outlet sends rows to their owners and, at the end of each epoch in which it moved, its watermark to all. An inlet's
//! watermark is the least of those. It stores them with its offset, so a partition that has nothing to say need say nothing.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use arrow::array::UInt32Array;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_actors::barrier::Barrier;
use tidegate_actors::message::{Chunk, EventTime};
use tidegate_actors::operator::{Operator, Output};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{ActorSetup, Source, SourceStep, rows_by_owner};
use tidegate_actors::state::{Checkpoint, Share, StateTableId, record};
use tidegate_actors::{Error, Result};

use super::Context;
use super::journal::{Load, MAX_RECORD_BYTES, Note, Post, TopicSink};
use super::partition::Host;
use super::wire::{self, Message, Progress, Rows};
use crate::connector::kafka::cluster::{Client, Consumer};
use crate::connector::kafka::queue::{Event, Queue, Signal};
use crate::connector::remote::Remote;
use crate::connector::scan::Pace;
use crate::plan::Links;

/// What an outlet gathers for all partitions together before it sends, so that messages are not tiny.
const GATHERED_BYTES: usize = 2 << 20;
/// Rows that are larger together go in several messages.
const MESSAGE_BYTES: usize = 1 << 20;

/// What an inlet stores, beside its partition's ledger.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Received {
    /// The next to be read.
    offset: i64,
    /// By sender.
    progress: Vec<Progress>,
}

fn record_key(shuffle: usize) -> Vec<u8> {
    format!("shuffle/{shuffle}").into_bytes()
}

type Fetch = (Queue, Arc<Signal>, Received);

/// The shuffles of one run of a partition.
pub(super) struct Topics {
    context: Arc<Context>,
    share: Share,
    ledger: StateTableId,
    names: Vec<Arc<str>>,
    notes: Sender<Note>,
    consumer: Option<Arc<Consumer>>,
    /// Until their inlets take them.
    fetches: Mutex<Vec<Option<Fetch>>>,
}

impl Topics {
    /// Starts to fetch each from where the partition's last commit left it.
    pub(super) fn open(host: &Host, notes: Sender<Note>) -> Result<Self> {
        let (Context { engine, kafka, info, .. }, share, ledger) =
            (&*host.context, host.share, StateTableId::ledger(host.owner()));
        let numbers = 0..host.blueprint.plan.shuffles();
        let names = Vec::from_iter(
            numbers.map(|number| Arc::<str>::from(info.shuffle_topic(host.blueprint.flow.id, number))),
        );
        let consumer =
            names.first().map(|_| kafka.consumer(&[("isolation.level", "read_committed")])).transpose()?;
        let mut fetches = Vec::new();
        for ((number, name), consumer) in names.iter().enumerate().zip(consumer.iter().cycle()) {
            let start = || Received { offset: 0, progress: vec![Progress::START; share.count as usize] };
            let (received, signal) = (
                record::get(&engine.store, ledger, &record_key(number))?.unwrap_or_else(start),
                Arc::default(),
            );
            fetches.push(Some((
                Queue::open(consumer, &(name.to_string(), share.index as i32), received.offset, &signal)?,
                signal,
                received,
            )));
        }
        Ok(Self {
            context: Arc::clone(&host.context),
            share,
            ledger,
            names,
            notes,
            consumer,
            fetches: fetches.into(),
        })
    }

    pub(super) fn serve(&self) {
        self.consumer.iter().for_each(|consumer| consumer.serve());
    }
}

impl Links for Topics {
    fn outlet(
        &self,
        shuffle: usize,
        unhashed_bytes: usize,
        actor: &ActorSetup<'_>,
        pace: Option<&Arc<Pace>>,
    ) -> Box<dyn Operator> {
        Box::new(Outlet {
            topic: Arc::clone(&self.names[shuffle]),
            share: self.share,
            unhashed_bytes,
            post: Post::new(&self.notes, actor.waker),
            gathered: (0..self.share.count).map(|_| [None, None]).collect(),
            pace: pace.cloned(),
            watermark: EventTime::START,
            told: None,
        })
    }

    fn inlet(
        &self,
        shuffle: usize,
        actor: &ActorSetup<'_>,
        pace: Option<&Arc<Pace>>,
    ) -> Result<Box<dyn Source>> {
        let fetch = self.fetches.lock().get_mut(shuffle).and_then(Option::take);
        let (queue, signal, received) =
            fetch.ok_or_else(|| Error::Internal("a shuffle is not fetched".to_owned()))?;
        signal.readers.lock().push(actor.waker.clone());
        let inlet = Inlet {
            context: Arc::clone(&self.context),
            topic: Arc::clone(&self.names[shuffle]),
            share: self.share,
            record: (self.ledger, record_key(shuffle)),
            queue,
            stored_offset: received.offset,
            received,
            pace: pace.cloned(),
            unsent: None,
            watermark: EventTime::START,
            batch_rows: actor.environment.batch_rows,
            ticket: 0,
        };
        inlet.tell_pace();
        Ok(Box::new(inlet))
    }

    fn sink(&self, remote: &Arc<dyn Remote>, actor: &ActorSetup<'_>) -> Box<dyn Operator> {
        Box::new(TopicSink { remote: Arc::clone(remote), post: Post::new(&self.notes, actor.waker) })
    }
}

struct Outlet {
    topic: Arc<str>,
    share: Share,
    unhashed_bytes: usize,
    post: Post,
    /// By receiver, and by the side of a join.
    gathered: Vec<[Option<Rows>; 2]>,
    pace: Option<Arc<Pace>>,
    watermark: EventTime,
    /// In this run.
    told: Option<Progress>,
}

impl Outlet {
    fn send(&self, receiver: usize, bytes: Vec<u8>) -> Result<()> {
        // The rest is for Kafka's own framing.
        if bytes.len() > MAX_RECORD_BYTES - 1024 {
            return Err(Error::Input(format!(
                "a row of {} bytes must cross a shuffle, and in a cluster one may have {MAX_RECORD_BYTES}; leave out or shorten its large columns",
                bytes.len()
            )));
        }
        self.post.send(Load::Message { topic: Arc::clone(&self.topic), partition: receiver as u32, bytes });
        Ok(())
    }

    fn flush(&mut self, receiver: usize, side: usize) -> Result<()> {
        self.gathered[receiver][side].take().map_or(Ok(()), |rows| self.send(receiver, rows.encode()?))
    }

    fn add(&mut self, receiver: usize, chunk: &Chunk, picked: &UInt32Array) -> Result<()> {
        let (rows, side) = (Rows::of(&chunk.take(picked)?)?, chunk.side());
        if rows.bytes > MESSAGE_BYTES && picked.len() > 1 {
            let half = picked.len() / 2;
            return [picked.slice(0, half), picked.slice(half, picked.len() - half)]
                .iter()
                .try_for_each(|picked| self.add(receiver, chunk, picked));
        }
        if self.gathered[receiver][side]
            .as_ref()
            .is_some_and(|own| !own.is_like(&rows) || own.bytes + rows.bytes > MESSAGE_BYTES)
        {
            self.flush(receiver, side)?;
        }
        let gathered = match &mut self.gathered[receiver][side] {
            Some(own) => {
                own.append(rows);
                own
            }
            none => none.insert(rows),
        };
        if gathered.bytes >= GATHERED_BYTES / self.share.count as usize {
            self.flush(receiver, side)
        } else {
            Ok(())
        }
    }
}

impl Operator for Outlet {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let by_receiver =
            rows_by_owner(&chunk, self.unhashed_bytes, self.gathered.len()).into_iter().enumerate();
        by_receiver
            .filter(|(_, rows)| !rows.is_empty())
            .try_for_each(|(receiver, rows)| self.add(receiver, &chunk, &rows.into()))
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = watermark;
        Ok(())
    }

    fn commit(&mut self, _: Barrier, _: &mut Checkpoint) -> Result<()> {
        let scans =
            self.pace.as_ref().map(|pace| pace.stands()).filter(|stands| stands.iter().any(Option::is_some));
        let progress = Progress { watermark: self.watermark, scans: scans.unwrap_or_default() };
        let is_news = *self.told.as_ref().unwrap_or(&Progress::START) != progress;
        let news = is_news.then(|| self.told.insert(progress).encode(self.share.index)).transpose()?;
        for receiver in 0..self.gathered.len() {
            self.flush(receiver, 0).and_then(|()| self.flush(receiver, 1))?;
            news.iter().try_for_each(|news| self.send(receiver, news.clone()))?;
        }
        self.post.pass_barrier();
        Ok(())
    }

    fn is_ready(&mut self) -> bool {
        self.post.has_room()
    }
}

struct Inlet {
    context: Arc<Context>,
    topic: Arc<str>,
    share: Share,
    record: (StateTableId, Vec<u8>),
    queue: Queue,
    received: Received,
    stored_offset: i64,
    pace: Option<Arc<Pace>>,
    /// The rest of a message.
    unsent: Option<Chunk>,
    /// The last that it emitted.
    watermark: EventTime,
    batch_rows: usize,
    ticket: u64,
}

impl Inlet {
    fn tell_pace(&self) {
        let others = (0..).zip(&self.received.progress).filter(|(sender, _)| *sender != self.share.index);
        self.pace
            .iter()
            .for_each(|pace| pace.hear(others.clone().map(|(_, own)| own.scans.clone()).collect()));
    }

    fn next_message(&mut self) -> Result<Option<Message>> {
        let mut next = None;
        self.queue.take(&self.context.kafka, |event| {
            match event {
                Event::Record(_) if next.is_some() => return Ok(ControlFlow::Break(())),
                Event::Record(record) => {
                    let is_ours = |message: &Message| !matches!(message, Message::Progress(sender, _) if *sender >= self.share.count);
                    next = Some(record.value().and_then(wire::decode).filter(is_ours).ok_or_else(|| {
                        Error::Corrupt(format!(
                            "offset {} of the topic `{}` is in no format that this build reads; run the same Tidegate on every node",
                            record.offset(),
                            self.topic
                        ))
                    })?);
                    self.received.offset = record.offset() + 1;
                }
                Event::End(_) => {}
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(next)
    }
}

impl Source for Inlet {
    fn poll(&mut self, _: &mut Rejects) -> Result<SourceStep> {
        if let Some(chunk) = self.unsent.take() {
            let (first, rest) = chunk.split(self.batch_rows);
            self.unsent = rest;
            return Ok(SourceStep::Output(Output::Chunk(first)));
        }
        let least = self.received.progress.iter().map(|own| own.watermark).min();
        if let Some(least) = least.filter(|&least| least > self.watermark) {
            self.watermark = least;
            return Ok(SourceStep::Output(Output::Watermark(least)));
        }
        match self.next_message()? {
            None => return Ok(SourceStep::Idle(None)),
            Some(Message::Rows(chunk)) => self.unsent = Some(chunk),
            Some(Message::Progress(sender, Progress { watermark, scans })) => {
                let own = &mut self.received.progress[sender as usize];
                // A sender that has started again may not have reached its last one yet.
                *own = Progress { watermark: watermark.max(own.watermark), scans };
                self.tell_pace();
            }
        }
        Ok(SourceStep::Worked)
    }

    fn is_at_boundary(&self) -> bool {
        self.unsent.is_none()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        let offset = self.received.offset;
        if std::mem::replace(&mut self.stored_offset, offset) != offset {
            checkpoint.put_record(self.record.0, &self.record.1, &self.received)?;
            let (context, id) =
                (Arc::clone(&self.context), (self.topic.to_string(), self.share.index as i32));
            checkpoint.after_commit(move || {
                context.may_prune(id, offset);
                Ok(())
            });
        }
        Ok(())
    }

    fn request_catch_up(&mut self, ticket: u64) {
        self.ticket = ticket;
    }

    /// There is no telling what the other partitions have yet to send.
    fn caught_up(&self) -> u64 {
        self.ticket
    }
}
