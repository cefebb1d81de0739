//! Keeps a flow's result in a state table, where queries read it.
//!
//! An updating stream carries its encoded key as its last column, and each change overwrites or
//! deletes that key. An append-only stream gets the key (epoch that the run started from, row number),
//! which no other run or actor uses. Neither needs a read. Rows stay until they are deleted.

use arrow::array::AsArray;
use arrow::datatypes::DataType;

use super::Operator;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::message::{Barrier, ChangeKind, Chunk, Epoch, EventTime};
use crate::rejects::Rejects;
use crate::state::{RowCodec, StateTable, VirtualNode};

/// The sink of a materialized view.
pub struct Materialize {
    table: StateTable,
    codec: RowCodec,
    width: usize,
    start: Epoch,
    appended: u64,
}

impl Materialize {
    /// Stores rows of `types` in `table`, in a run that resumes from the epoch `start`.
    pub fn new(table: StateTable, types: &[DataType], start: Epoch) -> Result<Self> {
        Ok(Self { table, codec: RowCodec::for_values(types)?, width: types.len(), start, appended: 0 })
    }
}

impl Operator for Materialize {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let values = self.codec.encode(chunk.columns(), chunk.len())?;
        if let Some(keys) = chunk.columns().get(self.width) {
            let keys = keys.as_binary::<i32>();
            for row in 0..chunk.len() {
                let key = keys.value(row);
                match chunk.kind(row) {
                    ChangeKind::Insert => self.table.insert(VirtualNode::of(key), key, values.value(row))?,
                    ChangeKind::UpdateBefore => {}
                    ChangeKind::UpdateAfter => {
                        self.table.update(VirtualNode::of(key), key, values.value(row))?
                    }
                    ChangeKind::Delete => self.table.delete(VirtualNode::of(key), key)?,
                }
            }
        } else {
            let vnode = self.table.vnodes().first();
            for row in 0..chunk.len() {
                let key = u128::from(self.start.0) << 64 | u128::from(self.appended);
                self.table.insert(vnode, &key.to_be_bytes(), values.value(row))?;
                self.appended += 1;
            }
        }
        self.table.account();
        Ok(())
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.table.commit(EventTime::START, checkpoint)
    }
}
