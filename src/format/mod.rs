//! File formats: finding where records end, decoding blocks of them into columns, and writing them.
//!
//! CSV and JSON are each split into [`cells::Cells`], and share the parsers that make columns of those.

mod cells;
mod csv;
mod debezium;
mod header;
mod json;
mod nested;
mod number;
mod parquet;
mod pattern;
mod time;
mod value;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use self::parquet::Footer;
use arrow::array::BooleanArray;
use arrow::buffer::Buffer;
pub(crate) use header::{Layout, Sample};
pub(crate) use number::parse_decimal;
pub(crate) use pattern::Pattern;
use tidegate_actors::message::{ChangeKind, Chunk, Origin, Provenance, SourcePolicy};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, Result};
pub(crate) use time::{TimeFormat, parse_event_time};
pub(crate) use value::ColumnText;
pub(crate) use write::{RowWriter, Style};

use crate::catalog::Column;

/// How records are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Csv,
    Json,
    DebeziumJson,
    Parquet,
}

/// A table's options for its format.
#[derive(Debug, Clone)]
pub(crate) struct FormatOptions {
    pub(crate) format: Format,
    /// Found in each file if it is not given.
    pub(crate) delimiter: Option<u8>,
    pub(crate) null_literal: Option<String>,
    pub(crate) time_format: TimeFormat,
}

impl FormatOptions {
    pub(crate) fn plain(format: Format) -> Self {
        Self { format, delimiter: None, null_literal: None, time_format: TimeFormat::YearFirst }
    }
}

/// Whole records, and where they came from.
#[derive(Debug)]
pub(crate) struct TextBlock {
    pub(crate) text: Buffer,
    pub(crate) layout: Arc<Layout>,
    /// The file, as it is shown.
    pub(crate) name: String,
    /// The number of the first line, from 1.
    pub(crate) first_line: u64,
}

/// A block cut into records.
struct Split {
    cells: cells::Cells,
    /// Each record's start and end in the block.
    spans: Vec<(u32, u32)>,
    /// What is wrong with each record that is malformed. Its cells are empty.
    faults: BTreeMap<usize, String>,
    /// Each record's kind; empty if all are inserts.
    kinds: Vec<ChangeKind>,
}

#[derive(Debug)]
struct Records {
    block: TextBlock,
    spans: Vec<(u32, u32)>,
    source: Arc<SourcePolicy>,
}

impl Provenance for Records {
    fn source(&self) -> &SourcePolicy {
        &self.source
    }

    fn position(&self, record: usize) -> String {
        let lines_before = count_lines(&self.block.text[..self.spans[record].0 as usize]);
        format!("{}, line {}", self.block.name, self.block.first_line + lines_before)
    }

    fn raw(&self, record: usize) -> String {
        let (start, end) = self.spans[record];
        String::from_utf8_lossy(&self.block.text[start as usize..end as usize])
            .trim_end_matches('\r')
            .to_owned()
    }

    fn size_bytes(&self) -> usize {
        self.block.text.len()
    }
}

pub(crate) fn count_lines(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}

/// Decodes one table's records.
pub(crate) struct Decoder {
    pub(crate) options: FormatOptions,
    /// The columns that a record holds.
    pub(crate) columns: Vec<Column>,
    /// Those that the flow uses. The others are not parsed.
    pub(crate) wanted: Vec<usize>,
    /// The columns of the primary key. They are all that a retraction then needs, and databases may fill the others with anything.
    pub(crate) key: Vec<usize>,
    /// Whether a retraction keeps those others that can be read, for the sake of its time.
    pub(crate) is_timed: bool,
    pub(crate) source: Arc<SourcePolicy>,
}

impl Decoder {
    /// The layout of a file that starts with `sample`, and the offset of its first record.
    /// `None` if that takes more of the file.
    pub(crate) fn inspect(&self, name: &str, sample: Sample<'_>) -> Result<Option<(Layout, usize)>> {
        header::inspect(&self.options, &self.columns, sample)
            .map_err(|why| Error::Input(format!("{name}: {why}")))
    }

    /// The length of the whole records that `text` starts with; 0 if not one is whole.
    pub(crate) fn frame(&self, layout: &Layout, text: &[u8]) -> usize {
        match self.options.format {
            Format::Csv => csv::frame(text, layout.delimiter),
            _ => memchr::memrchr(b'\n', text).map_or(0, |end| end + 1),
        }
    }

    /// The wanted columns of a block. Malformed records go to `rejects`.
    pub(crate) fn decode(&self, block: TextBlock, rejects: &mut Rejects) -> Result<Chunk> {
        let is_csv = self.options.format == Format::Csv;
        let Split { cells, spans, mut faults, kinds } =
            if is_csv { csv::split(&block.text, &block.layout) } else { json::split(&block.text, self) };
        let mut columns = Vec::with_capacity(self.wanted.len());
        for (place, &index) in self.wanted.iter().enumerate() {
            let field = if is_csv { block.layout.fields[index] } else { place };
            let mut own = BTreeMap::new();
            let reader = cells::ColumnReader {
                cells: &cells,
                field,
                column: &self.columns[index],
                options: &self.options,
                decimal_comma: block.layout.delimiter == b';',
                faults: &mut own,
            };
            let mut values = reader.read();
            if !self.key.is_empty() && !self.key.contains(&index) && kinds.iter().any(|kind| kind.retracts())
            {
                let is_blank = |record: usize| {
                    kinds[record].retracts() && (!self.is_timed || own.remove(&record).is_some())
                };
                let blank: BooleanArray = (0..kinds.len()).map(is_blank).map(Some).collect();
                own.retain(|&record, _| !kinds[record].retracts());
                values = arrow::compute::nullif(&values, &blank)?;
            }
            own.into_iter().for_each(|(record, fault)| _ = faults.entry(record).or_insert(fault));
            columns.push(values);
        }
        let rows = spans.len();
        let records = Arc::new(Records { block, spans, source: Arc::clone(&self.source) });
        // The halves of an update are one record, which is used whole or not at all.
        let first_half =
            |record: usize| record - usize::from(kinds.get(record) == Some(&ChangeKind::UpdateAfter));
        let faults: BTreeMap<_, _> =
            faults.into_iter().rev().map(|(record, fault)| (first_half(record), fault)).collect();
        for (&record, fault) in &faults {
            rejects.malformed(&*records, record, fault)?;
        }
        let keep = (!faults.is_empty()).then(|| {
            (0..rows).map(|record| Some(!faults.contains_key(&first_half(record)))).collect::<BooleanArray>()
        });
        let chunk = Chunk::new(columns, rows)?
            .with_kinds(kinds)
            .with_origin(Origin { block: records, records: (0..rows as u32).collect::<Vec<_>>().into() });
        match keep {
            Some(keep) => chunk.filter(&keep),
            None => Ok(chunk),
        }
    }
}

#[cfg(test)]
mod tests;
