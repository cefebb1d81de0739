//! Rows that are not on disk yet, and how a scan merges them with those that are.

use std::collections::{BTreeMap, btree_map};
use std::iter::Peekable;
use std::ops::{Bound, Range};

use super::KeyRange;
use super::key::TABLE_BYTES;
use super::run::{Change, Run};
use crate::memory::Reservation;

/// Stored keys and their stored values, or `None` for a delete.
type Tree = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// What a row of a [`Tree`] costs beyond its bytes: two vectors in a half-full node.
const TREE_ROW_BYTES: usize = 112;

/// The changes of the current epoch. Most are never read before it ends, and so never enter the tree.
#[derive(Default)]
pub(super) struct Dirty {
    /// Those since the last read.
    pub(super) unread: Run,
    pub(super) tree: Tree,
    tree_bytes: usize,
}

impl Dirty {
    pub(super) fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.tree.is_empty()
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.unread.size_bytes() + self.tree_bytes
    }

    /// Moves all changes to the tree.
    pub(super) fn make_readable(&mut self) {
        for (key, value) in std::mem::take(&mut self.unread).iter() {
            let size = |value: Option<&[u8]>| TREE_ROW_BYTES + key.len() + value.map_or(0, <[u8]>::len);
            self.tree_bytes += size(value);
            if let Some(replaced) = self.tree.insert(key.to_vec(), value.map(<[u8]>::to_vec)) {
                self.tree_bytes -= size(replaced.as_deref());
            }
        }
    }

    pub(super) fn into_sorted(self) -> Run {
        let (older_from, mut run) = (self.unread.len(), self.unread);
        for (key, value) in self.tree {
            match value {
                Some(value) => run.push(&[&key], Some(&[&value])),
                None => run.push(&[&key], None),
            }
        }
        if older_from > 0 {
            run.sort(TABLE_BYTES, older_from);
        }
        run
    }
}

/// One table's changes in an epoch that has ended. The commit holds the only strong reference,
/// so the rows and their memory go as soon as they are on disk.
#[derive(Debug)]
pub struct SealedRows {
    /// Sorted, and not empty.
    pub(super) rows: Run,
    pub(super) _memory: Reservation,
}

impl SealedRows {
    pub(crate) fn changes(&self) -> impl Iterator<Item = super::Change<'_>> {
        use super::Change::{Delete, Put};
        self.rows.iter().map(|(key, value)| value.map_or(Delete(key), |value| Put(key, value)))
    }
}

/// The merge of the dirty rows and sealed epochs. Where they share a key, the newest has the last word.
pub(super) struct Overlay<'a> {
    dirty: Peekable<btree_map::Range<'a, Vec<u8>, Option<Vec<u8>>>>,
    sealed: Vec<(&'a Run, Range<usize>)>,
}

impl<'a> Overlay<'a> {
    pub(super) fn new(
        dirty: &'a Tree,
        newest_first: impl Iterator<Item = &'a Run>,
        range: &KeyRange,
    ) -> Self {
        let bounds = (Bound::Included(&range.start[..]), Bound::Excluded(&range.end[..]));
        Self {
            dirty: dirty.range::<[u8], _>(bounds).peekable(),
            sealed: newest_first.map(|run| (run, run.places_of(range))).collect(),
        }
    }

    /// The next row, unless its key is above `limit`.
    pub(super) fn next_up_to(&mut self, limit: &[u8]) -> Option<Change<'a>> {
        let dirty = self.dirty.peek().map(|&(key, value)| (&key[..], value.as_deref()));
        let sealed = self.sealed.iter().filter_map(|&(run, ref places)| Some(run.at(places.clone().next()?)));
        // Of equal keys, `min_by_key` keeps the first.
        let (key, value) =
            dirty.into_iter().chain(sealed).min_by_key(|&(key, _)| key).filter(|&(key, _)| key <= limit)?;
        self.dirty.next_if(|&(head, _)| head == key);
        for (run, places) in &mut self.sealed {
            places.start += usize::from(places.start < places.end && run.at(places.start).0 == key);
        }
        Some((key, value))
    }
}
