//! The first rows of each key: top-N, its form for windows, and deduplication.

use std::collections::VecDeque;

use arrow::array::{AsArray, BinaryArray, BooleanArray, UInt32Array};
use arrow::datatypes::DataType;

use super::changes::{Changes, Unmatched};
use super::time::Frontier;
use super::{Operator, Output};
use crate::Result;
use crate::barrier::Barrier;
use crate::memory::{Pool, Reservation};
use crate::message::{ChangeKind, Chunk, EventTime, event_times};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Checkpoint, Entry, Expiry, KeyedRows, RowCodec, Slot, StateSpace, TimeQueue, encode_time,
    joined, number_bytes, take_number,
};

/// What a [`TopN`] computes.
#[derive(Debug, Clone)]
pub struct Ranking {
    /// The types of the values.
    pub types: Vec<DataType>,
    /// How many rows of each key it gives; above zero.
    pub limit: usize,
    /// Whether the output's last column is each row's place. If not, it is 1, and a row that only moves is not emitted again.
    pub numbers_rows: bool,
    /// Whether the input can retract. Then all its rows are kept, and else only the first.
    pub retracts: bool,
    /// Whether of two append-only rows that tie, the one that arrived last is first.
    pub latest_wins: bool,
    /// The value that is the end of the window of a key's rows, if the key has a window.
    pub window_end: Option<usize>,
}

/// The input is (key, sort key, values...), and the output (values..., place).
///
/// An entry's sort key is the row's and then a tie-break, and its value is a count and the row. A key's
/// changes within an epoch are folded, and emitted at the barrier. A window's rows come once, when it closes.
pub struct TopN {
    ranking: Ranking,
    codec: RowCodec,
    rows: KeyedRows,
    /// The last millisecond of each key's window.
    timers: TimeQueue,
    arrivals: Arrivals,
    expiry: Expiry,
    unmatched: Unmatched,
    frontier: Frontier,
    /// How many of the keys that changed in this epoch were emitted.
    emitted: usize,
    /// Those keys' first entries at the last barrier, and how many each had.
    before: VecDeque<Entry>,
    before_counts: Vec<u32>,
    before_bytes: usize,
    memory: Reservation,
    emitting: bool,
    changes: Changes,
}

/// The first `limit` rows of `entries`, one for each copy. A value that is cut short is no row, which its decoding reports.
fn places(entries: &[Entry], limit: usize) -> impl Iterator<Item = &[u8]> {
    let copies = entries.iter().flat_map(|entry| {
        let mut row = entry.value();
        let copies = take_number(&mut row).unwrap_or(1);
        std::iter::repeat_n(row, copies as usize)
    });
    copies.take(limit)
}

/// Whether an append-only row that has just arrived comes before `entry`.
fn beats(order: &[u8], entry: &Entry, latest_wins: bool) -> bool {
    let is = order.cmp(&entry.sort()[..entry.sort().len() - Arrivals::BYTES]);
    is.is_lt() || (is.is_eq() && latest_wins)
}

impl TopN {
    /// With a window, the input has no late row.
    pub fn new(space: &StateSpace<'_>, ranking: Ranking) -> Result<Self> {
        let output = RowCodec::for_values(&[&ranking.types[..], &[DataType::Int64]].concat())?;
        let timers = TimeQueue::open(space, 1)?;
        Ok(Self {
            codec: RowCodec::for_values(&ranking.types)?,
            ranking,
            rows: KeyedRows::open(space, 0)?,
            frontier: Frontier::new(timers.watermark()),
            timers,
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
            unmatched: Unmatched::new(space.environment),
            emitted: 0,
            before: VecDeque::new(),
            before_counts: Vec::new(),
            before_bytes: 0,
            memory: space.environment.reserve(Pool::Dirty),
            emitting: false,
            changes: Changes::new(space.environment, output),
        })
    }

    /// Adds a key's first entries to `top`.
    fn top(rows: &mut KeyedRows, key: &[u8], limit: usize, top: &mut impl Extend<Entry>) -> Result<()> {
        let mut count = 0;
        rows.scan(key, &[], |entry| {
            top.extend([entry.clone()]);
            count += 1;
            count < limit
        })
    }

    /// The append-only rows that would be among the first of their keys, with each key's together and in their order.
    /// Most rows lose, and need not be encoded.
    fn contenders(
        &mut self,
        slots: &[Slot],
        keys: &BinaryArray,
        orders: &BinaryArray,
    ) -> Result<UInt32Array> {
        let Ranking { limit, latest_wins, .. } = self.ranking;
        let mut rows = Vec::new();
        for (row, &slot) in slots.iter().enumerate() {
            let (key, order) = (keys.value(row), orders.value(row));
            self.expiry.touch(key, &[])?;
            self.rows.point_at(slot);
            if self.rows.at(key, limit - 1, |last| beats(order, last, latest_wins))?.unwrap_or(true) {
                rows.push((slot, row as u32));
            }
        }
        rows.sort_unstable();
        let rank =
            |&(_, row): &(Slot, u32)| (orders.value(row as usize), if latest_wins { !row } else { row });
        let mut best = Vec::new();
        for rows in rows.chunk_by_mut(|a, b| a.0 == b.0) {
            let count = limit.min(rows.len());
            if count < rows.len() {
                rows.select_nth_unstable_by_key(count, rank);
                rows[..count].sort_unstable();
            }
            best.extend(rows[..count].iter().map(|&(_, row)| row));
        }
        Ok(best.into())
    }

    fn change(&mut self, key: &[u8], order: &[u8], row: &[u8], sign: i64) -> Result<()> {
        if !self.ranking.retracts {
            let Ranking { limit, latest_wins, .. } = self.ranking;
            match self.rows.nth(key, limit - 1)? {
                Some(last) if !beats(order, &last, latest_wins) => return Ok(()),
                Some(last) => self.rows.remove(key, last.sort())?,
                None => {}
            }
            let arrival = self.arrivals.next().map(|byte| if latest_wins { !byte } else { byte });
            let parts = [order, &arrival, &number_bytes(1), row];
            return self.rows.put_parts(key, &parts, order.len() + arrival.len());
        }
        let sort = [order, row].concat();
        match self.rows.get(key, &sort)?.map_or(Ok(0), |entry| take_number(&mut entry.value()))? + sign {
            ..0 => self.unmatched.count(1),
            0 => self.rows.remove(key, &sort)?,
            copies => self.rows.put(key, &sort, &[&number_bytes(copies), row].concat())?,
        }
        Ok(())
    }

    /// Emits how the first entries of a key changed.
    fn emit_difference(&mut self, before: &[Entry], after: &[Entry]) {
        let Ranking { limit, numbers_rows, .. } = self.ranking;
        let (mut before, mut after) = (places(before, limit), places(after, limit));
        let number = |place: usize| encode_time(EventTime(place as i64 + 1));
        if numbers_rows || limit == 1 {
            for number in (0..).map(number) {
                let [before, after] = [&mut before, &mut after].map(|rows| Some([rows.next()?, &number[..]]));
                if before.is_none() && after.is_none() {
                    break;
                }
                self.changes.replace(before.as_ref().map(|row| &row[..]), after.as_ref().map(|row| &row[..]));
            }
            return;
        }
        let (mut before, mut after) = (Vec::from_iter(before), Vec::from_iter(after));
        before.sort_unstable();
        after.retain(|row| before.binary_search(row).map(|place| before.remove(place)).is_err());
        before.iter().for_each(|row| self.changes.push(ChangeKind::Delete, 1, &[row, &number(0)]));
        after.iter().for_each(|row| self.changes.push(ChangeKind::Insert, 1, &[row, &number(0)]));
    }
}

impl Operator for TopN {
    fn on_chunk(&mut self, mut chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let mut slots = self.rows.slots(chunk.columns()[0].as_binary())?;
        if !self.ranking.retracts {
            let rows =
                self.contenders(&slots, chunk.columns()[0].as_binary(), chunk.columns()[1].as_binary())?;
            slots = rows.values().iter().map(|&row| slots[row as usize]).collect();
            chunk = chunk.take(&rows)?;
        }
        let (keys, orders) = (chunk.columns()[0].as_binary::<i32>(), chunk.columns()[1].as_binary::<i32>());
        let values = self.codec.encode(&chunk.columns()[2..], chunk.len())?;
        let ends =
            self.ranking.window_end.map(|column| event_times(&chunk.columns()[2 + column])).transpose()?;
        for (row, slot) in slots.into_iter().enumerate() {
            let (key, is_first_change) = (keys.value(row), self.rows.will_change(slot));
            if let Some(ends) = &ends {
                if self.rows.nth(key, 0)?.is_none() {
                    self.timers.set_timer(ends.value(row) - 1, key)?;
                }
            } else if is_first_change {
                let first = self.before.len();
                Self::top(&mut self.rows, key, self.ranking.limit, &mut self.before)?;
                self.before_counts.push((self.before.len() - first) as u32);
                self.before_bytes += self.before.range(first..).map(Entry::size_bytes).sum::<usize>();
                self.expiry.touch(key, &[])?;
            }
            self.change(key, orders.value(row), values.value(row), chunk.kind(row).sign())?;
        }
        self.rows.account();
        self.timers.account();
        self.memory.resize(self.before_bytes);
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        if self.ranking.window_end.is_some() {
            self.frontier.advance(watermark);
        }
        Ok(())
    }

    fn on_barrier(&mut self) -> Result<()> {
        self.emitting = true;
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let (mut before, mut after, mut key) = (Vec::new(), Vec::new(), Vec::new());
        let limit = self.ranking.limit;
        while !self.changes.is_full() {
            if self.emitting
                && let Some(&count) = self.before_counts.get(self.emitted)
            {
                before.extend(self.before.drain(..count as usize));
                let key = joined(&mut key, &[self.rows.changed(self.emitted)]);
                Self::top(&mut self.rows, key, limit, &mut after)?;
                self.emitted += 1;
            } else if let Some(timer) = self.timers.pop(self.frontier.watermark.0)? {
                Self::top(&mut self.rows, timer.name(), limit, &mut after)?;
                self.rows.clear(timer.name())?;
            } else {
                break;
            }
            self.emit_difference(&before, &after);
            before.clear();
            after.clear();
        }
        Ok(self.changes.next()?.or_else(|| self.frontier.forward(0)))
    }

    fn next_due(&self) -> Option<EventTime> {
        self.timers.next_due()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        (self.emitting, self.emitted) = (false, 0);
        (self.before, self.before_counts, self.before_bytes) = Default::default();
        self.memory.resize(0);
        self.expiry.commit_with(&mut self.rows, checkpoint)?;
        self.timers.commit(self.frontier.watermark, checkpoint)
    }
}

/// Passes on the first row of each key, at once and as it is. The input starts with the key, and the state is the keys.
pub struct FirstRows {
    seen: KeyedRows,
    expiry: Expiry,
    output: Option<Output>,
}

impl FirstRows {
    /// The input is append-only.
    pub fn new(space: &StateSpace<'_>) -> Result<Self> {
        Ok(Self { seen: KeyedRows::open(space, 0)?, expiry: Expiry::open(space)?, output: None })
    }
}

impl Operator for FirstRows {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.seen.prefetch(chunk.columns()[0].as_binary())?;
        let mut is_first = |key: &[u8]| {
            let is_first = self.seen.get(key, &[])?.is_none();
            if is_first {
                self.seen.put(key, &[], &[])?;
                self.expiry.touch(key, &[])?;
            }
            Ok(is_first)
        };
        let firsts = chunk.columns()[0]
            .as_binary::<i32>()
            .iter()
            .flatten()
            .map(&mut is_first)
            .collect::<Result<Vec<_>>>()?;
        self.seen.account();
        self.output = Some(Output::Chunk(chunk.filter(&BooleanArray::from(firsts))?));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.output = Some(Output::Watermark(watermark));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(self.output.take())
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit_with(&mut self.seen, checkpoint)
    }
}
