//! The set behind the `DISTINCT` aggregates of one argument, whatever their filters.
//!
//! The input starts with a key, made of a row's group and its value. For each filter, the output has one more
//! column: whether the row is its key's first to pass that filter or, for a retraction, the last. The aggregate
//! that follows counts only those rows. The key is shuffled by its value too, so one large group uses every worker.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};

use super::accumulator::counted;
use super::{Aggregation, Call, Slot, StoredGroups};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Checkpoint, Expiry, StateSpace, decode_time};

/// Its state is a count for each key and filter. Over append-only input a count stays at 1.
pub struct Distinct {
    stored: StoredGroups,
    retracts: bool,
    expiry: Expiry,
    watermark: EventTime,
    /// With windows, no key in memory expires before this.
    earliest: Option<EventTime>,
    output: Option<Output>,
}

impl Distinct {
    /// With `in_windows`, a key starts with its window's last millisecond, and no row is late.
    pub fn new(
        space: &StateSpace<'_>,
        filters: &[Option<usize>],
        retracts: bool,
        in_windows: bool,
    ) -> Result<Self> {
        let table = if in_windows { space.cleaned_table(0)? } else { space.table(0)? };
        let calls = filters.iter().map(|&filter| Call::count(filter)).collect();
        Ok(Self {
            watermark: table.cleaned_watermark(),
            stored: StoredGroups::new(
                space.environment,
                &Aggregation { key_types: Vec::new(), calls, lasting: Vec::new() },
                table,
                0,
            )?,
            retracts,
            expiry: Expiry::open(space)?,
            earliest: in_windows.then_some(EventTime::START),
            output: None,
        })
    }

    /// Drops the keys of closed windows from memory.
    fn drop_closed(&mut self) -> Result<()> {
        let time = |slot: Slot| decode_time(self.stored.groups.key(slot)).unwrap_or(EventTime::START);
        let open: Vec<Slot> =
            (0..self.stored.groups.len() as Slot).filter(|&slot| time(slot) >= self.watermark).collect();
        self.earliest = open.iter().map(|&slot| time(slot)).min().or(Some(self.watermark));
        if open.len() <= self.stored.groups.len() / 2 { self.stored.retain(&open) } else { Ok(()) }
    }
}

impl Operator for Distinct {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let keys = chunk.columns()[0].as_binary::<i32>();
        let slots = self.stored.locate(keys, |_, _| true)?;
        let (mut columns, mut changed) = (chunk.columns().to_vec(), Vec::new());
        let accumulators = &mut self.stored.groups.accumulators;
        for (call, accumulator) in accumulators.calls.iter().zip(&mut accumulators.each) {
            let (passed, counts) = (counted(call, chunk.columns()), accumulator.counts());
            let is_edge = |row: usize| {
                let count = &mut counts[slots[row] as usize];
                if passed.as_ref().is_some_and(|passed| !passed.value(row)) || (*count > 0 && !self.retracts)
                {
                    return false;
                }
                changed.push(slots[row]);
                let before = std::mem::replace(count, (*count + chunk.kind(row).sign()).max(0));
                (before > 0) != (*count > 0)
            };
            columns.push(Arc::new(BooleanArray::new((0..chunk.len()).map(is_edge).collect(), None)));
        }
        self.stored.touch(&changed);
        self.stored.account();
        keys.iter().flatten().try_for_each(|key| self.expiry.touch(key, &[]))?;
        self.output = Some(Output::Chunk(chunk.with_columns(columns)?));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = self.watermark.max(watermark);
        self.output = Some(Output::Watermark(watermark));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(self.output.take())
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        for slot in if self.retracts { self.stored.dirty().to_vec() } else { Vec::new() } {
            if self.stored.groups.accumulators.each.iter_mut().all(|count| count.counts()[slot as usize] == 0)
            {
                self.stored.forget(slot)?;
            }
        }
        self.expiry.commit(checkpoint, |key, _| self.stored.forget_key(key))?;
        let in_windows = self.earliest.is_some();
        let is_live = |key: &[u8]| !in_windows || decode_time(key) >= Some(self.watermark);
        self.stored.write_back(is_live)?;
        self.stored.table.commit(self.watermark, checkpoint)?;
        self.stored.evict_if_full(is_live)?;
        if self.earliest.is_some_and(|earliest| earliest < self.watermark) {
            self.drop_closed()
        } else {
            Ok(())
        }
    }
}
