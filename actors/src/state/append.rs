//! A table that only grows, and whose epochs may be larger than memory.
//!
//! A row's key is (the epoch before its own, its number in that epoch). One record, the **horizon**, holds
//! the last epoch that committed any row, so a row is committed exactly if its key starts below that.
//! This lets rows go to the store ahead of their commit. Readers pass over them, and recovery deletes them.

use std::sync::Arc;

use super::{Family, StateTableId, Store, VirtualNode, VirtualNodes, Write, record, scan_committed};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::memory::{Pool, Reservation};
use crate::message::Epoch;
use crate::operator::Environment;

const HORIZON: &[u8] = b"horizon";
/// The most bytes of rows that one actor holds back for the commit.
const MAX_HELD_BYTES: usize = 4 << 20;

/// One actor's writer of such a table.
pub struct AppendTable {
    store: Arc<Store>,
    id: StateTableId,
    /// No other actor writes to it.
    vnode: VirtualNode,
    last_epoch: Epoch,
    /// In this epoch.
    appended: u64,
    held: Vec<Write>,
    held_bytes: usize,
    memory: Reservation,
}

impl AppendTable {
    /// Opens the table for a run that resumes from the epoch `start`, and deletes what `vnodes` hold beyond its commits.
    pub fn open(
        environment: &Environment,
        id: StateTableId,
        vnodes: &VirtualNodes,
        start: Epoch,
    ) -> Result<Self> {
        let store = Arc::clone(&environment.store);
        let (horizon, mut writes) = match record::get::<Epoch>(&store, id, HORIZON)? {
            Some(horizon) => (horizon, Vec::new()),
            None => (Epoch::default(), vec![record::put(id, HORIZON, &Epoch::default())?]),
        };
        for vnode in vnodes.iter() {
            let uncommitted = id.key(vnode, &horizon.0.to_be_bytes())..id.key(VirtualNode(vnode.0 + 1), &[]);
            store.scan(Family::State, uncommitted.clone(), |_, _| {
                writes.push(Write::DeleteRange(uncommitted.clone()));
                Ok(false)
            })?;
        }
        store.write(Family::State, &writes)?;
        Ok(Self {
            store,
            id,
            vnode: vnodes.first(),
            last_epoch: start,
            appended: 0,
            held: Vec::new(),
            held_bytes: 0,
            memory: environment.reserve(Pool::Dirty),
        })
    }

    /// Adds encoded rows.
    pub fn append<'a>(&mut self, rows: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        for row in rows {
            let number = u128::from(self.last_epoch.0) << 64 | u128::from(self.appended);
            let (key, value) = (self.id.key(self.vnode, &number.to_be_bytes()), record::wrap(row));
            self.held_bytes += size_of::<Write>() + key.len() + value.len();
            self.held.push(Write::Put(key, value));
            self.appended += 1;
        }
        if self.held_bytes > MAX_HELD_BYTES.min(self.memory.budget().share_bytes() / 16) {
            self.held_bytes = 0;
            self.store.write(Family::State, &std::mem::take(&mut self.held))?;
        }
        self.memory.resize(self.held_bytes);
        Ok(())
    }

    /// Ends `epoch`.
    pub fn commit(&mut self, epoch: Epoch, checkpoint: &mut Checkpoint) -> Result<()> {
        if std::mem::take(&mut self.appended) > 0 {
            checkpoint.writes.append(&mut self.held);
            checkpoint.put_record(self.id, HORIZON, &epoch)?;
        }
        (self.last_epoch, self.held_bytes) = (epoch, 0);
        self.memory.resize(0);
        Ok(())
    }
}

/// Visits the values of the committed rows of an [`AppendTable`] or of a state table, as of one commit, until `visit` returns false.
pub fn scan_values(
    store: &Store,
    id: StateTableId,
    mut visit: impl FnMut(&[u8]) -> Result<bool>,
) -> Result<()> {
    let horizon = record::get::<Epoch>(store, id, HORIZON)?.map(|horizon| horizon.0.to_be_bytes());
    scan_committed(store, id, |key, value| {
        if horizon.is_none_or(|horizon| key < &horizon[..]) { visit(value) } else { Ok(true) }
    })
}
