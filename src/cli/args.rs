//! Commands and flags.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};

use crate::connector::options::{parse_duration, parse_size};
use crate::engine::{Access, Config};
use crate::plan::Until;

/// Runs Flink-style SQL on every core, with durable state and exactly-once output.
#[derive(Parser)]
#[command(name = "tidegate", version)]
pub(super) struct Args {
    #[command(subcommand)]
    pub(super) command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run a script. With --state, a second run resumes where the first stopped.
    Run(Job),
    /// Run statements from a prompt, from -c or from standard input. No window is closed by the end of its input.
    Sql(Sql),
    /// Print a script's operators and shuffles, and what bounds each state table. Nothing is run or changed.
    Explain(Job),
    /// Copy a state folder that is not in use, and prune its write-ahead logs in Kafka. The copy is a state folder too.
    Backup {
        /// The state folder
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
        /// A new or empty folder
        target: PathBuf,
    },
    /// Run scripted tests of a job: rows, watermarks, barriers, crashes and expected output
    Test {
        /// The tests' scripts
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
    },
}

#[derive(clap::Args)]
pub(super) struct Job {
    /// The SQL script. Relative paths in it start at its folder.
    #[arg(value_name = "JOB.sql")]
    pub(super) path: PathBuf,
    /// How far to read [default: unbounded input until a signal; bounded input as `end` without --state, and as `caught-up` with it]
    #[arg(long)]
    until: Option<UntilFlag>,
    #[command(flatten)]
    pub(super) shared: Shared,
}

#[derive(clap::Args)]
pub(super) struct Sql {
    /// Run these statements, let the flows catch up, and exit
    #[arg(short, long, value_name = "SQL")]
    pub(super) command: Option<String>,
    /// Read the last commit and run no flow. It works beside the process that owns the state.
    #[arg(long, requires = "state")]
    read_only: bool,
    #[command(flatten)]
    pub(super) shared: Shared,
}

#[derive(clap::Args)]
pub(super) struct Shared {
    /// The folder that keeps the catalog and all state [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Worker threads; may change from run to run [default: the number of cores]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// One memory budget for everything [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The time between checkpoints [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    checkpoint_interval: Option<Duration>,
    /// The most rows that an operator takes at once [default: 4096]
    #[arg(long, value_name = "N")]
    batch_rows: Option<usize>,
    /// Serve Prometheus metrics at http://ADDR/metrics, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub(super) listen: Option<SocketAddr>,
    /// How results are printed
    #[arg(long, default_value = "table")]
    pub(super) format: Format,
    /// Print each change with its kind (+I, -U, +U or -D), not the final rows
    #[arg(long)]
    pub(super) changelog: bool,
    /// Take every CREATE as CREATE OR REPLACE, which keeps the state that still fits
    #[arg(long)]
    replace: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum UntilFlag {
    /// Read what is there now, commit, and exit with windows left open
    CaughtUp,
    /// The end of bounded input closes every window, for good
    End,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Table,
    Csv,
    Json,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut addresses| addresses.next())
        .ok_or("expected a host and a port, such as 127.0.0.1:9464")
}

impl Shared {
    fn config(&self, base_dir: PathBuf, until: Until, access: Access) -> Config {
        let default = Config::new(base_dir);
        Config {
            state_dir: self.state.clone(),
            workers: self.workers.unwrap_or(default.workers),
            memory_bytes: self
                .memory
                .map_or(default.memory_bytes, |bytes| bytes.try_into().unwrap_or(usize::MAX)),
            batch_rows: self.batch_rows.unwrap_or(default.batch_rows),
            checkpoint_interval: self.checkpoint_interval.or(default.checkpoint_interval),
            replaces_all: self.replace,
            until,
            access,
            ..default
        }
    }
}

impl Job {
    pub(super) fn config(&self, base_dir: PathBuf, access: Access) -> Config {
        let until = match self.until {
            Some(UntilFlag::CaughtUp) => Until::CaughtUp,
            None if self.shared.state.is_some() => Until::Stopped,
            Some(UntilFlag::End) | None => Until::End,
        };
        self.shared.config(base_dir, until, access)
    }
}

impl Sql {
    /// At a prompt, flows follow their input for as long as it is open.
    pub(super) fn config(&self, base_dir: PathBuf, is_prompt: bool) -> Config {
        self.shared.config(
            base_dir,
            if is_prompt { Until::Stopped } else { Until::CaughtUp },
            if self.read_only { Access::ReadOnly } else { Access::Owner },
        )
    }
}
