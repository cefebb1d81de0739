//! Tables that are read outside the flow that writes them: materialized views, stored tables, and output that waits for its sink.
//!
//! Beside its rows, such a table has a **log** of its changes. An epoch's changes are in **blocks**, whose keys are
//! (the epoch before, the writer, a number). Each writer ends its part with a **seal**, whose key is (the epoch, the writer).
//! Seals commit with the rows, and readers go by them, so a flow can write blocks ahead of its commit.

mod direct;
mod read;
mod trim;
mod write;

use std::ops::Range;
use std::sync::Arc;

pub use direct::Transaction;
pub use read::{Piece, PinnedTable, Position};
pub use trim::{Keep, Trimmer};
pub(crate) use write::TableWriter;

use super::key::PREFIX_BYTES;
use super::store::View;
use super::{
    KeyRange, StateTableId, Store, VirtualNode, Write, cut_short, number_bytes, put_piece, record,
    take_number, take_piece,
};
use crate::Result;
use crate::message::{ChangeKind, Epoch, EventTime};

/// Records: the last sealed epoch, and the last whose changes have left the log.
const HEAD: &[u8] = b"head";
const FLOOR: &[u8] = b"floor";
/// A record: how many times rows have gone with no change in the log.
const FORGETS: &[u8] = b"forgets";
/// The parts of the log's table.
const BLOCKS: VirtualNode = VirtualNode(0);
const SEALS: VirtualNode = VirtualNode(1);
/// For a table with a retention: the keys that an epoch wrote, by (its time, the epoch).
const AGES: VirtualNode = VirtualNode(2);
/// Rows that are only added are stored in pages of about this size.
const PAGE_BYTES: usize = 16 << 10;
/// What a key costs in the store beyond its value.
const KEY_OVERHEAD_BYTES: usize = 64;

const STAMPED: u8 = 4;

/// How a table holds its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Keeping {
    /// A flow only adds rows, in pages. A key is (the epoch before the page's, its number), and may be written ahead of its commit.
    /// A value is changes as the log has them, so that a row is as late in a backfill.
    Appended,
    /// A flow keeps one row for each key.
    Keyed,
    /// A flow keeps a bag. A key is a row, and its value the number of copies.
    Counted,
    /// Statements write it. A key is the primary key or else (the epoch, a number), and a value is (the epoch, the row as a piece).
    /// With no primary key, the rows of one write share pages, each under its last row's key, until one of a page's rows changes.
    Direct,
    /// There is only the log.
    Nothing,
}

/// Names such a table.
#[derive(Clone)]
pub struct SharedTable {
    /// Where it is.
    pub store: Arc<Store>,
    /// Its rows. The next part is its log.
    pub id: StateTableId,
    /// How it holds them.
    pub keeping: Keeping,
}

/// One change in a block: a byte for its kind, perhaps a stamp, and two pieces.
struct LoggedChange<'a> {
    kind: ChangeKind,
    stamp: i64,
    /// Its row's virtual node and key.
    key: &'a [u8],
    row: &'a [u8],
}

impl<'a> LoggedChange<'a> {
    fn write(&self, block: &mut Vec<u8>) {
        let is_stamped = self.stamp != i64::MIN;
        block.push(self.kind as u8 | if is_stamped { STAMPED } else { 0 });
        block.extend(is_stamped.then(|| number_bytes(self.stamp)).into_iter().flatten());
        put_piece(block, self.key);
        put_piece(block, self.row);
    }

    fn read(block: &mut &'a [u8]) -> Result<Self> {
        let flags = *block.split_off_first().ok_or_else(cut_short)?;
        let stamp = if flags & STAMPED == 0 { i64::MIN } else { take_number(block)? };
        Ok(Self {
            kind: ChangeKind::ALL[usize::from(flags % STAMPED)],
            stamp,
            key: take_piece(block)?,
            row: take_piece(block)?,
        })
    }
}

struct Seal {
    epoch: Epoch,
    /// What its blocks' keys start with.
    before: Epoch,
    watermark: EventTime,
    /// On the wall clock.
    time: EventTime,
    bytes: u64,
}

fn epoch_at(bytes: &[u8]) -> Result<Epoch> {
    bytes.first_chunk().map(|&bytes| Epoch(u64::from_be_bytes(bytes))).ok_or_else(cut_short)
}

impl Seal {
    fn read(key: &[u8], value: &[u8]) -> Result<Self> {
        let mut value = record::unwrap(value)?;
        let mut next = || take_number(&mut value);
        Ok(Self {
            epoch: epoch_at(&key[PREFIX_BYTES..])?,
            before: Epoch(next()? as u64),
            watermark: EventTime(next()?),
            time: EventTime(next()?),
            bytes: next()? as u64,
        })
    }
}

impl SharedTable {
    fn log(&self) -> StateTableId {
        self.id.part(1)
    }

    /// The keys in a part of the log that start with one of `epochs`.
    fn epochs(&self, part: VirtualNode, epochs: Range<u64>) -> KeyRange {
        self.log().key(part, &epochs.start.to_be_bytes())..self.log().key(part, &epochs.end.to_be_bytes())
    }

    fn block(&self, before: Epoch, writer: VirtualNode, number: u32, changes: &[u8]) -> Write {
        let key = [&before.0.to_be_bytes()[..], &writer.0.to_be_bytes(), &number.to_be_bytes()].concat();
        Write::Put(self.log().key(BLOCKS, &key), record::wrap(changes))
    }

    fn seal(&self, writer: VirtualNode, seal: &Seal) -> Result<[Write; 2]> {
        let key = [&seal.epoch.0.to_be_bytes()[..], &writer.0.to_be_bytes()].concat();
        let value = [
            seal.before.0 as i64,
            seal.watermark.0,
            seal.time.0,
            (seal.bytes as usize + 2 * KEY_OVERHEAD_BYTES) as i64,
        ]
        .map(number_bytes)
        .concat();
        Ok([
            Write::Put(self.log().key(SEALS, &key), record::wrap(&value)),
            record::put(self.log(), HEAD, &seal.epoch)?,
        ])
    }

    /// Visits the seals of the epochs after `epoch`, until `visit` returns false.
    fn seals(&self, view: &View<'_>, epoch: Epoch, mut visit: impl FnMut(Seal) -> bool) -> Result<()> {
        view.scan(self.epochs(SEALS, epoch.0.saturating_add(1)..u64::MAX), |key, value| {
            Ok(visit(Seal::read(key, value)?))
        })
    }

    fn mark(&self, view: &View<'_>, name: &[u8]) -> Result<Epoch> {
        Ok(record::get_in(view, self.log(), name)?.unwrap_or_default())
    }

    /// The last epoch that changed it.
    pub fn head(&self) -> Result<Epoch> {
        self.store.view(|view| self.mark(view, HEAD))
    }

    /// Whether `epoch` is where the log starts, or one that it holds.
    pub fn has_epoch(&self, epoch: Epoch) -> Result<bool> {
        self.store.view(|view| {
            let mut found = epoch == self.mark(view, FLOOR)?;
            self.seals(view, Epoch(epoch.0.saturating_sub(1)), |seal| {
                found |= seal.epoch == epoch;
                false
            })?;
            Ok(found)
        })
    }

    /// The last epoch in the log that is after `after` and no later than `last`, and when it was sealed.
    pub fn last_sealed(&self, after: Epoch, last: Epoch) -> Result<Option<(Epoch, EventTime)>> {
        let mut found = None;
        self.store.view(|view| {
            self.seals(view, after, |seal| {
                found = Some((seal.epoch, seal.time)).filter(|_| seal.epoch <= last).or(found);
                seal.epoch <= last
            })
        })?;
        Ok(found)
    }

    /// The earliest epoch after which the log has every change.
    pub fn floor(&self) -> Result<Epoch> {
        self.store.view(|view| self.mark(view, FLOOR))
    }
}

#[cfg(test)]
mod tests;
