//! Rows under each key that are only ever added: the state of a join's append-only side.
//!
//! Adding a row reads nothing. A commit writes a key's new rows as *segments*: a stored key is the operator's key
//! and then the segment's arrival, and a value is its rows, as pieces. A key with too many rows is read in pages.

use metrics::Counter;

use super::hot::{Held, HotKeys};
use super::run::ROW_BYTES;
use super::{
    Arrivals, Checkpoint, Slot, StateSpace, StateTable, VirtualNode, joined, prefix_end, put_piece,
    take_piece,
};
use crate::Result;
use crate::memory::{Pool, Reservation};
use crate::message::EventTime;
use crate::metrics::STATE_READS;

const SEGMENT_BYTES: usize = 64 << 10;
/// One key's stored rows are cached up to this part of the cache's share.
const CACHE_SHARE_PER_KEY: usize = 16;

/// Where a key's stored rows are.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Stored {
    #[default]
    Cached,
    Unread,
    TooMany,
}

#[derive(Default)]
struct Rows {
    pieces: Vec<u8>,
    /// How many of those bytes the table has.
    written: usize,
    stored: Stored,
}

impl Held for Rows {
    fn heap_bytes(&self) -> usize {
        self.pieces.capacity()
    }

    fn is_nothing(&self) -> bool {
        self.stored == Stored::Cached && self.pieces.is_empty()
    }
}

/// Where the scan of a key goes on. It holds until another key is used or the epoch ends.
pub(crate) struct Resume {
    /// The stored key of a segment, or `None` for the rows in memory.
    segment: Option<Vec<u8>>,
    offset: usize,
}

/// Visits pieces from `offset` on. If `visit` stops it, returns the offset of the next.
fn visit_from(pieces: &[u8], offset: usize, visit: &mut impl FnMut(&[u8]) -> bool) -> Result<Option<usize>> {
    let mut rest = &pieces[offset..];
    while !rest.is_empty() {
        if !visit(take_piece(&mut rest)?) {
            return Ok(Some(pieces.len() - rest.len()));
        }
    }
    Ok(None)
}

pub(crate) struct AppendedRows {
    table: StateTable,
    keys: HotKeys<Rows>,
    arrivals: Arrivals,
    max_cached_bytes: usize,
    dirty_bytes: usize,
    dirty_memory: Reservation,
    reads: Counter,
}

impl AppendedRows {
    /// No key may be the start of another, which holds for encoded rows of one type.
    pub(crate) fn open(space: &StateSpace<'_>, part: u8) -> Result<Self> {
        let (table, environment) = (space.table(part)?, space.environment);
        Ok(Self {
            keys: HotKeys::over(&table, environment),
            table,
            arrivals: space.arrivals(),
            max_cached_bytes: environment.memory.share_bytes() / CACHE_SHARE_PER_KEY,
            dirty_bytes: 0,
            dirty_memory: environment.reserve(Pool::Dirty),
            reads: environment.metrics.counter(STATE_READS),
        })
    }

    fn add(&mut self, key: &[u8]) -> Slot {
        let stored = if self.keys.may_be_stored(key) { Stored::Unread } else { Stored::Cached };
        self.keys.add(key, Rows { stored, ..Rows::default() })
    }

    /// Readies keys that are about to be used, so that the processor waits for all their memory at once.
    pub(crate) fn warm<'k>(&mut self, keys: impl Iterator<Item = &'k [u8]>) {
        if self.keys.are_many() {
            let slots = self.keys.find_all(&Vec::from_iter(keys));
            let firsts = slots.iter().flatten().filter_map(|&slot| self.keys.get(slot).pieces.first());
            std::hint::black_box(firsts.fold(0, |all, first| all ^ first));
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, key: &[u8], row: &[u8]) {
        let slot = self.keys.find(key).unwrap_or_else(|| self.add(key));
        let pieces = &mut self.keys.change(slot).pieces;
        let (length, capacity) = (pieces.len(), pieces.capacity());
        pieces.reserve(size_of::<u32>() + row.len());
        put_piece(pieces, row);
        self.dirty_bytes += pieces.len() - length;
        self.keys.heap_bytes += pieces.capacity() - capacity;
    }

    /// Puts a key's stored rows before those in memory, unless they are too many.
    fn load(&mut self, slot: Slot) -> Result<()> {
        self.reads.increment(1);
        let ((key, rows), mut pieces) = (self.keys.get_mut(slot), Vec::new());
        self.table.scan(VirtualNode::of(key), key, prefix_end(key).as_deref(), |_, segment| {
            pieces.extend_from_slice(segment);
            pieces.len() <= self.max_cached_bytes
        })?;
        if pieces.len() > self.max_cached_bytes {
            rows.stored = Stored::TooMany;
            return Ok(());
        }
        let (written, freed) = (pieces.len(), rows.heap_bytes());
        pieces.extend_from_slice(&rows.pieces);
        let added = pieces.capacity();
        *rows = Rows { pieces, written, stored: Stored::Cached };
        self.keys.heap_bytes = self.keys.heap_bytes + added - freed;
        Ok(())
    }

    /// Visits a key's rows in the order of their arrival. If `visit` returns false, it says where to go on.
    #[inline]
    pub(crate) fn scan(
        &mut self,
        key: &[u8],
        resume: Option<Resume>,
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<Resume>> {
        let slot = match self.keys.find(key) {
            Some(slot) => slot,
            None if self.keys.may_be_stored(key) => self.add(key),
            None => return Ok(None),
        };
        if self.keys.get(slot).stored == Stored::Unread {
            self.load(slot)?;
        }
        let rows = self.keys.get(slot);
        let Resume { segment, mut offset } = resume.unwrap_or_else(|| Resume {
            segment: (rows.stored == Stored::TooMany).then(|| key.to_vec()),
            offset: 0,
        });
        if let Some(from) = segment {
            self.reads.increment(1);
            let mut stopped = Ok(None);
            self.table.scan(VirtualNode::of(key), &from, prefix_end(key).as_deref(), |stored, pieces| {
                let next = visit_from(pieces, std::mem::take(&mut offset), &mut visit);
                stopped =
                    next.map(|next| next.map(|offset| Resume { segment: Some(stored.to_vec()), offset }));
                matches!(stopped, Ok(None))
            })?;
            if !matches!(stopped, Ok(None)) {
                return stopped;
            }
        }
        Ok(visit_from(&rows.pieces, offset, &mut visit)?.map(|offset| Resume { segment: None, offset }))
    }

    /// Reports its size to the memory budget, and evicts if that is spent. Call it after a chunk's work.
    pub(crate) fn account(&mut self) {
        self.keys.account();
        self.dirty_memory.resize(self.dirty_bytes + self.keys.dirty().len() * 2 * ROW_BYTES);
    }

    pub(crate) fn commit(&mut self, checkpoint: &mut Checkpoint) -> Result<()> {
        let mut scratch = Vec::new();
        for slot in self.keys.dirty().to_vec() {
            let (key, rows) = self.keys.get_mut(slot);
            let mut rest = &rows.pieces[rows.written..];
            while !rest.is_empty() {
                let segment = rest;
                if rest.len() <= SEGMENT_BYTES {
                    rest = &[];
                }
                while !rest.is_empty() && segment.len() - rest.len() < SEGMENT_BYTES {
                    take_piece(&mut rest)?;
                }
                let stored_key = joined(&mut scratch, &[key, &self.arrivals.next()]);
                self.table.insert(
                    VirtualNode::of(key),
                    stored_key,
                    &segment[..segment.len() - rest.len()],
                )?;
            }
            rows.written = rows.pieces.len();
            if rows.written > self.max_cached_bytes {
                rows.stored = Stored::TooMany;
            }
            if rows.stored != Stored::Cached {
                let freed = std::mem::replace(rows, Rows { stored: rows.stored, ..Rows::default() });
                self.keys.heap_bytes -= freed.heap_bytes();
            }
        }
        self.keys.clean();
        self.dirty_bytes = 0;
        self.account();
        self.table.commit(EventTime::START, checkpoint)
    }
}
