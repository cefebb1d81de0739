//! What flows have done and what they hold, for the summary and for tests.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, TimestampMillisecondArray};
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::{Chunk, Epoch};
use tidegate_actors::metrics::Metrics;
use tidegate_actors::operator::window::{Pane, count_open_windows};
use tidegate_actors::rejects::{RejectCount, RejectedRow};
use tidegate_actors::runtime::{FlowStatus, Ledger};
use tidegate_actors::state::{
    Cleaning, Environment, RowCodec, StateTable, StateTableId, VirtualNodes, scan_committed,
};

use super::Engine;
use super::flows::Running;
use super::observe::{count, describe_rejects};
use crate::catalog::{FIRST_TEMPORARY_ID, FlowInfo};
use crate::error::Result;
use crate::plan::StreamPlan;

const MAX_PAST_REPORTS: usize = 1000;

/// What a flow, or a query's temporary flow, has done in this engine.
#[derive(Clone)]
pub(crate) struct FlowReport {
    /// Absent for a query.
    pub(crate) name: Option<String>,
    pub(crate) status: FlowStatus,
    /// In words, if it has any.
    pub(crate) open_windows: Option<String>,
    /// The declared watermark delay of each source that has one.
    pub(crate) delays_ms: BTreeMap<String, i64>,
    /// Whether each source of files is declared unsorted.
    pub(crate) unsorted: BTreeMap<String, bool>,
}

impl FlowReport {
    /// What became of some of its rejected rows, and what would have kept them.
    pub(crate) fn describe(&self, rejected: &RejectCount) -> (String, Option<String>) {
        describe_rejects(
            rejected,
            self.status.totals.rows_in.get(&rejected.source).copied().unwrap_or_default(),
            self.delays_ms.get(&rejected.source).copied().unwrap_or_default(),
            self.unsorted.get(&rejected.source).copied(),
        )
    }

    fn of(flow: &Running, open_windows: Option<String>) -> Self {
        let delays_ms = flow
            .plan
            .scans()
            .filter_map(|(scan, _)| Some((scan.table.label(), scan.time?.delay_ms?)))
            .collect();
        Self {
            name: (flow.id < FIRST_TEMPORARY_ID).then(|| flow.name.clone()),
            status: flow.handle.status(),
            open_windows,
            delays_ms,
            unsorted: flow
                .plan
                .scans()
                .filter_map(|(scan, _)| Some((scan.table.label(), scan.connector.has_unsorted_files()?)))
                .collect(),
        }
    }
}

/// What is kept of the flows and queries that have stopped.
#[derive(Default)]
pub(super) struct Past {
    reports: VecDeque<FlowReport>,
    /// The latest rows that queries rejected.
    pub(super) rejected: VecDeque<RejectedRow>,
}

impl Past {
    pub(super) fn remember(&mut self, flow: &Running) {
        let report = FlowReport::of(flow, None);
        if report.name.is_some() || report.status.totals.rejects.total() > 0 {
            self.reports.push_back(report);
            self.reports.drain(..self.reports.len().saturating_sub(MAX_PAST_REPORTS));
        }
    }
}

impl Engine {
    /// A report for each flow that has run, and for each query that rejected rows.
    pub(crate) fn reports(&self) -> Result<Vec<FlowReport>> {
        let mut reports = Vec::from(self.past.lock().reports.clone());
        for flow in self.running() {
            reports.push(FlowReport::of(&flow, self.open_windows(flow.id, &flow.plan)?));
        }
        let mirrors = self.running_mirrors().into_iter().map(|mirror| FlowReport::of(&mirror, None));
        reports.extend(mirrors.filter(|report| report.status.totals.rejects.total() > 0));
        Ok(reports)
    }

    /// Tells a host, which gets no summary, of the rows that its flows have set aside.
    pub(crate) fn warn_of_rejects(&self) {
        for report in self.running().iter().map(|flow| FlowReport::of(flow, None)) {
            for (text, advice) in report.status.totals.rejects.0.iter().map(|count| report.describe(count)) {
                let (flow, advice) =
                    (report.name.as_deref().unwrap_or_default(), advice.map(|text| text + " "));
                tracing::warn!(
                    "flow `{flow}`: {text} {}See system.rejected_rows",
                    advice.unwrap_or_default()
                );
            }
        }
    }

    /// A flow's open windows in words, if it has any. Counting sessions would take a read of them all.
    pub(super) fn open_windows(&self, flow: u32, plan: &StreamPlan) -> Result<Option<String>> {
        let mut has_sessions = false;
        for (_, state) in plan.states().filter(|(_, state)| state.has_sessions) {
            let sessions = StateTableId { owner: flow, number: state.number };
            scan_committed(&self.store, sessions, |_, _| {
                has_sessions = true;
                Ok(false)
            })?;
        }
        Ok(match (self.count_open_windows(flow, plan)?, has_sessions) {
            (0, _) => has_sessions.then(|| "some sessions".to_owned()),
            (windows, false) => Some(count(windows, "window")),
            (windows, true) => Some(format!("{} and some sessions", count(windows, "window"))),
        })
    }

    fn count_open_windows(&self, flow: u32, plan: &StreamPlan) -> Result<u64> {
        let metrics = Metrics::new(Arc::new(metrics::NoopRecorder));
        let environment = Environment {
            store: Arc::clone(&self.store),
            memory: MemoryBudget::new(self.config.memory_bytes),
            metrics,
            batch_rows: self.config.batch_rows,
            clock: self.config.clock.clone(),
            resumed_from: Epoch::default(),
            audits: false,
            pace: Default::default(),
            share: None,
        };
        let counts = plan
            .states()
            .filter_map(|(_, state)| Some((state.number, state.groups.as_ref()?.1?)))
            .map(|(number, windows)| {
                let table = StateTable::open(
                    &environment,
                    StateTableId { owner: flow, number },
                    VirtualNodes::ALL,
                    Some(Cleaning::default()),
                )?;
                Ok(count_open_windows(&table, windows)?)
            });
        counts.sum()
    }

    /// How much of the listed input is read, and how much was listed, in bytes or rows.
    pub(crate) fn progress(&self) -> (u64, u64) {
        let flows = self.running().into_iter().chain(self.queries.running());
        flows.fold((0, 0), |(done, total), flow| {
            (done + flow.progress.done.load(Relaxed), total.saturating_add(flow.progress.total.load(Relaxed)))
        })
    }

    pub(crate) fn committed_epoch(&self, flow: &FlowInfo) -> Result<Epoch> {
        Ok(Ledger::read(&self.store, flow.id)?.epoch)
    }

    /// The number of columns that a flow writes.
    pub(crate) fn sink_width(&self, flow: &FlowInfo) -> Result<usize> {
        Ok(self.catalog.tables.get(flow.sink)?.physical_columns().len())
    }

    /// For each aggregate of a flow, the keys of its committed rows. Those of a window start with its end.
    pub(crate) fn state_keys(&self, flow: &FlowInfo) -> Result<Vec<Chunk>> {
        let plan = self.replan(flow)?;
        let keys = plan.states().filter_map(|(_, state)| Some((state.number, state.groups.as_ref()?))).map(
            |(number, (key_types, windows))| {
                let mut keys = Vec::new();
                scan_committed(&self.store, StateTableId { owner: flow.id, number }, |key, _| {
                    keys.push(key.to_vec());
                    Ok(true)
                })?;
                let pane_bytes = windows.map_or(0, |_| Pane::KEY_BYTES);
                let mut columns = RowCodec::for_keys(key_types)?
                    .decode(keys.iter().map(|key| key.get(pane_bytes..).unwrap_or_default()))?;
                if windows.is_some() {
                    let ends =
                        keys.iter().map(|key| Ok(Pane::of_key(key)?.last_end)).collect::<Result<Vec<_>>>()?;
                    columns.insert(0, Arc::new(TimestampMillisecondArray::from(ends)) as ArrayRef);
                }
                Ok(Chunk::new(columns, keys.len())?)
            },
        );
        keys.collect()
    }
}
