//! Numbers distinct keys. They lie end to end in one vector, so nothing is allocated for each.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// A key's number. Slots count up from 0, so the keys that a call added are those from the old length on.
pub(crate) type Slot = u32;

pub(crate) struct Keys {
    hasher: foldhash::fast::RandomState,
    /// (Part of the key's hash, slot): enough to grow the index without reading a key.
    index: HashTable<(u32, Slot)>,
    bytes: Vec<u8>,
    /// Slot i's key is between offsets i and i + 1.
    offsets: Vec<usize>,
}

/// Spreads 32 bits of hash over the 64 that the index wants.
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// `a == b`, with no call for the lengths of one to three numbers.
#[inline]
fn same(a: &[u8], b: &[u8]) -> bool {
    fn ends_agree<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            8..=16 => ends_agree::<8>(a, b),
            17..=32 => ends_agree::<16>(a, b),
            _ => a == b,
        }
}

impl Default for Keys {
    fn default() -> Self {
        Self { hasher: Default::default(), index: HashTable::new(), bytes: Vec::new(), offsets: vec![0] }
    }
}

impl Keys {
    pub(crate) fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    #[inline]
    pub(crate) fn key(&self, slot: Slot) -> &[u8] {
        &self.bytes[self.offsets[slot as usize]..self.offsets[slot as usize + 1]]
    }

    #[inline]
    pub(crate) fn is_at(&self, slot: Slot, key: &[u8]) -> bool {
        (slot as usize) < self.len() && same(self.key(slot), key)
    }

    #[inline]
    fn hash(&self, key: &[u8]) -> u32 {
        let mut hasher = self.hasher.build_hasher();
        std::hash::Hasher::write(&mut hasher, key);
        std::hash::Hasher::finish(&hasher) as u32
    }

    #[inline]
    pub(crate) fn find(&self, key: &[u8]) -> Option<Slot> {
        let hash = self.hash(key);
        let found =
            self.index.find(spread(hash), |&(other, slot)| other == hash && same(self.key(slot), key));
        found.map(|&(_, slot)| slot)
    }

    /// The slot of `key`, which is added if it is new.
    #[inline]
    pub(crate) fn intern(&mut self, key: &[u8]) -> Slot {
        let hash = self.hash(key);
        let Self { index, bytes, offsets, .. } = self;
        let is_key = |&(other, slot): &(u32, Slot)| {
            other == hash && same(&bytes[offsets[slot as usize]..offsets[slot as usize + 1]], key)
        };
        match index.entry(spread(hash), is_key, |&(hash, _)| spread(hash)) {
            Entry::Occupied(entry) => entry.get().1,
            Entry::Vacant(entry) => {
                let slot = (offsets.len() - 1) as Slot;
                entry.insert((hash, slot));
                bytes.extend_from_slice(key);
                offsets.push(bytes.len());
                slot
            }
        }
    }

    /// The keys of `slots`, which differ, numbered from 0.
    pub(crate) fn select(&self, slots: &[Slot]) -> Self {
        let mut kept = Self { index: HashTable::with_capacity(slots.len()), ..Self::default() };
        kept.offsets.reserve(slots.len());
        kept.bytes.reserve(slots.iter().map(|&slot| self.key(slot).len()).sum());
        for &slot in slots {
            kept.intern(self.key(slot));
        }
        kept
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.index.allocation_size() + self.bytes.capacity() + self.offsets.capacity() * size_of::<usize>()
    }
}
