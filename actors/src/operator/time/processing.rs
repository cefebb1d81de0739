//! Processing time, as event time: rows get the clock's reading, and the watermark follows the clock.
//!
//! The last reading is stored, so time does not go back with the system's clock. The watermark moves
//! with each chunk and each barrier, and goes to the end when bounded input does.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::TimestampMillisecondArray;

use crate::Result;
use crate::barrier::Barrier;
use crate::clock::Clock;
use crate::message::{Chunk, EventTime};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Checkpoint, StateSpace, StateTableId, record};

/// Overwrites a `PROCTIME()` column.
pub struct ProcessingTime {
    column: usize,
    clock: Clock,
    table: StateTableId,
    /// No other actor of this run writes the record of this name.
    record: [u8; 2],
    /// No row gets an earlier time.
    now: EventTime,
    ended: bool,
    output: VecDeque<Output>,
}

impl ProcessingTime {
    /// Overwrites `column`.
    pub fn new(space: &StateSpace<'_>, column: usize) -> Result<Self> {
        let readings = record::list::<EventTime>(&space.environment.store, space.id, &[])?;
        Ok(Self {
            column,
            clock: space.environment.clock.clone(),
            table: space.id,
            record: space.vnodes.first().0.to_be_bytes(),
            now: readings.into_iter().map(|(_, time)| time).max().unwrap_or(EventTime::START),
            ended: false,
            output: VecDeque::new(),
        })
    }

    fn advance(&mut self, now: EventTime) {
        if now > self.now && !self.ended {
            self.now = now;
            self.output.push_back(Output::Watermark(now));
        }
    }
}

impl Operator for ProcessingTime {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.advance(self.clock.now());
        let mut columns = chunk.columns().to_vec();
        let times = TimestampMillisecondArray::from_value(self.now.0, chunk.len());
        columns[self.column] = Arc::new(times.with_data_type(columns[self.column].data_type().clone()));
        self.output.push_back(Output::Chunk(chunk.with_stamps(None).with_columns(columns)?));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.ended = watermark == EventTime::END;
        self.output.extend(self.ended.then_some(Output::Watermark(watermark)));
        Ok(())
    }

    /// Moves past the epoch's rows, so that none of them is still waiting for its own millisecond to end.
    fn on_barrier(&mut self) -> Result<()> {
        self.advance(self.clock.now().max(EventTime(self.now.0 + 1)));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(self.output.pop_front())
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.put_record(self.table, &self.record, &self.now)
    }
}
