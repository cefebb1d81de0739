//! `GROUP BY` with no window. One stored row per group, until its last row is retracted or it expires.
//!
//! A group's changes within an epoch are folded: at the barrier it emits one insert, update or delete or,
//! if its result is as before, nothing. The output is (keys..., results...).

use std::collections::VecDeque;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, make_comparator};
use arrow::compute::{SortOptions, interleave};

use super::{Aggregation, Slot, StoredGroups};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{ChangeKind, Chunk, EventTime};
use crate::operator::changes::Unmatched;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Checkpoint, Expiry, RowCodec, StateSpace, VirtualNode};

/// Groups that changed in this epoch.
struct Changed {
    slots: Vec<Slot>,
    /// Their results at the last barrier; absent for groups that are new.
    before: Option<Vec<ArrayRef>>,
}

/// Merges partial results into durable groups, and emits how the results change.
pub struct GroupAggregate {
    stored: StoredGroups,
    keys: RowCodec,
    retracts: bool,
    /// This actor's groups that have a result even with no rows.
    lasting: Vec<Vec<u8>>,
    owes_lasting: bool,
    expiry: Expiry,
    unmatched: Unmatched,
    changed: VecDeque<Changed>,
    emitting: bool,
}

impl GroupAggregate {
    /// The second step of `aggregation`.
    pub fn new(space: &StateSpace<'_>, aggregation: &Aggregation) -> Result<Self> {
        let table = space.table(0)?;
        Ok(Self {
            keys: RowCodec::for_keys(&aggregation.key_types)?,
            retracts: aggregation.retracts(),
            lasting: aggregation
                .lasting
                .iter()
                .filter(|key| space.vnodes.contains(VirtualNode::of(key)))
                .cloned()
                .collect(),
            owes_lasting: true,
            stored: StoredGroups::new(space.environment, aggregation, table, 0)?,
            expiry: Expiry::open(space)?,
            unmatched: Unmatched::new(space.environment),
            changed: VecDeque::new(),
            emitting: false,
        })
    }

    fn is_lasting(&self, slot: Slot) -> bool {
        self.lasting.iter().any(|key| key == self.stored.groups.key(slot))
    }

    fn results(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        let mut results = self.stored.groups.accumulators.finish(slots)?;
        results.truncate(results.len() - usize::from(self.retracts));
        Ok(results)
    }

    /// The slots of `keys`, noting the results of those that are about to change for the first time.
    fn touch(&mut self, keys: &BinaryArray) -> Result<Vec<Slot>> {
        let slots = self.stored.locate(keys, |_, _| true)?;
        let fresh = self.stored.touch(&slots).to_vec();
        for &slot in &fresh {
            if !self.is_lasting(slot) {
                self.expiry.touch(self.stored.groups.key(slot), &[])?;
            }
        }
        let (old, new): (Vec<_>, Vec<_>) = fresh.into_iter().partition(|&slot| self.stored.is_stored(slot));
        if !old.is_empty() {
            self.changed.push_back(Changed { before: Some(self.results(&old)?), slots: old });
        }
        if !new.is_empty() {
            self.changed.push_back(Changed { before: None, slots: new });
        }
        Ok(slots)
    }

    /// Forgets a group if it has no rows left, and tells whether it did.
    fn forget_if_empty(&mut self, slot: Slot) -> Result<bool> {
        let count = self.stored.groups.accumulators.each.last_mut().filter(|_| self.retracts);
        let Some(rows @ ..=0) = count.map(|count| count.counts()[slot as usize]) else { return Ok(false) };
        self.unmatched.count(rows.unsigned_abs());
        if self.is_lasting(slot) {
            self.stored.groups.accumulators.clear(slot);
            return Ok(false);
        }
        self.stored.forget(slot).map(|()| true)
    }

    fn changes(&mut self, Changed { slots, before }: Changed) -> Result<Chunk> {
        let gone = slots.iter().map(|&slot| self.forget_if_empty(slot)).collect::<Result<Vec<_>>>()?;
        let after = self.results(&slots)?;
        let (is_new, before) = (before.is_none(), before.unwrap_or_else(|| after.clone()));
        let comparisons = before
            .iter()
            .zip(&after)
            .map(|(before, after)| make_comparator(before, after, SortOptions::default()));
        let comparisons = comparisons.collect::<Result<Vec<_>, _>>()?;
        let (mut picks, mut kinds) = (Vec::new(), Vec::new());
        for (row, is_gone) in gone.into_iter().enumerate() {
            let changes: &[_] = match (is_new, is_gone) {
                (true, false) => &[ChangeKind::Insert],
                (false, true) => &[ChangeKind::Delete],
                (false, false) if comparisons.iter().any(|compare| compare(row, row).is_ne()) => {
                    &[ChangeKind::UpdateBefore, ChangeKind::UpdateAfter]
                }
                _ => &[],
            };
            picks.extend(changes.iter().map(|kind| (usize::from(!kind.retracts()), row)));
            kinds.extend(changes);
        }
        let mut columns =
            self.keys.decode(picks.iter().map(|&(_, row)| self.stored.groups.key(slots[row])))?;
        for (before, after) in before.iter().zip(&after) {
            columns.push(interleave(&[before as &dyn Array, after], &picks)?);
        }
        Ok(Chunk::new(columns, picks.len())?.with_kinds(kinds))
    }
}

impl Operator for GroupAggregate {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let slots = self.touch(chunk.columns()[0].as_binary())?;
        self.stored.merge(&slots, &chunk.columns()[1..])
    }

    fn on_barrier(&mut self) -> Result<()> {
        if std::mem::take(&mut self.owes_lasting) {
            self.touch(&BinaryArray::from_iter_values(&self.lasting))?;
        }
        self.emitting = true;
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if self.emitting
            && let Some(changed) = self.changed.pop_front()
        {
            return Ok(Some(Output::Chunk(self.changes(changed)?)));
        }
        self.emitting = false;
        Ok(None)
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit(checkpoint, |key, _| self.stored.forget_key(key))?;
        self.stored.write_back(|_| true)?;
        self.stored.table.commit(EventTime::START, checkpoint)?;
        self.stored.evict_if_full(|_| true).map(drop)
    }
}
