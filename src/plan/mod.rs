//! The stream plan: which operators a flow has, and which state each one owns.
//! `EXPLAIN` prints it, recovery checks stored state against it, and [`build`] turns it into actors.

mod build;
mod explain;
mod fit;
mod outline;

use std::sync::Arc;

use arrow::datatypes::DataType;
use tidegate_actors::message::Chunk;
use tidegate_actors::operator::window::Windows;
use tidegate_actors::operator::{Expression, Operator, Setup};
use tidegate_actors::state::shared::Keeping;

use crate::catalog::{Column, TableInfo};
use crate::connector::scan::TimeColumn;
use crate::connector::{Connector, FileTable};
use crate::error::Result;
use crate::index::{IndexQuery, Indexes, Predicate};
use crate::side_input::Shape;

pub(crate) use build::{Links, Sink, Surroundings, Until};
pub(crate) use explain::{IndexView, describe_windows, duration};
pub(crate) use fit::Fit;
pub(crate) use outline::Outlined;

/// The number of a flow's state table that belongs to its sink. 0 is its ledger.
pub(crate) const SINK_STATE: u32 = 1;
/// A new flow's operators number their state tables from here, inputs first.
const FIRST_OPERATOR_STATE: u32 = 2;

/// The layout of the state of a clock.
pub(crate) const PROCESSING_TIME: &str = "processing time";

/// An expression, and its SQL.
#[derive(Debug, Clone)]
pub(crate) struct Scalar {
    pub(crate) expression: Arc<dyn Expression>,
    pub(crate) sql: String,
    /// The columns that it reads, in the order of its text, whose names may be alike.
    pub(crate) reads: Vec<usize>,
    /// Whether `EXPLAIN` need not show it, as it only passes a column on or serves the next operator.
    pub(crate) is_column: bool,
}

pub(crate) struct ScanNode {
    pub(crate) table: Arc<TableInfo>,
    pub(crate) connector: Connector,
    /// The physical columns to decode.
    pub(crate) wanted: Vec<usize>,
    /// The output, from those.
    pub(crate) columns: Vec<Scalar>,
    pub(crate) time: Option<TimeColumn>,
    /// See `ScanSetup::level_by`.
    pub(crate) level_by: Option<usize>,
    /// Whether an operator needs to hear of the end of its input.
    pub(crate) signals_end: bool,
    /// Whether an operator needs its rows in their order, and so from one worker.
    pub(crate) in_order: bool,
    /// What holds for all the rows that are wanted.
    pub(crate) predicate: Option<Predicate>,
    pub(crate) updating: bool,
}

impl ScanNode {
    /// How a query's scan may use indexes. It cannot if it follows its files, or if the order of their rows matters.
    fn index_query(&self, indexes: &Indexes, follows: bool) -> Result<Option<IndexQuery>> {
        let table = FileTable::of(&self.table, &self.connector, &indexes.setup.base_dir);
        match (table, &self.predicate) {
            (Some(table), Some(predicate)) if !follows && !self.in_order && self.time.is_none() => {
                Ok(IndexQuery::new(table, indexes.readable(&self.table)?, predicate, &self.wanted))
            }
            _ => Ok(None),
        }
    }
}

/// What an operator does with the watermark.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Timing {
    /// Its output has no time, and no end.
    Drops,
    /// It passes on only the end of input.
    PassesEnd,
    Passes,
    /// It makes its own, up to the end of input.
    NeedsEnd,
    Needs,
}

pub(crate) type MakeOperator =
    Box<dyn Fn(&Setup<'_>) -> tidegate_actors::Result<Box<dyn Operator>> + Send + Sync>;

/// What a node does to its inputs.
pub(crate) enum Step {
    Scan(Box<ScanNode>),
    Values(Chunk),
    /// By the key in column 0, but for this many of its first bytes.
    Shuffle(usize),
    Union,
    Operator(MakeOperator, Timing),
}

/// What limits some state.
pub(crate) enum Bound {
    /// Says when it is removed.
    Watermark(&'static str),
    /// Says what it is.
    Fixed(&'static str),
    /// Nothing but a time to live. Says what is kept.
    Grows(String),
}

pub(crate) struct State {
    /// The number of its first table.
    pub(crate) number: u32,
    /// What its tables hold. It is stored with a flow, and state fits a plan only if this is the same, so its spelling is a format.
    pub(crate) layout: String,
    pub(crate) bound: Bound,
    /// For an aggregate, the types of its keys, and its windows.
    pub(crate) groups: Option<(Vec<DataType>, Option<Windows>)>,
    /// Whether its first table holds the open sessions.
    pub(crate) has_sessions: bool,
}

pub(crate) struct Node {
    pub(crate) step: Step,
    /// Its line in `EXPLAIN`, if it has one.
    pub(crate) label: String,
    /// What it computes, to tell when a query's change changes that.
    pub(crate) meaning: String,
    pub(crate) state: Option<State>,
    /// Whether its output retracts rows.
    pub(crate) updating: bool,
    /// Whether it holds output back until a barrier.
    pub(crate) waits_for_barrier: bool,
    pub(crate) inputs: Vec<Node>,
    /// The tables that it looks rows up in.
    pub(crate) side_inputs: Vec<Arc<Shape>>,
}

impl Node {
    /// It and those below it, inputs first.
    fn all(&self) -> Vec<&Self> {
        self.inputs.iter().flat_map(Self::all).chain([self]).collect()
    }

    fn each_mut(&mut self, visit: &mut impl FnMut(&mut Self)) {
        self.inputs.iter_mut().for_each(|input| input.each_mut(visit));
        visit(self)
    }

    /// Whether it only passes on the changes of a stored table or a view, with no shuffle.
    pub(crate) fn follows_a_log(&self) -> bool {
        match (&self.step, &self.inputs[..]) {
            (Step::Scan(scan), _) => scan.table.keeping.is_some(),
            (Step::Operator(..), [input]) => input.follows_a_log(),
            _ => false,
        }
    }

    /// Whether its rows are still on the workers that read them.
    pub(crate) fn has_no_shuffle(&self) -> bool {
        self.all().iter().all(|node| !matches!(node.step, Step::Shuffle(_)))
    }

    /// Makes the scans below give their rows in order.
    pub(crate) fn keep_order(&mut self) {
        self.each_mut(&mut |node| {
            if let Step::Scan(scan) = &mut node.step {
                scan.in_order = true;
            }
        })
    }

    /// Tells the one scan below which rows are wanted.
    pub(crate) fn narrow(&mut self, mut predicate: Option<Predicate>) {
        self.each_mut(&mut |node| {
            if let Step::Scan(scan) = &mut node.step {
                scan.predicate = predicate.take();
            }
        })
    }

    /// Leaves a scan its watermark only if that is `needed` from here. Other queries have no late rows and no end.
    pub(crate) fn keep_watermarks(&mut self, needed: Timing, mut feeds_state: bool) {
        feeds_state |= self.state.as_ref().is_some_and(|state| matches!(state.bound, Bound::Grows(_)));
        let needed = match &mut self.step {
            Step::Scan(scan) => {
                let unneeded = scan.time.take_if(|_| needed != Timing::Needs);
                scan.level_by = unneeded.filter(|_| feeds_state && !scan.in_order).map(|time| time.index);
                scan.signals_end = needed >= Timing::NeedsEnd;
                return;
            }
            Step::Operator(_, Timing::PassesEnd) if needed >= Timing::NeedsEnd => Timing::NeedsEnd,
            Step::Operator(_, Timing::Passes) | Step::Values(_) | Step::Shuffle(_) | Step::Union => needed,
            Step::Operator(_, timing) => *timing,
        };
        self.inputs.iter_mut().for_each(|input| input.keep_watermarks(needed, feeds_state));
    }
}

/// A query as a flow runs it.
pub(crate) struct StreamPlan {
    pub(crate) root: Node,
    pub(crate) columns: Vec<Column>,
    /// The columns that tell its rows apart, if it updates and has such.
    pub(crate) key: Option<Vec<usize>>,
    /// If it updates, the bytes that its last shuffle went by.
    pub(crate) encoded_key: Option<Arc<dyn Expression>>,
    /// The column that its watermark is about, if it can pass that on.
    pub(crate) time: Option<usize>,
    pub(crate) ttl_ms: Option<i64>,
    /// What is likely a slip in the query.
    pub(crate) warnings: Vec<String>,
}

impl StreamPlan {
    pub(crate) fn updating(&self) -> bool {
        self.root.updating
    }

    /// How a table holds its result.
    pub(crate) fn keeping(&self) -> Keeping {
        match self.key {
            _ if !self.updating() => Keeping::Appended,
            Some(_) => Keeping::Keyed,
            None => Keeping::Counted,
        }
    }

    /// The nodes that have state, inputs first.
    pub(crate) fn states(&self) -> impl Iterator<Item = (&Node, &State)> {
        self.root.all().into_iter().filter_map(|node| Some((node, node.state.as_ref()?)))
    }

    /// Gives those their numbers.
    pub(crate) fn number_states(&mut self, numbers: Option<Vec<u32>>) {
        let mut numbers = numbers.into_iter().flatten().chain(FIRST_OPERATOR_STATE..);
        self.root.each_mut(&mut |node| {
            node.state.iter_mut().zip(&mut numbers).for_each(|(state, number)| state.number = number)
        });
    }

    /// Each scan, with the number of its state.
    pub(crate) fn scans(&self) -> impl Iterator<Item = (&ScanNode, u32)> {
        self.states().filter_map(|(node, state)| {
            if let Step::Scan(scan) = &node.step { Some((&**scan, state.number)) } else { None }
        })
    }

    /// Its side inputs, in the order in which its actors number them.
    pub(crate) fn side_inputs(&self) -> impl Iterator<Item = &Arc<Shape>> {
        self.root.all().into_iter().flat_map(|node| &node.side_inputs)
    }

    /// Whether only a barrier brings out some of its changes.
    pub(crate) fn waits_for_barriers(&self) -> bool {
        self.root.all().iter().any(|node| node.waits_for_barrier || !node.side_inputs.is_empty())
    }

    pub(crate) fn shuffles(&self) -> usize {
        self.root.all().iter().filter(|node| matches!(node.step, Step::Shuffle(_))).count()
    }

    /// The tables that it scans, and those that it looks rows up in.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &TableInfo> {
        self.scans().map(|(scan, _)| &*scan.table).chain(self.side_inputs().map(|shape| &*shape.table))
    }

    pub(crate) fn is_unbounded(&self) -> bool {
        self.scans().any(|(scan, _)| scan.connector.is_unbounded())
    }
}
