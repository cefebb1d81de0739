//! The seam for a flow that is one partition of many, and whose epochs are durable elsewhere before they are here.

use super::commit::Commit;
use super::coordinator::Event;
use crate::Result;
use crate::state::{Change, Share, Write};

/// Makes a partition's epochs durable. The store is then only a copy.
pub trait Journal: Send + Sync {
    /// Which partition it is.
    fn share(&self) -> Share;

    /// Takes each epoch, in order, and must not block. After it has dropped one, it may accept no later one.
    fn append(&self, entry: Entry);
}

/// An epoch whose barrier has passed every actor. Its run does not end while this lasts.
pub struct Entry(pub(super) Commit);

impl Entry {
    /// Whether it changes no state.
    pub fn is_empty(&self) -> bool {
        self.0.checkpoint.sealed.is_empty() && self.0.checkpoint.writes.is_empty()
    }

    /// Visits its changes to the state, in the order in which they apply.
    pub fn for_each_change(&self, mut visit: impl FnMut(Change<'_>) -> Result<()>) -> Result<()> {
        self.0.checkpoint.changes().try_for_each(&mut visit)
    }

    /// Says that it is durable, and hands it on to the store, with a last write that tells how far that then is.
    pub fn accept(mut self, position: Option<Write>) {
        self.0.checkpoint.writes.extend(position);
        std::sync::Arc::clone(&self.0.link).send(Event::Journaled(Box::new(self.0)));
    }
}
