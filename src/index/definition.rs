//! What `CREATE INDEX` says, checked against its table.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::Layout;
use crate::catalog::{Column, IndexDefinition, Options, TableInfo};
use crate::connector::Connector;
use crate::connector::options::{Reader, parse_size};
use crate::error::{Result, did_you_mean, refuse};

const OPTIONS: [&str; 4] = ["buckets", "path", "refresh-interval", "optimize.file-size-threshold"];
const MAX_BUCKETS: u16 = 4096;

/// An index's checked options.
pub(crate) struct IndexOptions {
    buckets: u16,
    pub(crate) refresh_interval: Option<Duration>,
    /// A quick optimize merges the files that are smaller.
    pub(crate) small_file_bytes: u64,
}

impl IndexOptions {
    pub(crate) fn read(options: &Options) -> Result<Self> {
        if let Some(name) = options.keys().find(|name| !OPTIONS.contains(&name.as_str())) {
            refuse!(
                "an index has no option '{name}', only {}{}",
                OPTIONS.join(", "),
                did_you_mean(name, OPTIONS)
            );
        }
        let options = Reader(options);
        let buckets = options.parsed("buckets", |value| {
            let buckets = value.trim().parse().ok().filter(|buckets| (1..=MAX_BUCKETS).contains(buckets));
            buckets.ok_or_else(|| format!("expected a number from 1 to {MAX_BUCKETS}"))
        })?;
        options.parsed("path", |path| crate::storage::objects::parse(path.as_ref()).map(drop))?;
        let interval = options.duration("refresh-interval")?;
        Ok(Self {
            buckets: buckets.unwrap_or(64),
            refresh_interval: interval.map(|interval| interval.max(Duration::from_millis(10))),
            small_file_bytes: options
                .parsed("optimize.file-size-threshold", parse_size)?
                .unwrap_or(256 << 20),
        })
    }
}

/// A hash of all that decides which rows a table's files give. Logs hold it.
pub(super) fn reading(table: &TableInfo) -> u64 {
    let decodes = |name: &str| {
        ["connector", "path", "format", "timestamp-format", "encoding"].contains(&name)
            || ["csv.", "json.", "parquet."].iter().any(|start| name.starts_with(start))
    };
    let columns = table
        .physical_columns()
        .into_iter()
        .map(|column| serde_json::json!([column.folded_name(), column.sql_type, column.nullable]));
    let options = table.options.iter().filter(|(name, _)| decodes(name));
    xxh3_64(serde_json::json!([Vec::from_iter(columns), Vec::from_iter(options)]).to_string().as_bytes())
}

impl IndexDefinition {
    /// Checks an index of the `indexed` and `included` columns of `table`.
    pub(crate) fn new(
        table: &TableInfo,
        indexed: &[String],
        included: &[String],
        options: &Options,
    ) -> Result<Self> {
        let folded = |names: &[String]| names.iter().map(|name| name.to_lowercase()).collect();
        let buckets = IndexOptions::read(options)?.buckets;
        let definition =
            Self { table_id: table.id, indexed: folded(indexed), included: folded(included), buckets };
        definition.layout(table)?;
        Ok(definition)
    }

    /// The places of its columns among the physical ones of `table`, and how their rows are kept.
    pub(super) fn layout(&self, table: &TableInfo) -> Result<(Vec<usize>, Layout)> {
        let label = table.label();
        if table.kind == crate::catalog::TableKind::View || !Connector::of(table)?.is_file_table() {
            refuse!(
                "`{label}` is not a 'filesystem' table of Parquet, CSV or JSON files, and only those have indexes; \
                 a stored table or a materialized view is looked up by its primary key"
            );
        }
        let (physical, mut places) = (table.physical_columns(), Vec::new());
        for name in self.indexed.iter().chain(&self.included) {
            let is_named = |column: &Column| column.folded_name() == *name;
            match physical.iter().position(is_named) {
                Some(place) if places.contains(&place) => {
                    refuse!("the index names `{name}` twice; name it once")
                }
                Some(place)
                    if places.len() < self.indexed.len() && physical[place].sql_type.arrow().is_nested() =>
                {
                    refuse!("`{name}` is {}, which has no order; put it in INCLUDE", physical[place].sql_type)
                }
                Some(place) => places.push(place),
                None if table.columns.iter().any(is_named) => {
                    refuse!("`{name}` is computed; index the columns that it is computed from")
                }
                None => refuse!(
                    "table `{label}` has no column `{name}`{}",
                    did_you_mean(name, physical.iter().map(|column| &column.name))
                ),
            }
        }
        let columns =
            places.iter().map(|&place| (physical[place].name.clone(), physical[place].sql_type.arrow()));
        let layout = Layout::new(columns.collect(), self.indexed.len(), self.buckets)?;
        Ok((places, layout))
    }
}
