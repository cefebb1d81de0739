//! Connectors: where a flow's rows come from and where they go.
//!
//! [`Connector::of`] checks a table's options. Every source is an [`scan::Input`] read through a
//! [`scan::Scan`], which gives it parallel decoding, watermarks and a position in the checkpoint.

mod custom;
mod datagen;
mod definition;
mod file;
mod folders;
mod formats;
#[cfg(feature = "kafka")]
pub(crate) mod kafka;
pub(crate) mod manual;
mod metadata;
pub(crate) mod options;
#[cfg(feature = "postgres")]
mod postgres;
pub(crate) mod remote;
mod rows;
pub(crate) mod scan;
pub(crate) mod secrets;
mod sinks;
mod source;
mod table;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tidegate_actors::message::SourcePolicy;
use tidegate_actors::state::Store;

use self::custom::CustomOptions;
use self::datagen::Datagen;
use self::file::FileOptions;
use self::manual::Feed;
use self::remote::{Remote, RemoteLog};
use self::table::TableOptions;
use crate::catalog::TableInfo;
use crate::error::{Error, Result};
use crate::format::Format;

pub(crate) use custom::{CustomConnectors, CustomSink, CustomSource, Delivery};
pub(crate) use file::Skips;
pub(crate) use file::sink::FileSinkFolder;
pub(crate) use file::whole::{FileTable, Found};
pub(crate) use folders::BaseDir;
pub(crate) use rows::{ValuesSource, decoded_rows};
pub(crate) use sinks::{Blackhole, ChannelSink, PrintSink, ResultChannel};
pub(crate) use table::epoch_read;

const ONLY_ADDS_ROWS: &str = "the query updates rows that it has written, and this format can only add rows. Group by a window's window_start and window_end, \
     make an outer join a lookup with FOR SYSTEM_TIME AS OF PROCTIME(), \
     or use a sink that takes updates: a materialized view, 'upsert-kafka', 'jdbc' or a stored table with a PRIMARY KEY, 'format' = 'debezium-json', 'print' or 'blackhole'";

/// What a source table's options say about rows and their time, whatever its connector.
#[derive(Debug, Clone)]
pub(crate) struct SourceOptions {
    pub(crate) policy: Arc<SourcePolicy>,
    /// A partition's watermark moves only at its end.
    pub(crate) unsorted: bool,
    /// A row dated further than this past the wall clock does not move the watermark.
    pub(crate) max_future: Duration,
    /// With no row for this long, it holds no other source back.
    pub(crate) idle_timeout: Option<Duration>,
}

#[derive(Debug, Clone)]
pub(crate) enum Kind {
    Filesystem(FileOptions),
    Datagen(Datagen),
    /// With the text that starts each line.
    Print(Option<String>),
    Blackhole,
    Custom(CustomOptions),
    /// Kafka or PostgreSQL.
    Remote(Arc<dyn Remote>),
    /// A stored table or a materialized view.
    Table(TableOptions),
}

/// What a flow wants of a table.
pub(crate) struct SourceRequest<'a> {
    pub(crate) table: &'a TableInfo,
    /// Its physical columns that are used.
    pub(crate) wanted: &'a [usize],
    pub(crate) base_dir: &'a BaseDir,
    /// What stands in for its connector in a test.
    pub(crate) feed: Option<Arc<Feed>>,
    pub(crate) custom: &'a CustomConnectors,
    /// Where it is, if it holds its rows.
    pub(crate) store: &'a Arc<Store>,
    pub(crate) skips: Option<Skips>,
}

/// A table's checked options.
#[derive(Debug, Clone)]
pub(crate) struct Connector {
    pub(crate) kind: Kind,
    pub(crate) source: SourceOptions,
    /// Whether lookups in it go through the side-input cache.
    pub(crate) caches_lookups: bool,
    /// A stored table's write-ahead log.
    pub(crate) wal: Option<Arc<dyn RemoteLog>>,
    /// The options that were given and only tune Flink.
    ignored: Vec<String>,
    /// Says which environment variable is missing. That stops only what would use the table.
    unset: Option<String>,
}

/// How a source treats the end of what its input holds now.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reading {
    /// It keeps looking for more.
    pub(crate) follows: bool,
    /// The end closes every window.
    pub(crate) closes_windows: bool,
    /// A last line with no line break is a whole record.
    pub(crate) is_final: bool,
    /// Its positions outlast the run.
    pub(crate) is_lasting: bool,
}

impl Connector {
    pub(crate) fn of(table: &TableInfo) -> Result<Self> {
        Self::read(table).map_err(|error| error.about(format_args!("table `{}`", table.label())))
    }

    /// Fails if an option names an environment variable that is not set.
    pub(crate) fn check_variables(&self) -> Result<()> {
        self.unset
            .as_ref()
            .map_or(Ok(()), |why| Err(Error::invalid(format!("table `{}`: {why}", self.source.policy.name))))
    }

    /// Fails if the table would touch a file that it may not.
    pub(crate) fn check_paths(&self, base_dir: &BaseDir) -> Result<()> {
        let check = || {
            let files = self
                .remote()
                .map(|remote| remote.files())
                .into_iter()
                .chain(self.wal.as_ref().map(|wal| wal.files()));
            for files in files.filter(|_| base_dir.is_limited()) {
                files.map_err(Error::invalid)?.iter().try_for_each(|file| base_dir.check(Path::new(file)))?;
            }
            if let Kind::Filesystem(files) = &self.kind { Ok(files.check_path(base_dir)?) } else { Ok(()) }
        };
        check()
            .map_err(|error: Error| Error::invalid(format!("table `{}`: {error}", self.source.policy.name)))
    }

    pub(crate) fn remote(&self) -> Option<&Arc<dyn Remote>> {
        if let Kind::Remote(remote) = &self.kind { Some(remote) } else { None }
    }

    pub(crate) fn warn_of_ignored_options(&self) {
        for name in &self.ignored {
            let why = if name.contains("partition-commit") {
                "is for Flink's partition commits, such as _SUCCESS files, which are not made"
            } else {
                "only tunes Flink"
            };
            tracing::warn!("table `{}`: the option '{name}' {why}, and is ignored", self.source.policy.name);
        }
    }

    /// Whether, as a source, it would read what `sink` writes.
    pub(crate) fn reads_output_of(&self, sink: &Self, base_dir: &BaseDir) -> bool {
        match (&self.kind, &sink.kind) {
            (Kind::Filesystem(source), Kind::Filesystem(sink)) => source.reads_files_of(sink, base_dir),
            (Kind::Remote(source), Kind::Remote(sink)) => {
                sink.topic().is_some_and(|topic| source.reads_topic(topic))
            }
            _ => false,
        }
    }

    /// Why a flow cannot read the table, if it cannot.
    pub(crate) fn unreadable(&self) -> Option<&'static str> {
        match &self.kind {
            Kind::Print(_) | Kind::Blackhole => Some("its connector is a sink"),
            Kind::Remote(remote) => remote.unreadable(),
            _ => None,
        }
    }

    /// Whether its files are declared unsorted, if it has files.
    pub(crate) fn has_unsorted_files(&self) -> Option<bool> {
        matches!(self.kind, Kind::Filesystem(_)).then_some(self.source.unsorted)
    }

    /// Whether it is read as a changelog.
    pub(crate) fn is_changelog(&self) -> bool {
        match &self.kind {
            Kind::Filesystem(file) => file.format.format == Format::DebeziumJson,
            Kind::Remote(remote) => remote.is_changelog(),
            _ => false,
        }
    }

    /// Whether it is files whose records are rows, as an index needs.
    pub(crate) fn is_file_table(&self) -> bool {
        matches!(self.kind, Kind::Filesystem(_)) && !self.is_changelog()
    }

    /// Whether lookups in its `table` go to a copy that a flow keeps by key.
    pub(crate) fn is_mirrored(&self, table: &TableInfo) -> bool {
        let key = &table.primary_key;
        self.is_changelog()
            && !key.is_empty()
            && key.iter().all(|&column| table.columns[column].computed.is_none())
    }

    /// Why a flow cannot write the table, if it cannot.
    pub(crate) fn unwritable(&self, updating: bool) -> Option<&'static str> {
        match &self.kind {
            Kind::Datagen(_) => Some("its connector is a source"),
            Kind::Filesystem(file) => {
                file.unwritable().or((updating && !self.is_changelog()).then_some(ONLY_ADDS_ROWS))
            }
            Kind::Remote(remote) => remote.unwritable(updating),
            _ if self.wal.is_some() => Some(
                "it has a 'wal.topic', and after the loss of a disk it would get a flow's rows both from there and from the flow; use a table without one",
            ),
            _ => None,
        }
    }

    /// Whether its input has no end.
    pub(crate) fn is_unbounded(&self) -> bool {
        match &self.kind {
            Kind::Filesystem(file) => file.monitor_interval.is_some(),
            Kind::Datagen(datagen) => datagen.is_unbounded(),
            Kind::Custom(custom) => custom.monitor_interval.is_some(),
            Kind::Remote(remote) => remote.is_unbounded(),
            Kind::Print(_) | Kind::Blackhole | Kind::Table(_) => false,
        }
    }
}
