//! The closing summary: what each flow did, what it set aside, and what to set to keep those rows.

use std::time::Duration;

use indicatif::HumanCount;
use tidegate_actors::rejects::{Reason, RejectCount};

use crate::engine::FlowReport;

/// The most characters shown of a rejected record.
const RAW_CHARS: usize = 100;

/// How a run ended.
pub(super) struct Ending {
    pub(super) elapsed: Duration,
    /// Whether its state outlives it.
    pub(super) is_lasting: bool,
    pub(super) was_interrupted: bool,
}

fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// An interval of at least `millis`, in a unit that makes it a short number.
fn interval(millis: i64) -> String {
    let units = [("DAY", 86_400_000), ("HOUR", 3_600_000), ("MINUTE", 60_000), ("SECOND", 1000)];
    let (unit, size) = units.into_iter().find(|(_, size)| millis >= 4 * size).unwrap_or(units[3]);
    format!("INTERVAL '{}' {unit}", millis.unsigned_abs().div_ceil(size.unsigned_abs()))
}

fn rejects(
    report: &FlowReport,
    RejectCount { source, reason, rows, shortfall_ms }: &RejectCount,
) -> Vec<String> {
    let what = match reason {
        Reason::Malformed => "malformed",
        Reason::NullTime => "no event time",
        Reason::Error => "an expression failed",
        Reason::Late => {
            let read = report.status.totals.rows_in.get(source).copied().unwrap_or_default().max(*rows);
            let delay_ms =
                report.delays_ms.get(source).copied().unwrap_or_default().saturating_add(*shortfall_ms);
            let cause = match report.unsorted.contains(source) {
                true => "They arrived after files with later times were read.",
                false => "If its files are not in time order, set 'scan.order' = 'unsorted' on the table.",
            };
            return vec![
                format!(
                    "  {} of {} ({:.1}%) of `{source}` came late, and missed a window that had closed.",
                    HumanCount(*rows),
                    count(read, "row"),
                    100.0 * *rows as f64 / read as f64
                ),
                format!("  {cause} A WATERMARK delay of {} would have kept them.", interval(delay_ms)),
            ];
        }
    };
    vec![format!("  {} of `{source}` set aside: {what}.", count(*rows, "row"))]
}

fn flow(report: &FlowReport) -> Vec<String> {
    let (status, totals) = (&report.status, &report.status.totals);
    let name = report.name.as_ref().map_or_else(|| "query".to_owned(), |name| format!("flow `{name}`"));
    let mut head =
        format!("{name}: {} in, {} out", count(totals.all_rows_in(), "row"), HumanCount(totals.rows_out));
    head.extend(
        (report.open_windows > 0).then(|| format!(", {} still open", count(report.open_windows, "window"))),
    );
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
    if reports.iter().any(|report| report.open_windows > 0) {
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
