//! Finds the records in blocks of text, and makes columns of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::buffer::Buffer;
use tidegate_actors::message::{ChangeKind, Chunk, Origin, Provenance, SourcePolicy};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, Result};

use super::document::Framing;
use super::{Format, FormatOptions, Layout, Sample, Span, cells, csv, document, header, json, raw};
use crate::catalog::Column;

/// Whole records, and where they came from.
#[derive(Debug)]
pub(crate) struct TextBlock {
    pub(crate) text: Buffer,
    pub(crate) layout: Arc<Layout>,
    /// The file, as it is shown.
    pub(crate) name: String,
    /// The number of the first line, from 1.
    pub(crate) first_line: u64,
    /// How many bytes come before it.
    pub(crate) offset: u64,
}

/// A block cut into records.
pub(super) struct Split {
    pub(super) cells: cells::Cells,
    pub(super) spans: Vec<Span>,
    /// What is wrong with each record that is malformed. Its cells are empty.
    pub(super) faults: BTreeMap<usize, String>,
    /// Each record's kind; empty if all are inserts.
    pub(super) kinds: Vec<ChangeKind>,
}

#[derive(Debug)]
struct Records {
    block: TextBlock,
    spans: Vec<Span>,
    source: Arc<SourcePolicy>,
}

impl Provenance for Records {
    fn source(&self) -> &SourcePolicy {
        &self.source
    }

    fn position(&self, record: usize) -> String {
        let (TextBlock { text, layout, name, first_line, offset }, start) =
            (&self.block, self.spans[record].0);
        let line = first_line + count_lines(&text[..start as usize]);
        match layout.framing {
            Framing::Array => format!("{name}, line {line}, byte {}", offset + u64::from(start) + 1),
            Framing::Lines | Framing::Values => format!("{name}, line {line}"),
        }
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

    /// The length of the whole records that `text` starts with; 0 if not one is whole. If it `is_whole`, no more will follow.
    pub(crate) fn frame(&self, layout: &Layout, text: &[u8], is_whole: bool) -> Result<usize, String> {
        Ok(match (layout.framing, self.options.format) {
            (Framing::Lines, _) if is_whole => text.len(),
            (Framing::Lines, Format::Csv) => csv::frame(text, layout.delimiter),
            (Framing::Lines, _) => memchr::memrchr(b'\n', text).map_or(0, |end| end + 1),
            (framing, _) => {
                let mut length = 0;
                match document::records(text, framing, &self.options.json_root, |record| length = record.end)
                {
                    Ok(false) if is_whole && length == 0 => return Err(document::CUT_OFF.to_owned()),
                    Err(why) if length == 0 => return Err(why),
                    _ => length,
                }
            }
        })
    }

    /// Whether `rest`, which holds no whole record, is a proper end for a document.
    pub(crate) fn ends_document(&self, layout: &Layout, rest: &[u8]) -> bool {
        document::records(rest, layout.framing, &self.options.json_root, drop) == Ok(true)
    }

    /// The wanted columns of a block. Malformed records go to `rejects`.
    pub(crate) fn decode(&self, block: TextBlock, rejects: &mut Rejects) -> Result<Chunk> {
        let TextBlock { text, layout, .. } = &block;
        let mut parsed = match (self.options.format, layout.framing) {
            (Format::Csv, _) => self.parse(csv::split(text, layout), layout)?,
            (Format::Raw, _) => self.parse_raw(text, json::all_lines(text).collect()),
            (_, Framing::Lines) => self.parse(json::split(text, json::lines(text), self), layout)?,
            (_, framing) => self.parse(
                json::split(text, json::elements(text, framing, &self.options.json_root), self),
                layout,
            )?,
        };
        let (rows, spans) = (parsed.spans.len(), std::mem::take(&mut parsed.spans));
        let block = Arc::new(Records { block, spans, source: Arc::clone(&self.source) });
        parsed.into_chunk(Origin { block, records: (0..rows as u32).collect::<Vec<_>>().into() }, rejects)
    }

    /// The wanted columns of `messages`, each of which a line break follows in `text`. A row's span lies within its message.
    pub(crate) fn parse_messages(&self, text: &Buffer, messages: Vec<Span>) -> Result<Parsed> {
        let layout = Layout::by_position(self.options.delimiter.unwrap_or(b','), self.columns.len());
        match self.options.format {
            Format::Csv => self.parse(csv::split_messages(text, messages, &layout), &layout),
            Format::Raw => Ok(self.parse_raw(text, messages)),
            _ => self.parse(json::split(text, json::without_arrays(text, messages), self), &layout),
        }
    }

    fn parse_raw(&self, text: &[u8], spans: Vec<Span>) -> Parsed {
        let mut faults = BTreeMap::new();
        let read = |&index: &usize| raw::read(text, &spans, &self.columns[index], &mut faults);
        Parsed { columns: self.wanted.iter().map(read).collect(), spans, faults, kinds: Vec::new() }
    }

    fn parse(&self, Split { cells, spans, mut faults, kinds }: Split, layout: &Layout) -> Result<Parsed> {
        let is_csv = self.options.format == Format::Csv;
        let mut columns = Vec::with_capacity(self.wanted.len());
        for (place, &index) in self.wanted.iter().enumerate() {
            let field = if is_csv { layout.fields[index] } else { place };
            let mut own = BTreeMap::new();
            let mut reader = cells::ColumnReader {
                cells: &cells,
                field,
                column: &self.columns[index],
                options: &self.options,
                decimal_comma: layout.delimiter == b';',
                faults: &mut own,
            };
            if layout.has_decimal_commas {
                reader.refuse_thousands_points();
            }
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
        Ok(Parsed { columns, spans, faults, kinds })
    }
}

/// Rows as columns, with the malformed ones still among them.
pub(crate) struct Parsed {
    pub(crate) columns: Vec<ArrayRef>,
    /// Each row's record.
    pub(crate) spans: Vec<Span>,
    /// By row.
    pub(crate) faults: BTreeMap<usize, String>,
    /// Each row's kind, or none if all are inserts.
    pub(crate) kinds: Vec<ChangeKind>,
}

impl Parsed {
    /// The rows that are well formed. The others go to `rejects`.
    pub(crate) fn into_chunk(self, origin: Origin, rejects: &mut Rejects) -> Result<Chunk> {
        let (Self { columns, faults, kinds, .. }, rows) = (self, origin.records.len());
        // The halves of an update are one record, which is used whole or not at all.
        let first_half =
            |record: usize| record - usize::from(kinds.get(record) == Some(&ChangeKind::UpdateAfter));
        let faults: BTreeMap<_, _> =
            faults.into_iter().rev().map(|(record, fault)| (first_half(record), fault)).collect();
        for (&record, fault) in &faults {
            rejects.malformed(&*origin.block, origin.records.value(record) as usize, fault)?;
        }
        let keep = (!faults.is_empty()).then(|| {
            (0..rows).map(|record| Some(!faults.contains_key(&first_half(record)))).collect::<BooleanArray>()
        });
        let chunk = Chunk::new(columns, rows)?.with_kinds(kinds).with_origin(origin);
        match keep {
            Some(keep) => chunk.filter(&keep),
            None => Ok(chunk),
        }
    }
}

/// `rows` copies of the value that `text` spells for `column`.
pub(crate) fn repeated(text: Option<&str>, column: &Column, rows: usize) -> Result<ArrayRef, String> {
    let (mut cells, mut faults) = (cells::CellsBuilder::with_capacity(0), BTreeMap::new());
    cells.text.extend_from_slice(text.unwrap_or_default().as_bytes());
    cells.end_cell(text.is_some());
    let (cells, options) = (&cells.finish(1), &FormatOptions::plain(Format::Csv));
    let value =
        cells::ColumnReader { cells, field: 0, column, options, decimal_comma: false, faults: &mut faults }
            .read();
    faults.pop_first().map_or(Ok(()), |(_, fault)| Err(fault))?;
    arrow::compute::take(&value, &arrow::array::UInt32Array::from(vec![0; rows]), None)
        .map_err(|cause| cause.to_string())
}
