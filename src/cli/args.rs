//! Commands and flags.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};

use crate::connector::options::{parse_duration, parse_size};
use crate::engine::Config;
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
    Run(Flags),
    /// Print a script's operators and shuffles, and what bounds each state table. Nothing is run or changed.
    Explain(Flags),
}

#[derive(clap::Args)]
pub(super) struct Flags {
    /// The SQL script. Relative paths in it start at its folder.
    #[arg(value_name = "JOB.sql")]
    job: PathBuf,
    /// The folder that keeps the catalog and all state [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// How far to read [default: unbounded input until a signal; bounded input as `end` without --state, and as `caught-up` with it]
    #[arg(long)]
    until: Option<UntilFlag>,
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

impl Command {
    fn flags(&self) -> &Flags {
        let (Self::Run(flags) | Self::Explain(flags)) = self;
        flags
    }

    pub(super) fn job(&self) -> &Path {
        &self.flags().job
    }

    pub(super) fn config(&self, base_dir: PathBuf) -> Config {
        let (flags, default) = (self.flags(), Config::new(base_dir));
        Config {
            state_dir: flags.state.clone(),
            workers: flags.workers.unwrap_or(default.workers),
            memory_bytes: flags
                .memory
                .map_or(default.memory_bytes, |bytes| bytes.try_into().unwrap_or(usize::MAX)),
            batch_rows: flags.batch_rows.unwrap_or(default.batch_rows),
            checkpoint_interval: flags.checkpoint_interval.or(default.checkpoint_interval),
            until: match flags.until {
                Some(UntilFlag::CaughtUp) => Until::CaughtUp,
                None if flags.state.is_some() => Until::Stopped,
                Some(UntilFlag::End) | None => Until::End,
            },
            dry_run: matches!(self, Self::Explain(_)),
            ..default
        }
    }
}
