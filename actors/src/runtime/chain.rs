//! A chain of fused operators.
//!
//! The last operator with output always goes first, so at most one slice waits between any two.
//! A barrier passes an operator once that has emitted everything and committed its state.

use std::sync::Arc;
use std::time::Instant;

use super::meter::{Meter, Stopwatch};
use crate::Result;
use crate::barrier::{Barrier, Message};
use crate::operator::{Operator, Output};
use crate::state::Checkpoint;

/// An operator, and its meter if it is one that `EXPLAIN` shows.
pub(super) type Metered = (Box<dyn Operator>, Option<Arc<Meter>>);

struct Stage {
    operator: Box<dyn Operator>,
    meter: Option<Arc<Meter>>,
    /// A barrier that waits for the operator's output.
    barrier: Option<Barrier>,
}

/// What one step of a chain did.
pub(super) enum Step {
    /// A message moved from one operator to the next.
    Moved,
    /// A message left the last operator.
    Emitted(Message),
    /// An operator waits for another thread. It is the one at this place.
    Waiting(usize),
    /// Nothing is left: the chain wants input.
    Drained,
}

pub(super) struct Chain {
    worker: usize,
    stages: Vec<Stage>,
    pub(super) stopwatch: Stopwatch,
    /// Only the first `busy` stages can have output.
    busy: usize,
    /// The input of a chain with no operator.
    passing: Option<Message>,
    /// Rows that reached the last operator since this was reset.
    pub(super) rows_into_last: u64,
    /// The current epoch's share of the commit.
    pub(super) checkpoint: Checkpoint,
}

impl Chain {
    pub(super) fn new(worker: usize, operators: Vec<Metered>, checkpoint: Checkpoint) -> Self {
        let stages =
            operators.into_iter().map(|(operator, meter)| Stage { operator, meter, barrier: None }).collect();
        let stopwatch = Stopwatch(Instant::now());
        Self { worker, stages, stopwatch, busy: 0, passing: None, rows_into_last: 0, checkpoint }
    }

    /// Its operators' meters, in order.
    pub(super) fn meters(&self) -> impl Iterator<Item = &Option<Arc<Meter>>> {
        self.stages.iter().map(|stage| &stage.meter)
    }

    /// Whether the last operator can take more.
    pub(super) fn is_ready(&mut self) -> bool {
        self.stages.last_mut().is_none_or(|stage| stage.operator.is_ready())
    }

    /// Gives a drained chain its next input.
    pub(super) fn accept(&mut self, message: Message) -> Result<()> {
        self.passing = self.deliver(0, message)?;
        Ok(())
    }

    pub(super) fn step(&mut self) -> Result<Step> {
        while let Some(last) = self.busy.checked_sub(1) {
            let stage = &mut self.stages[last];
            if stage.operator.is_waiting() {
                return Ok(Step::Waiting(last));
            }
            let output = stage.operator.next_output()?;
            self.stopwatch.lap(&stage.meter);
            let message = match output {
                Some(Output::Chunk(chunk)) => {
                    stage.meter.iter().for_each(|meter| meter.rows_out.add(chunk.len()));
                    Message::Chunk(chunk)
                }
                Some(Output::Watermark(watermark)) => Message::Watermark(watermark),
                None => {
                    let Some(barrier) = stage.barrier.take() else {
                        self.busy = last;
                        continue;
                    };
                    stage.operator.commit(barrier.clone(), &mut self.checkpoint)?;
                    stage
                        .meter
                        .iter()
                        .for_each(|meter| meter.set_due(self.worker, stage.operator.next_due()));
                    self.stopwatch.lap(&stage.meter);
                    Message::Barrier(barrier)
                }
            };
            return Ok(self.deliver(last + 1, message)?.map_or(Step::Moved, Step::Emitted));
        }
        Ok(self.passing.take().map_or(Step::Drained, Step::Emitted))
    }

    /// Gives `message` to the stage `index`, or hands it back if the chain ends there.
    fn deliver(&mut self, index: usize, message: Message) -> Result<Option<Message>> {
        if matches!(&message, Message::Chunk(chunk) if chunk.is_empty()) {
            return Ok(None);
        }
        let is_last = index + 1 == self.stages.len();
        let Some(stage) = self.stages.get_mut(index) else { return Ok(Some(message)) };
        self.busy = index + 1;
        match message {
            Message::Chunk(chunk) => {
                self.rows_into_last += if is_last { chunk.len() as u64 } else { 0 };
                stage.meter.iter().for_each(|meter| meter.rows_in.add(chunk.len()));
                stage.operator.on_chunk(chunk, &mut self.checkpoint.rejects)?;
            }
            Message::Watermark(watermark) => stage.operator.on_watermark(watermark)?,
            Message::Barrier(barrier) => {
                stage.barrier = Some(barrier);
                stage.operator.on_barrier()?;
            }
        }
        self.stopwatch.lap(&stage.meter);
        Ok(None)
    }
}
