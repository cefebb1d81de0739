//! The options of formats. Kafka has two formats, whose options start with `key.` and `value.`.

use super::options::Reader;
use crate::error::{Result, did_you_mean};
use crate::format::{Format, FormatOptions, TimeFormat, parse_root};

/// It has no prefix.
pub(super) const TIMESTAMP_FORMAT: &str = "timestamp-format";
pub(super) const OPTIONS: [&str; 6] = [
    "format",
    "csv.field-delimiter",
    "csv.null-literal",
    "json.timestamp-format.standard",
    "debezium-json.timestamp-format.standard",
    "debezium-json.schema-include",
];

const NAMES: [(&str, Format); 5] = [
    ("csv", Format::Csv),
    ("json", Format::Json),
    ("debezium-json", Format::DebeziumJson),
    ("parquet", Format::Parquet),
    ("raw", Format::Raw),
];

/// The format whose options start with `prefix`, if there is one. It must be `allowed`.
pub(super) fn read(
    options: &Reader<'_>,
    prefix: &str,
    allowed: impl Fn(Format) -> bool,
) -> Result<Option<FormatOptions>> {
    let name = |name: &str| format!("{prefix}{name}");
    let formats: Vec<_> = NAMES.into_iter().filter(|&(_, format)| allowed(format)).collect();
    let format = options.parsed(&name("format"), |given| {
        let names = Vec::from_iter(formats.iter().map(|(name, _)| *name));
        let unknown = || format!("the formats are '{}'{}", names.join("', '"), did_you_mean(given, &names));
        formats.iter().find(|(name, _)| *name == given).map(|&(_, format)| format).ok_or_else(unknown)
    });
    let Some(format) = format? else { return Ok(None) };
    let delimiter = options.parsed(&name("csv.field-delimiter"), |delimiter| match delimiter.as_bytes() {
        b"\\t" => Ok(b'\t'),
        &[byte] if !matches!(byte, b'"' | b'\n' | b'\r') => Ok(byte),
        _ => Err("expected one ASCII character other than a quote or a line break".to_owned()),
    })?;
    // Both of Flink's spellings are always read.
    options.is(&name("json.timestamp-format.standard"), "ISO-8601", "SQL")?;
    options.is(&name("debezium-json.timestamp-format.standard"), "ISO-8601", "SQL")?;
    options.is(&name("debezium-json.schema-include"), "true", "false")?;
    Ok(Some(FormatOptions {
        format,
        delimiter,
        null_literal: options
            .text(&name("csv.null-literal"))
            .filter(|_| format == Format::Csv)
            .map(str::to_owned),
        time_format: options.parsed(TIMESTAMP_FORMAT, TimeFormat::parse)?.unwrap_or(TimeFormat::YearFirst),
        json_root: options.parsed(&name("json.root"), parse_root)?.unwrap_or_default(),
    }))
}
