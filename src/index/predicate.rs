//! The part of a filter that indexes can answer.

use std::cmp::{max, min};

use tidegate_actors::state::KeyRange;

use super::Probe;

/// Holds for every row that its filter keeps, and perhaps for others.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Predicate {
    In(Values),
    /// For the rows that are not among these.
    Not(Values),
    And(Vec<Predicate>),
    Or(Vec<Predicate>),
}

/// The rows that have some values in a physical column.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Values {
    pub(crate) column: usize,
    /// In order, and apart.
    pub(super) probes: Vec<Probe>,
    /// What `EXPLAIN` shows.
    pub(super) sql: String,
}

fn range(keys: KeyRange) -> Probe {
    Probe { keys, leading_bytes: None }
}

impl Values {
    /// Those of `probes`, which may overlap.
    pub(crate) fn new(column: usize, mut probes: Vec<Probe>, sql: String) -> Self {
        probes.retain(|probe| !probe.keys.is_empty());
        probes.sort_by(|a, b| a.keys.start.cmp(&b.keys.start));
        probes.dedup_by(|next, kept| {
            let overlaps = next.keys.start < kept.keys.end;
            if overlaps && next.keys.end > kept.keys.end {
                *kept = range(kept.keys.start.clone()..next.keys.end.clone());
            }
            overlaps
        });
        Self { column, probes, sql }
    }

    fn intersection(self, other: Self) -> Self {
        let (mut probes, mut theirs) = (Vec::new(), &other.probes[..]);
        for own in &self.probes {
            theirs = &theirs[theirs.partition_point(|probe| probe.keys.end <= own.keys.start)..];
            probes.extend(theirs.iter().take_while(|probe| probe.keys.start < own.keys.end).map(|probe| {
                Probe {
                    keys: max(&own.keys.start, &probe.keys.start).clone()
                        ..min(&own.keys.end, &probe.keys.end).clone(),
                    leading_bytes: own.leading_bytes.or(probe.leading_bytes),
                }
            }));
        }
        Self { probes, sql: format!("{} AND {}", self.sql, other.sql), ..self }
    }

    fn union(self, other: Self) -> Self {
        Self::new(
            self.column,
            [self.probes, other.probes].concat(),
            format!("({} OR {})", self.sql, other.sql),
        )
    }
}

impl Predicate {
    /// What all `parts` say. With none, nothing is known.
    pub(crate) fn all(parts: Vec<Self>) -> Option<Self> {
        Self::join(parts, Values::intersection, Self::And)
    }

    /// What any of `parts` says.
    pub(crate) fn any(parts: Vec<Self>) -> Option<Self> {
        Self::join(parts, Values::union, Self::Or)
    }

    /// The values of one column become one part.
    fn join(
        parts: Vec<Self>,
        merge: fn(Values, Values) -> Values,
        group: fn(Vec<Self>) -> Self,
    ) -> Option<Self> {
        let mut joined = Vec::new();
        for part in parts {
            let is_alike =
                |other: &Self| matches!((other, &part), (Self::In(a), Self::In(b)) if a.column == b.column);
            let alike = joined.iter().position(is_alike).map(|place| joined.remove(place));
            joined.push(match (alike, part) {
                (Some(Self::In(a)), Self::In(b)) => Self::In(merge(a, b)),
                (_, part) => part,
            });
        }
        if joined.len() > 1 { Some(group(joined)) } else { joined.pop() }
    }
}
