//! A flow's durable account of itself: its last epoch, its row counts and its rejected rows.
//! It is the flow's state table number 0, and commits with each epoch.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::message::Epoch;
use crate::rejects::RejectedRow;
use crate::state::{Checkpoint, StateTableId, Store, Totals, record};

const SUMMARY: &[u8] = b"summary";
const REJECTED: &[u8] = b"rejected/";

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

fn rejected_key(number: u64) -> Vec<u8> {
    [REJECTED, &number.to_be_bytes()].concat()
}

impl Ledger {
    /// The committed ledger of `flow`.
    pub fn read(store: &Store, flow: u32) -> Result<Self> {
        Ok(record::get(store, StateTableId::ledger(flow), SUMMARY)?.unwrap_or_default())
    }

    /// The rejected rows that `flow` keeps, oldest first.
    pub fn rejected_rows(store: &Store, flow: u32) -> Result<Vec<RejectedRow>> {
        Ok(record::list(store, StateTableId::ledger(flow), REJECTED)?
            .into_iter()
            .map(|(_, row)| row)
            .collect())
    }

    /// The last `count` of those, newest first.
    pub fn last_rejected_rows(&self, store: &Store, flow: u32, count: usize) -> Result<Vec<RejectedRow>> {
        let read = |number| record::get(store, StateTableId::ledger(flow), &rejected_key(number)).transpose();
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
            checkpoint.writes.push(record::put(
                StateTableId::ledger(flow),
                &rejected_key(self.kept.end),
                row,
            )?);
            self.kept.end += 1;
        }
        while self.kept.end - self.kept.start > max_rejected_rows as u64 {
            checkpoint.delete_record(StateTableId::ledger(flow), &rejected_key(self.kept.start));
            self.kept.start += 1;
        }
        checkpoint.put_record(StateTableId::ledger(flow), SUMMARY, self)
    }
}
