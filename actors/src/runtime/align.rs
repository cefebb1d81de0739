//! Merges an actor's input edges into one stream.
//!
//! An edge that has delivered a barrier is not read again until every edge has, so nothing of the
//! next epoch gets ahead of it. The merged watermark is the least of the edges'.

use std::time::Instant;

use metrics::Histogram;

use super::edge::EdgeReceiver;
use crate::barrier::Message;
use crate::message::EventTime;

struct Input {
    edge: EdgeReceiver,
    watermark: EventTime,
    at_barrier: bool,
}

pub(super) struct Aligner {
    inputs: Vec<Input>,
    /// Edges take turns, so that none starves.
    turn: usize,
    watermark: EventTime,
    /// When the first edge delivered the barrier that it waits for.
    aligning_since: Option<Instant>,
    alignment: Histogram,
}

impl Aligner {
    pub(super) fn new(edges: Vec<EdgeReceiver>, alignment: Histogram) -> Self {
        let inputs = edges
            .into_iter()
            .map(|edge| Input { edge, watermark: EventTime::START, at_barrier: false })
            .collect();
        Self { inputs, turn: 0, watermark: EventTime::START, aligning_since: None, alignment }
    }

    /// The next message, or `None` if every edge that may be read is empty.
    pub(super) fn next(&mut self) -> Option<Message> {
        let mut silent = 0;
        while silent < self.inputs.len() {
            self.turn = (self.turn + 1) % self.inputs.len();
            let input = &mut self.inputs[self.turn];
            let Some(message) = (!input.at_barrier).then(|| input.edge.try_receive()).flatten() else {
                silent += 1;
                continue;
            };
            silent = 0;
            match message {
                Message::Chunk(_) => return Some(message),
                Message::Watermark(watermark) => {
                    input.watermark = watermark;
                    let least = self.inputs.iter().map(|input| input.watermark).min()?;
                    if least > self.watermark {
                        self.watermark = least;
                        return Some(Message::Watermark(least));
                    }
                }
                Message::Barrier(_) => {
                    input.at_barrier = true;
                    let since = *self.aligning_since.get_or_insert_with(Instant::now);
                    if self.inputs.iter().all(|input| input.at_barrier) {
                        self.aligning_since = None;
                        self.alignment.record(since.elapsed());
                        self.inputs.iter_mut().for_each(|input| input.at_barrier = false);
                        return Some(message);
                    }
                }
            }
        }
        None
    }
}
