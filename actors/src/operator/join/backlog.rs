//! The rows that a regular join has put off, so that a barrier could [pass](crate::pace).
//!
//! Only inserts are put off, since they can be joined in any order. A row's key is its side and its arrival.
//! Its value is whether it can match, its join key as a piece, and its values.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray};
use metrics::Counter;

use super::RIGHT;
use crate::Result;
use crate::message::{Chunk, Epoch, EventTime};
use crate::metrics::JOIN_DEFERRED_ROWS;
use crate::state::{
    Arrivals, Checkpoint, Environment, RowCodec, StateSpace, StateTable, VirtualNode, cut_short, put_piece,
    take_piece,
};

const PART: u8 = 2;

pub(super) struct Backlog {
    table: StateTable,
    /// No row is in a lower node. Absent when there is no row.
    first: Option<VirtualNode>,
    arrivals: Arrivals,
    environment: Environment,
    /// The last barrier, and the rows that were joined and the pairs that were met since.
    passed: Epoch,
    rows: usize,
    pairs: usize,
    deferred_rows: Counter,
}

impl Backlog {
    pub(super) fn open(space: &StateSpace<'_>) -> Result<Self> {
        let table = space.table(PART)?;
        Ok(Self {
            first: (!table.is_known_empty()).then(|| space.vnodes.first()),
            table,
            arrivals: space.arrivals(),
            environment: space.environment.clone(),
            passed: space.environment.resumed_from,
            rows: 0,
            pairs: 0,
            deferred_rows: space.environment.metrics.counter(JOIN_DEFERRED_ROWS),
        })
    }

    pub(super) fn count(&mut self, rows: usize, pairs: usize) {
        self.rows += rows;
        self.pairs += pairs;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Whether the join should begin no other row before the next barrier. It never is until it has begun one.
    pub(super) fn is_hurried(&self) -> bool {
        let Environment { pace, memory, .. } = &self.environment;
        self.pairs > self.rows * pace.patience.pairs_per_row
            && pace
                .waited_after(self.passed)
                .is_some_and(|waited| waited >= pace.patience.time || memory.must_pause())
    }

    /// Stores the rows of `chunk` from `from` on. Its `values` are encoded.
    pub(super) fn put(&mut self, chunk: &Chunk, values: &BinaryArray, from: usize) -> Result<()> {
        let (keys, can_match) = (chunk.columns()[0].as_binary::<i32>(), chunk.columns()[1].as_boolean());
        for row in from..chunk.len() {
            let (vnode, mut value) = (VirtualNode::of(keys.value(row)), vec![can_match.value(row).into()]);
            put_piece(&mut value, keys.value(row));
            value.extend_from_slice(values.value(row));
            self.table.insert(vnode, &[&[chunk.side() as u8][..], &self.arrivals.next()].concat(), &value)?;
            self.first = Some(self.first.map_or(vnode, |first| first.min(vnode)));
        }
        self.deferred_rows.increment((chunk.len() - from) as u64);
        self.table.account();
        Ok(())
    }

    /// Removes some rows of one side and one node, and returns them as the join's input.
    pub(super) fn take(&mut self, codecs: &[RowCodec; 2]) -> Result<Option<Chunk>> {
        while let Some(vnode) = self.first {
            let mut found = Vec::<(Vec<u8>, Vec<u8>)>::new();
            self.table.scan(vnode, &[], None, |key, value| {
                let fits = found.first().is_none_or(|(first, _)| first.first() == key.first());
                found.extend(fits.then(|| (key.to_vec(), value.to_vec())));
                fits && found.len() < self.environment.batch_rows
            })?;
            let Some((first, _)) = found.first() else {
                self.first =
                    Some(VirtualNode(vnode.0 + 1)).filter(|&next| self.table.vnodes().contains(next));
                continue;
            };
            let is_right = first.starts_with(&[RIGHT as u8]);
            let (mut keys, mut can_match, mut values) = (Vec::new(), Vec::new(), Vec::new());
            for (key, value) in &found {
                let (flag, mut rest) = value.split_first().ok_or_else(cut_short)?;
                can_match.push(*flag != 0);
                keys.push(take_piece(&mut rest)?);
                values.push(rest);
                self.table.delete(vnode, key)?;
            }
            let mut columns: Vec<ArrayRef> =
                vec![Arc::new(BinaryArray::from(keys)), Arc::new(BooleanArray::from(can_match))];
            columns.extend(codecs[usize::from(is_right)].decode(values)?);
            let chunk = Chunk::new(columns, found.len())?;
            return Ok(Some(if is_right { chunk.on_right_side() } else { chunk }));
        }
        Ok(None)
    }

    pub(super) fn commit(&mut self, epoch: Epoch, checkpoint: &mut Checkpoint) -> Result<()> {
        (self.passed, self.rows, self.pairs) = (epoch, 0, 0);
        checkpoint.is_behind |= !self.is_empty();
        self.table.commit(EventTime::START, checkpoint)
    }
}
