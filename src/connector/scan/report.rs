//! Where a flow's scans are now, for its progress bar, its metrics and `EXPLAIN WHY`.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use tidegate_actors::message::EventTime;

/// What a cursor counts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Bytes,
    Records,
}

#[derive(Debug, Clone)]
pub(crate) struct PartitionReport {
    pub(crate) name: String,
    pub(crate) watermark: EventTime,
    /// Whether it has rows that are not read.
    pub(crate) has_data: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct ScanReport {
    pub(crate) watermark: EventTime,
    /// When that last moved or, if it has not, when the run started. It is on the wall clock, and unknown of a flow that is stopped.
    pub(crate) moved_at: Option<EventTime>,
    pub(crate) partitions: usize,
    /// The one with the least watermark of those that hold the source's back.
    pub(crate) laggard: Option<PartitionReport>,
    /// The greatest watermark of any.
    pub(crate) lead: EventTime,
    /// One that ends in the middle of a record.
    pub(crate) unfinished: Option<String>,
    /// Whether this run has met a row that is dated too far in the future to move the watermark.
    pub(crate) has_future_row: bool,
    /// Whether it is past its idle timeout.
    pub(crate) is_idle: bool,
    /// Whether its input has said what it holds.
    pub(crate) has_answered: bool,
    /// What was listed and is not read.
    pub(crate) backlog: Option<(u64, Unit)>,
    /// How long ago it last had nothing to read.
    pub(crate) behind_ms: i64,
}

impl ScanReport {
    /// One for the scans of two partitions of a flow.
    pub(crate) fn merge(self, other: Self) -> Self {
        let rank = |report: &Self| (report.laggard.is_none(), report.watermark);
        let (least, other) = if rank(&other) < rank(&self) { (other, self) } else { (self, other) };
        Self {
            partitions: least.partitions + other.partitions,
            lead: least.lead.max(other.lead),
            unfinished: least.unfinished.or(other.unfinished),
            has_future_row: least.has_future_row || other.has_future_row,
            is_idle: least.is_idle && other.is_idle,
            has_answered: least.has_answered && other.has_answered,
            backlog: least.backlog.zip(other.backlog).map(|((own, unit), (more, _))| (own + more, unit)),
            behind_ms: least.behind_ms.max(other.behind_ms),
            ..least
        }
    }
}

pub(super) trait Reports: Send + Sync {
    /// Nothing if the scan is held up, as by a long listing.
    fn report(&self) -> Option<ScanReport>;
}

/// What the scans of a flow tell of themselves.
#[derive(Default)]
pub(crate) struct Progress {
    /// How much of the listed input is read.
    pub(crate) done: AtomicU64,
    pub(crate) total: AtomicU64,
    /// Those of its current run, by the numbers of their state.
    pub(super) scans: Mutex<BTreeMap<u32, Weak<dyn Reports>>>,
}

impl Progress {
    pub(crate) fn report(&self, state: u32) -> Option<ScanReport> {
        let scan = self.scans.lock().get(&state)?.upgrade()?;
        scan.report()
    }
}
