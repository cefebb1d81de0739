//! Session windows. Rows of one key that are at most a gap apart share a session, which ends a gap after its last.
//!
//! A key's open sessions are stored by their ends, each with its start and its accumulators. A row at the very end
//! still joins a session, so that closes when the watermark is strictly past it. A key has a timer at or before its first end.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, TimestampMillisecondArray};
use arrow::datatypes::DataType;

use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime, event_times};
use crate::operator::aggregate::{Accumulators, Aggregation, Call, Groups, Slot};
use crate::operator::time::Frontier;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Checkpoint, Entry, KeyedRows, RowCodec, StateSpace, TimeQueue, number_bytes, take_number,
};

/// What sessions give.
#[derive(Debug, Clone)]
pub enum SessionOutput {
    /// One row each: (keys..., results..., bounds...).
    Results(Aggregation),
    /// Their rows, which have these types: (values..., bounds...).
    Rows(Vec<DataType>),
}

/// A session's start and end.
type Span = (i64, i64);

/// The input is (key, values...), with no late row.
pub struct Sessions {
    gap_ms: i64,
    time: usize,
    calls: Arc<[Call]>,
    keys: RowCodec,
    states: RowCodec,
    /// Present if it gives rows.
    values: Option<RowCodec>,
    sessions: KeyedRows,
    /// By time and arrival.
    rows: KeyedRows,
    timers: TimeQueue,
    arrivals: Arrivals,
    frontier: Frontier,
    batch_rows: usize,
    /// The key whose sessions are being emitted.
    closing: Option<Vec<u8>>,
}

fn read(entry: &Entry) -> Result<(Span, &[u8])> {
    let mut value = entry.value();
    Ok(((take_number(&mut value)?, take_number(&mut entry.sort())?), value))
}

impl Sessions {
    /// The event time is the value `time`. Calls name values too.
    pub fn new(space: &StateSpace<'_>, gap_ms: i64, time: usize, output: &SessionOutput) -> Result<Self> {
        let none = Aggregation { key_types: Vec::new(), calls: Vec::new(), lasting: Vec::new() };
        let (aggregation, values) = match output {
            SessionOutput::Results(aggregation) => (aggregation, None),
            SessionOutput::Rows(types) => (&none, Some(RowCodec::for_values(types)?)),
        };
        let timers = TimeQueue::open(space, 1)?;
        Ok(Self {
            gap_ms,
            time,
            calls: aggregation.calls.as_slice().into(),
            keys: RowCodec::for_keys(&aggregation.key_types)?,
            states: RowCodec::for_values(&aggregation.state_types()?)?,
            values,
            sessions: KeyedRows::open(space, 0)?,
            rows: KeyedRows::open(space, 2)?,
            frontier: Frontier::new(timers.watermark()),
            timers,
            arrivals: space.arrivals(),
            batch_rows: space.environment.batch_rows,
            closing: None,
        })
    }

    /// Takes the stored sessions that touch `span` out of the state, and widens it by them.
    fn absorb(&mut self, key: &[u8], span: &mut Span) -> Result<Vec<Entry>> {
        let mut touching = Vec::new();
        self.sessions.scan(key, &number_bytes(span.0), |entry| {
            let touches = entry.value() < &number_bytes(span.1 + 1)[..];
            touching.extend(touches.then(|| entry.clone()));
            touches
        })?;
        for entry in &touching {
            let ((start, end), _) = read(entry)?;
            *span = (span.0.min(start), span.1.max(end));
            self.sessions.remove(key, entry.sort())?;
        }
        Ok(touching)
    }

    /// Takes up to a batch of closed sessions, or of their rows: each with its span and, for a session, its key.
    fn close(&mut self) -> Result<Vec<(Span, Vec<u8>, Entry)>> {
        let (watermark, mut closed) = (self.frontier.watermark.0, Vec::new());
        while closed.len() < self.batch_rows {
            let key = match self.closing.take() {
                Some(key) => key,
                None if let Some(timer) = self.timers.pop(watermark)? => timer.name().to_vec(),
                None => break,
            };
            let Some(session) = self.sessions.nth(&key, 0)? else { continue };
            let (span, _) = read(&session)?;
            if span.1 >= watermark {
                self.timers.set_timer(span.1, &key)?;
                continue;
            }
            let mut is_done = true;
            if self.values.is_some() {
                let mut rows = self.rows.page(&key, &[], self.batch_rows - closed.len())?;
                rows.retain(|row| row.sort() < &number_bytes(span.1)[..]);
                rows.iter().try_for_each(|row| self.rows.remove(&key, row.sort()))?;
                closed.extend(rows.into_iter().map(|row| (span, Vec::new(), row)));
                is_done = closed.len() < self.batch_rows;
            } else {
                closed.push((span, key.clone(), session.clone()));
            }
            if is_done {
                self.sessions.remove(&key, session.sort())?;
            }
            self.closing = Some(key);
        }
        Ok(closed)
    }

    fn account(&mut self) {
        self.sessions.account();
        self.rows.account();
        self.timers.account();
    }
}

impl Operator for Sessions {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let (keys, columns) = (chunk.columns()[0].as_binary::<i32>(), &chunk.columns()[1..]);
        let times = event_times(&columns[self.time])?;
        let numbers = Groups::new(&[])?.intern(keys.iter().flatten());
        let mut order: Vec<_> = (0..chunk.len()).map(|row| (numbers[row], times.value(row), row)).collect();
        order.sort_unstable();
        let (mut slots, mut sessions, mut absorbed) = (vec![0; chunk.len()], Vec::new(), Vec::new());
        let mut order = order.into_iter().peekable();
        while let Some(&(number, time, first_row)) = order.peek() {
            let (slot, known, mut span) = (sessions.len() as Slot, absorbed.len(), (time, time));
            let joins = |next: &(Slot, i64, usize), span: Span| next.0 == number && next.1 <= span.1;
            while order.peek().is_some_and(|next| joins(next, span)) {
                while let Some((_, time, row)) = order.next_if(|next| joins(next, span)) {
                    (slots[row], span.1) = (slot, span.1.max(time + self.gap_ms));
                }
                absorbed.extend(
                    self.absorb(keys.value(first_row), &mut span)?.into_iter().map(|entry| (slot, entry)),
                );
            }
            if absorbed.len() == known {
                self.timers.set_timer(span.1, keys.value(first_row))?;
            }
            sessions.push((first_row, span));
        }
        let mut accumulators = Accumulators::new(Arc::clone(&self.calls), sessions.len())?;
        let states = absorbed.iter().map(|(_, entry)| Ok(read(entry)?.1)).collect::<Result<Vec<_>>>()?;
        accumulators.merge(
            &absorbed.iter().map(|&(slot, _)| slot).collect::<Vec<_>>(),
            &self.states.decode(states)?,
        )?;
        accumulators.update(&slots, columns)?;
        let states = self
            .states
            .encode(&accumulators.state(&(0..sessions.len() as Slot).collect::<Vec<_>>())?, sessions.len())?;
        for (slot, (row, (start, end))) in sessions.into_iter().enumerate() {
            self.sessions.put(
                keys.value(row),
                &number_bytes(end),
                &[&number_bytes(start), states.value(slot)].concat(),
            )?;
        }
        if let Some(values) =
            self.values.as_ref().map(|codec| codec.encode(columns, chunk.len())).transpose()?
        {
            for row in 0..values.len() {
                let sort = [&number_bytes(times.value(row))[..], &self.arrivals.next()].concat();
                self.rows.put(keys.value(row), &sort, values.value(row))?;
            }
        }
        self.account();
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.frontier.advance(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let closed = self.close()?;
        if closed.is_empty() {
            self.account();
            return Ok(self.frontier.forward(1));
        }
        let mut columns = if let Some(values) = &self.values {
            values.decode(closed.iter().map(|(_, _, row)| row.value()))?
        } else {
            let slots: Vec<_> = (0..closed.len() as Slot).collect();
            let states =
                closed.iter().map(|(_, _, session)| Ok(read(session)?.1)).collect::<Result<Vec<_>>>()?;
            let mut accumulators = Accumulators::new(Arc::clone(&self.calls), slots.len())?;
            accumulators.merge(&slots, &self.states.decode(states)?)?;
            [self.keys.decode(closed.iter().map(|(_, key, _)| &key[..]))?, accumulators.finish(&slots)?]
                .concat()
        };
        let bounds: [fn(Span) -> i64; 3] = [|span| span.0, |span| span.1, |span| span.1 - 1];
        columns.extend(bounds.map(|bound| {
            Arc::new(TimestampMillisecondArray::from_iter_values(
                closed.iter().map(|&(span, ..)| bound(span)),
            )) as ArrayRef
        }));
        Ok(Some(Output::Chunk(Chunk::new(columns, closed.len())?)))
    }

    fn next_due(&self) -> Option<EventTime> {
        self.timers.next_due()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.sessions.commit(checkpoint)?;
        self.rows.commit(checkpoint)?;
        self.timers.commit(self.frontier.watermark, checkpoint)
    }
}
