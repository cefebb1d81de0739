//! The connectors `kafka` and `upsert-kafka`, with Flink's options.

mod admin;
pub(crate) mod cluster;
mod decode;
mod definition;
mod log;
pub(crate) mod properties;
pub(crate) mod queue;
mod sink;
mod source;
mod watch;
pub(crate) mod writer;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::DataType;
use regex::Regex;
use tidegate_actors::message::{Chunk, SourcePolicy};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{FragmentId, Graph};

use self::decode::RecordDecoder;
use self::properties::Properties;
use self::source::KafkaInput;
use super::metadata::key_of;
use super::remote::{Connection, Mark, Remote, Sender};
use super::scan::{Scan, ScanSetup};
use crate::catalog::{Column, SqlType};
use crate::error::Result;
use crate::format::{Format, FormatOptions};

pub(super) use log::KafkaLog;

pub(crate) use self::sink::send_records;

fn headers_type() -> SqlType {
    SqlType::Map(Box::new(SqlType::String), Box::new(SqlType::Bytes))
}

#[derive(Debug)]
enum Topics {
    Named(Vec<String>),
    Matching(Regex),
}

/// Where reading starts or stops.
#[derive(Debug)]
enum Bound {
    Earliest,
    Latest,
    Group,
    /// In milliseconds.
    Time(i64),
    /// By partition.
    Offsets(BTreeMap<i32, i64>),
}

/// A record's key or its value.
#[derive(Debug)]
struct Part {
    format: FormatOptions,
    /// Its columns as it names them, and their places among the table's physical ones.
    columns: Vec<Column>,
    places: Vec<usize>,
}

#[derive(Debug)]
pub(super) struct KafkaTable {
    name: String,
    properties: Properties,
    topics: Topics,
    /// Whether it is `upsert-kafka`.
    upserts: bool,
    /// The physical ones.
    columns: Vec<Column>,
    primary_key: Vec<usize>,
    key: Option<Part>,
    value: Part,
    start: Bound,
    stop: Option<Bound>,
    discovery_interval: Option<Duration>,
    skips_lost: bool,
    is_exact: bool,
    id_prefix: String,
    marks_topic: String,
}

impl Remote for KafkaTable {
    fn unreadable(&self) -> Option<&'static str> {
        None
    }

    fn unwritable(&self, updating: bool) -> Option<&'static str> {
        let is_only_read = |column: &Column| {
            column.is_written() && key_of(column).is_some_and(|key| !["timestamp", "headers"].contains(&key))
        };
        if self.topic().is_none() {
            Some("a sink has one 'topic'")
        } else if self.columns.iter().any(is_only_read) {
            Some(
                "of METADATA, only 'timestamp' and 'headers' can be written; declare the other columns VIRTUAL",
            )
        } else {
            (updating && !self.is_changelog()).then_some(super::ONLY_ADDS_ROWS)
        }
    }

    fn is_changelog(&self) -> bool {
        self.upserts || self.value.format.format == Format::DebeziumJson
    }

    fn is_unbounded(&self) -> bool {
        self.stop.is_none()
    }

    fn files(&self) -> Result<Vec<&str>, String> {
        self.properties.files()
    }

    fn upserts(&self) -> bool {
        self.upserts
    }

    fn topic(&self) -> Option<(&str, &str)> {
        let Topics::Named(names) = &self.topics else { return None };
        (names.len() == 1).then(|| (self.properties.servers(), &names[0][..]))
    }

    /// A retraction must not overtake its row.
    fn only_partition(&self) -> Option<i32> {
        (self.key.is_none() && self.value.format.format == Format::DebeziumJson).then_some(0)
    }

    fn reads_topic(&self, (servers, topic): (&str, &str)) -> bool {
        self.properties.servers() == servers
            && match &self.topics {
                Topics::Named(names) => names.iter().any(|name| name == topic),
                Topics::Matching(pattern) => pattern.is_match(topic),
            }
    }

    fn add_source(
        self: Arc<Self>,
        graph: &mut Graph,
        base_dir: &Path,
        wanted: &[usize],
        policy: &Arc<SourcePolicy>,
        setup: ScanSetup,
    ) -> tidegate_actors::Result<FragmentId> {
        let decoder = RecordDecoder::new(&self, wanted, policy, setup.time.is_some());
        let input = KafkaInput::new(self, base_dir, decoder, &setup, &graph.environment);
        Scan::add_to(graph, input, setup, None)
    }

    fn record_types(&self) -> Vec<DataType> {
        sink::record_types()
    }

    fn encode(&self, changes: Chunk, rejects: &mut Rejects) -> tidegate_actors::Result<Chunk> {
        self.records(changes, rejects)
    }

    fn connect(
        &self,
        base_dir: &Path,
        sender: &Sender,
    ) -> tidegate_actors::Result<(Box<dyn Connection>, Option<Mark>)> {
        let (_, topic) =
            self.topic().ok_or_else(|| tidegate_actors::Error::Input("a sink has one 'topic'".to_owned()))?;
        self.open_sink(topic, base_dir, sender)
    }

    fn is_exact(&self) -> bool {
        self.is_exact
    }

    fn how_to_overrule(&self, _: &Sender) -> String {
        "set 'sink.delivery-guarantee' = 'at-least-once', or name a new 'sink.commits-topic'".to_owned()
    }
}
