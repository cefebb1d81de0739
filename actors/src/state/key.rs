//! Where a row lives in the store.
//!
//! A stored key is the owner's id (4 bytes), the table's number (4), the virtual node (2) and
//! the primary key. Numbers are big-endian, so an owner, a table and a virtual node are each one range.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

/// Stored keys from an inclusive start to an exclusive end.
pub type KeyRange = Range<Vec<u8>>;

/// The bytes that all rows of a table share: its id, and the high byte of the virtual node, which is zero.
pub(super) const TABLE_BYTES: usize = 9;
/// The bytes of a stored key before its primary key.
pub(super) const PREFIX_BYTES: usize = 10;

/// Names a state table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StateTableId {
    /// The id of the flow or catalog table whose removal removes this table.
    pub owner: u32,
    /// The table's number within its owner.
    pub number: u32,
}

impl StateTableId {
    /// How many tables one operator may have.
    pub const PARTS: u8 = 8;

    /// The table in which a flow keeps the records that are no operator's.
    pub fn ledger(flow: u32) -> Self {
        Self { owner: flow, number: 0 }
    }

    /// One of an operator's tables, of which this is part 0. The part is the top byte of the number.
    pub fn part(self, part: u8) -> Self {
        Self { number: self.number | u32::from(part) << 24, ..self }
    }

    /// The keys of its rows and its records.
    pub fn all_keys(self) -> KeyRange {
        self.range(0..VirtualNode::RECORDS.0 + 1)
    }

    #[inline]
    pub(super) fn prefix(self, vnode: VirtualNode) -> [u8; PREFIX_BYTES] {
        let mut prefix = [0; PREFIX_BYTES];
        prefix[..4].copy_from_slice(&self.owner.to_be_bytes());
        prefix[4..8].copy_from_slice(&self.number.to_be_bytes());
        prefix[8..].copy_from_slice(&vnode.0.to_be_bytes());
        prefix
    }

    pub(super) fn key(self, vnode: VirtualNode, primary_key: &[u8]) -> Vec<u8> {
        [&self.prefix(vnode), primary_key].concat()
    }

    /// The keys of the virtual nodes `nodes`.
    pub(super) fn range(self, nodes: Range<u16>) -> KeyRange {
        self.key(VirtualNode(nodes.start), &[])..self.key(VirtualNode(nodes.end), &[])
    }
}

/// A fixed slice of the key space: the unit in which state moves between workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct VirtualNode(pub u16);

impl VirtualNode {
    /// How many there are, and so the most workers. Part of the storage format.
    pub const COUNT: u16 = 256;
    /// Holds a table's records, past all its rows.
    pub(super) const RECORDS: Self = Self(Self::COUNT);

    /// The node of an encoded key: the top byte of its XXH3-64 hash. Part of the storage format.
    pub fn of(key: &[u8]) -> Self {
        Self((xxh3_64(key) >> 56) as u16)
    }

    /// Which of `workers` owns this node.
    pub fn worker(self, workers: usize) -> usize {
        usize::from(self.0) * workers / usize::from(Self::COUNT)
    }
}

/// The consecutive virtual nodes that one actor owns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VirtualNodes(pub(super) Range<u16>);

impl VirtualNodes {
    /// Every node.
    pub const ALL: Self = Self(0..VirtualNode::COUNT);

    /// The nodes of `worker` among `workers`.
    pub fn of_worker(worker: usize, workers: usize) -> Self {
        let first = |worker: usize| (worker * usize::from(VirtualNode::COUNT)).div_ceil(workers) as u16;
        Self(first(worker)..first(worker + 1))
    }

    /// The lowest node.
    pub fn first(&self) -> VirtualNode {
        VirtualNode(self.0.start)
    }

    /// Whether `vnode` is among them.
    pub fn contains(&self, vnode: VirtualNode) -> bool {
        self.0.contains(&vnode.0)
    }

    /// Each node, ascending.
    pub fn iter(&self) -> impl Iterator<Item = VirtualNode> + use<> {
        self.0.clone().map(VirtualNode)
    }
}

/// One of the partitions that a cluster makes of a flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Share {
    /// From 0.
    pub index: u32,
    /// How many there are.
    pub count: u32,
}

impl Share {
    /// The nodes that it owns.
    pub fn vnodes(self) -> VirtualNodes {
        VirtualNodes::of_worker(self.index as usize, self.count as usize)
    }

    /// Whether it is the one that reads the part of an input that has this number.
    pub fn takes(self, number: u64) -> bool {
        number % u64::from(self.count) == u64::from(self.index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_is_owned_by_the_worker_that_it_is_routed_to() {
        for workers in 1..=usize::from(VirtualNode::COUNT) {
            let owned: Vec<_> = (0..workers)
                .flat_map(|worker| {
                    VirtualNodes::of_worker(worker, workers).iter().map(move |vnode| (vnode, worker))
                })
                .collect();
            let routed: Vec<_> =
                VirtualNodes::ALL.iter().map(|vnode| (vnode, vnode.worker(workers))).collect();
            assert_eq!(owned, routed);
        }
    }

    #[test]
    fn the_hash_is_xxh3() {
        // XXH3-64 of no bytes is 0x2d06800538d394c2.
        assert_eq!(VirtualNode::of(b""), VirtualNode(0x2d));
    }
}
