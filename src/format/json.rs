//! Splits JSON lines into the cells of the wanted columns.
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
use super::{Decoder, Format, Split, debezium};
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
        f.write_str("one JSON object on each line")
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
            "it is not one JSON object on one line: {}",
            cause.to_string().replace(" at line 1 column ", " at character ")
        )
    };
    read_object(text, &decoder.columns, values).map_err(not_json)?;
    if values.iter().all(Option::is_none) {
        return Err("it has none of the declared columns".to_owned());
    }
    decoder.wanted.iter().try_for_each(|&index| add_cell(values[index], cells)).map_err(not_json)
}

pub(super) fn split(text: &[u8], decoder: &Decoder) -> Split {
    let mut cells = CellsBuilder::with_capacity(text.len());
    let (mut spans, mut faults, mut kinds) = (Vec::new(), BTreeMap::new(), Vec::new());
    let mut values = vec![None; decoder.columns.len()];
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', text).chain([text.len()]) {
        let line = &text[start..end];
        if !line.trim_ascii().is_empty() {
            let first = cells.len();
            let mut read = || {
                let line = simdutf8::basic::from_utf8(line)
                    .map_err(|_| "it is not UTF-8 (save the file as UTF-8)")?;
                if decoder.options.format != Format::DebeziumJson {
                    return read_record(line, decoder, &mut values, &mut cells)
                        .map(|()| kinds.push(ChangeKind::Insert));
                }
                let changes = debezium::changes(line, !decoder.key.is_empty())?;
                changes.iter().try_for_each(|(_, row)| read_record(row, decoder, &mut values, &mut cells))?;
                kinds.extend(changes.iter().map(|(kind, _)| kind));
                Ok(())
            };
            if let Err(fault) = read() {
                faults.insert(spans.len(), fault);
                kinds.push(ChangeKind::Insert);
                cells.blank_from(first, decoder.wanted.len());
            }
            spans.resize(kinds.len(), (start as u32, end as u32));
        }
        start = end + 1;
    }
    Split { cells: cells.finish(decoder.wanted.len()), spans, faults, kinds }
}
