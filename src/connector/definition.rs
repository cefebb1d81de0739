//! Reads and checks a table's options.

use std::sync::Arc;
use std::time::Duration;

use tidegate_actors::message::SourcePolicy;

use super::custom::CustomOptions;
use super::datagen::Datagen;
use super::file::FileOptions;
use super::options::Reader;
use super::table::TableOptions;
use super::{Connector, Kind, SourceOptions, custom, file, formats, metadata, options, secrets, table};
use crate::catalog::{TableInfo, TableKind};
use crate::error::{Result, did_you_mean, refuse};

const CONNECTORS: [&str; 7] =
    ["filesystem", "kafka", "upsert-kafka", "jdbc", "datagen", "print", "blackhole"];

impl Connector {
    pub(super) fn read(table: &TableInfo) -> Result<Self> {
        let (expanded, unset) = secrets::expanded(&table.options);
        let options = Reader(&expanded);
        let (kind, mut ignored);
        match options.text("connector").unwrap_or_default() {
            _ if table.kind != TableKind::Connector => {
                let own = if table.kind == TableKind::Stored { &table::STORED_OPTIONS[..] } else { &[] };
                ignored =
                    options.check_names(&[&table::LOG_OPTIONS[..], own].concat()).map_err(
                        |error| match table.kind {
                            TableKind::Stored => error.about("with no 'connector' it is a stored table"),
                            _ => error,
                        },
                    )?;
                kind = Kind::Table(TableOptions::read(&options)?);
            }
            name if let Some(name) = name.strip_prefix(custom::PREFIX) => {
                ignored = options.check_names(&[&options::SOURCE[..], &custom::OPTIONS].concat())?;
                let monitor_interval = options
                    .duration("source.monitor-interval")?
                    .map(|interval| interval.max(Duration::from_millis(1)));
                kind = Kind::Custom(CustomOptions { name: name.to_owned(), monitor_interval });
            }
            "filesystem" => {
                ignored = options
                    .check_names(&[&options::SOURCE[..], &file::OPTIONS, &formats::OPTIONS].concat())?;
                kind = Kind::Filesystem(FileOptions::read(&options, table)?);
            }
            #[cfg(feature = "kafka")]
            name @ ("kafka" | "upsert-kafka") => {
                let (remote, unused) =
                    super::kafka::KafkaTable::read(&options, table, name == "upsert-kafka")?;
                (kind, ignored) = (Kind::Remote(Arc::new(remote)), unused);
            }
            #[cfg(feature = "postgres")]
            "jdbc" => {
                let (remote, unused) = super::postgres::PostgresTable::read(&options, table)?;
                (kind, ignored) = (Kind::Remote(Arc::new(remote)), unused);
            }
            "datagen" => {
                let names = Datagen::option_names(table);
                ignored = options.check_names(
                    &options::SOURCE.into_iter().chain(names.iter().map(String::as_str)).collect::<Vec<_>>(),
                )?;
                kind = Kind::Datagen(Datagen::read(&options, table)?);
            }
            "print" => {
                ignored = options.check_names(&["print-identifier"])?;
                kind = Kind::Print(options.text("print-identifier").map(str::to_owned));
            }
            "blackhole" => (ignored, kind) = (options.check_names(&[])?, Kind::Blackhole),
            name if CONNECTORS.contains(&name) => refuse!(
                "this build has no connector '{name}'; turn on the crate's feature `{}`",
                if name == "jdbc" { "postgres" } else { "kafka" }
            ),
            name => refuse!(
                "there is no connector '{name}', only {}{}",
                CONNECTORS.join(", "),
                did_you_mean(name, CONNECTORS)
            ),
        }
        if !table.partitioned_by.is_empty() && !matches!(kind, Kind::Filesystem(_)) {
            refuse!("only a 'filesystem' table takes PARTITIONED BY; remove it");
        }
        match &kind {
            Kind::Filesystem(_) => metadata::check(table, &file::columns::METADATA)?,
            Kind::Remote(remote) if remote.unreadable().is_none() => {}
            _ => metadata::check(table, &[])?,
        }
        let wal = table::read_wal(&options, table, &mut ignored)?;
        let policy = SourcePolicy {
            name: table.label(),
            reject_errors: options.is("on-error", "reject", "fail")?,
            fail_on_late: options.is("on-late", "fail", "reject")?,
        };
        let source = SourceOptions {
            policy: Arc::new(policy),
            unsorted: options.is("scan.order", "unsorted", "sorted")?,
            max_future: options.duration("watermark.max-future")?.unwrap_or(Duration::from_secs(86_400)),
            idle_timeout: options
                .duration("scan.watermark.idle-timeout")?
                .filter(|timeout| !timeout.is_zero()),
        };
        let caches_lookups =
            options.parsed(options::LOOKUP_CACHE, |value| match &value.to_uppercase()[..] {
                "NONE" => Ok(false),
                "PARTIAL" | "FULL" => Ok(true),
                _ => Err("expected 'NONE' or 'PARTIAL'".to_owned()),
            })?;
        Ok(Self { kind, source, caches_lookups: caches_lookups.unwrap_or(true), wal, ignored, unset })
    }
}
