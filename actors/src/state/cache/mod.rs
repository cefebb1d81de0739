//! Caches of a state table's lowest keys. The idea is RisingWave's.

mod top_n;
mod watermark;

pub use top_n::TopNStateCache;
pub use watermark::{CachedKey, StateTableWatermarkCache};

/// A cache of a prefix of an ordered table.
///
/// While it is **synced** it holds the k lowest entries of the table, and k = 0 means that the
/// table is empty. While it is not, it holds nothing and ignores changes.
pub trait StateCache {
    /// A primary key.
    type Key: Ord;
    /// What is kept beside it.
    type Value;

    /// Whether the cache can be trusted.
    fn is_synced(&self) -> bool;

    /// Clears the cache for a refill. It stays unsynced unless the filler finishes.
    fn begin_syncing(&mut self) -> impl StateCacheFiller<Key = Self::Key, Value = Self::Value>;

    /// Follows the insert of a key that the table did not have.
    fn insert(&mut self, key: Self::Key, value: Self::Value);

    /// Follows the delete of a key that the table had.
    fn delete(&mut self, key: &Self::Key);

    /// Follows inserts (`Some`) and deletes (`None`), in order.
    fn apply_batch(&mut self, changes: impl IntoIterator<Item = (Self::Key, Option<Self::Value>)>) {
        for (key, value) in changes {
            match value {
                Some(value) => self.insert(key, value),
                None => self.delete(&key),
            }
        }
    }

    /// Forgets everything, which unsyncs the cache.
    fn clear(&mut self);

    /// The cached values, in key order.
    fn values(&self) -> impl Iterator<Item = &Self::Value>;

    /// The lowest cached entry.
    fn first_key_value(&self) -> Option<(&Self::Key, &Self::Value)>;
}

/// Refills a [`StateCache`] from one or more ascending scans.
pub trait StateCacheFiller {
    /// A primary key.
    type Key;
    /// What is kept beside it.
    type Value;

    /// Offers an entry. False means that neither it nor any higher one is wanted.
    fn offer(&mut self, key: Self::Key, value: Self::Value) -> bool;

    /// Declares that every entry that could be wanted was offered, which syncs the cache.
    fn finish(self);
}

#[cfg(test)]
mod tests;
