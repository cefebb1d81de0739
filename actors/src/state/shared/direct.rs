//! Writes to a table that no flow owns. The caller makes one transaction at a time, with growing epochs.

use hashbrown::HashMap;
use serde::Serialize;

use super::{AGES, Change, Seal, SharedTable};
use crate::Result;
use crate::message::{ChangeKind, Epoch, EventTime};
use crate::state::key::PREFIX_BYTES;
use crate::state::{
    Family, StateTableId, VirtualNode, VirtualNodes, Write, cut_short, number_bytes, put_piece, record,
};

const BLOCK_BYTES: usize = 256 << 10;
/// Where the rows of a table with no key go, so that they are read in the order of their commits.
const UNKEYED: VirtualNode = VirtualNode(0);

/// One epoch's changes to a table, which are written at once.
pub struct Transaction<'a> {
    table: &'a SharedTable,
    epoch: Epoch,
    writes: Vec<Write>,
    blocks: Vec<Vec<u8>>,
    /// Each key that was written, as a piece.
    written: Vec<u8>,
    appended: u64,
}

fn row_of(stored: &[u8]) -> Result<&[u8]> {
    record::unwrap(stored)?.get(size_of::<u64>()..).ok_or_else(cut_short)
}

impl SharedTable {
    /// Starts the changes of `epoch`.
    pub fn begin(&self, epoch: Epoch) -> Transaction<'_> {
        Transaction {
            table: self,
            epoch,
            writes: Vec::new(),
            blocks: Vec::new(),
            written: Vec::new(),
            appended: 0,
        }
    }
}

impl Transaction<'_> {
    /// Changes the row of a stored key.
    fn replace(&mut self, key: Vec<u8>, before: Option<&[u8]>, after: Option<&[u8]>) {
        if self.blocks.last().is_none_or(|block| block.len() >= BLOCK_BYTES) {
            self.blocks.push(Vec::new());
        }
        let kinds = if before.and(after).is_some() {
            [ChangeKind::UpdateBefore, ChangeKind::UpdateAfter]
        } else {
            [ChangeKind::Delete, ChangeKind::Insert]
        };
        let (logged_key, last) = (&key[PREFIX_BYTES - 2..], self.blocks.len() - 1);
        for (kind, row) in kinds.into_iter().zip([before, after]).filter(|_| before != after) {
            row.into_iter().for_each(|row| {
                Change { kind, stamp: i64::MIN, key: logged_key, row }.write(&mut self.blocks[last])
            });
        }
        put_piece(&mut self.written, logged_key);
        self.writes.push(match after {
            Some(row) => Write::Put(key, record::wrap(&[&self.epoch.0.to_be_bytes(), row].concat())),
            None => Write::Delete(key),
        });
    }

    /// Adds a row to a table with no key.
    pub fn append(&mut self, row: &[u8]) {
        let number = u128::from(self.epoch.0) << 64 | u128::from(self.appended);
        self.appended += 1;
        self.replace(self.table.id.key(UNKEYED, &number.to_be_bytes()), None, Some(row));
    }

    /// In a table with no key, finds one copy for each first row of `changes`, and replaces it with the second.
    pub fn replace_rows<'r>(
        &mut self,
        changes: impl DoubleEndedIterator<Item = (&'r [u8], Option<&'r [u8]>)>,
    ) -> Result<()> {
        let mut wanted = HashMap::<_, Vec<_>>::new();
        changes.rev().for_each(|(before, after)| wanted.entry(before).or_default().push(after));
        if wanted.is_empty() {
            return Ok(());
        }
        let table = self.table;
        table.store.scan(Family::State, table.id.range(VirtualNodes::ALL.0), |key, value| {
            let row = row_of(value)?;
            if let Some(after) = wanted.get_mut(row).and_then(Vec::pop) {
                self.replace(key.to_vec(), Some(row), after);
            }
            Ok(true)
        })
    }

    /// In a table with a key, gives each key its row, or none. The last change of a key counts.
    pub fn put<'r>(&mut self, changes: impl Iterator<Item = (&'r [u8], Option<&'r [u8]>)>) -> Result<()> {
        let changes: Vec<_> = changes.collect();
        let keys: Vec<_> =
            changes.iter().map(|(key, _)| self.table.id.key(VirtualNode::of(key), key)).collect();
        let mut stored = vec![None; keys.len()];
        self.table
            .store
            .get_many(&keys, |place, value| row_of(value).map(|row| stored[place] = Some(row.to_vec())))?;
        let mut latest = HashMap::new();
        for ((&(key, after), stored_key), stored) in changes.iter().zip(keys).zip(&stored) {
            self.replace(stored_key, latest.insert(key, after).unwrap_or(stored.as_deref()), after);
        }
        Ok(())
    }

    /// Stores a record with the changes.
    pub fn put_record(&mut self, table: StateTableId, key: &[u8], value: &impl Serialize) -> Result<()> {
        record::put(table, key, value).map(|write| self.writes.push(write))
    }

    /// Writes it all, with no sync. With `ages`, the rows can later be forgotten by their age.
    pub fn commit(mut self, time: EventTime, ages: bool) -> Result<()> {
        let (table, before) = (self.table, Epoch(self.epoch.0 - 1));
        self.blocks.retain(|block| !block.is_empty());
        self.writes.extend(
            (0..).zip(&self.blocks).map(|(number, block)| table.block(before, UNKEYED, number, block)),
        );
        if !self.blocks.is_empty() {
            let bytes = self.blocks.iter().map(Vec::len).sum::<usize>() as u64;
            self.writes.extend(table.seal(
                UNKEYED,
                &Seal { epoch: self.epoch, before, watermark: EventTime::START, time, bytes },
            )?);
        }
        if ages && !self.written.is_empty() {
            let key = [number_bytes(time.0), self.epoch.0.to_be_bytes()].concat();
            self.writes.push(Write::Put(table.log().key(AGES, &key), record::wrap(&self.written)));
        }
        table.store.write_unsynced(&self.writes)
    }
}
