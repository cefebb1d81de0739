//! The manager of one key family: its encoding and its access to the store.

use std::marker::PhantomData;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::keys::{Key, Segment};
use super::{KeyValue, Transaction};
use crate::error::{Error, ErrorKind, Result};

/// The `format` field of every value.
const VALUE_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    value: T,
}

pub(super) struct KeyManager<K> {
    kv: Arc<dyn KeyValue>,
    family: PhantomData<fn(K)>,
}

impl<K: Key> KeyManager<K> {
    pub(super) fn new(kv: &Arc<dyn KeyValue>) -> Self {
        Self { kv: Arc::clone(kv), family: PhantomData }
    }

    fn decode(key: &str, bytes: &[u8]) -> Result<K::Value> {
        let unreadable =
            |why: String| Error::new(ErrorKind::Unreadable, format!("the catalog's `{key}` {why}"));
        let damaged = |cause| unreadable(format!("is damaged: {cause}"));
        let format = serde_json::from_slice::<Versioned<()>>(bytes).map_err(damaged)?.format;
        if format != VALUE_FORMAT {
            return Err(unreadable(format!(
                "has format {format}, and this build reads format {VALUE_FORMAT}; use the Tidegate that wrote it"
            )));
        }
        Ok(serde_json::from_slice::<Versioned<K::Value>>(bytes).map_err(damaged)?.value)
    }

    pub(super) fn get(&self, key: &K) -> Result<Option<K::Value>> {
        self.get_for_update(&mut Transaction::default(), key)
    }

    /// Reads a value, and makes `transaction` depend on its stored bytes staying as they are.
    pub(super) fn get_for_update(&self, transaction: &mut Transaction, key: &K) -> Result<Option<K::Value>> {
        let key = key.encode();
        let stored = self.kv.get(&key)?;
        let value = stored.as_ref().map(|bytes| Self::decode(&key, bytes)).transpose()?;
        transaction.expected.entry(key).or_insert(stored);
        Ok(value)
    }

    /// The entries whose keys start with `segments`, in key order.
    pub(super) fn list(&self, segments: &[&dyn Segment]) -> Result<Vec<(K, K::Value)>> {
        let decode = |(key, bytes): (String, Vec<u8>)| Ok((K::decode(&key)?, Self::decode(&key, &bytes)?));
        let mut entries =
            self.kv.list(&K::prefix(segments))?.into_iter().map(decode).collect::<Result<Vec<_>>>()?;
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    pub(super) fn put(&self, transaction: &mut Transaction, key: &K, value: &K::Value) -> Result<()> {
        let bytes =
            serde_json::to_vec(&Versioned { format: VALUE_FORMAT, value }).map_err(Error::internal)?;
        transaction.changes.insert(key.encode(), Some(bytes));
        Ok(())
    }

    /// Puts a key that must be free.
    pub(super) fn create(&self, transaction: &mut Transaction, key: &K, value: &K::Value) -> Result<()> {
        transaction.expected.insert(key.encode(), None);
        self.put(transaction, key, value)
    }

    pub(super) fn delete(&self, transaction: &mut Transaction, key: &K) {
        transaction.changes.insert(key.encode(), None);
    }
}
