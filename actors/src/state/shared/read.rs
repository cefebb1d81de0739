//! Reads a shared table: its rows as of one commit, or its rows and then its changes.
//!
//! A **backfill** holds no snapshot. It reads a page of rows only when it has read the log to its head, and of the
//! log it takes only changes to the rows that it has passed. So it can stop and resume anywhere while writes go on.

use std::sync::Arc;

use arrow::array::Int64Array;
use serde::{Deserialize, Serialize};

use super::{BLOCKS, FLOOR, FORGETS, HEAD, Keeping, LoggedChange, PREFIX_BYTES, SharedTable, epoch_at};
use crate::message::{ChangeKind, Chunk, Epoch, EventTime};
use crate::state::store::{Pin, View};
use crate::state::{RowCodec, VirtualNode, cut_short, record, successor, take_number, take_piece};
use crate::{Error, Result};

const PIECE_BYTES: usize = 1 << 20;
/// Where a stored key has its virtual node.
const VNODE_OFFSET: usize = PREFIX_BYTES - 2;

/// How far a reader is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The last epoch that it has read whole; absent before its first read.
    pub epoch: Option<Epoch>,
    /// The last block that it has read of a later one.
    block: Option<Vec<u8>>,
    /// During a backfill, the least key that it has not passed.
    backfill: Option<Vec<u8>>,
}

impl Position {
    /// Before all rows.
    pub const START: Self = Self { epoch: None, block: None, backfill: Some(Vec::new()) };

    /// Before the changes that follow `epoch`.
    pub fn after(epoch: Epoch) -> Self {
        Self { epoch: Some(epoch), block: None, backfill: None }
    }

    /// Whether it has yet to pass some rows.
    pub fn is_backfilling(&self) -> bool {
        self.backfill.is_some()
    }

    /// Whether it has read any change after `epoch`.
    pub fn is_past(&self, epoch: Epoch) -> bool {
        (self.epoch, self.block.is_some()) > (Some(epoch), false)
    }

    /// The epoch that the table is as of, if what was read adds up to one.
    pub fn whole_epoch(&self) -> Option<Epoch> {
        self.epoch.filter(|_| self.block.is_none() && self.backfill.is_none())
    }
}

/// Encoded changes.
#[derive(Debug, Default)]
pub struct Piece {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    kinds: Vec<ChangeKind>,
    stamps: Vec<i64>,
    /// The writer's watermark after them, if that is known.
    pub watermark: Option<EventTime>,
    /// The latest epoch that they are from, unless they are rows of a backfill.
    pub epoch: Option<Epoch>,
}

impl Piece {
    fn push(&mut self, kind: ChangeKind, stamp: i64, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.ends.push(self.bytes.len());
        self.kinds.push(kind);
        self.stamps.push(stamp);
    }

    fn is_full(&self, rows: usize) -> bool {
        self.ends.len() >= rows || self.bytes.len() >= PIECE_BYTES
    }

    /// Whether it has no change.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The changes, as columns.
    pub fn decode(self, codec: &RowCodec) -> Result<Chunk> {
        let rows = [0]
            .into_iter()
            .chain(self.ends.iter().copied())
            .zip(&self.ends)
            .map(|(start, &end)| &self.bytes[start..end]);
        let stamps =
            self.stamps.iter().any(|&stamp| stamp != i64::MIN).then(|| Int64Array::from(self.stamps));
        Ok(Chunk::new(codec.decode(rows)?, self.ends.len())?.with_kinds(self.kinds).with_stamps(stamps))
    }
}

/// A table as of one commit.
pub struct PinnedTable {
    table: SharedTable,
    pin: Pin,
    /// That commit's epoch.
    pub head: Epoch,
    /// How often its retention had removed rows. With the head, it tells its rows.
    pub forgets: u64,
}

impl PinnedTable {
    /// Hands its rows to `take`, about `rows` at a time, until that returns false.
    pub fn scan(&self, rows: usize, mut take: impl FnMut(Piece) -> Result<bool>) -> Result<()> {
        let mut next = Some(Vec::new());
        while let Some(from) = next {
            let mut piece = Piece::default();
            // `take` may wait for a client, and the store cannot open anew during a view.
            next = self.pin.view(|view| self.table.fill(view, self.head, &from, rows, &mut piece))?;
            if !piece.is_empty() && !take(piece)? {
                break;
            }
        }
        Ok(())
    }

    /// The rows that have some encoded keys.
    pub fn get<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) -> Result<Piece> {
        self.pin.view(|view| {
            let mut piece = Piece::default();
            for key in keys.into_iter().map(|key| self.table.id.key(VirtualNode::of(key), key)) {
                view.get(&key)?
                    .map_or(Ok(()), |value| self.table.add_row(self.head, &key, &value, &mut piece))?;
            }
            Ok(piece)
        })
    }
}

impl SharedTable {
    /// Adds the rows of a stored key and value, unless they were written ahead of a commit after `head`.
    fn add_row(&self, head: Epoch, key: &[u8], value: &[u8], piece: &mut Piece) -> Result<()> {
        let (key, mut value) = (&key[PREFIX_BYTES..], record::unwrap(value)?);
        let (copies, row) = match self.keeping {
            Keeping::Appended if epoch_at(key)? >= head => return Ok(()),
            Keeping::Appended => {
                while !value.is_empty() {
                    LoggedChange::read(&mut value)
                        .map(|change| piece.push(change.kind, change.stamp, change.row))?;
                }
                return Ok(());
            }
            Keeping::Counted => (take_number(&mut value)?, key),
            Keeping::Direct => {
                value.split_off(..size_of::<u64>()).ok_or_else(cut_short)?;
                while !value.is_empty() {
                    piece.push(ChangeKind::Insert, i64::MIN, take_piece(&mut value)?);
                }
                return Ok(());
            }
            Keeping::Keyed | Keeping::Nothing => (1, value),
        };
        (0..copies).for_each(|_| piece.push(ChangeKind::Insert, i64::MIN, row));
        Ok(())
    }

    /// Adds the rows from the key `from` on, until the piece has about `rows`. Returns where the next piece starts.
    fn fill(
        &self,
        view: &View<'_>,
        head: Epoch,
        from: &[u8],
        rows: usize,
        piece: &mut Piece,
    ) -> Result<Option<Vec<u8>>> {
        let (all, mut next) = (self.id.range(0..VirtualNode::COUNT), None);
        view.scan([&all.start[..VNODE_OFFSET], from].concat()..all.end, |key, value| {
            self.add_row(head, key, value, piece)?;
            next = piece.is_full(rows).then(|| successor(&key[VNODE_OFFSET..]));
            Ok(next.is_none())
        })?;
        Ok(next)
    }

    /// Hands the rows of one commit to `take`, about `rows` at a time, until that returns false.
    pub fn scan(&self, rows: usize, take: impl FnMut(Piece) -> Result<bool>) -> Result<()> {
        self.pin()?.scan(rows, take)
    }

    /// Keeps its last commit readable.
    pub fn pin(&self) -> Result<PinnedTable> {
        let pin = Pin::new(&self.store)?;
        let (head, forgets) =
            pin.view(|view| Ok((self.mark(view, HEAD)?, record::get_in(view, self.log(), FORGETS)?)))?;
        Ok(PinnedTable { table: self.clone(), pin, head, forgets: forgets.unwrap_or(0) })
    }

    /// The row that has an encoded key.
    pub fn get(&self, key: &[u8]) -> Result<Piece> {
        let (key, mut piece) = (self.id.key(VirtualNode::of(key), key), Piece::default());
        if let Some(value) = self.store.view(|view| view.get(&key))? {
            self.add_row(Epoch::default(), &key, &value, &mut piece)?;
        }
        Ok(piece)
    }

    /// The next changes after `position`, which moves: about `rows` of them, from at most `epochs` epochs.
    pub fn read(&self, position: &mut Position, rows: usize, epochs: usize) -> Result<Piece> {
        Arc::clone(&self.store).view(|view| {
            let head = self.mark(view, HEAD)?;
            let (done, mut piece) = (*position.epoch.get_or_insert(head), Piece::default());
            if done < self.mark(view, FLOOR)? {
                return Err(Error::Input(format!("the changes after epoch {} have left its log; read it afresh, or raise its 'log.retention' and 'log.max-size'", done.0)));
            } else if done < head {
                self.read_log(view, position, (rows, epochs), &mut piece)?;
            }
            if position.epoch >= Some(head) && let Some(from) = position.backfill.take() {
                position.backfill = self.fill(view, head, &from, rows, &mut piece)?;
                self.seals(view, Epoch(head.0.saturating_sub(1)), |seal| {
                    piece.watermark = piece.watermark.max(Some(seal.watermark));
                    true
                })?;
            }
            piece.watermark = piece.watermark.filter(|_| !position.is_backfilling());
            Ok(piece)
        })
    }

    fn read_log(
        &self,
        view: &View<'_>,
        position: &mut Position,
        (rows, epochs): (usize, usize),
        piece: &mut Piece,
    ) -> Result<()> {
        // Each epoch's last seal, with the greatest watermark of its seals.
        let (mut sealed, mut bytes) = (Vec::<super::Seal>::new(), 0);
        self.seals(view, position.epoch.unwrap_or_default(), |mut seal| {
            match sealed.pop_if(|last| last.epoch == seal.epoch) {
                Some(other) => seal.watermark = seal.watermark.max(other.watermark),
                None if sealed.len() == epochs || bytes >= PIECE_BYTES as u64 => return false,
                None => {}
            }
            bytes += seal.bytes;
            sealed.push(seal);
            true
        })?;
        let (Some(first), Some(last)) = (sealed.first(), sealed.last()) else { return Ok(()) };
        let mut blocks = self.epochs(BLOCKS, first.before.0..last.epoch.0);
        if let Some(block) = &position.block {
            blocks.start = self.log().key(BLOCKS, &successor(block));
        }
        let (mut taken, mut unread) = (None, None);
        view.scan(blocks, |key, value| {
            let before = epoch_at(&key[PREFIX_BYTES..])?;
            if piece.is_full(rows) {
                unread = Some(before);
                return Ok(false);
            }
            let mut block = record::unwrap(value)?;
            while !block.is_empty() {
                let LoggedChange { kind, stamp, key, row } = LoggedChange::read(&mut block)?;
                if position.backfill.as_ref().is_none_or(|from| key < &from[..]) {
                    piece.push(kind, stamp, row);
                }
            }
            taken = Some((before, key[PREFIX_BYTES..].to_vec()));
            Ok(true)
        })?;
        let whole = sealed.partition_point(|seal| unread.is_none_or(|unread| seal.before < unread));
        position.epoch = sealed[..whole].last().map(|seal| seal.epoch).or(position.epoch);
        position.block = taken.filter(|&(before, _)| Some(before) == unread).map(|(_, key)| key);
        piece.watermark = sealed[..whole].iter().map(|seal| seal.watermark).max();
        piece.epoch =
            if position.block.is_some() { sealed.get(whole).map(|seal| seal.epoch) } else { position.epoch };
        Ok(())
    }
}
