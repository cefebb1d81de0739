//! The choices for a test job.

use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tidegate_actors::IoContext;
use tidegate_actors::clock::Clock;

use super::TestJob;
use super::faults::Trap;
use crate::EngineBuilder;
use crate::connector::manual::Instruments;
use crate::engine::Config;
use crate::error::Result;
use crate::plan::Until;

/// Makes a [`TestJob`]. Get one from [`TestJob::builder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct TestJobBuilder {
    workers: usize,
    batch_rows: Option<usize>,
    memory_bytes: Option<usize>,
    timeout: Duration,
    seed: Option<u64>,
    extensions: EngineBuilder,
}

impl Default for TestJobBuilder {
    fn default() -> Self {
        Self {
            workers: 1,
            batch_rows: None,
            memory_bytes: None,
            timeout: Duration::from_secs(60),
            seed: None,
            extensions: EngineBuilder::default(),
        }
    }
}

impl TestJobBuilder {
    /// The number of worker threads, as `--workers`. The default is 1.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// The most rows that an operator takes at once, as `--batch-rows`.
    pub fn batch_rows(self, rows: usize) -> Self {
        Self { batch_rows: Some(rows), ..self }
    }

    /// The memory budget, as `--memory`. When changed state nears its share of it, the engine injects a barrier of its own.
    pub fn memory_bytes(self, bytes: usize) -> Self {
        Self { memory_bytes: Some(bytes), ..self }
    }

    /// How long any one wait may take before it fails. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Simulates the job: all its actors and commits run on one thread, a step at a time, in an order that `seed` decides.
    ///
    /// The same calls with the same seed take the same steps in one release, so a race that a seed finds can be replayed.
    /// The job runs only during calls, its clock starts at the last midnight in UTC, and each call that feeds it adds a millisecond.
    /// The seed does not reach the SQL functions that give the time or a random number, nor the names and the rolling interval of files.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Takes the functions, aggregates, operators and sinks of an engine's builder, and nothing else of it.
    pub fn extensions_of(self, engine: EngineBuilder) -> Self {
        Self { extensions: engine, ..self }
    }

    /// Runs `script`, and starts its flows.
    pub fn start(self, script: &str) -> Result<TestJob> {
        let folder = TempDir::with_prefix("tidegate-test-")
            .during("create a temporary folder in", &std::env::temp_dir())?;
        let (instruments, trap) = (Arc::<Instruments>::default(), Arc::<Trap>::default());
        let default = Config::new(std::path::absolute(folder.path()).during("find", folder.path())?);
        let Config { extensions, connectors, .. } = self.extensions.config()?;
        let config = Config {
            extensions,
            connectors,
            state_dir: Some(default.base_dir.join(".state")),
            workers: self.workers,
            batch_rows: self.batch_rows.unwrap_or(default.batch_rows),
            memory_bytes: self.memory_bytes.unwrap_or(default.memory_bytes),
            checkpoint_interval: None,
            until: Until::CaughtUp,
            instruments: Some(Arc::clone(&instruments)),
            commit_hook: Some(trap.hook()),
            seed: self.seed,
            clock: if self.seed.is_some() { Clock::stopped() } else { Clock::default() },
            ..default
        };
        let mut job =
            TestJob { live: None, choices: None, config, instruments, trap, timeout: self.timeout, folder };
        job.restart()?;
        job.execute(script)?;
        Ok(job)
    }
}
