//! Joins each left row with the rows that a side input has for its key now.
//!
//! A left side that only gains rows needs no state and no shuffle. One that changes has its whole row as
//! one more column before the others, and is shuffled by that. Each copy of a row then keeps the rows
//! that it found, so that its retraction withdraws those and not today's.

use std::ops::Range;

use arrow::array::{Array, AsArray, UInt32Array, new_null_array};
use hashbrown::HashMap;

use super::{HEAD, Join, JoinKind, RIGHT};
use crate::barrier::Barrier;
use crate::message::{ChangeKind, Chunk, EventTime};
use crate::operator::changes::{Unmatched, take_rows};
use crate::operator::{Expression, Operator, Output, Setup};
use crate::rejects::Rejects;
use crate::side_input::{Probe, Reader, Rows};
use crate::state::{Arrivals, Checkpoint, Expiry, KeyedRows, RowCodec, take_piece};
use crate::{Error, Result};

/// In place of a slot: the row has no key, or is a retraction.
const NO_SLOT: u32 = u32::MAX;
/// In place of a slot: the row retracts one that is not known.
const IGNORED: u32 = u32::MAX - 1;

/// What each copy of a left row found, by the row and its arrival.
struct Memory {
    found: KeyedRows,
    arrivals: Arrivals,
    expiry: Expiry,
    unmatched: Unmatched,
}

/// A chunk whose keys are being looked up. Rows with one key share a slot.
struct Asking {
    chunk: Chunk,
    slots: Vec<u32>,
    probe: Probe,
}

/// Left rows, and what they found.
struct Pairing {
    left: Chunk,
    slots: Vec<u32>,
    found: Vec<Rows>,
    /// The next left row, how many bytes of its list are done, and whether any of those matched.
    next: (usize, usize, bool),
}

/// An inner or a left join.
pub struct LookupJoin {
    join: Join,
    codec: RowCodec,
    reader: Reader,
    memory: Option<Memory>,
    batch_rows: usize,
    input: Option<Chunk>,
    asking: Option<Asking>,
    pairing: Option<Pairing>,
    watermark: Option<EventTime>,
    rejects: Option<Rejects>,
}

impl LookupJoin {
    /// It reads the first side input of `space`.
    pub fn new(space: &Setup<'_>, join: Join, left_updates: bool) -> Result<Self> {
        let reader = space.side_inputs.first().cloned();
        let open = || {
            Ok::<_, Error>(Memory {
                found: KeyedRows::open(space, 0)?,
                arrivals: space.arrivals(),
                expiry: Expiry::open(space)?,
                unmatched: Unmatched::new(space.environment),
            })
        };
        Ok(Self {
            codec: RowCodec::for_values(&join.types[RIGHT])?,
            join,
            reader: reader.ok_or_else(|| Error::Internal("a lookup join has no side input".to_owned()))?,
            memory: left_updates.then(open).transpose()?,
            batch_rows: space.environment.batch_rows,
            input: None,
            asking: None,
            pairing: None,
            watermark: None,
            rejects: None,
        })
    }

    fn key_column(&self) -> usize {
        usize::from(self.memory.is_some())
    }

    fn ask(&self, chunk: Chunk) -> Asking {
        let columns = &chunk.columns()[self.key_column()..];
        let (keys, can_match) = (columns[0].as_binary::<i32>(), columns[1].as_boolean());
        let (mut by_key, mut firsts) = (HashMap::with_capacity(chunk.len()), Vec::new());
        let slot_of = |row: usize| {
            if !can_match.value(row) || chunk.kind(row).retracts() {
                return NO_SLOT;
            }
            *by_key.entry(keys.value(row)).or_insert_with(|| {
                firsts.push(row as u32);
                firsts.len() as u32 - 1
            })
        };
        let slots = (0..chunk.len()).map(slot_of).collect();
        drop(by_key);
        let probe = self.reader.probe(keys, &firsts);
        Asking { chunk, slots, probe }
    }

    /// Takes the rows whose keys were read. The others go back to the input.
    fn answer(&mut self, Asking { mut chunk, mut slots, probe }: Asking) -> Result<Pairing> {
        let mut found = probe.finish()?;
        if let Some(rows) = slots.iter().position(|&slot| slot != NO_SLOT && slot as usize >= found.len()) {
            self.input = Some(chunk.slice(rows, chunk.len() - rows));
            chunk = chunk.slice(0, rows);
            slots.truncate(rows);
        }
        if let Some(memory) = &mut self.memory {
            let names = chunk.columns()[0].as_binary::<i32>();
            for (row, slot) in slots.iter_mut().enumerate() {
                let name = names.value(row);
                if !chunk.kind(row).retracts() {
                    let rows = found.get(*slot as usize).map_or(&[][..], Rows::as_bytes);
                    memory.found.put(name, &memory.arrivals.next(), rows)?;
                    memory.expiry.touch(name, &[])?;
                } else if let Some(oldest) = memory.found.nth(name, 0)? {
                    memory.found.remove(name, oldest.sort())?;
                    *slot = found.len() as u32;
                    found.push(Rows::from_bytes(oldest.value()));
                } else {
                    memory.unmatched.count(1);
                    *slot = IGNORED;
                }
            }
            memory.found.account();
            // The halves of an update may find different rows.
            let kinds = (0..chunk.len()).map(|row| ChangeKind::of_sign(chunk.kind(row).sign())).collect();
            chunk = chunk.with_kinds(kinds);
        }
        let values = chunk.columns()[self.key_column() + HEAD..].to_vec();
        Ok(Pairing { left: chunk.with_columns(values)?, slots, found, next: (0, 0, false) })
    }

    /// The next slice of results.
    fn pair(&mut self, Pairing { left, slots, found, next }: &mut Pairing) -> Result<Chunk> {
        let (first_row, _, had_match) = *next;
        // The right rows of the slice, each list once, and the pairs.
        let (mut right, mut placed) = (Vec::new(), vec![None::<Range<u32>>; found.len()]);
        let (mut lefts, mut rights) = (Vec::<u32>::new(), Vec::<u32>::new());
        while next.0 < slots.len() && lefts.len().max(next.0 - first_row) < self.batch_rows {
            let (slot, room) = (slots[next.0] as usize, self.batch_rows - lefts.len());
            let (mut rest, mut places) = (&[][..], 0..0);
            if let Some(list) = found.get(slot) {
                places = placed[slot].clone().filter(|places| places.len() <= room).unwrap_or_else(|| {
                    let start = right.len() as u32;
                    rest = &list.as_bytes()[next.1..];
                    right.extend(std::iter::from_fn(|| take_piece(&mut rest).ok()).take(room));
                    if next.1 == 0 && rest.is_empty() {
                        placed[slot] = Some(start..right.len() as u32);
                    }
                    start..right.len() as u32
                });
            }
            lefts.extend(std::iter::repeat_n(next.0 as u32, places.len()));
            rights.extend(places);
            *next = match rest.len() {
                0 => (next.0 + 1, 0, false),
                rest => (next.0, found[slot].as_bytes().len() - rest, false),
            };
        }
        let right = self.codec.decode(right)?;
        let joined = |lefts: Vec<u32>, rights: UInt32Array| {
            let is_whole = lefts.iter().copied().eq(0..left.len() as u32);
            let left = if is_whole { left.clone() } else { left.take(&lefts.into())? };
            let right = match rights.null_count() == rights.len() {
                true => right.iter().map(|column| new_null_array(column.data_type(), rights.len())).collect(),
                false => take_rows(&right, &rights)?,
            };
            let columns = [left.columns(), &right].concat();
            left.with_columns(columns)
        };
        let mut verdicts = vec![Some(true); lefts.len()];
        if let (Some(condition), Some(rejects), false) =
            (&self.join.condition, &mut self.rejects, lefts.is_empty())
        {
            let pairs = joined(lefts.clone(), rights.clone().into())?;
            judge(&**condition, &pairs, 0, &mut verdicts, rejects)?;
        } else if self.join.kind == JoinKind::Inner {
            return joined(lefts, rights.into());
        }
        let mut pairs = lefts.iter().zip(rights).zip(verdicts).peekable();
        let (mut lefts, mut rights) = (Vec::new(), Vec::new());
        for (row, &slot) in (first_row..next.0 + usize::from(next.1 > 0)).zip(&slots[first_row..]) {
            let mut has_match = row == first_row && had_match;
            while let Some(((_, right), verdict)) = pairs.next_if(|((left, _), _)| **left as usize == row) {
                // A row that was set aside is not padded as well.
                has_match |= verdict != Some(false);
                if verdict == Some(true) {
                    lefts.push(row as u32);
                    rights.push(Some(right));
                }
            }
            if row == next.0 {
                next.2 = has_match;
            } else if !has_match && slot != IGNORED && self.join.kind == JoinKind::Left {
                lefts.push(row as u32);
                rights.push(None);
            }
        }
        joined(lefts, rights.into())
    }
}

/// Whether each pair from `offset` on meets `condition`; `None` for one on which it fails, which is set aside.
fn judge(
    condition: &dyn Expression,
    pairs: &Chunk,
    offset: usize,
    verdicts: &mut [Option<bool>],
    rejects: &mut Rejects,
) -> Result<()> {
    match (condition.evaluate(&pairs.batch().slice(offset, verdicts.len())), verdicts) {
        (Ok(passed), verdicts) => {
            verdicts.iter_mut().zip(passed.as_boolean()).for_each(|(to, from)| *to = from.or(Some(false)))
        }
        (Err(cause), [verdict]) => {
            *verdict = None;
            rejects.error(pairs, offset, &cause.to_string())?;
        }
        (Err(_), verdicts) => {
            let (first, second) = verdicts.split_at_mut(verdicts.len() / 2);
            judge(condition, pairs, offset, first, rejects)?;
            judge(condition, pairs, offset + first.len(), second, rejects)?;
        }
    }
    Ok(())
}

impl Operator for LookupJoin {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        self.rejects.get_or_insert_with(|| rejects.emptied());
        self.input = Some(chunk);
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = Some(watermark);
        Ok(())
    }

    fn is_waiting(&self) -> bool {
        self.asking.as_ref().is_some_and(|asking| !asking.probe.is_done())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if let Some(mut pairing) = self.pairing.take() {
            let chunk = self.pair(&mut pairing)?;
            self.pairing = Some(pairing).filter(|pairing| pairing.next.0 < pairing.slots.len());
            return Ok(Some(Output::Chunk(chunk)));
        } else if let Some(asking) = self.asking.take() {
            self.pairing = Some(self.answer(asking)?);
        } else if let Some(chunk) = self.input.take() {
            self.asking = Some(self.ask(chunk));
        } else {
            return Ok(self.watermark.take().map(Output::Watermark));
        }
        Ok(Some(Output::nothing()))
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.reader.switch(&barrier.versions)?;
        self.rejects.iter_mut().for_each(|rejects| checkpoint.rejects.absorb(rejects));
        let Some(memory) = &mut self.memory else { return Ok(()) };
        memory.expiry.commit_with(&mut memory.found, checkpoint)
    }
}
