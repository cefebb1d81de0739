//! The text of a column's values. A `ROW`, an `ARRAY` or a `MAP` is JSON, and bytes are Base64.

use arrow::array::{Array, AsArray, BinaryArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use arrow::error::Result;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const OPTIONS: FormatOptions<'static> = FormatOptions::new().with_display_error(false);

enum Shape<'a> {
    /// With whether JSON takes it without quotes.
    Plain(ArrayFormatter<'a>, bool),
    Bytes(&'a BinaryArray),
    Row(Vec<(&'a str, ColumnText<'a>)>),
    /// Offsets, the keys of a map, and the elements.
    List(&'a [i32], Option<Box<ColumnText<'a>>>, Box<ColumnText<'a>>),
}

pub(crate) struct ColumnText<'a> {
    shape: Shape<'a>,
    nulls: Option<NullBuffer>,
}

pub(super) fn json_string(text: &str, out: &mut Vec<u8>) {
    // A string always serializes, and a vector takes any write.
    drop(serde_json::to_writer(out, text));
}

impl<'a> ColumnText<'a> {
    pub(crate) fn new(column: &'a dyn Array) -> Result<Self> {
        let inner = |column: &'a dyn Array| Self::new(column).map(Box::new);
        let shape = match column.data_type() {
            DataType::Binary => Shape::Bytes(column.as_binary()),
            DataType::Struct(fields) => {
                let fields = fields.iter().zip(column.as_struct().columns());
                Shape::Row(
                    fields
                        .map(|(field, column)| Ok((&field.name()[..], Self::new(column)?)))
                        .collect::<Result<_>>()?,
                )
            }
            DataType::List(_) => {
                Shape::List(column.as_list::<i32>().offsets(), None, inner(column.as_list::<i32>().values())?)
            }
            DataType::Map(..) => Shape::List(
                column.as_map().offsets(),
                Some(inner(column.as_map().keys())?),
                inner(column.as_map().values())?,
            ),
            other => Shape::Plain(
                ArrayFormatter::try_new(column, &OPTIONS)?,
                other.is_numeric() || *other == DataType::Boolean,
            ),
        };
        Ok(Self { shape, nulls: column.logical_nulls() })
    }

    /// A value's text, which is put in `scratch`, unless it is NULL.
    pub(crate) fn text<'s>(&self, row: usize, scratch: &'s mut String) -> Result<Option<&'s str>> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(None);
        }
        scratch.clear();
        match &self.shape {
            Shape::Plain(formatter, _) => formatter.value(row).write(scratch)?,
            Shape::Bytes(values) => BASE64_STANDARD.encode_string(values.value(row), scratch),
            Shape::Row(_) | Shape::List(..) => {
                let mut json = Vec::new();
                self.json(row, scratch, &mut json)?;
                *scratch = String::from_utf8_lossy(&json).into_owned();
            }
        }
        Ok(Some(scratch))
    }

    /// Appends a value as JSON.
    pub(crate) fn json(&self, row: usize, scratch: &mut String, out: &mut Vec<u8>) -> Result<()> {
        let is_valid = self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        match &self.shape {
            Shape::Row(fields) if is_valid => {
                out.push(b'{');
                for (place, (name, field)) in fields.iter().enumerate() {
                    out.extend((place > 0).then_some(b','));
                    json_string(name, out);
                    out.push(b':');
                    field.json(row, scratch, out)?;
                }
                out.push(b'}');
            }
            Shape::List(offsets, keys, elements) if is_valid => {
                out.push(if keys.is_some() { b'{' } else { b'[' });
                for (place, element) in (offsets[row] as usize..offsets[row + 1] as usize).enumerate() {
                    out.extend((place > 0).then_some(b','));
                    if let Some(keys) = keys {
                        json_string(keys.text(element, scratch)?.unwrap_or_default(), out);
                        out.push(b':');
                    }
                    elements.json(element, scratch, out)?;
                }
                out.push(if keys.is_some() { b'}' } else { b']' });
            }
            shape => match self.text(row, scratch)? {
                None => out.extend_from_slice(b"null"),
                // JSON has no number for these.
                Some(text)
                    if matches!(shape, Shape::Plain(_, true)) && !matches!(text, "NaN" | "inf" | "-inf") =>
                {
                    out.extend_from_slice(text.as_bytes())
                }
                Some(text) => json_string(text, out),
            },
        }
        Ok(())
    }
}
