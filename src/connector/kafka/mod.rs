//! The connectors `kafka` and `upsert-kafka`, with Flink's options.

pub(crate) mod cluster;
mod decode;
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
pub(super) use log::KafkaLog;
use regex::Regex;
use tidegate_actors::message::{Chunk, SourcePolicy};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::runtime::{FragmentId, Graph};

use self::decode::RecordDecoder;
use self::properties::Properties;
pub(crate) use self::sink::send_records;
use self::source::KafkaInput;
use super::formats;
use super::metadata::{self, key_of};
use super::options::{self, Reader};
use super::remote::{Connection, Mark, Remote, Sender};
use super::scan::{Scan, ScanSetup};
use crate::catalog::{Column, SqlType, TableInfo};
use crate::error::{Result, did_you_mean, refuse};
use crate::format::{Format, FormatOptions, raw};

const OPTIONS: [&str; 19] = [
    "topic",
    "topic-pattern",
    "properties.*",
    formats::TIMESTAMP_FORMAT,
    "key.fields",
    "key.fields-prefix",
    "value.fields-include",
    "scan.startup.mode",
    "scan.startup.specific-offsets",
    "scan.startup.timestamp-millis",
    "scan.bounded.mode",
    "scan.bounded.specific-offsets",
    "scan.bounded.timestamp-millis",
    "scan.topic-partition-discovery.interval",
    "on-lost-offsets",
    "sink.delivery-guarantee",
    "sink.semantic",
    "sink.transactional-id-prefix",
    "sink.commits-topic",
];

fn headers_type() -> SqlType {
    SqlType::Map(Box::new(SqlType::String), Box::new(SqlType::Bytes))
}

/// The last five are those of `debezium-json`.
fn known_metadata() -> [metadata::Known; 12] {
    use SqlType::*;
    [
        ("topic", String),
        ("partition", Int),
        ("offset", BigInt),
        ("timestamp", TimestampLtz(3)),
        ("timestamp-type", String),
        ("leader-epoch", Int),
        ("headers", headers_type()),
        ("value.ingestion-timestamp", TimestampLtz(3)),
        ("value.source.timestamp", TimestampLtz(3)),
        ("value.source.database", String),
        ("value.source.schema", String),
        ("value.source.table", String),
    ]
}

fn check_topic(name: &str) -> Result<String, String> {
    let is_valid = (1..250).contains(&name.len())
        && name.chars().all(|char| char.is_ascii_alphanumeric() || "._-".contains(char));
    if is_valid || super::secrets::has_variable(name) {
        Ok(name.to_owned())
    } else {
        Err("a topic's name has letters, digits, `.`, `_` and `-`".to_owned())
    }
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

impl Bound {
    /// Reads the options that start with `prefix`.
    fn read(options: &Reader<'_>, prefix: &str) -> Result<Option<Self>> {
        let (millis, offsets) = (format!("{prefix}.timestamp-millis"), format!("{prefix}.specific-offsets"));
        let pair = |pair: &str| {
            let (partition, offset) = pair.split_once(',')?;
            let offset = offset.trim().strip_prefix("offset:")?.parse().ok().filter(|&offset| offset >= 0)?;
            Some((partition.trim().strip_prefix("partition:")?.parse().ok()?, offset))
        };
        let pairs = |text: &str| {
            let pairs = text.split_terminator(';').map(pair).collect::<Option<_>>();
            pairs.ok_or_else(|| {
                "expected a list such as 'partition:0,offset:42;partition:1,offset:300'".to_owned()
            })
        };
        let (mut time, mut listed) = (options.number::<i64>(&millis)?, options.parsed(&offsets, pairs)?);
        let other = if prefix == "scan.startup" { "earliest-offset" } else { "unbounded" };
        let bound = options.parsed(&format!("{prefix}.mode"), |mode| match mode {
            "earliest-offset" | "unbounded" if mode == other => {
                Ok((mode == "earliest-offset").then_some(Self::Earliest))
            }
            "latest-offset" => Ok(Some(Self::Latest)),
            "group-offsets" if options.text("properties.group.id").is_none() => {
                Err("it needs a 'properties.group.id'".to_owned())
            }
            "group-offsets" => Ok(Some(Self::Group)),
            "timestamp" => time
                .take()
                .map(|time| Some(Self::Time(time.max(0))))
                .ok_or_else(|| format!("it needs '{millis}'")),
            "specific-offsets" => listed
                .take()
                .map(|listed| Some(Self::Offsets(listed)))
                .ok_or_else(|| format!("it needs '{offsets}'")),
            _ => Err(format!(
                "expected '{other}', 'latest-offset', 'group-offsets', 'timestamp' or 'specific-offsets'"
            )),
        })?;
        if let Some((unused, mode)) =
            time.map(|_| (millis, "timestamp")).or(listed.map(|_| (offsets, "specific-offsets")))
        {
            refuse!("'{unused}' would have no effect; set '{prefix}.mode' = '{mode}', or remove it");
        }
        Ok(bound.flatten())
    }
}

/// A record's key or its value.
#[derive(Debug)]
struct Part {
    format: FormatOptions,
    /// Its columns as it names them, and their places among the table's physical ones.
    columns: Vec<Column>,
    places: Vec<usize>,
}

impl Part {
    fn new(
        what: &str,
        format: FormatOptions,
        all: &[Column],
        places: Vec<usize>,
        prefix: &str,
    ) -> Result<Self> {
        let column = |&place: &usize| match all[place].name.strip_prefix(prefix) {
            Some(name) => Ok(Column { name: name.to_owned(), ..all[place].clone() }),
            None => refuse!(
                "the key's column `{}` must start with the 'key.fields-prefix'; rename it",
                all[place].name
            ),
        };
        let columns = places.iter().map(column).collect::<Result<Vec<_>>>()?;
        match raw::misfit(&columns, false).filter(|_| format.format == Format::Raw) {
            _ if columns.is_empty() => refuse!("no column is left for a record's {what}; declare one"),
            Some(why) => refuse!("in a record's {what}, {why}"),
            None => Ok(Self { format, columns, places }),
        }
    }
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

/// The key and the value of a table's records.
fn parts(options: &Reader<'_>, table: &TableInfo, upserts: bool) -> Result<(Option<Part>, Part)> {
    let columns = table.physical_columns();
    let is_plain = |format| !matches!(format, Format::Parquet | Format::DebeziumJson);
    let is_for_values = |format| is_plain(format) || (format == Format::DebeziumJson && !upserts);
    let value = match (
        formats::read(options, "", is_for_values)?,
        formats::read(options, "value.", is_for_values)?,
    ) {
        (Some(format), None) | (None, Some(format)) => format,
        _ => refuse!("it needs one of 'format' and 'value.format', such as 'json'"),
    };
    let other = if options.text("format").is_some() { "value." } else { "" };
    if let Some(name) =
        formats::OPTIONS.iter().map(|name| format!("{other}{name}")).find(|name| options.text(name).is_some())
    {
        refuse!(
            "'{name}' would have no effect; with 'value.format' the format's options start with `value.`, and with 'format' they do not"
        );
    }
    let place = |name: &str| {
        let place = columns.iter().position(|column| {
            column.metadata.is_none() && column.folded_name() == name.trim().to_lowercase()
        });
        place.ok_or_else(|| {
            format!(
                "records hold no column `{name}`{}",
                did_you_mean(name, columns.iter().map(|column| &column.name))
            )
        })
    };
    let listed =
        options.parsed("key.fields", |names| names.split(';').map(place).collect::<Result<Vec<_>, _>>())?;
    let is_held =
        |&key: &usize| table.columns[key].computed.is_none() && table.columns[key].metadata.is_none();
    let key = match (formats::read(options, "key.", is_plain)?, listed) {
        (Some(format), None)
            if upserts && !table.primary_key.is_empty() && table.primary_key.iter().all(is_held) =>
        {
            Some((format, table.physical_key()))
        }
        _ if upserts => refuse!(
            "'upsert-kafka' needs a 'key.format' and a PRIMARY KEY of plain columns, and takes no 'key.fields'"
        ),
        (Some(format), Some(places)) => Some((format, places)),
        (None, None) => None,
        _ => refuse!("a record's key needs both 'key.format' and 'key.fields'"),
    };
    let (prefix, leaves_key_out) = (
        options.text("key.fields-prefix").unwrap_or_default(),
        options.is("value.fields-include", "EXCEPT_KEY", "ALL")?,
    );
    if !prefix.is_empty() && !leaves_key_out {
        refuse!("'key.fields-prefix' needs 'value.fields-include' = 'EXCEPT_KEY'");
    }
    let key = key.map(|(format, places)| Part::new("key", format, &columns, places, prefix)).transpose()?;
    let is_left_out =
        |place: &usize| leaves_key_out && key.as_ref().is_some_and(|key| key.places.contains(place));
    let places = (0..columns.len())
        .filter(|place| columns[*place].metadata.is_none() && !is_left_out(place))
        .collect();
    Ok((key, Part::new("value", value, &columns, places, "")?))
}

impl KafkaTable {
    /// Also returns the options that are ignored.
    pub(super) fn read(
        options: &Reader<'_>,
        table: &TableInfo,
        upserts: bool,
    ) -> Result<(Self, Vec<String>)> {
        let of_formats = ["", "key.", "value."]
            .map(|prefix| formats::OPTIONS.map(|name| format!("{prefix}{name}")))
            .concat();
        let names: Vec<_> =
            OPTIONS.into_iter().chain(options::SOURCE).chain(of_formats.iter().map(String::as_str)).collect();
        let mut ignored = options.check_names(&names)?;
        let properties = Properties::read(options, "properties.", &mut ignored)?;
        let named = options.parsed("topic", |names| {
            names.split(';').map(|name| check_topic(name.trim())).collect::<Result<Vec<_>, _>>()
        })?;
        let pattern = options.parsed("topic-pattern", |pattern| {
            Regex::new(&format!("^(?:{pattern})$")).map_err(|_| "expected a regular expression".to_owned())
        })?;
        let topics = match (named, pattern) {
            (Some(mut names), None) => {
                names.sort();
                names.dedup();
                Topics::Named(names)
            }
            (None, Some(pattern)) => Topics::Matching(pattern),
            _ => refuse!("it needs one of 'topic' and 'topic-pattern'"),
        };
        let (key, value) = parts(options, table, upserts)?;
        let is_debezium = value.format.format == Format::DebeziumJson;
        metadata::check(table, &known_metadata()[..if is_debezium { 12 } else { 7 }])?;
        // Only all of a changelog adds up to its table.
        let resumes_group = properties.get("group.id").is_some() && !upserts && !is_debezium;
        let start = Bound::read(options, "scan.startup")?.unwrap_or(if resumes_group {
            Bound::Group
        } else {
            Bound::Earliest
        });
        let stop = Bound::read(options, "scan.bounded")?;
        if stop.is_none() && options.is("scan.order", "unsorted", "sorted")? {
            refuse!(
                "'scan.order' = 'unsorted' moves the watermark at the end, and this table has none; set a 'scan.bounded.mode'"
            );
        }
        options.parsed("properties.auto.offset.reset", |reset| match reset {
            "earliest" | "smallest" | "beginning" | "latest" | "largest" | "end" | "none" | "error" => Ok(()),
            _ => Err("expected 'earliest', 'latest' or 'none'".to_owned()),
        })?;
        let is_exact = |name| {
            options.parsed(name, |guarantee| match guarantee {
                "exactly-once" | "at-least-once" | "none" => Ok(guarantee == "exactly-once"),
                _ => Err("expected 'exactly-once', 'at-least-once' or 'none'".to_owned()),
            })
        };
        let discovery_interval =
            options.duration("scan.topic-partition-discovery.interval")?.unwrap_or(Duration::from_secs(5));
        let table = Self {
            name: table.label(),
            properties,
            topics,
            upserts,
            columns: table.physical_columns(),
            primary_key: table.physical_key(),
            key,
            value,
            start,
            stop,
            discovery_interval: Some(discovery_interval).filter(|interval| !interval.is_zero()),
            skips_lost: options.is("on-lost-offsets", "skip", "fail")?,
            is_exact: is_exact("sink.delivery-guarantee")?.or(is_exact("sink.semantic")?).unwrap_or(true),
            id_prefix: options.text("sink.transactional-id-prefix").unwrap_or("tidegate").to_owned(),
            marks_topic: options
                .parsed("sink.commits-topic", check_topic)?
                .unwrap_or_else(|| "tidegate-commits".to_owned()),
        };
        Ok((table, ignored))
    }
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
