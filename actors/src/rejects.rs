//! Rows that are set aside. Each is counted, and a bounded number are kept with their text.

use serde::{Deserialize, Serialize};

use crate::message::{Chunk, EventTime, Provenance};
use crate::{Error, Result};

/// The most bytes kept of a rejected record's text.
const MAX_RAW_BYTES: usize = 4096;

/// Why a row was set aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The watermark had passed it.
    Late,
    /// The record could not be decoded.
    Malformed,
    /// An operator needs its event time, which is NULL.
    NullTime,
    /// An expression failed on it.
    Error,
}

impl Reason {
    pub(crate) const ALL: [Self; 4] = [Self::Late, Self::Malformed, Self::NullTime, Self::Error];

    /// The spelling in `system.rejected_rows` and in metric labels.
    pub fn name(self) -> &'static str {
        match self {
            Self::Late => "late",
            Self::Malformed => "malformed",
            Self::NullTime => "null_time",
            Self::Error => "error",
        }
    }
}

/// One row that was set aside.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RejectedRow {
    /// The source table.
    pub source: String,
    /// Its place in the source.
    pub position: String,
    /// Why.
    pub reason: Reason,
    /// Why, in words.
    pub detail: String,
    /// The record's text.
    pub raw: String,
}

/// How many rows of one source were set aside for one reason.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RejectCount {
    /// The source table.
    pub source: String,
    /// Why.
    pub reason: Reason,
    /// How many.
    pub rows: u64,
    /// For late rows, how much longer a watermark delay would have kept them all.
    pub shortfall_ms: i64,
}

/// Counts by source and reason.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RejectCounts(pub Vec<RejectCount>);

impl RejectCounts {
    fn add(&mut self, source: &str, reason: Reason, rows: u64, shortfall_ms: i64) {
        match self.0.iter_mut().find(|count| count.reason == reason && count.source == source) {
            Some(count) => {
                count.rows += rows;
                count.shortfall_ms = count.shortfall_ms.max(shortfall_ms);
            }
            None => self.0.push(RejectCount { source: source.to_owned(), reason, rows, shortfall_ms }),
        }
    }

    /// Adds the counts of `other`.
    pub fn merge(&mut self, other: &Self) {
        for count in &other.0 {
            self.add(&count.source, count.reason, count.rows, count.shortfall_ms);
        }
    }

    /// All rows, whatever their source and reason.
    pub fn total(&self) -> u64 {
        self.0.iter().map(|count| count.rows).sum()
    }
}

/// The rejects of part of an epoch. Its methods fail where the row's source says to stop instead.
#[derive(Debug, Clone, Default)]
pub struct Rejects {
    max_rows: usize,
    pub(crate) rows: Vec<RejectedRow>,
    pub(crate) counts: RejectCounts,
}

impl Rejects {
    /// Keeps the text of up to `max_rows` rows.
    pub fn new(max_rows: usize) -> Self {
        Self { max_rows, ..Self::default() }
    }

    /// None, under the same bound.
    pub(crate) fn emptied(&self) -> Self {
        Self::new(self.max_rows)
    }

    /// The rows whose text is kept.
    pub fn rows(&self) -> &[RejectedRow] {
        &self.rows
    }

    /// Sets aside a record that could not be decoded. `detail` starts with the column, if one is to blame.
    pub fn malformed(&mut self, block: &dyn Provenance, record: usize, detail: &str) -> Result<()> {
        self.record(block, record, Reason::Malformed, 0, || detail.to_owned())
    }

    /// Sets aside a row on which an expression failed.
    pub fn error(&mut self, chunk: &Chunk, row: usize, detail: &str) -> Result<()> {
        self.row(chunk, row, Reason::Error, 0, || detail.to_owned())
    }

    /// Sets aside a row with no event time.
    pub fn null_time(&mut self, chunk: &Chunk, row: usize) -> Result<()> {
        self.row(chunk, row, Reason::NullTime, 0, || "the event time is NULL".to_owned())
    }

    /// Records a row that missed the window ending at `end`.
    pub fn late(&mut self, chunk: &Chunk, row: usize, end: EventTime, watermark: EventTime) -> Result<()> {
        let shortfall_ms = watermark.0.saturating_sub(end.0).saturating_add(1);
        self.row(chunk, row, Reason::Late, shortfall_ms, || {
            format!("its window ended at {end}, and the watermark had reached {watermark}")
        })
    }

    /// Records a row whose `time` is before the watermark.
    pub fn behind(&mut self, chunk: &Chunk, row: usize, time: EventTime, watermark: EventTime) -> Result<()> {
        self.row(chunk, row, Reason::Late, watermark.0.saturating_sub(time.0), || {
            format!("its time is {time}, and the watermark had reached {watermark}")
        })
    }

    fn row(
        &mut self,
        chunk: &Chunk,
        row: usize,
        reason: Reason,
        shortfall_ms: i64,
        detail: impl Fn() -> String,
    ) -> Result<()> {
        if chunk.is_copy() && reason != Reason::Error {
            return Ok(());
        }
        // A derived row has no record that could be set aside.
        let origin = chunk.origin().ok_or_else(|| Error::Input(detail()))?;
        self.record(&*origin.block, origin.records.value(row) as usize, reason, shortfall_ms, detail)
    }

    fn record(
        &mut self,
        block: &dyn Provenance,
        record: usize,
        reason: Reason,
        shortfall_ms: i64,
        detail: impl Fn() -> String,
    ) -> Result<()> {
        let source = block.source();
        let way_out = match reason {
            Reason::Malformed | Reason::Error if !source.reject_errors => {
                Some("fix the record, or set 'on-error' = 'reject'")
            }
            Reason::Late if source.fail_on_late => Some(
                "lengthen the WATERMARK delay, set 'scan.order' = 'unsorted', or remove 'on-late' = 'fail'",
            ),
            _ => None,
        };
        if let Some(way_out) = way_out {
            let late = if reason == Reason::Late { "the row is late: " } else { "" };
            return Err(Error::Input(format!(
                "{}, {late}{}; {way_out} on table `{}`",
                block.position(record),
                detail(),
                source.name
            )));
        }
        self.counts.add(&source.name, reason, 1, shortfall_ms);
        if self.rows.len() < self.max_rows {
            let mut raw = block.raw(record);
            raw.truncate(raw.floor_char_boundary(MAX_RAW_BYTES));
            self.rows.push(RejectedRow {
                source: source.name.clone(),
                position: block.position(record),
                reason,
                detail: detail(),
                raw,
            });
        }
        Ok(())
    }

    /// Moves everything out of `other`, which keeps its bound.
    pub fn absorb(&mut self, other: &mut Self) {
        self.counts.merge(&std::mem::take(&mut other.counts));
        let room = self.max_rows.saturating_sub(self.rows.len());
        self.rows.extend(other.rows.drain(..).take(room));
    }

    /// The counts so far.
    pub fn counts(&self) -> &RejectCounts {
        &self.counts
    }
}
