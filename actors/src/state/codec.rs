//! The encoding of rows, for keys and for values. Comparing the bytes compares the rows.
//!
//! A row is its columns, one after the other. A column is `00` for NULL, or `01` and then:
//!
//! | Type | Bytes |
//! | --- | --- |
//! | Boolean | `00` or `01` |
//! | Unsigned integer | Big-endian |
//! | Signed integer, decimal, date, time, timestamp | Big-endian, with the sign bit flipped |
//! | Float | Big-endian, with the sign bit flipped if it is clear and all bits flipped if it is set |
//! | String | Each UTF-8 byte plus one (UTF-8 has no `ff`), then `00` |
//! | Bytes | Each byte, with `ff` after a `00`, then `00 00` |
//! | Row | Its columns |
//! | Array, map | `01` and then each element, or each row of a key and a value; then `00` |
//!
//! In keys, `-0.0` is written as `0.0` and every NaN as one NaN, so that equal values group together.
//! Encoding and decoding go column by column, so the type is looked at once per batch.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryArray, LargeStringArray, NullBufferBuilder, StringViewArray,
    make_array, new_null_array,
};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{ArrowNativeType, DataType, Float32Type, Float64Type};

use super::nested;
use crate::message::EventTime;
use crate::{Error, Result};

/// The size of an encoded time that is not NULL.
pub const TIME_BYTES: usize = 9;

/// A time as a key column.
pub fn encode_time(time: EventTime) -> [u8; TIME_BYTES] {
    let mut bytes = [1; TIME_BYTES];
    bytes[1..].copy_from_slice(&(time.0 ^ i64::MIN).to_be_bytes());
    bytes
}

/// The time that `key` starts with, unless it is NULL.
pub fn decode_time(key: &[u8]) -> Option<EventTime> {
    let bytes = key.strip_prefix(&[1])?.first_chunk()?;
    Some(EventTime(i64::from_be_bytes(*bytes) ^ i64::MIN))
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Order {
    Unsigned,
    Signed,
    Float,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Null,
    Boolean,
    Fixed(usize, Order),
    Text,
    /// See [`nested`].
    Nested,
}

impl Layout {
    fn of(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        match data_type {
            Binary | Struct(_) | List(_) | Map(..) => {
                nested::parts(data_type).iter().all(RowCodec::supports).then_some(Self::Nested)
            }
            _ => Self::of_leaf(data_type),
        }
    }

    pub(super) fn of_leaf(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        let fixed = |order| data_type.primitive_width().map(|width| Self::Fixed(width, order));
        match data_type {
            Null => Some(Self::Null),
            Boolean => Some(Self::Boolean),
            Utf8 | LargeUtf8 | Utf8View => Some(Self::Text),
            Float32 | Float64 => fixed(Order::Float),
            UInt8 | UInt16 | UInt32 | UInt64 => fixed(Order::Unsigned),
            Int8 | Int16 | Int32 | Int64 | Decimal128(..) | Date32 | Time64(_) | Timestamp(..)
            | Duration(_) => fixed(Order::Signed),
            _ => None,
        }
    }
}

/// The bits of a fixed-width value, whatever they mean.
trait Bits: ArrowNativeType {
    fn write(self, order: Order, out: &mut [u8]);
    fn read(bytes: &[u8], order: Order) -> Option<Self>;
}

macro_rules! bits {
    ($($int:ty),*) => {$(
        impl Bits for $int {
            #[inline]
            fn write(self, order: Order, out: &mut [u8]) {
                let ordered = match order {
                    Order::Unsigned => self,
                    Order::Float if self < 0 => !self,
                    Order::Signed | Order::Float => self ^ Self::MIN,
                };
                out.copy_from_slice(&ordered.to_be_bytes());
            }

            #[inline]
            fn read(bytes: &[u8], order: Order) -> Option<Self> {
                let ordered = Self::from_be_bytes(*bytes.first_chunk()?);
                Some(match order {
                    Order::Unsigned => ordered,
                    Order::Float if ordered >= 0 => !ordered,
                    Order::Signed | Order::Float => ordered ^ Self::MIN,
                })
            }
        }
    )*};
}
bits!(i8, i16, i32, i64, i128);

macro_rules! by_width {
    ($width:expr, $function:ident $arguments:tt) => {
        match $width {
            1 => $function::<i8> $arguments,
            2 => $function::<i16> $arguments,
            4 => $function::<i32> $arguments,
            8 => $function::<i64> $arguments,
            _ => $function::<i128> $arguments,
        }
    };
}

/// Encodes and decodes rows of given column types.
#[derive(Debug, Clone)]
pub struct RowCodec {
    columns: Vec<(DataType, Layout)>,
    is_key: bool,
}

impl RowCodec {
    /// Whether a column of this type can be stored.
    pub fn supports(data_type: &DataType) -> bool {
        Layout::of(data_type).is_some()
    }

    /// A codec that gives back exactly what it was given.
    pub fn for_values(types: &[DataType]) -> Result<Self> {
        Self::new(types, false)
    }

    pub(super) fn new(types: &[DataType], is_key: bool) -> Result<Self> {
        let column = |data_type: &DataType| match Layout::of(data_type) {
            Some(layout) => Ok((data_type.clone(), layout)),
            None => Err(Error::Internal(format!("{data_type} cannot be stored"))),
        };
        Ok(Self { columns: types.iter().map(column).collect::<Result<_>>()?, is_key })
    }

    /// A codec that gives equal values equal bytes.
    pub fn for_keys(types: &[DataType]) -> Result<Self> {
        Self::new(types, true)
    }

    /// The bytes of each of `rows` rows.
    pub fn encode(&self, columns: &[ArrayRef], rows: usize) -> Result<BinaryArray> {
        let columns = self
            .columns
            .iter()
            .zip(columns)
            .map(|((data_type, layout), column)| self.prepare(data_type, *layout, column))
            .collect::<Result<Vec<_>>>()?;
        let mut cursors = vec![columns.len(); rows];
        for (column, layout) in &columns {
            add_lengths(column, *layout, &mut cursors);
        }
        if i32::try_from(cursors.iter().sum::<usize>()).is_err() {
            return Err(Error::Input("one batch of rows is over 2 GiB; lower --batch-rows".to_owned()));
        }
        let offsets = OffsetBuffer::<i32>::from_lengths(cursors.iter().copied());
        cursors.iter_mut().zip(offsets.iter()).for_each(|(cursor, &offset)| *cursor = offset as usize);
        // Zeroed, so a NULL and the end of a string need no write.
        let mut bytes = vec![0; offsets[rows] as usize];
        for (column, layout) in &columns {
            match *layout {
                Layout::Fixed(width, order) => {
                    by_width!(width, write_fixed(&column.to_data(), order, &mut bytes, &mut cursors))
                }
                Layout::Text => write_text(column, &mut bytes, &mut cursors),
                Layout::Nested => write_encoded(column.as_binary(), &mut bytes, &mut cursors),
                Layout::Null | Layout::Boolean => cursors.iter_mut().for_each(|cursor| *cursor += 1),
            }
        }
        Ok(BinaryArray::try_new(offsets, bytes.into(), None)?)
    }

    /// Reduces a column to one of the layouts that are written: NULL, fixed, text, or the bytes of a nested value.
    fn prepare(&self, data_type: &DataType, layout: Layout, column: &ArrayRef) -> Result<(ArrayRef, Layout)> {
        if layout == Layout::Nested {
            return Ok((Arc::new(nested::encode(&cast(column, data_type)?, self.is_key)?), layout));
        } else if layout != Layout::Text && column.data_type() != data_type {
            return Err(Error::Internal(format!(
                "a column of {} is stored as {data_type}",
                column.data_type()
            )));
        }
        let column: ArrayRef = match (layout, data_type) {
            (Layout::Boolean, _) => {
                return Ok((cast(column, &DataType::UInt8)?, Layout::Fixed(1, Order::Unsigned)));
            }
            (Layout::Text, _) => cast(column, &DataType::Utf8View)?,
            // Adding zero turns -0.0 into 0.0.
            (_, DataType::Float32) if self.is_key => {
                Arc::new(column.as_primitive::<Float32Type>().unary::<_, Float32Type>(|v| {
                    if v.is_nan() { f32::from_bits(0x7fc0_0000) } else { v + 0.0 }
                }))
            }
            (_, DataType::Float64) if self.is_key => {
                Arc::new(column.as_primitive::<Float64Type>().unary::<_, Float64Type>(|v| {
                    if v.is_nan() { f64::from_bits(0x7ff8 << 48) } else { v + 0.0 }
                }))
            }
            _ => Arc::clone(column),
        };
        Ok((column, layout))
    }

    /// The columns of encoded rows.
    pub fn decode<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let mut rows: Vec<&[u8]> = rows.into_iter().collect();
        let mut columns = Vec::with_capacity(self.columns.len());
        for (data_type, layout) in &self.columns {
            let column = match *layout {
                Layout::Fixed(width, order) => by_width!(width, read_fixed(&mut rows, order, data_type)),
                Layout::Boolean => read_fixed::<i8>(&mut rows, Order::Unsigned, &DataType::UInt8),
                Layout::Text => read_text(&mut rows),
                Layout::Nested => nested::decode(&mut rows, data_type),
                Layout::Null => rows
                    .iter_mut()
                    .all(|row| read_marker(row) == Some(false))
                    .then(|| new_null_array(data_type, rows.len())),
            };
            let column =
                column.ok_or_else(|| Error::Corrupt(format!("a stored row does not hold a {data_type}")))?;
            columns.push(cast(&column, data_type)?);
        }
        if rows.iter().any(|rest| !rest.is_empty()) {
            return Err(Error::Corrupt("a stored row has more columns than its table".to_owned()));
        }
        Ok(columns)
    }
}

/// Adds each row's size in `column`, beyond its marker.
fn add_lengths(column: &ArrayRef, layout: Layout, lengths: &mut [usize]) {
    match (layout, column.nulls()) {
        (Layout::Fixed(width, _), None) => lengths.iter_mut().for_each(|length| *length += width),
        (Layout::Fixed(width, _), Some(nulls)) => nulls.valid_indices().for_each(|row| lengths[row] += width),
        (Layout::Text, nulls) => {
            for (row, (length, text_length)) in
                lengths.iter_mut().zip(column.as_string_view().lengths()).enumerate()
            {
                if nulls.is_none_or(|nulls| nulls.is_valid(row)) {
                    *length += text_length as usize + 1;
                }
            }
        }
        (Layout::Nested, _) => lengths
            .iter_mut()
            .zip(column.as_binary::<i32>())
            .for_each(|(length, value)| *length += value.map_or(0, <[u8]>::len)),
        (Layout::Null | Layout::Boolean, _) => {}
    }
}

fn write_fixed<T: Bits>(column: &ArrayData, order: Order, bytes: &mut [u8], cursors: &mut [usize]) {
    let nulls = column.nulls();
    for (row, (value, cursor)) in column.buffer::<T>(0).iter().zip(cursors).enumerate() {
        if nulls.is_none_or(|nulls| nulls.is_valid(row)) {
            let out = &mut bytes[*cursor..*cursor + 1 + size_of::<T>()];
            out[0] = 1;
            value.write(order, &mut out[1..]);
            *cursor += size_of::<T>();
        }
        *cursor += 1;
    }
}

fn write_text(column: &ArrayRef, bytes: &mut [u8], cursors: &mut [usize]) {
    for (text, cursor) in column.as_string_view().iter().zip(cursors) {
        if let Some(text) = text {
            bytes[*cursor] = 1;
            let out = &mut bytes[*cursor + 1..*cursor + 1 + text.len()];
            out.iter_mut().zip(text.bytes()).for_each(|(out, byte)| *out = byte.wrapping_add(1));
            *cursor += text.len() + 1;
        }
        *cursor += 1;
    }
}

fn write_encoded(column: &BinaryArray, bytes: &mut [u8], cursors: &mut [usize]) {
    for (value, cursor) in column.iter().zip(cursors) {
        if let Some(value) = value {
            bytes[*cursor] = 1;
            bytes[*cursor + 1..][..value.len()].copy_from_slice(value);
            *cursor += value.len();
        }
        *cursor += 1;
    }
}

/// Consumes a marker, and tells whether a value follows.
pub(super) fn read_marker(row: &mut &[u8]) -> Option<bool> {
    row.split_off_first().filter(|&&marker| marker <= 1).map(|&marker| marker == 1)
}

fn read_fixed<T: Bits>(rows: &mut [&[u8]], order: Order, data_type: &DataType) -> Option<ArrayRef> {
    let mut nulls = NullBufferBuilder::new(rows.len());
    let mut values = Vec::with_capacity(rows.len());
    for row in rows.iter_mut() {
        let present = read_marker(row)?;
        nulls.append(present);
        values.push(if present { T::read(row.split_off(..size_of::<T>())?, order)? } else { T::default() });
    }
    let data = ArrayData::builder(data_type.clone())
        .len(rows.len())
        .nulls(nulls.finish())
        .add_buffer(Buffer::from_vec(values));
    data.build().ok().map(make_array)
}

/// The texts are gathered first, so that one pass restores their bytes and one checks them.
fn read_text(rows: &mut [&[u8]]) -> Option<ArrayRef> {
    let (mut nulls, mut texts) = (NullBufferBuilder::new(rows.len()), Vec::with_capacity(rows.len()));
    for row in rows {
        let present = read_marker(row)?;
        nulls.append(present);
        let length = if present { memchr::memchr(0, row)? } else { 0 };
        texts.push(&row[..length]);
        *row = &row[length + usize::from(present)..];
    }
    let mut bytes = texts.concat();
    bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_sub(1));
    let offsets = OffsetBuffer::from_lengths(texts.iter().map(|text| text.len()));
    let texts = LargeStringArray::try_new(offsets, bytes.into(), nulls.finish()).ok()?;
    Some(Arc::new(StringViewArray::from(&texts)))
}

#[cfg(test)]
#[path = "codec_tests.rs"]
mod tests;
