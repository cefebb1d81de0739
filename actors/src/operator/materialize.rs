//! Keeps a flow's result where queries, other flows and subscribers read it.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType;

use super::changes::Unmatched;
use super::{Expression, Operator};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{ChangeKind, Chunk, Epoch, EventTime};
use crate::rejects::Rejects;
use crate::state::shared::{Keeping, SharedTable, TableWriter};
use crate::state::{Checkpoint, Environment, RowCodec, VirtualNodes};

/// Who wants to hear of a table's changes.
pub trait Audience: Send + Sync {
    /// Hears of changes that are not committed.
    fn on_changes(&self, _changes: &Chunk) {}
    /// Hears that those up to `epoch` are, on the publisher's thread. `flush` is that of its barrier.
    fn on_commit(&self, epoch: Epoch, flush: bool) -> Result<()>;
    /// Whether [`Self::on_commit`] may have work left from before, and so is called at every commit.
    fn catches_up(&self) -> bool {
        false
    }
    /// Whether [`Self::on_commit`] may take long, and so needs a thread of its own.
    fn is_slow(&self) -> bool {
        false
    }
}

/// The sink of a flow whose result is a shared table.
pub struct Materialize {
    writer: TableWriter,
    codec: RowCodec,
    key: Option<Arc<dyn Expression>>,
    audience: Option<Arc<dyn Audience>>,
    /// Whether an insert may meet a row with its key, as when a group comes back after its time to live.
    overwrites: bool,
    unmatched: Unmatched,
    watermark: EventTime,
}

impl Materialize {
    /// Stores rows of `types` in `table`, which has been recovered. Rows that change are shuffled by their `key`, and in order.
    pub fn new(
        environment: &Environment,
        vnodes: VirtualNodes,
        table: SharedTable,
        types: &[DataType],
        key: Option<Arc<dyn Expression>>,
        audience: Option<Arc<dyn Audience>>,
        has_ttl: bool,
    ) -> Result<Self> {
        Ok(Self {
            overwrites: has_ttl && table.keeping == Keeping::Keyed,
            writer: TableWriter::open(environment, table, vnodes)?,
            codec: RowCodec::for_values(types)?,
            key,
            audience,
            unmatched: Unmatched::new(environment),
            watermark: EventTime::START,
        })
    }
}

impl Operator for Materialize {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.audience.iter().for_each(|audience| audience.on_changes(&chunk));
        let values = self.codec.encode(chunk.columns(), chunk.len())?;
        let keys = self.key.as_ref().map(|key| key.evaluate(chunk.batch())).transpose()?;
        let keys = keys.as_ref().map(|keys| keys.as_binary::<i32>());
        for row in 0..chunk.len() {
            let (key, stamp) = (
                keys.map_or(&[][..], |keys| keys.value(row)),
                chunk.stamps().map_or(i64::MIN, |stamps| stamps[row]),
            );
            let mut kind = chunk.kind(row);
            if self.overwrites
                && kind == ChangeKind::Insert
                && let Some(old) = self.writer.row(key)?
            {
                self.writer.change(ChangeKind::UpdateBefore, stamp, key, &old)?;
                kind = ChangeKind::UpdateAfter;
            }
            if !self.writer.change(kind, stamp, key, values.value(row))? {
                self.unmatched.count(1);
            }
        }
        self.writer.account()
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = watermark;
        Ok(())
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        let has_news = self.writer.commit(barrier.epoch, self.watermark, checkpoint)?;
        if let Some(audience) = self.audience.clone().filter(|audience| has_news || audience.catches_up()) {
            let Barrier { epoch, flush, .. } = barrier;
            checkpoint.publishes_slowly |= audience.is_slow();
            checkpoint.after_commit(move || audience.on_commit(epoch, flush));
        }
        Ok(())
    }
}
