//! The store beneath the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_actors::state::{Family, Store, Write};

use crate::error::Result;

/// Changes that apply together, and only if some keys hold exactly some bytes. `None` is an absent key.
#[derive(Debug, Default)]
pub(crate) struct Transaction {
    pub(crate) expected: BTreeMap<String, Option<Vec<u8>>>,
    pub(crate) changes: BTreeMap<String, Option<Vec<u8>>>,
}

/// A key-value store with compare-and-swap transactions.
pub(crate) trait KeyValue: Send + Sync {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// The keys that start with `prefix`, sorted as text.
    fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>>;

    /// Applies the transaction durably, or returns false if an expectation does not hold.
    fn transact(&self, transaction: &Transaction) -> Result<bool>;

    /// If other processes write to it, makes reads see all that they have written so far.
    fn refresh(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the last request to it failed.
    fn is_down(&self) -> bool {
        false
    }

    /// A number that grows when reads begin to see what another process wrote.
    fn generation(&self) -> u64 {
        0
    }
}

/// The catalog's column family of an engine's store.
pub(crate) struct RocksDbKeyValue {
    store: Arc<Store>,
    /// RocksDB's own transactions cannot delete ranges, so the store is a plain one, and this makes a swap atomic.
    swap: Mutex<()>,
}

impl RocksDbKeyValue {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self { store, swap: Mutex::new(()) }
    }
}

impl KeyValue for RocksDbKeyValue {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.store.get(Family::Catalog, key.as_bytes())?)
    }

    fn list(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let mut found = Vec::new();
        // UTF-8 has no byte 0xff.
        let range = prefix.as_bytes().to_vec()..[prefix.as_bytes(), &[0xff]].concat();
        self.store.scan(Family::Catalog, range, |key, value| {
            found.push((String::from_utf8_lossy(key).into_owned(), value.to_vec()));
            Ok(true)
        })?;
        Ok(found)
    }

    fn transact(&self, transaction: &Transaction) -> Result<bool> {
        let _swap = self.swap.lock();
        for (key, expected) in &transaction.expected {
            if self.get(key)? != *expected {
                return Ok(false);
            }
        }
        let write = |(key, value): (&String, &Option<Vec<u8>>)| match value {
            Some(value) => Write::Put(key.clone().into(), value.clone()),
            None => Write::Delete(key.clone().into()),
        };
        self.store.write(Family::Catalog, &transaction.changes.iter().map(write).collect::<Vec<_>>())?;
        Ok(true)
    }
}
