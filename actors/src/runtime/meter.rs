//! What one operator of a flow has done, over all its actors and runs. The runtime measures it, so operators carry no such code.
//!
//! It costs one look at the clock and a few additions for each chunk, and nothing for each row.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge};

use crate::message::EventTime;
use crate::metrics::{Metrics, OPERATOR_BACKPRESSURED, OPERATOR_BUSY, OPERATOR_ROWS_IN, OPERATOR_ROWS_OUT};

pub(super) struct Rows(AtomicU64, Counter);

impl Rows {
    pub(super) fn add(&self, rows: usize) {
        self.0.fetch_add(rows as u64, Relaxed);
        self.1.increment(rows as u64);
    }
}

pub(super) struct Time(AtomicU64, Gauge);

impl Time {
    pub(super) fn add(&self, time: Duration) {
        self.0.fetch_add(time.as_nanos() as u64, Relaxed);
        self.1.increment(time.as_secs_f64());
    }

    fn seconds(&self) -> f64 {
        Duration::from_nanos(self.0.load(Relaxed)).as_secs_f64()
    }
}

/// Measures one operator.
pub struct Meter {
    pub(super) rows_in: Rows,
    pub(super) rows_out: Rows,
    pub(super) busy: Time,
    pub(super) backpressured: Time,
    /// Each worker's [`crate::operator::Operator::next_due`] at its last barrier, or the end of time.
    due: Box<[AtomicI64]>,
}

/// A meter's totals. Times are summed over the workers.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reading {
    /// Rows that it took.
    pub rows_in: u64,
    /// Rows that it gave.
    pub rows_out: u64,
    /// How long it worked, or waited for a side input or as a sink.
    pub busy_seconds: f64,
    /// How long it waited for what comes after it.
    pub backpressured_seconds: f64,
}

impl Meter {
    /// A meter whose series have the labels of `metrics`.
    pub fn new(metrics: &Metrics, workers: usize) -> Arc<Self> {
        Arc::new(Self {
            rows_in: Rows(AtomicU64::new(0), metrics.counter(OPERATOR_ROWS_IN)),
            rows_out: Rows(AtomicU64::new(0), metrics.counter(OPERATOR_ROWS_OUT)),
            busy: Time(AtomicU64::new(0), metrics.gauge(OPERATOR_BUSY)),
            backpressured: Time(AtomicU64::new(0), metrics.gauge(OPERATOR_BACKPRESSURED)),
            due: (0..workers).map(|_| AtomicI64::new(EventTime::END.0)).collect(),
        })
    }

    /// Its totals so far.
    pub fn read(&self) -> Reading {
        Reading {
            rows_in: self.rows_in.0.load(Relaxed),
            rows_out: self.rows_out.0.load(Relaxed),
            busy_seconds: self.busy.seconds(),
            backpressured_seconds: self.backpressured.seconds(),
        }
    }

    /// The watermark that the operator waits for, as of the last barrier.
    pub fn next_due(&self) -> Option<EventTime> {
        self.due.iter().map(|due| EventTime(due.load(Relaxed))).min().filter(|&due| due != EventTime::END)
    }

    pub(super) fn set_due(&self, worker: usize, due: Option<EventTime>) {
        self.due[worker].store(due.unwrap_or(EventTime::END).0, Relaxed);
    }
}

/// Shares out an actor's time among its operators.
pub(super) struct Stopwatch(pub(super) Instant);

impl Stopwatch {
    /// Gives the time since the last lap to `meter`. With none, it goes to the next that has one.
    pub(super) fn lap(&mut self, meter: &Option<Arc<Meter>>) {
        if let Some(meter) = meter {
            let now = Instant::now();
            meter.busy.add(now - std::mem::replace(&mut self.0, now));
        }
    }
}
