//! A join with no bound in time. It keeps the rows of both sides until they are retracted or expire.

use arrow::array::{Array, AsArray, BinaryArray};

use super::backlog::Backlog;
use super::side::{Cursor, Met, Side, Stored};
use super::{HEAD, Join, LEFT, RIGHT, Results};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime};
use crate::operator::changes::Unmatched;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Arrivals, Checkpoint, Expiry, RowCodec, StateSpace};

/// The keys of this many rows are readied together. Their state must fit the processor's cache.
const WARMED_ROWS: usize = 256;

/// A chunk that is being joined.
struct Probe {
    chunk: Chunk,
    values: BinaryArray,
    row: usize,
    /// If that row is partly done: where it goes on, and its matches so far.
    resume: Option<(Cursor, i64)>,
}

/// Joins changelogs, and retracts a padded row when its first match comes.
pub struct RegularJoin {
    join: Join,
    codecs: [RowCodec; 2],
    sides: [Side; 2],
    arrivals: Arrivals,
    expiry: Expiry,
    unmatched: Unmatched,
    batch_rows: usize,
    probe: Option<Probe>,
    /// Absent if a side can retract.
    backlog: Option<Backlog>,
    results: Results,
    /// The end of input, which is the one watermark that it passes on.
    end: Option<Output>,
}

impl RegularJoin {
    /// `bags` says which sides can retract, or have many equal rows.
    pub fn new(space: &StateSpace<'_>, join: Join, bags: [bool; 2]) -> Result<Self> {
        let side = |side: usize| Side::open(space, side as u8, bags[side], join.kind.watches(side));
        Ok(Self {
            codecs: join.codecs()?,
            sides: [side(LEFT)?, side(RIGHT)?],
            join,
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
            unmatched: Unmatched::new(space.environment),
            batch_rows: space.environment.batch_rows,
            probe: None,
            backlog: (bags == [false; 2]).then(|| Backlog::open(space)).transpose()?,
            results: Results::default(),
            end: None,
        })
    }

    fn begin(&mut self, chunk: Chunk) -> Result<()> {
        for side in &mut self.sides {
            if let Side::Entries(side) = side {
                side.rows.prefetch(chunk.columns()[0].as_binary())?;
            }
        }
        let values = self.codecs[chunk.side()].encode(&chunk.columns()[HEAD..], chunk.len())?;
        self.probe = Some(Probe { chunk, values, row: 0, resume: None });
        Ok(())
    }

    fn warm(&mut self, keys: &BinaryArray, from: usize) {
        for side in &mut self.sides {
            if let Side::Appended(rows) = side {
                rows.warm((from..keys.len()).take(WARMED_ROWS).map(|row| keys.value(row)));
            }
        }
    }

    /// Moves the rows that it has not begun to the backlog if a barrier is to pass. Else it takes some back, if it has no others.
    fn keep_pace(&mut self) -> Result<()> {
        self.probe.take_if(|probe| probe.row == probe.chunk.len());
        let Some(backlog) = &mut self.backlog else { return Ok(()) };
        match (&mut self.probe, backlog.is_hurried()) {
            (Some(probe), true) => {
                let begun = probe.row + usize::from(probe.resume.is_some());
                backlog.put(&probe.chunk, &probe.values, begun)?;
                probe.chunk = probe.chunk.slice(0, begun);
            }
            (None, false) if let Some(chunk) = backlog.take(&self.codecs)? => self.begin(chunk)?,
            _ => {}
        }
        Ok(())
    }

    /// Adds a row to its side or takes it away. False for the retraction of a row that is not there.
    fn store(&mut self, side: usize, key: &[u8], row: &[u8], sign: i64, matches: i64) -> Result<bool> {
        let (own, arrival) = match &mut self.sides[side] {
            Side::Entries(own) => (own, self.arrivals.next()),
            Side::Appended(rows) => {
                rows.push(key, row);
                return Ok(true);
            }
        };
        let known = if own.is_bag { own.rows.get(key, row)? } else { None };
        let copies = known.map_or(Ok(0), |entry| own.read(&entry).map(|stored| stored.copies))? + sign;
        if copies < 0 {
            self.unmatched.count(1);
            return Ok(false);
        }
        let sort = if own.is_bag { row } else { &arrival };
        own.write(key, sort, Stored { row, copies, matches })?;
        self.expiry.touch(key, &[&[side as u8], sort])?;
        Ok(true)
    }

    /// Joins the next slice of pairs. A chunk is from one side, so its rows cannot match each other.
    fn advance(&mut self, probe: &mut Probe) -> Result<()> {
        let (side, kind, first_row) = (probe.chunk.side(), self.join.kind, probe.row);
        let (keys, can_match) =
            (probe.chunk.columns()[0].as_binary::<i32>(), probe.chunk.columns()[1].as_boolean());
        let (mut from, mut matches) = probe.resume.take().unzip();
        // The rows of the slice, each with the end of its pairs.
        let (mut spans, mut rows, mut met, mut cut) = (Vec::new(), Vec::new(), Met::default(), None);
        while probe.row < probe.chunk.len() && met.len() < self.batch_rows {
            let (row, key) = (probe.row, keys.value(probe.row));
            probe.row += 1;
            if row % WARMED_ROWS == 0 && from.is_none() {
                self.warm(keys, row);
            }
            if can_match.value(row) {
                // The row is stored first, so that a retraction of nothing joins nothing.
                let sign = probe.chunk.kind(row).sign();
                let is_stored_later = sign > 0 && self.sides[side].counting().is_some_and(|own| !own.is_bag);
                if from.is_none()
                    && !is_stored_later
                    && !self.store(side, key, probe.values.value(row), sign, 0)?
                {
                    continue;
                }
                cut = self.sides[1 - side].search(key, from.take(), &mut met, self.batch_rows)?;
                rows.resize(met.len(), row as u32);
            }
            spans.push((row, met.len()));
        }
        let stored = met.rows(&self.sides[1 - side])?;
        let (own, others) = (
            &probe.chunk.columns()[HEAD..],
            self.codecs[1 - side].decode(stored.iter().map(|stored| stored.row))?,
        );
        let passed = self.join.test(side, own, &rows, &others)?;
        self.results = Results::over(side, own.to_vec(), others);

        let mut start = 0;
        for &(row, end) in &spans {
            let (key, sign, mut found) =
                (keys.value(row), probe.chunk.kind(row).sign(), matches.take().unwrap_or(0));
            for pair in (std::mem::replace(&mut start, end)..end).filter(|&pair| passed.value(pair)) {
                found += stored[pair].copies;
                self.results.pair(kind, side, row, pair, sign * stored[pair].copies);
                if let Some(entry) = met.entries.get(pair) {
                    self.count_match(1 - side, key, entry.sort(), pair, sign)?;
                }
            }
            if let Some(next) = cut.take_if(|_| row + 1 == probe.row) {
                (probe.row, probe.resume) = (row, Some((next, found)));
                break;
            }
            self.results.alone(kind, side, row, found > 0, sign);
            if can_match.value(row) {
                self.set_matches(side, key, probe.values.value(row), found)?;
            }
        }
        self.sides.iter_mut().for_each(Side::account);
        self.backlog.iter_mut().for_each(|backlog| backlog.count(probe.row - first_row, met.len()));
        Ok(())
    }

    /// Stores how many matches a row has, once all its pairs are seen.
    fn set_matches(&mut self, side: usize, key: &[u8], row: &[u8], matches: i64) -> Result<()> {
        let Some(own) = self.sides[side].counting() else { return Ok(()) };
        if !own.is_bag {
            return self.store(side, key, row, 1, matches).map(drop);
        }
        let Some(entry) = own.rows.get(key, row)? else { return Ok(()) };
        own.write(key, row, Stored { matches, ..own.read(&entry)? })
    }

    /// Gives a stored row one match more or less. With its first and its last, the row by itself comes or goes.
    fn count_match(&mut self, side: usize, key: &[u8], sort: &[u8], pair: usize, sign: i64) -> Result<()> {
        let Some(own) = self.sides[side].counting() else { return Ok(()) };
        let Some(entry) = own.rows.get(key, sort)? else { return Ok(()) };
        let before = own.read(&entry)?;
        let matches = (before.matches + sign).max(0);
        if (before.matches > 0) != (matches > 0) {
            self.results.alone(self.join.kind, side, pair, before.matches > 0, -before.copies);
            self.results.alone(self.join.kind, side, pair, matches > 0, before.copies);
        }
        own.write(key, sort, Stored { matches, ..before })
    }
}

impl Operator for RegularJoin {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.begin(chunk)
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.end = (watermark == EventTime::END).then_some(Output::Watermark(watermark));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if let Some(output) = self.results.next(self.join.kind, self.batch_rows)? {
            return Ok(Some(output));
        }
        self.keep_pace()?;
        let Some(mut probe) = self.probe.take().filter(|probe| probe.row < probe.chunk.len()) else {
            return Ok(self.end.take_if(|_| self.backlog.as_ref().is_none_or(Backlog::is_empty)));
        };
        self.advance(&mut probe)?;
        self.probe = Some(probe);
        Ok(Some(Output::nothing()))
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.backlog.iter_mut().try_for_each(|backlog| backlog.commit(barrier.epoch, checkpoint))?;
        self.expiry.commit(checkpoint, |key, part| {
            match part.split_first().map(|(&side, sort)| (&mut self.sides[usize::from(side != 0)], sort)) {
                Some((Side::Entries(side), sort)) => side.rows.remove(key, sort),
                _ => Ok(()),
            }
        })?;
        self.sides.iter_mut().try_for_each(|side| side.commit(checkpoint))
    }
}
