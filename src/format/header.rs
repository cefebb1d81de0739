//! Looks at the start of a file: how JSON is framed, and the delimiter and the header of CSV.
//!
//! A header is a row that holds every declared column's name, ignoring case, spaces and punctuation.
//! Rows above it are titles. Without one, columns go by position.

use serde::{Deserialize, Serialize};

use super::cells::{CellsBuilder, ColumnReader};
use super::decoder::Split;
use super::document::{self, Framing};
use super::number::parse_float;
use super::{Format, FormatOptions, csv};
use crate::catalog::Column;

/// How many rows from the top a header may be.
pub(super) const MAX_HEADER_ROW: usize = 20;
/// How many are searched for a decimal comma.
const COMMA_ROWS: usize = 500;
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];

/// Where a file's records hold the declared columns. It is stored with the file's position.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(super) delimiter: u8,
    /// The fields of a record.
    pub(super) width: usize,
    /// Each declared column's field.
    pub(super) fields: Vec<usize>,
    has_header: bool,
    /// Whether an empty line is a row, with NULL in its one column.
    has_empty_lines: bool,
    #[serde(default)]
    pub(super) framing: Framing,
    /// Whether its first rows have such, so that `1.200` may be twelve hundred.
    #[serde(default)]
    pub(super) has_decimal_commas: bool,
}

/// The start of a file.
#[derive(Clone, Copy)]
pub(crate) struct Sample<'a> {
    pub(crate) text: &'a [u8],
    /// Whether no more will follow.
    pub(crate) is_whole: bool,
    /// Whether a sink wrote it, so that every line is a row.
    pub(crate) is_sink_file: bool,
}

impl Layout {
    /// `width` columns in their declared order.
    pub(crate) fn by_position(delimiter: u8, width: usize) -> Self {
        Self {
            delimiter,
            width,
            fields: (0..width).collect(),
            has_header: false,
            has_empty_lines: false,
            framing: Framing::Lines,
            has_decimal_commas: false,
        }
    }

    /// Whether a line break ends each record.
    pub(crate) fn is_lines(&self) -> bool {
        self.framing == Framing::Lines
    }

    /// Whether a line of `fields` empty fields is a row of NULLs. Under a header it is a spreadsheet's blank row.
    pub(super) fn keeps_empty_row(&self, fields: usize) -> bool {
        !self.has_header && fields == self.width && (fields > 1 || self.has_empty_lines)
    }

    pub(super) fn wrong_width(&self, found: usize) -> String {
        let (width, fields) = (self.width, if found == 1 { "field" } else { "fields" });
        match self.has_header {
            true => format!("it has {found} {fields}, and the header has {width}"),
            false => format!(
                "it has {found} {fields}, and the table has {width} columns (the file has no header that names them all)"
            ),
        }
    }
}

/// The start of a file without its byte order mark, unless it is no text that can be read.
pub(super) fn readable(sample: &[u8]) -> Result<&[u8], String> {
    let why = match sample {
        [0, ..] | [_, 0, ..] | [0xff, 0xfe, 0, 0, ..] => "is not text, or is UTF-32; save it as UTF-8",
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            "is a spreadsheet or a zip archive; export it as CSV, unpack it, or leave it out with a glob in 'path'"
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..]
        | [4, 0x22, 0x4d, 0x18, ..] => {
            "is compressed, and not with gzip or zstd; unpack it, or leave it out with a glob in 'path'"
        }
        [b'P', b'A', b'R', b'1', 0x15, ..] => "is Parquet; set 'format' = 'parquet'",
        _ if !sample.contains(&b'\n') && sample.trim_ascii_end().contains(&b'\r') => {
            "ends its lines with a bare CR; save it with LF or CRLF"
        }
        _ => return Ok(sample.strip_prefix("\u{feff}".as_bytes()).unwrap_or(sample)),
    };
    Err(format!("the file {why}"))
}

pub(super) fn inspect(
    options: &FormatOptions,
    columns: &[Column],
    sample: Sample<'_>,
) -> Result<Option<(Layout, usize)>, String> {
    let (text, plain) = (readable(sample.text)?, Layout::by_position(b',', 0));
    let found = match options.format {
        Format::Csv => inspect_csv(options, columns, Sample { text, ..sample })?.map(|(layout, start)| {
            let rows = if layout.delimiter == b';' {
                rows(text, b';', sample.is_whole, COMMA_ROWS)
            } else {
                Vec::new()
            };
            let has_comma =
                |cell: &String| cell.contains(',') && parse_float::<f64>(cell.as_bytes(), true).is_some();
            (
                Layout {
                    has_decimal_commas: rows.iter().flat_map(|row| &row.cells).any(has_comma),
                    ..layout
                },
                start,
            )
        }),
        Format::Raw => (sample.is_whole || text.contains(&b'\n')).then_some((plain, 0)),
        _ => document::inspect(text, &options.json_root, sample.is_whole)?
            .map(|(framing, start)| (Layout { framing, ..plain }, start)),
    };
    Ok(found.map(|(layout, start)| (layout, start + sample.text.len() - text.len())))
}

pub(super) fn delimiters(options: &FormatOptions) -> Vec<u8> {
    options.delimiter.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter])
}

pub(super) struct Row {
    pub(super) cells: Vec<String>,
    /// Where the next row starts.
    next: usize,
}

impl Row {
    pub(super) fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// The field that each column's name is in. An exact match beats a loose one.
    fn fields_of(&self, columns: &[Column]) -> Vec<Option<usize>> {
        let loose = |name: &str| {
            name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect::<String>()
        };
        let field = |name: &str| {
            let exact = self
                .cells
                .iter()
                .position(|cell| cell == name)
                .or_else(|| self.cells.iter().position(|cell| cell.eq_ignore_ascii_case(name)));
            exact.or_else(|| {
                self.cells.iter().position(|cell| !loose(cell).is_empty() && loose(cell) == loose(name))
            })
        };
        columns.iter().map(|column| field(&column.name)).collect()
    }
}

/// The first rows that are not blank, up to `most`.
pub(super) fn rows(text: &[u8], delimiter: u8, is_whole: bool, most: usize) -> Vec<Row> {
    let text = if is_whole { text } else { &text[..csv::frame(text, delimiter)] };
    let (mut rows, mut start) = (Vec::new(), 0);
    while start < text.len() && rows.len() < most {
        let mut cells = CellsBuilder::with_capacity(0);
        start = text.len().min(csv::read_record(text, start, delimiter, &mut cells).0 + 1);
        let cells = (0..cells.len()).map(|cell| String::from_utf8_lossy(cells.cell(cell)).trim().to_owned());
        rows.extend(
            Some(Row { cells: cells.collect(), next: start })
                .filter(|row| row.filled() > 0 || text[..start].ends_with(b"\"\n")),
        );
    }
    rows
}

/// Whether `text` has whole records, and each holds the `columns` by position.
fn is_data(text: &[u8], delimiter: u8, options: &FormatOptions, columns: &[Column]) -> bool {
    let Split { cells, spans, mut faults, .. } =
        csv::split_by_copying(text, &Layout::by_position(delimiter, columns.len()));
    for (field, column) in columns.iter().enumerate() {
        ColumnReader {
            cells: &cells,
            field,
            column,
            options,
            decimal_comma: delimiter == b';',
            faults: &mut faults,
        }
        .read();
    }
    !spans.is_empty() && faults.is_empty()
}

fn inspect_csv(
    options: &FormatOptions,
    columns: &[Column],
    Sample { text, is_whole, is_sink_file }: Sample<'_>,
) -> Result<Option<(Layout, usize)>, String> {
    let delimiters = delimiters(options);
    let readings: Vec<_> = delimiters
        .iter()
        .map(|&delimiter| (delimiter, rows(text, delimiter, is_whole, MAX_HEADER_ROW)))
        .collect();
    let by_position = |delimiter| {
        Some((Layout { has_empty_lines: is_sink_file, ..Layout::by_position(delimiter, columns.len()) }, 0))
    };
    if is_sink_file
        && (columns.len() == 1 || readings[0].1.iter().all(|row| row.cells.len() == columns.len()))
    {
        return Ok(by_position(delimiters[0]));
    } else if readings[0].1.is_empty() {
        return Ok(None);
    }
    // The delimiters with which the first `count` rows are data. A single column fits any.
    let data_delimiters = |count: usize| {
        let fits = |(delimiter, rows): &&(u8, Vec<Row>)| {
            columns.len() > 1
                && rows
                    .iter()
                    .take(count)
                    .next_back()
                    .is_some_and(|last| is_data(&text[..last.next], *delimiter, options, columns))
        };
        readings.iter().filter(fits).map(|(delimiter, _)| *delimiter).collect::<Vec<_>>()
    };
    let of_first_row = data_delimiters(1);
    let mut partial_header = None;
    for (delimiter, rows) in &readings {
        for (number, row) in rows.iter().enumerate() {
            // A row that could be data is never skipped as a title.
            if !rows[..number].iter().all(|title| {
                2 * title.filled() <= row.filled() && (title.filled() != columns.len() || columns.len() == 1)
            }) {
                continue;
            }
            let starts_with_other_data = !of_first_row.is_empty() && !of_first_row.contains(delimiter);
            let fields = row.fields_of(columns);
            if let Some(fields) = fields
                .iter()
                .copied()
                .collect::<Option<Vec<_>>>()
                .filter(|_| number == 0 || !starts_with_other_data)
            {
                return Ok(Some((
                    Layout {
                        delimiter: *delimiter,
                        width: row.cells.len(),
                        fields,
                        has_header: true,
                        has_empty_lines: false,
                        framing: Framing::Lines,
                        has_decimal_commas: false,
                    },
                    row.next,
                )));
            }
            let named = fields.iter().flatten().count();
            let is_wordy = row.cells.iter().all(|cell| cell.parse::<f64>().is_err());
            // With only one name right, another must be nearly so, or the row must be no data.
            let is_near = |(column, field): (&Column, &Option<usize>)| {
                let near = |cell: &String| {
                    strsim::normalized_damerau_levenshtein(&cell.to_lowercase(), &column.folded_name()) >= 0.7
                };
                field.is_none() && row.cells.iter().any(near)
            };
            let is_suspect = row.cells.len() > columns.len()
                || (number == 0
                    && row.cells.len() == columns.len()
                    && (of_first_row.is_empty() || columns.iter().zip(&fields).any(is_near)));
            if is_wordy && !starts_with_other_data && (named >= 2 || (named == 1 && is_suspect)) {
                partial_header.get_or_insert((row, fields));
            }
        }
    }
    if let Some((row, fields)) = partial_header {
        let missing: Vec<_> = columns
            .iter()
            .zip(fields)
            .filter(|(_, field)| field.is_none())
            .map(|(column, _)| format!("`{}`", column.name))
            .collect();
        return Err(format!(
            "the header has no column {}; it has {}. Declare the columns by those names",
            missing.join(" or "),
            row.cells.join(", ")
        ));
    }
    match data_delimiters(MAX_HEADER_ROW)[..] {
        [] => {}
        [delimiter] => return Ok(by_position(delimiter)),
        [one, other, ..] => {
            let [one, other] = [one, other].map(char::from);
            return Err(format!(
                "it has no header, and both {one:?} and {other:?} could separate its fields; set 'csv.field-delimiter'"
            ));
        }
    }
    // Of equal counts `max_by_key` keeps the last, and a comma should win.
    let fitting = |rows: &[Row]| {
        if columns.len() == 1 {
            0
        } else {
            rows.iter().filter(|row| row.cells.len() == columns.len()).count()
        }
    };
    let best = readings.iter().rev().max_by_key(|(_, rows)| fitting(rows));
    Ok(best.and_then(|&(delimiter, _)| by_position(delimiter)))
}
