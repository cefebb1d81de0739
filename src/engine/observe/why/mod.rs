//! `EXPLAIN WHY`: what holds a flow's output back, in plain words, in the order in which rows meet it.

mod load;
mod placement;
mod time;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tidegate_actors::message::EventTime;
use tidegate_actors::runtime::Ledger;
use tidegate_actors::state::StateTableId;

use super::advice::{count, describe_rejects, grouped};
use super::{Standing, scan_report};
use crate::catalog::{FlowInfo, TableKind, quoted};
use crate::connector::scan::{ScanReport, Unit, stored_report};
use crate::connector::{Connector, Kind};
use crate::engine::Engine;
use crate::engine::flows::Running;
use crate::error::Result;
use crate::plan::{ScanNode, StreamPlan, duration};

/// A source that has had rows to read for this long is behind, and a checkpoint that takes this long is slow.
const LONG_MS: i64 = 5000;
const RECENT_FAILURE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    Note,
    Warning,
    Error,
}

#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) topic: &'static str,
    pub(crate) severity: Severity,
    pub(crate) text: String,
    /// What to set or do.
    pub(crate) advice: Option<String>,
}

struct Diagnosis<'a> {
    engine: &'a Engine,
    flow: &'a FlowInfo,
    ledger: Ledger,
    /// Absent unless its actors run.
    live: Option<&'a Running>,
    /// That, and the other partitions that this node runs.
    parts: &'a [Running],
    now: EventTime,
    findings: Vec<Finding>,
}

/// A length of time, to the second if it is over one.
fn span(millis: i64) -> String {
    duration(if millis >= 1000 { millis - millis % 1000 } else { millis.max(0) })
}

impl Engine {
    pub(crate) fn diagnose(&self, flow: &FlowInfo) -> Result<Vec<Finding>> {
        let standing = self.standing(flow);
        let live = standing.running.first().filter(|_| standing.error.is_none());
        let (ledger, now, parts) = (self.ledger(flow)?, self.config.clock.now(), &standing.running[..]);
        let mut diagnosis = Diagnosis { engine: self, flow, ledger, live, parts, now, findings: Vec::new() };
        if self.cluster().is_some() {
            diagnosis.placement(&standing)?;
            if live.is_none() {
                return Ok(diagnosis.findings);
            }
        }
        diagnosis.state(&standing);
        diagnosis.restarts();
        diagnosis.upstream()?;
        // A flow that cannot be planned has said so in its state.
        let plan = standing.running.first().map(|running| Arc::clone(&running.plan));
        if let Some(plan) = plan.or_else(|| self.replan(flow).ok().map(Arc::new)) {
            let scans = diagnosis.scans(&plan)?;
            scans
                .iter()
                .filter(|_| standing.error.is_none())
                .for_each(|(scan, report)| diagnosis.input(scan, report));
            if standing.error.is_none() {
                diagnosis.time(&plan, &scans)?;
            }
            diagnosis.operators(&scans);
            diagnosis.output()?;
            diagnosis.rejects(&plan)?;
            diagnosis.growth(&plan);
        }
        Ok(diagnosis.findings)
    }
}

impl Diagnosis<'_> {
    fn say(&mut self, topic: &'static str, severity: Severity, text: String) {
        self.findings.push(Finding { topic, severity, text, advice: None });
    }

    /// Adds to the last finding.
    fn advise(&mut self, advice: impl Into<String>) {
        self.findings
            .last_mut()
            .into_iter()
            .zip([advice.into()])
            .for_each(|(last, advice)| last.advice = Some(advice));
    }

    fn state(&mut self, Standing { state, restarts, error, .. }: &Standing) {
        let totals = &self.ledger.totals;
        let done = format!(
            "It has committed {} in and {} out.",
            count(totals.all_rows_in(), "row"),
            grouped(totals.rows_out)
        );
        match (error, self.live) {
            (Some(error), _) if *state == "failed" => {
                self.say("state", Severity::Error, format!("The flow has failed: {error}"));
                let name = quoted(&self.flow.name);
                let reads_log = |&table: &u32| {
                    self.engine.catalog.tables.get(table).is_ok_and(|table| table.keeping.is_some())
                };
                let caveat = match self.flow.sources.iter().any(reads_log) {
                    true => {
                        " A stored table's changes are all read again, also a row that was deleted since."
                    }
                    false => "",
                };
                self.advise(format!(
                    "Mend that, and run RESTART FLOW {name}. It goes on from its last commit.{caveat}"
                ));
            }
            (Some(error), _) => {
                let text = format!("The flow is down, after {}: {error}", count(*restarts, "restart"));
                self.say("state", Severity::Error, text);
                self.advise("It tries again by itself, and goes on from its last commit.");
            }
            (None, Some(live)) if live.handle.status().is_loading => {
                let tables =
                    Vec::from_iter(live.plan.side_inputs().map(|shape| format!("`{}`", shape.table.label())));
                let text = format!(
                    "The flow reads no input until its side inputs are loaded: {}.",
                    tables.join(", ")
                );
                self.say("state", Severity::Warning, text);
            }
            (None, Some(_)) => self.say("state", Severity::Note, format!("The flow runs. {done}")),
            (None, None) => self.say(
                "state",
                Severity::Note,
                format!(
                    "The flow does not run in this process, so all here is as of its last commit. {done}"
                ),
            ),
        }
    }

    /// A flow that fails again and again runs in between.
    fn restarts(&mut self) {
        let Some(status) = self.live.map(|live| live.handle.status()) else { return };
        let failure =
            status.last_failure.filter(|(_, at)| status.is_recovering || at.elapsed() < RECENT_FAILURE);
        if let Some((error, at)) = failure {
            let (restarts, ago) = (count(status.restarts, "restart"), span(at.elapsed().as_millis() as i64));
            let since = if status.is_recovering { ", and has finished no checkpoint since" } else { "" };
            self.say(
                "state",
                Severity::Warning,
                format!("It has had {restarts}. It last failed {ago} ago{since}: {error}"),
            );
        }
    }

    fn upstream(&mut self) -> Result<()> {
        for writer in self.engine.all_upstream_of(&self.flow.sources)? {
            if self.engine.standing(&writer).error.is_some() {
                let text = format!("It depends on the output of flow `{}`, which is down.", writer.label());
                self.say("input", Severity::Error, text);
                self.advise(format!("See EXPLAIN WHY {}.", quoted(&writer.name)));
            }
        }
        Ok(())
    }

    fn scans<'p>(&self, plan: &'p StreamPlan) -> Result<Vec<(&'p ScanNode, ScanReport)>> {
        let report = |(scan, number)| match self.live.and_then(|_| scan_report(self.parts, number)) {
            Some(report) => Ok((scan, report)),
            None => {
                Ok((scan, stored_report(&self.engine.store, StateTableId { owner: self.flow.id, number })?))
            }
        };
        plan.scans().map(report).collect()
    }

    fn input(&mut self, scan: &ScanNode, report: &ScanReport) {
        let (table, kind) = (scan.table.label(), &scan.connector.kind);
        let read = self.ledger.totals.rows_in.get(&table).copied().unwrap_or_default();
        if !report.has_answered {
            self.say("input", Severity::Warning, format!("`{table}` has not yet said what it holds."));
            self.advise("If this lasts, check that its server can be reached.");
        } else if report.behind_ms >= LONG_MS {
            let left = match report.backlog {
                Some((bytes, Unit::Bytes)) => format!(", with {} left", count(bytes, "byte")),
                Some((records, Unit::Records)) => format!(", with {} left", count(records, "record")),
                None => String::new(),
            };
            let text = format!("The flow has been behind on `{table}` for {}{left}.", span(report.behind_ms));
            self.say("input", Severity::Warning, text);
        } else if report.partitions == 0 && self.engine.cluster().is_some() {
            self.say("input", Severity::Note, format!("This node reads nothing of `{table}`."));
        } else if read == 0 && report.behind_ms == 0 && (report.moved_at.is_some() || self.ledger.epoch.0 > 0)
        {
            self.say("input", Severity::Warning, format!("`{table}` has given no rows."));
            match kind {
                Kind::Filesystem(_) if report.partitions == 0 => {
                    self.advise("No file matches its 'path'. Names that start with . or _ are skipped.")
                }
                Kind::Table(_) if scan.table.kind == TableKind::MaterializedView => {
                    self.advise(format!("See EXPLAIN WHY {}.", quoted(&table)))
                }
                Kind::Remote(_) => self.advise("Check its 'topic' and its 'scan.startup.mode'."),
                _ => {}
            }
        }
        if let Some(file) = &report.unfinished {
            self.say(
                "input",
                Severity::Note,
                format!("The last line of {file} is not whole, and so is not read."),
            );
            self.advise("It is once it has its line break, and its quotes are closed.");
        }
        if report.has_future_row && scan.time.is_some() {
            self.say(
                "input",
                Severity::Warning,
                format!("`{table}` has rows dated in the future, which do not move its watermark."),
            );
            self.advise("Check their times. If they are right, raise 'watermark.max-future' on the table.");
        }
        if matches!(kind, Kind::Filesystem(_))
            && !scan.connector.is_unbounded()
            && self.engine.config.is_long_lived
        {
            self.say("input", Severity::Note, format!("`{table}` is not watched for new lines and files."));
            self.advise("To follow it, set 'source.monitor-interval' = '1 s' on the table.");
        }
    }

    fn output(&mut self) -> Result<()> {
        let Some(live) = self.live else { return Ok(()) };
        let sink = self.engine.catalog.tables.get(self.flow.sink)?;
        let (name, kind) = (sink.label(), Connector::of(&sink)?.kind);
        let under_way_ms =
            live.handle.status().checkpoint_since.map(|since| since.elapsed().as_millis() as i64);
        let interval = self
            .engine
            .config
            .checkpoint_interval
            .filter(|&every| every >= Duration::from_millis(LONG_MS as u64));
        if let Some(millis) = under_way_ms.filter(|&millis| millis >= LONG_MS) {
            let text =
                format!("Output shows at a checkpoint, and one has been under way for {}.", span(millis));
            self.say("checkpoint", Severity::Warning, text);
            self.advise(format!(
                "Check that `{name}` takes its rows, and the load on the state folder's disk."
            ));
        } else if let Some(every) =
            interval.filter(|_| live.plan.scans().any(|(scan, _)| scan.table.keeping.is_none()))
        {
            let text = format!(
                "Output shows at a checkpoint, and there is one every {}.",
                span(every.as_millis() as i64)
            );
            self.say("checkpoint", Severity::Note, text);
            self.advise("To see it sooner, lower --checkpoint-interval.");
        }
        if let Kind::Filesystem(files) = kind {
            let every = span(files.roll_interval.as_millis() as i64);
            self.say(
                "sink",
                Severity::Note,
                format!("A file of `{name}` shows once it is rolled, which takes up to {every}."),
            );
            self.advise("To see it sooner, lower 'sink.rolling-policy.rollover-interval' on the table.");
        }
        Ok(())
    }

    fn rejects(&mut self, plan: &StreamPlan) -> Result<()> {
        let totals = self.ledger.totals.clone();
        for rejected in &totals.rejects.0 {
            let scan = plan.scans().map(|(scan, _)| scan).find(|scan| scan.table.label() == rejected.source);
            let (text, advice) = describe_rejects(
                rejected,
                totals.rows_in.get(&rejected.source).copied().unwrap_or_default(),
                scan.and_then(|scan| scan.time?.delay_ms).unwrap_or_default(),
                scan.and_then(|scan| scan.connector.has_unsorted_files()),
            );
            self.say("rejects", Severity::Warning, text);
            self.advise(
                advice.unwrap_or_else(|| "To see them: SELECT * FROM system.rejected_rows".to_owned()),
            );
        }
        Ok(())
    }

    fn growth(&mut self, plan: &StreamPlan) {
        if let kept @ [_, ..] = &plan.unbounded_state()[..] {
            self.say(
                "state size",
                Severity::Note,
                format!("Nothing bounds some of its state: {}.", kept.join("; ")),
            );
            self.advise("If its keys have no end, SET 'table.exec.state.ttl' before you create it.");
        }
    }
}
