//! The `filesystem` connector.

mod cursor;
mod identity;
mod listing;
mod parquet;
mod partition;
pub(super) mod sink;
mod source;
pub(super) mod whole;

use std::time::Duration;

pub(super) use listing::Location;
pub(crate) use listing::Skips;
use tidegate_actors::runtime::{FragmentId, Graph};

use self::parquet::ParquetInput;
use self::source::FileInput;
use super::options::{Reader, parse_size};
use super::scan::{Scan, ScanSetup};
use crate::catalog::TableInfo;
use crate::error::{Result, did_you_mean, refuse};
use crate::format::{Decoder, Format, FormatOptions, TimeFormat};

pub(super) const OPTIONS: [&str; 12] = [
    "path",
    "format",
    "timestamp-format",
    "csv.field-delimiter",
    "csv.null-literal",
    "json.timestamp-format.standard",
    "debezium-json.timestamp-format.standard",
    "debezium-json.schema-include",
    "source.monitor-interval",
    "sink.existing",
    "sink.rolling-policy.file-size",
    "sink.rolling-policy.rollover-interval",
];

#[derive(Debug, Clone)]
pub(crate) struct FileOptions {
    pub(crate) path: String,
    pub(super) format: FormatOptions,
    pub(super) monitor_interval: Option<Duration>,
    /// Whether a new flow may write to a folder that holds another's files.
    appends: bool,
    /// The place among the physical columns, and the name, of each column that names a folder.
    pub(super) partitions: Vec<(usize, String)>,
    roll_bytes: u64,
    roll_interval: Duration,
}

impl FileOptions {
    /// Adds a fragment that reads the files at `location`.
    pub(super) fn add_source(
        &self,
        graph: &mut Graph,
        location: Location,
        decoder: Decoder,
        setup: ScanSetup,
    ) -> tidegate_actors::Result<FragmentId> {
        let (monitor_interval, is_final, batch_rows) =
            (self.monitor_interval, setup.reading.is_final, graph.environment.batch_rows);
        if self.format.format == Format::Parquet {
            let (footers, is_lasting) = (Default::default(), setup.reading.is_lasting);
            let input = ParquetInput {
                location,
                decoder,
                monitor_interval,
                is_final,
                is_lasting,
                batch_rows,
                footers,
            };
            return Scan::add_to(graph, input, setup, None);
        }
        Scan::add_to(
            graph,
            FileInput::new(location, decoder, monitor_interval, is_final, batch_rows),
            setup,
            None,
        )
    }

    pub(super) fn read(options: &Reader<'_>, table: &TableInfo) -> Result<Self> {
        let physical = table.physical_columns();
        let partition = |&column: &usize| {
            Some((
                physical.iter().position(|own| *own == table.columns[column])?,
                table.columns[column].name.clone(),
            ))
        };
        let partitions = table.partitioned_by.iter().map(partition).collect::<Option<Vec<_>>>();
        let Some(partitions) =
            partitions.filter(|partitions| !partition::without(&physical, partitions).is_empty())
        else {
            refuse!("PARTITIONED BY takes columns that are not computed, and must leave one for the files")
        };
        let Some(path) = options.text("path").filter(|path| !path.is_empty()) else {
            refuse!("it needs a 'path': a file, a folder or a glob")
        };
        let path = path.strip_prefix("file://").unwrap_or(path);
        if path.contains("://") {
            refuse!("'path' = '{path}': only local files are supported");
        }
        let format = options.parsed("format", |format| match format {
            "csv" => Ok(Format::Csv),
            "json" => Ok(Format::Json),
            "parquet" => Ok(Format::Parquet),
            "debezium-json" => Ok(Format::DebeziumJson),
            _ => Err(format!(
                "the formats are 'csv', 'json', 'parquet' and 'debezium-json'{}",
                did_you_mean(format, ["csv", "json", "parquet", "debezium-json"])
            )),
        });
        let Some(format) = format? else { refuse!("it needs a 'format': 'csv', 'json' or 'parquet'") };
        let delimiter = options.parsed("csv.field-delimiter", |delimiter| match delimiter.as_bytes() {
            b"\\t" => Ok(b'\t'),
            &[byte] if !matches!(byte, b'"' | b'\n' | b'\r') => Ok(byte),
            _ => Err("expected one ASCII character other than a quote or a line break".to_owned()),
        })?;
        // Both of Flink's spellings are always read.
        options.is("json.timestamp-format.standard", "ISO-8601", "SQL")?;
        options.is("debezium-json.timestamp-format.standard", "ISO-8601", "SQL")?;
        options.is("debezium-json.schema-include", "true", "false")?;
        let format = FormatOptions {
            format,
            delimiter,
            null_literal: options
                .text("csv.null-literal")
                .filter(|_| format == Format::Csv)
                .map(str::to_owned),
            time_format: options
                .parsed("timestamp-format", TimeFormat::parse)?
                .unwrap_or(TimeFormat::YearFirst),
        };
        Ok(Self {
            path: path.to_owned(),
            format,
            partitions,
            monitor_interval: options
                .duration("source.monitor-interval")?
                .map(|interval| interval.max(Duration::from_millis(1))),
            appends: options.is("sink.existing", "append", "refuse")?,
            roll_bytes: options.parsed("sink.rolling-policy.file-size", parse_size)?.unwrap_or(128 << 20),
            roll_interval: options
                .duration("sink.rolling-policy.rollover-interval")?
                .unwrap_or(Duration::from_secs(60)),
        })
    }
}
