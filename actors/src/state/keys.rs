//! Numbers distinct keys. They lie end to end in one vector, so nothing is allocated for each.

use std::hash::BuildHasher;
use std::hint::black_box;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// A key's number. Slots count up from 0, so the keys that a call added are those from the old length on.
pub(crate) type Slot = u32;

/// From this many keys on, a lookup is likely to miss the processor's cache.
const MANY_KEYS: usize = 16_384;
/// How many lookups wait for memory together.
const GROUP: usize = 64;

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

/// `a == b`, with no call for the lengths of one to seven numbers.
#[inline]
pub(crate) fn same(a: &[u8], b: &[u8]) -> bool {
    fn ends_agree<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            // An aggregate with no key has this one. Its address is not mapped, which makes `memcmp` very slow with AVX-512.
            0 => true,
            4..=7 => ends_agree::<4>(a, b),
            8..=16 => ends_agree::<8>(a, b),
            17..=32 => ends_agree::<16>(a, b),
            33..=64 => ends_agree::<32>(a, b),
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
        self.intern_hashed(key, self.hash(key))
    }

    #[inline]
    fn intern_hashed(&mut self, key: &[u8], hash: u32) -> Slot {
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

    pub(crate) fn are_many(&self) -> bool {
        self.len() >= MANY_KEYS
    }

    /// Each key's hash, and the slot of a key with that hash. It reads the index, the offsets and the bytes in
    /// a short loop each, so that the processor waits for many at once.
    fn guess<K: AsRef<[u8]>>(&self, keys: &[K]) -> [(u32, Option<Slot>); GROUP] {
        let mut guesses = [(0, None); GROUP];
        guesses.iter_mut().zip(keys).for_each(|(guess, key)| guess.0 = self.hash(key.as_ref()));
        for (hash, slot) in &mut guesses[..keys.len()] {
            *slot = self.index.find(spread(*hash), |(other, _)| other == hash).map(|&(_, slot)| slot);
        }
        let starts = guesses.map(|(_, slot)| self.offsets[slot.unwrap_or(0) as usize]);
        black_box(starts.iter().fold(0, |all, &start| all ^ self.bytes.get(start).unwrap_or(&0)));
        guesses
    }

    /// [`Self::find`] for each key.
    pub(crate) fn find_all(&self, keys: &[&[u8]]) -> Vec<Option<Slot>> {
        let mut slots = Vec::with_capacity(keys.len());
        for keys in keys.chunks(GROUP) {
            slots.extend(keys.iter().zip(self.guess(keys)).map(|(key, (_, slot))| {
                slot.and_then(|slot| if same(self.key(slot), key) { Some(slot) } else { self.find(key) })
            }));
        }
        slots
    }

    /// [`Self::intern`] for each key, in order.
    pub(crate) fn intern_all<K: AsRef<[u8]>>(&mut self, keys: impl Iterator<Item = K>) -> Vec<Slot> {
        if !self.are_many() {
            return keys.map(|key| self.intern(key.as_ref())).collect();
        }
        let keys = Vec::from_iter(keys);
        let mut slots = Vec::with_capacity(keys.len());
        for keys in keys.chunks(GROUP) {
            slots.extend(keys.iter().zip(self.guess(keys)).map(|(key, (hash, slot))| {
                let found = slot.filter(|&slot| same(self.key(slot), key.as_ref()));
                found.unwrap_or_else(|| self.intern_hashed(key.as_ref(), hash))
            }));
        }
        slots
    }

    /// The keys of `slots`, which differ, numbered from 0.
    pub(crate) fn select(&self, slots: &[Slot]) -> Self {
        let mut kept = Self { index: HashTable::with_capacity(slots.len()), ..Self::default() };
        kept.offsets.reserve(slots.len());
        kept.bytes.reserve(slots.iter().map(|&slot| self.key(slot).len()).sum());
        for slots in slots.chunks(16 * GROUP) {
            kept.intern_all(slots.iter().map(|&slot| self.key(slot)));
        }
        kept
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.index.allocation_size() + self.bytes.capacity() + self.offsets.capacity() * size_of::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn keys_of_any_length_differ_by_any_byte() {
        for length in 0..70 {
            let key = vec![7; length];
            assert!(same(&key, &key.clone()) && !same(&key, &vec![7; length + 1]));
            for place in 0..length {
                let mut other = key.clone();
                other[place] = 8;
                assert!(!same(&key, &other), "byte {place} of {length}");
            }
        }
    }

    /// There are enough keys for some to share their 32 bits of hash.
    #[test]
    fn many_keys_at_once_get_the_slots_that_a_map_gives() {
        let (mut rng, mut keys, mut model) = (fastrand::Rng::with_seed(1), Keys::default(), HashMap::new());
        for _ in 0..600 {
            let key = |number: u32| format!("{number:0>width$}", width = number as usize % 70).into_bytes();
            let batch = Vec::from_iter((0..rng.usize(..2000)).map(|_| key(rng.u32(..500_000))));
            let known = Vec::from_iter(batch.iter().map(|key| model.get(key).copied()));
            assert_eq!(keys.find_all(&Vec::from_iter(batch.iter().map(Vec::as_slice))), known);
            for (slot, key) in keys.intern_all(batch.iter()).into_iter().zip(batch) {
                let next = model.len() as Slot;
                assert_eq!(slot, *model.entry(key).or_insert(next));
            }
        }
        assert!(keys.are_many());
    }
}
