//! `EXPLAIN WHY`: what holds a flow's output back, in plain words, in the order in which rows meet it.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tidegate_actors::message::EventTime;
use tidegate_actors::runtime::Ledger;
use tidegate_actors::state::StateTableId;

use super::advice::{count, describe_rejects, grouped};
use super::{Load, Standing};
use crate::catalog::{FlowInfo, quoted};
use crate::connector::scan::{PartitionReport, ScanReport, Unit, stored_report};
use crate::connector::{Connector, Kind};
use crate::engine::Engine;
use crate::engine::flows::Running;
use crate::error::Result;
use crate::plan::{ScanNode, StreamPlan, duration};

/// A source that has had rows to read for this long is behind, and a checkpoint that takes this long is slow.
const LONG_MS: i64 = 5000;
/// A watermark that has stood for this long is worth a warning.
const STALLED_MS: i64 = 60_000;
/// From this part of the workers' time on, a flow is short of it.
const LOADED: f64 = 0.5;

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
    now: EventTime,
    findings: Vec<Finding>,
}

/// A length of time, to the second if it is over one.
fn span(millis: i64) -> String {
    duration(if millis >= 1000 { millis - millis % 1000 } else { millis.max(0) })
}

fn percent(part: f64) -> String {
    format!("{:.0}%", 100.0 * part)
}

impl Engine {
    pub(crate) fn diagnose(&self, flow: &FlowInfo) -> Result<Vec<Finding>> {
        let standing = self.standing(flow);
        let live = standing.running.as_ref().filter(|_| standing.error.is_none());
        let (ledger, now) = (Ledger::read(&self.store, flow.id)?, self.config.clock.now());
        let mut diagnosis = Diagnosis { engine: self, flow, ledger, live, now, findings: Vec::new() };
        diagnosis.state(&standing);
        diagnosis.upstream()?;
        // A flow that cannot be planned has said so in its state.
        let plan = standing.running.as_ref().map(|running| Arc::clone(&running.plan));
        if let Some(plan) = plan.or_else(|| self.replan(flow).ok().map(Arc::new)) {
            let scans = diagnosis.scans(&plan)?;
            scans.iter().for_each(|(scan, report)| diagnosis.input(scan, report));
            diagnosis.time(&plan, &scans)?;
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
                self.advise(format!(
                    "Mend that, and run RESTART FLOW {name}. It goes on from its last commit."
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
        let report = |(scan, number)| match self.live.and_then(|live| live.progress.report(number)) {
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
        } else if read == 0 && report.behind_ms == 0 {
            self.say("input", Severity::Warning, format!("`{table}` has given no rows."));
            match kind {
                Kind::Filesystem(_) if report.partitions == 0 => {
                    self.advise("No file matches its 'path'. Names that start with . or _ are skipped.")
                }
                Kind::Filesystem(_) => self.advise("A last line is read once it has its line break."),
                Kind::Remote(_) => self.advise("Check its 'topic' and its 'scan.startup.mode'."),
                _ => {}
            }
        }
        if matches!(kind, Kind::Filesystem(_))
            && !scan.connector.is_unbounded()
            && self.engine.config.is_long_lived
        {
            self.say("input", Severity::Note, format!("`{table}` is not watched for new lines and files."));
            self.advise("To follow it, set 'source.monitor-interval' = '1 s' on the table.");
        }
    }

    /// The watermark of the source that is furthest behind, and what waits for it.
    fn time(&mut self, plan: &StreamPlan, scans: &[(&ScanNode, ScanReport)]) -> Result<()> {
        let timed = || scans.iter().filter(|(scan, _)| scan.time.is_some());
        let Some((scan, report)) = timed().min_by_key(|(_, report)| (report.is_idle, report.watermark))
        else {
            return Ok(());
        };
        let (table, watermark) = (scan.table.label(), report.watermark);
        if watermark == EventTime::END {
            self.say(
                "watermark",
                Severity::Note,
                "The input has ended, and every window is closed.".to_owned(),
            );
            return Ok(());
        }
        let stood_ms = report.moved_at.map(|at| self.now.0 - at.0);
        let severity = if stood_ms >= Some(STALLED_MS) { Severity::Warning } else { Severity::Note };
        let since = report.moved_at.zip(stood_ms).filter(|(_, ms)| *ms >= 1000).map_or_else(
            String::new,
            |(at, ms)| {
                format!(", and that has been so since {} UTC ({})", EventTime(at.0 - at.0 % 1000), span(ms))
            },
        );
        let stands = match watermark {
            EventTime::START => format!("`{table}` has no watermark yet{since}."),
            _ => format!("The watermark of `{table}` is {watermark}{since}."),
        };
        let others = timed().map(|(_, other)| other.watermark).filter(|&other| other != EventTime::END).max();
        let may_idle = scan.connector.source.idle_timeout.is_none() && scan.table.keeping.is_none();
        let set_idle =
            format!("To go on without a silent partition, set 'scan.watermark.idle-timeout' on `{table}`.");
        match &report.laggard {
            Some(PartitionReport { name, has_data: true, .. }) if scan.connector.source.unsorted => self.say(
                "watermark",
                severity,
                format!(
                    "{stands} {name} holds it until it is read to its end, since 'scan.order' is 'unsorted'."
                ),
            ),
            Some(PartitionReport { has_data: true, .. }) if report.partitions == 1 => {
                self.say("watermark", severity, format!("{stands} It follows the rows as they are read."))
            }
            Some(PartitionReport { name, has_data: true, .. }) => self.say(
                "watermark",
                severity,
                format!("{stands} It follows {name}, which is still being read."),
            ),
            Some(PartitionReport { name, watermark: own, .. }) if report.lead > *own => {
                let text = format!(
                    "{stands} {name} holds it: that has no new rows, while another is at {}.",
                    report.lead
                );
                self.say("watermark", Severity::Warning, text);
                may_idle.then(|| self.advise(set_idle));
            }
            _ if let Some(ahead) = others.filter(|&other| other > watermark) => {
                let text = format!(
                    "{stands} It has no new rows, and so holds back another source, which is at {ahead}."
                );
                self.say("watermark", severity, text);
                may_idle.then(|| self.advise(set_idle));
            }
            _ => self.say(
                "watermark",
                severity,
                format!("{stands} All its rows are read, and only a later one moves it."),
            ),
        }
        self.windows(plan, scan)
    }

    fn windows(&mut self, plan: &StreamPlan, scan: &ScanNode) -> Result<()> {
        let Some(live) = self.live else {
            let open = self.engine.open_windows(self.flow.id, plan)?;
            if open > 0 {
                self.say("window", Severity::Note, format!("It has {} open.", count(open, "window")));
            }
            return Ok(());
        };
        let operators = live.observed.operators.iter().zip(&live.observed.meters);
        let due = operators.filter_map(|(operator, meter)| Some((meter.next_due()?, &operator.label))).min();
        let Some((due, operator)) = due else { return Ok(()) };
        let delay_ms = scan.time.and_then(|time| time.delay_ms).unwrap_or_default();
        let delay =
            if delay_ms > 0 { format!(", as the delay is {}", duration(delay_ms)) } else { String::new() };
        let text = format!(
            "The next window closes at {due}, in \"{operator}\". That takes a row of `{}` dated {} or later{delay}.",
            scan.table.label(),
            EventTime(due.0.saturating_add(delay_ms))
        );
        self.say("window", Severity::Note, text);
        Ok(())
    }

    fn operators(&mut self, scans: &[(&ScanNode, ScanReport)]) {
        let Some(observed) = self.live.map(|live| &live.observed) else { return };
        let (loads, readings) = (observed.loads(), observed.readings());
        let (_sink, before_sink) = observed.operators.split_last().unzip();
        let swallows = before_sink.unwrap_or_default().iter().zip(&readings).find(|(operator, reading)| {
            reading.rows_in > 0 && reading.rows_out == 0 && !operator.waits_for_time
        });
        if let Some((operator, reading)) = swallows {
            let taken = count(reading.rows_in, "row");
            let text =
                format!("Since the flow started, \"{}\" has taken {taken} and given none.", operator.label);
            self.say("operator", Severity::Warning, text);
            self.advise("Check its condition against the rows, and that each of its inputs has some.");
        }

        let is_behind = scans.iter().any(|(_, report)| report.behind_ms >= LONG_MS);
        let busy: f64 = loads.iter().map(|load| load.busy).sum();
        let waited = loads.iter().map(|load| load.backpressured).fold(0.0, f64::max);
        let busiest = observed.operators.iter().zip(&loads).max_by(|a, b| a.1.busy.total_cmp(&b.1.busy));
        let Some((operator, Load { busy: own, .. })) = busiest else { return };
        let severity = if is_behind { Severity::Warning } else { Severity::Note };
        if busy >= LOADED || (is_behind && busy >= waited) {
            let text = format!(
                "\"{}\" is the busiest operator, with {} of the workers' time. The whole flow takes {}.",
                operator.label,
                percent(*own),
                percent(busy.min(1.0))
            );
            self.say("bottleneck", severity, text);
            is_behind.then(|| self.advise(match busy >= LOADED {
                true => "Give it more cores and --workers. If tidegate_state_reads_total grows fast, raise --memory.",
                false => "Other flows, queries or processes have the rest of the time, or its rows have few distinct keys.",
            }));
        } else if waited >= LOADED || is_behind {
            let text = format!("Its operators wait for commits {} of the time.", percent(waited));
            self.say("bottleneck", Severity::Warning, text);
            self.advise("The disk or the sink is the limit. A higher --memory lets each commit take more.");
        } else {
            let text =
                format!("No operator holds it back: the flow takes {} of the workers' time.", percent(busy));
            self.say("bottleneck", Severity::Note, text);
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
                scan.is_some_and(|scan| scan.connector.source.unsorted),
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
