//! A state table: one actor's rows of one table, as a write-back cache over the store.
//!
//! Every read merges the dirty rows of this epoch, sealed epochs that await their commit, and the
//! store, and hides what is below the cleaned watermark. [`StateTable::commit`] seals the epoch.

use std::cell::{Ref, RefCell};
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use metrics::Counter;

use super::cleaning::{Cleaner, Cleaning};
use super::key::PREFIX_BYTES;
use super::rows::{Dirty, Overlay, SealedRows};
use super::run::Run;
use super::{
    Checkpoint, Environment, Family, KeyRange, StateTableId, StateTableWatermarkCache, Store, VirtualNode,
    VirtualNodes, decode_time, encode_time, record,
};
use crate::Result;
use crate::memory::{Pool, Reservation};
use crate::message::EventTime;
use crate::metrics::STATE_READS;

/// The rows of a table in its three layers.
pub(super) struct Layers {
    pub(super) id: StateTableId,
    store: Arc<Store>,
    dirty: RefCell<Dirty>,
    /// Oldest first.
    sealed: VecDeque<Weak<SealedRows>>,
    /// False while the store is known to hold no row of these virtual nodes.
    may_be_stored: bool,
}

impl Layers {
    /// The sealed epochs that may not be on disk, newest first. Epochs commit in order,
    /// so once one is gone, the older ones must not shadow the store either.
    fn uncommitted(&self) -> Vec<Arc<SealedRows>> {
        self.sealed.iter().rev().map_while(Weak::upgrade).collect()
    }

    fn readable(&self) -> Ref<'_, Dirty> {
        if !self.dirty.borrow().unread.is_empty() {
            self.dirty.borrow_mut().make_readable();
        }
        self.dirty.borrow()
    }

    /// Visits the live rows of `range` as (primary key, value) until `visit` returns false.
    pub(super) fn scan(&self, range: KeyRange, mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let (dirty, sealed) = (self.readable(), self.uncommitted());
        let mut overlay = Overlay::new(&dirty.tree, sealed.iter().map(|sealed| &sealed.rows), &range);
        let mut offer = |key: &[u8], value: Option<&[u8]>| -> Result<bool> {
            Ok(match value {
                Some(value) => visit(&key[PREFIX_BYTES..], record::unwrap(value)?),
                None => true,
            })
        };
        let mut wanted = true;
        if self.may_be_stored {
            self.store.scan(Family::State, range.clone(), |stored_key, stored_value| {
                let mut shadowed = false;
                while wanted && let Some((key, value)) = overlay.next_up_to(stored_key) {
                    shadowed = key == stored_key;
                    wanted = offer(key, value)?;
                }
                if wanted && !shadowed {
                    wanted = offer(stored_key, Some(stored_value))?;
                }
                Ok(wanted)
            })?;
        }
        while wanted && let Some((key, value)) = overlay.next_up_to(&range.end) {
            wanted = offer(key, value)?;
        }
        Ok(())
    }

    /// Hands the epoch's sorted `rows` to `checkpoint`, and keeps them readable until they are on disk.
    pub(super) fn seal(&mut self, rows: Run, memory: Reservation, checkpoint: &mut Checkpoint) {
        self.sealed.retain(|sealed| sealed.strong_count() > 0);
        if !rows.is_empty() {
            let sealed = Arc::new(SealedRows { rows, _memory: memory });
            self.sealed.push_back(Arc::downgrade(&sealed));
            self.may_be_stored = true;
            checkpoint.sealed.push(sealed);
        }
    }
}

/// One actor's part of a state table. Keys are order-preserving primary keys, without their virtual node.
pub struct StateTable {
    layers: Layers,
    vnodes: VirtualNodes,
    cleaner: Option<Cleaner>,
    dirty_memory: Reservation,
    reads: Counter,
}

impl StateTable {
    /// Opens the committed rows of `vnodes`. With `cleaning`, the first column of every key is
    /// the row's expiry, and rows below the watermark are removed at commit.
    pub fn open(
        environment: &Environment,
        id: StateTableId,
        vnodes: VirtualNodes,
        cleaning: Option<Cleaning>,
    ) -> Result<Self> {
        let store = Arc::clone(&environment.store);
        let mut may_be_stored = false;
        store.scan(Family::State, id.range(vnodes.0.clone()), |_, _| {
            may_be_stored = true;
            Ok(false)
        })?;
        let cleaner = cleaning
            .map(|cleaning| Cleaner::open(environment, id, vnodes.clone(), cleaning, !may_be_stored))
            .transpose()?;
        Ok(Self {
            layers: Layers { id, store, dirty: RefCell::default(), sealed: VecDeque::new(), may_be_stored },
            vnodes,
            cleaner,
            dirty_memory: environment.reserve(Pool::Dirty),
            reads: environment.metrics.counter(STATE_READS),
        })
    }

    /// The virtual nodes of this part.
    pub fn vnodes(&self) -> &VirtualNodes {
        &self.vnodes
    }

    /// Whether the table is known, with no read, to have no row.
    pub fn is_known_empty(&self) -> bool {
        !self.layers.may_be_stored && self.layers.dirty.borrow().is_empty()
    }

    /// The watermark of the last commit. No row below it is read or may be written.
    pub fn cleaned_watermark(&self) -> EventTime {
        self.cleaner.as_ref().map_or(EventTime::START, Cleaner::cleaned)
    }

    /// The watermark cache, if the table is cleaned.
    pub fn watermark_cache(&self) -> Option<&StateTableWatermarkCache> {
        self.cleaner.as_ref().map(Cleaner::cache)
    }

    fn is_expired(&self, key: &[u8]) -> bool {
        self.cleaner
            .as_ref()
            .is_some_and(|cleaner| decode_time(key).is_some_and(|time| time < cleaner.cleaned()))
    }

    /// Adds a row. In a cleaned table the key must be new, since the watermark cache counts it.
    pub fn insert(&mut self, vnode: VirtualNode, key: &[u8], value: &[u8]) -> Result<()> {
        self.write(vnode, key, Some(value))?;
        if let Some(cleaner) = &mut self.cleaner {
            cleaner.inserted(vnode, key);
        }
        Ok(())
    }

    /// Changes the value of a row. In a cleaned table the row must exist.
    pub fn update(&mut self, vnode: VirtualNode, key: &[u8], value: &[u8]) -> Result<()> {
        self.write(vnode, key, Some(value))
    }

    /// Removes a row. In a cleaned table the row must exist.
    pub fn delete(&mut self, vnode: VirtualNode, key: &[u8]) -> Result<()> {
        self.write(vnode, key, None)?;
        if let Some(cleaner) = &mut self.cleaner {
            cleaner.deleted(vnode, key);
        }
        Ok(())
    }

    fn write(&mut self, vnode: VirtualNode, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if self.is_expired(key) || !self.vnodes.contains(vnode) {
            let cleaned = self.cleaned_watermark();
            return Err(crate::Error::Internal(format!(
                "a write to {vnode:?} is outside {:?} or below the cleaned watermark, {cleaned}",
                self.vnodes
            )));
        }
        let (key, unread) = ([&self.layers.id.prefix(vnode), key], &mut self.layers.dirty.get_mut().unread);
        match value {
            Some(value) => unread.push(&key, Some(&[&[record::VALUE_FORMAT], value])),
            None => unread.push(&key, None),
        }
        Ok(())
    }

    /// Reports the size of the dirty rows to the memory budget. Call it after a chunk's writes.
    pub fn account(&mut self) {
        self.dirty_memory.resize(self.layers.dirty.get_mut().size_bytes());
    }

    /// Calls `found` with the place and value of each of `keys` that exists, in no set order.
    /// The keys that miss in memory go to the store as one batch.
    pub fn get_many<'k>(
        &self,
        keys: impl Iterator<Item = (VirtualNode, &'k [u8])>,
        mut found: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let sealed = self.layers.uncommitted();
        let (mut places, mut misses) = (Vec::new(), Vec::new());
        for (place, (vnode, key)) in keys.enumerate().filter(|(_, (_, key))| !self.is_expired(key)) {
            let key = self.layers.id.key(vnode, key);
            let dirty = self.layers.readable();
            let changed = dirty.tree.get(&key).map(Option::as_deref);
            match changed.or_else(|| sealed.iter().find_map(|sealed| sealed.rows.get(&key))) {
                Some(Some(value)) => found(place, record::unwrap(value)?),
                None if self.layers.may_be_stored => {
                    places.push(place);
                    misses.push(key);
                }
                _ => {}
            }
        }
        if misses.is_empty() {
            return Ok(());
        }
        self.reads.increment(misses.len() as u64);
        self.layers
            .store
            .get_many(&misses, |miss, value| record::unwrap(value).map(|value| found(places[miss], value)))
    }

    /// Visits the rows of `vnode` from the key `from` up to `to` (exclusive; `None` for no end),
    /// in key order, until `visit` returns false.
    pub fn scan(
        &self,
        vnode: VirtualNode,
        from: &[u8],
        to: Option<&[u8]>,
        mut visit: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<()> {
        let id = self.layers.id;
        let start = id.key(vnode, from);
        let end = to.map_or_else(|| id.key(VirtualNode(vnode.0 + 1), &[]), |to| id.key(vnode, to));
        let Some(cleaner) = &self.cleaner else { return self.layers.scan(start..end, visit) };
        // Keys with a NULL time sort first and never expire. Between them and the cleaned
        // watermark lie only tombstones, which the second scan seeks past.
        let mut wanted = true;
        let nulls_end = id.key(vnode, &encode_time(EventTime::START)).min(end.clone());
        self.layers.scan(start.clone()..nulls_end, |key, value| {
            wanted = visit(key, value);
            wanted
        })?;
        if wanted {
            self.layers.scan(start.max(id.key(vnode, &encode_time(cleaner.cleaned())))..end, visit)?;
        }
        Ok(())
    }

    /// Ends the epoch: seals the dirty rows into `checkpoint`. A cleaned table also decides
    /// whether to delete the range below `watermark`, and refreshes its watermark cache.
    pub fn commit(&mut self, watermark: EventTime, checkpoint: &mut Checkpoint) -> Result<()> {
        self.cleaner.iter().try_for_each(|cleaner| cleaner.audit(&self.layers))?;
        self.account();
        let rows = self.layers.dirty.take().into_sorted();
        let memory = self.dirty_memory.move_to(Pool::Sealed);
        match &mut self.cleaner {
            Some(cleaner) => cleaner.commit(&mut self.layers, rows, watermark, memory, checkpoint),
            None => {
                self.layers.seal(rows, memory, checkpoint);
                Ok(())
            }
        }
    }
}

/// Visits one snapshot of a table's committed rows as (primary key, value), until `visit` returns false.
pub fn scan_committed(
    store: &Store,
    id: StateTableId,
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
) -> Result<()> {
    store.scan(Family::State, id.range(VirtualNodes::ALL.0), |key, value| {
        visit(&key[PREFIX_BYTES..], record::unwrap(value)?)
    })
}

#[cfg(test)]
#[path = "table_tests.rs"]
mod tests;
