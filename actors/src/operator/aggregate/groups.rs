//! Groups in memory: a hash index from encoded keys to slots, and accumulators by slot.
//!
//! Slots are dense and count up from 0, so the groups that a call added are those from the old length on.
//! Keys lie end to end in one vector; nothing is allocated per group.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::{Accumulators, Call};
use crate::Result;
use crate::message::Chunk;

/// A group's place in the accumulators.
pub(crate) type Slot = u32;

/// How many groups are copied at a time when a table is rebuilt.
const COPY_ROWS: usize = 4096;

pub(crate) struct Groups {
    hasher: foldhash::fast::RandomState,
    /// (Part of the key's hash, slot): enough to grow the index without reading a key.
    index: HashTable<(u32, Slot)>,
    key_bytes: Vec<u8>,
    /// Slot i's key is between offsets i and i + 1.
    key_offsets: Vec<usize>,
    pub(crate) accumulators: Accumulators,
}

/// Spreads 32 bits of hash over the 64 that the index wants.
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Groups {
    pub(crate) fn new(calls: &[Call]) -> Result<Self> {
        Accumulators::new(calls, 0).map(Self::over)
    }

    fn over(accumulators: Accumulators) -> Self {
        Self {
            hasher: Default::default(),
            index: HashTable::new(),
            key_bytes: Vec::new(),
            key_offsets: vec![0],
            accumulators,
        }
    }

    /// No groups, for the same aggregates.
    pub(crate) fn empty_like(&self) -> Result<Self> {
        Accumulators::new(Arc::clone(&self.accumulators.calls), 0).map(Self::over)
    }

    /// The rows of `keys`, with each key's together and in their order.
    pub(crate) fn rows_by_key(keys: &BinaryArray) -> Result<Vec<usize>> {
        let (numbers, mut rows) =
            (Self::new(&[])?.intern(keys.iter().flatten()), (0..keys.len()).collect::<Vec<_>>());
        rows.sort_by_key(|&row| numbers[row]);
        Ok(rows)
    }

    pub(crate) fn len(&self) -> usize {
        self.key_offsets.len() - 1
    }

    pub(crate) fn key(&self, slot: Slot) -> &[u8] {
        &self.key_bytes[self.key_offsets[slot as usize]..self.key_offsets[slot as usize + 1]]
    }

    /// The chunk of (key, accumulator state...) that a first step emits for `slots`.
    pub(super) fn partial_results(&self, slots: &[Slot]) -> Result<Chunk> {
        let keys: ArrayRef =
            Arc::new(BinaryArray::from_iter_values(slots.iter().map(|&slot| self.key(slot))));
        Chunk::new([vec![keys], self.accumulators.state(slots)?].concat(), slots.len())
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
        self.accumulators.resize(self.len());
        slots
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
            self.accumulators.merge(&targets, &other.accumulators.state(slots)?)?;
        }
        Ok(())
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.index.allocation_size()
            + self.key_bytes.capacity()
            + self.key_offsets.capacity() * size_of::<usize>()
            + self.accumulators.size_bytes()
    }
}
