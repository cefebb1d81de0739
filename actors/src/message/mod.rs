//! What flows between operators: chunks, watermarks and barriers, in one ordered stream.

mod chunk;
mod origin;
mod time;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub use chunk::{ChangeKind, Chunk};
pub use origin::{Origin, Provenance, SourcePolicy};
pub use time::{EventTime, event_times, nanos_past_millis};

use crate::side_input::Versions;

/// One element of a stream.
#[derive(Debug, Clone)]
pub enum Message {
    /// Rows.
    Chunk(Chunk),
    /// A promise that every later row with an earlier time is marked as being behind.
    Watermark(EventTime),
    /// The end of an epoch.
    Barrier(Barrier),
}

/// The span of a stream between two barriers. Epochs grow, with gaps.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Epoch(pub u64);

/// Numbers the epochs of all flows and tables of an engine, so that later ones are greater.
#[derive(Debug, Clone, Default)]
pub struct Epochs(Arc<AtomicU64>);

impl Epochs {
    /// A new one.
    pub fn next(&self) -> Epoch {
        Epoch(self.0.fetch_add(1, SeqCst) + 1)
    }

    /// The last that was given.
    pub fn last(&self) -> Epoch {
        Epoch(self.0.load(SeqCst))
    }

    /// Makes sure that new ones are greater than `epoch`.
    pub fn pass(&self, epoch: Epoch) {
        self.0.fetch_max(epoch.0, SeqCst);
    }
}

/// The end of an epoch: all before it commits together.
#[derive(Debug, Clone, Default)]
pub struct Barrier {
    /// The epoch that ends here.
    pub epoch: Epoch,
    /// Whether sinks must show all their output now, rather than when a file is full.
    pub flush: bool,
    /// The versions of the side inputs in the epoch that starts here.
    pub versions: Versions,
}
