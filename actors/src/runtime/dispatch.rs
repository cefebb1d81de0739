//! Sends an actor's output on: rows to the actor that owns them, watermarks and barriers to all.

use std::sync::Arc;

use arrow::array::{AsArray, UInt32Array};

use super::Meter;
use super::edge::EdgeSender;
use crate::Result;
use crate::barrier::Message;
use crate::message::Chunk;
use crate::state::VirtualNode;

/// How rows go from one fragment's actors to the next one's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exchange {
    /// To the actor on the same worker.
    Forward,
    /// To the owner of the virtual node of the encoded key in column 0.
    Hash {
        /// The leading bytes of the key that are left out of the hash.
        unhashed_bytes: usize,
    },
}

/// The rows of `chunk` that a hash exchange sends to each of some `owners`.
pub fn rows_by_owner(chunk: &Chunk, unhashed_bytes: usize, owners: usize) -> Vec<Vec<u32>> {
    let (keys, mut rows) = (chunk.columns()[0].as_binary::<i32>(), vec![Vec::new(); owners]);
    for row in 0..chunk.len() {
        rows[VirtualNode::of(&keys.value(row)[unhashed_bytes..]).worker(owners)].push(row as u32);
    }
    rows
}

pub(super) struct Dispatcher {
    pub(super) exchange: Exchange,
    /// By worker for a hash exchange; one for a forward exchange; none at the end of a flow.
    pub(super) edges: Vec<EdgeSender>,
    pub(super) meter: Option<Arc<Meter>>,
}

impl Dispatcher {
    pub(super) fn push(&mut self, message: Message) -> Result<()> {
        if let (Message::Chunk(chunk), Some(meter)) = (&message, &self.meter) {
            meter.rows_in.add(chunk.len());
            meter.rows_out.add(chunk.len());
        }
        match (&message, self.exchange) {
            (Message::Chunk(chunk), Exchange::Hash { unhashed_bytes }) if self.edges.len() > 1 => {
                let rows = rows_by_owner(chunk, unhashed_bytes, self.edges.len());
                for (edge, rows) in self.edges.iter_mut().zip(rows).filter(|(_, rows)| !rows.is_empty()) {
                    edge.push(Message::Chunk(chunk.take(&UInt32Array::from(rows))?));
                }
            }
            _ => self.edges.iter_mut().for_each(|edge| edge.push(message.clone())),
        }
        Ok(())
    }

    /// Sends what fits on every edge, and returns whether that was all.
    pub(super) fn flush(&mut self) -> bool {
        self.edges.iter_mut().map(EdgeSender::flush).filter(|&all_sent| !all_sent).count() == 0
    }
}
