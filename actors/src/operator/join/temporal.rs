//! Joins each left row with the version of its key that was in force at its time.
//!
//! After its values, an input has its event time. Rows of both sides wait in one queue until the
//! watermark is strictly past them, and versions go before probes of the same time. Each key then keeps
//! its one current version. A version that was behind its partition's watermark counts from that watermark
//! on, since earlier probes may or may not have left.

use arrow::array::{Array, AsArray};

use super::{HEAD, Join, LEFT, RIGHT, Results};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime, event_times};
use crate::operator::time::Frontier;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Checkpoint, Expiry, Item, KeyedRows, RowCodec, StateSpace, TimeQueue, VirtualNode, cut_short,
    number_bytes, take_number,
};

/// The first byte of an item's name.
const VERSION: u8 = 0;
const PROBE: u8 = 1;
const NANOS_BYTES: usize = 4;

/// An inner or a left join.
pub struct TemporalJoin {
    join: Join,
    codecs: [RowCodec; 2],
    /// An item's name is (nanoseconds, its side, its arrival, its key). Its value is (its time, whether it retracts, whether it can match, its row).
    queue: TimeQueue,
    /// By key, the value of its last version's item.
    current: KeyedRows,
    arrivals: Arrivals,
    expiry: Expiry,
    frontier: Frontier,
    batch_rows: usize,
    results: Results,
}

/// An item's value.
struct Change<'a> {
    time: (i64, &'a [u8]),
    retracts: bool,
    can_match: bool,
    row: &'a [u8],
}

impl<'a> Change<'a> {
    fn read(mut value: &'a [u8]) -> Result<Self> {
        let time = (take_number(&mut value)?, value.split_off(..NANOS_BYTES).ok_or_else(cut_short)?);
        let (&[retracts, can_match], row) = value.split_first_chunk().ok_or_else(cut_short)?;
        Ok(Self { time, retracts: retracts == 1, can_match: can_match == 1, row })
    }
}

impl TemporalJoin {
    /// The left side has no late row.
    pub fn new(space: &StateSpace<'_>, join: Join) -> Result<Self> {
        let queue = TimeQueue::open(space, 0)?;
        Ok(Self {
            codecs: join.codecs()?,
            join,
            frontier: Frontier::new(queue.watermark()),
            queue,
            current: KeyedRows::open(space, 1)?,
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
            batch_rows: space.environment.batch_rows,
            results: Results::default(),
        })
    }

    fn release(&mut self, items: &[Item]) -> Result<()> {
        let (mut probes, mut rows, mut versions) = (Vec::new(), Vec::new(), Vec::new());
        for item in items {
            let (head, key) =
                item.name().split_at_checked(NANOS_BYTES + 1 + Arrivals::BYTES).ok_or_else(cut_short)?;
            let (change, current) = (Change::read(item.value())?, self.current.get(key, &[])?);
            let version = current.as_ref().map(|entry| Change::read(entry.value())).transpose()?;
            if head[NANOS_BYTES] == PROBE {
                if change.can_match && version.is_some_and(|version| !version.retracts) {
                    rows.push(probes.len() as u32);
                    versions.extend(current);
                }
                probes.push(change);
            } else if version.is_none_or(|version| version.time <= change.time) {
                self.current.put(key, &[], item.value())?;
                self.expiry.touch(key, &[])?;
            }
        }
        let own = self.codecs[LEFT].decode(probes.iter().map(|probe| probe.row))?;
        let versions =
            versions.iter().map(|entry| Ok(Change::read(entry.value())?.row)).collect::<Result<Vec<_>>>()?;
        let others = self.codecs[RIGHT].decode(versions)?;
        let passed = self.join.test(LEFT, &own, &rows, &others)?;
        self.results = Results::over(LEFT, own, others);
        let mut pairs = passed.set_indices().peekable();
        for (row, probe) in probes.iter().enumerate() {
            let sign = if probe.retracts { -1 } else { 1 };
            match pairs.next_if(|&pair| rows[pair] as usize == row) {
                Some(pair) => self.results.pair(self.join.kind, LEFT, row, pair, sign),
                None => self.results.alone(self.join.kind, LEFT, row, false, sign),
            }
        }
        self.current.account();
        Ok(())
    }
}

impl Operator for TemporalJoin {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        let (side, columns) = (chunk.side(), chunk.columns());
        let (keys, can_match) = (columns[0].as_binary::<i32>(), columns[1].as_boolean());
        let values = self.codecs[side].encode(&columns[HEAD..], chunk.len())?;
        let time = &columns[HEAD + self.join.types[side].len()];
        let (times, nanos) = (event_times(time)?, crate::message::nanos_past_millis(time)?);
        for row in (0..chunk.len()).filter(|&row| side == LEFT || can_match.value(row)) {
            if times.is_null(row) {
                rejects.null_time(&chunk, row)?;
                continue;
            }
            let (key, time, nanos) =
                (keys.value(row), times.value(row), (nanos.value(row) as u32).to_be_bytes());
            let seen = chunk.stamps().map_or(i64::MIN, |stamps| stamps[row]).max(self.frontier.watermark.0);
            let name = [
                &if time < seen { [0; NANOS_BYTES] } else { nanos }[..],
                &[if side == LEFT { PROBE } else { VERSION }],
                &self.arrivals.next(),
                key,
            ];
            let flags = [chunk.kind(row).retracts(), can_match.value(row)].map(u8::from);
            self.queue.push(Item::new(
                VirtualNode::of(key),
                time.max(seen),
                &name,
                &[&number_bytes(time), &nanos, &flags, values.value(row)],
            ));
        }
        self.queue.account();
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.frontier.advance(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if let Some(output) = self.results.next(self.join.kind, self.batch_rows)? {
            return Ok(Some(output));
        }
        let items = self.queue.pop_many(self.frontier.watermark.0, self.batch_rows)?;
        if items.is_empty() {
            self.queue.account();
            return Ok(self.frontier.forward(0));
        }
        self.release(&items).map(|()| Some(Output::nothing()))
    }

    fn next_due(&self) -> Option<EventTime> {
        self.queue.next_due()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit_with(&mut self.current, checkpoint)?;
        self.queue.commit(self.frontier.watermark, checkpoint)
    }
}
