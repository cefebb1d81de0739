//! `ROW`, `ARRAY` and `MAP` cells, whose text is JSON. Their parts become cells again, and so are read as columns are.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, MapArray, NullBufferBuilder, StructArray, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use serde_json::value::RawValue;

use super::cells::{CellsBuilder, ColumnReader};
use super::json::{add_cell, read_object};
use crate::catalog::{Column, SqlType};

/// Adds the parts of one value, and returns how many records they make.
fn split(
    text: &str,
    sql_type: &SqlType,
    parts: &[Column],
    cells: &mut CellsBuilder,
) -> serde_json::Result<usize> {
    match sql_type {
        SqlType::Array(_) => {
            let elements: Vec<&RawValue> = serde_json::from_str(text)?;
            elements.iter().try_for_each(|element| add_cell(Some(element), cells)).map(|()| elements.len())
        }
        SqlType::Map(..) => {
            let entries: BTreeMap<Cow<'_, str>, &RawValue> = serde_json::from_str(text)?;
            for (key, value) in &entries {
                cells.text.extend_from_slice(key.as_bytes());
                cells.end_cell(true);
                add_cell(Some(value), cells)?;
            }
            Ok(entries.len())
        }
        _ => {
            let mut values = vec![None; parts.len()];
            read_object(text, parts, &mut values)?;
            values.into_iter().try_for_each(|value| add_cell(value, cells)).map(|()| 1)
        }
    }
}

impl ColumnReader<'_> {
    pub(super) fn nested(&mut self) -> ArrayRef {
        let sql_type = &self.column.sql_type;
        let parts = match sql_type {
            SqlType::Row(fields) => {
                fields.iter().map(|(name, sql_type)| Column::new(name, sql_type.clone())).collect()
            }
            SqlType::Map(key, value) => vec![
                Column { nullable: false, ..Column::new("key", (**key).clone()) },
                Column::new("value", (**value).clone()),
            ],
            SqlType::Array(element) => vec![Column::new("element", (**element).clone())],
            _ => Vec::new(),
        };
        let (mut cells, mut nulls, mut lengths) =
            (CellsBuilder::with_capacity(0), NullBufferBuilder::new(0), Vec::new());
        for (row, (_, cell)) in self.cells.column(self.field).enumerate() {
            let (first, text) = (cells.len(), String::from_utf8_lossy(cell.trim_ascii()));
            let is_null =
                text.is_empty() || text == "null" || self.options.null_literal.as_deref() == Some(&text);
            let length = (!is_null).then(|| split(&text, sql_type, &parts, &mut cells)).and_then(|length| {
                length
                    .inspect_err(|_| {
                        self.fault(
                            row,
                            &format!(
                                "{:?} is not JSON for {sql_type}",
                                text.chars().take(80).collect::<String>()
                            ),
                        )
                    })
                    .ok()
            });
            // A row that is NULL still has its fields.
            let padding = usize::from(matches!(sql_type, SqlType::Row(_)));
            if length.is_none() {
                cells.blank_from(first, padding * parts.len());
            }
            nulls.append(length.is_some());
            lengths.push(length.unwrap_or(padding));
        }
        let (cells, offsets, mut faults) =
            (cells.finish(parts.len()), OffsetBuffer::<i32>::from_lengths(lengths), BTreeMap::new());
        let read = |(field, column)| {
            ColumnReader {
                cells: &cells,
                field,
                column,
                options: self.options,
                decimal_comma: false,
                faults: &mut faults,
            }
            .read()
        };
        let mut columns: Vec<_> = parts.iter().enumerate().map(read).collect();
        for (&record, fault) in &faults {
            self.fault(
                offsets.partition_point(|&start| start as usize <= record) - 1,
                &fault.replacen("column", "its", 1),
            );
        }
        let (rows, nulls) = (offsets.len() - 1, nulls.finish());
        let assembled = || -> Result<ArrayRef, ArrowError> {
            Ok(match sql_type.arrow() {
                DataType::Struct(fields) => Arc::new(StructArray::try_new(fields, columns, nulls)?),
                DataType::List(element) => {
                    Arc::new(ListArray::try_new(element, offsets, columns.remove(0), nulls)?)
                }
                DataType::Map(ref entry, _) if let DataType::Struct(fields) = entry.data_type() => {
                    // A key that is NULL has made its record a fault, and only has to be something.
                    let keys =
                        arrow::array::make_array(columns[0].to_data().into_builder().nulls(None).build()?);
                    let entries = StructArray::try_new(fields.clone(), vec![keys, columns.remove(1)], None)?;
                    Arc::new(MapArray::try_new(Arc::clone(entry), offsets, entries, nulls, false)?)
                }
                other => new_null_array(&other, rows),
            })
        };
        assembled().unwrap_or_else(|cause| {
            (0..rows).for_each(|row| self.fault(row, &cause.to_string()));
            new_null_array(&sql_type.arrow(), rows)
        })
    }
}
