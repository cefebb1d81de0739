//! A join with no bound in time. It keeps the rows of both sides until they are retracted or expire.
//!
//! A side that can retract is a bag: an entry's sort key is the row, and its value the number of copies.
//! On another side the sort key is the row's arrival, and the row is in the value. Where the result
//! depends on whether a row has a match, the value also counts its matches.

use arrow::array::{AsArray, BinaryArray};

use super::{HEAD, Join, LEFT, RIGHT, Results};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::message::{Barrier, Chunk, EventTime};
use crate::operator::changes::Unmatched;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Entry, Expiry, KeyedRows, RowCodec, StateSpace, number_bytes, successor, take_number,
};

struct Side {
    rows: KeyedRows,
    is_bag: bool,
    counts_matches: bool,
}

/// A stored row.
struct Stored<'a> {
    row: &'a [u8],
    copies: i64,
    matches: i64,
}

impl Side {
    fn read<'a>(&self, entry: &'a Entry) -> Result<Stored<'a>> {
        let mut value = entry.value();
        let matches = if self.counts_matches { take_number(&mut value)? } else { 0 };
        Ok(match self.is_bag {
            true => Stored { row: entry.sort(), copies: take_number(&mut value)?, matches },
            false => Stored { row: value, copies: 1, matches },
        })
    }

    fn write(&mut self, key: &[u8], sort: &[u8], Stored { row, copies, matches }: Stored<'_>) -> Result<()> {
        let (count, matches) = (number_bytes(copies), number_bytes(matches));
        let rest = if self.is_bag { &count } else { row };
        match (copies, self.counts_matches) {
            (0, _) => self.rows.remove(key, sort),
            (_, true) => self.rows.put(key, sort, &[&matches, rest].concat()),
            (_, false) => self.rows.put(key, sort, rest),
        }
    }
}

/// A chunk that is being joined.
struct Probe {
    chunk: Chunk,
    values: BinaryArray,
    row: usize,
    /// If that row is partly done: the sort key at which it goes on, and its matches so far.
    resume: Option<(Vec<u8>, i64)>,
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
    results: Results,
    /// The end of input, which is the one watermark that it passes on.
    end: Option<Output>,
}

impl RegularJoin {
    /// `bags` says which sides can retract, or have many equal rows.
    pub fn new(space: &StateSpace<'_>, join: Join, bags: [bool; 2]) -> Result<Self> {
        let side = |side: usize| -> Result<Side> {
            Ok(Side {
                rows: KeyedRows::open(space, side as u8)?,
                is_bag: bags[side],
                counts_matches: join.kind.watches(side),
            })
        };
        Ok(Self {
            codecs: join.codecs()?,
            sides: [side(LEFT)?, side(RIGHT)?],
            join,
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
            unmatched: Unmatched::new(space.environment),
            batch_rows: space.environment.batch_rows,
            probe: None,
            results: Results::default(),
            end: None,
        })
    }

    /// Adds a row to its side or takes it away. False for the retraction of a row that is not there.
    fn store(&mut self, side: usize, key: &[u8], row: &[u8], sign: i64, matches: i64) -> Result<bool> {
        let (own, arrival) = (&mut self.sides[side], self.arrivals.next());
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
        let (side, kind) = (probe.chunk.side(), self.join.kind);
        let (keys, can_match) =
            (probe.chunk.columns()[0].as_binary::<i32>(), probe.chunk.columns()[1].as_boolean());
        let (mut from, mut matches) = probe.resume.take().unzip();
        // The rows of the slice, each with the end of its pairs.
        let (mut spans, mut rows, mut entries) = (Vec::new(), Vec::new(), Vec::<Entry>::new());
        let mut is_cut = false;
        while probe.row < probe.chunk.len() && entries.len() < self.batch_rows {
            let (row, key) = (probe.row, keys.value(probe.row));
            probe.row += 1;
            if can_match.value(row) {
                // The row is stored first, so that a retraction of nothing joins nothing.
                let sign = probe.chunk.kind(row).sign();
                let is_stored_later = sign > 0 && self.sides[side].counts_matches && !self.sides[side].is_bag;
                if from.is_none()
                    && !is_stored_later
                    && !self.store(side, key, probe.values.value(row), sign, 0)?
                {
                    continue;
                }
                self.sides[1 - side].rows.scan(key, &from.take().unwrap_or_default(), |entry| {
                    entries.push(entry.clone());
                    is_cut = entries.len() >= self.batch_rows;
                    !is_cut
                })?;
                rows.resize(entries.len(), row as u32);
            }
            spans.push((row, entries.len()));
        }
        let stored =
            entries.iter().map(|entry| self.sides[1 - side].read(entry)).collect::<Result<Vec<_>>>()?;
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
                self.count_match(1 - side, key, entries[pair].sort(), pair, sign)?;
            }
            if is_cut && row + 1 == probe.row {
                probe.row = row;
                probe.resume = Some((successor(entries[end - 1].sort()), found));
                break;
            }
            self.results.alone(kind, side, row, found > 0, sign);
            if can_match.value(row) && self.sides[side].counts_matches {
                self.set_matches(side, key, probe.values.value(row), found)?;
            }
        }
        self.sides.iter_mut().for_each(|side| side.rows.account());
        Ok(())
    }

    /// Stores how many matches a row has, once all its pairs are seen.
    fn set_matches(&mut self, side: usize, key: &[u8], row: &[u8], matches: i64) -> Result<()> {
        let own = &mut self.sides[side];
        if !own.is_bag {
            return self.store(side, key, row, 1, matches).map(drop);
        }
        let Some(entry) = own.rows.get(key, row)? else { return Ok(()) };
        own.write(key, row, Stored { matches, ..own.read(&entry)? })
    }

    /// Gives a stored row one match more or less. With its first and its last, the row by itself comes or goes.
    fn count_match(&mut self, side: usize, key: &[u8], sort: &[u8], pair: usize, sign: i64) -> Result<()> {
        let own = &mut self.sides[side];
        let entry = if own.counts_matches { own.rows.get(key, sort)? } else { None };
        let Some(entry) = entry else { return Ok(()) };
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
        let values = self.codecs[chunk.side()].encode(&chunk.columns()[HEAD..], chunk.len())?;
        self.probe = Some(Probe { chunk, values, row: 0, resume: None });
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.end = (watermark == EventTime::END).then_some(Output::Watermark(watermark));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if let Some(output) = self.results.next(self.join.kind, self.batch_rows)? {
            return Ok(Some(output));
        }
        let Some(mut probe) = self.probe.take().filter(|probe| probe.row < probe.chunk.len()) else {
            return Ok(self.end.take());
        };
        self.advance(&mut probe)?;
        self.probe = Some(probe);
        Ok(Some(Output::nothing()))
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit(checkpoint, |key, part| match part.split_first() {
            Some((&side, sort)) => self.sides[usize::from(side != 0)].rows.remove(key, sort),
            None => Ok(()),
        })?;
        self.sides.iter_mut().try_for_each(|side| side.rows.commit(checkpoint))
    }
}
