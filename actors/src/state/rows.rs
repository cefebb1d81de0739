//! Rows that are not on disk yet, and how a scan merges them with those that are.

use std::collections::{BTreeMap, btree_map};
use std::iter::Peekable;
use std::ops::Bound;

use super::KeyRange;
use crate::memory::Reservation;

/// Stored keys and their stored values, or `None` for a delete.
pub(super) type Rows = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// What a row of [`Rows`] costs beyond its bytes: two vectors in a half-full tree node.
pub(super) const ROW_OVERHEAD_BYTES: usize = 112;

/// One table's changes in an epoch that has ended. The commit holds the only strong reference,
/// so the rows and their memory go as soon as they are on disk.
#[derive(Debug)]
pub struct SealedRows {
    pub(super) rows: Rows,
    pub(super) _memory: Reservation,
}

type Layer<'a> = btree_map::Range<'a, Vec<u8>, Option<Vec<u8>>>;

/// The merge of several layers of rows. Where layers share a key, the first has the last word.
pub(super) struct Overlay<'a> {
    layers: Vec<Peekable<Layer<'a>>>,
}

impl<'a> Overlay<'a> {
    pub(super) fn new(newest_first: impl Iterator<Item = &'a Rows>, range: &KeyRange) -> Self {
        let bounds = (Bound::Included(&range.start[..]), Bound::Excluded(&range.end[..]));
        Self { layers: newest_first.map(|rows| rows.range::<[u8], _>(bounds).peekable()).collect() }
    }

    /// The next row, unless its key is above `limit`.
    pub(super) fn next_up_to(&mut self, limit: &[u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
        let heads = self.layers.iter_mut().filter_map(|layer| layer.peek().copied());
        // Of equal keys, `min_by_key` keeps the first.
        let (key, value) = heads.min_by_key(|&(key, _)| key).filter(|(key, _)| &key[..] <= limit)?;
        for layer in &mut self.layers {
            layer.next_if(|&(head, _)| head == key);
        }
        Some((key, value.as_deref()))
    }
}
