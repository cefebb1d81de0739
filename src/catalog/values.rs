//! The catalog's values. They are stored as JSON, so a field's name is part of the format.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use tidegate_actors::state::shared::Keeping;

use super::{SqlType, TableName};

/// `WITH` options or session settings.
pub(crate) type Options = BTreeMap<String, String>;

/// The value of a key that only has to exist.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Marker {}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sequence {
    pub(super) last: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TableId {
    pub(super) table_id: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FlowId {
    pub(super) flow_id: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FlowRoute {
    pub(super) flownode_id: u32,
}

/// A Kafka topic that holds a table's write-ahead log, or a flow's log or shuffle.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct TopicName {
    /// For a table's log, the highest entry that was pruned, if any was. It never decreases.
    pub(crate) pruned_entry_id: Option<i64>,
    /// In a cluster, the flow that it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) flow_id: Option<u32>,
    /// Whether a node has made that flow's topic, so that one which is missing was lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_created: bool,
}

/// A table, or a partition of a flow, that logs to a topic.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct TopicRegion {
    /// A partition's newest.
    #[serde(default, flatten)]
    pub(crate) snapshot: Option<Snapshot>,
}

/// All the state of a flow's partition, in object storage.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The last record of the log that it holds, and its name.
    pub(crate) pruned_entry_id: i64,
    /// How much had been logged by then.
    pub(crate) logged_bytes: u64,
    /// Its size before compression.
    pub(crate) bytes: u64,
}

/// A table on a node, and the numbers of the regions that hold its rows there.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DatanodeTable {
    pub(crate) table_id: u32,
    pub(crate) regions: Vec<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TableKind {
    Connector,
    Stored,
    View,
    MaterializedView,
}

impl TableKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Connector | Self::Stored => "table",
            Self::View => "view",
            Self::MaterializedView => "materialized view",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Column {
    /// As it was written.
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) sql_type: SqlType,
    pub(crate) nullable: bool,
    /// The SQL of a computed column.
    pub(crate) computed: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) metadata: Option<Metadata>,
}

/// What a `METADATA` column holds. That is known of a record, and not in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub(crate) key: String,
    /// Whether it is only read.
    pub(crate) is_virtual: bool,
}

impl Column {
    pub(crate) fn new(name: &str, sql_type: SqlType) -> Self {
        Self { name: name.to_owned(), sql_type, nullable: true, computed: None, metadata: None }
    }

    /// Whether an `INSERT` gives it a value.
    pub(crate) fn is_written(&self) -> bool {
        self.metadata.as_ref().is_none_or(|metadata| !metadata.is_virtual)
    }

    /// The name by which it is found.
    pub(crate) fn folded_name(&self) -> String {
        self.name.to_lowercase()
    }
}

/// A name as SQL takes it, whatever it holds.
pub(crate) fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Its definition in SQL.
impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.computed {
            Some(sql) => write!(f, "{} AS {sql}", quoted(&self.name)),
            None if let Some(Metadata { key, is_virtual }) = &self.metadata => {
                let (key, suffix) = (key.replace('\'', "''"), if *is_virtual { " VIRTUAL" } else { "" });
                write!(f, "{} {} METADATA FROM '{key}'{suffix}", quoted(&self.name), self.sql_type)
            }
            None => write!(
                f,
                "{} {}{}",
                quoted(&self.name),
                self.sql_type,
                if self.nullable { "" } else { " NOT NULL" }
            ),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct WatermarkSpec {
    pub(crate) column: usize,
    pub(crate) delay_ms: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableInfo {
    pub(crate) id: u32,
    /// Counts its changes.
    pub(crate) version: u64,
    pub(crate) name: TableName,
    /// The last part of its name, as it was written.
    pub(crate) spelling: String,
    pub(crate) kind: TableKind,
    pub(crate) columns: Vec<Column>,
    pub(crate) primary_key: Vec<usize>,
    /// The columns whose values name its folders.
    pub(crate) partitioned_by: Vec<usize>,
    pub(crate) watermark: Option<WatermarkSpec>,
    pub(crate) options: Options,
    /// How a stored table or a materialized view holds its rows.
    pub(crate) keeping: Option<Keeping>,
}

impl TableInfo {
    /// The places of its primary key among its physical columns.
    pub(crate) fn physical_key(&self) -> Vec<usize> {
        self.primary_key
            .iter()
            .map(|&key| self.columns[..key].iter().filter(|column| column.computed.is_none()).count())
            .collect()
    }

    /// The Arrow types of its physical columns.
    pub(crate) fn physical_types(&self) -> Vec<arrow::datatypes::DataType> {
        self.physical_columns().iter().map(|column| column.sql_type.arrow()).collect()
    }

    /// The name to show.
    pub(crate) fn label(&self) -> String {
        TableName { table: self.spelling.clone(), ..self.name.clone() }.to_string()
    }

    /// The full name, as SQL takes it.
    pub(crate) fn sql_name(&self) -> String {
        [&self.name.catalog, &self.name.schema, &self.spelling].map(|part| quoted(part)).join(".")
    }

    /// Its `WATERMARK` clause.
    pub(crate) fn watermark_sql(&self) -> Option<String> {
        let WatermarkSpec { column, delay_ms } = self.watermark?;
        let name = quoted(&self.columns[column].name);
        Some(format!("WATERMARK FOR {name} AS {name} - INTERVAL '{}' SECOND", delay_ms as f64 / 1000.0))
    }

    /// The columns that a connector gives or takes: all but the computed ones.
    pub(crate) fn physical_columns(&self) -> Vec<Column> {
        self.columns.iter().filter(|column| column.computed.is_none()).cloned().collect()
    }
}

/// A query's text, and the table that each name in it meant, so that a rename or a `USE` cannot change its meaning.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredQuery {
    pub(crate) sql: String,
    pub(crate) tables: BTreeMap<String, u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ViewInfo {
    /// The source of truth: a view is planned from this text each time it is used.
    pub(crate) query: StoredQuery,
    /// What that query called its columns then, to tell if a `*` in it has come to mean others.
    pub(crate) columns: Vec<String>,
    /// The logical plan at its creation, in DataFusion's text form.
    pub(crate) plan: String,
}

/// One query that feeds a flow's sink.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Insert {
    /// The sink's columns that it fills; empty for all of them in order.
    pub(crate) columns: Vec<String>,
    pub(crate) query: StoredQuery,
}

/// The state of one operator of a flow, or of its sink.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StateSlot {
    /// The number of its first state table.
    pub(crate) number: u32,
    /// As `EXPLAIN` names it.
    pub(crate) operator: String,
    /// What its tables hold, to check that a later plan of the same SQL fits them.
    pub(crate) layout: String,
    /// What it computes, to check that a plan of other SQL does.
    pub(crate) meaning: String,
    /// A hash of the steps around it, which tells apart those of one flow that compute the same.
    pub(crate) branch: u64,
    /// For a scan, what it reads.
    pub(crate) table: Option<u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FlowInfo {
    pub(crate) id: u32,
    /// Counts its changes.
    pub(crate) version: u64,
    pub(crate) catalog: String,
    /// As it was written.
    pub(crate) name: String,
    /// The tables and views that it reads, also through views.
    pub(crate) sources: Vec<u32>,
    pub(crate) sink: u32,
    pub(crate) inserts: Vec<Insert>,
    pub(crate) options: Options,
    /// The node of each partition. In a cluster, 0 is none yet.
    pub(crate) partitions: Vec<u32>,
    /// Its operators' state, inputs first, and then its sink's.
    pub(crate) state: Vec<StateSlot>,
    /// The greatest number that a state table of it has ever had.
    pub(crate) last_state: u32,
    /// Whether something that it reads was replaced since its state was matched with its plan.
    pub(crate) is_stale: bool,
    /// Random, and in the name of each file that it writes.
    pub(crate) token: String,
}

impl FlowInfo {
    /// In a cluster, the owner of a partition's state. The ids after a flow's own are kept for that.
    pub(crate) fn owner_of(&self, partition: u32) -> u32 {
        self.id + 1 + partition
    }

    /// The name to show.
    pub(crate) fn label(&self) -> String {
        if self.catalog == super::DEFAULT_CATALOG {
            self.name.clone()
        } else {
            format!("{}.{}", self.catalog, self.name)
        }
    }
}
