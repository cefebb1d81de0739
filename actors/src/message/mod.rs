//! What a stream is made of: chunks of changes, event times and epochs.

mod chunk;
mod origin;
mod time;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub use chunk::{ChangeKind, Chunk};
pub use origin::{Origin, Provenance, SourcePolicy};
pub use time::{EventTime, event_times, nanos_past_millis};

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
