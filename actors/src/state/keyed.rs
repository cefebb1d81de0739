//! Sorted entries under each key: the state of joins, ranks and the like.
//!
//! A stored key is the operator's key, which decides the virtual node, and then the entry's sort key.
//! A key's entries are cached together, and written once per epoch. A key with too many is not cached:
//! its reads and writes go to the table, so no key has to fit in memory.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use metrics::Counter;

use super::{StateSpace, StateTable, VirtualNode, prefix_end};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::memory::{Pool, Reservation};
use crate::message::EventTime;
use crate::metrics::{STATE_EVICTIONS, STATE_READS};

/// What an entry and a key cost in memory beyond their bytes, and a changed entry once it is written.
const ENTRY_OVERHEAD_BYTES: usize = 56;
const KEY_OVERHEAD_BYTES: usize = 128;
const WRITTEN_OVERHEAD_BYTES: usize = 128;
/// One key's entries are cached up to this part of the cache's share.
const CACHE_SHARE_PER_KEY: usize = 16;
/// An insert moves up to half of these.
const MAX_CACHED_ENTRIES: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Status {
    Stored,
    Changed,
    New,
}

/// A sort key and a value. A clone shares their bytes.
#[derive(Debug, Clone)]
pub(crate) struct Entry {
    bytes: Arc<[u8]>,
    sort_bytes: u32,
    status: Status,
}

impl Entry {
    pub(crate) fn new(sort: &[u8], value: &[u8]) -> Self {
        Self { bytes: [sort, value].concat().into(), sort_bytes: sort.len() as u32, status: Status::Stored }
    }

    pub(crate) fn sort(&self) -> &[u8] {
        &self.bytes[..self.sort_bytes as usize]
    }

    pub(crate) fn value(&self) -> &[u8] {
        &self.bytes[self.sort_bytes as usize..]
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.bytes.len() + ENTRY_OVERHEAD_BYTES
    }

    fn dirty_bytes(&self) -> usize {
        if self.status == Status::Stored { 0 } else { self.bytes.len() + WRITTEN_OVERHEAD_BYTES }
    }
}

#[derive(Default)]
struct Bucket {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// Its entries are only in the table.
    is_large: bool,
    is_dirty: bool,
    /// Used since the last eviction.
    is_recent: bool,
}

impl Bucket {
    fn find(&self, sort: &[u8]) -> Result<usize, usize> {
        match self.entries.back() {
            Some(last) if last.sort() < sort => Err(self.entries.len()),
            _ => self.entries.binary_search_by(|entry| entry.sort().cmp(sort)),
        }
    }

    /// Returns the dirty bytes that this ends.
    fn write_back(&mut self, key: &[u8], table: &mut StateTable) -> Result<usize> {
        let (vnode, mut stored_key, mut written) = (VirtualNode::of(key), key.to_vec(), 0);
        for entry in self.entries.iter_mut().filter(|entry| entry.status != Status::Stored) {
            stored_key.truncate(key.len());
            stored_key.extend_from_slice(entry.sort());
            table.update(vnode, &stored_key, entry.value())?;
            written += entry.dirty_bytes();
            entry.status = Status::Stored;
        }
        Ok(written)
    }
}

fn scan_table(
    table: &StateTable,
    key: &[u8],
    from: &[u8],
    mut visit: impl FnMut(Entry) -> bool,
) -> Result<()> {
    table.scan(VirtualNode::of(key), &[key, from].concat(), prefix_end(key).as_deref(), |stored, value| {
        visit(Entry::new(&stored[key.len()..], value))
    })
}

pub(crate) struct KeyedRows {
    table: StateTable,
    buckets: HashMap<Arc<[u8]>, Bucket>,
    dirty: Vec<Arc<[u8]>>,
    /// Whether every key that has entries has a bucket, so that a miss needs no read.
    all_in_memory: bool,
    max_bucket_bytes: usize,
    bytes: usize,
    dirty_bytes: usize,
    /// What the last eviction left.
    kept_bytes: usize,
    cache_memory: Reservation,
    dirty_memory: Reservation,
    reads: Counter,
    evictions: Counter,
}

impl KeyedRows {
    /// No key may be the start of another, which holds for encoded rows of one type.
    pub(crate) fn open(space: &StateSpace<'_>, part: u8) -> Result<Self> {
        let (table, environment) = (space.table(part)?, space.environment);
        Ok(Self {
            all_in_memory: table.is_known_empty(),
            table,
            buckets: HashMap::new(),
            dirty: Vec::new(),
            max_bucket_bytes: (environment.memory.share_bytes() / CACHE_SHARE_PER_KEY)
                .max(4 * ENTRY_OVERHEAD_BYTES),
            bytes: 0,
            dirty_bytes: 0,
            kept_bytes: 0,
            cache_memory: environment.reserve(Pool::Cache),
            dirty_memory: environment.reserve(Pool::Dirty),
            reads: environment.metrics.counter(STATE_READS),
            evictions: environment.metrics.counter(STATE_EVICTIONS),
        })
    }

    fn load(&mut self, key: &[u8]) -> Result<()> {
        let mut bucket = Bucket::default();
        if !self.all_in_memory {
            self.reads.increment(1);
            scan_table(&self.table, key, &[], |entry| {
                bucket.bytes += entry.size_bytes();
                bucket.entries.push_back(entry);
                bucket.is_large =
                    bucket.bytes > self.max_bucket_bytes || bucket.entries.len() > MAX_CACHED_ENTRIES;
                !bucket.is_large
            })?;
        }
        if bucket.is_large {
            bucket = Bucket { is_large: true, ..Bucket::default() };
        }
        self.bytes += bucket.bytes + key.len() + KEY_OVERHEAD_BYTES;
        self.buckets.insert(key.into(), bucket);
        Ok(())
    }

    /// Hands `read` the key's entries, or `None` if they are only in the table.
    fn read<T>(
        &mut self,
        key: &[u8],
        read: impl FnOnce(Option<&Bucket>, &StateTable) -> Result<T>,
    ) -> Result<T> {
        loop {
            if let Some(bucket) = self.buckets.get_mut(key) {
                bucket.is_recent = true;
                return read((!bucket.is_large).then_some(bucket), &self.table);
            } else if self.all_in_memory {
                return read(Some(&Bucket::default()), &self.table);
            }
            self.load(key)?;
        }
    }

    pub(crate) fn get(&mut self, key: &[u8], sort: &[u8]) -> Result<Option<Entry>> {
        self.read(key, |bucket, table| {
            let Some(bucket) = bucket else {
                let (stored_key, mut found) = ([key, sort].concat(), None);
                let keys = [(VirtualNode::of(key), &stored_key[..])].into_iter();
                table.get_many(keys, |_, value| found = Some(Entry::new(sort, value)))?;
                return Ok(found);
            };
            Ok(bucket.find(sort).ok().map(|place| bucket.entries[place].clone()))
        })
    }

    /// Visits a key's entries from the sort key `from` on, until `visit` returns false.
    pub(crate) fn scan(
        &mut self,
        key: &[u8],
        from: &[u8],
        mut visit: impl FnMut(&Entry) -> bool,
    ) -> Result<()> {
        self.read(key, |bucket, table| {
            let Some(bucket) = bucket else { return scan_table(table, key, from, |entry| visit(&entry)) };
            let (Ok(first) | Err(first)) = if from.is_empty() { Ok(0) } else { bucket.find(from) };
            bucket.entries.range(first..).all(visit);
            Ok(())
        })
    }

    /// Up to `limit` entries from the sort key `from` on. The limit is above zero.
    pub(crate) fn page(&mut self, key: &[u8], from: &[u8], limit: usize) -> Result<Vec<Entry>> {
        let mut page = Vec::new();
        self.scan(key, from, |entry| {
            page.push(entry.clone());
            page.len() < limit
        })?;
        Ok(page)
    }

    /// The entry that has `place` others before it.
    pub(crate) fn nth(&mut self, key: &[u8], place: usize) -> Result<Option<Entry>> {
        self.read(key, |bucket, table| {
            let Some(bucket) = bucket else {
                let (mut passed, mut found) = (0, None);
                scan_table(table, key, &[], |entry| {
                    found = (passed == place).then_some(entry);
                    passed += 1;
                    found.is_none()
                })?;
                return Ok(found);
            };
            Ok(bucket.entries.get(place).cloned())
        })
    }

    pub(crate) fn put(&mut self, key: &[u8], sort: &[u8], value: &[u8]) -> Result<()> {
        self.write(key, sort, Some(value))
    }

    pub(crate) fn remove(&mut self, key: &[u8], sort: &[u8]) -> Result<()> {
        self.write(key, sort, None)
    }

    fn write(&mut self, key: &[u8], sort: &[u8], value: Option<&[u8]>) -> Result<()> {
        let (shared_key, bucket) = loop {
            if let Some(found) = self.buckets.get_key_value_mut(key) {
                break found;
            }
            self.load(key)?;
        };
        bucket.is_recent = true;
        if !std::mem::replace(&mut bucket.is_dirty, true) {
            self.dirty.push(Arc::clone(shared_key));
            self.dirty_bytes += KEY_OVERHEAD_BYTES;
        }
        let stored_key = || [key, sort].concat();
        if bucket.is_large {
            return match value {
                Some(value) => self.table.update(VirtualNode::of(key), &stored_key(), value),
                None => self.table.delete(VirtualNode::of(key), &stored_key()),
            };
        }
        let place = bucket.find(sort);
        let is_stored = place.is_ok_and(|place| bucket.entries[place].status != Status::New);
        let status = if is_stored { Status::Changed } else { Status::New };
        let entry = value.map(|value| Entry { status, ..Entry::new(sort, value) });
        let sizes = |entry: &Option<Entry>| {
            entry.as_ref().map_or((0, 0), |entry| (entry.size_bytes(), entry.dirty_bytes()))
        };
        let added = sizes(&entry);
        let old = match (place, entry) {
            (Ok(place), Some(entry)) => Some(std::mem::replace(&mut bucket.entries[place], entry)),
            (Ok(place), None) => bucket.entries.remove(place),
            (Err(place), Some(entry)) => {
                // Most keys never get a second.
                bucket.entries.reserve_exact(usize::from(bucket.entries.is_empty()));
                bucket.entries.insert(place, entry);
                None
            }
            (Err(_), None) => None,
        };
        if is_stored && value.is_none() {
            self.table.delete(VirtualNode::of(key), &stored_key())?;
        }
        let removed = sizes(&old);
        bucket.bytes = bucket.bytes + added.0 - removed.0;
        self.bytes = self.bytes + added.0 - removed.0;
        self.dirty_bytes = self.dirty_bytes + added.1 - removed.1;
        if bucket.bytes > self.max_bucket_bytes || bucket.entries.len() > MAX_CACHED_ENTRIES {
            self.dirty_bytes -= bucket.write_back(key, &mut self.table)?;
            self.bytes -= std::mem::take(&mut bucket.bytes);
            (bucket.entries, bucket.is_large) = (VecDeque::new(), true);
        }
        Ok(())
    }

    /// Removes all of a key's entries.
    pub(crate) fn clear(&mut self, key: &[u8]) -> Result<()> {
        self.page(key, &[], usize::MAX)?.iter().try_for_each(|entry| self.remove(key, entry.sort()))
    }

    /// Reports its size to the memory budget, and evicts if that is spent. Call it after a chunk's work.
    pub(crate) fn account(&mut self) {
        // Others may hold the cache, so a sweep must be paid for by growth.
        if self.bytes > self.kept_bytes + self.kept_bytes / 4 && self.cache_memory.budget().cache_is_full() {
            self.evict();
        }
        self.cache_memory.resize(self.bytes);
        self.dirty_memory.resize(self.dirty_bytes);
        self.table.account();
    }

    /// Drops the clean buckets that were not used since the last time, and others until half is free.
    fn evict(&mut self) {
        let (before, goal) = (self.buckets.len(), self.bytes / 2);
        for spares_recent in [true, false] {
            self.buckets.retain(|key, bucket| {
                let is_spared =
                    if spares_recent { std::mem::take(&mut bucket.is_recent) } else { self.bytes <= goal };
                let stays = bucket.is_dirty || is_spared;
                self.bytes -= if stays { 0 } else { bucket.bytes + key.len() + KEY_OVERHEAD_BYTES };
                stays
            });
        }
        self.buckets.shrink_to(2 * self.buckets.len());
        self.all_in_memory &= self.buckets.len() == before;
        self.evictions.increment((before - self.buckets.len()) as u64);
        self.kept_bytes = self.bytes;
    }

    pub(crate) fn commit(&mut self, checkpoint: &mut Checkpoint) -> Result<()> {
        for key in std::mem::take(&mut self.dirty) {
            let Some(bucket) = self.buckets.get_mut(&key) else { continue };
            bucket.write_back(&key, &mut self.table)?;
            bucket.is_dirty = false;
            let mut is_empty = bucket.entries.is_empty();
            if bucket.is_large {
                scan_table(&self.table, &key, &[], |_| {
                    is_empty = false;
                    false
                })?;
            }
            if is_empty {
                self.buckets.remove(&key);
                self.bytes -= key.len() + KEY_OVERHEAD_BYTES;
            }
        }
        if std::mem::take(&mut self.dirty_bytes) > 0 {
            self.kept_bytes = 0;
        }
        self.account();
        self.table.commit(EventTime::START, checkpoint)
    }
}
