//! The state tables of one operator.

use super::{Cleaning, Environment, StateTable, StateTableId, VirtualNodes};
use crate::Result;

/// Where one actor's part of an operator keeps its state.
pub struct StateSpace<'a> {
    /// What the flow's operators share.
    pub environment: &'a Environment,
    /// The operator's first table.
    pub id: StateTableId,
    /// The actor's virtual nodes.
    pub vnodes: VirtualNodes,
    /// How long state that no watermark bounds is kept after its last change.
    pub ttl_ms: Option<i64>,
}

impl StateSpace<'_> {
    /// Opens the table `part`, whose keys start with the operator's key.
    pub fn table(&self, part: u8) -> Result<StateTable> {
        StateTable::open(self.environment, self.id.part(part), self.vnodes.clone(), None)
    }

    /// Opens the table `part`, whose keys start with their expiry.
    pub fn cleaned_table(&self, part: u8) -> Result<StateTable> {
        StateTable::open(self.environment, self.id.part(part), self.vnodes.clone(), Some(Cleaning::default()))
    }

    pub(crate) fn arrivals(&self) -> Arrivals {
        Arrivals(u128::from(self.environment.resumed_from.0) << 48)
    }
}

/// Numbers an actor's rows. A key has one actor in each run, so its rows' numbers grow for good.
pub(crate) struct Arrivals(u128);

impl Arrivals {
    pub(crate) const BYTES: usize = 12;

    /// The run's epoch and a counter, in six bytes each.
    pub(crate) fn next(&mut self) -> [u8; Self::BYTES] {
        self.0 += 1;
        std::array::from_fn(|index| self.0.to_be_bytes()[16 - Self::BYTES + index])
    }
}
