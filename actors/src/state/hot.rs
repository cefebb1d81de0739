//! The keys of a table that are in memory, each with a value, and which of them go when memory is short.

use std::ops::Range;

use metrics::Counter;

use super::{Environment, Evicted, Keys, Slot, StateTable};
use crate::memory::{Pool, Reservation};
use crate::metrics::STATE_EVICTIONS;

/// Fewer idle keys than this are not worth a sweep.
const MIN_IDLE_KEYS: usize = 1024;

/// What is kept for a key.
pub(crate) trait Held: Default {
    /// Its memory beyond its own size.
    fn heap_bytes(&self) -> usize;

    /// Whether the key is known to have nothing, in memory or in the table.
    fn is_nothing(&self) -> bool;
}

#[derive(Default)]
struct Cell<T> {
    value: T,
    is_dirty: bool,
    /// The step in which it was last used. The count may wrap.
    used: u32,
}

/// A slot lasts until the next [`Self::account`].
pub(crate) struct HotKeys<T> {
    keys: Keys,
    cells: Vec<Cell<T>>,
    dirty: Vec<Slot>,
    evicted: Evicted,
    /// An operator most often asks for the key that it just asked for.
    last: Slot,
    step: u32,
    /// The sum of [`Held::heap_bytes`], which the owner keeps.
    pub(crate) heap_bytes: usize,
    /// What the last sweep left.
    kept_bytes: usize,
    /// How many keys may have come to hold nothing since then.
    idle: usize,
    memory: Reservation,
    evictions: Counter,
}

impl<T: Held> HotKeys<T> {
    /// For a table that was just opened.
    pub(crate) fn over(table: &StateTable, environment: &Environment) -> Self {
        Self {
            keys: Keys::default(),
            cells: Vec::new(),
            dirty: Vec::new(),
            evicted: Evicted::over(table, environment),
            last: 0,
            step: 0,
            heap_bytes: 0,
            kept_bytes: 0,
            idle: 0,
            memory: environment.reserve(Pool::Cache),
            evictions: environment.metrics.counter(STATE_EVICTIONS),
        }
    }

    #[inline]
    pub(crate) fn find(&mut self, key: &[u8]) -> Option<Slot> {
        if !self.keys.is_at(self.last, key) {
            self.last = self.keys.find(key)?;
        }
        self.cells[self.last as usize].used = self.step;
        Some(self.last)
    }

    /// Makes [`Self::find`] find the key of `slot` at once.
    #[inline]
    pub(crate) fn point_at(&mut self, slot: Slot) {
        self.last = slot;
    }

    /// The slot of each key, and the slots of those that it added, with nothing.
    pub(crate) fn add_all<'k>(&mut self, keys: impl Iterator<Item = &'k [u8]>) -> (Vec<Slot>, Range<Slot>) {
        let (known, slots) = (self.cells.len() as Slot, self.keys.intern_all(keys));
        self.cells.resize_with(self.keys.len(), Cell::default);
        slots.iter().for_each(|&slot| self.cells[slot as usize].used = self.step);
        (slots, known..self.cells.len() as Slot)
    }

    /// [`Self::find`] for each key. Finding them again soon is quicker.
    pub(crate) fn find_all(&mut self, keys: &[&[u8]]) -> Vec<Option<Slot>> {
        let slots = self.keys.find_all(keys);
        slots.iter().flatten().for_each(|&slot| self.cells[slot as usize].used = self.step);
        slots
    }

    pub(crate) fn are_many(&self) -> bool {
        self.keys.are_many()
    }

    /// Whether every key that has something is in memory.
    pub(crate) fn holds_all(&self) -> bool {
        self.evicted.is_empty()
    }

    /// Whether the table may have a key that is not in memory.
    #[inline]
    pub(crate) fn may_be_stored(&self, key: &[u8]) -> bool {
        self.evicted.may_hold(key)
    }

    /// Adds a key that is not in memory.
    pub(crate) fn add(&mut self, key: &[u8], value: T) -> Slot {
        self.heap_bytes += value.heap_bytes();
        self.cells.push(Cell { value, is_dirty: false, used: self.step });
        self.last = self.keys.intern(key);
        self.last
    }

    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> &T {
        &self.cells[slot as usize].value
    }

    #[inline]
    pub(crate) fn key(&self, slot: Slot) -> &[u8] {
        self.keys.key(slot)
    }

    /// For a change that the table need not hear of.
    #[inline]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> (&[u8], &mut T) {
        (self.keys.key(slot), &mut self.cells[slot as usize].value)
    }

    /// For a change that must be written. The key stays until it is.
    #[inline]
    pub(crate) fn change(&mut self, slot: Slot) -> &mut T {
        let cell = &mut self.cells[slot as usize];
        if !std::mem::replace(&mut cell.is_dirty, true) {
            self.dirty.push(slot);
        }
        &mut cell.value
    }

    /// The changed keys, in the order of their first changes.
    pub(crate) fn dirty(&self) -> &[Slot] {
        &self.dirty
    }

    /// Learns that all changes were written.
    pub(crate) fn clean(&mut self) {
        if !self.dirty.is_empty() {
            self.kept_bytes = 0;
        }
        for slot in std::mem::take(&mut self.dirty) {
            let cell = &mut self.cells[slot as usize];
            cell.is_dirty = false;
            self.idle += usize::from(cell.value.is_nothing());
        }
    }

    fn size_bytes(&self) -> usize {
        self.heap_bytes + self.keys.size_bytes() + self.cells.capacity() * size_of::<Cell<T>>()
    }

    /// Reports its size to the memory budget, and evicts if that is spent. The last key in use stays.
    pub(crate) fn account(&mut self) {
        self.memory.resize(self.size_bytes());
        // Others may hold the cache, so a sweep must be paid for by growth.
        let has_grown = self.size_bytes() > self.kept_bytes + self.kept_bytes / 4;
        if has_grown && self.memory.should_evict() {
            self.sweep(self.cells.len() / 2);
        } else if self.idle > MIN_IDLE_KEYS.max(self.cells.len() / 2) {
            self.sweep(0);
        }
        self.step = self.step.wrapping_add(1);
    }

    /// Drops the keys that hold nothing, and up to `count` clean ones that were used longest ago.
    fn sweep(&mut self, count: usize) {
        let may_go = |&(slot, cell): &(Slot, &Cell<T>)| !cell.is_dirty && slot != self.last;
        let mut clean = Vec::from_iter((0..).zip(&self.cells).filter(may_go).map(|(slot, cell)| {
            (if cell.value.is_nothing() { u32::MAX } else { self.step.wrapping_sub(cell.used) }, slot)
        }));
        let count = count.max(clean.iter().filter(|&&(age, _)| age == u32::MAX).count());
        if count < clean.len() {
            clean.select_nth_unstable_by_key(count, |&(age, slot)| (!age, slot));
            clean.truncate(count);
        }
        let mut goes = vec![false; self.cells.len()];
        clean.into_iter().for_each(|(_, slot)| goes[slot as usize] = true);

        let (mut kept, mut evicted) = (Vec::new(), Vec::new());
        let mut cells = Vec::with_capacity(self.cells.len());
        let mut moved = Vec::with_capacity(self.cells.len());
        for ((slot, cell), goes) in (0..).zip(std::mem::take(&mut self.cells)).zip(goes) {
            moved.push(kept.len() as Slot);
            if goes {
                self.heap_bytes -= cell.value.heap_bytes();
                evicted.extend((!cell.value.is_nothing()).then_some(slot));
                continue;
            }
            kept.push(slot);
            cells.push(cell);
        }
        self.last = moved.get(self.last as usize).copied().unwrap_or(0);
        self.evicted.add(evicted.iter().map(|&slot| self.keys.key(slot)));
        self.evictions.increment(evicted.len() as u64);
        self.dirty.iter_mut().for_each(|slot| *slot = moved[*slot as usize]);
        cells.shrink_to(2 * cells.len());
        (self.keys, self.cells, self.idle) = (self.keys.select(&kept), cells, 0);
        self.kept_bytes = self.size_bytes();
        self.memory.resize(self.size_bytes());
    }
}
