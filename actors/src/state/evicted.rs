//! Which keys left memory. A key that is neither in memory nor among them is new, and needs no read.
//!
//! It is a Bloom filter that grows by layers, and has each key's bits in one word. Once its share of the budget
//! is spent, the last layer fills up, and more of the misses go to RocksDB's own filters.

use xxhash_rust::xxh3::xxh3_64;

use super::{Environment, StateTable};
use crate::memory::{Pool, Reservation};

/// About one new key in 200 then passes a full layer.
const KEYS_PER_WORD: usize = 4;
const BITS_PER_KEY: u32 = 5;
const GROWTH: usize = 4;

pub(crate) struct Evicted {
    /// The table had rows when it was opened, so it may have any key.
    is_unknown: bool,
    layers: Vec<Vec<u64>>,
    /// How many more keys the last layer is made for.
    room: usize,
    memory: Reservation,
}

/// A key's bits, and its word as a fraction of 2^32.
fn bits_of(key: &[u8]) -> (u64, u64) {
    // The top byte is the virtual node, of which an actor has only some, so it counts for least.
    let hash = xxh3_64(key).swap_bytes();
    (
        (0..BITS_PER_KEY).fold(0, |bits, bit| bits | 1 << (hash >> (8 + 6 * bit) & 63)),
        hash >> 38 << 6 | hash & 63,
    )
}

fn word_of(fraction: u64, layer: &[u64]) -> usize {
    ((fraction * layer.len() as u64) >> 32) as usize
}

impl Evicted {
    /// For a table that was just opened.
    pub(crate) fn over(table: &StateTable, environment: &Environment) -> Self {
        let memory = environment.reserve(Pool::Filter);
        Self { is_unknown: !table.is_known_empty(), layers: Vec::new(), room: 0, memory }
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.is_unknown && self.layers.is_empty()
    }

    #[inline]
    pub(crate) fn may_hold(&self, key: &[u8]) -> bool {
        self.is_unknown
            || !self.layers.is_empty() && {
                let (bits, fraction) = bits_of(key);
                self.layers
                    .iter()
                    .fold(false, |found, layer| found | (!layer[word_of(fraction, layer)] & bits == 0))
            }
    }

    pub(crate) fn add<'k>(&mut self, keys: impl ExactSizeIterator<Item = &'k [u8]>) {
        if self.is_unknown {
            return;
        } else if keys.len() > self.room {
            let last = self.layers.last().map_or(0, Vec::len);
            let wanted = GROWTH * last.max(keys.len().div_ceil(KEYS_PER_WORD));
            let words = wanted.min(self.memory.budget().filter_room_bytes() / size_of::<u64>());
            if words > last / 2 || self.layers.is_empty() {
                self.layers.push(vec![0; words.max(1)]);
                self.room = words * KEYS_PER_WORD;
                self.memory.resize(self.layers.iter().map(|layer| size_of_val(&layer[..])).sum());
            }
        }
        let Some(layer) = self.layers.last_mut() else { return };
        for (bits, fraction) in keys.map(bits_of) {
            let word = word_of(fraction, layer);
            self.room = self.room.saturating_sub(usize::from(!layer[word] & bits != 0));
            layer[word] |= bits;
        }
    }
}
