//! A scan: one flow's reading of one table, shared by that flow's source actors.
//!
//! An actor takes the next block of the partition that is furthest behind, reads it and decodes it,
//! all outside the lock. Decoded blocks are then **admitted** in their partition's order, by whichever
//! actor comes first. Admission moves the position and the watermark, and stamps the rows that are
//! behind it, so even one file is decoded on every core and judged as if it were read row by row.
//!
//! The first actor to reach a barrier stores what has been admitted. The others admit nothing until
//! they have passed that barrier too, so the stored position matches what came before it.

mod clock;
mod pace;
mod reader;
mod report;
mod shared;
mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::Result;
use tidegate_actors::barrier::Barrier;
use tidegate_actors::message::{Chunk, EventTime};
use tidegate_actors::operator::Calc;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::side_input::Freshness;
use tidegate_actors::state::{Checkpoint, StateTableId};
use tidegate_actors::waker::Waker;

use super::{Reading, SourceOptions};

pub(crate) use clock::TimeColumn;
pub(crate) use pace::{Pace, Stand};
pub(crate) use reader::Scan;
pub(crate) use report::{PartitionReport, Progress, ScanReport, Unit};
pub(crate) use stored::{stored_cursors, stored_report, stored_watermarks};

/// A position in one partition. What it serializes is stored with each checkpoint.
pub(crate) trait Cursor: Clone + PartialEq + Serialize + DeserializeOwned + Send + 'static {
    /// What [`Self::remaining`] counts, if that says how much is left.
    const UNIT: Option<Unit> = Some(Unit::Records);

    /// The partition's name, as it is shown.
    fn name(&self) -> &str;

    /// How much the last listing found beyond this position, in bytes or rows.
    fn remaining(&self) -> u64;

    /// Whether it has nothing remaining but the start of a record.
    fn ends_midway(&self) -> bool {
        false
    }

    /// How much of a bounded partition is still to be listed.
    fn unlisted(&self) -> u64 {
        0
    }

    /// Whether it holds the watermark back even with nothing remaining, since more is expected.
    fn expects_more(&self) -> bool {
        false
    }
}

/// What a read found.
pub(crate) enum Read<B> {
    Block(B),
    /// Nothing that can be used now. The cursor has nothing remaining, or [`Input::can_read`] says no.
    End,
    /// The partition is not as it was listed.
    Stale,
}

/// A decoded block.
pub(crate) struct Decoded {
    pub(crate) chunk: Chunk,
    /// A watermark that the input itself declares after these rows.
    pub(crate) watermark: Option<EventTime>,
    /// Whether they move the watermark only at their partition's end.
    pub(crate) is_unsorted: bool,
}

impl Decoded {
    pub(crate) fn of(chunk: Chunk) -> Self {
        Self { chunk, watermark: None, is_unsorted: false }
    }
}

/// A connector's side of a scan.
pub(crate) trait Input: Send + Sync + 'static {
    type Cursor: Cursor;
    type Block;

    /// Whether its rows have an order only within a partition, so that partitions can be spread over readers where order matters.
    const IS_SPREAD: bool = false;

    /// Whether, in a cluster, it lists only what its partition of the flow takes. If not, the first of those reads it all.
    const IS_DIVIDED: bool = false;

    /// Gives it a reader to wake when it has news. The next four methods are for an input that arrives on other threads.
    fn add_reader(&self, _waker: &Waker) {}

    /// Whether a listing would find more than the last. Each piece of news is told once.
    fn take_news(&self) -> bool {
        false
    }

    /// Asks it to find out what it holds now.
    fn look(&self) {}

    /// Whether the last listing came before the answer to that.
    fn is_awaited(&self) -> bool {
        false
    }

    /// Whether a read would find anything of what remains.
    fn can_read(&self, _cursor: &Self::Cursor) -> bool {
        true
    }

    /// Hears of the positions that have moved in an epoch.
    fn on_barrier(&self, _moved: &[&Self::Cursor], _barrier: &Barrier, _checkpoint: &mut Checkpoint) {}

    /// Hears that the next listing is not the flow's first, though it may know no partition.
    fn resume(&self) {}

    /// Looks at what the input holds now: updates or forgets the `known` partitions, and returns new ones.
    fn list(&self, known: &mut BTreeMap<u64, Self::Cursor>) -> Result<Vec<Self::Cursor>>;

    /// How often to list while following.
    fn listing_interval(&self) -> Option<Duration>;

    /// Takes the next block. One partition has one read at a time, so this should do little.
    fn read(&self, cursor: &mut Self::Cursor) -> Result<Read<Self::Block>>;

    /// Whether a read has taken `cursor` past what was there at the last listing.
    fn is_past_listing(&self, _cursor: &Self::Cursor) -> bool {
        false
    }

    /// Decodes a block. Any number run side by side.
    fn decode(&self, block: Self::Block, rejects: &mut Rejects) -> Result<Decoded>;
}

/// What the plan tells a scan.
#[derive(Clone)]
pub(crate) struct ScanSetup {
    /// Where its positions are stored.
    pub(crate) state: StateTableId,
    pub(crate) options: SourceOptions,
    pub(crate) reading: Reading,
    /// Makes the output columns, computed ones included, from the decoded ones.
    pub(crate) shape: Calc,
    /// Present if an operator needs the watermark.
    pub(crate) time: Option<TimeColumn>,
    /// With no watermark, an event time by which to keep the reading level. Rows of one time tend to share
    /// keys, so those are then still in memory.
    pub(crate) level_by: Option<usize>,
    /// Whether an operator needs to hear of the end of input.
    pub(crate) signals_end: bool,
    /// Whether one reader admits every block, or [each of a partition](Input::IS_SPREAD), so that rows keep their order. All still decode.
    pub(crate) in_order: bool,
    /// Whether its rows are changes. They keep their order, and partitions that are not spread are read as one, in the order of their names.
    pub(crate) is_changelog: bool,
    /// Counts the changes of the flow's side inputs. Rows wait for versions that hold those which came before them.
    pub(crate) freshness: Freshness,
    pub(crate) pace: Arc<Pace>,
    pub(crate) progress: Arc<Progress>,
}

#[cfg(test)]
mod tests;
