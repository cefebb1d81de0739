//! The operators of a plan that `EXPLAIN` shows, numbered from 1 with inputs first. The last is the sink.

use super::{Bound, Node, Step, StreamPlan, Timing};

pub(crate) struct Outlined {
    pub(crate) label: String,
    /// The numbers of those whose rows it takes.
    pub(crate) inputs: Vec<usize>,
    /// The number of its state, and what bounds that.
    pub(crate) state: Option<(u32, String)>,
    pub(crate) is_source: bool,
    /// Whether its output may wait for the watermark.
    pub(crate) waits_for_time: bool,
}

impl StreamPlan {
    /// Adds `node` and those below it, and returns the numbers of those that give its rows.
    fn outline_node(&self, node: &Node, out: &mut Vec<Outlined>) -> Vec<usize> {
        let inputs = node.inputs.iter().flat_map(|input| self.outline_node(input, out)).collect();
        if node.label.is_empty() {
            return inputs;
        }
        out.push(Outlined {
            label: node.label.clone(),
            inputs,
            state: node.state.as_ref().map(|state| (state.number, self.describe_bound(&state.bound))),
            is_source: node.inputs.is_empty(),
            waits_for_time: matches!(node.step, Step::Operator(_, Timing::Needs | Timing::NeedsEnd))
                || node.state.as_ref().is_some_and(|state| matches!(state.bound, Bound::Watermark(_))),
        });
        vec![out.len()]
    }

    pub(crate) fn outline(&self, sink: &str) -> Vec<Outlined> {
        let mut out = Vec::new();
        let inputs = self.outline_node(&self.root, &mut out);
        out.push(Outlined {
            label: format!("Write {sink}"),
            inputs,
            state: None,
            is_source: false,
            waits_for_time: false,
        });
        out
    }
}
