//! Writes rows as text, for sinks and for results. Timestamps are in ISO 8601.

use tidegate_actors::Result;
use tidegate_actors::message::Chunk;

use super::value::{ColumnText, json_string};
use super::{Format, FormatOptions, raw};

/// How a row is written. Each takes one line, unless a CSV string holds a line break.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    /// With this delimiter. NULL is an empty field, and an empty string is `""`.
    Csv(u8),
    /// An object, with explicit nulls.
    Json,
    /// Debezium's envelope. An update is a delete and then a create, as Flink writes it.
    Debezium,
    /// `+I[a, 1]`, as Flink's `print` writes it.
    Print,
    /// The one column's value.
    Raw,
}

/// Writes the first columns of chunks.
#[derive(Debug, Clone)]
pub(crate) struct RowWriter {
    style: Style,
    names: Vec<String>,
    /// What a NULL is in CSV.
    null_literal: String,
    /// Whether CSV and JSON rows start with their change kind, as a column `op`.
    with_kinds: bool,
}

impl RowWriter {
    pub(crate) fn new(style: Style, names: Vec<String>) -> Self {
        Self { style, names, null_literal: String::new(), with_kinds: false }
    }

    /// Writes records of a text format.
    pub(crate) fn of(options: &FormatOptions, names: Vec<String>) -> Self {
        let style = match options.format {
            Format::Csv => Style::Csv(options.delimiter.unwrap_or(b',')),
            Format::Json | Format::Parquet => Style::Json,
            Format::DebeziumJson => Style::Debezium,
            Format::Raw => Style::Raw,
        };
        Self { null_literal: options.null_literal.clone().unwrap_or_default(), ..Self::new(style, names) }
    }

    pub(crate) fn with_kinds(self, with_kinds: bool) -> Self {
        Self { with_kinds, ..self }
    }

    fn csv_field(&self, text: &str, delimiter: u8, out: &mut Vec<u8>) {
        if text.is_empty()
            || text == self.null_literal
            || text.bytes().any(|byte| byte == delimiter || matches!(byte, b'"' | b'\n' | b'\r'))
        {
            out.push(b'"');
            out.extend_from_slice(text.replace('"', "\"\"").as_bytes());
            out.push(b'"');
        } else {
            out.extend_from_slice(text.as_bytes());
        }
    }

    /// The header line of CSV. Other styles have none.
    #[cfg(feature = "cli")]
    pub(crate) fn header(&self, out: &mut Vec<u8>) {
        let Style::Csv(delimiter) = self.style else { return };
        for name in self.with_kinds.then_some("op").into_iter().chain(self.names.iter().map(String::as_str)) {
            self.csv_field(name, delimiter, out);
            out.push(delimiter);
        }
        out.pop();
        out.push(b'\n');
    }

    /// Each row as a string, without its line break.
    pub(crate) fn lines(&self, chunk: &Chunk) -> Result<Vec<String>> {
        let line = |row| {
            let mut text = Vec::new();
            self.write(&chunk.slice(row, 1).with_kinds(vec![chunk.kind(row)]), &mut text)?;
            text.pop();
            Ok(String::from_utf8_lossy(&text).into_owned())
        };
        (0..chunk.len()).map(line).collect()
    }

    pub(crate) fn write(&self, chunk: &Chunk, out: &mut Vec<u8>) -> Result<()> {
        self.write_each(chunk, out, |out| out.push(b'\n'))
    }

    /// Calls `end_row` after each row, in place of its line break.
    pub(crate) fn write_each(
        &self,
        chunk: &Chunk,
        out: &mut Vec<u8>,
        mut end_row: impl FnMut(&mut Vec<u8>),
    ) -> Result<()> {
        let columns = chunk.columns()[..self.names.len()]
            .iter()
            .map(|column| ColumnText::new(column))
            .collect::<Result<Vec<_>, _>>()?;
        let mut text = String::new();
        for row in 0..chunk.len() {
            let kind = chunk.kind(row);
            let (open, separator, close): (&[&str], &[u8], &str) = match &self.style {
                Style::Csv(delimiter) if self.with_kinds => {
                    (&[kind.symbol(), ","], std::slice::from_ref(delimiter), "")
                }
                Style::Csv(delimiter) => (&[], std::slice::from_ref(delimiter), ""),
                Style::Json if self.with_kinds => (&["{\"op\":\"", kind.symbol(), "\","], b",", "}"),
                Style::Json => (&["{"], b",", "}"),
                Style::Debezium if kind.retracts() => {
                    (&["{\"before\":{"], b",", "},\"after\":null,\"op\":\"d\"}")
                }
                Style::Debezium => (&["{\"before\":null,\"after\":{"], b",", "},\"op\":\"c\"}"),
                Style::Print => (&[kind.symbol(), "["], b", ", "]"),
                Style::Raw => (&[], b"", ""),
            };
            open.iter().for_each(|part| out.extend_from_slice(part.as_bytes()));
            for (index, (column, name)) in columns.iter().zip(&self.names).enumerate() {
                if index > 0 {
                    out.extend_from_slice(separator);
                }
                match self.style {
                    Style::Json | Style::Debezium => {
                        json_string(name, out);
                        out.push(b':');
                        column.json(row, &mut text, out)?;
                    }
                    Style::Csv(delimiter) => match column.text(row, &mut text)? {
                        Some(text) => self.csv_field(text, delimiter, out),
                        None => out.extend_from_slice(self.null_literal.as_bytes()),
                    },
                    Style::Raw => raw::write(&chunk.columns()[index], row, out),
                    Style::Print => {
                        out.extend_from_slice(column.text(row, &mut text)?.unwrap_or("null").as_bytes())
                    }
                }
            }
            out.extend_from_slice(close.as_bytes());
            end_row(out);
        }
        Ok(())
    }
}
