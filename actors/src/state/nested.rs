//! The encoding of byte strings, rows, arrays and maps. Each is made of the encodings of its parts.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, ListArray, MapArray, NullBufferBuilder, StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;

use super::RowCodec;
use super::codec::{Layout, read_marker};
use crate::Result;

/// The types of the parts of a nested type.
pub(super) fn parts(data_type: &DataType) -> Vec<DataType> {
    match data_type {
        DataType::Struct(fields) => fields.iter().map(|field| field.data_type().clone()).collect(),
        DataType::List(element) | DataType::Map(element, _) => vec![element.data_type().clone()],
        _ => Vec::new(),
    }
}

/// The bytes that follow the marker of each value that is not NULL.
pub(super) fn encode(column: &ArrayRef, is_key: bool) -> Result<BinaryArray> {
    let codec = RowCodec::new(&parts(column.data_type()), is_key)?;
    let (elements, offsets): (ArrayRef, _) = match column.data_type() {
        DataType::Struct(_) => {
            let (offsets, bytes, _) = codec.encode(column.as_struct().columns(), column.len())?.into_parts();
            return Ok(BinaryArray::try_new(offsets, bytes, column.nulls().cloned())?);
        }
        DataType::List(_) => {
            (Arc::clone(column.as_list::<i32>().values()), column.as_list::<i32>().offsets())
        }
        DataType::Map(..) => (Arc::new(column.as_map().entries().clone()), column.as_map().offsets()),
        _ => return Ok(column.as_binary::<i32>().iter().map(|bytes| bytes.map(escape)).collect()),
    };
    let (first, count) = (offsets[0] as usize, (offsets[column.len()] - offsets[0]) as usize);
    let elements = codec.encode(&[elements.slice(first, count)], count)?;
    let (mut lists, mut list) = (BinaryBuilder::new(), Vec::new());
    for (row, span) in offsets.windows(2).enumerate() {
        list.clear();
        for element in span[0] as usize..span[1] as usize {
            list.push(1);
            list.extend_from_slice(elements.value(element - first));
        }
        list.push(0);
        lists.append_option(column.is_valid(row).then_some(&list));
    }
    Ok(lists.finish())
}

fn escape(bytes: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(bytes.len() + 2);
    for part in bytes.split_inclusive(|&byte| byte == 0) {
        escaped.extend_from_slice(part);
        escaped.extend(part.ends_with(&[0]).then_some(0xff));
    }
    escaped.extend([0, 0]);
    escaped
}

/// Consumes a byte string, and hands over its pieces.
fn unescape(row: &mut &[u8], mut piece: impl FnMut(&[u8])) -> Option<()> {
    loop {
        let zero = row.iter().position(|&byte| byte == 0)?;
        let goes_on = *row.get(zero + 1)? != 0;
        piece(&row[..zero + usize::from(goes_on)]);
        *row = &row[zero + 2..];
        if !goes_on {
            return Some(());
        }
    }
}

/// Consumes one value with its marker.
fn skip(row: &mut &[u8], data_type: &DataType) -> Option<()> {
    if !read_marker(row)? {
        return Some(());
    }
    let length = match (Layout::of_leaf(data_type), data_type) {
        (Some(Layout::Boolean), _) => 1,
        (Some(Layout::Fixed(width, _)), _) => width,
        (Some(Layout::Text), _) => row.iter().position(|&byte| byte == 0)? + 1,
        (_, DataType::Struct(fields)) => {
            return fields.iter().try_for_each(|field| skip(row, field.data_type()));
        }
        (_, DataType::List(element) | DataType::Map(element, _)) => {
            while read_marker(row)? {
                skip(row, element.data_type())?;
            }
            0
        }
        _ => return unescape(row, |_| {}),
    };
    row.split_off(..length).map(drop)
}

/// Consumes one column of `rows`.
pub(super) fn decode(rows: &mut [&[u8]], data_type: &DataType) -> Option<ArrayRef> {
    let types = parts(data_type);
    let all_null = vec![0; types.len()];
    let mut nulls = NullBufferBuilder::new(rows.len());
    let (mut pieces, mut bytes, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
    for row in rows.iter_mut() {
        let present = read_marker(row)?;
        nulls.append(present);
        let before = pieces.len() + bytes.len();
        let take_parts = |row: &mut &'_ [u8]| {
            let whole = *row;
            types.iter().try_for_each(|part| skip(row, part))?;
            Some(whole.len() - row.len())
        };
        match data_type {
            DataType::Struct(_) if !present => pieces.push(&all_null[..]),
            _ if !present => {}
            DataType::Struct(_) => {
                let whole = *row;
                pieces.push(&whole[..take_parts(row)?]);
            }
            DataType::Binary => unescape(row, |piece| bytes.extend_from_slice(piece))?,
            _ => {
                while read_marker(row)? {
                    let whole = *row;
                    pieces.push(&whole[..take_parts(row)?]);
                }
            }
        }
        lengths.push(pieces.len() + bytes.len() - before);
    }
    let (offsets, nulls) = (OffsetBuffer::from_lengths(lengths), nulls.finish());
    let mut columns = RowCodec::for_values(&types).ok()?.decode(pieces).ok()?;
    Some(match data_type {
        DataType::Struct(fields) => {
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, rows.len()).ok()?)
        }
        DataType::List(element) => {
            Arc::new(ListArray::try_new(Arc::clone(element), offsets, columns.pop()?, nulls).ok()?)
        }
        DataType::Map(entry, sorted) => {
            let entries = columns.pop()?.as_struct().clone();
            Arc::new(MapArray::try_new(Arc::clone(entry), offsets, entries, nulls, *sorted).ok()?)
        }
        _ => Arc::new(BinaryArray::try_new(offsets, bytes.into(), nulls).ok()?),
    })
}
