//! Tables on a server: what the engine needs of Kafka and PostgreSQL, which a build may leave out.
//!
//! As a sink, such a table takes part in no checkpoint. A flow commits ready-made **records** to a log of its own, and then
//! delivers them in a transaction that also stores a [`Mark`] on the server. After a crash, that mark says where to go on.

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tidegate_actors::Result;
use tidegate_actors::barrier::Barrier;
use tidegate_actors::message::{Chunk, Epoch, EventTime, SourcePolicy};
use tidegate_actors::operator::Operator;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{FragmentId, Graph};
use tidegate_actors::state::Checkpoint;

use super::scan::ScanSetup;

/// The version of what is stored on a server.
pub(super) const MARK_FORMAT: u32 = 1;

/// The last epoch that a flow has delivered. Its time tells it from an epoch of the same number that a restored state made.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub(crate) epoch: Epoch,
    pub(crate) sealed: EventTime,
}

/// A flow, as a server knows it.
pub(crate) struct Sender {
    /// Random, and the same for as long as its state lasts.
    pub(crate) token: String,
    pub(crate) name: String,
}

pub(crate) trait Remote: Debug + Send + Sync {
    fn unreadable(&self) -> Option<&'static str>;

    fn unwritable(&self, updating: bool) -> Option<&'static str>;

    fn is_changelog(&self) -> bool {
        false
    }

    fn is_unbounded(&self) -> bool {
        false
    }

    /// The files that its options name, or why there is no telling what they touch.
    fn files(&self) -> Result<Vec<&str>, String>;

    /// Whether a row that is written replaces the one with its primary key.
    fn upserts(&self) -> bool;

    /// The servers and the topic that it writes to.
    fn topic(&self) -> Option<(&str, &str)> {
        None
    }

    /// The partition of that topic for all its records, if they must keep one order.
    fn only_partition(&self) -> Option<i32> {
        None
    }

    fn reads_topic(&self, _servers_and_topic: (&str, &str)) -> bool {
        false
    }

    /// Adds a fragment that reads its `wanted` physical columns.
    fn add_source(
        self: Arc<Self>,
        _graph: &mut Graph,
        _base_dir: &Path,
        _wanted: &[usize],
        _policy: &Arc<SourcePolicy>,
        _setup: ScanSetup,
    ) -> Result<FragmentId> {
        Err(tidegate_actors::Error::Internal("a sink was planned as a source".to_owned()))
    }

    /// The columns of its records. They are stored, and so are a format.
    fn record_types(&self) -> Vec<DataType>;

    /// Makes records of changes. What the server is sure to refuse is stopped here, before it is committed.
    fn encode(&self, changes: Chunk, rejects: &mut Rejects) -> Result<Chunk>;

    /// Ends any transaction that an earlier run left open, and then reads the flow's mark.
    fn connect(&self, base_dir: &Path, sender: &Sender) -> Result<(Box<dyn Connection>, Option<Mark>)>;

    /// Whether it stores marks, and so takes each row exactly once.
    fn is_exact(&self) -> bool {
        true
    }

    /// How to make it take a flow's rows although it is ahead of that flow.
    fn how_to_overrule(&self, sender: &Sender) -> String;
}

/// After an error it is dropped, which gives up its transaction.
pub(crate) trait Connection: Send {
    fn begin(&mut self, mark: Mark) -> Result<()>;
    fn write(&mut self, records: &Chunk) -> Result<()>;
    fn commit(&mut self, mark: Mark) -> Result<()>;

    /// Waits until every reader would see the last commit, which had `mark`.
    fn wait_until_shown(&mut self, _mark: Mark) -> Result<()> {
        Ok(())
    }
}

/// Turns changes into records, for the sink that logs those.
pub(crate) struct Encode<S> {
    pub(crate) remote: Arc<dyn Remote>,
    pub(crate) log: S,
}

impl<S: Operator> Operator for Encode<S> {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        let records = self.remote.encode(chunk, rejects)?;
        self.log.on_chunk(records, rejects)
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.log.commit(barrier, checkpoint)
    }
}

/// Where a stored table keeps its write-ahead log. An entry's id is that of its last part, and ids have gaps.
pub(crate) trait RemoteLog: Debug + Send + Sync {
    fn topic(&self) -> &str;

    /// As [`Remote::files`].
    fn files(&self) -> Result<Vec<&str>, String>;

    /// Becomes its only writer, and then hands each entry from the id `from` on to `take`, with its id.
    fn open(
        &self,
        base_dir: &Path,
        from: i64,
        take: &mut dyn FnMut(&[u8], i64) -> Result<()>,
    ) -> Result<Box<dyn LogWriter>>;

    /// Removes the entries up to the id `last`.
    fn prune(&self, base_dir: &Path, last: i64) -> Result<()>;
}

/// After an error it is dropped.
pub(crate) trait LogWriter: Send {
    /// Adds all of `entries` or none, and returns the last one's id.
    fn append(&mut self, entries: &[Vec<u8>]) -> Result<i64>;
}
