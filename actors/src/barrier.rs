//! Barriers, and the ordered stream in which they travel with rows and watermarks.

use crate::message::{Chunk, Epoch, EventTime};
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
