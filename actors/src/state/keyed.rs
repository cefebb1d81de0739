//! Sorted entries under each key: the state of joins, ranks and the like.
//!
//! A key's entries are cached together, and written once per epoch. While they are small they are *packed*:
//! the key's one stored row holds each sort key and value, as pieces. Else they are *spread*: that row is empty,
//! and each entry is a row under the key, `01` and its sort key. A key with too many is not cached:
//! its reads and writes go to the table, so no key has to fit in memory.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::BinaryArray;
use metrics::Counter;

use super::hot::{Held, HotKeys};
use super::run::ROW_BYTES;
use super::{Checkpoint, Keys, Slot, StateSpace, StateTable, VirtualNode, joined, put_piece, take_piece};
use crate::Result;
use crate::memory::{Pool, Reservation};
use crate::message::EventTime;
use crate::metrics::STATE_READS;

/// What an entry costs in memory beyond its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 56;
/// Any change to packed entries writes them all, which up to this size in memory costs less than a row for each.
const MAX_PACKED_BYTES: usize = 4096;
/// One key's entries are cached up to this part of the cache's share.
const CACHE_SHARE_PER_KEY: usize = 16;
/// An insert moves up to half of these.
const MAX_CACHED_ENTRIES: usize = 16_384;
const SPREAD: u8 = 1;

/// How an entry relates to its own stored row. A packed one has none, so it is new.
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
        Self::of(&[sort, value].concat(), sort.len(), Status::Stored)
    }

    fn of(bytes: &[u8], sort_bytes: usize, status: Status) -> Self {
        Self { bytes: bytes.into(), sort_bytes: sort_bytes as u32, status }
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
}

/// How a key's entries are in the table.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Form {
    #[default]
    Absent,
    Packed,
    Spread,
    /// Spread, and not cached.
    Large,
}

#[derive(Default)]
struct Bucket {
    entries: VecDeque<Entry>,
    bytes: u32,
    /// How many bytes the commit will write for it.
    dirty_bytes: u32,
    form: Form,
}

impl Held for Bucket {
    fn heap_bytes(&self) -> usize {
        self.bytes as usize
    }

    fn is_nothing(&self) -> bool {
        self.form == Form::Absent && self.entries.is_empty()
    }
}

impl Bucket {
    fn find(&self, sort: &[u8]) -> Result<usize, usize> {
        match self.entries.back() {
            Some(last) if last.sort() < sort => Err(self.entries.len()),
            _ => self.entries.binary_search_by(|entry| entry.sort().cmp(sort)),
        }
    }

    fn push(&mut self, entry: Entry) {
        self.bytes += entry.size_bytes() as u32;
        self.entries.push_back(entry);
    }

    fn unpack(mut packed: &[u8], scratch: &mut Vec<u8>) -> Result<Self> {
        let mut bucket =
            Self { form: if packed.is_empty() { Form::Spread } else { Form::Packed }, ..Self::default() };
        while !packed.is_empty() {
            let (sort, value) = (take_piece(&mut packed)?, take_piece(&mut packed)?);
            bucket.push(Entry::of(joined(scratch, &[sort, value]), sort.len(), Status::New));
        }
        bucket.entries.shrink_to_fit();
        Ok(bucket)
    }

    fn spread(&mut self, key: &[u8], table: &mut StateTable, scratch: &mut Vec<u8>) -> Result<()> {
        let vnode = VirtualNode::of(key);
        if std::mem::replace(&mut self.form, Form::Spread) != Form::Spread {
            table.update(vnode, key, &[])?;
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.status != Status::Stored) {
            table.update(vnode, joined(scratch, &[key, &[SPREAD], entry.sort()]), entry.value())?;
            entry.status = Status::Stored;
        }
        Ok(())
    }

    fn write_back(&mut self, key: &[u8], table: &mut StateTable, scratch: &mut Vec<u8>) -> Result<()> {
        self.dirty_bytes = 0;
        if self.form == Form::Large || self.is_nothing() {
            return Ok(());
        } else if self.entries.is_empty() {
            *self = Self::default();
            return table.delete(VirtualNode::of(key), key);
        } else if self.form == Form::Spread || self.heap_bytes() > MAX_PACKED_BYTES {
            return self.spread(key, table, scratch);
        }
        scratch.clear();
        for entry in &self.entries {
            put_piece(scratch, entry.sort());
            put_piece(scratch, entry.value());
        }
        self.form = Form::Packed;
        table.update(VirtualNode::of(key), key, scratch)
    }
}

/// Visits spread entries in the table.
fn scan_table(
    table: &StateTable,
    key: &[u8],
    from: &[u8],
    mut visit: impl FnMut(Entry) -> bool,
) -> Result<()> {
    let (from, to) = ([key, &[SPREAD], from].concat(), [key, &[SPREAD + 1]].concat());
    table.scan(VirtualNode::of(key), &from, Some(&to), |stored, value| {
        visit(Entry::new(&stored[to.len()..], value))
    })
}

pub(crate) struct KeyedRows {
    table: StateTable,
    buckets: HotKeys<Bucket>,
    max_bucket_bytes: usize,
    scratch: Vec<u8>,
    dirty_bytes: usize,
    dirty_memory: Reservation,
    reads: Counter,
}

impl KeyedRows {
    /// No key may be the start of another, which holds for encoded rows of one type.
    pub(crate) fn open(space: &StateSpace<'_>, part: u8) -> Result<Self> {
        let (table, environment) = (space.table(part)?, space.environment);
        Ok(Self {
            buckets: HotKeys::over(&table, environment),
            table,
            max_bucket_bytes: (environment.memory.share_bytes() / CACHE_SHARE_PER_KEY)
                .clamp(4 * ENTRY_OVERHEAD_BYTES, 1 << 30),
            scratch: Vec::new(),
            dirty_bytes: 0,
            dirty_memory: environment.reserve(Pool::Dirty),
            reads: environment.metrics.counter(STATE_READS),
        })
    }

    /// Reads those of a chunk's `keys` that are packed and not in memory, in one batch.
    pub(crate) fn prefetch(&mut self, keys: &BinaryArray) -> Result<()> {
        if self.buckets.holds_all() && !self.buckets.are_many() {
            return Ok(());
        }
        let (keys, mut misses) = (Vec::from_iter(keys.iter().flatten()), Keys::default());
        let slots = self.buckets.find_all(&keys);
        self.warm(slots.iter().flatten());
        for (key, slot) in keys.into_iter().zip(slots) {
            if slot.is_none() && self.buckets.may_be_stored(key) {
                misses.intern(key);
            }
        }
        let keys = || (0..misses.len() as Slot).map(|slot| misses.key(slot));
        let mut buckets = Vec::from_iter(keys().map(|_| Ok(Bucket::default())));
        self.table.get_many(keys().map(|key| (VirtualNode::of(key), key)), |place, packed| {
            buckets[place] = Bucket::unpack(packed, &mut self.scratch);
        })?;
        for (key, bucket) in keys().zip(buckets) {
            if let bucket @ Bucket { form: Form::Absent | Form::Packed, .. } = bucket? {
                self.buckets.add(key, bucket);
            }
        }
        Ok(())
    }

    /// An operator starts at a key's last entry. Here the processor waits for many of them at once.
    fn warm<'s>(&self, slots: impl Iterator<Item = &'s Slot>) {
        let lasts = slots.filter_map(|&slot| self.buckets.get(slot).entries.back());
        std::hint::black_box(lasts.fold(0, |all, last| all ^ last.bytes.first().unwrap_or(&0)));
    }

    /// Brings `keys` into memory, and gives the slot of each. A slot lasts until [`Self::account`].
    pub(crate) fn slots(&mut self, keys: &BinaryArray) -> Result<Vec<Slot>> {
        let (slots, added) = self.buckets.add_all(keys.iter().flatten());
        let misses = Vec::from_iter(added.filter(|&slot| self.buckets.may_be_stored(self.buckets.key(slot))));
        let keys = misses.iter().map(|&slot| self.buckets.key(slot)).map(|key| (VirtualNode::of(key), key));
        let mut found = Vec::new();
        self.table.get_many(keys, |miss, packed| {
            found.push((misses[miss], Bucket::unpack(packed, &mut self.scratch)));
        })?;
        for (slot, bucket) in found {
            let bucket = self.with_spread(self.buckets.key(slot), bucket?)?;
            self.buckets.heap_bytes += bucket.heap_bytes();
            *self.buckets.get_mut(slot).1 = bucket;
        }
        self.warm(slots.iter());
        Ok(slots)
    }

    /// Spares the next calls with the key of `slot` their search.
    #[inline]
    pub(crate) fn point_at(&mut self, slot: Slot) {
        self.buckets.point_at(slot);
    }

    /// Points at a key that is about to change, and tells whether that is its first change in this epoch.
    #[inline]
    pub(crate) fn will_change(&mut self, slot: Slot) -> bool {
        let changed = self.buckets.dirty().len();
        self.buckets.change(slot);
        self.point_at(slot);
        self.buckets.dirty().len() > changed
    }

    /// Points at the key that changed after `others` did in this epoch.
    pub(crate) fn changed(&mut self, others: usize) -> &[u8] {
        let slot = self.buckets.dirty()[others];
        self.point_at(slot);
        self.buckets.key(slot)
    }

    fn load(&mut self, key: &[u8]) -> Result<Slot> {
        let mut bucket = Ok(Bucket::default());
        self.table.get_many([(VirtualNode::of(key), key)].into_iter(), |_, packed| {
            bucket = Bucket::unpack(packed, &mut self.scratch);
        })?;
        let bucket = self.with_spread(key, bucket?)?;
        Ok(self.buckets.add(key, bucket))
    }

    /// Adds its entries to a bucket that is spread, unless they are too many.
    fn with_spread(&self, key: &[u8], mut bucket: Bucket) -> Result<Bucket> {
        if bucket.form == Form::Spread {
            self.reads.increment(1);
            scan_table(&self.table, key, &[], |entry| {
                let fits = bucket.heap_bytes() + entry.size_bytes() <= self.max_bucket_bytes
                    && bucket.entries.len() < MAX_CACHED_ENTRIES;
                match fits {
                    true => bucket.push(entry),
                    false => bucket = Bucket { form: Form::Large, ..Bucket::default() },
                }
                fits
            })?;
        }
        Ok(bucket)
    }

    /// The slot of a key, unless it is known to have no entry.
    #[inline]
    fn locate(&mut self, key: &[u8]) -> Result<Option<Slot>> {
        match self.buckets.find(key) {
            None if self.buckets.may_be_stored(key) => self.load(key).map(Some),
            found => Ok(found),
        }
    }

    /// Hands `read` the key's entries, or `None` if they are only in the table.
    #[inline]
    fn read<T>(
        &mut self,
        key: &[u8],
        read: impl FnOnce(Option<&Bucket>, &StateTable) -> Result<T>,
    ) -> Result<T> {
        let nothing = Bucket::default();
        let bucket = self.locate(key)?.map_or(&nothing, |slot| self.buckets.get(slot));
        read((bucket.form != Form::Large).then_some(bucket), &self.table)
    }

    pub(crate) fn get(&mut self, key: &[u8], sort: &[u8]) -> Result<Option<Entry>> {
        self.read(key, |bucket, table| {
            let Some(bucket) = bucket else {
                let (stored_key, mut found) = ([key, &[SPREAD], sort].concat(), None);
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

    /// What `read` makes of the entry that has `place` others before it.
    #[inline]
    pub(crate) fn at<T>(
        &mut self,
        key: &[u8],
        place: usize,
        read: impl FnOnce(&Entry) -> T,
    ) -> Result<Option<T>> {
        self.read(key, |bucket, table| {
            let Some(bucket) = bucket else {
                let (mut passed, mut found) = (0, None);
                scan_table(table, key, &[], |entry| {
                    found = (passed == place).then_some(entry);
                    passed += 1;
                    found.is_none()
                })?;
                return Ok(found.as_ref().map(read));
            };
            Ok(bucket.entries.get(place).map(read))
        })
    }

    /// The entry that has `place` others before it.
    pub(crate) fn nth(&mut self, key: &[u8], place: usize) -> Result<Option<Entry>> {
        self.at(key, place, Entry::clone)
    }

    pub(crate) fn put(&mut self, key: &[u8], sort: &[u8], value: &[u8]) -> Result<()> {
        self.put_parts(key, &[sort, value], sort.len())
    }

    /// Puts the entry that `parts` make up, of which the first `sort_bytes` are its sort key.
    pub(crate) fn put_parts(&mut self, key: &[u8], parts: &[&[u8]], sort_bytes: usize) -> Result<()> {
        let entry = Entry::of(joined(&mut self.scratch, parts), sort_bytes, Status::New);
        let slot = self.locate(key)?.unwrap_or_else(|| self.buckets.add(key, Bucket::default()));
        let (bucket, size) = (self.buckets.change(slot), entry.size_bytes());
        if bucket.form == Form::Large {
            let stored_key = joined(&mut self.scratch, &[key, &[SPREAD], entry.sort()]);
            return self.table.update(VirtualNode::of(key), stored_key, entry.value());
        }
        let freed = match bucket.find(entry.sort()) {
            Ok(place) => {
                let old = &mut bucket.entries[place];
                let status = if old.status == Status::New { Status::New } else { Status::Changed };
                std::mem::replace(old, Entry { status, ..entry }).size_bytes()
            }
            Err(place) => {
                // Most keys never get a second.
                bucket.entries.reserve_exact(usize::from(bucket.entries.is_empty()));
                bucket.entries.insert(place, entry);
                0
            }
        };
        self.resized(slot, size, freed)
    }

    pub(crate) fn remove(&mut self, key: &[u8], sort: &[u8]) -> Result<()> {
        let Some(slot) = self.locate(key)? else { return Ok(()) };
        let bucket = self.buckets.change(slot);
        let old = bucket.find(sort).ok().and_then(|place| bucket.entries.remove(place));
        if bucket.form == Form::Large || old.as_ref().is_some_and(|old| old.status != Status::New) {
            self.table.delete(VirtualNode::of(key), joined(&mut self.scratch, &[key, &[SPREAD], sort]))?;
        }
        self.resized(slot, 0, old.map_or(0, |old| old.size_bytes()))
    }

    /// Accounts for a change to a bucket, and leaves one that has grown too large to the table.
    fn resized(&mut self, slot: Slot, added: usize, freed: usize) -> Result<()> {
        let (key, bucket) = self.buckets.get_mut(slot);
        let (before, mut bytes) = (bucket.heap_bytes(), bucket.heap_bytes() + added - freed);
        let mut dirty_bytes = match bucket.form {
            Form::Absent | Form::Packed => bytes,
            Form::Spread | Form::Large => bytes.min(bucket.dirty_bytes as usize + added),
        } + key.len()
            + ROW_BYTES;
        if bytes > self.max_bucket_bytes || bucket.entries.len() > MAX_CACHED_ENTRIES {
            bucket.spread(key, &mut self.table, &mut self.scratch)?;
            (bucket.entries, bucket.form, bytes, dirty_bytes) = (VecDeque::new(), Form::Large, 0, 0);
        }
        self.dirty_bytes = self.dirty_bytes + dirty_bytes - bucket.dirty_bytes as usize;
        (bucket.bytes, bucket.dirty_bytes) = (bytes as u32, dirty_bytes as u32);
        self.buckets.heap_bytes = self.buckets.heap_bytes + bytes - before;
        Ok(())
    }

    /// Removes all of a key's entries.
    pub(crate) fn clear(&mut self, key: &[u8]) -> Result<()> {
        self.page(key, &[], usize::MAX)?.iter().try_for_each(|entry| self.remove(key, entry.sort()))
    }

    /// Reports its size to the memory budget, and evicts if that is spent. Call it after a chunk's work.
    pub(crate) fn account(&mut self) {
        self.buckets.account();
        self.dirty_memory.resize(self.dirty_bytes);
        self.table.account();
    }

    pub(crate) fn commit(&mut self, checkpoint: &mut Checkpoint) -> Result<()> {
        let dirty = self.buckets.dirty().to_vec();
        // The reads come first, because a read has to sort the writes before it.
        for &slot in &dirty {
            let (key, bucket) = self.buckets.get_mut(slot);
            if bucket.form == Form::Large {
                bucket.form = Form::Spread;
                scan_table(&self.table, key, &[], |_| {
                    bucket.form = Form::Large;
                    false
                })?;
            }
        }
        for slot in dirty {
            let (key, bucket) = self.buckets.get_mut(slot);
            bucket.write_back(key, &mut self.table, &mut self.scratch)?;
        }
        self.buckets.clean();
        self.dirty_bytes = 0;
        self.account();
        self.table.commit(EventTime::START, checkpoint)
    }
}
