//! The N lowest entries of a table. Every operation takes O(log N).

use std::collections::BTreeMap;

use super::{StateCache, StateCacheFiller};

/// A [`StateCache`] of at most `capacity` entries.
#[derive(Debug, Clone)]
pub struct TopNStateCache<K, V> {
    entries: BTreeMap<K, V>,
    capacity: usize,
    synced: bool,
    /// The table's size, if known. When it equals the cache's, the cache covers the whole table.
    table_row_count: Option<usize>,
}

impl<K: Ord, V> TopNStateCache<K, V> {
    /// An unsynced cache. A capacity of 0 counts as 1, since an empty cache stands for an empty table.
    pub fn new(capacity: usize) -> Self {
        Self { entries: BTreeMap::new(), capacity: capacity.max(1), synced: false, table_row_count: None }
    }

    /// The most entries that it holds.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The entries that it holds.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The table's size, if known.
    pub fn table_row_count(&self) -> Option<usize> {
        self.table_row_count
    }

    /// Tells the cache the table's size. A size of 0 syncs it; an unsynced cache ignores any other.
    pub fn set_table_row_count(&mut self, count: usize) {
        if count == 0 {
            self.entries.clear();
            self.synced = true;
        }
        if self.synced {
            self.table_row_count = Some(count);
        }
    }

    /// Whether the table has no entry that the cache lacks.
    pub fn covers_table(&self) -> bool {
        self.table_row_count == Some(self.len())
    }

    /// The cached keys, ascending.
    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &K> {
        self.entries.keys()
    }

    fn is_above_all(&self, key: &K) -> bool {
        self.keys().next_back().is_none_or(|largest| key > largest)
    }

    fn admit(&mut self, key: K, value: V) {
        self.entries.insert(key, value);
        if self.len() > self.capacity {
            self.entries.pop_last();
        }
    }
}

impl<K: Ord, V> StateCache for TopNStateCache<K, V> {
    type Key = K;
    type Value = V;

    fn is_synced(&self) -> bool {
        self.synced
    }

    fn begin_syncing(&mut self) -> impl StateCacheFiller<Key = K, Value = V> {
        self.clear();
        Filler(self)
    }

    fn insert(&mut self, key: K, value: V) {
        if !self.synced {
            return;
        }
        // Above the largest cached key, the table may have keys that the cache has not seen.
        if self.covers_table() || !self.is_above_all(&key) {
            self.admit(key, value);
        }
        self.table_row_count = self.table_row_count.map(|count| count + 1);
    }

    fn delete(&mut self, key: &K) {
        self.entries.remove(key);
        self.table_row_count = self.table_row_count.and_then(|count| count.checked_sub(1));
        if self.is_empty() && !self.covers_table() {
            self.clear();
        }
    }

    fn clear(&mut self) {
        *self = Self::new(self.capacity);
    }

    fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values()
    }

    fn first_key_value(&self) -> Option<(&K, &V)> {
        self.entries.first_key_value()
    }
}

struct Filler<'a, K: Ord, V>(&'a mut TopNStateCache<K, V>);

impl<K: Ord, V> StateCacheFiller for Filler<'_, K, V> {
    type Key = K;
    type Value = V;

    fn offer(&mut self, key: K, value: V) -> bool {
        let wanted = self.0.len() < self.0.capacity || !self.0.is_above_all(&key);
        if wanted {
            self.0.admit(key, value);
        }
        wanted
    }

    fn finish(self) {
        self.0.synced = true;
        // With room to spare, nothing was turned away.
        self.0.table_row_count = Some(self.0.len()).filter(|&len| len < self.0.capacity);
    }
}

impl<K: Ord, V> Drop for Filler<'_, K, V> {
    fn drop(&mut self) {
        if !self.0.synced {
            self.0.clear();
        }
    }
}
