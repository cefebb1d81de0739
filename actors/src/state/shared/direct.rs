//! Writes to a table that no flow owns. The caller makes one transaction at a time, with growing epochs.

use hashbrown::HashMap;
use serde::Serialize;

use super::{AGES, LoggedChange, PAGE_BYTES, Seal, SharedTable, epoch_at};
use crate::Result;
use crate::message::{ChangeKind, Epoch, EventTime};
use crate::state::key::PREFIX_BYTES;
use crate::state::{
    Family, StateTableId, VirtualNode, VirtualNodes, Write, cut_short, number_bytes, put_piece, record,
    take_piece,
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
    /// The key of each row that was written, as a piece.
    written: Vec<u8>,
    appended: u64,
    /// The appended rows that are in no page yet, as pieces.
    page: Vec<u8>,
}

/// The epoch in a stored value, and its rows as pieces.
fn parts_of(stored: &[u8]) -> Result<(Epoch, &[u8])> {
    let value = record::unwrap(stored)?;
    Ok((epoch_at(value)?, &value[size_of::<u64>()..]))
}

fn put(key: Vec<u8>, epoch: Epoch, row: &[u8]) -> Write {
    let mut value = record::wrap(&epoch.0.to_be_bytes());
    put_piece(&mut value, row);
    Write::Put(key, value)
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
            page: Vec::new(),
        }
    }
}

impl Transaction<'_> {
    /// Adds a change to the log. Its key is a virtual node and what follows that in a stored key.
    fn log(&mut self, key: &[u8], before: Option<&[u8]>, after: Option<&[u8]>) {
        if self.blocks.last().is_none_or(|block| block.len() >= BLOCK_BYTES) {
            self.blocks.push(Vec::new());
        }
        let kinds = if before.and(after).is_some() {
            [ChangeKind::UpdateBefore, ChangeKind::UpdateAfter]
        } else {
            [ChangeKind::Delete, ChangeKind::Insert]
        };
        let last = self.blocks.len() - 1;
        for (kind, row) in kinds.into_iter().zip([before, after]).filter(|_| before != after) {
            row.into_iter().for_each(|row| {
                LoggedChange { kind, stamp: i64::MIN, key, row }.write(&mut self.blocks[last])
            });
        }
        put_piece(&mut self.written, key);
    }

    /// Changes the row of a stored key.
    fn replace(&mut self, key: Vec<u8>, before: Option<&[u8]>, after: Option<&[u8]>) {
        self.log(&key[PREFIX_BYTES - 2..], before, after);
        self.writes.push(match after {
            Some(row) => put(key, self.epoch, row),
            None => Write::Delete(key),
        });
    }

    /// Adds a row to a table with no key.
    pub fn append(&mut self, row: &[u8]) {
        let mut key = [0; 2 + size_of::<u128>()];
        key[..2].copy_from_slice(&UNKEYED.0.to_be_bytes());
        key[2..].copy_from_slice(&self.number(self.appended).to_be_bytes());
        self.log(&key, None, Some(row));
        self.appended += 1;
        put_piece(&mut self.page, row);
        if self.page.len() >= PAGE_BYTES {
            self.end_page();
        }
    }

    fn number(&self, row: u64) -> u128 {
        u128::from(self.epoch.0) << 64 | u128::from(row)
    }

    fn end_page(&mut self) {
        if !self.page.is_empty() {
            let key = self.table.id.key(UNKEYED, &self.number(self.appended - 1).to_be_bytes());
            let mut value = record::wrap(&self.epoch.0.to_be_bytes());
            value.append(&mut self.page);
            self.writes.push(Write::Put(key, value));
        }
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
            let ((epoch, mut pieces), mut rows) = (parts_of(value)?, Vec::new());
            while !pieces.is_empty() {
                let row = take_piece(&mut pieces)?;
                rows.push((row, wanted.get_mut(row).and_then(Vec::pop)));
            }
            if rows.iter().all(|(_, change)| change.is_none()) {
                return Ok(true);
            }
            // Each row gets its own key, as it now has its own age.
            let last = u128::from_be_bytes(*key.last_chunk().ok_or_else(cut_short)?);
            for (number, (row, change)) in (last + 1 - rows.len() as u128..).zip(rows) {
                let key = table.id.key(UNKEYED, &number.to_be_bytes());
                match change {
                    Some(after) => self.replace(key, Some(row), after),
                    None => self.writes.push(put(key, epoch, row)),
                }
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
        self.table.store.get_many(&keys, |place, value| {
            stored[place] = Some(take_piece(&mut parts_of(value)?.1)?.to_vec());
            Ok(())
        })?;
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

    /// Its epoch.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Makes another write with the changes.
    pub fn add(&mut self, write: Write) {
        self.writes.push(write);
    }

    /// Writes it all, with no sync. With `ages`, the rows can later be forgotten by their age.
    pub fn commit(mut self, time: EventTime, ages: bool) -> Result<()> {
        self.end_page();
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
