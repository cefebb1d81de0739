//! Which of a flow's stored state fits a changed plan.
//!
//! State fits an operator with the same layout and meaning. Where rows are retracted, more must stay the same: an operator
//! holds what an earlier one has emitted and will take back. So the steps between two such are part of the later one's
//! meaning, and all that retractions connect are kept or reset together. The sink counts as the last operator.

use super::{FIRST_OPERATOR_STATE, Node, PROCESSING_TIME, SINK_STATE, Step, StreamPlan, Timing};
use crate::catalog::StateSlot;

/// A stateful node, and those whose retractions reach it.
struct Linked {
    slot: StateSlot,
    feeders: Vec<usize>,
    /// If it goes by the watermark, those that the watermark comes from. It cannot take their rows from the start again.
    clocks: Vec<usize>,
}

/// Adds the stateful nodes from `node` down. Returns the steps and the stateful nodes that its retractions come through and from.
fn link(node: &Node, all: &mut Vec<Linked>) -> (String, Vec<usize>) {
    let (mut steps, mut feeders, first) = (node.meaning.clone(), Vec::new(), all.len());
    for input in &node.inputs {
        let (below, from) = link(input, all);
        if input.updating {
            steps = format!("{steps} <{below}>");
            feeders.extend(from);
        }
    }
    let Some(state) = &node.state else { return (steps, feeders) };
    let table = if let Step::Scan(scan) = &node.step { Some(scan.table.id) } else { None };
    let is_clock =
        |&below: &usize| all[below].slot.table.is_some() || all[below].slot.layout == PROCESSING_TIME;
    let clocks: Vec<_> = (first..all.len())
        .filter(|_| matches!(node.step, Step::Operator(_, Timing::Needs)))
        .filter(is_clock)
        .collect();
    steps.extend(clocks.iter().map(|&clock| format!(" @{}", all[clock].slot.layout)));
    let slot = StateSlot {
        number: state.number,
        operator: node.label.clone(),
        layout: state.layout.clone(),
        meaning: steps,
        table,
    };
    all.push(Linked { slot, feeders, clocks });
    (String::new(), vec![all.len() - 1])
}

/// How a plan takes over stored state.
pub(crate) struct Fit {
    /// The plan's, with their numbers.
    pub(crate) slots: Vec<StateSlot>,
    /// Those of them that keep their state, and those that start with none.
    pub(crate) kept: Vec<StateSlot>,
    pub(crate) fresh: Vec<StateSlot>,
    /// The stored ones that nothing takes over.
    pub(crate) dropped: Vec<StateSlot>,
}

impl Fit {
    pub(crate) fn resets_sink(&self) -> bool {
        self.fresh.iter().any(|slot| slot.number == SINK_STATE)
    }
}

impl StreamPlan {
    fn linked(&self) -> Vec<Linked> {
        let mut all = Vec::new();
        let (meaning, feeders) =
            Some(link(&self.root, &mut all)).filter(|_| self.updating()).unwrap_or_default();
        let types: Vec<_> = self.columns.iter().map(|column| column.sql_type.to_string()).collect();
        let layout = format!(
            "{:?} rows({}) key({:?})",
            self.keeping(),
            types.join(", "),
            self.key.as_deref().unwrap_or_default()
        );
        all.push(Linked {
            slot: StateSlot {
                number: SINK_STATE,
                operator: "Its result".to_owned(),
                layout,
                meaning,
                table: None,
            },
            feeders,
            clocks: Vec::new(),
        });
        all
    }

    /// What is stored with a flow: its operators' state, and then its sink's.
    pub(crate) fn slots(&self) -> Vec<StateSlot> {
        self.linked().into_iter().map(|linked| linked.slot).collect()
    }

    /// Matches the plan with `stored` state. New state gets numbers above `last_number`.
    pub(crate) fn fit(&self, stored: &[StateSlot], last_number: u32) -> Fit {
        let (linked, mut unused) = (self.linked(), stored.iter().collect::<Vec<_>>());
        let mut take = |Linked { slot, .. }: &Linked| {
            let place =
                unused.iter().position(|old| (&old.layout, &old.meaning) == (&slot.layout, &slot.meaning))?;
            Some(unused.remove(place).number)
        };
        let mut numbers: Vec<_> = linked.iter().map(&mut take).collect();
        let links: Vec<_> = linked
            .iter()
            .enumerate()
            .flat_map(|(to, node)| node.feeders.iter().map(move |&from| (from, to)))
            .collect();
        let is_cut_off = |numbers: &[Option<u32>], node: usize| {
            numbers[node].is_some() && linked[node].clocks.iter().any(|&clock| numbers[clock].is_none())
        };
        while let Some((from, to)) = (links
            .iter()
            .copied()
            .find(|&(from, to)| numbers[from].is_some() != numbers[to].is_some()))
        .or_else(|| (0..linked.len()).find(|&node| is_cut_off(&numbers, node)).map(|node| (node, node)))
        {
            (numbers[from], numbers[to]) = (None, None);
        }
        let dropped = stored.iter().filter(|old| !numbers.contains(&Some(old.number))).cloned().collect();
        let (mut fit, mut next) = (
            Fit { slots: Vec::new(), kept: Vec::new(), fresh: Vec::new(), dropped },
            (last_number + 1).max(FIRST_OPERATOR_STATE)..,
        );
        for (Linked { mut slot, .. }, number) in linked.into_iter().zip(numbers) {
            if slot.number != SINK_STATE {
                slot.number = number.or_else(|| next.next()).unwrap_or_default();
            }
            if number.is_some() { &mut fit.kept } else { &mut fit.fresh }.push(slot.clone());
            fit.slots.push(slot);
        }
        fit
    }
}
