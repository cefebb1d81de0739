//! Collects changes to encoded rows, and emits them in bounded slices.

use std::collections::VecDeque;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use metrics::Counter;

use super::Output;
use crate::Result;
use crate::message::{ChangeKind, Chunk};
use crate::metrics::UNMATCHED_RETRACTIONS;
use crate::state::{Environment, RowCodec};

/// Rows that wait to be emitted, each with its kind and its number of copies.
pub(crate) struct Changes {
    codec: RowCodec,
    batch_rows: usize,
    bytes: Vec<u8>,
    /// Each row's start and end in `bytes`.
    rows: VecDeque<(usize, usize, ChangeKind, u64)>,
}

impl Changes {
    pub(crate) fn new(environment: &Environment, codec: RowCodec) -> Self {
        Self { codec, batch_rows: environment.batch_rows, bytes: Vec::new(), rows: VecDeque::new() }
    }

    /// Adds copies of the row that `parts` make up. An update's halves come together, once each.
    pub(crate) fn push(&mut self, kind: ChangeKind, copies: u64, parts: &[&[u8]]) {
        let start = self.bytes.len();
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.rows.extend((copies > 0).then_some((start, self.bytes.len(), kind, copies)));
    }

    /// Adds the change from one row to another, if they differ.
    pub(crate) fn replace(&mut self, before: Option<&[&[u8]]>, after: Option<&[&[u8]]>) {
        match (before, after) {
            (Some(before), Some(after)) if before != after => {
                self.push(ChangeKind::UpdateBefore, 1, before);
                self.push(ChangeKind::UpdateAfter, 1, after);
            }
            (Some(before), None) => self.push(ChangeKind::Delete, 1, before),
            (None, Some(after)) => self.push(ChangeKind::Insert, 1, after),
            _ => {}
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.rows.len() >= self.batch_rows
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub(crate) fn next(&mut self) -> Result<Option<Output>> {
        let (mut rows, mut kinds) = (Vec::new(), Vec::new());
        while (kinds.len() < self.batch_rows || kinds.last() == Some(&ChangeKind::UpdateBefore))
            && let Some((start, end, kind, copies)) = self.rows.front_mut()
        {
            rows.push(&self.bytes[*start..*end]);
            kinds.push(*kind);
            *copies -= 1;
            self.rows.pop_front_if(|row| row.3 == 0);
        }
        if kinds.is_empty() {
            return Ok(None);
        }
        let chunk = Chunk::new(self.codec.decode(rows)?, kinds.len())?.with_kinds(kinds);
        if self.rows.is_empty() {
            self.bytes.clear();
        }
        Ok(Some(Output::Chunk(chunk)))
    }
}

/// The rows `rows` of `columns`; NULL where there is no index.
pub(crate) fn take_rows(columns: &[ArrayRef], rows: &UInt32Array) -> Result<Vec<ArrayRef>> {
    columns.iter().map(|column| Ok(take(column, rows, None)?)).collect()
}

/// Counts retractions of rows that an operator does not hold. A time to live causes them, and so does a broken changelog.
pub(crate) struct Unmatched {
    counter: Counter,
    warned: bool,
}

impl Unmatched {
    pub(crate) fn new(environment: &Environment) -> Self {
        Self { counter: environment.metrics.counter(UNMATCHED_RETRACTIONS), warned: false }
    }

    pub(crate) fn count(&mut self, retractions: u64) {
        self.counter.increment(retractions);
        if retractions > 0 && !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "a row was retracted that is not in the state, which is ignored. Either the state's TTL removed it, or the changelog \
                 never added it; then declare the table's PRIMARY KEY"
            );
        }
    }
}
