//! `GROUP BY` with no window. One stored row per group, which nothing ever removes.
//!
//! A group's changes within an epoch are folded: at the barrier it emits one insert, one update or,
//! if its result is as before, nothing. The output is (keys..., results..., encoded key).

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::interleave;
use arrow::compute::kernels::cmp::distinct;

use super::{Aggregation, Slot, StoredGroups};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::message::{Barrier, ChangeKind, Chunk, EventTime};
use crate::operator::{Environment, Operator, Output};
use crate::rejects::Rejects;
use crate::state::{RowCodec, StateTable, VirtualNode};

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
    /// Whether every stored group is in memory, so that a miss needs no read.
    all_in_memory: bool,
    /// With no keys there is one result even for no rows. This actor has yet to make sure of it.
    owes_empty_group: bool,
    changed: VecDeque<Changed>,
    emitting: bool,
}

impl GroupAggregate {
    /// The second step of `aggregation`, with its groups in `table`.
    pub fn new(environment: &Environment, aggregation: &Aggregation, table: StateTable) -> Result<Self> {
        Ok(Self {
            keys: RowCodec::for_keys(&aggregation.key_types)?,
            all_in_memory: table.is_known_empty(),
            owes_empty_group: aggregation.key_types.is_empty()
                && table.vnodes().contains(VirtualNode::of(&[])),
            stored: StoredGroups::new(environment, aggregation, table, 0)?,
            changed: VecDeque::new(),
            emitting: false,
        })
    }

    /// The slots of `keys`, noting the results of those that are about to change for the first time.
    fn touch(&mut self, keys: &BinaryArray) -> Result<Vec<Slot>> {
        let slots = self.stored.locate(keys, |_, _| !self.all_in_memory)?;
        let fresh = self.stored.touch(&slots).to_vec();
        let (old, new): (Vec<_>, Vec<_>) = fresh.into_iter().partition(|&slot| self.stored.is_stored(slot));
        if !old.is_empty() {
            self.changed.push_back(Changed { before: Some(self.stored.groups.finish(&old)?), slots: old });
        }
        if !new.is_empty() {
            self.changed.push_back(Changed { before: None, slots: new });
        }
        Ok(slots)
    }

    fn rows(&self, slots: &[Slot], results: Vec<ArrayRef>) -> Result<Chunk> {
        let keys = self.stored.groups.keys(slots);
        let mut columns = self.keys.decode(keys.iter().flatten())?;
        columns.extend(results);
        columns.push(Arc::new(keys));
        Chunk::new(columns, slots.len())
    }

    fn changes(&self, Changed { slots, before }: Changed) -> Result<Chunk> {
        let after = self.stored.groups.finish(&slots)?;
        let Some(before) = before else { return self.rows(&slots, after) };
        let mut differs = BooleanBuffer::new_unset(slots.len());
        for (before, after) in before.iter().zip(&after) {
            differs = &differs | distinct(before, after)?.values();
        }
        let pairs: Vec<_> = differs.set_indices().flat_map(|row| [(0, row), (1, row)]).collect();
        let results = before
            .iter()
            .zip(&after)
            .map(|(before, after)| Ok(interleave(&[before as &dyn Array, after], &pairs)?));
        let slots: Vec<_> = pairs.iter().map(|&(_, row)| slots[row]).collect();
        let kinds = [ChangeKind::UpdateBefore, ChangeKind::UpdateAfter].repeat(pairs.len() / 2);
        Ok(self.rows(&slots, results.collect::<Result<_>>()?)?.with_kinds(kinds))
    }
}

impl Operator for GroupAggregate {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let slots = self.touch(chunk.columns()[0].as_binary())?;
        self.stored.merge(&slots, &chunk.columns()[1..])
    }

    fn on_barrier(&mut self) -> Result<()> {
        if std::mem::take(&mut self.owes_empty_group) {
            self.touch(&BinaryArray::from_iter_values([b""]))?;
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
        let written = self.stored.write_back(|_| true)?;
        self.stored.table.commit(EventTime::START, checkpoint)?;
        self.all_in_memory &= !self.stored.evict_if_full(&written)?;
        Ok(())
    }
}
