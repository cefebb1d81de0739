//! Items in the order of their times: rows that wait for the watermark, and timers.
//!
//! The earliest items are in memory, and the others only in the table. Taking an item costs no write,
//! since the watermark cleans the table by range. One that comes and goes within an epoch never reaches it.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::{Checkpoint, StateSpace, StateTable, TIME_BYTES, VirtualNode, decode_time, encode_time};
use crate::Result;
use crate::memory::{Pool, Reservation};
use crate::message::EventTime;

const ITEM_OVERHEAD_BYTES: usize = 64;
const WRITTEN_OVERHEAD_BYTES: usize = 48;
/// The part of the cache's share that one read of the table fills.
const CACHE_SHARE_PER_READ: usize = 32;

/// A time, a name that orders the items of one time, and a value.
#[derive(Debug)]
pub(crate) struct Item {
    bytes: Box<[u8]>,
    key_bytes: u32,
    vnode: VirtualNode,
}

impl Item {
    /// The end of input is past every item.
    pub(crate) fn new(vnode: VirtualNode, time: i64, name: &[&[u8]], value: &[&[u8]]) -> Self {
        let length = |parts: &[&[u8]]| parts.iter().map(|part| part.len()).sum::<usize>();
        let mut bytes = Vec::with_capacity(TIME_BYTES + length(name) + length(value));
        bytes.extend_from_slice(&encode_time(EventTime(time.min(i64::MAX - 1))));
        name.iter().chain(value).for_each(|part| bytes.extend_from_slice(part));
        Self { bytes: bytes.into(), key_bytes: (TIME_BYTES + length(name)) as u32, vnode }
    }

    fn key(&self) -> &[u8] {
        &self.bytes[..self.key_bytes as usize]
    }

    pub(crate) fn time(&self) -> i64 {
        decode_time(&self.bytes).unwrap_or(EventTime::START).0
    }

    pub(crate) fn name(&self) -> &[u8] {
        &self.key()[TIME_BYTES..]
    }

    pub(crate) fn value(&self) -> &[u8] {
        &self.bytes[self.key_bytes as usize..]
    }

    fn size_bytes(&self) -> usize {
        self.bytes.len() + ITEM_OVERHEAD_BYTES
    }
}

impl Borrow<[u8]> for Item {
    fn borrow(&self) -> &[u8] {
        self.key()
    }
}

impl Ord for Item {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(other.key())
    }
}

impl PartialOrd for Item {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Item {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Item {}

pub(crate) struct TimeQueue {
    table: StateTable,
    /// Items of this epoch, which the table lacks.
    fresh: BTreeSet<Item>,
    /// Every item of the table that is below the horizon and was not taken.
    stored: BTreeSet<Item>,
    /// The key from which items are only in the table, if any are.
    horizon: Option<Vec<u8>>,
    fresh_bytes: usize,
    stored_bytes: usize,
    cache_memory: Reservation,
    dirty_memory: Reservation,
}

impl TimeQueue {
    /// A queue of event times.
    pub(crate) fn open(space: &StateSpace<'_>, part: u8) -> Result<Self> {
        Ok(Self::over(space, space.cleaned_table(part)?))
    }

    /// A queue whose times no watermark orders, and so deletes each item that is taken.
    pub(crate) fn open_uncleaned(space: &StateSpace<'_>, part: u8) -> Result<Self> {
        Ok(Self::over(space, space.table(part)?))
    }

    fn over(space: &StateSpace<'_>, table: StateTable) -> Self {
        Self {
            horizon: (!table.is_known_empty()).then(|| encode_time(table.cleaned_watermark()).to_vec()),
            table,
            fresh: BTreeSet::new(),
            stored: BTreeSet::new(),
            fresh_bytes: 0,
            stored_bytes: 0,
            cache_memory: space.environment.reserve(Pool::Cache),
            dirty_memory: space.environment.reserve(Pool::Dirty),
        }
    }

    /// The watermark of its last commit.
    pub(crate) fn watermark(&self) -> EventTime {
        self.table.cleaned_watermark()
    }

    fn is_past_horizon(&self, item: &Item) -> bool {
        self.horizon.as_ref().is_some_and(|horizon| item.key() >= &horizon[..])
    }

    /// Adds an item whose time and name no other has.
    pub(crate) fn push(&mut self, item: Item) {
        let bytes = item.size_bytes();
        self.fresh_bytes += if self.fresh.insert(item) { bytes } else { 0 };
    }

    /// Adds a timer for `key`, unless it has one at that time.
    pub(crate) fn set_timer(&mut self, time: i64, key: &[u8]) -> Result<()> {
        let item = Item::new(VirtualNode::of(key), time, &[key], &[]);
        let mut exists = self.stored.contains(&item) || self.fresh.contains(&item);
        if !exists && self.is_past_horizon(&item) {
            self.table.get_many([(item.vnode, item.key())].into_iter(), |_, _| exists = true)?;
        }
        if !exists {
            self.push(item);
        }
        Ok(())
    }

    /// The time of the first item, if that is below `limit`.
    pub(crate) fn peek(&mut self, limit: i64) -> Result<Option<i64>> {
        let is_due = |horizon: &mut Vec<u8>| decode_time(horizon).is_none_or(|time| time.0 < limit);
        if self.stored.is_empty()
            && let Some(from) = self.horizon.take_if(is_due)
        {
            self.read(&from)?;
        }
        Ok(self
            .fresh
            .first()
            .into_iter()
            .chain(self.stored.first())
            .map(Item::time)
            .min()
            .filter(|&time| time < limit))
    }

    /// The least watermark that is above the first item. After a restart it is unknown until the table is read.
    pub(crate) fn next_due(&self) -> Option<EventTime> {
        let first = self.fresh.first().into_iter().chain(self.stored.first()).min()?;
        (!self.is_past_horizon(first)).then(|| EventTime(first.time().saturating_add(1)))
    }

    /// Takes the first item, if its time is below `limit`.
    pub(crate) fn pop(&mut self, limit: i64) -> Result<Option<Item>> {
        self.pop_if(limit, |_| true)
    }

    /// Takes the first item, if its time is below `limit` and it is `wanted`.
    pub(crate) fn pop_if(&mut self, limit: i64, wanted: impl FnOnce(&Item) -> bool) -> Result<Option<Item>> {
        if self.peek(limit)?.is_none() {
            return Ok(None);
        }
        let is_fresh =
            self.fresh.first().is_some_and(|fresh| self.stored.first().is_none_or(|stored| fresh < stored));
        let items = if is_fresh { &mut self.fresh } else { &mut self.stored };
        let Some(item) = items.first().is_some_and(wanted).then(|| items.pop_first()).flatten() else {
            return Ok(None);
        };
        *if is_fresh { &mut self.fresh_bytes } else { &mut self.stored_bytes } -= item.size_bytes();
        if !is_fresh && self.table.watermark_cache().is_none() {
            self.table.delete(item.vnode, item.key())?;
        }
        Ok(Some(item))
    }

    /// Takes up to `count` items whose times are below `limit`.
    pub(crate) fn pop_many(&mut self, limit: i64, count: usize) -> Result<Vec<Item>> {
        std::iter::from_fn(|| self.pop(limit).transpose()).take(count).collect()
    }

    /// Reads the lowest items from the key `from` on, across virtual nodes.
    fn read(&mut self, from: &[u8]) -> Result<()> {
        let Self { table, stored, horizon, stored_bytes, .. } = self;
        let max_bytes = self.cache_memory.budget().share_bytes() / CACHE_SHARE_PER_READ;
        for vnode in table.vnodes().iter() {
            table.scan(vnode, from, horizon.clone().as_deref(), |key, value| {
                if horizon.as_ref().is_some_and(|horizon| key >= &horizon[..]) {
                    return false;
                }
                let item = Item { bytes: [key, value].concat().into(), key_bytes: key.len() as u32, vnode };
                *stored_bytes += item.size_bytes();
                stored.insert(item);
                trim(stored, stored_bytes, horizon, max_bytes);
                true
            })?;
        }
        Ok(())
    }

    /// Reports its size to the memory budget.
    pub(crate) fn account(&mut self) {
        self.cache_memory.resize(self.stored_bytes);
        self.dirty_memory.resize(self.fresh_bytes + self.fresh.len() * WRITTEN_OVERHEAD_BYTES);
    }

    /// Ends the epoch. Every item below `watermark` must have been taken.
    pub(crate) fn commit(&mut self, watermark: EventTime, checkpoint: &mut Checkpoint) -> Result<()> {
        for item in std::mem::take(&mut self.fresh) {
            self.table.insert(item.vnode, item.key(), item.value())?;
            if !self.is_past_horizon(&item) {
                self.stored_bytes += item.size_bytes();
                self.stored.insert(item);
            }
        }
        self.fresh_bytes = 0;
        self.account();
        if self.cache_memory.budget().cache_is_full() {
            let max_bytes = self.cache_memory.budget().share_bytes() / CACHE_SHARE_PER_READ;
            trim(&mut self.stored, &mut self.stored_bytes, &mut self.horizon, max_bytes);
            self.account();
        }
        self.table.commit(watermark, checkpoint)
    }
}

/// Leaves the last items to the table, so that `max_bytes` or a few items stay.
fn trim(items: &mut BTreeSet<Item>, bytes: &mut usize, horizon: &mut Option<Vec<u8>>, max_bytes: usize) {
    while *bytes > max_bytes
        && items.len() > 4
        && let Some(last) = items.pop_last()
    {
        *bytes -= last.size_bytes();
        *horizon = Some(last.key().to_vec());
    }
}
