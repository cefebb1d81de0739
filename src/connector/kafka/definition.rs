//! Reads and checks a Kafka table's options.

use std::time::Duration;

use regex::Regex;

use super::properties::Properties;
use super::{Bound, KafkaTable, Part, Topics, headers_type};
use crate::catalog::{Column, SqlType, TableInfo};
use crate::connector::options::{self, Reader};
use crate::connector::{formats, metadata, secrets};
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

pub(super) fn check_topic(name: &str) -> Result<String, String> {
    let is_valid = (1..250).contains(&name.len())
        && name.chars().all(|char| char.is_ascii_alphanumeric() || "._-".contains(char));
    if is_valid || secrets::has_variable(name) {
        Ok(name.to_owned())
    } else {
        Err("a topic's name has letters, digits, `.`, `_` and `-`".to_owned())
    }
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
    pub(in crate::connector) fn read(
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
