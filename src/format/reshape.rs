//! Casts columns, nested ones part by part.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;

use crate::error::Result;

/// Casts values, and fails on one that does not fit. A row's fields go by their places.
pub(crate) fn reshape(values: &ArrayRef, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    reshape_with(values, data_type, |values, data_type| {
        cast_with_options(values, data_type, &CastOptions { safe: false, ..Default::default() })
    })
}

/// As [`reshape`], with a `cast` for what is not nested.
pub(crate) fn reshape_with(
    values: &ArrayRef,
    data_type: &DataType,
    cast: fn(&ArrayRef, &DataType) -> Result<ArrayRef, ArrowError>,
) -> Result<ArrayRef, ArrowError> {
    let reshape = |values: &ArrayRef, data_type: &DataType| reshape_with(values, data_type, cast);
    Ok(match (values.data_type(), data_type) {
        (from, to) if from == to => Arc::clone(values),
        (DataType::Struct(from), DataType::Struct(to)) if from.len() == to.len() => {
            let columns = values
                .as_struct()
                .columns()
                .iter()
                .zip(to)
                .map(|(column, field)| reshape(column, field.data_type()));
            Arc::new(StructArray::try_new(
                to.clone(),
                columns.collect::<Result<_, _>>()?,
                values.nulls().cloned(),
            )?)
        }
        (DataType::List(_), DataType::List(element)) => {
            let (_, offsets, elements, nulls) = values.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(
                Arc::clone(element),
                offsets,
                reshape(&elements, element.data_type())?,
                nulls,
            )?)
        }
        (DataType::Map(..), DataType::Map(entry, sorted)) => {
            let (_, offsets, entries, nulls, _) = values.as_map().clone().into_parts();
            let entries = reshape(&(Arc::new(entries) as ArrayRef), entry.data_type())?;
            Arc::new(MapArray::try_new(
                Arc::clone(entry),
                offsets,
                entries.as_struct().clone(),
                nulls,
                *sorted,
            )?)
        }
        _ => cast(values, data_type)?,
    })
}
