//! Pre-aggregation before a shuffle, so that a hot key crosses it once per flush and not once per row.
//!
//! It keeps nothing across a barrier. It also flushes when its table outgrows the processor's
//! caches, and before it passes on a watermark that closes a window.

use arrow::array::Array;

use super::{Aggregation, Groups, Slot};
use crate::Result;
use crate::message::{Chunk, EventTime};
use crate::operator::window::{Pane, PaneAssigner};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Environment, RowCodec};

const MAX_TABLE_BYTES: usize = 1 << 20;

/// Folds rows into chunks of (encoded key, accumulator state...).
pub struct PartialAggregate {
    groups: Groups,
    keys: RowCodec,
    key_count: usize,
    /// For a window aggregate, whose keys start with a [`Pane`].
    panes: Option<PaneAssigner>,
    batch_rows: usize,
    /// While flushing, the next slot to emit.
    flushing: Option<Slot>,
    watermark: EventTime,
    forwarded: EventTime,
}

impl PartialAggregate {
    /// The first step of `aggregation`, by pane too if `panes` is given.
    pub fn new(
        environment: &Environment,
        aggregation: &Aggregation,
        panes: Option<PaneAssigner>,
    ) -> Result<Self> {
        let pane_types = if panes.is_some() { &Pane::TYPES[..] } else { &[] };
        Ok(Self {
            groups: Groups::new(&aggregation.calls)?,
            keys: RowCodec::for_keys(&[pane_types, &aggregation.key_types].concat())?,
            key_count: aggregation.key_types.len(),
            panes,
            batch_rows: environment.batch_rows,
            flushing: None,
            watermark: EventTime::START,
            forwarded: EventTime::START,
        })
    }
}

impl Operator for PartialAggregate {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        let (chunk, mut key_columns) = match &self.panes {
            Some(panes) => panes.assign(chunk, self.watermark, rejects)?,
            None => (chunk, Vec::new()),
        };
        key_columns.extend_from_slice(&chunk.columns()[..self.key_count]);
        let keys = self.keys.encode(&key_columns, chunk.len())?;
        let slots = self.groups.intern((0..keys.len()).map(|row| keys.value(row)));
        self.groups.accumulators.change(&slots, chunk.columns(), chunk.retractions().as_ref())?;
        if self.groups.size_bytes() > MAX_TABLE_BYTES {
            self.flushing = Some(0);
        }
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        // Without windows, the result has no event time.
        if let Some(panes) = &self.panes {
            self.watermark = watermark;
            if panes.windows.first_end_after(self.forwarded.0) <= watermark.0 {
                self.flushing = Some(0);
            }
        }
        Ok(())
    }

    fn on_barrier(&mut self) -> Result<()> {
        self.flushing = Some(0);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let Some(from) = self.flushing else { return Ok(None) };
        let slots: Vec<Slot> = (from..self.groups.len() as Slot).take(self.batch_rows).collect();
        if let Some(last) = slots.last() {
            self.flushing = Some(last + 1);
            return Ok(Some(Output::Chunk(self.groups.partial_results(&slots)?)));
        }
        self.flushing = None;
        if from > 0 {
            self.groups = self.groups.empty_like()?;
        }
        let forwarded = std::mem::replace(&mut self.forwarded, self.watermark);
        Ok((self.watermark > forwarded).then_some(Output::Watermark(self.watermark)))
    }
}
