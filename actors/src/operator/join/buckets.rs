//! One side of an interval join: rows in buckets of time, each of which expires as a whole.
//!
//! A row's bucket is as wide as the least power of two that covers its life, from its time to its expiry.
//! So a probe meets a few buckets for each width in use, however lives vary. A stored key is (the bucket's
//! last millisecond, its width's exponent, the join key, the row's arrival), and the watermark cleans by range.
//! A stored value is whether the row has had a match, and then the row.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use hashbrown::HashTable;
use metrics::Counter;

use crate::Result;
use crate::memory::{Pool, Reservation};
use crate::message::EventTime;
use crate::metrics::{STATE_EVICTIONS, STATE_READS};
use crate::state::{
    Arrivals, Checkpoint, StateSpace, StateTable, TIME_BYTES, VirtualNode, cut_short, decode_time,
    encode_time, joined, prefix_end, same, successor,
};

const MIN_WIDTH_EXPONENT: u8 = 11;
const MAX_WIDTH_EXPONENT: u8 = 60;
const WRITTEN_OVERHEAD_BYTES: usize = 64;
const NONE: u32 = u32::MAX;

pub(super) type Arrival = [u8; Arrivals::BYTES];

/// A bucket's last millisecond, and the exponent of its width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BucketId(i64, u8);

impl BucketId {
    pub(super) const BYTES: usize = TIME_BYTES + 1;

    pub(super) fn of(time: i64, expiry: i64) -> Self {
        let life = expiry.saturating_sub(time).max(1) as u64;
        let exponent = (life.next_power_of_two().ilog2() as u8).clamp(MIN_WIDTH_EXPONENT, MAX_WIDTH_EXPONENT);
        Self(expiry | ((1 << exponent) - 1), exponent)
    }

    pub(super) fn read(key: &[u8]) -> Result<Self> {
        decode_time(key)
            .zip(key.get(TIME_BYTES))
            .map(|(last, &exponent)| Self(last.0, exponent))
            .ok_or_else(cut_short)
    }

    pub(super) fn key(self, rest: &[&[u8]]) -> Vec<u8> {
        [&encode_time(EventTime(self.0))[..], &[self.1], &rest.concat()].concat()
    }

    /// No row of the bucket has an earlier time.
    fn earliest(self) -> i64 {
        self.0.saturating_sub(2 << self.1)
    }
}

struct Row {
    /// Where its key, and after that its value, are in the bucket's bytes.
    start: usize,
    key_bytes: u32,
    value_bytes: u32,
    arrival: Arrival,
    /// The next row of its key.
    next: u32,
    has_match: bool,
}

/// Nothing is allocated for a row.
#[derive(Default)]
struct Bucket {
    bytes: Vec<u8>,
    rows: Vec<Row>,
    /// Each key's hash, first row and last row.
    index: HashTable<(u64, u32, u32)>,
    /// How many of `rows` the table has.
    written: usize,
    /// A bit for each virtual node in which the table has rows that are not in memory.
    spilled: [u64; VirtualNode::COUNT as usize / 64],
}

fn key_of<'a>(bytes: &'a [u8], row: &Row) -> &'a [u8] {
    &bytes[row.start..row.start + row.key_bytes as usize]
}

impl Bucket {
    fn value(&self, row: &Row) -> &[u8] {
        &self.bytes[row.start + row.key_bytes as usize..][..row.value_bytes as usize]
    }

    fn first_of(&self, hash: u64, key: &[u8]) -> u32 {
        let is_key = |&(other, first, _): &(u64, u32, u32)| {
            other == hash && same(key_of(&self.bytes, &self.rows[first as usize]), key)
        };
        self.index.find(hash, is_key).map_or(NONE, |&(_, first, _)| first)
    }

    /// Rows are in the order of their arrival.
    fn place_of(&self, arrival: &Arrival) -> Option<usize> {
        self.rows.binary_search_by(|row| row.arrival.cmp(arrival)).ok()
    }

    fn mark_spilled(&mut self, vnode: VirtualNode) {
        self.spilled[usize::from(vnode.0) / 64] |= 1 << (vnode.0 % 64);
    }

    fn is_spilled(&self, key: &[u8]) -> bool {
        let is_in = |vnode: VirtualNode| self.spilled[usize::from(vnode.0) / 64] >> (vnode.0 % 64) & 1 == 1;
        self.spilled != [0; 4] && is_in(VirtualNode::of(key))
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + self.bytes.capacity()
            + self.rows.capacity() * size_of::<Row>()
            + self.index.allocation_size()
    }

    fn dirty_bytes(&self) -> usize {
        self.rows.get(self.written).map_or(0, |first| self.bytes.len() - first.start)
            + (self.rows.len() - self.written) * WRITTEN_OVERHEAD_BYTES
    }
}

/// Names a row of a known key.
pub(super) type Place = (BucketId, Arrival);

pub(super) struct TimeBuckets {
    table: StateTable,
    buckets: BTreeMap<BucketId, Bucket>,
    widest: u8,
    hasher: foldhash::fast::RandomState,
    arrivals: Arrivals,
    cache_memory: Reservation,
    dirty_memory: Reservation,
    reads: Counter,
    evictions: Counter,
}

impl TimeBuckets {
    /// Finds the stored buckets with one seek for each bucket and virtual node.
    pub(super) fn open(space: &StateSpace<'_>, part: u8) -> Result<Self> {
        let (table, mut buckets) = (space.cleaned_table(part)?, BTreeMap::<_, Bucket>::new());
        for vnode in table.vnodes().iter().filter(|_| !table.is_known_empty()) {
            let mut from = Some(encode_time(EventTime::START).to_vec());
            while let Some(key) = from.take() {
                let mut next = None;
                table.scan(vnode, &key, None, |key, _| next.replace(BucketId::read(key)).is_some())?;
                if let Some(id) = next.transpose()? {
                    buckets.entry(id).or_default().mark_spilled(vnode);
                    from = prefix_end(&id.key(&[]));
                }
            }
        }
        Ok(Self {
            table,
            widest: buckets.keys().map(|id| id.1).max().unwrap_or(0),
            buckets,
            hasher: Default::default(),
            arrivals: space.arrivals(),
            cache_memory: space.environment.reserve(Pool::Cache),
            dirty_memory: space.environment.reserve(Pool::Dirty),
            reads: space.environment.metrics.counter(STATE_READS),
            evictions: space.environment.metrics.counter(STATE_EVICTIONS),
        })
    }

    pub(super) fn watermark(&self) -> EventTime {
        self.table.cleaned_watermark()
    }

    pub(super) fn insert(&mut self, id: BucketId, key: &[u8], value: &[u8], has_match: bool) -> Place {
        self.widest = self.widest.max(id.1);
        let (hash, arrival) = (self.hasher.hash_one(key), self.arrivals.next());
        let Bucket { bytes, rows, index, .. } = self.buckets.entry(id).or_default();
        let place = rows.len() as u32;
        match index.find_mut(hash, |&(other, first, _)| {
            other == hash && same(key_of(bytes, &rows[first as usize]), key)
        }) {
            Some((_, _, last)) => rows[std::mem::replace(last, place) as usize].next = place,
            None => drop(index.insert_unique(hash, (hash, place, place), |&(hash, ..)| hash)),
        }
        rows.push(Row {
            start: bytes.len(),
            key_bytes: key.len() as u32,
            value_bytes: value.len() as u32,
            arrival,
            next: NONE,
            has_match,
        });
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(value);
        (id, arrival)
    }

    /// Visits the rows of `key`, beyond the place `after`, that may match a row with this `time` and `expiry`,
    /// until `visit` returns false.
    pub(super) fn probe(
        &self,
        key: &[u8],
        (time, expiry): (i64, i64),
        after: Option<Place>,
        mut visit: impl FnMut(Place, &[u8]) -> bool,
    ) -> Result<()> {
        let (hash, last) = (self.hasher.hash_one(key), expiry.saturating_add(2 << self.widest));
        let buckets = self
            .buckets
            .range(after.map_or(BucketId(time, 0), |(id, _)| id)..)
            .take_while(|(id, _)| id.0 <= last);
        for (&id, bucket) in buckets.filter(|(id, _)| id.earliest() <= expiry) {
            let passed = after.filter(|&(known, _)| known == id).map(|(_, arrival)| arrival);
            let in_memory = passed.and_then(|arrival| bucket.place_of(&arrival));
            let mut wanted = true;
            if in_memory.is_none() && bucket.is_spilled(key) {
                self.reads.increment(1);
                let start = id.key(&[key]);
                let from =
                    passed.map_or_else(|| start.clone(), |arrival| successor(&id.key(&[key, &arrival])));
                // The table may also have rows that are still in memory.
                let to = bucket
                    .rows
                    .first()
                    .map(|first| id.key(&[key, &first.arrival]))
                    .or_else(|| prefix_end(&start));
                self.table.scan(VirtualNode::of(key), &from, to.as_deref(), |stored, value| {
                    wanted = stored
                        .last_chunk()
                        .zip(value.get(1..))
                        .is_none_or(|(&arrival, row)| visit((id, arrival), row));
                    wanted
                })?;
            }
            let mut next =
                in_memory.map_or_else(|| bucket.first_of(hash, key), |place| bucket.rows[place].next);
            while wanted && let Some(row) = bucket.rows.get(next as usize) {
                wanted = visit((id, row.arrival), bucket.value(row));
                next = row.next;
            }
            if !wanted {
                break;
            }
        }
        Ok(())
    }

    /// Whether a row has had a match, and the row.
    pub(super) fn get(&self, key: &[u8], (id, arrival): Place) -> Result<(bool, Vec<u8>)> {
        if let Some(bucket) = self.buckets.get(&id)
            && let Some(row) = self.row_in(bucket, key, &arrival)
        {
            return Ok((bucket.rows[row].has_match, bucket.value(&bucket.rows[row]).to_vec()));
        }
        let (stored_key, mut found) = (id.key(&[key, &arrival]), None);
        self.table.get_many([(VirtualNode::of(key), &stored_key[..])].into_iter(), |_, value| {
            found = value.split_first().map(|(&has_match, row)| (has_match == 1, row.to_vec()));
        })?;
        found.ok_or_else(cut_short)
    }

    fn row_in(&self, bucket: &Bucket, key: &[u8], arrival: &Arrival) -> Option<usize> {
        bucket.place_of(arrival).filter(|&row| key_of(&bucket.bytes, &bucket.rows[row]) == key)
    }

    /// Notes that a row has a match, and tells whether that is its first.
    pub(super) fn mark_matched(&mut self, key: &[u8], (id, arrival): Place) -> Result<bool> {
        let in_memory =
            self.buckets.get_mut(&id).and_then(|bucket| Some((bucket.place_of(&arrival)?, bucket)));
        let row = match in_memory {
            Some((row, bucket)) => match std::mem::replace(&mut bucket.rows[row].has_match, true) {
                true => return Ok(false),
                false if row >= bucket.written => return Ok(true),
                false => bucket.value(&bucket.rows[row]).to_vec(),
            },
            None => match self.get(key, (id, arrival))? {
                (true, _) => return Ok(false),
                (false, row) => row,
            },
        };
        self.table.update(VirtualNode::of(key), &id.key(&[key, &arrival]), &[&[1], &row[..]].concat())?;
        Ok(true)
    }

    /// Forgets the buckets that end before `watermark`, and reports its size to the memory budget.
    pub(super) fn expire(&mut self, watermark: EventTime) {
        while self.buckets.first_key_value().is_some_and(|(id, _)| id.0 < watermark.0) {
            self.buckets.pop_first();
        }
        self.cache_memory.resize(self.buckets.values().map(Bucket::size_bytes).sum());
        self.dirty_memory.resize(self.buckets.values().map(Bucket::dirty_bytes).sum());
        self.table.account();
    }

    pub(super) fn commit(&mut self, watermark: EventTime, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expire(watermark);
        for (id, bucket) in &mut self.buckets {
            let (mut stored_key, mut value) = (id.key(&[]), Vec::new());
            for row in &bucket.rows[bucket.written..] {
                let key = key_of(&bucket.bytes, row);
                stored_key.truncate(BucketId::BYTES);
                stored_key.extend_from_slice(key);
                stored_key.extend_from_slice(&row.arrival);
                let value = joined(&mut value, &[&[u8::from(row.has_match)], bucket.value(row)]);
                self.table.insert(VirtualNode::of(key), &stored_key, value)?;
            }
            bucket.written = bucket.rows.len();
        }
        // The latest buckets are the last that probes need.
        let mut bytes: usize = self.buckets.values().map(Bucket::size_bytes).sum();
        for bucket in self.buckets.values_mut().rev().filter(|bucket| !bucket.rows.is_empty()) {
            if !self.cache_memory.budget().cache_is_full() {
                break;
            }
            let evicted = std::mem::replace(bucket, Bucket { spilled: bucket.spilled, ..Bucket::default() });
            evicted
                .rows
                .iter()
                .for_each(|row| bucket.mark_spilled(VirtualNode::of(key_of(&evicted.bytes, row))));
            self.evictions.increment(evicted.rows.len() as u64);
            bytes -= evicted.size_bytes() - bucket.size_bytes();
            self.cache_memory.resize(bytes);
        }
        self.dirty_memory.resize(0);
        self.table.commit(watermark, checkpoint)
    }
}
