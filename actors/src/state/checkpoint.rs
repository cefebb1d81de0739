//! What an epoch commits. Actors fill one each at a barrier; the coordinator joins them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Change, SealedRows, StateTableId, Write, record};
use crate::Result;
use crate::rejects::{RejectCounts, Rejects};

/// Work that a sink wants done around the commit, off the workers.
pub type Task = Box<dyn FnOnce() -> Result<()> + Send>;

/// State, positions, rejects and sink intents, to be written atomically.
#[derive(Default)]
pub struct Checkpoint {
    pub(crate) sealed: Vec<Arc<SealedRows>>,
    pub(crate) writes: Vec<Write>,
    pub(crate) prepares: Vec<Task>,
    pub(crate) publishes: Vec<Task>,
    /// Whether those may take long. It is the same for all epochs of a run.
    pub(crate) publishes_slowly: bool,
    /// Whether a join has put off rows that came before the barrier.
    pub(crate) is_behind: bool,
    pub(crate) rejects: Rejects,
    pub(crate) rows_in: BTreeMap<String, u64>,
    pub(crate) rows_out: u64,
    /// Versions of side inputs that must stay until this is written.
    pub(crate) pins: Vec<Box<dyn Send>>,
}

impl Checkpoint {
    pub(crate) fn new(max_rejected_rows: usize) -> Self {
        Self { rejects: Rejects::new(max_rejected_rows), ..Self::default() }
    }

    /// Stores a small record, such as a source's position or a sink's intent.
    pub fn put_record(&mut self, table: StateTableId, key: &[u8], value: &impl Serialize) -> Result<()> {
        self.writes.push(record::put(table, key, value)?);
        Ok(())
    }

    /// Removes a record.
    pub fn delete_record(&mut self, table: StateTableId, key: &[u8]) {
        self.writes.push(record::delete(table, key));
    }

    /// Runs `task` before the write, to make durable what the checkpoint names.
    pub fn before_commit(&mut self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        self.prepares.push(Box::new(task));
    }

    /// Runs `task` after the write. A crash may skip it, so recovery must repeat it from a record.
    pub fn after_commit(&mut self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        self.publishes.push(Box::new(task));
    }

    /// Says that those tasks may take long, and can be skipped once the run has stopped. A sink says so in every epoch or in none.
    pub fn publish_slowly(&mut self) {
        self.publishes_slowly = true;
    }

    pub(crate) fn absorb(&mut self, mut other: Self) {
        self.sealed.append(&mut other.sealed);
        self.writes.append(&mut other.writes);
        self.prepares.append(&mut other.prepares);
        self.publishes.append(&mut other.publishes);
        self.publishes_slowly |= other.publishes_slowly;
        self.is_behind |= other.is_behind;
        self.rejects.absorb(&mut other.rejects);
        for (source, rows) in other.rows_in {
            *self.rows_in.entry(source).or_default() += rows;
        }
        self.rows_out += other.rows_out;
    }

    /// What it does to the state, in order.
    pub(crate) fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.sealed.iter().flat_map(|sealed| sealed.changes()).chain(self.writes.iter().map(Write::as_change))
    }

    pub(crate) fn totals(&self) -> Totals {
        Totals {
            rows_in: self.rows_in.clone(),
            rows_out: self.rows_out,
            rejects: self.rejects.counts.clone(),
        }
    }

    /// Whether the epoch changed nothing, so that it needs no write.
    pub(crate) fn is_idle(&self) -> bool {
        self.sealed.is_empty()
            && self.writes.is_empty()
            && self.rows_out == 0
            && self.rejects.counts.0.is_empty()
            && self.rows_in.values().all(|&rows| rows == 0)
    }
}

/// Counts over some epochs of a flow.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    /// Rows read, by source.
    pub rows_in: BTreeMap<String, u64>,
    /// Changes handed to the sink.
    pub rows_out: u64,
    /// Rows set aside.
    pub rejects: RejectCounts,
}

impl Totals {
    /// Adds those of other epochs.
    pub fn add(&mut self, other: &Self) {
        for (source, rows) in &other.rows_in {
            *self.rows_in.entry(source.clone()).or_default() += rows;
        }
        self.rows_out += other.rows_out;
        self.rejects.merge(&other.rejects);
    }

    /// Rows read from all sources.
    pub fn all_rows_in(&self) -> u64 {
        self.rows_in.values().sum()
    }
}
