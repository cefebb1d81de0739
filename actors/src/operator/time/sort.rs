//! Holds rows until the watermark is strictly past them, and releases them in the order of their times.
//!
//! Input and output are (key, sort key, values...). Rows of one millisecond go by their sort keys and
//! then as they arrived. The state is cleaned by range.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::DataType;

use super::Frontier;
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime, event_times};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Arrivals, Checkpoint, Item, RowCodec, StateSpace, TimeQueue, VirtualNode, take_piece};

/// Sorts append-only rows, none of which is late.
pub struct SortByTime {
    time: usize,
    keeps_peers: bool,
    codec: RowCodec,
    queue: TimeQueue,
    arrivals: Arrivals,
    frontier: Frontier,
    batch_rows: usize,
}

impl SortByTime {
    /// The values have `types`, and their column `time` is the event time. If it `keeps_peers`, one key's equal rows are never in two chunks.
    pub fn new(space: &StateSpace<'_>, types: &[DataType], time: usize, keeps_peers: bool) -> Result<Self> {
        let queue = TimeQueue::open(space, 0)?;
        Ok(Self {
            time,
            keeps_peers,
            codec: RowCodec::for_values(types)?,
            frontier: Frontier::new(queue.watermark()),
            queue,
            arrivals: space.arrivals(),
            batch_rows: space.environment.batch_rows,
        })
    }
}

/// An item's name is (key, sort key, arrival).
fn peers(item: &Item) -> &[u8] {
    &item.name()[..item.name().len().saturating_sub(Arrivals::BYTES)]
}

impl Operator for SortByTime {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let (keys, orders) = (chunk.columns()[0].as_binary::<i32>(), chunk.columns()[1].as_binary::<i32>());
        let columns = &chunk.columns()[2..];
        let (times, values) = (event_times(&columns[self.time])?, self.codec.encode(columns, chunk.len())?);
        for row in 0..chunk.len() {
            let key = keys.value(row);
            let name = [&(key.len() as u32).to_le_bytes(), key, orders.value(row), &self.arrivals.next()];
            self.queue.push(Item::new(VirtualNode::of(key), times.value(row), &name, &[values.value(row)]));
        }
        self.queue.account();
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.frontier.advance(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let mut items = self.queue.pop_many(self.frontier.watermark.0, self.batch_rows)?;
        while let Some(last) = items.last().filter(|_| self.keeps_peers)
            && let Some(peer) = self.queue.pop_if(last.time() + 1, |next| peers(next) == peers(last))?
        {
            items.push(peer);
        }
        if items.is_empty() {
            self.queue.account();
            return Ok(self.frontier.forward(0));
        }
        let mut orders: Vec<&[u8]> = items.iter().map(peers).collect();
        let keys = orders.iter_mut().map(take_piece).collect::<Result<Vec<_>>>()?;
        let mut columns =
            Vec::from([keys, orders].map(|bytes| Arc::new(BinaryArray::from_vec(bytes)) as ArrayRef));
        columns.extend(self.codec.decode(items.iter().map(Item::value))?);
        Ok(Some(Output::Chunk(Chunk::new(columns, items.len())?)))
    }

    fn next_due(&self) -> Option<EventTime> {
        self.queue.next_due()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.queue.commit(self.frontier.watermark, checkpoint)
    }
}
