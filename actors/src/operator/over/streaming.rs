//! `OVER` on rows that come sorted by time, with frames that end at the current row or before it.
//!
//! A key keeps the rows that later frames need, by arrival, after one entry that holds its expiry and its carry.
//! Where a range of time bounds every frame, a timer removes the key once the watermark is past its last row's reach.

use arrow::array::AsArray;

use super::Over;
use super::frames::{Kernel, Stretch};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime, event_times};
use crate::operator::aggregate::Groups;
use crate::operator::changes::take_rows;
use crate::operator::time::Frontier;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Checkpoint, Expiry, KeyedRows, StateSpace, TimeQueue, number_bytes, put_piece, take_number,
    take_piece,
};

/// A slice holds about this many stored rows for each row of a batch.
const HISTORY_FACTOR: usize = 16;
/// The most rows of one key in a slice, where each gets a copy of all the values before it.
const ROWS_WITH_VALUES: usize = 64;

/// Its output only ever gains rows.
pub struct StreamingOver {
    kernel: Kernel,
    /// The event time's column, and how long after its last row a key is needed.
    reach: Option<(usize, i64)>,
    rows: KeyedRows,
    timers: TimeQueue,
    arrivals: Arrivals,
    expiry: Expiry,
    frontier: Frontier,
    batch_rows: usize,
    rows_per_key: usize,
    /// A chunk, its rows by key, and how many of those are done.
    input: Option<(Chunk, Vec<usize>, usize)>,
}

impl StreamingOver {
    /// `reach` is the value that is the event time and [`Over::reach`] in milliseconds, if there is one.
    pub fn new(space: &StateSpace<'_>, over: &Over, reach: Option<(usize, i64)>) -> Result<Self> {
        let timers = TimeQueue::open(space, 1)?;
        Ok(Self {
            kernel: Kernel::new(over)?,
            reach,
            rows: KeyedRows::open(space, 0)?,
            frontier: Frontier::new(timers.watermark()),
            timers,
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
            batch_rows: space.environment.batch_rows,
            rows_per_key: if over.calls.iter().any(|framed| framed.call.keeps_values()) {
                ROWS_WITH_VALUES
            } else {
                usize::MAX
            },
            input: None,
        })
    }

    /// The results of the first of `order`, which are rows of `chunk`.
    fn slice(&mut self, chunk: &Chunk, order: &[usize]) -> Result<Chunk> {
        let (keys, orders) = (chunk.columns()[0].as_binary::<i32>(), chunk.columns()[1].as_binary::<i32>());
        let (mut runs, mut count) = (Vec::new(), 0);
        for run in order.chunk_by(|&a, &b| keys.value(a) == keys.value(b)) {
            let is_apart = |&end: &usize| orders.value(run[end - 1]) != orders.value(run[end]);
            let end = (self.rows_per_key..run.len()).find(is_apart).unwrap_or(run.len());
            let stored = self.rows.page(keys.value(run[0]), &[], usize::MAX)?;
            count += stored.len() + end;
            runs.push((&run[..end], stored));
            if end < run.len() || count >= HISTORY_FACTOR * self.batch_rows {
                break;
            }
        }
        let taken = runs.iter().flat_map(|(run, _)| run.iter().map(|&row| row as u32)).collect();
        let columns = take_rows(&chunk.columns()[2..], &taken)?;
        let values = self.kernel.values.encode(&columns, taken.len())?;
        let (mut rows, mut stretches, mut values) = (Vec::new(), Vec::new(), values.iter().flatten());
        for (run, stored) in &runs {
            let (start, mut carry) = (rows.len(), stored.first().map_or(&[0; 8][..], |head| head.value()));
            take_number(&mut carry)?;
            for entry in stored.iter().skip(1) {
                let mut value = entry.value();
                rows.push((take_piece(&mut value)?, value));
            }
            rows.extend(run.iter().map(|&row| orders.value(row)).zip(&mut values));
            stretches.push(Stretch {
                rows: start..rows.len(),
                wanted: rows.len() - run.len()..rows.len(),
                is_complete: true,
                carry: carry.to_vec(),
            });
        }
        let (_, results) = self.kernel.evaluate(&rows, &mut stretches)?;
        let times = self.reach.map(|(time, _)| event_times(&chunk.columns()[2 + time])).transpose()?;
        for ((run, stored), Stretch { rows: needed, wanted, carry, .. }) in runs.iter().zip(stretches) {
            let key = keys.value(run[0]);
            let kept = wanted.start.saturating_sub(needed.start);
            stored[..stored.len() - kept]
                .iter()
                .skip(1)
                .try_for_each(|entry| self.rows.remove(key, entry.sort()))?;
            for &(order, row) in &rows[needed.start.max(wanted.start)..needed.end] {
                let mut value = Vec::with_capacity(4 + order.len() + row.len());
                put_piece(&mut value, order);
                value.extend_from_slice(row);
                self.rows.put(key, &self.arrivals.next(), &value)?;
            }
            let expiry = times
                .as_ref()
                .zip(self.reach)
                .map(|(times, (_, reach))| times.value(run[run.len() - 1]) + reach);
            if let Some(expiry) = expiry.filter(|_| stored.is_empty()) {
                self.timers.set_timer(expiry, key)?;
            }
            self.rows.put(key, &[], &[&number_bytes(expiry.unwrap_or(i64::MAX))[..], &carry].concat())?;
            self.expiry.touch(key, &[])?;
        }
        self.rows.account();
        Chunk::new([columns, results].concat(), taken.len())
    }
}

impl Operator for StreamingOver {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let order = Groups::rows_by_key(chunk.columns()[0].as_binary())?;
        self.input = Some((chunk, order, 0));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.frontier.advance(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if let Some((chunk, order, done)) = self.input.take().filter(|(_, order, done)| *done < order.len()) {
            let output = self.slice(&chunk, &order[done..])?;
            self.input = Some((chunk, order, done + output.len()));
            return Ok(Some(Output::Chunk(output)));
        }
        let due = self.timers.pop_many(self.frontier.watermark.0, self.batch_rows)?;
        for key in due.iter().map(|timer| timer.name()) {
            match self.rows.get(key, &[])?.map(|head| take_number(&mut head.value())).transpose()? {
                Some(expiry) if expiry >= self.frontier.watermark.0 => self.timers.set_timer(expiry, key)?,
                _ => self.rows.clear(key)?,
            }
        }
        self.timers.account();
        Ok(if due.is_empty() { self.frontier.forward(0) } else { Some(Output::nothing()) })
    }

    fn next_due(&self) -> Option<EventTime> {
        self.timers.next_due()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit_with(&mut self.rows, checkpoint)?;
        self.timers.commit(self.frontier.watermark, checkpoint)
    }
}
