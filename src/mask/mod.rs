//! Sets of row ids, as indexes use them to leave rows out and to combine predicates.
//!
//! A row id is a fragment in its high 32 bits and an offset in its low ones. In an index, the fragment
//! is a source file and the offset is a row of that file.
//!
//! ```
//! use tidegate::mask::{RowIdMask, RowIdTreeMap};
//!
//! let mut deleted = RowIdTreeMap::new();
//! deleted.insert_fragment(1);
//! let matches = RowIdMask::from_allowed([7, 1 << 32].into_iter().collect());
//! let mask = matches & RowIdMask::from_block(deleted);
//! assert_eq!(mask.selected_indices([1 << 32, 7, 8]), [1]);
//! assert!(RowIdMask::from_arrow(&mask.into_arrow())?.selected(7));
//! # Ok::<(), tidegate::Error>(())
//! ```

mod set;
#[cfg(test)]
mod tests;

use std::ops::{BitAnd, BitOr, Not};

use arrow::array::{Array, BinaryArray};
pub use set::RowIdTreeMap;

use crate::error::{Error, ErrorKind, Result};

/// Selects the rows that are allowed and not blocked. With no allow list, all are allowed.
///
/// `&`, `|` and `!` are those of sets. SQL's `NOT` is not `!`, since it also leaves out rows whose predicate is NULL.
#[derive(Debug, Clone, Default)]
pub struct RowIdMask {
    allow_list: Option<RowIdTreeMap>,
    block_list: Option<RowIdTreeMap>,
}

fn unreadable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Data, format!("this is not the Arrow form of a row-id mask: {why}"))
}

impl RowIdMask {
    /// Selects every row, as the default does.
    pub fn all_rows() -> Self {
        Self::default()
    }

    /// Selects no row.
    pub fn allow_nothing() -> Self {
        Self::from_allowed(RowIdTreeMap::new())
    }

    /// Selects only `rows`.
    pub fn from_allowed(rows: RowIdTreeMap) -> Self {
        Self { allow_list: Some(rows), block_list: None }
    }

    /// Selects all but `rows`.
    pub fn from_block(rows: RowIdTreeMap) -> Self {
        Self { allow_list: None, block_list: Some(rows) }
    }

    /// The rows that are allowed, unless all are.
    pub fn allow_list(&self) -> Option<&RowIdTreeMap> {
        self.allow_list.as_ref()
    }

    /// The rows that are blocked.
    pub fn block_list(&self) -> Option<&RowIdTreeMap> {
        self.block_list.as_ref()
    }

    /// Whether it selects a row.
    pub fn selected(&self, row_id: u64) -> bool {
        self.allow_list.as_ref().is_none_or(|allowed| allowed.contains(row_id))
            && self.block_list.as_ref().is_none_or(|blocked| !blocked.contains(row_id))
    }

    /// The positions, among `row_ids`, of those that it selects.
    pub fn selected_indices(&self, row_ids: impl IntoIterator<Item = u64>) -> Vec<usize> {
        row_ids.into_iter().enumerate().filter(|&(_, id)| self.selected(id)).map(|(index, _)| index).collect()
    }

    /// Blocks `rows` too.
    #[must_use]
    pub fn also_block(self, rows: RowIdTreeMap) -> Self {
        Self { block_list: Some(self.block_list.unwrap_or_default() | &rows), ..self }
    }

    /// Adds `rows` to the allow list, if there is one. A row that is blocked stays blocked.
    #[must_use]
    pub fn also_allow(self, rows: RowIdTreeMap) -> Self {
        Self { allow_list: self.allow_list.map(|allowed| allowed | &rows), ..self }
    }

    /// About how many bytes of memory it takes, its lists included.
    pub fn deep_size(&self) -> usize {
        size_of::<Self>()
            + self.allow_list.iter().chain(&self.block_list).map(RowIdTreeMap::heap_size).sum::<usize>()
    }

    /// Two items: the block list and the allow list, each null if it is absent.
    ///
    /// An item is little-endian: a `u32` count, and then for each fragment, ascending, a `u32` id, a `u32`
    /// length and a portable Roaring bitmap of that length. A whole fragment has the length 0.
    pub fn into_arrow(self) -> BinaryArray {
        [self.block_list, self.allow_list]
            .iter()
            .map(|list| list.as_ref().map(RowIdTreeMap::encode))
            .collect()
    }

    /// The mask that [`Self::into_arrow`] made `array` of. Anything else is an error of the kind [`ErrorKind::Data`].
    pub fn from_arrow(array: &BinaryArray) -> Result<Self> {
        if array.len() != 2 {
            return Err(unreadable(format_args!("it has {} items, not 2", array.len())));
        }
        let list = |item| array.is_valid(item).then(|| RowIdTreeMap::decode(array.value(item))).transpose();
        Ok(Self { block_list: list(0).map_err(unreadable)?, allow_list: list(1).map_err(unreadable)? })
    }

    /// What it selects, or else what it does not.
    fn into_one_list(self) -> Result<RowIdTreeMap, RowIdTreeMap> {
        let blocked = self.block_list.unwrap_or_default();
        match self.allow_list {
            Some(allowed) => Ok(allowed - &blocked),
            None => Err(blocked),
        }
    }
}

impl BitAnd for RowIdMask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        match (self.into_one_list(), other.into_one_list()) {
            (Ok(a), Ok(b)) => Self::from_allowed(a & &b),
            (Ok(allowed), Err(blocked)) | (Err(blocked), Ok(allowed)) => {
                Self::from_allowed(allowed - &blocked)
            }
            (Err(a), Err(b)) => Self::from_block(a | &b),
        }
    }
}

impl BitOr for RowIdMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        !(!self & !other)
    }
}

impl Not for RowIdMask {
    type Output = Self;

    fn not(self) -> Self {
        self.into_one_list().map_or_else(Self::from_allowed, Self::from_block)
    }
}
