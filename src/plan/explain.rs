//! A plan in words: its operators, its shuffles, and what bounds each one's state.

use std::time::Duration;

use tidegate_actors::operator::window::Windows;

use super::{Bound, Node, Step, StreamPlan};
use crate::error::Result;
use crate::index::Indexes;
use crate::side_input::Shape;

/// What a plan's use of indexes depends on.
pub(crate) struct IndexView<'a> {
    pub(crate) indexes: &'a Indexes,
    /// For a query, whether it follows input that has no end.
    pub(crate) query_follows: Option<bool>,
}

fn describe_side_input(shape: &Shape, indexes: &Indexes) -> Result<String> {
    let how = match shape.best_index(indexes.readable(&shape.table)?) {
        Some(index) => format!("through index {}", index.label),
        None if shape.has_primary_key() => "by its primary key".to_owned(),
        None => "read whole after each change".to_owned(),
    };
    let cache = if shape.connector.caches_lookups { "" } else { ", with no cache" };
    Ok(format!("Side input {}, {how}{cache}", shape.table.label()))
}

pub(crate) fn duration(millis: i64) -> String {
    format!(
        "{}{}",
        if millis < 0 { "-" } else { "" },
        humantime::format_duration(Duration::from_millis(millis.unsigned_abs()))
    )
}

pub(crate) fn describe_windows(Windows { size_ms, slide_ms, offset_ms, cumulates }: Windows) -> String {
    let offset = if offset_ms == 0 { String::new() } else { format!(", offset {}", duration(offset_ms)) };
    match size_ms == slide_ms {
        _ if cumulates => format!("CUMULATE {} by {}{offset}", duration(size_ms), duration(slide_ms)),
        true => format!("TUMBLE {}{offset}", duration(size_ms)),
        false => format!("HOP {} every {}{offset}", duration(size_ms), duration(slide_ms)),
    }
}

impl StreamPlan {
    pub(crate) fn describe_bound(&self, bound: &Bound) -> String {
        match (bound, self.ttl_ms) {
            (Bound::Watermark(when), _) => format!("bounded by the watermark: {when}"),
            (Bound::Fixed(what), _) => format!("bounded: {what}"),
            (Bound::Grows(what), Some(ttl_ms)) => {
                format!("bounded by the TTL: {what}, for {} after its last change", duration(ttl_ms))
            }
            (Bound::Grows(what), None) => format!("UNBOUNDED: {what}, kept for good"),
        }
    }

    /// What it keeps that nothing bounds.
    pub(crate) fn unbounded_state(&self) -> Vec<&str> {
        let growing = self.states().filter_map(|(_, state)| {
            if let Bound::Grows(what) = &state.bound { Some(&what[..]) } else { None }
        });
        growing.filter(|_| self.ttl_ms.is_none()).collect()
    }

    fn explain_node(
        &self,
        node: &Node,
        mut depth: usize,
        view: &IndexView<'_>,
        out: &mut Vec<String>,
    ) -> Result<()> {
        if !node.label.is_empty() {
            let mut line = format!("{}{}", "  ".repeat(depth), node.label);
            if let Step::Scan(scan) = &node.step {
                let columns: Vec<_> = scan.columns.iter().map(|column| &column.sql[..]).collect();
                line += &format!(
                    " ({})",
                    if columns.is_empty() { "nothing".to_owned() } else { columns.join(", ") }
                );
                line.extend(scan.time.map(|time| {
                    format!(", watermark {} - {}", columns[time.index], duration(time.delay_ms.unwrap_or(0)))
                }));
                line.extend(scan.updating.then_some(", with retractions"));
            }
            line.extend(
                node.state
                    .as_ref()
                    .map(|state| format!(" [state {}: {}]", state.number, self.describe_bound(&state.bound))),
            );
            out.push(line);
            depth += 1;
        }
        node.inputs.iter().try_for_each(|input| self.explain_node(input, depth, view, out))?;
        let mut below = node
            .side_inputs
            .iter()
            .map(|shape| describe_side_input(shape, view.indexes))
            .collect::<Result<Vec<_>>>()?;
        if let (Step::Scan(scan), Some(follows)) = (&node.step, view.query_follows)
            && let Some(query) = scan.index_query(view.indexes, follows && scan.connector.is_unbounded())?
        {
            below.extend(query.explain()?);
        }
        out.extend(below.iter().map(|line| "  ".repeat(depth) + line));
        Ok(())
    }

    /// The lines of `EXPLAIN`, under one that names the `sink`.
    pub(crate) fn explain(&self, sink: &str, view: &IndexView<'_>) -> Result<Vec<String>> {
        let mut lines =
            vec![format!("{sink} ({})", if self.updating() { "updating" } else { "append-only" })];
        self.explain_node(&self.root, 1, view, &mut lines)?;
        Ok(lines)
    }
}
