//! File formats: finding where records end, decoding blocks of them into columns, and writing them.
//!
//! CSV and JSON are each split into [`cells::Cells`], and share the parsers that make columns of those.

mod cells;
mod csv;
mod debezium;
mod decoder;
mod document;
mod header;
mod infer;
mod json;
mod nested;
mod number;
mod parquet;
mod pattern;
pub(crate) mod raw;
mod reshape;
mod time;
mod value;
mod widen;
mod write;

pub(crate) use self::parquet::Footer;
pub(crate) use debezium::Envelope;
pub(crate) use decoder::{Decoder, Parsed, TextBlock, count_lines, repeated};
pub(crate) use document::parse_root;
pub(crate) use header::{Layout, Sample};
pub(crate) use infer::Inference;
pub(crate) use number::parse_decimal;
pub(crate) use pattern::Pattern;
pub(crate) use reshape::{reshape, reshape_with};
pub(crate) use time::{TimeFormat, parse_event_time};
pub(crate) use value::ColumnText;
pub(crate) use write::{RowWriter, Style};

const NOT_UTF8_HINT: &str = "(save it as UTF-8, or set a file table's 'encoding', such as 'windows-1252')";

/// A record's start and end in a block.
pub(crate) type Span = (u32, u32);

/// How records are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Csv,
    Json,
    DebeziumJson,
    Parquet,
    Raw,
}

/// A table's options for its format.
#[derive(Debug, Clone)]
pub(crate) struct FormatOptions {
    pub(crate) format: Format,
    /// Found in each file if it is not given.
    pub(crate) delimiter: Option<u8>,
    pub(crate) null_literal: Option<String>,
    pub(crate) time_format: TimeFormat,
    /// The keys that lead to the array of a JSON document's records.
    pub(crate) json_root: Vec<String>,
}

impl FormatOptions {
    pub(crate) fn plain(format: Format) -> Self {
        Self {
            format,
            delimiter: None,
            null_literal: None,
            time_format: TimeFormat::YearFirst,
            json_root: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests;
