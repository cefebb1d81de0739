//! A join of append-only inputs whose condition bounds each side's time by a value of the other's.
//!
//! After its values, an input has two times: the row's own, and its **expiry**, the latest time that a
//! match can have. A row is kept until the watermark is strictly past its expiry, and is padded then
//! if it had no match. A window join is the case in which both times are the window's last millisecond.

use arrow::array::{Array, AsArray, BinaryArray, Int64Array};
use arrow::datatypes::Int64Type;

use super::buckets::{BucketId, Place, TimeBuckets};
use super::gathered::Gathered;
use super::{HEAD, Join, JoinKind, LEFT, RIGHT, Results};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime};
use crate::operator::time::Frontier;
use crate::operator::window::Windows;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Checkpoint, Item, RowCodec, StateSpace, TimeQueue, VirtualNode, cut_short};

/// A chunk that is being joined.
struct Probe {
    chunk: Chunk,
    values: BinaryArray,
    row: usize,
    /// If that row is partly done: the last stored row that it met, and whether it has had a match.
    resume: Option<(Place, bool)>,
}

/// Its output only ever gains rows.
pub struct IntervalJoin {
    join: Join,
    /// How far behind the watermark the times in its output can be.
    delay_ms: i64,
    codecs: [RowCodec; 2],
    sides: [TimeBuckets; 2],
    /// For each side, the rows to pad at their expiry unless they get a match.
    timers: [TimeQueue; 2],
    frontier: Frontier,
    batch_rows: usize,
    probe: Option<Probe>,
    results: Results,
}

impl IntervalJoin {
    /// The watermark that it passes on is `delay_ms` behind its own.
    pub fn new(space: &StateSpace<'_>, join: Join, delay_ms: i64) -> Result<Self> {
        let sides = [TimeBuckets::open(space, 0)?, TimeBuckets::open(space, 1)?];
        Ok(Self {
            codecs: join.codecs()?,
            join,
            delay_ms,
            frontier: Frontier::new(sides[LEFT].watermark()),
            sides,
            timers: [TimeQueue::open(space, 2)?, TimeQueue::open(space, 3)?],
            batch_rows: space.environment.batch_rows,
            probe: None,
            results: Results::default(),
        })
    }

    fn advance(&mut self, probe: &mut Probe) -> Result<()> {
        let (side, kind, columns) = (probe.chunk.side(), self.join.kind, probe.chunk.columns());
        let (keys, can_match) = (columns[0].as_binary::<i32>(), columns[1].as_boolean());
        let (own, tail) = columns[HEAD..].split_at(self.join.types[side].len());
        let [times, expiries]: [&Int64Array; 2] =
            [0, 1].map(|column| tail[column].as_primitive::<Int64Type>());
        let life = |row: usize| {
            (can_match.value(row) && expiries.is_valid(row)).then(|| {
                (times.value(row), expiries.value(row).clamp(-2 * Windows::MAX_MS, 2 * Windows::MAX_MS))
            })
        };
        let (mut after, mut had_match) = probe.resume.take().unzip();
        let (mut spans, mut rows, mut places) = (Vec::new(), Vec::new(), Vec::new());
        let (mut met, mut is_cut) = (Gathered::default(), false);
        while probe.row < probe.chunk.len() && places.len() < self.batch_rows {
            if let Some(life) = life(probe.row) {
                self.sides[1 - side].probe(keys.value(probe.row), life, after.take(), |place, row| {
                    places.push(place);
                    met.add(row);
                    is_cut = places.len() >= self.batch_rows;
                    !is_cut
                })?;
                rows.resize(places.len(), probe.row as u32);
            }
            spans.push((probe.row, places.len()));
            probe.row += 1;
        }
        let others = met.decode(&self.codecs[1 - side])?;
        let passed = self.join.test(side, own, &rows, &others)?;
        self.results = Results::over(side, own.to_vec(), others);

        let mut start = 0;
        for (row, end) in spans {
            let (key, mut has_match) = (keys.value(row), had_match.take().unwrap_or(false));
            for pair in (std::mem::replace(&mut start, end)..end).filter(|&pair| passed.value(pair)) {
                has_match = true;
                self.results.pair(kind, side, row, pair, 1);
                if kind.watches(1 - side) && self.sides[1 - side].mark_matched(key, places[pair])? {
                    self.results.alone(kind, 1 - side, pair, true, 1);
                }
            }
            if is_cut && row + 1 == probe.row {
                (probe.row, probe.resume) = (row, Some((places[end - 1], has_match)));
                break;
            }
            // Without pairs, a left row's first match settles it.
            let is_settled = has_match && side == LEFT && !kind.pairs();
            let life = life(row).filter(|&(_, expiry)| expiry >= self.frontier.watermark.0 && !is_settled);
            if has_match || life.is_none() {
                self.results.alone(kind, side, row, has_match, 1);
            }
            if let Some((time, expiry)) = life {
                let (id, arrival) = self.sides[side].insert(
                    BucketId::of(time, expiry),
                    key,
                    probe.values.value(row),
                    has_match,
                );
                if !has_match && kind.shows_alone(side, false) {
                    self.timers[side].push(Item::new(
                        VirtualNode::of(key),
                        expiry,
                        &[&id.key(&[key, &arrival])],
                        &[],
                    ));
                }
            }
        }
        Ok(())
    }

    /// Pads a slice of the rows of `side` that expired with no match. False if none was due.
    fn pad(&mut self, side: usize) -> Result<bool> {
        let (due, mut rows) =
            (self.timers[side].pop_many(self.frontier.watermark.0, self.batch_rows)?, Vec::new());
        for timer in &due {
            let (key, &arrival) = timer
                .name()
                .get(BucketId::BYTES..)
                .and_then(<[u8]>::split_last_chunk)
                .ok_or_else(cut_short)?;
            let (has_match, row) = self.sides[side].get(key, (BucketId::read(timer.name())?, arrival))?;
            rows.extend((!has_match).then_some(row));
        }
        if !rows.is_empty() {
            let own = self.codecs[side].decode(rows.iter().map(Vec::as_slice))?;
            self.results = Results::over(side, own, self.codecs[1 - side].decode([])?);
            (0..rows.len()).for_each(|row| self.results.alone(self.join.kind, side, row, false, 1));
        }
        Ok(!due.is_empty())
    }
}

impl Operator for IntervalJoin {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let values = self.codecs[chunk.side()].encode(&chunk.columns()[HEAD..], chunk.len())?;
        self.probe = Some(Probe { chunk, values, row: 0, resume: None });
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.frontier.advance(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if let Some(output) = self.results.next(self.join.kind, self.batch_rows)? {
            return Ok(Some(output));
        } else if let Some(mut probe) = self.probe.take().filter(|probe| probe.row < probe.chunk.len()) {
            self.advance(&mut probe)?;
            self.probe = Some(probe);
            return Ok(Some(Output::nothing()));
        } else if self.join.kind != JoinKind::Inner && (self.pad(LEFT)? || self.pad(RIGHT)?) {
            return Ok(Some(Output::nothing()));
        }
        self.sides.iter_mut().for_each(|side| side.expire(self.frontier.watermark));
        self.timers.iter_mut().for_each(TimeQueue::account);
        Ok(self.frontier.forward(self.delay_ms))
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        let watermark = self.frontier.watermark;
        self.sides.iter_mut().try_for_each(|side| side.commit(watermark, checkpoint))?;
        self.timers.iter_mut().try_for_each(|timers| timers.commit(watermark, checkpoint))
    }
}
