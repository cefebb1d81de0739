//! A flow's durable account of itself: its last epoch, its row counts and its rejected rows.
//! It is the flow's state table number 0, and commits with each epoch.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::message::Epoch;
use crate::rejects::{RejectCounts, RejectedRow};
use crate::state::{StateTableId, Store, record};

const SUMMARY: &[u8] = b"summary";
const REJECTED: &[u8] = b"rejected/";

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

/// What a flow has committed since it was created.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The last epoch that wrote anything.
    pub epoch: Epoch,
    /// Its counts, which are never trimmed.
    pub totals: Totals,
    /// The numbers of the rejected rows that are kept.
    kept: Range<u64>,
}

fn table(flow: u32) -> StateTableId {
    StateTableId { owner: flow, number: 0 }
}

fn rejected_key(number: u64) -> Vec<u8> {
    [REJECTED, &number.to_be_bytes()].concat()
}

impl Ledger {
    /// The committed ledger of `flow`.
    pub fn read(store: &Store, flow: u32) -> Result<Self> {
        Ok(record::get(store, table(flow), SUMMARY)?.unwrap_or_default())
    }

    /// The rejected rows that `flow` keeps, oldest first.
    pub fn rejected_rows(store: &Store, flow: u32) -> Result<Vec<RejectedRow>> {
        Ok(record::list(store, table(flow), REJECTED)?.into_iter().map(|(_, row)| row).collect())
    }

    /// The last `count` of those, newest first.
    pub fn last_rejected_rows(&self, store: &Store, flow: u32, count: usize) -> Result<Vec<RejectedRow>> {
        let read = |number| record::get(store, table(flow), &rejected_key(number)).transpose();
        self.kept.clone().rev().take(count).filter_map(read).collect()
    }

    /// Enters an epoch, and adds the writes that store it to its `checkpoint`.
    pub(super) fn enter(
        &mut self,
        flow: u32,
        epoch: Epoch,
        max_rejected_rows: usize,
        checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        self.epoch = epoch;
        self.totals.add(&checkpoint.totals());
        for row in &checkpoint.rejects.rows {
            checkpoint.writes.push(record::put(table(flow), &rejected_key(self.kept.end), row)?);
            self.kept.end += 1;
        }
        while self.kept.end - self.kept.start > max_rejected_rows as u64 {
            checkpoint.delete_record(table(flow), &rejected_key(self.kept.start));
            self.kept.start += 1;
        }
        checkpoint.put_record(table(flow), SUMMARY, self)
    }
}
