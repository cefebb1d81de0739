//! An edge: an ordered channel from one actor to another, bounded in messages and in bytes.
//!
//! Neither end ever blocks. A message wakes the receiver, and taking one wakes a sender that waits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_channel::{Receiver, Sender, TrySendError};

use crate::barrier::Message;
use crate::waker::Waker;

const MAX_MESSAGES: usize = 64;

#[derive(Default)]
struct Load {
    bytes: AtomicUsize,
    sender_waits: AtomicBool,
}

/// An edge that takes messages while it holds less than `max_bytes`.
pub(super) fn edge(max_bytes: usize, sender: Waker, receiver: Waker) -> (EdgeSender, EdgeReceiver) {
    let (send, receive) = crossbeam_channel::bounded(MAX_MESSAGES);
    let load = Arc::new(Load::default());
    (
        EdgeSender { channel: send, load: Arc::clone(&load), max_bytes, receiver, unsent: VecDeque::new() },
        EdgeReceiver { channel: receive, load, sender },
    )
}

pub(super) struct EdgeSender {
    channel: Sender<(Message, usize)>,
    load: Arc<Load>,
    max_bytes: usize,
    receiver: Waker,
    /// What did not fit. The actor makes no more output until this is empty.
    unsent: VecDeque<Message>,
}

impl EdgeSender {
    pub(super) fn push(&mut self, message: Message) {
        self.unsent.push_back(message);
    }

    /// Sends what fits, and returns whether that was all.
    pub(super) fn flush(&mut self) -> bool {
        while let Some(message) = self.unsent.pop_front() {
            // Set before looking for room, so that room made just after the look still wakes us.
            self.load.sender_waits.store(true, SeqCst);
            if let Some(message) = self.try_send(message) {
                self.unsent.push_front(message);
                return false;
            }
            self.load.sender_waits.store(false, SeqCst);
            self.receiver.wake();
        }
        true
    }

    /// Hands the message back if the edge is full.
    fn try_send(&self, message: Message) -> Option<Message> {
        if self.load.bytes.load(SeqCst) >= self.max_bytes {
            return Some(message);
        }
        let bytes = if let Message::Chunk(chunk) = &message { chunk.size_bytes() } else { 0 };
        self.load.bytes.fetch_add(bytes, SeqCst);
        // A receiver that is gone has failed, and its flow is about to stop.
        let (TrySendError::Full((message, _)) | TrySendError::Disconnected((message, _))) =
            self.channel.try_send((message, bytes)).err()?;
        self.load.bytes.fetch_sub(bytes, SeqCst);
        Some(message)
    }
}

pub(super) struct EdgeReceiver {
    channel: Receiver<(Message, usize)>,
    load: Arc<Load>,
    sender: Waker,
}

impl EdgeReceiver {
    pub(super) fn try_receive(&self) -> Option<Message> {
        let (message, bytes) = self.channel.try_recv().ok()?;
        self.load.bytes.fetch_sub(bytes, SeqCst);
        if self.load.sender_waits.load(SeqCst) {
            self.sender.wake();
        }
        Some(message)
    }
}
