//! `OVER` windows: an aggregate for each row, over a frame of its partition's rows.
//!
//! Both operators take (key, sort key, values...) and give (values..., results...). They share one kernel,
//! which works on a stretch of each partition and carries what it must know of earlier rows as accumulator state.

mod frames;
mod streaming;
mod updating;

use arrow::datatypes::DataType;
pub(crate) use frames::aggregate_frames;
pub use streaming::StreamingOver;
pub use updating::UpdatingOver;

use super::aggregate::Call;

/// Where a frame starts or ends, from the current row. A negative offset precedes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edge {
    /// At the partition's own start or end.
    Unbounded,
    /// At this many rows.
    Rows(i64),
    /// At this distance in the [`Over::distance`] column.
    Range(i64),
    /// At the first or the last row with the same sort key.
    Peers,
    /// An end, before those rows.
    BeforePeers,
}

/// A call and its frame.
#[derive(Debug, Clone)]
pub struct Framed {
    /// It names values. One column past them tells whether a row is the first of its peers.
    pub call: Call,
    /// The frame's first row.
    pub start: Edge,
    /// Its last.
    pub end: Edge,
}

/// The column in which [`Edge::Range`] is measured.
#[derive(Debug, Clone, Copy)]
pub struct Distance {
    /// A BIGINT that grows in the sort order.
    pub column: usize,
    /// Where its NULLs sort.
    pub nulls_first: bool,
}

/// The calls that share a partition key and an order.
#[derive(Debug, Clone)]
pub struct Over {
    /// The types of the values.
    pub types: Vec<DataType>,
    /// The calls.
    pub calls: Vec<Framed>,
    /// Present if a frame has a range.
    pub distance: Option<Distance>,
}

impl Over {
    /// Whether some frame reaches rows that sort after the current one.
    pub fn looks_ahead(&self) -> bool {
        let is_ahead = |edge| matches!(edge, Edge::Rows(1..) | Edge::Range(1..));
        self.calls
            .iter()
            .any(|framed| framed.end == Edge::Unbounded || is_ahead(framed.end) || is_ahead(framed.start))
    }

    /// Whether some frame ends with the last row that has the current one's sort key.
    pub fn needs_peers(&self) -> bool {
        self.calls.iter().any(|framed| matches!(framed.end, Edge::Peers | Edge::Range(0)))
    }

    /// The longest distance that a frame reaches back, if a distance bounds them all.
    pub fn reach(&self) -> Option<i64> {
        self.calls.iter().try_fold(0, |reach: i64, framed| match (framed.start, framed.end) {
            (_, Edge::Rows(_)) => None,
            (Edge::Range(offset), _) => Some(reach.max(-offset)),
            (Edge::Peers, _) => Some(reach),
            _ => None,
        })
    }
}
