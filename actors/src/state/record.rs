//! Stored values and small records.
//!
//! Every stored value starts with one byte, its format version. A record is a value whose body is
//! JSON: a source's position, a sink's intent, a rejected row. Records belong to no virtual node.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::key::PREFIX_BYTES;
use super::store::View;
use super::{Family, StateTableId, Store, VirtualNode, Write};
use crate::{Error, Result};

pub(super) const VALUE_FORMAT: u8 = 1;

/// The stored form of a value.
pub(super) fn wrap(body: &[u8]) -> Vec<u8> {
    [&[VALUE_FORMAT], body].concat()
}

/// The body of a stored value.
pub(super) fn unwrap(stored: &[u8]) -> Result<&[u8]> {
    match stored.split_first() {
        Some((&VALUE_FORMAT, body)) => Ok(body),
        Some((format, _)) => Err(Error::Corrupt(format!(
            "a value has format {format}, and this build reads format {VALUE_FORMAT}; use the Tidegate that wrote it"
        ))),
        None => Err(Error::Corrupt("a value is empty".to_owned())),
    }
}

fn decode<T: DeserializeOwned>(stored: &[u8]) -> Result<T> {
    serde_json::from_slice(unwrap(stored)?)
        .map_err(|cause| Error::Corrupt(format!("a record does not decode: {cause}")))
}

/// The write that stores a record.
pub fn put(table: StateTableId, key: &[u8], value: &impl Serialize) -> Result<Write> {
    let body = serde_json::to_vec(value).map_err(|cause| Error::Internal(cause.to_string()))?;
    Ok(Write::Put(table.key(VirtualNode::RECORDS, key), wrap(&body)))
}

/// The write that removes a record.
pub fn delete(table: StateTableId, key: &[u8]) -> Write {
    Write::Delete(table.key(VirtualNode::RECORDS, key))
}

/// One committed record.
pub fn get<T: DeserializeOwned>(store: &Store, table: StateTableId, key: &[u8]) -> Result<Option<T>> {
    store.get(Family::State, &table.key(VirtualNode::RECORDS, key))?.map(|stored| decode(&stored)).transpose()
}

/// One record of a view.
pub(super) fn get_in<T: DeserializeOwned>(
    view: &View<'_>,
    table: StateTableId,
    key: &[u8],
) -> Result<Option<T>> {
    view.get(&table.key(VirtualNode::RECORDS, key))?.map(|stored| decode(&stored)).transpose()
}

/// The committed records whose keys start with `prefix`, in key order, each with the rest of its key.
pub fn list<T: DeserializeOwned>(
    store: &Store,
    table: StateTableId,
    prefix: &[u8],
) -> Result<Vec<(Vec<u8>, T)>> {
    let records = VirtualNode::RECORDS;
    let mut found = Vec::new();
    store.scan(
        Family::State,
        table.key(records, prefix)..table.key(VirtualNode(records.0 + 1), &[]),
        |key, value| {
            let Some(rest) = key[PREFIX_BYTES..].strip_prefix(prefix) else { return Ok(false) };
            found.push((rest.to_vec(), decode(value)?));
            Ok(true)
        },
    )?;
    Ok(found)
}

/// The write that stores a record whose body is not JSON.
pub fn put_bytes(table: StateTableId, key: &[u8], body: &[u8]) -> Write {
    Write::Put(table.key(VirtualNode::RECORDS, key), wrap(body))
}

/// Visits the keys and the bodies of such records from the key `from` on, until `visit` returns false.
pub fn scan_bytes(
    store: &Store,
    table: StateTableId,
    from: &[u8],
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
) -> Result<()> {
    let records = VirtualNode::RECORDS;
    let keys = table.key(records, from)..table.key(VirtualNode(records.0 + 1), &[]);
    store.scan(Family::State, keys, |key, value| visit(&key[PREFIX_BYTES..], unwrap(value)?))
}
