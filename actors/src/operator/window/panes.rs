//! Panes, their keys, and the index of those that are open.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;

use super::Windows;
use crate::message::EventTime;
use crate::operator::aggregate::Slot;
use crate::state::{StateTable, TIME_BYTES, VirtualNode, decode_time, encode_time};
use crate::{Error, Result};

/// The rows that count for exactly the windows ending from `first_end` to `last_end`.
/// A row that missed some of its windows is in a pane that starts later.
///
/// A group's key is (expiry, `first_end`, group keys...). The expiry is 1 ms before `last_end`, so
/// cleaning what is strictly below the watermark removes a pane just when its last window closes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pane {
    /// The end of the first window.
    pub first_end: i64,
    /// The end of the last window.
    pub last_end: i64,
}

impl Pane {
    /// The types of a pane's key columns.
    pub const TYPES: [DataType; 2] = [DataType::Int64, DataType::Int64];
    /// The size of those columns. The rest of a key decides its virtual node, so that all panes
    /// of a group meet in one actor.
    pub const KEY_BYTES: usize = 2 * TIME_BYTES;

    pub(super) fn of_window(end: i64) -> Self {
        Self { first_end: end, last_end: end }
    }

    /// The pane that a group's key starts with.
    pub fn of_key(key: &[u8]) -> Result<Self> {
        match (decode_time(key), key.get(TIME_BYTES..).and_then(decode_time)) {
            (Some(expiry), Some(first_end)) => {
                Ok(Self { first_end: first_end.0, last_end: expiry.0.saturating_add(1) })
            }
            _ => Err(Error::Corrupt("a window's key has no pane".to_owned())),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first_end > self.last_end
    }

    pub(super) fn expiry(&self) -> EventTime {
        EventTime(self.last_end - 1)
    }

    /// The key of `group` in this pane.
    pub(super) fn key(&self, group: &[u8]) -> Vec<u8> {
        [&encode_time(self.expiry())[..], &encode_time(EventTime(self.first_end)), group].concat()
    }

    /// The least key that is above all of this pane's.
    pub(super) fn end_key(&self) -> Vec<u8> {
        Self { first_end: self.first_end + 1, ..*self }.key(&[])
    }
}

/// Where a pane's groups are.
#[derive(Debug, Default)]
pub(super) struct PaneGroups {
    /// Those in memory.
    pub(super) slots: Vec<Slot>,
    /// Whether the state table has groups that are not in memory.
    pub(super) spilled: bool,
    /// A bit for each virtual node in which the state table has any.
    stored: [u64; VirtualNode::COUNT as usize / 64],
}

impl PaneGroups {
    pub(super) fn mark_stored(&mut self, vnode: VirtualNode) {
        self.stored[usize::from(vnode.0) / 64] |= 1 << (vnode.0 % 64);
    }

    pub(super) fn is_stored_in(&self, vnode: VirtualNode) -> bool {
        self.stored[usize::from(vnode.0) / 64] >> (vnode.0 % 64) & 1 == 1
    }
}

/// The open panes, by their first window.
pub(super) type Panes = BTreeMap<Pane, PaneGroups>;

/// Finds the panes of `table` with one seek for each pane and virtual node.
pub(super) fn recover(table: &StateTable) -> Result<Panes> {
    let mut panes = Panes::new();
    for vnode in table.vnodes().iter().filter(|_| !table.is_known_empty()) {
        let mut from = Some(encode_time(EventTime::START).to_vec());
        while let Some(key) = from.take() {
            let mut next = None;
            table.scan(vnode, &key, None, |key, _| {
                next = Some(Pane::of_key(key));
                false
            })?;
            if let Some(pane) = next.transpose()? {
                let groups = panes.entry(pane).or_default();
                groups.spilled = true;
                groups.mark_stored(vnode);
                from = Some(pane.end_key());
            }
        }
    }
    Ok(panes)
}

/// How many windows have rows in `table` and are not closed.
pub fn count_open_windows(table: &StateTable, windows: Windows) -> Result<u64> {
    let mut next_end = windows.first_end_after(table.cleaned_watermark().0);
    let mut count = 0;
    for pane in recover(table)?.keys() {
        let first_end = pane.first_end.max(next_end);
        if first_end <= pane.last_end {
            count += ((pane.last_end - first_end) / windows.slide_ms + 1) as u64;
            next_end = pane.last_end + windows.slide_ms;
        }
    }
    Ok(count)
}
