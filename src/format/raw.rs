//! The format `raw`: a record is its one column's value. Numbers are big-endian, as in Flink.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, PrimitiveArray, StringViewArray};
use arrow::datatypes::*;

use super::Span;
use crate::catalog::{Column, SqlType};

/// Why `columns` cannot be raw records, if they cannot. Those of a file are lines.
pub(crate) fn misfit(columns: &[Column], is_file: bool) -> Option<&'static str> {
    use SqlType::*;
    match columns.iter().map(|column| &column.sql_type).collect::<Vec<_>>()[..] {
        [String | Bytes] => None,
        _ if is_file => Some("'raw' takes one column, a STRING or BYTES"),
        [SmallInt | Int | BigInt | Float | Double] => None,
        _ => Some("'raw' takes one column: a STRING, BYTES, SMALLINT, INT, BIGINT, FLOAT or DOUBLE"),
    }
}

pub(super) fn read(
    text: &[u8],
    spans: &[Span],
    column: &Column,
    faults: &mut BTreeMap<usize, String>,
) -> ArrayRef {
    let records = spans.iter().map(|&(start, end)| &text[start as usize..end as usize]);
    macro_rules! numbers {
        ($type:ty, $native:ty) => {
            Arc::new(PrimitiveArray::<$type>::from_iter(
                records.map(|bytes| bytes.try_into().ok().map(<$native>::from_be_bytes)),
            ))
        };
    }
    let values: ArrayRef = match column.sql_type {
        SqlType::String => {
            Arc::new(StringViewArray::from_iter(records.map(|bytes| str::from_utf8(bytes).ok())))
        }
        SqlType::SmallInt => numbers!(Int16Type, i16),
        SqlType::Int => numbers!(Int32Type, i32),
        SqlType::BigInt => numbers!(Int64Type, i64),
        SqlType::Float => numbers!(Float32Type, f32),
        SqlType::Double => numbers!(Float64Type, f64),
        _ => Arc::new(BinaryArray::from_iter_values(records)),
    };
    for row in (0..spans.len()).filter(|&row| values.is_null(row)) {
        let (Column { name, sql_type, .. }, bytes) = (column, spans[row].1 - spans[row].0);
        let why = match sql_type {
            SqlType::String => "it is not UTF-8 (declare it as BYTES)".to_owned(),
            _ => format!(
                "{bytes} bytes are not a big-endian {sql_type} (if it is text, declare a STRING and CAST it)"
            ),
        };
        faults.insert(row, format!("column `{name}`: {why}"));
    }
    values
}

/// Appends a value, unless it is NULL.
pub(super) fn write(column: &dyn Array, row: usize, out: &mut Vec<u8>) {
    match column.data_type() {
        _ if column.is_null(row) => {}
        DataType::Utf8View => out.extend_from_slice(column.as_string_view().value(row).as_bytes()),
        DataType::Int16 => out.extend(column.as_primitive::<Int16Type>().value(row).to_be_bytes()),
        DataType::Int32 => out.extend(column.as_primitive::<Int32Type>().value(row).to_be_bytes()),
        DataType::Int64 => out.extend(column.as_primitive::<Int64Type>().value(row).to_be_bytes()),
        DataType::Float32 => out.extend(column.as_primitive::<Float32Type>().value(row).to_be_bytes()),
        DataType::Float64 => out.extend(column.as_primitive::<Float64Type>().value(row).to_be_bytes()),
        _ => out.extend_from_slice(column.as_binary::<i32>().value(row)),
    }
}
