//! The cache of side inputs' rows that an engine's actors share.
//!
//! Entries are kept under a token, which names a version, so none is ever stale and none has a timeout.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashTable};
use metrics::Counter;
use parking_lot::RwLock;

use super::Rows;
use crate::memory::Reservation;
use crate::metrics::{
    Metrics, SIDE_INPUT_EVICTIONS, SIDE_INPUT_HITS, SIDE_INPUT_IN_USE_EVICTIONS, SIDE_INPUT_MISSES,
    SIDE_INPUT_RESTREAM_ERRORS,
};
use crate::{Error, Result};

/// What an entry costs in memory beyond its key and its rows.
const ENTRY_OVERHEAD_BYTES: usize = 88;
/// An eviction draws among the entries of this many tokens.
const TOKENS_PER_DRAW: usize = 8;
/// Rows that take more than this part of the cache are not kept.
const SHARE_PER_ENTRY: usize = 4;

/// The start and the end of a window in milliseconds, or `None` for all of time.
pub type Window = Option<(i64, i64)>;

/// One version of a side input, as one transform reads it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Token {
    /// Who reads.
    pub transform: Arc<str>,
    /// What it reads.
    pub side_input: Arc<str>,
    /// A committed version.
    pub version: Arc<[u8]>,
}

/// What a cache counts.
#[derive(Debug, Clone)]
pub struct CacheMetrics {
    /// Keys that were found.
    pub hits: Counter,
    /// Keys that were not.
    pub misses: Counter,
    /// Evicted entries of tokens that no bundle used.
    pub evictions: Counter,
    /// Evicted entries of tokens in use.
    pub in_use_evictions: Counter,
    /// Reads that failed.
    pub restream_errors: Counter,
}

impl CacheMetrics {
    /// Registers them.
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            hits: metrics.counter(SIDE_INPUT_HITS),
            misses: metrics.counter(SIDE_INPUT_MISSES),
            evictions: metrics.counter(SIDE_INPUT_EVICTIONS),
            in_use_evictions: metrics.counter(SIDE_INPUT_IN_USE_EVICTIONS),
            restream_errors: metrics.counter(SIDE_INPUT_RESTREAM_ERRORS),
        }
    }
}

struct Entry {
    window: Option<Box<(i64, i64)>>,
    key: Box<[u8]>,
    rows: Rows,
}

impl Entry {
    fn name(&self) -> (Window, &[u8]) {
        (self.window.as_deref().copied(), &self.key)
    }

    fn size_bytes(&self) -> usize {
        self.key.len() + self.rows.as_bytes().len() + ENTRY_OVERHEAD_BYTES
    }
}

/// The entries of one token.
#[derive(Default)]
struct Group {
    /// How many bundles have the token.
    uses: usize,
    entries: Vec<Entry>,
    /// Places in `entries`.
    table: HashTable<u32>,
    hasher: RandomState,
    /// Its place in its pool, if it has entries.
    place: usize,
}

impl Group {
    fn find(&self, name: (Window, &[u8])) -> Option<usize> {
        let is_it = |&place: &u32| self.entries[place as usize].name() == name;
        self.table.find(self.hasher.hash_one(name), is_it).map(|&place| place as usize)
    }

    fn push(&mut self, entry: Entry) {
        let hash = self.hasher.hash_one(entry.name());
        let rehash = |&place: &u32| self.hasher.hash_one(self.entries[place as usize].name());
        self.table.insert_unique(hash, self.entries.len() as u32, rehash);
        self.entries.push(entry);
    }

    fn remove(&mut self, place: usize) -> Entry {
        let entry = self.entries.swap_remove(place);
        let (place, last) = (place as u32, self.entries.len() as u32);
        if let Ok(found) = self.table.find_entry(self.hasher.hash_one(entry.name()), |&at| at == place) {
            found.remove();
        }
        if let Some(moved) = self.entries.get(place as usize)
            && let Some(found) = self.table.find_mut(self.hasher.hash_one(moved.name()), |&at| at == last)
        {
            *found = place;
        }
        if self.entries.len() < self.entries.capacity() / 4 {
            self.entries.shrink_to_fit();
            self.table.shrink_to_fit(|&place| self.hasher.hash_one(self.entries[place as usize].name()));
        }
        entry
    }

    fn pool(&self) -> usize {
        usize::from(self.uses > 0)
    }
}

struct State {
    /// A group that is neither used nor has entries is free for another token.
    groups: Vec<(Option<Token>, Group)>,
    free: Vec<usize>,
    by_token: HashMap<Token, usize>,
    /// The groups that have entries: first those of invalid tokens, then those in use.
    pools: [Vec<usize>; 2],
    len: usize,
    bytes: usize,
    random: fastrand::Rng,
    memory: Option<Reservation>,
}

impl State {
    fn group_of(&mut self, token: &Token) -> usize {
        *self.by_token.entry(token.clone()).or_insert_with(|| {
            let id = self.free.pop().unwrap_or(self.groups.len());
            self.groups.resize_with(self.groups.len().max(id + 1), Default::default);
            self.groups[id].0 = Some(token.clone());
            id
        })
    }

    /// Changes a group, and then files it where it belongs.
    fn change<T>(&mut self, id: usize, change: impl FnOnce(&mut Group) -> T) -> T {
        let pool_of = |group: &Group| (!group.entries.is_empty()).then(|| group.pool());
        let group = &mut self.groups[id].1;
        let (before, place) = (pool_of(group), group.place);
        let result = change(group);
        let (after, uses) = (pool_of(group), group.uses);
        if before != after {
            if let Some(pool) = before.map(|pool| &mut self.pools[pool]) {
                pool.swap_remove(place);
                pool.get(place).into_iter().for_each(|&moved| self.groups[moved].1.place = place);
            }
            if let Some(pool) = after.map(|pool| &mut self.pools[pool]) {
                self.groups[id].1.place = pool.len();
                pool.push(id);
            }
        }
        if after.is_none()
            && uses == 0
            && let (Some(token), _) = std::mem::take(&mut self.groups[id])
        {
            self.by_token.remove(&token);
            self.free.push(id);
        }
        result
    }

    /// Evicts a random entry, of an invalid token if there is one. Returns its pool.
    fn evict(&mut self) -> Option<usize> {
        let pool = self.pools.iter().position(|pool| !pool.is_empty())?;
        let ids = &self.pools[pool];
        let first = self.random.usize(..ids.len());
        let drawn = (0..ids.len().min(TOKENS_PER_DRAW))
            .map(|step| ids[(first + step) % ids.len()])
            .map(|id| (id, self.groups[id].1.entries.len()));
        let mut place = self.random.usize(..drawn.clone().map(|(_, len)| len).sum::<usize>());
        let (id, _) =
            drawn.clone().find(|&(_, len)| place.checked_sub(len).map(|rest| place = rest).is_none())?;
        self.bytes -= self.change(id, |group| group.remove(place)).size_bytes();
        self.len -= 1;
        Some(pool)
    }
}

/// Rows by token, window and key. An empty list is an entry like any other.
pub struct SideInputCache {
    capacity: usize,
    max_bytes: usize,
    metrics: CacheMetrics,
    state: RwLock<State>,
}

impl SideInputCache {
    /// A cache of up to `capacity` entries.
    pub fn new(capacity: usize, metrics: CacheMetrics) -> Result<Self> {
        if capacity == 0 {
            return Err(Error::Input("a side-input cache must have room for an entry".to_owned()));
        }
        let state = State {
            groups: Vec::new(),
            free: Vec::new(),
            by_token: HashMap::new(),
            pools: Default::default(),
            len: 0,
            bytes: 0,
            random: fastrand::Rng::with_seed(0),
            memory: None,
        };
        let capacity = capacity.min(u32::MAX as usize);
        Ok(Self { capacity, max_bytes: usize::MAX, metrics, state: RwLock::new(state) })
    }

    /// Makes it full at `max_bytes` too, and counts its bytes in `memory`.
    pub fn within(mut self, max_bytes: usize, memory: Reservation) -> Self {
        self.state.get_mut().memory = Some(memory);
        Self { max_bytes, ..self }
    }

    /// Starts a bundle. Its `tokens` are valid at least until it completes.
    pub fn set_valid_tokens(self: &Arc<Self>, tokens: impl IntoIterator<Item = Token>) -> Bundle {
        let mut state = self.state.write();
        let enter = |token| {
            let id = state.group_of(&token);
            state.change(id, |group| group.uses += 1);
            (token, id)
        };
        Bundle { cache: Arc::clone(self), tokens: tokens.into_iter().map(enter).collect() }
    }

    fn insert(&self, id: usize, window: Window, keys: &[&[u8]], rows: &[Rows]) {
        let entries: Vec<_> = keys
            .iter()
            .zip(rows)
            .map(|(&key, rows)| Entry { window: window.map(Box::new), key: key.into(), rows: rows.clone() })
            .filter(|entry| entry.size_bytes() <= self.max_bytes / SHARE_PER_ENTRY)
            .collect();
        let (mut state, mut evicted) = (self.state.write(), [0, 0]);
        for entry in entries {
            // Another actor has read the same rows meanwhile.
            if state.groups[id].1.find(entry.name()).is_some() {
                continue;
            }
            while (state.len >= self.capacity || state.bytes + entry.size_bytes() > self.max_bytes)
                && let Some(pool) = state.evict()
            {
                evicted[pool] += 1;
            }
            state.len += 1;
            state.bytes += entry.size_bytes();
            state.change(id, |group| group.push(entry));
        }
        let bytes = state.bytes;
        state.memory.iter_mut().for_each(|memory| memory.resize(bytes));
        self.metrics.evictions.increment(evicted[0]);
        self.metrics.in_use_evictions.increment(evicted[1]);
    }
}

/// One actor's epoch. It reaches the cache only with its own tokens, so it cannot store old rows under a newer version.
pub struct Bundle {
    cache: Arc<SideInputCache>,
    tokens: Vec<(Token, usize)>,
}

impl Bundle {
    fn group(&self, transform: &str, side_input: &str) -> Option<usize> {
        let is_it = |token: &Token| *token.transform == *transform && *token.side_input == *side_input;
        self.tokens.iter().find(|(token, _)| is_it(token)).map(|&(_, id)| id)
    }

    /// The cached rows of each key.
    pub fn query(
        &self,
        transform: &str,
        side_input: &str,
        window: Window,
        keys: &[&[u8]],
    ) -> Vec<Option<Rows>> {
        let Some(id) = self.group(transform, side_input) else { return vec![None; keys.len()] };
        let state = self.cache.state.read();
        let group = &state.groups[id].1;
        let found: Vec<_> =
            keys.iter().map(|key| Some(group.entries[group.find((window, key))?].rows.clone())).collect();
        drop(state);
        let hits = found.iter().flatten().count();
        self.cache.metrics.hits.increment(hits as u64);
        self.cache.metrics.misses.increment((keys.len() - hits) as u64);
        found
    }

    /// Calls `read`, with no lock held, for the rows of the first of `keys`. Caches them, and hands them back.
    pub fn set(
        &self,
        transform: &str,
        side_input: &str,
        window: Window,
        keys: &[&[u8]],
        read: impl FnOnce() -> Result<Vec<Rows>>,
    ) -> Result<Vec<Rows>> {
        let rows = read().inspect_err(|_| self.cache.metrics.restream_errors.increment(1))?;
        if let Some(id) = self.group(transform, side_input) {
            self.cache.insert(id, window, keys, &rows);
        }
        Ok(rows)
    }

    /// Ends the bundle, as dropping it does. Its entries stay until they are evicted.
    pub fn complete_bundle(self) {}
}

impl Drop for Bundle {
    fn drop(&mut self) {
        let mut state = self.cache.state.write();
        self.tokens.iter().for_each(|&(_, id)| state.change(id, |group| group.uses -= 1));
    }
}
