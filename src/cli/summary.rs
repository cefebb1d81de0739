//! The closing summary: what each flow did, what it set aside, and what to set to keep those rows.

use std::time::Duration;

use indicatif::HumanCount;
use tidegate_actors::rejects::RejectCount;

use crate::engine::{FlowReport, count};

/// The most characters shown of a rejected record.
const RAW_CHARS: usize = 100;

/// How a run ended.
pub(super) struct Ending {
    pub(super) elapsed: Duration,
    /// Whether its state outlives it.
    pub(super) is_lasting: bool,
    pub(super) was_interrupted: bool,
}

fn rejects(report: &FlowReport, rejected: &RejectCount) -> impl Iterator<Item = String> {
    let (text, advice) = report.describe(rejected);
    [text].into_iter().chain(advice).map(|line| format!("  {line}"))
}

fn flow(report: &FlowReport) -> Vec<String> {
    let (status, totals) = (&report.status, &report.status.totals);
    let name = report.name.as_ref().map_or_else(|| "query".to_owned(), |name| format!("flow `{name}`"));
    let mut head =
        format!("{name}: {} in, {} out", count(totals.all_rows_in(), "row"), HumanCount(totals.rows_out));
    head.extend(report.open_windows.iter().map(|windows| format!(", {windows} still open")));
    head.extend((status.restarts > 0).then(|| format!(", {}", count(status.restarts, "restart"))));
    let mut lines = vec![head];
    lines.extend(totals.rejects.0.iter().flat_map(|count| rejects(report, count)));
    for row in &status.first_rejected {
        let raw: String =
            row.raw.chars().take(RAW_CHARS).map(|char| if char == '\n' { ' ' } else { char }).collect();
        lines.push(format!(
            "    {}: {}: {raw}{}",
            row.position,
            row.detail,
            if raw.len() < row.raw.len() { "..." } else { "" }
        ));
    }
    lines.extend(
        (totals.rejects.total() > 0)
            .then(|| "  To see the rejected rows: SELECT * FROM system.rejected_rows".to_owned()),
    );
    lines
}

pub(super) fn lines(reports: &[FlowReport], ending: &Ending) -> Vec<String> {
    let mut lines: Vec<_> = reports.iter().flat_map(flow).collect();
    if reports.iter().any(|report| report.open_windows.is_some()) {
        let advice = match ending.is_lasting {
            true => {
                "A window's rows come out once later events close it; the next run carries on. If the input is complete, --until end closes them all."
            }
            false => {
                "The open windows are discarded with the temporary state. --state DIR keeps them for the next run."
            }
        };
        lines.push(advice.to_owned());
    }
    if !lines.is_empty() || ending.was_interrupted {
        lines.push(format!(
            "{} after {:.2} s.",
            if ending.was_interrupted { "Stopped by a signal" } else { "Ended" },
            ending.elapsed.as_secs_f64()
        ));
    }
    lines
}
