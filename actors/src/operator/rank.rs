//! The first rows of each key: top-N, its form for windows, and deduplication.

use std::collections::VecDeque;

use arrow::array::{AsArray, BooleanArray};
use arrow::datatypes::DataType;
use hashbrown::HashSet;

use super::changes::{Changes, Unmatched};
use super::time::Frontier;
use super::{Operator, Output};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::memory::{Pool, Reservation};
use crate::message::{Barrier, ChangeKind, Chunk, EventTime, event_times};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Entry, Expiry, KeyedRows, RowCodec, StateSpace, TimeQueue, encode_time, number_bytes,
    take_number,
};

const KEY_OVERHEAD_BYTES: usize = 96;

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
    touched: HashSet<Box<[u8]>>,
    /// The keys that changed in this epoch, each with its first entries at the last barrier.
    before: VecDeque<(Box<[u8]>, Vec<Entry>)>,
    before_bytes: usize,
    memory: Reservation,
    emitting: bool,
    changes: Changes,
}

fn copies_and_row(entry: &Entry) -> Result<(i64, &[u8])> {
    let mut value = entry.value();
    Ok((take_number(&mut value)?, value))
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
            touched: HashSet::new(),
            before: VecDeque::new(),
            before_bytes: 0,
            memory: space.environment.reserve(Pool::Dirty),
            emitting: false,
            changes: Changes::new(space.environment, output),
        })
    }

    fn top(&mut self, key: &[u8]) -> Result<Vec<Entry>> {
        self.rows.page(key, &[], self.ranking.limit)
    }

    /// The first rows of `entries`, one for each copy.
    fn places<'a>(&self, entries: &'a [Entry]) -> Result<Vec<&'a [u8]>> {
        let mut rows = Vec::new();
        for entry in entries {
            let (copies, row) = copies_and_row(entry)?;
            rows.extend(std::iter::repeat_n(row, (copies as usize).min(self.ranking.limit - rows.len())));
        }
        Ok(rows)
    }

    /// Whether an append-only row would be among the first.
    fn is_contender(&mut self, key: &[u8], order: &[u8]) -> Result<bool> {
        Ok(self.rows.nth(key, self.ranking.limit - 1)?.is_none_or(|last| {
            let last = &last.sort()[..last.sort().len() - Arrivals::BYTES];
            order < last || (order == last && self.ranking.latest_wins)
        }))
    }

    fn change(&mut self, key: &[u8], order: &[u8], row: &[u8], sign: i64) -> Result<()> {
        if !self.ranking.retracts {
            let arrival =
                self.arrivals.next().map(|byte| if self.ranking.latest_wins { !byte } else { byte });
            self.rows.put(key, &[order, &arrival].concat(), &[&number_bytes(1), row].concat())?;
            return self
                .rows
                .nth(key, self.ranking.limit)?
                .map_or(Ok(()), |beyond| self.rows.remove(key, beyond.sort()));
        }
        let sort = [order, row].concat();
        match self.rows.get(key, &sort)?.map_or(Ok(0), |entry| take_number(&mut entry.value()))? + sign {
            ..0 => self.unmatched.count(1),
            0 => self.rows.remove(key, &sort)?,
            copies => self.rows.put(key, &sort, &[&number_bytes(copies), row].concat())?,
        }
        Ok(())
    }

    fn emit_difference(&mut self, before: &[Entry], after: &[Entry]) -> Result<()> {
        let (mut before, mut after) = (self.places(before)?, self.places(after)?);
        let number = |place: usize| encode_time(EventTime(place as i64 + 1));
        if self.ranking.numbers_rows || self.ranking.limit == 1 {
            for place in 0..before.len().max(after.len()) {
                let number = number(place);
                let [before, after] =
                    [&before, &after].map(|rows| rows.get(place).map(|&row| [row, &number[..]]));
                self.changes.replace(before.as_ref().map(|row| &row[..]), after.as_ref().map(|row| &row[..]));
            }
            return Ok(());
        }
        before.sort_unstable();
        after.retain(|row| before.binary_search(row).map(|place| before.remove(place)).is_err());
        before.iter().for_each(|row| self.changes.push(ChangeKind::Delete, 1, &[row, &number(0)]));
        after.iter().for_each(|row| self.changes.push(ChangeKind::Insert, 1, &[row, &number(0)]));
        Ok(())
    }
}

impl Operator for TopN {
    fn on_chunk(&mut self, mut chunk: Chunk, _: &mut Rejects) -> Result<()> {
        if !self.ranking.retracts {
            // Most rows lose, and need not be encoded.
            let (keys, orders) =
                (chunk.columns()[0].as_binary::<i32>(), chunk.columns()[1].as_binary::<i32>());
            let contends = |row| {
                self.expiry.touch(keys.value(row), &[])?;
                self.is_contender(keys.value(row), orders.value(row))
            };
            let contenders = (0..chunk.len()).map(contends).collect::<Result<Vec<_>>>()?;
            chunk = chunk.filter(&contenders.into())?;
        }
        let (keys, orders) = (chunk.columns()[0].as_binary::<i32>(), chunk.columns()[1].as_binary::<i32>());
        let values = self.codec.encode(&chunk.columns()[2..], chunk.len())?;
        let ends =
            self.ranking.window_end.map(|column| event_times(&chunk.columns()[2 + column])).transpose()?;
        for row in 0..chunk.len() {
            let key = keys.value(row);
            if let Some(ends) = &ends {
                if self.rows.nth(key, 0)?.is_none() {
                    self.timers.set_timer(ends.value(row) - 1, key)?;
                }
            } else if !self.touched.contains(key) {
                let top = self.top(key)?;
                self.before_bytes +=
                    2 * key.len() + KEY_OVERHEAD_BYTES + top.iter().map(Entry::size_bytes).sum::<usize>();
                self.touched.insert(key.into());
                self.before.push_back((key.into(), top));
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
        while !self.changes.is_full() {
            if self.emitting
                && let Some((key, before)) = self.before.pop_front()
            {
                let after = self.top(&key)?;
                self.emit_difference(&before, &after)?;
            } else if let Some(timer) = self.timers.pop(self.frontier.watermark.0)? {
                let top = self.top(timer.name())?;
                self.emit_difference(&[], &top)?;
                self.rows.clear(timer.name())?;
            } else {
                break;
            }
        }
        Ok(self.changes.next()?.or_else(|| self.frontier.forward(0)))
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        (self.emitting, self.touched, self.before_bytes) = (false, HashSet::new(), 0);
        self.memory.resize(0);
        self.expiry.commit(checkpoint, |key, _| self.rows.clear(key))?;
        self.rows.commit(checkpoint)?;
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
        self.expiry.commit(checkpoint, |key, _| self.seen.clear(key))?;
        self.seen.commit(checkpoint)
    }
}
