//! A plan in words: its operators, its shuffles, and what bounds each state table.

use std::time::Duration;

use tidegate_actors::operator::window::{WindowInput, Windows};

use super::{AggregateNode, Node, Scalar, ScanNode, Step, StreamPlan};

fn duration(millis: i64) -> String {
    format!(
        "{}{}",
        if millis < 0 { "-" } else { "" },
        humantime::format_duration(Duration::from_millis(millis.unsigned_abs()))
    )
}

fn windows(Windows { size_ms, slide_ms, offset_ms, cumulates }: Windows) -> String {
    let offset = if offset_ms == 0 { String::new() } else { format!(", offset {}", duration(offset_ms)) };
    match size_ms == slide_ms {
        _ if cumulates => format!("CUMULATE {} by {}{offset}", duration(size_ms), duration(slide_ms)),
        true => format!("TUMBLE {}{offset}", duration(size_ms)),
        false => format!("HOP {} every {}{offset}", duration(size_ms), duration(slide_ms)),
    }
}

fn list<'a>(items: impl Iterator<Item = &'a String>) -> String {
    let items: Vec<_> = items.map(String::as_str).collect();
    if items.is_empty() { "nothing".to_owned() } else { items.join(", ") }
}

fn scalars(scalars: &[Scalar]) -> String {
    list(scalars.iter().map(|scalar| &scalar.sql))
}

impl AggregateNode {
    /// Whether its state can grow without bound.
    pub(crate) fn is_unbounded(&self) -> bool {
        self.panes.is_none() && !self.key_names.is_empty()
    }

    pub(crate) fn describe(&self) -> String {
        let windows = self.panes.map_or_else(String::new, |panes| format!(" in {}", windows(panes.windows)));
        format!(
            "Aggregate {} by {}{windows}",
            list(self.aggregation.calls.iter().map(|call| &call.name)),
            list(self.key_names.iter())
        )
    }

    /// Its own line, and those of the shuffle and the pre-aggregation below it.
    fn lines(&self) -> Vec<String> {
        let bound = match self.panes {
            Some(_) => "bounded by the watermark: a window is cleaned once it closes",
            None if self.is_unbounded() => "UNBOUNDED: one row for each key, kept for good",
            None => "bounded: one row",
        };
        vec![
            format!("{} [state {}: {bound}]", self.describe(), self.state),
            format!("Shuffle by {}", list(self.key_names.iter())),
            "Pre-aggregate".to_owned(),
        ]
    }
}

impl ScanNode {
    fn line(&self) -> String {
        let watermark = self.time.map_or_else(String::new, |time| {
            format!(", watermark {} - {}", self.columns[time.index].sql, duration(time.delay_ms))
        });
        format!(
            "Scan {} ({}){watermark} [state {}: bounded: one position for each partition]",
            self.table.label(),
            scalars(&self.columns),
            self.state
        )
    }
}

impl Node {
    fn explain(&self, mut depth: usize, out: &mut Vec<String>) {
        let lines = match &self.step {
            Step::Scan(scan) => vec![scan.line()],
            Step::Filter(predicate) => vec![format!("Filter {}", predicate.sql)],
            Step::Project(columns) if columns.iter().all(|column| column.is_column) => Vec::new(),
            Step::Project(columns) => vec![format!("Project {}", scalars(columns))],
            Step::Expand(each, _) => vec![format!("Copy each row to its windows, {}", windows(*each))],
            Step::Aggregate(aggregate) => aggregate.lines(),
            Step::UnionAll => vec!["Union all".to_owned()],
        };
        for line in lines {
            out.push(format!("{}{line}", "  ".repeat(depth)));
            depth += 1;
        }
        self.inputs.iter().for_each(|input| input.explain(depth, out));
    }
}

impl StreamPlan {
    /// A warning for each `HOP` that leaves time between its windows, which is mostly a slip.
    pub(crate) fn gaps(&self) -> impl Iterator<Item = String> {
        let all = self.root.steps().into_iter().filter_map(|step| match step {
            Step::Expand(each, _) => Some(*each),
            Step::Aggregate(aggregate) => {
                Some(aggregate.panes.filter(|panes| matches!(panes.input, WindowInput::Time(_)))?.windows)
            }
            _ => None,
        });
        all.filter(|each| each.slide_ms > each.size_ms).map(|each| format!("{} has gaps, and rows in a gap count in no window. HOP takes the slide first, and then the size", windows(each)))
    }

    /// The lines of `EXPLAIN`, under one that names the `sink`.
    pub(crate) fn explain(&self, sink: &str) -> Vec<String> {
        let mut lines = vec![format!("{sink} ({})", if self.updating { "updating" } else { "append-only" })];
        self.root.explain(1, &mut lines);
        lines
    }
}
