//! Keeps a flow's result where queries read it. Neither kind needs a read, and rows stay until they are deleted.

use arrow::array::AsArray;
use arrow::datatypes::DataType;

use super::Operator;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::message::{Barrier, ChangeKind, Chunk, EventTime};
use crate::rejects::Rejects;
use crate::state::{AppendTable, RowCodec, StateTable, VirtualNode};

/// The sink of a materialized view whose rows change. Its input carries the encoded key as its last
/// column, and each change overwrites or deletes that key.
pub struct Materialize {
    table: StateTable,
    codec: RowCodec,
    width: usize,
}

impl Materialize {
    /// Stores rows of `types` in `table`.
    pub fn new(table: StateTable, types: &[DataType]) -> Result<Self> {
        Ok(Self { table, codec: RowCodec::for_values(types)?, width: types.len() })
    }
}

impl Operator for Materialize {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let values = self.codec.encode(chunk.columns(), chunk.len())?;
        let keys = chunk.columns()[self.width].as_binary::<i32>();
        for row in 0..chunk.len() {
            let key = keys.value(row);
            match chunk.kind(row) {
                ChangeKind::Insert => self.table.insert(VirtualNode::of(key), key, values.value(row))?,
                ChangeKind::UpdateBefore => {}
                ChangeKind::UpdateAfter => self.table.update(VirtualNode::of(key), key, values.value(row))?,
                ChangeKind::Delete => self.table.delete(VirtualNode::of(key), key)?,
            }
        }
        self.table.account();
        Ok(())
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.table.commit(EventTime::START, checkpoint)
    }
}

/// The sink of a materialized view that only gains rows. One watermark can release any number of
/// them, with no barrier in between.
pub struct MaterializeAppends {
    table: AppendTable,
    codec: RowCodec,
}

impl MaterializeAppends {
    /// Stores rows of `types` in `table`.
    pub fn new(table: AppendTable, types: &[DataType]) -> Result<Self> {
        Ok(Self { table, codec: RowCodec::for_values(types)? })
    }
}

impl Operator for MaterializeAppends {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let values = self.codec.encode(chunk.columns(), chunk.len())?;
        self.table.append(values.iter().flatten())
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.table.commit(barrier.epoch, checkpoint)
    }
}
