//! Lets a barrier pass a join that explodes.
//!
//! A barrier follows the rows before it, and a few thousand of them can keep such a join busy for minutes. So once a barrier
//! is overdue, the join stores the rows that it has yet to join, and its flow is **behind**. Until a checkpoint has no such rows,
//! the sources read nothing, and whoever waits for a commit waits on.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::message::Epoch;

/// When a join lets a barrier pass.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Patience {
    /// How long a barrier has to be under way.
    pub(crate) time: Duration,
    /// How many pairs for each row the join has to have met in the epoch. With fewer, it is not the cause.
    pub(crate) pairs_per_row: usize,
}

impl Default for Patience {
    fn default() -> Self {
        Self { time: Duration::from_secs(2), pairs_per_row: 16 }
    }
}

/// What one run's coordinator tells its actors without a message.
#[derive(Debug, Default)]
pub struct Pace {
    pub(crate) patience: Patience,
    /// The barriers that have yet to pass every actor, with when each was injected.
    barriers: Mutex<VecDeque<(Epoch, Instant)>>,
    is_behind: AtomicBool,
}

impl Pace {
    pub(crate) fn new(patience: Patience) -> Self {
        Self { patience, ..Self::default() }
    }

    pub(crate) fn injected(&self, epoch: Epoch) {
        self.barriers.lock().push_back((epoch, Instant::now()));
    }

    /// The oldest barrier has passed every actor.
    pub(crate) fn collected(&self, is_behind: bool) {
        self.barriers.lock().pop_front();
        self.is_behind.store(is_behind, SeqCst);
    }

    /// How long the barrier after `passed` has been under way, if there is one.
    pub(crate) fn waited_after(&self, passed: Epoch) -> Option<Duration> {
        self.barriers.lock().iter().find(|(epoch, _)| *epoch > passed).map(|(_, since)| since.elapsed())
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind.load(SeqCst)
    }
}
