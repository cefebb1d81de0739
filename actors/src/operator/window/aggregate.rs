//! Window aggregation. One accumulator per pane and group.
//!
//! When the watermark reaches a window's end, the window is emitted, and the next commit cleans the
//! range of the panes that it was the last for. A pane that opens and closes within an epoch never
//! reaches the disk. The output is (keys..., results..., window_start, window_end, window_time).

use arrow::array::{AsArray, Int64Array};

use super::Windows;
use super::panes::{self, Pane, Panes};
use super::spilled::SpilledWindow;
use crate::barrier::Barrier;
use crate::memory::{Pool, Reservation};
use crate::message::{Chunk, EventTime};
use crate::operator::aggregate::{Aggregation, Groups, Slot, StoredGroups};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{Checkpoint, Environment, RowCodec, StateTable, decode_time};
use crate::{Error, Result};

/// Finished groups of closed windows. The `first_end` of each one's key is its window's end.
struct Closed {
    /// The merge of several panes; absent where the slots are the operator's own.
    merged: Option<Groups>,
    slots: Vec<Slot>,
    emitted: usize,
}

/// Merges partial results by pane, and emits each window once.
pub struct WindowAggregate {
    windows: Windows,
    stored: StoredGroups,
    keys: RowCodec,
    panes: Panes,
    /// How many slots belong to open panes. The others wait for a compaction.
    live_slots: usize,
    index_memory: Reservation,
    batch_rows: usize,
    watermark: EventTime,
    /// The last watermark passed on.
    forwarded: EventTime,
    /// No window that ends before this is open.
    next_end: i64,
    closed: Option<Closed>,
    spilled: Option<SpilledWindow>,
}

impl WindowAggregate {
    /// The second step of `aggregation` over `windows`, with its panes in the cleaned `table`.
    pub fn new(
        environment: &Environment,
        aggregation: &Aggregation,
        windows: Windows,
        table: StateTable,
    ) -> Result<Self> {
        let watermark = table.cleaned_watermark();
        Ok(Self {
            windows,
            keys: RowCodec::for_keys(&[&Pane::TYPES[..], &aggregation.key_types].concat())?,
            panes: panes::recover(&table)?,
            live_slots: 0,
            index_memory: environment.reserve(Pool::Cache),
            stored: StoredGroups::new(environment, aggregation, table, Pane::KEY_BYTES)?,
            batch_rows: environment.batch_rows,
            watermark,
            forwarded: EventTime::START,
            next_end: windows.first_end_after(watermark.0),
            closed: None,
            spilled: None,
        })
    }

    /// The end of the earliest window that has rows, if the watermark has reached it.
    fn due_window(&self) -> Option<i64> {
        self.next_due().filter(|&end| end <= self.watermark).map(|end| end.0)
    }

    fn panes_of(&self, end: i64) -> impl Iterator<Item = (&Pane, &panes::PaneGroups)> {
        self.panes.iter().take_while(move |(pane, _)| pane.first_end <= end)
    }

    /// Forgets the panes whose last window ends at `end`.
    fn retire(&mut self, end: i64) {
        self.next_end = end + self.windows.slide_ms;
        let retired = self
            .panes
            .extract_if(..=Pane { first_end: end, last_end: i64::MAX }, |pane, _| pane.last_end <= end);
        self.live_slots -= retired.map(|(_, groups)| groups.slots.len()).sum::<usize>();
    }

    /// Gathers due windows that are in memory, until they make a batch.
    fn close_in_memory(&mut self) -> Result<Closed> {
        let shares_panes = self.windows.size_ms > self.windows.slide_ms;
        let mut merged = shares_panes.then(|| self.stored.groups.empty_like()).transpose()?;
        let mut slots = Vec::new();
        while slots.len() < self.batch_rows
            && let Some(end) = self.due_window()
        {
            if self.panes_of(end).any(|(_, groups)| groups.spilled) {
                self.write_back()?;
                self.spilled = Some(SpilledWindow::new(end, &self.stored));
                break;
            }
            let in_window: Vec<Slot> =
                self.panes_of(end).flat_map(|(_, groups)| &groups.slots).copied().collect();
            match &mut merged {
                Some(merged) => {
                    merged.merge_from(&self.stored.groups, &in_window, |key| {
                        Pane::of_window(end).key(&key[Pane::KEY_BYTES..])
                    })?;
                    slots.extend(slots.len() as Slot..merged.len() as Slot);
                }
                None => slots.extend(in_window),
            }
            self.retire(end);
        }
        Ok(Closed { merged, slots, emitted: 0 })
    }

    /// Gathers the next batch of a window that is partly in the state table.
    fn close_spilled(&mut self, mut window: SpilledWindow) -> Result<Closed> {
        let mut merged = self.stored.groups.empty_like()?;
        while merged.len() < self.batch_rows && !window.is_done(&self.stored) {
            window.read(&self.stored, &self.panes, self.batch_rows, &mut merged)?;
        }
        if window.is_done(&self.stored) {
            self.retire(window.end);
        } else {
            self.spilled = Some(window);
        }
        Ok(Closed { slots: (0..merged.len() as Slot).collect(), merged: Some(merged), emitted: 0 })
    }

    fn rows(&self, groups: &Groups, slots: &[Slot]) -> Result<Chunk> {
        let mut columns = self.keys.decode(slots.iter().map(|&slot| groups.key(slot)))?;
        let ends: Int64Array = columns[1].as_primitive().clone();
        columns.drain(..Pane::TYPES.len());
        columns.extend(groups.accumulators.finish(slots)?);
        columns.extend(self.windows.bounds(&ends));
        Chunk::new(columns, slots.len())
    }

    /// Writes the changed groups of open panes to the state table.
    fn write_back(&mut self) -> Result<()> {
        for slot in self.stored.write_back(self.is_open())? {
            self.panes
                .entry(Pane::of_key(self.stored.groups.key(slot))?)
                .or_default()
                .mark_stored(self.stored.vnode(slot));
        }
        Ok(())
    }

    /// Tells whether a key's pane is open.
    fn is_open(&self) -> impl Fn(&[u8]) -> bool + use<> {
        let least_expiry = Some(EventTime(self.next_end - 1));
        move |key| decode_time(key) >= least_expiry
    }

    /// Gives each pane its slots after they were renumbered. A pane that lost some is spilled.
    fn reindex(&mut self) -> Result<()> {
        let sizes: Vec<usize> =
            self.panes.values_mut().map(|groups| std::mem::take(&mut groups.slots).len()).collect();
        self.live_slots = self.stored.groups.len();
        for slot in 0..self.live_slots as Slot {
            self.panes.entry(Pane::of_key(self.stored.groups.key(slot))?).or_default().slots.push(slot);
        }
        self.panes
            .values_mut()
            .zip(sizes)
            .for_each(|(groups, size)| groups.spilled |= groups.slots.len() < size);
        Ok(())
    }

    /// Frees the slots of retired panes once they are the majority, which costs O(1) per slot.
    fn compact(&mut self) -> Result<()> {
        if self.stored.groups.len() <= 2 * self.live_slots {
            return Ok(());
        }
        let live: Vec<Slot> = self.panes.values().flat_map(|groups| &groups.slots).copied().collect();
        self.stored.retain(&live)?;
        self.reindex()
    }
}

impl Operator for WindowAggregate {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let mut in_open_panes = true;
        let slots =
            self.stored.locate(chunk.columns()[0].as_binary(), |slot, key| match Pane::of_key(key) {
                Ok(pane) if pane.first_end > self.watermark.0 => {
                    let groups = self.panes.entry(pane).or_default();
                    groups.slots.push(slot);
                    self.live_slots += 1;
                    groups.spilled
                }
                _ => {
                    in_open_panes = false;
                    false
                }
            })?;
        if !in_open_panes {
            return Err(Error::Internal(format!("rows reached a window that closed by {}", self.watermark)));
        }
        self.stored.touch(&slots);
        self.index_memory.resize(
            self.panes.len() * 2 * size_of::<(Pane, panes::PaneGroups)>()
                + self.live_slots * size_of::<Slot>(),
        );
        self.stored.merge(&slots, &chunk.columns()[1..])
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = self.watermark.max(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        loop {
            if let Some(mut closed) = self.closed.take().filter(|closed| closed.emitted < closed.slots.len())
            {
                let slots =
                    &closed.slots[closed.emitted..closed.slots.len().min(closed.emitted + self.batch_rows)];
                let rows = self.rows(closed.merged.as_ref().unwrap_or(&self.stored.groups), slots)?;
                closed.emitted += rows.len();
                self.closed = Some(closed);
                return Ok(Some(Output::Chunk(rows)));
            }
            self.closed = Some(match self.spilled.take() {
                Some(window) => self.close_spilled(window)?,
                None if self.due_window().is_some() => self.close_in_memory()?,
                None => break,
            });
        }
        if self.forwarded == self.watermark {
            return Ok(None);
        }
        self.compact()?;
        self.forwarded = self.watermark;
        Ok(Some(Output::Watermark(self.watermark)))
    }

    fn next_due(&self) -> Option<EventTime> {
        Some(EventTime(self.panes.first_key_value()?.0.first_end.max(self.next_end)))
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.write_back()?;
        self.stored.table.commit(self.watermark, checkpoint)?;
        if self.stored.evict_if_full(self.is_open())? {
            self.reindex()?;
        }
        Ok(())
    }
}
