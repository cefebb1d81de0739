//! The first step of an aggregation over retractions, where a function cannot take a value back.
//!
//! It runs after the shuffle, and keeps that function's arguments for each group in their sort order. At the
//! barrier it works out the function again for each group that changed. `MIN`, `MAX` and an ordered first or last value read
//! one entry for that, and others read them all. Counts and sums beside them are folded as in a partial aggregate.
//!
//! An entry's sort key is (the call's number, its sort key, the arguments). Its value is (the number of copies,
//! their arrivals, the arguments). A list keeps every copy's arrival, and other functions the first and the last.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};

use super::accumulator::{Accumulators, Selection, counted};
use super::{Aggregation, Call, Function, Groups, Slot};
use crate::Result;
use crate::barrier::Barrier;
use crate::memory::{Pool, Reservation};
use crate::message::Chunk;
use crate::operator::changes::Unmatched;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Checkpoint, Entry, Expiry, KeyedRows, RowCodec, StateSpace, cut_short, number_bytes, successor,
    take_number,
};

struct Kept {
    /// Its place among the calls.
    index: usize,
    call: Call,
    values: RowCodec,
    keys: RowCodec,
}

impl Kept {
    fn reads_one(&self) -> bool {
        match self.call.function {
            Function::First | Function::Last => self.call.order.is_some(),
            Function::Min | Function::Max => true,
            _ => false,
        }
    }

    fn lists_copies(&self) -> bool {
        matches!(self.call.function, Function::Reduce(_))
            && self.call.follows_arrival()
            && !self.call.distinct
    }

    /// An entry's number of copies, their arrivals, and its arguments.
    fn read<'a>(&self, entry: &'a Entry) -> Result<(i64, &'a [u8], &'a [u8])> {
        let mut value = entry.value();
        let copies = take_number(&mut value)?;
        let arrivals =
            value.split_off(..Arrivals::BYTES * if self.lists_copies() { copies as usize } else { 2 });
        Ok((copies, arrivals.ok_or_else(cut_short)?, value))
    }

    fn prefix(&self) -> [u8; 2] {
        (self.index as u16).to_be_bytes()
    }
}

/// The input is (key, columns...), where the calls name those columns.
pub struct KeptAggregate {
    kept: Vec<Kept>,
    rows: KeyedRows,
    /// The groups that changed in this epoch.
    changed: Groups,
    memory: Reservation,
    arrivals: Arrivals,
    expiry: Expiry,
    unmatched: Unmatched,
    batch_rows: usize,
    /// While it emits, the next slot.
    flushing: Option<Slot>,
}

impl KeptAggregate {
    /// The first step of `aggregation`.
    pub fn new(space: &StateSpace<'_>, aggregation: &Aggregation) -> Result<Self> {
        let kept = aggregation.calls.iter().enumerate().filter(|(_, call)| !call.is_invertible()).map(
            |(index, call)| {
                let types = call.argument_types();
                Ok(Kept {
                    index,
                    call: call.clone(),
                    values: RowCodec::for_values(&types)?,
                    keys: RowCodec::for_keys(&types)?,
                })
            },
        );
        Ok(Self {
            kept: kept.collect::<Result<_>>()?,
            rows: KeyedRows::open(space, 0)?,
            changed: Groups::new(&aggregation.calls)?,
            memory: space.environment.reserve(Pool::Dirty),
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
            unmatched: Unmatched::new(space.environment),
            batch_rows: space.environment.batch_rows,
            flushing: None,
        })
    }

    fn keep(&mut self, kept: usize, chunk: &Chunk) -> Result<()> {
        let (kept, groups, columns) =
            (&self.kept[kept], chunk.columns()[0].as_binary::<i32>(), &chunk.columns()[1..]);
        let arguments: Vec<_> =
            kept.call.arguments.iter().map(|(column, _)| Arc::clone(&columns[*column])).collect();
        let (keys, values) =
            (kept.keys.encode(&arguments, chunk.len())?, kept.values.encode(&arguments, chunk.len())?);
        let orders = kept.call.order.map(|column| columns[column].as_binary::<i32>());
        let is_reversed = matches!(kept.call.function, Function::Max | Function::Last);
        let (counted, mut sort) = (counted(&kept.call, columns), Vec::new());
        for row in (0..chunk.len()).filter(|&row| counted.as_ref().is_none_or(|counted| counted.value(row))) {
            let bytes = orders.map_or(&[][..], |orders| orders.value(row)).iter().chain(keys.value(row));
            sort.clear();
            sort.extend(
                kept.prefix().into_iter().chain(bytes.map(|&byte| if is_reversed { !byte } else { byte })),
            );
            let (group, sign, now) = (groups.value(row), chunk.kind(row).sign(), self.arrivals.next());
            let entry = self.rows.get(group, &sort)?;
            let (copies, arrivals, _) =
                entry.as_ref().map_or(Ok((0, &[][..], &[][..])), |entry| kept.read(entry))?;
            match copies + sign {
                ..0 => self.unmatched.count(1),
                0 => self.rows.remove(group, &sort)?,
                copies => {
                    let [older, newer]: [&[u8]; 2] = match (kept.lists_copies(), sign > 0) {
                        (true, true) => [arrivals, &now],
                        (true, false) => [&arrivals[Arrivals::BYTES..], &[]],
                        (false, true) => [arrivals.get(..Arrivals::BYTES).unwrap_or(&now), &now],
                        (false, false) => [arrivals, &[]],
                    };
                    self.rows.put(
                        group,
                        &sort,
                        &[&number_bytes(copies), older, newer, values.value(row)].concat(),
                    )?
                }
            }
        }
        Ok(())
    }

    /// The result of one call for each of `slots`.
    fn recompute(&mut self, kept: usize, slots: &[Slot]) -> Result<ArrayRef> {
        let kept = &self.kept[kept];
        let mut results = Accumulators::new([kept.call.over_arguments()], slots.len())?;
        let mut fold = |entries: &mut Vec<(Slot, Entry)>| {
            let (mut slots, mut rows) = (Vec::new(), Vec::new());
            for (slot, entry) in entries.iter() {
                let (copies, _, row) = kept.read(entry)?;
                let counts_copies = !kept.call.distinct
                    && !kept.lists_copies()
                    && !matches!(
                        kept.call.function,
                        Function::Min
                            | Function::Max
                            | Function::First
                            | Function::Last
                            | Function::ApproxDistinct
                    );
                rows.extend(std::iter::repeat_n(row, if counts_copies { copies as usize } else { 1 }));
                slots.resize(rows.len(), *slot);
            }
            results.update(&slots, &kept.values.decode(rows)?).map(|()| entries.clear())
        };
        let (prefix, mut entries) = (kept.prefix(), Vec::new());
        let page_rows = if kept.reads_one() {
            1
        } else if kept.call.follows_arrival() {
            usize::MAX
        } else {
            self.batch_rows
        };
        for (place, &slot) in (0..).zip(slots) {
            let mut from = Some(prefix.to_vec());
            while let Some(start) = from.take() {
                let mut page = Vec::new();
                self.rows.scan(self.changed.key(slot), &start, |entry| {
                    page.extend(entry.sort().starts_with(&prefix).then(|| entry.clone()));
                    entry.sort().starts_with(&prefix) && page.len() < page_rows
                })?;
                from = page
                    .last()
                    .filter(|_| page.len() == page_rows && !kept.reads_one())
                    .map(|last| successor(last.sort()));
                if kept.call.follows_arrival() {
                    let mut arrived = Vec::new();
                    for entry in &page {
                        let arrivals = kept
                            .read(entry)?
                            .1
                            .chunks(Arrivals::BYTES)
                            .skip(usize::from(matches!(kept.call.function, Function::Last)));
                        arrived.extend(
                            arrivals
                                .take(if kept.lists_copies() { usize::MAX } else { 1 })
                                .map(|arrival| (arrival, entry)),
                        );
                    }
                    arrived.sort_unstable_by_key(|&(arrival, _)| arrival);
                    page = arrived.into_iter().map(|(_, entry)| entry.clone()).collect();
                }
                entries.extend(page.into_iter().map(|entry| (place, entry)));
                if entries.len() >= self.batch_rows {
                    fold(&mut entries)?;
                }
            }
        }
        fold(&mut entries)?;
        Ok(results.finish(&(0..slots.len() as Slot).collect::<Vec<_>>())?.swap_remove(0))
    }
}

impl Operator for KeptAggregate {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let known = self.changed.len() as Slot;
        let slots = self.changed.intern(chunk.columns()[0].as_binary::<i32>().iter().flatten());
        (known..self.changed.len() as Slot)
            .try_for_each(|slot| self.expiry.touch(self.changed.key(slot), &[]))?;
        self.changed.accumulators.change(&slots, &chunk.columns()[1..], chunk.retractions().as_ref())?;
        (0..self.kept.len()).try_for_each(|kept| self.keep(kept, &chunk))?;
        self.rows.account();
        self.memory.resize(self.changed.size_bytes());
        Ok(())
    }

    fn on_barrier(&mut self) -> Result<()> {
        self.flushing = Some(0);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let Some(from) = self.flushing.take() else { return Ok(None) };
        let slots: Vec<Slot> = (from..self.changed.len() as Slot).take(self.batch_rows).collect();
        let Some(last) = slots.last() else { return Ok(None) };
        self.flushing = Some(last + 1);
        for kept in 0..self.kept.len() {
            let results = self.recompute(kept, &slots)?;
            self.changed.accumulators.each[self.kept[kept].index]
                .update(Selection::all(&slots), &[results])?;
        }
        self.rows.account();
        Ok(Some(Output::Chunk(self.changed.partial_results(&slots)?)))
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.changed = self.changed.empty_like()?;
        self.memory.resize(0);
        self.expiry.commit_with(&mut self.rows, checkpoint)
    }
}
