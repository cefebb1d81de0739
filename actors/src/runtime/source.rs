//! The start of a flow.

use std::time::Duration;

use crate::Result;
use crate::barrier::Barrier;
use crate::operator::Output;
use crate::rejects::Rejects;
use crate::state::Checkpoint;

/// What one poll of a source did.
#[derive(Debug)]
pub enum SourceStep {
    /// It has rows or a watermark.
    Output(Output),
    /// It did some work, and should be polled again.
    Worked,
    /// It has nothing now. It will wake its actor, or wants another poll after this long.
    Idle(Option<Duration>),
    /// It has input that must wait for a barrier whose versions have this stamp.
    Stale(u64),
}

/// One actor's reader of a table. The readers of one table share out its input among themselves.
pub trait Source: Send {
    /// Does a bounded amount of work. It never blocks for input.
    fn poll(&mut self, rejects: &mut Rejects) -> Result<SourceStep>;

    /// Whether the position covers exactly what was emitted, so that a barrier may pass.
    fn is_at_boundary(&self) -> bool;

    /// Adds the position to `checkpoint`.
    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()>;

    /// Asks it to look at what its input holds now. Tickets grow, and all readers get each.
    fn request_catch_up(&mut self, ticket: u64);

    /// The greatest ticket whose input has all been emitted, with the watermark that follows it.
    fn caught_up(&self) -> u64;
}
