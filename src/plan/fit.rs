//! Which of a flow's stored state fits a changed plan.
//!
//! State fits an operator with the same layout and meaning. Where rows are retracted, more must stay the same: an operator
//! holds what an earlier one has emitted and will take back. So the steps between two such are part of the later one's
//! meaning, and all that retractions connect are kept or reset together. The sink counts as the last operator.

use xxhash_rust::xxh3::xxh3_64;

use super::{Bound, FIRST_OPERATOR_STATE, Node, PROCESSING_TIME, SINK_STATE, Step, StreamPlan, Timing};
use crate::catalog::StateSlot;

/// A stateful node, and those whose retractions reach it.
struct Linked {
    slot: StateSlot,
    feeders: Vec<usize>,
    /// If it goes by the watermark, those that the watermark comes from. It cannot take their rows from the start again.
    clocks: Vec<usize>,
}

/// All the steps from `node` down.
fn outline(node: &Node) -> String {
    let layout = node.state.as_ref().map_or("", |state| &state.layout);
    format!("{} {layout} ({})", node.meaning, node.inputs.iter().map(outline).collect::<String>())
}

/// Adds the stateful nodes from `node` down, which is below the steps `above`. Returns the steps and the stateful nodes that its retractions come through and from.
fn link(node: &Node, above: &str, has_ttl: bool, all: &mut Vec<Linked>) -> (String, Vec<usize>) {
    let (mut steps, mut feeders, first) = (node.meaning.clone(), Vec::new(), all.len());
    for (side, input) in node.inputs.iter().enumerate() {
        let side = if matches!(node.step, Step::Union) { 0 } else { side };
        let (below, from) = link(input, &format!("{above} {} {side}", node.meaning), has_ttl, all);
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
    // State that was kept with no time to live has no deadlines.
    steps.extend((has_ttl && matches!(state.bound, Bound::Grows(_))).then_some(" expiring"));
    let slot = StateSlot {
        branch: xxh3_64(format!("{above} {}", outline(node)).as_bytes()),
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
        let (meaning, feeders) = Some(link(&self.root, "", self.ttl_ms.is_some(), &mut all))
            .filter(|_| self.updating())
            .unwrap_or_default();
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
                branch: 0,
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
        let is_alike = |a: &StateSlot, b: &StateSlot| (&a.layout, &a.meaning) == (&b.layout, &b.meaning);
        let mut numbers = vec![None; linked.len()];
        // First those whose branch is as it was. One in a changed branch must be the only one that it could be.
        for is_exact in [true, false] {
            for (place, Linked { slot, .. }) in linked.iter().enumerate() {
                let rivals = linked
                    .iter()
                    .zip(&numbers)
                    .filter(|(other, number)| number.is_none() && is_alike(&other.slot, slot))
                    .count();
                let is_only = rivals == 1 && unused.iter().filter(|old| is_alike(old, slot)).count() == 1;
                let fits = |old: &&StateSlot| {
                    is_alike(old, slot) && if is_exact { old.branch == slot.branch } else { is_only }
                };
                numbers[place] =
                    numbers[place].or_else(|| Some(unused.remove(unused.iter().position(fits)?).number));
            }
        }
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
