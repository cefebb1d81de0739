//! Groups that are backed by a state table: the hot, columnar side of the write-back cache.
//!
//! A group is read from the table at most once while it stays in memory, and serialized once per epoch.

use arrow::array::{Array, ArrayRef, BinaryArray};
use metrics::Counter;

use super::{Aggregation, Groups, Slot};
use crate::Result;
use crate::memory::{Pool, Reservation};
use crate::metrics::STATE_EVICTIONS;
use crate::state::{Environment, Evicted, RowCodec, StateTable, VirtualNode};

/// How many groups are serialized at a time.
const WRITE_ROWS: usize = 4096;
/// What a dirty group will cost once it is written, beyond its size in memory.
const WRITTEN_OVERHEAD_BYTES: usize = 32;

#[derive(Clone, Copy, Default)]
struct Flags {
    /// The table has a row for the group.
    stored: bool,
    dirty: bool,
    /// The step in which it was last used. The count may wrap.
    used: u16,
}

pub(crate) struct StoredGroups {
    pub(crate) groups: Groups,
    pub(crate) table: StateTable,
    pub(crate) values: RowCodec,
    /// The leading bytes of a key that do not decide its virtual node.
    unhashed_bytes: usize,
    flags: Vec<Flags>,
    dirty: Vec<Slot>,
    evicted: Evicted,
    step: u16,
    cache_memory: Reservation,
    dirty_memory: Reservation,
    evictions: Counter,
}

impl StoredGroups {
    pub(crate) fn new(
        environment: &Environment,
        aggregation: &Aggregation,
        table: StateTable,
        unhashed_bytes: usize,
    ) -> Result<Self> {
        Ok(Self {
            groups: Groups::new(&aggregation.calls)?,
            evicted: Evicted::over(&table, environment),
            step: 0,
            table,
            values: RowCodec::for_values(&aggregation.state_types()?)?,
            unhashed_bytes,
            flags: Vec::new(),
            dirty: Vec::new(),
            cache_memory: environment.reserve(Pool::Cache),
            dirty_memory: environment.reserve(Pool::Dirty),
            evictions: environment.metrics.counter(STATE_EVICTIONS),
        })
    }

    pub(crate) fn vnode(&self, slot: Slot) -> VirtualNode {
        VirtualNode::of(&self.groups.key(slot)[self.unhashed_bytes..])
    }

    pub(crate) fn is_stored(&self, slot: Slot) -> bool {
        self.flags[slot as usize].stored
    }

    /// The slot of each key. `may_be_stored` is asked once about each group that was not in memory,
    /// and those for which it says yes, and that may have been evicted, are loaded in one batch.
    pub(crate) fn locate(
        &mut self,
        keys: &BinaryArray,
        mut may_be_stored: impl FnMut(Slot, &[u8]) -> bool,
    ) -> Result<Vec<Slot>> {
        let known = self.groups.len() as Slot;
        let slots = self.groups.intern((0..keys.len()).map(|row| keys.value(row)));
        self.flags.resize(self.groups.len(), Flags::default());
        self.step = self.step.wrapping_add(1);
        slots.iter().for_each(|&slot| self.flags[slot as usize].used = self.step);
        let misses: Vec<Slot> = (known..self.groups.len() as Slot)
            .filter(|&slot| {
                may_be_stored(slot, self.groups.key(slot)) && self.evicted.may_hold(self.groups.key(slot))
            })
            .collect();
        let (mut found, mut values) = (Vec::new(), Vec::new());
        self.table.get_many(
            misses.iter().map(|&slot| (self.vnode(slot), self.groups.key(slot))),
            |miss, value| {
                found.push(misses[miss]);
                values.push(value.to_vec());
            },
        )?;
        if !found.is_empty() {
            self.groups.accumulators.merge(&found, &self.values.decode(values.iter().map(Vec::as_slice))?)?;
            found.iter().for_each(|&slot| self.flags[slot as usize].stored = true);
        }
        Ok(slots)
    }

    /// Marks `slots` as changed, and returns those that were clean.
    pub(crate) fn touch(&mut self, slots: &[Slot]) -> &[Slot] {
        let before = self.dirty.len();
        let fresh =
            slots.iter().filter(|&&slot| !std::mem::replace(&mut self.flags[slot as usize].dirty, true));
        self.dirty.extend(fresh);
        &self.dirty[before..]
    }

    /// The groups that were touched in this epoch.
    pub(crate) fn dirty(&self) -> &[Slot] {
        &self.dirty
    }

    /// Empties a group, and removes its row from the table. It must not be touched again in this epoch.
    pub(crate) fn forget(&mut self, slot: Slot) -> Result<()> {
        self.groups.accumulators.clear(slot);
        match std::mem::take(&mut self.flags[slot as usize]).stored {
            true => self.table.delete(self.vnode(slot), self.groups.key(slot)),
            false => Ok(()),
        }
    }

    /// [`Self::forget`], for a group that may not be in memory.
    pub(crate) fn forget_key(&mut self, key: &[u8]) -> Result<()> {
        let slot = self.locate(&BinaryArray::from_iter_values([key]), |_, _| true)?[0];
        self.forget(slot)
    }

    /// Folds partial results into touched groups.
    pub(crate) fn merge(&mut self, slots: &[Slot], state: &[ArrayRef]) -> Result<()> {
        self.groups.accumulators.merge(slots, state)?;
        self.account();
        Ok(())
    }

    /// Writes the changed groups for which `is_live` holds to the table, and returns them.
    pub(crate) fn write_back(&mut self, is_live: impl Fn(&[u8]) -> bool) -> Result<Vec<Slot>> {
        let mut written = std::mem::take(&mut self.dirty);
        written.retain(|&slot| {
            std::mem::take(&mut self.flags[slot as usize].dirty) && is_live(self.groups.key(slot))
        });
        for slots in written.chunks(WRITE_ROWS) {
            let values = self.values.encode(&self.groups.accumulators.state(slots)?, slots.len())?;
            for (row, &slot) in slots.iter().enumerate() {
                let (vnode, key) = (self.vnode(slot), self.groups.key(slot));
                match std::mem::replace(&mut self.flags[slot as usize].stored, true) {
                    true => self.table.update(vnode, key, values.value(row))?,
                    false => self.table.insert(vnode, key, values.value(row))?,
                }
            }
        }
        self.table.account();
        self.account();
        Ok(written)
    }

    /// Keeps only the groups `keep`, which get the slots 0, 1, 2 and so on.
    pub(crate) fn retain(&mut self, keep: &[Slot]) -> Result<()> {
        self.groups = self.groups.select(keep)?;
        self.flags = keep.iter().map(|&slot| self.flags[slot as usize]).collect();
        self.dirty = (0..).zip(&self.flags).filter_map(|(slot, flags)| flags.dirty.then_some(slot)).collect();
        self.account();
        Ok(())
    }

    /// If the cache is over its budget, evicts at least half of the groups, which must all be clean.
    /// Those that stay are the last used for which `is_live` holds. Returns whether any went.
    pub(crate) fn evict_if_full(&mut self, is_live: impl Fn(&[u8]) -> bool) -> Result<bool> {
        let before = self.groups.len();
        if before == 0 || !self.cache_memory.should_evict() {
            return Ok(false);
        }
        let is_wanted = |&slot: &Slot| self.is_stored(slot) && is_live(self.groups.key(slot));
        let mut slots = Vec::from_iter((0..before as Slot).filter(is_wanted));
        let half = slots.len().min(before / 2);
        if half < slots.len() {
            slots.select_nth_unstable_by_key(half, |&slot| {
                self.step.wrapping_sub(self.flags[slot as usize].used)
            });
        }
        let (kept, gone) = slots.split_at_mut(half);
        kept.sort_unstable();
        gone.sort_unstable();
        self.evicted.add(gone.iter().map(|&slot| self.groups.key(slot)));
        self.evictions.increment(gone.len() as u64);
        self.retain(kept).map(|()| true)
    }

    pub(crate) fn account(&mut self) {
        let bytes = self.groups.size_bytes() + self.flags.capacity() * size_of::<Flags>();
        self.cache_memory.resize(bytes);
        self.dirty_memory
            .resize(self.dirty.len() * (bytes / self.groups.len().max(1) + WRITTEN_OVERHEAD_BYTES));
    }
}
