//! One memory budget for an engine, divided among its users.
//!
//! | Share | Holds | When it is full |
//! | --- | --- | --- |
//! | 1/8 | RocksDB's block cache and memtables | RocksDB evicts and flushes |
//! | 1/8 | Filters of evicted keys; hot state has what they leave | They let more reads through |
//! | 1/4 | Operators' hot state; up to half for the side-input cache | Clean entries are evicted, the least recent first |
//! | 1/4 | Dirty and sealed rows | A barrier is injected at half of it; sources pause at all of it |
//! | 1/4 | Blocks being decoded, edges, the write batch | Each has a bound of its own |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use metrics::Gauge;

/// What reserved bytes hold.
#[derive(Debug, Clone, Copy)]
pub enum Pool {
    /// Hot state that can be evicted once it is clean.
    Cache,
    /// Changes of the current epoch.
    Dirty,
    /// Changes of an epoch that waits for its commit.
    Sealed,
    /// Filters of the keys that were evicted.
    Filter,
}

#[derive(Debug, Default)]
struct Usage {
    bytes: [AtomicUsize; 4],
    /// How many reservations hold some of the cache.
    cache_holders: AtomicUsize,
    barrier_requested: AtomicBool,
}

/// The budget, and how much of it is in use, as one flow sees it.
#[derive(Debug)]
pub struct MemoryBudget {
    total_bytes: usize,
    /// For hot state and filters together.
    cache_bytes: usize,
    engine: Arc<Usage>,
    /// This flow's part of the dirty and sealed rows.
    own_uncommitted_bytes: AtomicUsize,
}

impl MemoryBudget {
    /// A budget of `total_bytes` with nothing in use.
    pub fn new(total_bytes: usize) -> Arc<Self> {
        let cache_bytes = total_bytes / 4 + total_bytes / 8;
        Arc::new(Self {
            total_bytes,
            cache_bytes,
            engine: Arc::default(),
            own_uncommitted_bytes: AtomicUsize::new(0),
        })
    }

    /// The same budget, for another flow.
    pub(crate) fn for_flow(&self) -> Arc<Self> {
        self.with_cache_bytes(self.cache_bytes)
    }

    /// The same budget, with another size of the share from which operators evict.
    pub(crate) fn with_cache_bytes(&self, cache_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            total_bytes: self.total_bytes,
            cache_bytes,
            engine: Arc::clone(&self.engine),
            own_uncommitted_bytes: AtomicUsize::new(0),
        })
    }

    /// What RocksDB may use.
    pub fn store_bytes(&self) -> usize {
        self.total_bytes / 8
    }

    /// The most that one more filter may take: half of what is left for all.
    pub(crate) fn filter_room_bytes(&self) -> usize {
        (self.total_bytes / 8).saturating_sub(self.used(Pool::Filter)) / 2
    }

    /// The size of each of the large shares.
    pub fn share_bytes(&self) -> usize {
        self.total_bytes / 4
    }

    /// How much of a pool is in use, by all flows.
    pub fn used(&self, pool: Pool) -> usize {
        self.engine.bytes[pool as usize].load(Relaxed)
    }

    /// Whether operators should evict clean entries.
    pub fn cache_is_full(&self) -> bool {
        self.used(Pool::Cache) + self.used(Pool::Filter) > self.cache_bytes
    }

    /// Whether this flow's sources should wait for commits to catch up. A flow that holds little goes on,
    /// since the memory may be held by one that is stalled and will not commit.
    pub fn must_pause(&self) -> bool {
        self.used(Pool::Dirty) + self.used(Pool::Sealed) > self.share_bytes()
            && self.own_uncommitted_bytes.load(Relaxed) > self.share_bytes() / 16
    }

    /// Whether the caller should ask for an early barrier. True for one caller until [`Self::rearm`].
    pub(crate) fn claim_early_barrier(&self) -> bool {
        self.used(Pool::Dirty) > self.share_bytes() / 2 && !self.engine.barrier_requested.swap(true, Relaxed)
    }

    pub(crate) fn rearm(&self) {
        self.engine.barrier_requested.store(false, Relaxed);
    }

    /// An empty reservation, whose size also shows in `gauge`.
    pub fn reserve(self: &Arc<Self>, pool: Pool, gauge: Gauge) -> Reservation {
        Reservation { budget: Arc::clone(self), pool, bytes: 0, gauge }
    }
}

/// Bytes that count against a budget until this is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    pool: Pool,
    bytes: usize,
    gauge: Gauge,
}

impl Reservation {
    /// Changes the reserved size. It never fails: the budget is kept by eviction and backpressure.
    pub fn resize(&mut self, bytes: usize) {
        if bytes == self.bytes {
            return;
        }
        // A wrapping add of the difference also subtracts.
        let change = bytes.wrapping_sub(self.bytes);
        self.budget.engine.bytes[self.pool as usize].fetch_add(change, Relaxed);
        match self.pool {
            Pool::Dirty | Pool::Sealed => drop(self.budget.own_uncommitted_bytes.fetch_add(change, Relaxed)),
            Pool::Cache if (bytes == 0) != (self.bytes == 0) => {
                self.budget.engine.cache_holders.fetch_add(if bytes == 0 { usize::MAX } else { 1 }, Relaxed);
            }
            Pool::Cache | Pool::Filter => {}
        }
        self.gauge.increment(bytes as f64 - self.bytes as f64);
        self.bytes = bytes;
    }

    /// Whether the cache is full, and this holds enough of it to be asked. Those that hold less have a sixth at most.
    pub(crate) fn should_evict(&self) -> bool {
        let holders = self.budget.engine.cache_holders.load(Relaxed);
        self.budget.cache_is_full() && self.bytes > self.budget.cache_bytes / 6 / holders.max(1)
    }

    /// Moves the reserved bytes to a new reservation in `pool`.
    pub fn move_to(&mut self, pool: Pool) -> Self {
        let mut moved = self.budget.reserve(pool, self.gauge.clone());
        moved.resize(self.bytes);
        self.resize(0);
        moved
    }

    /// The budget that this counts against.
    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_that_holds_the_memory_pauses_no_flow_that_holds_little() {
        let stalled = MemoryBudget::new(6400);
        let other = stalled.for_flow();
        let (mut held, mut own) =
            (stalled.reserve(Pool::Dirty, Gauge::noop()), other.reserve(Pool::Dirty, Gauge::noop()));
        held.resize(2000);
        own.resize(100);
        assert_eq!((stalled.must_pause(), other.must_pause()), (true, false));
        own.resize(101);
        let sealed = own.move_to(Pool::Sealed);
        assert!(other.must_pause());
        drop(sealed);
        assert!(!other.must_pause());
    }
}
