//! The watermark cache, which lets a state table skip range deletes that could remove nothing.

use super::{StateCache, StateCacheFiller, TopNStateCache};
use crate::message::EventTime;
use crate::state::{VirtualNode, decode_time};

/// A whole primary key, whose first column is the watermark column. Keys order across virtual nodes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CachedKey {
    /// The encoded primary key.
    pub primary_key: Box<[u8]>,
    /// Where the row is stored.
    pub vnode: VirtualNode,
}

impl CachedKey {
    /// The key of a row of `vnode`.
    pub fn new(vnode: VirtualNode, primary_key: &[u8]) -> Self {
        Self { primary_key: primary_key.into(), vnode }
    }

    /// The watermark column, unless it is NULL.
    pub fn time(&self) -> Option<EventTime> {
        decode_time(&self.primary_key)
    }
}

/// The lowest keys of a state table, with no values.
/// Keys with a NULL watermark column are not cached, counted or cleaned.
#[derive(Debug, Clone)]
pub struct StateTableWatermarkCache(TopNStateCache<CachedKey, ()>);

impl StateTableWatermarkCache {
    /// The capacity that operators use.
    pub const DEFAULT_CAPACITY: usize = 16;

    /// An unsynced cache of a table whose contents are unknown.
    pub fn new(capacity: usize) -> Self {
        Self(TopNStateCache::new(capacity))
    }

    /// A cache of a table with `row_count` rows. It is synced if that is 0.
    pub fn new_with_row_count(capacity: usize, row_count: usize) -> Self {
        let mut cache = Self::new(capacity);
        cache.set_table_row_count(row_count);
        cache
    }

    /// The table's lowest key: `Some(None)` if it is empty, and `None` if that is unknown.
    pub fn lowest_key(&self) -> Option<Option<&CachedKey>> {
        self.is_synced().then(|| self.keys().next())
    }

    /// The most keys that it holds.
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// The keys that it holds.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The cached keys, ascending.
    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &CachedKey> {
        self.0.keys()
    }

    /// The table's size, if known.
    pub fn table_row_count(&self) -> Option<usize> {
        self.0.table_row_count()
    }

    /// See [`TopNStateCache::set_table_row_count`].
    pub fn set_table_row_count(&mut self, count: usize) {
        self.0.set_table_row_count(count);
    }

    /// An estimate of the heap memory that it holds.
    pub fn heap_size(&self) -> usize {
        self.keys().map(|key| size_of::<CachedKey>() + key.primary_key.len()).sum()
    }

    /// False if the cache proves that no row is strictly below `watermark`.
    pub fn may_hold_rows_below(&self, watermark: EventTime) -> bool {
        self.lowest_key().is_none_or(|lowest| lowest.is_some_and(|key| key.time() < Some(watermark)))
    }

    /// Every key of the table below `watermark`, if the cache holds them all.
    pub fn all_keys_below(&self, watermark: EventTime) -> Option<impl Iterator<Item = &CachedKey>> {
        let below = move |key: &&CachedKey| key.time() < Some(watermark);
        let holds_all =
            self.0.covers_table() || self.keys().next_back().is_some_and(|largest| !below(&largest));
        holds_all.then(|| self.keys().take_while(below))
    }
}

impl StateCache for StateTableWatermarkCache {
    type Key = CachedKey;
    type Value = ();

    fn is_synced(&self) -> bool {
        self.0.is_synced()
    }

    fn begin_syncing(&mut self) -> impl StateCacheFiller<Key = CachedKey, Value = ()> {
        SkipNulls(self.0.begin_syncing())
    }

    fn insert(&mut self, key: CachedKey, (): ()) {
        if key.time().is_some() {
            self.0.insert(key, ());
        }
    }

    fn delete(&mut self, key: &CachedKey) {
        if key.time().is_some() {
            self.0.delete(key);
        }
    }

    fn clear(&mut self) {
        self.0.clear();
    }

    fn values(&self) -> impl Iterator<Item = &()> {
        self.0.values()
    }

    fn first_key_value(&self) -> Option<(&CachedKey, &())> {
        self.0.first_key_value()
    }
}

struct SkipNulls<F>(F);

impl<F: StateCacheFiller<Key = CachedKey, Value = ()>> StateCacheFiller for SkipNulls<F> {
    type Key = CachedKey;
    type Value = ();

    fn offer(&mut self, key: CachedKey, (): ()) -> bool {
        key.time().is_none() || self.0.offer(key, ())
    }

    fn finish(self) {
        self.0.finish();
    }
}
