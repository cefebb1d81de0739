//! Changes to the store, owned and borrowed.

use rocksdb::{ColumnFamily, WriteBatch};

use super::KeyRange;

/// One change to the store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Write {
    /// Stores a value under a key.
    Put(Vec<u8>, Vec<u8>),
    /// Removes a key.
    Delete(Vec<u8>),
    /// Removes a range of keys.
    DeleteRange(KeyRange),
}

impl Write {
    pub(crate) fn as_change(&self) -> Change<'_> {
        match self {
            Self::Put(key, value) => Change::Put(key, value),
            Self::Delete(key) => Change::Delete(key),
            Self::DeleteRange(range) => Change::DeleteRange(&range.start, &range.end),
        }
    }
}

/// A [`Write`] that borrows its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change<'a> {
    /// A key and its value.
    Put(&'a [u8], &'a [u8]),
    /// A key.
    Delete(&'a [u8]),
    /// A range's start and its end.
    DeleteRange(&'a [u8], &'a [u8]),
}

impl Change<'_> {
    pub(super) fn add_to(self, batch: &mut WriteBatch, family: &ColumnFamily) {
        match self {
            Self::Put(key, value) => batch.put_cf(family, key, value),
            Self::Delete(key) => batch.delete_cf(family, key),
            Self::DeleteRange(start, end) => batch.delete_range_cf(family, start, end),
        }
    }
}
