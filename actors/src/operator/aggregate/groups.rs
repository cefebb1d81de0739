//! Groups in memory: a hash index from encoded keys to slots, and accumulators by slot.
//!
//! Slots are dense and count up from 0, so the groups that a call added are those from the old length on.
//! Keys lie end to end in one vector; nothing is allocated per group.

use std::hash::BuildHasher;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::buffer::NullBuffer;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::Call;
use super::accumulator::{self, Accumulator, Selection};
use crate::Result;

/// A group's place in the accumulators.
pub(crate) type Slot = u32;

/// How many groups are copied at a time when a table is rebuilt.
const COPY_ROWS: usize = 4096;

pub(crate) struct Groups {
    calls: Vec<Call>,
    hasher: foldhash::fast::RandomState,
    /// (Part of the key's hash, slot): enough to grow the index without reading a key.
    index: HashTable<(u32, Slot)>,
    key_bytes: Vec<u8>,
    /// Slot i's key is between offsets i and i + 1.
    key_offsets: Vec<usize>,
    accumulators: Vec<Box<dyn Accumulator>>,
}

/// Spreads 32 bits of hash over the 64 that the index wants.
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Groups {
    pub(crate) fn new(calls: &[Call]) -> Result<Self> {
        Ok(Self {
            calls: calls.to_vec(),
            hasher: Default::default(),
            index: HashTable::new(),
            key_bytes: Vec::new(),
            key_offsets: vec![0],
            accumulators: calls.iter().map(accumulator::create).collect::<Result<_>>()?,
        })
    }

    /// No groups, for the same aggregates.
    pub(crate) fn empty_like(&self) -> Result<Self> {
        Self::new(&self.calls)
    }

    pub(crate) fn len(&self) -> usize {
        self.key_offsets.len() - 1
    }

    pub(crate) fn key(&self, slot: Slot) -> &[u8] {
        &self.key_bytes[self.key_offsets[slot as usize]..self.key_offsets[slot as usize + 1]]
    }

    pub(crate) fn keys(&self, slots: &[Slot]) -> BinaryArray {
        BinaryArray::from_iter_values(slots.iter().map(|&slot| self.key(slot)))
    }

    /// The slot of each key, adding the groups that are new.
    pub(crate) fn intern<K: AsRef<[u8]>>(&mut self, keys: impl Iterator<Item = K>) -> Vec<Slot> {
        let Self { hasher, index, key_bytes, key_offsets, .. } = self;
        let slot_of = |key: K| {
            let key = key.as_ref();
            let hash = hasher.hash_one(key) as u32;
            let is_key = |&(other, slot): &(u32, Slot)| {
                other == hash && &key_bytes[key_offsets[slot as usize]..key_offsets[slot as usize + 1]] == key
            };
            match index.entry(spread(hash), is_key, |&(hash, _)| spread(hash)) {
                Entry::Occupied(entry) => entry.get().1,
                Entry::Vacant(entry) => {
                    let slot = (key_offsets.len() - 1) as Slot;
                    entry.insert((hash, slot));
                    key_bytes.extend_from_slice(key);
                    key_offsets.push(key_bytes.len());
                    slot
                }
            }
        };
        let slots = keys.map(slot_of).collect();
        let groups = self.len();
        self.accumulators.iter_mut().for_each(|accumulator| accumulator.resize(groups));
        slots
    }

    /// Folds row i of the input `columns` into `slots[i]`.
    pub(crate) fn update(&mut self, slots: &[Slot], columns: &[ArrayRef]) -> Result<()> {
        for (call, accumulator) in self.calls.iter().zip(&mut self.accumulators) {
            let values = call.argument.as_ref().map(|(column, _)| &columns[*column]);
            let mut counted = values.and_then(|values| values.logical_nulls());
            if let Some(filter) = call.filter.map(|column| columns[column].as_boolean()) {
                let passed =
                    NullBuffer::union(Some(&NullBuffer::new(filter.values().clone())), filter.nulls());
                counted = NullBuffer::union(counted.as_ref(), passed.as_ref());
            }
            accumulator.update(Selection { slots, mask: counted.as_ref().map(NullBuffer::inner) }, values)?;
        }
        Ok(())
    }

    /// Folds row i of the accumulator `state` into `slots[i]`.
    pub(crate) fn merge(&mut self, slots: &[Slot], mut state: &[ArrayRef]) -> Result<()> {
        self.accumulators.iter_mut().try_for_each(|accumulator| accumulator.merge(slots, &mut state))
    }

    /// Folds `slots` of `other` in, each under the key that `rekey` makes of its own.
    pub(crate) fn merge_from<'a, K: AsRef<[u8]>>(
        &mut self,
        other: &'a Self,
        slots: &[Slot],
        rekey: impl Fn(&'a [u8]) -> K,
    ) -> Result<()> {
        for slots in slots.chunks(COPY_ROWS) {
            let targets = self.intern(slots.iter().map(|&slot| rekey(other.key(slot))));
            self.merge(&targets, &other.state(slots))?;
        }
        Ok(())
    }

    pub(crate) fn state(&self, slots: &[Slot]) -> Vec<ArrayRef> {
        self.accumulators.iter().flat_map(|accumulator| accumulator.state(slots)).collect()
    }

    pub(crate) fn finish(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        self.accumulators.iter().map(|accumulator| accumulator.finish(slots)).collect()
    }

    pub(crate) fn size_bytes(&self) -> usize {
        let accumulators: usize = self.accumulators.iter().map(|accumulator| accumulator.size_bytes()).sum();
        self.index.allocation_size()
            + self.key_bytes.capacity()
            + self.key_offsets.capacity() * size_of::<usize>()
            + accumulators
    }
}
