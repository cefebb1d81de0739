//! Commands and flags.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, Subcommand, ValueEnum};

use crate::connector::options::{parse_duration, parse_size};
use crate::engine::{Access, Config};
use crate::plan::Until;

const EXAMPLES: &str = "Examples:
  tidegate run job.sql                 Run a job over its files, and print its results
  tidegate run job.sql --state state   The same, carrying on from the last run
  tidegate serve job.sql --state state Run it for good, with a page at http://127.0.0.1:9464/
  tidegate help serve                  One command's flags and examples";
const RUN_EXAMPLES: &str = "Examples:
  tidegate run job.sql --format csv > out.csv
  tidegate run job.sql --state state --until caught-up
  tidegate run job.sql --state state --listen 127.0.0.1:9464";
const SQL_EXAMPLES: &str = "Examples:
  tidegate sql --state state
  tidegate sql --state state --read-only -c 'SELECT * FROM hourly'
  tidegate sql --state state -c 'EXPLAIN WHY hourly'";
const SERVE_EXAMPLES: &str = "Examples:
  tidegate serve --state state
  psql -h 127.0.0.1 -p 5464 tidegate
  curl -H 'Content-Type: application/sql' -d 'SHOW FLOWS' 127.0.0.1:9464/v1/sql
  tidegate serve job.sql --state state --listen 0.0.0.0:9464 --password-file password --tls-cert cert.pem --tls-key key.pem
  tidegate serve job.sql --state state --cluster shop --kafka 127.0.0.1:9092 --etcd http://127.0.0.1:2379 --snapshots s3://tidegate";
const COMPLETIONS_EXAMPLES: &str = "Examples:
  tidegate completions bash > ~/.local/share/bash-completion/completions/tidegate
  tidegate completions fish > ~/.config/fish/completions/tidegate.fish";

/// Runs Flink-style SQL on every core, with durable state and exactly-once output.
#[derive(Parser)]
#[command(name = "tidegate", version, after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(subcommand)]
    pub(super) command: Command,
    /// How notes, warnings and errors are written to stderr; json is one object a line
    #[arg(
        long,
        global = true,
        default_value = "text",
        env = "TIDEGATE_LOG_FORMAT",
        help_heading = "Logging"
    )]
    pub(super) log_format: LogFormat,
    /// The least that is logged
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        default_value = "info",
        env = "TIDEGATE_LOG_LEVEL",
        value_parser = PossibleValuesParser::new(["error", "warn", "info"]).try_map(|level| level.parse::<tracing::Level>()),
        help_heading = "Logging"
    )]
    pub(super) log_level: tracing::Level,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run a script. With --state, a second run resumes where the first stopped.
    #[command(after_help = RUN_EXAMPLES)]
    Run(Job),
    /// Run statements from a prompt, from -c or from standard input. No window is closed by the end of its input.
    #[command(after_help = SQL_EXAMPLES)]
    Sql(Sql),
    /// Run the flows of a state folder for good, with a live page, an HTTP API and PostgreSQL's protocol
    #[command(after_help = SERVE_EXAMPLES)]
    Serve(Box<Serve>),
    /// Print a script's operators and shuffles, and what bounds each state table. Nothing is run or changed.
    #[command(after_help = "Example:\n  tidegate explain job.sql --state state --replace")]
    Explain(Job),
    /// Copy a state folder as of one moment, also while its job runs
    #[command(after_help = "Example:\n  tidegate backup --state state backups/monday")]
    Backup {
        /// The state folder
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
        /// A new or empty folder, or such an s3:// path
        target: PathBuf,
    },
    /// Make a state folder from a backup, and check every byte of it
    #[command(after_help = "Example:\n  tidegate restore backups/monday --state state")]
    Restore {
        /// The folder that `backup` made
        backup: PathBuf,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
    },
    /// Run scripted tests of a job: rows, watermarks, barriers, crashes and expected output
    #[command(after_help = "Examples:\n  tidegate test fraud.test\n  tidegate test --chaos fraud.test")]
    Test(Test),
    /// Print the completion script of a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
pub(super) struct Test {
    /// The tests' scripts
    #[arg(value_name = "FILE", required = true)]
    pub(super) files: Vec<PathBuf>,
    /// Also run each test in simulations, with crashes, rescaling and more barriers between its steps
    #[arg(long)]
    pub(super) chaos: bool,
    /// The seed of the first simulation
    #[arg(long, value_name = "N", default_value = "1", requires = "chaos")]
    pub(super) seed: u64,
    /// How many simulations of each test, with one seed after another
    #[arg(long, value_name = "N", default_value = "20", requires = "chaos", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) runs: u64,
}

#[derive(clap::Args)]
pub(super) struct Serve {
    /// A script to run first, at every start. Relative paths start at its folder, or else at the working folder.
    #[arg(value_name = "JOB.sql")]
    pub(super) path: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineFlags,
    /// Where the page, the API and /metrics are
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9464", value_parser = parse_address)]
    pub(super) listen: SocketAddr,
    /// Where psql and PostgreSQL's drivers connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5464", value_parser = parse_address)]
    pub(super) pg_listen: SocketAddr,
    /// Holds the password of both, which any address but loopback needs [default: $TIDEGATE_PASSWORD]
    #[arg(long, value_name = "FILE")]
    pub(super) password_file: Option<PathBuf>,
    /// A certificate chain in PEM. Both ports then take only TLS.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub(super) tls_cert: Option<PathBuf>,
    /// Its key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub(super) tls_key: Option<PathBuf>,
    /// A folder, or an s3:// path, whose files tables may read and write; give it once for each [default: where relative paths start]
    #[arg(long, value_name = "DIR")]
    pub(super) allow_folder: Vec<PathBuf>,
    /// The largest request, or message of PostgreSQL's protocol
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = parse_request_size)]
    pub(super) max_request_size: u64,
    #[cfg(feature = "cluster")]
    #[command(flatten)]
    pub(super) cluster: super::cluster::ClusterFlags,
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
    #[arg(long, requires = "state", conflicts_with = "listen")]
    read_only: bool,
    #[command(flatten)]
    pub(super) shared: Shared,
}

#[derive(clap::Args)]
struct EngineFlags {
    /// The folder that keeps the catalog and all state [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Worker threads; may change from run to run [default: the number of cores]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// One memory budget for everything [default: 1GiB, or what a container's limit allows]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The time between checkpoints [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    checkpoint_interval: Option<Duration>,
    /// The most rows that an operator takes at once [default: 4096]
    #[arg(long, value_name = "N")]
    batch_rows: Option<usize>,
    /// Take every CREATE of the script as CREATE OR REPLACE, which keeps the state that still fits
    #[arg(long)]
    replace: bool,
}

#[derive(clap::Args)]
pub(super) struct Shared {
    #[command(flatten)]
    engine: EngineFlags,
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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

fn parse_request_size(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text).map_err(|why| why.to_string())?;
    (1 << 10..=1 << 30)
        .contains(&bytes)
        .then_some(bytes)
        .ok_or_else(|| "expected a size from 1KiB to 1GiB".to_owned())
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut addresses| addresses.next())
        .ok_or("expected a host and a port, such as 127.0.0.1:9464")
}

impl EngineFlags {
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
            None if self.shared.engine.state.is_some() => Until::Stopped,
            Some(UntilFlag::End) | None => Until::End,
        };
        self.shared.engine.config(base_dir, until, access)
    }
}

impl Sql {
    /// At a prompt, flows follow their input for as long as it is open.
    pub(super) fn config(&self, base_dir: PathBuf, is_prompt: bool) -> Config {
        self.shared.engine.config(
            base_dir,
            if is_prompt { Until::Stopped } else { Until::CaughtUp },
            if self.read_only { Access::ReadOnly } else { Access::Owner },
        )
    }
}

impl Serve {
    pub(super) fn config(&self, base_dir: PathBuf) -> Config {
        Config { is_long_lived: true, ..self.engine.config(base_dir, Until::Stopped, Access::Owner) }
    }
}
