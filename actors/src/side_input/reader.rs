//! One operator's way to one side input.

use std::sync::Arc;

use arrow::array::BinaryArray;
use parking_lot::Mutex;

use super::{Bundle, Rows, Version, Versions, Window};
use crate::message::EventTime;
use crate::state::encode_time;
use crate::waker::Waker;
use crate::{Error, Result, catch_panic};

/// Reads the version of the current epoch, in a bundle of the cache.
#[derive(Clone)]
pub struct Reader {
    place: usize,
    version: Version,
    bundle: Arc<Bundle>,
    waker: Waker,
}

impl Reader {
    /// Starts a bundle on the side input at `place` among the flow's.
    pub fn new(versions: &Versions, place: usize, waker: &Waker) -> Result<Self> {
        let version = versions.items.get(place).cloned();
        let version = version.ok_or_else(|| Error::Internal(format!("side input {place} has no version")))?;
        let bundle = version.cache.set_valid_tokens(version.is_cached.then(|| version.token.clone()));
        Ok(Self { place, version, bundle: Arc::new(bundle), waker: waker.clone() })
    }

    /// Completes the bundle at a barrier, and starts the next with the barrier's `versions`.
    pub(crate) fn switch(&mut self, versions: &Versions) -> Result<()> {
        *self = Self::new(versions, self.place, &self.waker)?;
        Ok(())
    }

    fn query(&self, window: Window, keys: &[&[u8]]) -> Vec<Option<Rows>> {
        self.bundle.query(&self.version.token.transform, &self.version.token.side_input, window, keys)
    }

    /// Reads the first of `keys` from the side input, where a window's start and end come before the key.
    fn fetch(&self, window: Window, keys: &[&[u8]]) -> Result<Vec<Rows>> {
        let Version { token, snapshot, reads, .. } = &self.version;
        let rows = self.bundle.set(&token.transform, &token.side_input, window, keys, || {
            let Some((start, end)) = window else { return snapshot.read(keys) };
            let [start, end] = [start, end].map(|time| encode_time(EventTime(time)));
            let keys: Vec<_> = keys.iter().map(|key| [&start[..], &end, key].concat()).collect();
            snapshot.read(&keys.iter().map(Vec::as_slice).collect::<Vec<_>>())
        })?;
        reads.increment(rows.len() as u64);
        if rows.is_empty() { Err(Error::Internal("a side input read no key".to_owned())) } else { Ok(rows) }
    }

    /// The rows of one key. A miss is read on this thread.
    pub fn get(&self, window: Window, key: &[u8]) -> Result<Rows> {
        match self.query(window, &[key]).pop().flatten() {
            Some(rows) => Ok(rows),
            None => Ok(self.fetch(window, &[key])?.swap_remove(0)),
        }
    }

    /// Looks up the keys at `rows` of a column together. Misses that need the disk are read on another
    /// thread, which wakes the actor.
    pub(crate) fn probe(&self, column: &BinaryArray, rows: &[u32]) -> Probe {
        let found = self.query(None, &rows.iter().map(|&row| column.value(row as usize)).collect::<Vec<_>>());
        let missed: Vec<u32> =
            rows.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(&row, _)| row).collect();
        if missed.is_empty() {
            return Probe { found, read: Arc::new(Mutex::new(Some(Ok(Vec::new())))) };
        }
        let probe = Probe { found, read: Arc::default() };
        let (reader, column, read) = (self.clone(), column.clone(), Arc::clone(&probe.read));
        let fetch = move || {
            let keys: Vec<_> = missed.iter().map(|&row| column.value(row as usize)).collect();
            let rows = catch_panic(|| reader.fetch(None, &keys));
            // The version must not stay pinned once the actor has gone on.
            drop(reader);
            *read.lock() = Some(rows);
        };
        if self.version.snapshot.is_in_memory() {
            fetch()
        } else {
            self.waker.wake_after(fetch)
        }
        probe
    }
}

/// A lookup of some keys, which may be under way.
pub(crate) struct Probe {
    found: Vec<Option<Rows>>,
    read: Arc<Mutex<Option<Result<Vec<Rows>>>>>,
}

impl Probe {
    pub(crate) fn is_done(&self) -> bool {
        self.read.lock().is_some()
    }

    /// The rows of the first keys: of all, unless they are large.
    pub(crate) fn finish(self) -> Result<Vec<Rows>> {
        let read = self.read.lock().take();
        let mut read = read.ok_or_else(|| Error::Internal("a lookup is not done".to_owned()))??.into_iter();
        Ok(self.found.into_iter().map_while(|found| found.or_else(|| read.next())).collect())
    }
}
