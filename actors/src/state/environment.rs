//! What the state and the operators of a flow are opened with.

use std::sync::Arc;

use super::{Share, Store};
use crate::clock::Clock;
use crate::memory::{MemoryBudget, Pool, Reservation};
use crate::message::Epoch;
use crate::metrics::{Metrics, STATE_MEMORY};
use crate::pace::Pace;

/// What the operators of a flow share.
#[derive(Clone)]
pub struct Environment {
    /// The engine's store.
    pub store: Arc<Store>,
    /// The engine's memory budget.
    pub memory: Arc<MemoryBudget>,
    /// Registers metrics under the flow's label.
    pub metrics: Metrics,
    /// The most rows in one step of output.
    pub batch_rows: usize,
    /// The wall clock.
    pub clock: Clock,
    /// The flow's last epoch that wrote anything. No two runs that commit start from the same one.
    pub resumed_from: Epoch,
    /// Whether each commit compares the watermark caches with their tables, which reads those whole.
    pub audits: bool,
    /// How the run keeps up with its barriers.
    pub pace: Arc<Pace>,
    /// In a cluster, the partition that it is. It then has one actor in each fragment, and writes to the store only in checkpoints.
    pub share: Option<Share>,
}

impl Environment {
    /// An empty reservation for the flow's state.
    pub fn reserve(&self, pool: Pool) -> Reservation {
        self.memory.reserve(pool, self.metrics.gauge(STATE_MEMORY))
    }
}
