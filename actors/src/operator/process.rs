//! Runs a user's keyed logic, with one value of state for each key, and timers.
//!
//! The input is (key, sort key, values...), and the output (keys..., the logic's columns..., time if there is one).
//! With an event time the input is sorted by it, and a timer fires after the rows of its time and before later ones.
//! A stored value is the time until which it is kept, and the logic's bytes.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, TimestampMillisecondArray};
use arrow::datatypes::DataType;

use super::time::Frontier;
use super::{Operator, Output};
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime, event_times};
use crate::operator::Setup;
use crate::rejects::Rejects;
use crate::side_input::Reader;
use crate::state::{Checkpoint, Expiry, KeyedRows, RowCodec, TimeQueue, number_bytes, take_number};
use crate::{Error, Result};

/// What one call of the logic sees and changes.
pub struct Scope<'a> {
    /// The side inputs, at the versions of this epoch.
    pub side_inputs: &'a [Reader],
    /// The row's or the timer's event time.
    pub time: Option<i64>,
    /// The key's state.
    pub state: Option<Vec<u8>>,
    /// The state goes once the watermark is past this.
    pub keep_until: Option<i64>,
    /// The timers to set.
    pub timers: Vec<i64>,
    /// How many rows it emitted.
    pub emitted: usize,
}

/// One actor's copy of a user's logic.
pub trait Logic: Send {
    /// Takes the values of a chunk.
    fn load(&mut self, values: &[ArrayRef], rows: usize) -> Result<()>;
    /// Handles the next of those rows.
    fn on_row(&mut self, scope: &mut Scope<'_>) -> Result<()>;
    /// Handles a timer.
    fn on_timer(&mut self, scope: &mut Scope<'_>) -> Result<()>;
    /// Takes the rows that it has emitted.
    fn take_output(&mut self) -> Result<Vec<ArrayRef>>;
}

/// Its input and its output only ever gain rows.
pub struct Process {
    logic: Box<dyn Logic>,
    side_inputs: Vec<Reader>,
    keys: RowCodec,
    time: Option<usize>,
    states: KeyedRows,
    timers: TimeQueue,
    /// When to look whether a key's state is still to be kept.
    sweeps: TimeQueue,
    expiry: Expiry,
    frontier: Frontier,
    batch_rows: usize,
    /// A chunk, its times, and its next row.
    input: Option<(Chunk, Option<Int64Array>, usize)>,
    /// The key and the time of each row that waits to be emitted.
    emitted: Vec<(Arc<[u8]>, i64)>,
}

impl Process {
    /// `time` is the value that is the event time.
    pub fn new(
        space: &Setup<'_>,
        key_types: &[DataType],
        time: Option<usize>,
        logic: Box<dyn Logic>,
    ) -> Result<Self> {
        let timers = TimeQueue::open(space, 1)?;
        Ok(Self {
            logic,
            side_inputs: space.side_inputs.to_vec(),
            keys: RowCodec::for_keys(key_types)?,
            time,
            states: KeyedRows::open(space, 0)?,
            frontier: Frontier::new(timers.watermark()),
            timers,
            sweeps: TimeQueue::open(space, 2)?,
            expiry: Expiry::open(space)?,
            batch_rows: space.environment.batch_rows,
            input: None,
            emitted: Vec::new(),
        })
    }

    /// A key's state and the time until which it is kept, unless that is before `now`.
    fn state(&mut self, key: &[u8], now: i64) -> Result<Option<(i64, Vec<u8>)>> {
        let Some(entry) = self.states.get(key, &[])? else { return Ok(None) };
        let mut value = entry.value();
        let until = take_number(&mut value)?;
        Ok((until >= now).then(|| (until, value.to_vec())))
    }

    fn call(&mut self, key: &[u8], time: Option<i64>, is_timer: bool) -> Result<()> {
        let now = time.unwrap_or(i64::MIN);
        let (until, state) = self.state(key, now)?.unzip();
        let keep_until = until.filter(|&until| until < i64::MAX);
        let mut scope =
            Scope { side_inputs: &self.side_inputs, time, state, keep_until, timers: Vec::new(), emitted: 0 };
        if is_timer { self.logic.on_timer(&mut scope) } else { self.logic.on_row(&mut scope) }?;
        if time.is_none() && (scope.keep_until.is_some() || !scope.timers.is_empty()) {
            return Err(Error::Input(
                "the operator uses timers, which need an event time; pass it DESCRIPTOR(ts) after its table"
                    .to_owned(),
            ));
        }
        // A timer that sets another at its own time would never end.
        let earliest = now.saturating_add(i64::from(is_timer));
        scope.timers.iter().try_for_each(|&timer| self.timers.set_timer(timer.max(earliest), key))?;
        self.emitted.extend(std::iter::repeat_n((Arc::from(key), now), scope.emitted));
        let Some(state) = scope.state else { return self.states.remove(key, &[]) };
        let until = scope.keep_until.map_or(i64::MAX, |until| until.max(now));
        if until < keep_until.unwrap_or(i64::MAX) {
            self.sweeps.set_timer(until, key)?;
        }
        self.expiry.touch(key, &[])?;
        self.states.put(key, &[], &[&number_bytes(until)[..], &state].concat())
    }

    /// Makes the next call that is due, if there is one.
    fn step(&mut self) -> Result<bool> {
        let input = self.input.take().filter(|(chunk, _, row)| *row < chunk.len());
        let time = input.as_ref().and_then(|(_, times, row)| Some(times.as_ref()?.value(*row)));
        if let Some(timer) = self.timers.pop(time.unwrap_or(self.frontier.watermark.0))? {
            self.input = input;
            self.call(timer.name(), Some(timer.time()), true)?;
        } else if let Some((chunk, times, row)) = input {
            self.call(chunk.columns()[0].as_binary::<i32>().value(row), time, false)?;
            self.input = Some((chunk, times, row + 1));
        } else if let Some(sweep) = self.sweeps.pop(self.frontier.watermark.0)? {
            match self.state(sweep.name(), self.frontier.watermark.0)? {
                Some((i64::MAX, _)) => {}
                Some((until, _)) => self.sweeps.set_timer(until, sweep.name())?,
                None => self.states.remove(sweep.name(), &[])?,
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}

impl Operator for Process {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.logic.load(&chunk.columns()[2..], chunk.len())?;
        let times = self.time.map(|time| event_times(&chunk.columns()[2 + time])).transpose()?;
        self.input = Some((chunk, times, 0));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        if self.time.is_some() || watermark == EventTime::END {
            self.frontier.advance(watermark);
        }
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let mut calls = 0;
        while calls.max(self.emitted.len()) < self.batch_rows && self.step()? {
            calls += 1;
        }
        self.states.account();
        [&mut self.timers, &mut self.sweeps].into_iter().for_each(TimeQueue::account);
        if calls == 0 {
            return Ok(self.frontier.forward(0));
        }
        let emitted = std::mem::take(&mut self.emitted);
        let mut columns =
            [self.keys.decode(emitted.iter().map(|(key, _)| &**key))?, self.logic.take_output()?].concat();
        columns.extend(self.time.map(|_| {
            Arc::new(TimestampMillisecondArray::from_iter_values(emitted.iter().map(|&(_, time)| time)))
                as ArrayRef
        }));
        Ok(Some(Output::Chunk(Chunk::new(columns, emitted.len())?)))
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.side_inputs.iter_mut().try_for_each(|reader| reader.switch(&barrier.versions))?;
        self.expiry.commit_with(&mut self.states, checkpoint)?;
        self.timers.commit(self.frontier.watermark, checkpoint)?;
        self.sweeps.commit(self.frontier.watermark, checkpoint)
    }
}
