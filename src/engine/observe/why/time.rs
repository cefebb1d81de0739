//! What holds the watermark, and what waits for it.

use tidegate_actors::message::EventTime;

use super::{Diagnosis, Severity, span};
use crate::catalog::TableKind;
use crate::connector::scan::{PartitionReport, ScanReport};
use crate::error::Result;
use crate::plan::{ScanNode, StreamPlan, duration};

/// A watermark that has stood for this long is worth a warning.
const STALLED_MS: i64 = 60_000;

impl Diagnosis<'_> {
    /// The watermark of the source that is furthest behind, and what waits for it.
    pub(super) fn time(&mut self, plan: &StreamPlan, scans: &[(&ScanNode, ScanReport)]) -> Result<()> {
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
        let may_idle =
            scan.connector.source.idle_timeout.is_none() && scan.table.kind != TableKind::MaterializedView;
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
                format!("{stands} Only a new row with a later time moves it."),
            ),
        }
        self.windows(plan, scan)
    }

    fn windows(&mut self, plan: &StreamPlan, scan: &ScanNode) -> Result<()> {
        let Some(live) = self.live else {
            if let Some(open) = self.engine.open_windows(self.flow.id, plan)? {
                self.say("window", Severity::Note, format!("It has {open} open."));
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
}
