//! The `filesystem` connector.

pub(super) mod columns;
mod cursor;
mod identity;
mod infer;
mod listing;
mod parquet;
mod partition;
mod restore;
pub(super) mod sink;
mod source;
mod staged;
mod stdin;
mod text;
pub(super) mod whole;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use ::parquet::basic::Compression;
use encoding_rs::{Encoding, UTF_8};
use listing::Location;
pub(crate) use listing::Skips;
use tidegate_actors::runtime::{FragmentId, Graph};
use xxhash_rust::xxh3::xxh3_64;

use self::parquet::ParquetInput;
use self::source::FileInput;
use super::options::{Reader, parse_size};
use super::scan::{Scan, ScanSetup};
use super::{BaseDir, formats};
use crate::catalog::TableInfo;
use crate::error::{Result, refuse};
use crate::format::{Decoder, Format, FormatOptions, raw};
use crate::storage::{self, objects};

pub(super) const OPTIONS: [&str; 9] = [
    "path",
    "encoding",
    formats::TIMESTAMP_FORMAT,
    "json.root",
    "parquet.compression",
    "source.monitor-interval",
    "sink.existing",
    "sink.rolling-policy.file-size",
    "sink.rolling-policy.rollover-interval",
];

#[derive(Debug, Clone)]
pub(crate) struct FileOptions {
    pub(crate) path: String,
    pub(super) format: FormatOptions,
    /// Unless it is UTF-8.
    encoding: Option<&'static Encoding>,
    compression: Compression,
    pub(super) monitor_interval: Option<Duration>,
    /// Whether a new flow may write to a folder that holds another's files.
    appends: bool,
    /// The place among the physical columns, and the name, of each column that names a folder.
    partitions: Vec<(usize, String)>,
    has_metadata: bool,
    roll_bytes: u64,
    pub(crate) roll_interval: Duration,
}

impl FileOptions {
    fn location(&self, base_dir: &BaseDir) -> Location {
        Location::new(base_dir, &self.path)
    }

    pub(super) fn check_path(&self, base_dir: &BaseDir) -> tidegate_actors::Result<()> {
        // A sink takes the path as it is, where a source sees a glob.
        self.location(base_dir).check().and_then(|()| base_dir.check(self.path.as_ref()))
    }

    /// Whether it would read the files that `sink` writes.
    pub(super) fn reads_files_of(&self, sink: &Self, base_dir: &BaseDir) -> bool {
        self.location(base_dir)
            .would_list(&storage::join(base_dir, &sink.path).join(sink::typical_name(sink)))
    }

    /// Why a flow cannot write it whatever its query, if it cannot.
    pub(super) fn unwritable(&self) -> Option<&'static str> {
        if listing::is_stdin(&self.path) {
            Some("its 'path' is standard input; for standard output, use SELECT or 'connector' = 'print'")
        } else if self.encoding.is_some() || !self.format.json_root.is_empty() || self.has_metadata {
            Some(
                "'encoding', 'json.root' and METADATA columns are only for reading; write to a table without them",
            )
        } else {
            None
        }
    }

    /// Adds a fragment that reads its files, but for those that it `skips`.
    pub(super) fn add_source(
        &self,
        graph: &mut Graph,
        (base_dir, skips): (&BaseDir, Option<Skips>),
        decoder: Decoder,
        setup: ScanSetup,
    ) -> tidegate_actors::Result<FragmentId> {
        // Files whose order matters all go to the first partition of a flow. So do those with a watermark: each partition
        // lists at its own time, and a later file must not make an earlier one late. A compressed copy goes with its original.
        let is_ordered = setup.in_order || setup.is_changelog || setup.time.is_some();
        let number = |name: &str| xxh3_64(cursor::before_compression(name).unwrap_or(name).as_bytes());
        let skips = skips.or(graph.environment.share.map(|share| -> Skips {
            Arc::new(move |name| Ok(!share.takes(if is_ordered { 0 } else { number(name) })))
        }));
        let (location, reading, batch_rows) =
            (self.location(base_dir).skipping(skips), setup.reading, graph.environment.batch_rows);
        if self.format.format == Format::Parquet {
            let input = ParquetInput::new(
                self,
                location,
                decoder,
                (reading.is_final, reading.is_lasting),
                batch_rows,
            );
            return Scan::add_to(graph, input, setup, None);
        }
        Scan::add_to(
            graph,
            FileInput::new(self, location, decoder, reading.is_final, batch_rows),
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
        let Some(partitions) = partitions else {
            refuse!("PARTITIONED BY takes columns that are not computed")
        };
        let mut held = partition::without(&physical, &partitions);
        held.retain(|column| column.metadata.is_none());
        // With no columns at all, they are about to be inferred.
        if held.is_empty() && !physical.is_empty() {
            refuse!("PARTITIONED BY and METADATA must leave a column for the files")
        }
        let Some(path) = options.text("path").filter(|path| !path.is_empty()) else {
            refuse!("it needs a 'path': a file, a folder or a glob")
        };
        let path = path.strip_prefix("file://").unwrap_or(path);
        let shown = || super::secrets::shown("path", path);
        if !storage::is_remote(path) && path.contains("://") {
            refuse!("'path' = '{}': only local files and s3:// are supported", shown());
        } else if storage::is_remote(path)
            && !super::secrets::has_variable(path)
            && let Err(why) = objects::parse(path.as_ref())
        {
            refuse!("'path' = '{}': {why}", shown());
        }
        let Some(format) = formats::read(options, "", |_| true)? else {
            refuse!("it needs a 'format': 'csv', 'json', 'parquet', 'debezium-json' or 'raw'")
        };
        match format.format {
            Format::Raw if let Some(why) = raw::misfit(&held, true).filter(|_| !held.is_empty()) => {
                refuse!("{why}")
            }
            Format::Parquet if listing::is_stdin(path) => {
                refuse!("Parquet is read from its end, so it cannot be piped; name its file")
            }
            _ => {}
        }
        let encoding = options.parsed("encoding", |label| {
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
                "expected the name of an encoding, such as 'windows-1252' or 'shift_jis'".to_owned()
            })
        });
        Ok(Self {
            path: path.to_owned(),
            format,
            encoding: encoding?.filter(|&encoding| encoding != UTF_8),
            compression: options
                .parsed("parquet.compression", staged::parse_compression)?
                .unwrap_or(Compression::SNAPPY),
            partitions,
            has_metadata: physical.iter().any(|column| column.metadata.is_some()),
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
