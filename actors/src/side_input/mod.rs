//! Side inputs: tables that operators look rows up in.
//!
//! The coordinator puts a version of each on every barrier, and operators switch to it there, so all
//! actors of a flow see one version in an epoch. They read through the engine's one [`SideInputCache`].

mod cache;
mod reader;
#[cfg(test)]
mod tests;
mod versions;

use std::sync::Arc;

pub use cache::{Bundle, CacheMetrics, SideInputCache, Token, Window};
pub(crate) use reader::Probe;
pub use reader::Reader;
pub(crate) use versions::Attached;
pub use versions::{Freshness, SideInputSpec, Version, Versions, committed_versions};

use crate::Result;
use crate::rejects::Rejects;
use crate::state::{put_piece, take_piece};

/// The encoded rows of one key, which may be none. A clone shares them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rows(Arc<[u8]>);

impl Rows {
    /// Adds a row to bytes from which [`Self::from_bytes`] makes a list.
    pub fn push(bytes: &mut Vec<u8>, row: &[u8]) {
        put_piece(bytes, row);
    }

    /// The list that [`Self::as_bytes`] or [`Self::push`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        if bytes.is_empty() { Self::default() } else { Self(bytes.into()) }
    }

    /// Each row after its length.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The rows.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut bytes = self.as_bytes();
        std::iter::from_fn(move || take_piece(&mut bytes).ok())
    }
}

impl<R: AsRef<[u8]>> FromIterator<R> for Rows {
    fn from_iter<I: IntoIterator<Item = R>>(rows: I) -> Self {
        let mut bytes = Vec::new();
        rows.into_iter().for_each(|row| Self::push(&mut bytes, row.as_ref()));
        Self::from_bytes(&bytes)
    }
}

/// A side input at one committed version, which stays readable until this is dropped.
pub trait Snapshot: Send + Sync {
    /// Names the version. Two with one name have the same rows.
    fn version(&self) -> &[u8];

    /// Whether a read never waits for a disk.
    fn is_in_memory(&self) -> bool;

    /// The rows of each of the first keys: of all if they are small, and always of one.
    fn read(&self, keys: &[&[u8]]) -> Result<Vec<Rows>>;

    /// The records that were set aside when this version was loaded.
    fn rejects(&self) -> Option<Rejects> {
        None
    }
}

/// Where the versions of a side input come from.
pub trait SideInput: Send + Sync {
    /// Waits until a version is complete: the `checkpointed` one if that can be had, or else the newest.
    fn open(&self, checkpointed: Option<&[u8]>, is_cancelled: &dyn Fn() -> bool)
    -> Result<Arc<dyn Snapshot>>;

    /// The newest complete version. It is asked only after [`Self::open`], and does not wait.
    fn newest(&self) -> Result<Arc<dyn Snapshot>>;

    /// A count that grows after [`Self::newest`] has changed.
    fn changes(&self) -> u64;
}
