//! The stream plan: which operators a flow has, and which state table each one owns.
//! `EXPLAIN` prints it, recovery checks stored state against it, and [`build`] turns it into actors.

mod build;
mod explain;

use std::sync::Arc;

pub(crate) use build::{Sink, Surroundings, Until};
use tidegate_actors::operator::Expression;
use tidegate_actors::operator::aggregate::Aggregation;
use tidegate_actors::operator::window::{PaneAssigner, Windows};

use crate::catalog::{Column, SqlType, TableInfo};
use crate::connector::Connector;
use crate::connector::scan::TimeColumn;
use crate::error::Result;

/// The number of a flow's state table that belongs to its sink. 0 is its ledger.
pub(crate) const SINK_STATE: u32 = 1;
/// Operators number their state tables from here, inputs first.
pub(crate) const FIRST_OPERATOR_STATE: u32 = 2;

/// An expression, and its SQL.
#[derive(Debug, Clone)]
pub(crate) struct Scalar {
    pub(crate) expression: Arc<dyn Expression>,
    pub(crate) sql: String,
    /// Whether it only passes a column on.
    pub(crate) is_column: bool,
}

#[derive(Debug)]
pub(crate) struct ScanNode {
    pub(crate) table: Arc<TableInfo>,
    pub(crate) connector: Connector,
    /// The physical columns to decode.
    pub(crate) wanted: Vec<usize>,
    /// The output, from those.
    pub(crate) columns: Vec<Scalar>,
    pub(crate) time: Option<TimeColumn>,
    pub(crate) state: u32,
}

#[derive(Debug)]
pub(crate) struct AggregateNode {
    /// Its input starts with the keys.
    pub(crate) aggregation: Aggregation,
    pub(crate) key_names: Vec<String>,
    pub(crate) panes: Option<PaneAssigner>,
    pub(crate) state: u32,
}

/// What a node does to its inputs.
#[derive(Debug)]
pub(crate) enum Step {
    Scan(Box<ScanNode>),
    Filter(Scalar),
    Project(Vec<Scalar>),
    /// Copies each row to its windows, by the time in this column.
    Expand(Windows, usize),
    Aggregate(AggregateNode),
    UnionAll,
}

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) step: Step,
    pub(crate) inputs: Vec<Node>,
}

impl Node {
    /// Its steps and those below it, inputs first.
    fn steps(&self) -> Vec<&Step> {
        self.inputs.iter().flat_map(Self::steps).chain([&self.step]).collect()
    }
}

/// A query as a flow runs it.
#[derive(Debug)]
pub(crate) struct StreamPlan {
    pub(crate) root: Node,
    pub(crate) columns: Vec<Column>,
    /// Whether rows are retracted. If so, the encoded key follows the columns.
    pub(crate) updating: bool,
}

impl StreamPlan {
    pub(crate) fn scans(&self) -> impl Iterator<Item = &ScanNode> {
        self.root
            .steps()
            .into_iter()
            .filter_map(|step| if let Step::Scan(scan) = step { Some(&**scan) } else { None })
    }

    pub(crate) fn aggregates(&self) -> impl Iterator<Item = &AggregateNode> {
        self.root
            .steps()
            .into_iter()
            .filter_map(|step| if let Step::Aggregate(aggregate) = step { Some(aggregate) } else { None })
    }

    pub(crate) fn is_unbounded(&self) -> bool {
        self.scans().any(|scan| scan.connector.is_unbounded())
    }

    /// What each operator's state table holds. It is stored with a flow: state fits a plan only if this is the same.
    pub(crate) fn state_layouts(&self) -> Result<Vec<String>> {
        let types = |types: &[_]| types.iter().map(SqlType::name_of).collect::<Vec<_>>().join(", ");
        let mut layouts: Vec<_> = self
            .scans()
            .map(|scan| format!("{}: positions in table {}", scan.state, scan.table.id))
            .collect();
        for AggregateNode { aggregation, panes, state, .. } in self.aggregates() {
            let windows = panes.map_or_else(String::new, |PaneAssigner { windows, .. }| {
                let kind = if windows.cumulates { "cumulating" } else { "windows" };
                format!("{kind}({}, {}, {}) ", windows.size_ms, windows.slide_ms, windows.offset_ms)
            });
            let calls = aggregation
                .calls
                .iter()
                .map(|call| Ok(format!("{:?}({})", call.function, types(&call.state_types()?))));
            layouts.push(format!(
                "{state}: {windows}keys({}) {}",
                types(&aggregation.key_types),
                calls.collect::<Result<Vec<_>>>()?.join(" ")
            ));
        }
        Ok(layouts)
    }
}
