//! Operators: synchronous state machines over chunks, watermarks and barriers.
//!
//! An operator knows nothing of threads, so a test can step it directly. It is given one input,
//! then asked for output until it has none, so a large result comes out in bounded slices.

pub mod aggregate;
mod calc;
mod changes;
mod encoded;
pub mod join;
mod map;
mod materialize;
mod net;
pub mod over;
pub mod pattern;
pub mod process;
mod rank;
mod settle;
pub mod time;
mod unnest;
pub mod window;

use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime};
use crate::rejects::Rejects;
use crate::side_input::Reader;
use crate::state::{Checkpoint, StateSpace};

pub use calc::{Calc, Expression};
pub use encoded::{Key, SortKey};
pub use map::Map;
pub use materialize::{Audience, Materialize};
pub use net::{Net, Normalize};
pub use rank::{FirstRows, Ranking, TopN};
pub use settle::Settle;
pub use unnest::{Fanout, Unnest};

/// What an operator with side inputs is opened with. Any other needs only its state's space.
pub struct Setup<'a> {
    /// Where it keeps its state.
    pub space: StateSpace<'a>,
    /// Its side inputs.
    pub side_inputs: &'a [Reader],
}

impl<'a> std::ops::Deref for Setup<'a> {
    type Target = StateSpace<'a>;

    fn deref(&self) -> &StateSpace<'a> {
        &self.space
    }
}

/// What an operator emits. Barriers are passed on for it.
#[derive(Debug, Clone)]
pub enum Output {
    /// Rows.
    Chunk(Chunk),
    /// The least event time that it can still emit.
    Watermark(EventTime),
}

impl Output {
    /// Ends a slice of work that gave no rows, so that the actor can yield.
    pub fn nothing() -> Self {
        Self::Chunk(Chunk::empty())
    }
}

/// One step of a flow. No `on_` method is called until [`Self::next_output`] has returned `None`.
pub trait Operator: Send {
    /// Takes rows.
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()>;

    /// Takes a watermark that is higher than the last.
    fn on_watermark(&mut self, _watermark: EventTime) -> Result<()> {
        Ok(())
    }

    /// Learns that the epoch ends, so that it can emit what it has held back.
    fn on_barrier(&mut self) -> Result<()> {
        Ok(())
    }

    /// True while its next output waits for another thread, which must wake its actor.
    fn is_waiting(&self) -> bool {
        false
    }

    /// The next slice of output.
    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(None)
    }

    /// Adds the epoch's state to `checkpoint`, once all output before `barrier` is out.
    fn commit(&mut self, _barrier: Barrier, _checkpoint: &mut Checkpoint) -> Result<()> {
        Ok(())
    }

    /// The least watermark at which it may next have output, if it holds any back and knows that without a read.
    fn next_due(&self) -> Option<EventTime> {
        None
    }

    /// False while a sink can take no more. It must wake its actor when that changes.
    fn is_ready(&mut self) -> bool {
        true
    }
}
