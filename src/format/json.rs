//! Splits JSON records into the cells of the wanted columns.
//!
//! Keys match in any case. A number keeps its text, so a long one loses no digit.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use tidegate_actors::message::ChangeKind;

use super::cells::CellsBuilder;
use super::decoder::Split;
use super::document::{self, Framing};
use super::{Decoder, Format, NOT_UTF8_HINT, Span, debezium};
use crate::catalog::Column;

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

/// Reads one object into `values`, by declared column.
struct Object<'a, 'text> {
    columns: &'a [Column],
    values: &'a mut [Option<&'text RawValue>],
}

impl<'text> Visitor<'text> for Object<'_, 'text> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'text>>(self, mut map: A) -> Result<(), A::Error> {
        // Keys mostly come in the declared order.
        let mut expected = 0;
        while let Some((Key(key), value)) = map.next_entry::<Key<'_>, &RawValue>()? {
            let matches = |column: &Column| {
                if key.is_ascii() {
                    column.name.eq_ignore_ascii_case(&key)
                } else {
                    column.folded_name() == key.to_lowercase()
                }
            };
            let found = self.columns.get(expected).filter(|column| column.name == key).map(|_| expected);
            if let Some(index) = found.or_else(|| self.columns.iter().position(matches)) {
                if self.values[index].is_none() || self.columns[index].name == key {
                    self.values[index] = Some(value);
                }
                expected = index + 1;
            }
        }
        Ok(())
    }
}

/// Finds each of `columns` in the object `text`.
pub(super) fn read_object<'text>(
    text: &'text str,
    columns: &[Column],
    values: &mut [Option<&'text RawValue>],
) -> serde_json::Result<()> {
    values.fill(None);
    let mut reader = serde_json::Deserializer::from_str(text);
    reader.deserialize_map(Object { columns, values }).and_then(|()| reader.end())
}

/// Adds a value as a cell. A string loses its quotes and escapes, and all else keeps its text.
pub(super) fn add_cell(value: Option<&RawValue>, cells: &mut CellsBuilder) -> serde_json::Result<()> {
    let text = value.map(RawValue::get).filter(|&text| text != "null").unwrap_or_default();
    let quoted = text.starts_with('"');
    if quoted && text.contains('\\') {
        cells.text.extend_from_slice(serde_json::from_str::<String>(text)?.as_bytes());
    } else {
        cells.text.extend_from_slice(if quoted {
            &text.as_bytes()[1..text.len() - 1]
        } else {
            text.as_bytes()
        });
    }
    cells.end_cell(quoted);
    Ok(())
}

fn read_record<'text>(
    text: &'text str,
    decoder: &Decoder,
    values: &mut [Option<&'text RawValue>],
    cells: &mut CellsBuilder,
) -> Result<(), String> {
    let not_json = |cause: serde_json::Error| {
        format!(
            "it is not one JSON object: {}",
            cause.to_string().replace(" at line 1 column ", " at character ")
        )
    };
    read_object(text, &decoder.columns, values).map_err(not_json)?;
    if values.iter().all(Option::is_none) {
        let root = document::likely_root(text.as_bytes(), 3).filter(|_| decoder.options.json_root.is_empty());
        let hint =
            root.map(|root| format!(" (if a file's records are within it, set 'json.root' = '{root}')"));
        return Err(format!("it has none of the declared columns{}", hint.unwrap_or_default()));
    }
    decoder.wanted.iter().try_for_each(|&index| add_cell(values[index], cells)).map_err(not_json)
}

/// Each line, without its line break.
pub(super) fn all_lines(text: &[u8]) -> impl Iterator<Item = Span> {
    let ends = memchr::memchr_iter(b'\n', text).chain((!text.ends_with(b"\n")).then_some(text.len()));
    ends.scan(0, |next, end| {
        let start = std::mem::replace(next, end + 1);
        Some((start as u32, (end - usize::from(text[start..end].ends_with(b"\r"))) as u32))
    })
}

/// The lines that are not blank.
pub(super) fn lines(text: &[u8]) -> Vec<Span> {
    all_lines(text)
        .filter(|&(start, end)| !text[start as usize..end as usize].trim_ascii().is_empty())
        .collect()
}

/// The records of a part of a document.
pub(super) fn elements(text: &[u8], framing: Framing, root: &[String]) -> Vec<Span> {
    let mut spans = Vec::new();
    // Framing has reported what is wrong between records. A last one that is a bare number has no end to be found by.
    drop(document::records(text, framing, root, |record| {
        spans.push((record.start as u32, record.end as u32))
    }));
    let end = spans.last().map_or(0, |&(_, end)| end);
    spans.extend(document::next(text, end as usize).map(|(start, _)| (start as u32, text.len() as u32)));
    spans
}

/// `messages`, with its elements in the place of each that is an array.
pub(super) fn without_arrays(text: &[u8], messages: Vec<Span>) -> Vec<Span> {
    let mut spans = Vec::with_capacity(messages.len());
    for (start, end) in messages {
        let message = &text[start as usize..end as usize];
        let is_array = message.trim_ascii_start().starts_with(b"[");
        match is_array.then(|| serde_json::from_slice::<Vec<&RawValue>>(message)) {
            Some(Ok(elements)) => spans.extend(elements.iter().map(|element| {
                let start = element.get().as_ptr().addr() - text.as_ptr().addr();
                (start as u32, (start + element.get().len()) as u32)
            })),
            _ => spans.push((start, end)),
        }
    }
    spans
}

pub(super) fn split(text: &[u8], records: Vec<Span>, decoder: &Decoder) -> Split {
    let mut cells = CellsBuilder::with_capacity(text.len());
    let (mut spans, mut faults, mut kinds) = (Vec::with_capacity(records.len()), BTreeMap::new(), Vec::new());
    let mut values = vec![None; decoder.columns.len()];
    for (start, end) in records {
        let first = cells.len();
        let mut read = || {
            let record = simdutf8::basic::from_utf8(&text[start as usize..end as usize])
                .map_err(|_| format!("it is not UTF-8 {NOT_UTF8_HINT}"))?;
            if decoder.options.format != Format::DebeziumJson {
                return read_record(record, decoder, &mut values, &mut cells)
                    .map(|()| kinds.push(ChangeKind::Insert));
            }
            let changes = debezium::changes(record, !decoder.key.is_empty())?;
            changes.iter().try_for_each(|(_, row)| read_record(row, decoder, &mut values, &mut cells))?;
            kinds.extend(changes.iter().map(|(kind, _)| kind));
            Ok(())
        };
        if let Err(fault) = read() {
            faults.insert(spans.len(), fault);
            kinds.push(ChangeKind::Insert);
            cells.blank_from(first, decoder.wanted.len());
        }
        spans.resize(kinds.len(), (start, end));
    }
    Split { cells: cells.finish(decoder.wanted.len()), spans, faults, kinds }
}
