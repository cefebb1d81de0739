//! Drives a real job by hand: push rows, inject watermarks and barriers, crash, restart, and read the
//! output, the state and the counters.
//!
//! A [`TestJob`] runs a script unchanged, on the real actors and a real RocksDB in a temporary folder.
//! Two things differ from production. Each source table reads what the test pushes, in place of its
//! connector. And there is no checkpoint interval, so a barrier comes when the test injects one.
//!
//! ```
//! use tidegate::testing::TestJob;
//!
//! let mut job = TestJob::start(
//!     "CREATE TABLE trips (zone STRING, fare INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' MINUTE)
//!        WITH ('connector' = 'filesystem', 'path' = 'trips/', 'format' = 'csv');
//!      CREATE MATERIALIZED VIEW hourly AS
//!        SELECT window_start, zone, SUM(fare) AS takings
//!        FROM TABLE(TUMBLE(TABLE trips, DESCRIPTOR(ts), INTERVAL '1' HOUR))
//!        GROUP BY window_start, window_end, zone",
//! )?;
//! job.push("trips", "harlem,12,2026-01-01 09:15:00")?;
//! job.barrier()?;
//! assert_eq!(job.state("hourly")?, ["2026-01-01T10:00:00,harlem"]);
//!
//! // This row is in no checkpoint when the crash comes, so it is read again.
//! job.push("trips", "harlem,30,2026-01-01 09:40:00")?;
//! job.crash();
//! job.restart()?;
//!
//! job.watermark("trips", "2026-01-01 10:00:00")?;
//! job.barrier()?;
//! assert_eq!(job.output("hourly")?, ["+I,2026-01-01T09:00:00,harlem,42"]);
//! assert!(job.state("hourly")?.is_empty());
//! assert_eq!(job.metric("tidegate_state_range_deletes_total")?, 1.0);
//! # Ok::<(), tidegate::Error>(())
//! ```
//!
//! Every method blocks until its work is done, inside a Tokio runtime or outside one. A wait that
//! cannot end, such as for a barrier that is held, fails after the [timeout](TestJobBuilder::timeout).

mod builder;
mod faults;
mod read;

use std::sync::Arc;
use std::time::Duration;

pub use builder::TestJobBuilder;
pub use faults::CommitStep;
use futures::future::{BoxFuture, join_all, try_join_all};
use futures::{FutureExt, TryFutureExt};
use tempfile::TempDir;
use tidegate_actors::IoContext;
use tidegate_actors::message::{ChangeKind, EventTime};
use tidegate_actors::runtime::FlowHandle;

use self::faults::Trap;
use crate::catalog::{FlowInfo, TableInfo, TableKind};
use crate::connector::Connector;
use crate::connector::manual::{Instruments, decode_lines};
use crate::engine::{Choices, Config, Engine, PLANNING_STACK_BYTES, Session};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::format::parse_event_time;
use crate::sql::{parse_name, parse_script};

/// A job that a test drives. See the [module's documentation](self).
pub struct TestJob {
    /// Absent between a crash and a restart.
    live: Option<Live>,
    /// Kept from a crash until the restart.
    choices: Option<Choices>,
    config: Config,
    instruments: Arc<Instruments>,
    trap: Arc<Trap>,
    timeout: Duration,
    folder: TempDir,
}

/// All that a crash takes away.
struct Live {
    session: Session,
    engine: Arc<Engine>,
    flows: Vec<FlowHandle>,
    /// The barriers that were injected and not waited for.
    commits: Vec<BoxFuture<'static, tidegate_actors::Result<()>>>,
}

impl std::fmt::Debug for TestJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TestJob")
            .field("folder", &self.folder())
            .field("crashed", &self.live.is_none())
            .finish_non_exhaustive()
    }
}

/// Runs `work` on a thread of its own, as the caller's may belong to a Tokio runtime.
fn block_on<T: Send>(timeout: Duration, work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let thread = std::path::Path::new("tidegate-test");
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .during("start the thread", thread)?;
        runtime.block_on(async { tokio::time::timeout(timeout, work).await }).unwrap_or_else(|_| {
            Err(Error::new(
                ErrorKind::Unavailable,
                format!("the job did not get there in {timeout:?}; is a barrier held, or an output paused?"),
            ))
        })
    };
    std::thread::scope(|scope| {
        let running = std::thread::Builder::new()
            .stack_size(PLANNING_STACK_BYTES)
            .spawn_scoped(scope, run)
            .during("start the thread", thread)?;
        running.join().unwrap_or_else(|panic| Err(tidegate_actors::Error::from_panic(&*panic).into()))
    })
}

fn crashed() -> Error {
    Error::invalid("the job has crashed; call restart() first")
}

impl TestJob {
    /// Runs `script` on one worker and starts its flows. [`Self::builder`] has more choices.
    pub fn start(script: &str) -> Result<Self> {
        Self::builder().start(script)
    }

    /// A builder, with the same choices as [`Self::start`] until they are changed.
    pub fn builder() -> TestJobBuilder {
        TestJobBuilder::default()
    }

    /// The temporary folder where the script's relative paths start. Sinks really write there.
    pub fn folder(&self) -> &std::path::Path {
        self.folder.path()
    }

    fn live(&self) -> Result<&Live> {
        self.live.as_ref().ok_or_else(crashed)
    }

    fn source(&self, table: &str) -> Result<TableInfo> {
        let table = self.live()?.session.existing_table(&parse_name(table)?)?;
        if table.kind != TableKind::Connector {
            match table.kind {
                TableKind::Stored => refuse!(
                    "`{}` is a stored table, which only its rows move; push to it, or use execute()",
                    table.label()
                ),
                kind => refuse!("`{}` is a {}; name the table that it reads", table.label(), kind.name()),
            }
        }
        Ok(table)
    }

    fn flow(&self, flow: &str) -> Result<FlowInfo> {
        self.live()?.session.existing_flow(&parse_name(flow)?)
    }

    /// Runs more statements, and starts the flows that they define.
    pub fn execute(&mut self, script: &str) -> Result<()> {
        let live = self.live.as_mut().ok_or_else(crashed)?;
        block_on(self.timeout, async {
            let outcome = async { live.session.execute_all(&parse_script(script)?).await }.await;
            live.flows = live.engine.start_flows().await?.into_iter().collect::<Result<_>>()?;
            // A flow has its side inputs before the next push changes them. Its failure shows at that.
            join_all(live.flows.iter().map(FlowHandle::started)).await;
            outcome
        })
    }

    /// Adds rows to a source table, and waits until the flows have read them. It commits nothing.
    ///
    /// `rows` is CSV with no header: one row a line, with the columns that are not computed, in order.
    /// The table is one partition, whose watermark moves after each row as its `WATERMARK` says.
    /// Pushed rows outlive a crash, as a file's would.
    /// A stored table takes them as an append.
    pub fn push(&mut self, table: &str, rows: &str) -> Result<()> {
        self.push_changes(table, rows, ChangeKind::Insert)
    }

    /// As [`Self::push`], but takes the rows back from a `debezium-json` table.
    pub fn retract(&mut self, table: &str, rows: &str) -> Result<()> {
        let source = self.source(table)?;
        if !Connector::of(&source)?.is_changelog() {
            refuse!(
                "table `{}` only gains rows; 'format' = 'debezium-json' makes it a changelog",
                source.label()
            );
        }
        self.push_changes(table, rows, ChangeKind::Delete)
    }

    fn push_changes(&mut self, table: &str, rows: &str, kind: ChangeKind) -> Result<()> {
        let (live, lines) = (self.live()?, format!("{}\n", rows.trim_end_matches('\n')));
        match live.session.existing_table(&parse_name(table)?)? {
            stored if stored.kind == TableKind::Stored => {
                let (rows, writer) = (decode_lines(&stored, lines)?, live.engine.tables.stored(&stored)?);
                block_on(self.timeout, writer.append(&rows, None, false).err_into())?;
            }
            _ => self.instruments.feed(self.source(table)?.id).push(lines, kind, None),
        }
        self.read_input()
    }

    /// Puts the clock forward that processing time, TTLs, retentions and idle timeouts go by. The next barrier acts on it.
    pub fn advance_clock(&mut self, by: Duration) -> Result<()> {
        self.config.clock.advance(by);
        self.read_input()
    }

    /// Raises a source table's watermark to `time`, such as `2026-01-01 10:00:00`, after the rows pushed so far.
    pub fn watermark(&mut self, table: &str, time: &str) -> Result<()> {
        let Some(time) = parse_event_time(time) else {
            refuse!("{time:?} is not a time; write it as 2026-01-01 10:00:00")
        };
        self.raise_watermark(table, time)
    }

    /// Ends a source table's input, which closes every window over it for good.
    pub fn end_input(&mut self, table: &str) -> Result<()> {
        self.raise_watermark(table, EventTime::END)
    }

    fn raise_watermark(&mut self, table: &str, time: EventTime) -> Result<()> {
        let table = self.source(table)?;
        if table.watermark.is_none() {
            refuse!("table `{}` has no WATERMARK; declare one", table.label());
        }
        self.instruments.feed(table.id).push(String::new(), ChangeKind::Insert, Some(time));
        self.read_input()
    }

    fn read_input(&self) -> Result<()> {
        if self.config.seed.is_some() {
            self.config.clock.advance(Duration::from_millis(1));
        }
        let reads: Vec<_> = self.live()?.flows.iter().map(FlowHandle::read_input).collect();
        if self.instruments.is_output_paused() {
            self.live()?.engine.runtime.linger();
            return Ok(());
        }
        block_on(self.timeout, try_join_all(reads).map_ok(drop).err_into())
    }

    /// Injects a barrier after all that was pushed, and waits until it is committed and its output is shown.
    /// A flow that reads another's view gets its barrier after that one's commit.
    pub fn barrier(&mut self) -> Result<()> {
        let engine = &self.live()?.engine;
        block_on(self.timeout, async { engine.settle().await?.into_values().next().map_or(Ok(()), Err) })?;
        self.wait_for_commit()
    }

    /// Injects a barrier now, and does not wait. A flow has at most two under way; a third waits its turn.
    pub fn inject_barrier(&mut self) -> Result<()> {
        let live = self.live.as_mut().ok_or_else(crashed)?;
        live.engine.refresher(|_| true)()?;
        // A flow that a statement stops meanwhile has no commit to wait for.
        let unless_stopped = |outcome| match outcome {
            Ok(_) | Err(tidegate_actors::Error::Stopped) => Ok(()),
            Err(error) => Err(error),
        };
        live.commits.extend(live.flows.iter().map(|flow| flow.commit(true).map(unless_stopped).boxed()));
        live.engine.runtime.linger();
        Ok(())
    }

    /// Waits until every injected barrier is committed and its output is shown.
    pub fn wait_for_commit(&mut self) -> Result<()> {
        let commits = std::mem::take(&mut self.live.as_mut().ok_or_else(crashed)?.commits);
        block_on(self.timeout, try_join_all(commits).map_ok(drop).err_into())
    }
}

/// What `tidegate test --chaos` needs to know.
#[cfg(feature = "cli")]
impl TestJob {
    pub(crate) fn has_flows(&self) -> bool {
        self.live.as_ref().is_some_and(|live| !live.flows.is_empty())
    }

    fn tables_behind_side_inputs(&self) -> Vec<u32> {
        self.live().and_then(|live| live.engine.tables_behind_side_inputs()).unwrap_or_default()
    }

    pub(crate) fn has_side_inputs(&self) -> bool {
        !self.tables_behind_side_inputs().is_empty()
    }

    pub(crate) fn feeds_side_input(&self, table: &str) -> bool {
        let table = self.live().and_then(|live| live.session.existing_table(&parse_name(table)?));
        table.is_ok_and(|table| self.tables_behind_side_inputs().contains(&table.id))
    }
}
