//! Reads a window that is not wholly in memory from the state table, a bounded slice at a time.

use super::panes::{Pane, Panes};
use crate::Result;
use crate::operator::aggregate::{Groups, StoredGroups};
use crate::state::VirtualNode;

/// A cursor over one window's groups, by virtual node and then by group key.
pub(super) struct SpilledWindow {
    pub(super) end: i64,
    vnode: VirtualNode,
    /// The least group key of this virtual node that has not been read.
    from: Vec<u8>,
}

impl SpilledWindow {
    pub(super) fn new(end: i64, stored: &StoredGroups) -> Self {
        Self { end, vnode: stored.table.vnodes().first(), from: Vec::new() }
    }

    pub(super) fn is_done(&self, stored: &StoredGroups) -> bool {
        !stored.table.vnodes().contains(self.vnode)
    }

    /// Merges about `rows` more stored rows into `merged`. Each group that it adds is complete.
    pub(super) fn read(
        &mut self,
        stored: &StoredGroups,
        panes: &Panes,
        rows: usize,
        merged: &mut Groups,
    ) -> Result<()> {
        let in_window = panes.iter().take_while(|(pane, _)| pane.first_end <= self.end);
        let here: Vec<&Pane> =
            in_window.filter_map(|(pane, groups)| groups.is_stored_in(self.vnode).then_some(pane)).collect();
        let rows_per_pane = (rows / here.len().max(1)).max(1);
        // A pane that has more rows than were read limits how far groups are known to be complete.
        let mut limit: Option<Vec<u8>> = None;
        let mut found: Vec<(Vec<u8>, Vec<u8>)> = Vec::new();
        for pane in here {
            let to = limit.as_ref().map_or_else(|| pane.end_key(), |limit| pane.key(limit));
            let full = found.len() + rows_per_pane;
            stored.table.scan(self.vnode, &pane.key(&self.from), Some(&to), |key, value| {
                let group = key[Pane::KEY_BYTES..].to_vec();
                if found.len() == full {
                    limit = Some(group);
                    return false;
                }
                found.push((group, value.to_vec()));
                true
            })?;
        }
        found.retain(|(group, _)| limit.as_ref().is_none_or(|limit| group < limit));
        if limit.is_none() {
            self.vnode.0 += 1;
        }
        self.from = limit.unwrap_or_default();
        if found.is_empty() {
            return Ok(());
        }
        let slots = merged.intern(found.iter().map(|(group, _)| Pane::of_window(self.end).key(group)));
        merged.accumulators.merge(&slots, &stored.values.decode(found.iter().map(|(_, value)| &value[..]))?)
    }
}
