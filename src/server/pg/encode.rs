//! Values as PostgreSQL sends them, in text and in binary.
//!
//! An array of plain values is an array, and any other nested value is JSON. `arrow-pg` has no maps, and no decimals of over 28 digits.

use std::io::Write;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::NullBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    Time64MicrosecondType, TimeUnit, TimestampMicrosecondType,
};
use arrow::error::Result;
use pgwire::api::Type;

use crate::format::ColumnText;

/// PostgreSQL counts from 2000-01-01.
pub(super) const EPOCH_DAYS: i32 = 10_957;
pub(super) const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;

/// For a plain type: the Arrow type that its values are sent from, and PostgreSQL's types for one and for an array of them.
fn plain(data_type: &DataType) -> Option<(DataType, Type, Type)> {
    use DataType::*;
    Some(match data_type {
        Boolean => (Boolean, Type::BOOL, Type::BOOL_ARRAY),
        Int8 | Int16 | UInt8 => (Int16, Type::INT2, Type::INT2_ARRAY),
        Int32 | UInt16 => (Int32, Type::INT4, Type::INT4_ARRAY),
        Int64 | UInt32 | UInt64 => (Int64, Type::INT8, Type::INT8_ARRAY),
        Float32 => (Float32, Type::FLOAT4, Type::FLOAT4_ARRAY),
        Float64 => (Float64, Type::FLOAT8, Type::FLOAT8_ARRAY),
        &Decimal128(_, scale) => (Decimal128(38, scale.max(0)), Type::NUMERIC, Type::NUMERIC_ARRAY),
        Date32 | Date64 => (Date32, Type::DATE, Type::DATE_ARRAY),
        Time32(_) | Time64(_) => (Time64(TimeUnit::Microsecond), Type::TIME, Type::TIME_ARRAY),
        Timestamp(_, None) => {
            (Timestamp(TimeUnit::Microsecond, None), Type::TIMESTAMP, Type::TIMESTAMP_ARRAY)
        }
        Timestamp(_, Some(_)) => (
            Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            Type::TIMESTAMPTZ,
            Type::TIMESTAMPTZ_ARRAY,
        ),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => (Binary, Type::BYTEA, Type::BYTEA_ARRAY),
        Utf8 | LargeUtf8 | Utf8View => (Utf8View, Type::TEXT, Type::TEXT_ARRAY),
        Dictionary(_, values) => return plain(values),
        _ => return None,
    })
}

pub(super) fn type_of(data_type: &DataType) -> Type {
    match data_type {
        DataType::List(element) if let Some((_, _, array)) = plain(element.data_type()) => array,
        _ if let Some((_, own, _)) = plain(data_type) => own,
        _ if data_type.is_nested() => Type::JSON,
        _ => Type::TEXT,
    }
}

/// A number with `scale` digits after its point, in groups of four digits.
fn numeric(value: i128, scale: usize, out: &mut Vec<u8>) {
    let fraction = scale.next_multiple_of(4);
    let digits = format!("{:0>scale$}{}", value.unsigned_abs(), "0".repeat(fraction - scale));
    let digits = format!("{digits:0>0$}", digits.len().next_multiple_of(4));
    let group = |four: &[u8]| four.iter().fold(0, |sum, digit| sum * 10 + i16::from(digit - b'0'));
    let mut groups = Vec::from_iter(digits.as_bytes().chunks(4).map(group).skip_while(|&group| group == 0));
    let weight = if groups.is_empty() { 0 } else { groups.len() as i16 - fraction as i16 / 4 - 1 };
    while groups.pop_if(|last| *last == 0).is_some() {}
    let head = [groups.len() as i16, weight, if value < 0 { 0x4000 } else { 0 }, scale as i16];
    out.extend(head.into_iter().chain(groups).flat_map(i16::to_be_bytes));
}

pub(super) struct Column<'a> {
    values: &'a dyn Array,
    nulls: Option<NullBuffer>,
    text: ColumnText<'a>,
    /// For an array of plain values.
    elements: Option<Box<Self>>,
}

impl<'a> Column<'a> {
    /// The values in the type that [`Self::new`] takes.
    pub(super) fn normalize(values: &ArrayRef) -> Result<ArrayRef> {
        let normal = match values.data_type() {
            DataType::List(element) => {
                plain(element.data_type()).map(|(normal, ..)| DataType::new_list(normal, true))
            }
            other => plain(other).map(|(normal, ..)| normal),
        };
        cast_with_options(
            values,
            normal.as_ref().unwrap_or(values.data_type()),
            &CastOptions { safe: false, ..Default::default() },
        )
    }

    pub(super) fn new(values: &'a dyn Array) -> Result<Self> {
        let elements = values
            .as_list_opt::<i32>()
            .map(|list| list.values())
            .filter(|elements| plain(elements.data_type()).is_some());
        let elements = elements.map(|elements| Self::new(elements).map(Box::new)).transpose()?;
        Ok(Self { values, nulls: values.logical_nulls(), text: ColumnText::new(values)?, elements })
    }

    /// Appends a value and returns true, unless it is NULL.
    pub(super) fn write(&self, row: usize, is_binary: bool, out: &mut Vec<u8>) -> Result<bool> {
        match &self.elements {
            _ if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => return Ok(false),
            Some(elements) => {
                let offsets = self.values.as_list::<i32>().offsets();
                elements.write_array(offsets[row] as usize..offsets[row + 1] as usize, is_binary, out)?
            }
            None if is_binary => self.write_binary(row, out)?,
            None => self.write_text(row, out)?,
        }
        Ok(true)
    }

    fn write_array(&self, rows: std::ops::Range<usize>, is_binary: bool, out: &mut Vec<u8>) -> Result<()> {
        if is_binary {
            let has_nulls =
                self.nulls.as_ref().is_some_and(|nulls| rows.clone().any(|row| nulls.is_null(row)));
            let head = [
                u32::from(!rows.is_empty()),
                has_nulls.into(),
                type_of(self.values.data_type()).oid(),
                rows.len() as u32,
                1,
            ];
            out.extend(
                head[..if rows.is_empty() { 3 } else { 5 }].iter().flat_map(|number| number.to_be_bytes()),
            );
        } else {
            out.push(b'{');
        }
        let mut value = Vec::new();
        for (place, row) in rows.enumerate() {
            value.clear();
            let is_valid = self.write(row, is_binary, &mut value)?;
            if is_binary {
                out.extend(if is_valid { value.len() as i32 } else { -1 }.to_be_bytes());
                out.extend(&value);
                continue;
            }
            out.extend((place > 0).then_some(b','));
            let is_bare = |byte: &u8| !byte.is_ascii_whitespace() && !b"{},\"\\\x0b".contains(byte);
            if !is_valid {
                out.extend(b"NULL");
            } else if !value.is_empty() && value.iter().all(is_bare) && !value.eq_ignore_ascii_case(b"null") {
                out.extend(&value);
            } else {
                out.push(b'"');
                value.iter().for_each(|&byte| {
                    out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([byte]))
                });
                out.push(b'"');
            }
        }
        out.extend((!is_binary).then_some(b'}'));
        Ok(())
    }

    fn write_binary(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        let values = self.values;
        match values.data_type() {
            DataType::Boolean => out.push(values.as_boolean().value(row).into()),
            DataType::Int16 => out.extend(values.as_primitive::<Int16Type>().value(row).to_be_bytes()),
            DataType::Int32 => out.extend(values.as_primitive::<Int32Type>().value(row).to_be_bytes()),
            DataType::Int64 => out.extend(values.as_primitive::<Int64Type>().value(row).to_be_bytes()),
            DataType::Float32 => out.extend(values.as_primitive::<Float32Type>().value(row).to_be_bytes()),
            DataType::Float64 => out.extend(values.as_primitive::<Float64Type>().value(row).to_be_bytes()),
            &DataType::Decimal128(_, scale) => {
                numeric(values.as_primitive::<Decimal128Type>().value(row), scale as usize, out)
            }
            DataType::Date32 => out.extend(
                values.as_primitive::<Date32Type>().value(row).saturating_sub(EPOCH_DAYS).to_be_bytes(),
            ),
            DataType::Time64(_) => {
                out.extend(values.as_primitive::<Time64MicrosecondType>().value(row).to_be_bytes())
            }
            DataType::Timestamp(..) => out.extend(
                values
                    .as_primitive::<TimestampMicrosecondType>()
                    .value(row)
                    .saturating_sub(EPOCH_MICROS)
                    .to_be_bytes(),
            ),
            DataType::Binary => out.extend(values.as_binary::<i32>().value(row)),
            _ => self.write_text(row, out)?,
        }
        Ok(())
    }

    fn write_text(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        let mut scratch = String::new();
        match self.values.data_type() {
            DataType::Boolean => out.push(if self.values.as_boolean().value(row) { b't' } else { b'f' }),
            DataType::Utf8View => out.extend(self.values.as_string_view().value(row).as_bytes()),
            DataType::Binary => {
                out.extend(br"\x");
                self.values
                    .as_binary::<i32>()
                    .value(row)
                    .iter()
                    .for_each(|byte| _ = write!(out, "{byte:02x}"));
            }
            data_type => match (data_type, self.text.text(row, &mut scratch)?.unwrap_or_default()) {
                (DataType::Timestamp(..), text) => {
                    out.extend(text.replacen('T', " ", 1).replacen('Z', "+00", 1).as_bytes())
                }
                (_, text) if data_type.is_floating() => {
                    out.extend(text.replacen("inf", "Infinity", 1).as_bytes())
                }
                (_, text) => out.extend(text.as_bytes()),
            },
        }
        Ok(())
    }
}
