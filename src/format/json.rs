//! Splits JSON lines into the cells of the wanted columns.
//!
//! Keys match in any case. A number keeps its text, so a long one loses no digit.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Split;
use super::cells::CellsBuilder;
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

fn read_record<'text>(
    line: &'text [u8],
    columns: &[Column],
    wanted: &[usize],
    values: &mut [Option<&'text RawValue>],
    cells: &mut CellsBuilder,
) -> Result<(), String> {
    let not_json = |cause: serde_json::Error| {
        let cause = cause.to_string();
        format!(
            "it is not one JSON object on one line: {}",
            cause.replace(" at line 1 column ", " at character ")
        )
    };
    values.fill(None);
    let line = simdutf8::basic::from_utf8(line).map_err(|_| "it is not UTF-8 (save the file as UTF-8)")?;
    let mut reader = serde_json::Deserializer::from_str(line);
    reader.deserialize_map(Object { columns, values }).and_then(|()| reader.end()).map_err(not_json)?;
    if values.iter().all(Option::is_none) {
        return Err("it has none of the declared columns".to_owned());
    }
    for &index in wanted {
        let text = values[index].map(RawValue::get).filter(|&text| text != "null").unwrap_or_default();
        let quoted = text.starts_with('"');
        if quoted && text.contains('\\') {
            cells.text.extend_from_slice(serde_json::from_str::<String>(text).map_err(not_json)?.as_bytes());
        } else {
            cells.text.extend_from_slice(if quoted {
                &text.as_bytes()[1..text.len() - 1]
            } else {
                text.as_bytes()
            });
        }
        cells.end_cell(quoted);
    }
    Ok(())
}

pub(super) fn split(text: &[u8], columns: &[Column], wanted: &[usize]) -> Split {
    let mut cells = CellsBuilder::with_capacity(text.len());
    let (mut spans, mut faults) = (Vec::new(), BTreeMap::new());
    let mut values = vec![None; columns.len()];
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', text).chain([text.len()]) {
        let line = &text[start..end];
        if !line.trim_ascii().is_empty() {
            let first = cells.len();
            if let Err(fault) = read_record(line, columns, wanted, &mut values, &mut cells) {
                faults.insert(spans.len(), fault);
                cells.blank_from(first, wanted.len());
            }
            spans.push((start as u32, end as u32));
        }
        start = end + 1;
    }
    Split { cells: cells.finish(wanted.len()), spans, faults }
}
