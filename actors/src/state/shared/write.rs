//! One actor's writer of a shared table.

use super::{BLOCKS, HEAD, KEY_OVERHEAD_BYTES, Keeping, LoggedChange, PAGE_BYTES, Seal, SharedTable};
use crate::Result;
use crate::clock::Clock;
use crate::memory::{Pool, Reservation};
use crate::message::{ChangeKind, Epoch, EventTime};
use crate::state::{
    Checkpoint, Environment, Family, StateTable, VirtualNode, VirtualNodes, Write, number_bytes, record,
    take_number,
};

/// The most bytes that one actor holds back for the commit. One watermark can release any number of rows,
/// and other writers wait while a batch is written.
const MAX_HELD_BYTES: usize = 256 << 10;
const BLOCK_BYTES: usize = 256 << 10;

pub(crate) struct TableWriter {
    table: SharedTable,
    /// Its name in the log, and where the rows that it appends go.
    vnode: VirtualNode,
    /// For rows that change.
    rows: StateTable,
    clock: Clock,
    /// Whether it is a partition's. That has no readers of its log, and may write nothing ahead.
    is_journaled: bool,
    last_epoch: Epoch,
    sealed_watermark: EventTime,
    /// In this epoch.
    pages: u64,
    blocks: u32,
    logged_bytes: usize,
    page: Vec<u8>,
    block: Vec<u8>,
    held: Vec<Write>,
    held_bytes: usize,
    memory: Reservation,
}

impl SharedTable {
    /// Deletes what a run wrote ahead of a commit that never came. The next run resumes from `epoch`.
    pub fn recover(&self, epoch: Epoch) -> Result<()> {
        let from = epoch.0.to_be_bytes();
        let appended = VirtualNodes::ALL.iter().filter(|_| self.keeping == Keeping::Appended);
        let rows =
            appended.map(|vnode| self.id.key(vnode, &from)..self.id.key(VirtualNode(vnode.0 + 1), &[]));
        let mut writes = Vec::new();
        for range in rows.chain([self.epochs(BLOCKS, epoch.0..u64::MAX)]) {
            self.store.scan(Family::State, range.clone(), |_, _| {
                writes.push(Write::DeleteRange(range.clone()));
                Ok(false)
            })?;
        }
        self.store.write_unsynced(&writes)
    }
}

impl TableWriter {
    pub(crate) fn open(environment: &Environment, table: SharedTable, vnodes: VirtualNodes) -> Result<Self> {
        Ok(Self {
            vnode: vnodes.first(),
            rows: StateTable::open(environment, table.id, vnodes, None)?,
            table,
            clock: environment.clock.clone(),
            is_journaled: environment.share.is_some(),
            last_epoch: environment.resumed_from,
            sealed_watermark: EventTime::START,
            pages: 0,
            blocks: 0,
            logged_bytes: 0,
            page: Vec::new(),
            block: Vec::new(),
            held: Vec::new(),
            held_bytes: 0,
            memory: environment.reserve(Pool::Dirty),
        })
    }

    /// The row that a keyed table has for `key`.
    pub(crate) fn row(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut row = None;
        self.rows
            .get_many([(VirtualNode::of(key), key)].into_iter(), |_, value| row = Some(value.to_vec()))
            .map(|()| row)
    }

    /// Applies a change. `key` is the row's encoded key, if the table has one. False for the retraction of a row that a bag lacks.
    pub(crate) fn change(&mut self, kind: ChangeKind, stamp: i64, key: &[u8], row: &[u8]) -> Result<bool> {
        let page = self.page_key();
        let (vnode, key) = match self.table.keeping {
            Keeping::Appended => (self.vnode, &page[..]),
            Keeping::Keyed => (VirtualNode::of(key), key),
            Keeping::Counted => (VirtualNode::of(key), row),
            Keeping::Direct | Keeping::Nothing => (self.vnode, &[][..]),
        };
        match (self.table.keeping, kind) {
            (Keeping::Appended, _) => {
                LoggedChange { kind, stamp, key: &[], row }.write(&mut self.page);
                if self.page.len() >= PAGE_BYTES {
                    self.end_page();
                }
            }
            (Keeping::Keyed, ChangeKind::Insert | ChangeKind::UpdateAfter) => {
                self.rows.update(vnode, key, row)?
            }
            (Keeping::Keyed, ChangeKind::Delete) => self.rows.delete(vnode, key)?,
            (Keeping::Counted, _) => {
                let mut copies = Ok(0);
                self.rows
                    .get_many([(vnode, key)].into_iter(), |_, mut value| copies = take_number(&mut value))?;
                match copies? + kind.sign() {
                    ..0 => return Ok(false),
                    0 => self.rows.delete(vnode, key)?,
                    copies => self.rows.update(vnode, key, &number_bytes(copies))?,
                }
            }
            _ => {}
        }
        if self.is_journaled {
            return Ok(true);
        }
        LoggedChange { kind, stamp, key: &[&vnode.0.to_be_bytes(), key].concat(), row }
            .write(&mut self.block);
        if self.block.len() >= BLOCK_BYTES && kind != ChangeKind::UpdateBefore {
            self.end_block();
        }
        Ok(true)
    }

    fn hold(&mut self, write: Write, bytes: usize) {
        self.held.push(write);
        self.held_bytes += size_of::<Write>() + KEY_OVERHEAD_BYTES + bytes;
    }

    fn page_key(&self) -> [u8; 16] {
        (u128::from(self.last_epoch.0) << 64 | u128::from(self.pages)).to_be_bytes()
    }

    fn end_page(&mut self) {
        let page = Write::Put(self.table.id.key(self.vnode, &self.page_key()), record::wrap(&self.page));
        self.hold(page, self.page.len());
        self.pages += 1;
        self.page.clear();
    }

    fn end_block(&mut self) {
        let block = self.table.block(self.last_epoch, self.vnode, self.blocks, &self.block);
        self.hold(block, self.block.len());
        self.blocks += 1;
        self.logged_bytes += self.block.len();
        self.block.clear();
    }

    /// Reports its size to the memory budget, and writes ahead if it holds much. Call it after a chunk's changes.
    pub(crate) fn account(&mut self) -> Result<()> {
        if !self.is_journaled && self.held_bytes > MAX_HELD_BYTES.min(self.memory.budget().share_bytes() / 16)
        {
            self.held_bytes = 0;
            self.table.store.write_unsynced(&std::mem::take(&mut self.held))?;
        }
        self.memory.resize(self.held_bytes + self.page.len() + self.block.len());
        self.rows.account();
        Ok(())
    }

    /// Ends `epoch`, and tells whether it has anything for readers.
    pub(crate) fn commit(
        &mut self,
        epoch: Epoch,
        watermark: EventTime,
        checkpoint: &mut Checkpoint,
    ) -> Result<bool> {
        if !self.page.is_empty() {
            self.end_page();
        }
        if !self.block.is_empty() {
            self.end_block();
        }
        if self.is_journaled && self.pages > 0 {
            checkpoint.writes.extend(self.held.drain(..).chain([record::put(
                self.table.log(),
                HEAD,
                &epoch,
            )?]));
        }
        let has_news = !self.is_journaled && (self.blocks > 0 || watermark > self.sealed_watermark);
        if has_news {
            let seal = Seal {
                epoch,
                before: self.last_epoch,
                watermark,
                time: self.clock.now(),
                bytes: self.logged_bytes as u64,
            };
            checkpoint.writes.extend(self.held.drain(..).chain(self.table.seal(self.vnode, &seal)?));
        }
        (self.last_epoch, self.sealed_watermark) = (epoch, watermark);
        (self.pages, self.blocks, self.logged_bytes, self.held_bytes) = (0, 0, 0, 0);
        self.memory.resize(0);
        self.rows.commit(EventTime::START, checkpoint).map(|()| has_news)
    }
}
