//! The choices for an engine, and their limits.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tidegate_actors::clock::Clock;
use tidegate_actors::runtime::CommitHook;
use tidegate_actors::state::VirtualNode;

use super::{Cluster, container};
use crate::connector::manual::Instruments;
use crate::connector::{BaseDir, CustomConnectors};
use crate::error::{Result, refuse};
use crate::plan::Until;
use crate::sql::Extensions;

const MIN_MEMORY_BYTES: usize = 16 << 20;
const DEFAULT_MEMORY_BYTES: usize = 1 << 30;
const MAX_BATCH_ROWS: usize = 1 << 20;

/// What an engine may do to its state folder.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Owner,
    /// Statements change a temporary copy of the catalog, and touch nothing else.
    DryRun,
    /// It reads the last commit, which another process may own, and runs no stored flow.
    ReadOnly,
}

/// How an engine runs.
#[derive(Clone)]
pub(crate) struct Config {
    /// Without one the state is temporary.
    pub(crate) state_dir: Option<PathBuf>,
    /// Where relative paths start. It is absolute.
    pub(crate) base_dir: BaseDir,
    pub(crate) workers: usize,
    pub(crate) memory_bytes: usize,
    pub(crate) batch_rows: usize,
    /// Without one, barriers come on request and under memory pressure only.
    pub(crate) checkpoint_interval: Option<Duration>,
    pub(crate) until: Until,
    pub(crate) access: Access,
    /// Whether it runs until it is closed, whatever its input.
    pub(crate) is_long_lived: bool,
    /// Whether every `CREATE` is `CREATE OR REPLACE`.
    pub(crate) replaces_all: bool,
    pub(crate) clock: Clock,
    pub(crate) extensions: Extensions,
    pub(crate) connectors: CustomConnectors,
    /// Where metrics go in place of the engine's own recorder.
    pub(crate) recorder: Option<Arc<dyn metrics::Recorder + Send + Sync>>,
    pub(crate) instruments: Option<Arc<Instruments>>,
    pub(crate) commit_hook: Option<CommitHook>,
    /// With one, the flows run in a simulation.
    pub(crate) seed: Option<u64>,
    pub(crate) cluster: Option<Cluster>,
}

impl Config {
    pub(crate) fn new(base_dir: PathBuf) -> Self {
        Self {
            state_dir: None,
            base_dir: base_dir.into(),
            workers: std::thread::available_parallelism()
                .map_or(1, usize::from)
                .min(VirtualNode::COUNT.into()),
            memory_bytes: container::most_memory_bytes()
                .unwrap_or(usize::MAX)
                .clamp(MIN_MEMORY_BYTES, DEFAULT_MEMORY_BYTES),
            batch_rows: 4096,
            checkpoint_interval: Some(Duration::from_secs(1)),
            until: Until::Stopped,
            access: Access::Owner,
            is_long_lived: false,
            replaces_all: false,
            clock: Clock::default(),
            extensions: Extensions::default(),
            connectors: CustomConnectors::default(),
            recorder: None,
            instruments: None,
            commit_hook: None,
            seed: None,
            cluster: None,
        }
    }

    /// How many threads may scan tables for queries, or compute a server's queries, at once.
    pub(crate) fn query_threads(&self) -> usize {
        self.workers.div_ceil(2)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=VirtualNode::COUNT.into()).contains(&self.workers) {
            refuse!("the number of workers must be from 1 to {}, not {}", VirtualNode::COUNT, self.workers);
        } else if self.memory_bytes < MIN_MEMORY_BYTES {
            refuse!("the memory budget must be at least {}MiB", MIN_MEMORY_BYTES >> 20);
        } else if !(1..=MAX_BATCH_ROWS).contains(&self.batch_rows) {
            refuse!("the rows in a batch must be from 1 to {MAX_BATCH_ROWS}, not {}", self.batch_rows);
        } else if self.checkpoint_interval.is_some_and(|interval| interval < Duration::from_millis(1)) {
            refuse!("the checkpoint interval must be at least 1ms");
        }
        Ok(())
    }
}
