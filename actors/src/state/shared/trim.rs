//! Removes the old end of a log, and rows that are past their retention.

use super::{AGES, BLOCKS, FLOOR, FORGETS, HEAD, PREFIX_BYTES, SEALS, SharedTable, epoch_at};
use crate::Result;
use crate::message::{Epoch, EventTime};
use crate::state::{Family, Write, number_bytes, record, take_piece};

/// The most rows that one call forgets.
const FORGET_ROWS: usize = 50_000;

/// What a log keeps.
#[derive(Debug, Clone, Copy)]
pub struct Keep {
    /// Every later epoch, whatever its age and size.
    pub after: Epoch,
    /// Others, if they are no older than this
    pub since: EventTime,
    /// and among the last this many bytes.
    pub bytes: u64,
}

/// Knows the size of one log, so that each trim reads only its two ends.
#[derive(Debug, Default)]
pub struct Trimmer {
    counted: Epoch,
    bytes: u64,
}

impl Trimmer {
    /// Removes the epochs that `keep` does not cover. The last seals stay, since they hold the watermark.
    pub fn trim(&mut self, table: &SharedTable, keep: Keep) -> Result<()> {
        let (floor, last, freed, head) = table.store.view(|view| {
            let floor = table.mark(view, FLOOR)?;
            table.seals(view, self.counted.max(floor), |seal| {
                (self.counted, self.bytes) = (seal.epoch, self.bytes + seal.bytes);
                true
            })?;
            let (mut last, mut freed) = (floor, 0);
            table.seals(view, floor, |seal| {
                let goes = seal.epoch == last
                    || (seal.epoch <= keep.after
                        && (seal.time < keep.since || self.bytes - freed > keep.bytes));
                (last, freed) = if goes { (seal.epoch, freed + seal.bytes) } else { (last, freed) };
                goes
            })?;
            Ok((floor, last, freed, table.mark(view, HEAD)?))
        })?;
        if last > floor {
            let ranges =
                [table.epochs(BLOCKS, floor.0..last.0), table.epochs(SEALS, floor.0..head.0.min(last.0 + 1))];
            let writes = ranges.into_iter().filter(|range| !range.is_empty()).map(Write::DeleteRange);
            table.store.write_unsynced(
                &writes.chain([record::put(table.log(), FLOOR, &last)?]).collect::<Vec<_>>(),
            )?;
            self.bytes -= freed;
        }
        Ok(())
    }
}

impl SharedTable {
    /// Deletes, with no change in the log, some rows that were last written before `time` and in an epoch up to `read`.
    /// No transaction may be under way. Returns whether more are due.
    pub fn forget(&self, time: EventTime, read: Epoch) -> Result<bool> {
        let (mut keys, mut epochs, mut writes) = (Vec::new(), Vec::new(), Vec::new());
        let prefix = self.id.key(AGES, &[]);
        self.store.scan(
            Family::State,
            self.log().key(AGES, &[])..self.log().key(AGES, &number_bytes(time.0)),
            |key, value| {
                let (epoch, mut written) =
                    (epoch_at(&key[PREFIX_BYTES + size_of::<i64>()..])?, record::unwrap(value)?);
                while epoch <= read && !written.is_empty() {
                    keys.push([&prefix[..PREFIX_BYTES - 2], take_piece(&mut written)?].concat());
                    epochs.push(epoch);
                }
                writes.extend((epoch <= read).then(|| Write::Delete(key.to_vec())));
                Ok(epoch <= read && keys.len() < FORGET_ROWS)
            },
        )?;
        self.store.get_many(&keys, |place, value| {
            writes.extend(
                (epoch_at(record::unwrap(value)?)? == epochs[place])
                    .then(|| Write::Delete(keys[place].clone())),
            );
            Ok(())
        })?;
        if !writes.is_empty() {
            let forgets: u64 = record::get(&self.store, self.log(), FORGETS)?.unwrap_or(0);
            writes.push(record::put(self.log(), FORGETS, &(forgets + 1))?);
        }
        self.store.write_unsynced(&writes).map(|()| keys.len() >= FORGET_ROWS)
    }
}
