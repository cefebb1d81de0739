//! What an engine knows of its running flows: meters, five minutes of samples, and the gauges that those set.
//!
//! Metrics, `system.operators`, `EXPLAIN WHY` and the live page all read from here, so they agree.

mod advice;
#[cfg(feature = "cli")]
mod status;
mod why;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use advice::count;
pub(super) use advice::describe_rejects;
use parking_lot::Mutex;
use serde::Serialize;
use tidegate_actors::memory::Pool;
use tidegate_actors::message::EventTime;
use tidegate_actors::metrics::{self as names, Metrics};
use tidegate_actors::runtime::{FlowState, Ledger, Meter, Reading};

use super::flows::{Running, Slot};
use super::{Engine, UPKEEP_INTERVAL};
use crate::catalog::FlowInfo;
use crate::connector::scan::{ScanReport, Unit};
use crate::error::{Error, Result};
use crate::plan::Outlined;

const MAX_SAMPLES: usize = 300;
/// Rates are over about this long.
const RECENT: Duration = Duration::from_secs(10);
/// The most characters of an operator's line that its metrics' label has.
const LABEL_CHARS: usize = 48;

/// A flow at one moment. The counts are since this engine started it.
#[derive(Clone, Serialize)]
struct Sample {
    at: i64,
    rows_in: u64,
    rows_out: u64,
    behind_ms: i64,
    /// How far the watermark is behind the wall clock.
    watermark_lag_ms: Option<i64>,
    checkpoint_ms: Option<f64>,
    memory_bytes: u64,
    disk_bytes: u64,
}

/// What an operator has done of late.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Load {
    pub(super) rows_per_second: f64,
    /// Parts of all the workers' time, from 0 to 1.
    pub(super) busy: f64,
    pub(super) backpressured: f64,
}

/// The measurements of one flow. A query's has no operators.
pub(super) struct Observed {
    pub(super) operators: Vec<Outlined>,
    pub(super) meters: Vec<Arc<Meter>>,
    workers: usize,
    started: EventTime,
    /// The meters' readings of the last seconds, oldest first. There is always one.
    recent: Mutex<VecDeque<(Instant, Vec<Reading>)>>,
    samples: Mutex<VecDeque<Sample>>,
}

impl Observed {
    pub(super) fn new(operators: Vec<Outlined>, flow: &Metrics, workers: usize, started: EventTime) -> Self {
        let meter = |(number, operator): (usize, &Outlined)| {
            let label: String = operator.label.chars().take(LABEL_CHARS).collect();
            Meter::new(&flow.labelled("operator", &format!("{number} {label}")), workers)
        };
        Self {
            meters: (1..).zip(&operators).map(meter).collect(),
            recent: Mutex::new([(Instant::now(), vec![Reading::default(); operators.len()])].into()),
            samples: Mutex::default(),
            operators,
            workers,
            started,
        }
    }

    pub(super) fn readings(&self) -> Vec<Reading> {
        self.meters.iter().map(|meter| meter.read()).collect()
    }

    pub(super) fn loads(&self) -> Vec<Load> {
        let (since, before) = self.recent.lock()[0].clone();
        let seconds = since.elapsed().as_secs_f64().max(1e-3);
        let part = |time: f64| (time / seconds / self.workers as f64).clamp(0.0, 1.0);
        let load = |(now, before): (Reading, Reading)| Load {
            rows_per_second: (now.rows_out - before.rows_out) as f64 / seconds,
            busy: part(now.busy_seconds - before.busy_seconds),
            backpressured: part(now.backpressured_seconds - before.backpressured_seconds),
        };
        let mut readings = self.readings();
        // A sink gives no rows, so its rate is of those that it takes.
        let mut before = before;
        [&mut readings, &mut before]
            .into_iter()
            .filter_map(|all| all.last_mut())
            .for_each(|sink| sink.rows_out = sink.rows_in);
        readings.into_iter().zip(before).map(load).collect()
    }

    fn remember(&self, readings: Vec<Reading>, sample: Sample) {
        let (mut recent, mut samples) = (self.recent.lock(), self.samples.lock());
        recent.push_back((Instant::now(), readings));
        while recent.get(1).is_some_and(|(at, _)| at.elapsed() >= RECENT) {
            recent.pop_front();
        }
        samples.push_back(sample);
        let excess = samples.len().saturating_sub(MAX_SAMPLES);
        samples.drain(..excess);
    }
}

/// Whether a flow runs, as `system.flows` spells it, and why not.
pub(super) struct Standing {
    pub(super) state: &'static str,
    pub(super) restarts: u64,
    pub(super) error: Option<String>,
    /// Itself, or in a cluster its partitions on this node. They share their meters.
    pub(super) running: Vec<Running>,
}

/// What the scan with the state `number` says, in all the `parts` of a flow.
fn scan_report(parts: &[Running], number: u32) -> Option<ScanReport> {
    parts.iter().filter_map(|part| part.progress.report(number)).reduce(ScanReport::merge)
}

impl Engine {
    pub(super) fn standing(&self, flow: &FlowInfo) -> Standing {
        if self.cluster().is_some() {
            return self.standing_of_partitions(flow);
        }
        let slot = self.flows.lock().get(&flow.id).cloned();
        let status = slot.as_ref().map(|slot| slot.as_ref().map(|running| running.handle.status()));
        let (state, restarts, error) = match status {
            None => ("stopped", 0, None),
            Some(Err(error)) => ("failed", 0, Some(Error::to_string(error))),
            Some(Ok(status)) => match status.state {
                FlowState::Running => ("running", status.restarts, None),
                FlowState::Restarting(error) => ("restarting", status.restarts, Some(error.to_string())),
                FlowState::Failed(error) => ("failed", status.restarts, Some(error.to_string())),
            },
        };
        Standing { state, restarts, error, running: slot.into_iter().flatten().collect() }
    }

    /// The owners of a flow's state: itself, or in a cluster the partitions that run on this node.
    pub(super) fn owners(&self, flow: &FlowInfo) -> Vec<u32> {
        match self.cluster() {
            Some(_) => self.standing(flow).running.iter().map(|partition| partition.id).collect(),
            None => vec![flow.id],
        }
    }

    /// What those have committed.
    pub(super) fn ledger(&self, flow: &FlowInfo) -> Result<Ledger> {
        let mut sum = Ledger::default();
        for owner in self.owners(flow) {
            let Ledger { epoch, totals, .. } = Ledger::read(&self.store, owner)?;
            sum.epoch = sum.epoch.max(epoch);
            sum.totals.add(&totals);
        }
        Ok(sum)
    }

    /// Samples the flows and sets the gauges, unless that was done a moment ago.
    pub(super) fn sample(&self) -> Result<()> {
        let mut sampled = self.sampled.lock();
        if sampled.is_some_and(|at| at.elapsed() < UPKEEP_INTERVAL / 2) {
            return Ok(());
        }
        *sampled = Some(Instant::now());
        // This is the one part that works while the store does not.
        let mut outcome = Ok(());
        for parts in self.running_by_flow() {
            outcome = outcome.and(self.sample_flow(&parts));
        }
        if self.cluster().is_some() {
            outcome = outcome.and(self.sample_cluster());
        }
        outcome.and(self.sample_engine())
    }

    fn sample_engine(&self) -> Result<()> {
        let (metrics, config) = (&self.metrics, &self.config);
        let set = |metric, value: u64| metrics.gauge(metric).set(value as f64);
        set(names::WORKERS, config.workers as u64);
        set(names::MEMORY_BUDGET, config.memory_bytes as u64);
        metrics.labelled("version", env!("CARGO_PKG_VERSION")).gauge(names::BUILD_INFO).set(1.0);
        if let Ok(disk) = rustix::fs::statvfs(self.folder.store_path()) {
            set(names::DISK_FREE, disk.f_bavail.saturating_mul(disk.f_frsize));
            set(names::DISK_SIZE, disk.f_blocks.saturating_mul(disk.f_frsize));
        }
        let health = self.scratch.health()?;
        set(names::STATE_STORE, health.size_bytes);
        set(names::STORE_PENDING_COMPACTION, health.pending_compaction_bytes);
        metrics.gauge(names::STORE_STALLS).set(health.stalled.as_secs_f64());
        for (pool, bytes) in self.memory_pools(health.memory_bytes) {
            metrics.labelled("pool", pool).gauge(names::MEMORY_USED).set(bytes as f64);
        }
        Ok(())
    }

    fn memory_pools(&self, store_bytes: u64) -> [(&'static str, u64); 5] {
        let used = |pool| self.memory.used(pool) as u64;
        [
            ("cache", used(Pool::Cache)),
            ("dirty", used(Pool::Dirty)),
            ("sealed", used(Pool::Sealed)),
            ("filters", used(Pool::Filter)),
            ("store", store_bytes),
        ]
    }

    fn sample_flow(&self, parts: &[Running]) -> Result<()> {
        let statuses = parts.iter().map(|part| part.handle.status());
        let (Some(flow), Some(status)) =
            (parts.first(), statuses.min_by_key(|status| status.last_checkpoint))
        else {
            return Ok(());
        };
        let (observed, now) = (&flow.observed, self.config.clock.now());
        let reports =
            flow.plan.scans().filter_map(|(scan, number)| Some((scan, scan_report(parts, number)?)));
        let (readings, reports) = (observed.readings(), Vec::from_iter(reports));
        let disk =
            parts.iter().map(|part| self.store.disk_bytes_of(part.id)).sum::<tidegate_actors::Result<u64>>();
        let disk_bytes = disk.as_ref().copied().unwrap_or_default();
        let watermarks = reports.iter().map(|(_, report)| report.watermark);
        let sources = observed.operators.iter().zip(&readings).filter(|(operator, _)| operator.is_source);
        let sample = Sample {
            at: now.0,
            rows_in: sources.map(|(_, reading)| reading.rows_out).sum(),
            rows_out: readings.last().map_or(0, |sink| sink.rows_in),
            behind_ms: reports.iter().map(|(_, report)| report.behind_ms).max().unwrap_or_default(),
            watermark_lag_ms: watermarks
                .filter(|watermark| ![EventTime::START, EventTime::END].contains(watermark))
                .min()
                .map(|watermark| now.0.saturating_sub(watermark.0)),
            checkpoint_ms: status.last_checkpoint.map(|(_, took)| took.as_secs_f64() * 1e3),
            memory_bytes: self
                .registry
                .gauge_value(names::STATE_MEMORY, "flow", &flow.name)
                .unwrap_or_default() as u64,
            disk_bytes,
        };
        observed.remember(readings, sample);

        // A flow that is stopped meanwhile must not get its series back.
        let (flows, is_whole) = (self.flows.lock(), self.cluster().is_none());
        let is_this = |slot: &Slot| slot.as_ref().is_ok_and(|now| Arc::ptr_eq(&now.observed, observed));
        if !is_whole || flows.get(&flow.id).is_some_and(is_this) {
            let metrics = self.metrics.labelled("flow", &flow.name);
            let last_checkpoint = status.last_checkpoint.map_or(observed.started, |(at, _)| at);
            if is_whole {
                metrics.gauge(names::FLOW_UP).set(f64::from(!status.is_recovering));
            }
            metrics.gauge(names::LAST_CHECKPOINT).set(last_checkpoint.0 as f64 / 1e3);
            metrics.gauge(names::STATE_DISK).set(disk_bytes as f64);
            // Of two scans of one table, the one that is further behind counts.
            let mut reports = reports;
            reports.sort_by_key(|(_, report)| report.behind_ms);
            let by_source = reports.into_iter().map(|(scan, report)| (scan.table.label(), (scan, report)));
            for (source, (scan, report)) in BTreeMap::from_iter(by_source) {
                let metrics = metrics.labelled("source", &source);
                if !is_whole && scan.time.is_some() {
                    metrics.gauge(names::WATERMARK).set(report.watermark.seconds());
                }
                metrics.gauge(names::SOURCE_BEHIND).set(report.behind_ms as f64 / 1e3);
                match report.backlog {
                    Some((bytes, Unit::Bytes)) => {
                        metrics.gauge(names::SOURCE_BACKLOG_BYTES).set(bytes as f64)
                    }
                    Some((records, Unit::Records)) => {
                        metrics.gauge(names::SOURCE_BACKLOG_RECORDS).set(records as f64)
                    }
                    None => {}
                }
            }
        }
        Ok(disk.map(drop)?)
    }
}
