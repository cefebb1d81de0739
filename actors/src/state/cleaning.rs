//! Watermark cleaning: at each commit, delete the rows that are strictly below the watermark,
//! unless the watermark cache proves that there are none, and then refresh that cache.
//!
//! Range tombstones are costly in RocksDB, so they are written only for virtual nodes that have
//! sealed rows in the range, and start at the lowest such row. Successive ones never overlap.

use metrics::Counter;

use super::key::PREFIX_BYTES;
use super::run::Run;
use super::table::Layers;
use super::{
    CachedKey, Checkpoint, Environment, StateCache, StateCacheFiller, StateTableId, StateTableWatermarkCache,
    VirtualNode, VirtualNodes, Write, decode_time, encode_time, record,
};
use crate::memory::{Pool, Reservation};
use crate::message::EventTime;
use crate::metrics::{
    CACHE_REFRESHES, POINT_TOMBSTONES, RANGE_DELETES, RANGE_DELETES_SKIPPED, RANGE_TOMBSTONES,
};
use crate::{Error, Result};

/// The key of the record that holds a table's cleaned watermark.
const CLEANED: &[u8] = b"cleaned";

/// How a table is cleaned.
#[derive(Debug, Clone, Copy)]
pub struct Cleaning {
    /// How many keys the watermark cache holds.
    pub cache_capacity: usize,
    /// Without the cache, every commit deletes by range. Only `benches/cleaning.rs` does so.
    pub uses_cache: bool,
    /// Delete key by key when the cache holds all that expire. `benches/cleaning.rs` compares both ways.
    pub point_deletes: bool,
}

impl Default for Cleaning {
    fn default() -> Self {
        Self {
            cache_capacity: StateTableWatermarkCache::DEFAULT_CAPACITY,
            uses_cache: true,
            point_deletes: true,
        }
    }
}

pub(super) struct Cleaner {
    vnodes: VirtualNodes,
    cache: StateTableWatermarkCache,
    cache_memory: Reservation,
    cleaning: Cleaning,
    audits: bool,
    /// Aligned on a barrier, all actors of a table have one watermark, so one of them stores it.
    stores_watermark: bool,
    cleaned: EventTime,
    /// By virtual node, a time at or below that of every sealed or stored row; `END` if there is none.
    floors: Vec<EventTime>,
    range_deletes: Counter,
    skipped: Counter,
    range_tombstones: Counter,
    point_tombstones: Counter,
    refreshes: Counter,
}

impl Cleaner {
    pub(super) fn open(
        environment: &Environment,
        id: StateTableId,
        vnodes: VirtualNodes,
        cleaning: Cleaning,
        is_empty: bool,
    ) -> Result<Self> {
        let cleaned = record::get(&environment.store, id, CLEANED)?.unwrap_or(EventTime::START);
        let (cache, floor) = match is_empty {
            true => {
                (StateTableWatermarkCache::new_with_row_count(cleaning.cache_capacity, 0), EventTime::END)
            }
            false => (StateTableWatermarkCache::new(cleaning.cache_capacity), cleaned),
        };
        let counter = |metric| environment.metrics.counter(metric);
        Ok(Self {
            stores_watermark: environment.share.is_some() || vnodes.contains(VirtualNode(0)),
            vnodes,
            cache,
            cache_memory: environment.reserve(Pool::Cache),
            cleaning,
            audits: environment.audits,
            cleaned,
            floors: vec![floor; usize::from(VirtualNode::COUNT)],
            range_deletes: counter(RANGE_DELETES),
            skipped: counter(RANGE_DELETES_SKIPPED),
            range_tombstones: counter(RANGE_TOMBSTONES),
            point_tombstones: counter(POINT_TOMBSTONES),
            refreshes: counter(CACHE_REFRESHES),
        })
    }

    pub(super) fn cleaned(&self) -> EventTime {
        self.cleaned
    }

    pub(super) fn cache(&self) -> &StateTableWatermarkCache {
        &self.cache
    }

    pub(super) fn inserted(&mut self, vnode: VirtualNode, key: &[u8]) {
        self.cache.insert(CachedKey::new(vnode, key), ());
    }

    pub(super) fn deleted(&mut self, vnode: VirtualNode, key: &[u8]) {
        self.cache.delete(&CachedKey::new(vnode, key));
    }

    /// If the flow is audited, fails unless a synced cache holds just the lowest keys of the table, and knows its size or nothing.
    pub(super) fn audit(&self, layers: &Layers) -> Result<()> {
        if !self.audits || !self.cache.is_synced() {
            return Ok(());
        }
        let mut keys = Vec::<Box<[u8]>>::new();
        layers.scan(layers.id.range(self.vnodes.0.clone()), |key, _| {
            keys.extend(decode_time(key).filter(|time| *time >= self.cleaned).map(|_| key.into()));
            true
        })?;
        keys.sort();
        let are_lowest =
            self.cache.keys().map(|key| &key.primary_key).eq(keys.iter().take(self.cache.len().max(1)));
        if are_lowest && self.cache.table_row_count().is_none_or(|count| count == keys.len()) {
            return Ok(());
        }
        Err(Error::Internal(format!(
            "the watermark cache {:?} does not match its table, {keys:?}",
            self.cache
        )))
    }

    pub(super) fn commit(
        &mut self,
        layers: &mut Layers,
        mut rows: Run,
        watermark: EventTime,
        memory: Reservation,
        checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        let advanced = watermark > self.cleaned;
        let cleans = advanced && self.cache.may_hold_rows_below(watermark);
        if cleans {
            self.delete_below(layers, watermark, checkpoint);
        } else if advanced {
            self.skipped.increment(1);
        }
        if advanced {
            self.cleaned = watermark;
            if self.stores_watermark {
                checkpoint.put_record(layers.id, CLEANED, &watermark)?;
            }
        }
        self.drop_expired_and_lower_floors(&mut rows, checkpoint);
        layers.seal(rows, memory, checkpoint);
        if !self.cleaning.uses_cache {
            self.cache.clear();
            self.floors.iter_mut().for_each(|floor| *floor = self.cleaned.max(*floor));
        } else if cleans || !self.cache.is_synced() {
            self.refresh(layers)?;
        }
        self.cache_memory.resize(self.cache.heap_size());
        self.audit(layers)
    }

    fn delete_below(&mut self, layers: &Layers, watermark: EventTime, checkpoint: &mut Checkpoint) {
        self.range_deletes.increment(1);
        let floor = |vnode: VirtualNode| self.floors[usize::from(vnode.0)];
        let before = checkpoint.writes.len();
        let counter = match self.cache.all_keys_below(watermark).filter(|_| self.cleaning.point_deletes) {
            Some(keys) => {
                let sealed = keys.filter(|key| key.time().is_some_and(|time| time >= floor(key.vnode)));
                checkpoint
                    .writes
                    .extend(sealed.map(|key| Write::Delete(layers.id.key(key.vnode, &key.primary_key))));
                &self.point_tombstones
            }
            None => {
                let key = |vnode, time| layers.id.key(vnode, &encode_time(time));
                let sealed = self.vnodes.iter().filter(|&vnode| floor(vnode) < watermark);
                checkpoint.writes.extend(
                    sealed.map(|vnode| Write::DeleteRange(key(vnode, floor(vnode))..key(vnode, watermark))),
                );
                &self.range_tombstones
            }
        };
        counter.increment((checkpoint.writes.len() - before) as u64);
    }

    /// Keeps rows that expired within their epoch off the disk, and notes where the others go.
    fn drop_expired_and_lower_floors(&mut self, rows: &mut Run, checkpoint: &mut Checkpoint) {
        rows.retain(|(key, value)| {
            let Some(time) = decode_time(&key[PREFIX_BYTES..]) else { return true };
            let floor = &mut self.floors
                [usize::from(u16::from_be_bytes([key[PREFIX_BYTES - 2], key[PREFIX_BYTES - 1]]))];
            if time >= self.cleaned {
                *floor = time.min(*floor);
            } else if value.is_none() && time >= *floor {
                // The cache has forgotten a deleted key, so no other delete need cover its stored row.
                checkpoint.writes.push(Write::Delete(key.to_vec()));
            }
            time >= self.cleaned
        });
    }

    /// Fills the cache with the lowest keys from the cleaned watermark up, across virtual nodes.
    fn refresh(&mut self, layers: &Layers) -> Result<()> {
        self.refreshes.increment(1);
        let capacity = self.cache.capacity();
        let mut filler = self.cache.begin_syncing();
        let mut seen = 0;
        for vnode in self.vnodes.iter() {
            let floor = &mut self.floors[usize::from(vnode.0)];
            let from = self.cleaned.max(std::mem::replace(floor, EventTime::END));
            if from == EventTime::END {
                continue;
            }
            let range =
                layers.id.key(vnode, &encode_time(from))..layers.id.key(VirtualNode(vnode.0 + 1), &[]);
            layers.scan(range, |key, _| {
                *floor = decode_time(key).unwrap_or(from).min(*floor);
                seen += 1;
                filler.offer(CachedKey::new(vnode, key), ())
            })?;
        }
        filler.finish();
        if seen <= capacity {
            self.cache.set_table_row_count(seen);
        }
        Ok(())
    }
}
