//! Which operator lets no row through, and which takes the time.

use super::{Diagnosis, LONG_MS, Severity, count};
use crate::connector::scan::ScanReport;
use crate::engine::observe::Load;
use crate::plan::ScanNode;

/// From this part of the workers' time on, a flow is short of it.
const LOADED: f64 = 0.5;

fn percent(part: f64) -> String {
    format!("{:.0}%", 100.0 * part)
}

impl Diagnosis<'_> {
    pub(super) fn operators(&mut self, scans: &[(&ScanNode, ScanReport)]) {
        let Some(observed) = self.live.map(|live| &live.observed) else { return };
        let (loads, readings) = (observed.loads(), observed.readings());
        let (_sink, before_sink) = observed.operators.split_last().unzip();
        let swallows = before_sink.unwrap_or_default().iter().zip(&readings).find(|(operator, reading)| {
            reading.rows_in > self.ledger.totals.rejects.total()
                && reading.rows_out == 0
                && !operator.waits_for_time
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
}
