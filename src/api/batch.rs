//! Fits a program's Arrow batch to a table: columns and fields go by their names, and no fraction is dropped.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, StructArray, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::kernels::cmp::neq;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Float64Type};
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;
use tidegate_actors::message::Chunk;

use crate::catalog::Column;
use crate::engine::fit;
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};
use crate::format::reshape;

pub(super) fn chunk_of_batch(batch: &RecordBatch, columns: &[Column]) -> Result<Chunk> {
    let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
    let fitted = places(batch.schema_ref().fields(), &names, "the table has no such column")?
        .into_iter()
        .zip(columns)
        .map(|(place, column)| {
            let values =
                place.map(|place| arranged(batch.column(place), &column.sql_type.arrow())).transpose();
            let about =
                |error: Error| error.about(format_args!("column `{}` {}", column.name, column.sql_type));
            fit(values.map_err(about)?.as_ref(), batch.num_rows(), column)
        });
    Ok(Chunk::new(fitted.collect::<Result<_>>()?, batch.num_rows())?)
}

/// For each of `names`, its place among `given`.
fn places(given: &Fields, names: &[&String], lack: &str) -> Result<Vec<Option<usize>>> {
    let mut places = vec![None; names.len()];
    for (place, name) in given.iter().map(|field| field.name()).enumerate() {
        match names.iter().position(|own| own.to_lowercase() == name.to_lowercase()) {
            Some(own) if places[own].replace(place).is_none() => {}
            Some(_) => refuse!("the rows have `{name}` twice (names ignore case); remove one"),
            None => refuse!("the rows have `{name}`, and {lack}{}", did_you_mean(name, names)),
        }
    }
    Ok(places)
}

fn misfit(cause: ArrowError) -> Error {
    Error::new(ErrorKind::Data, cause.to_string())
}

fn holding(field: &Field, values: &dyn Array) -> FieldRef {
    Arc::new(field.clone().with_data_type(values.data_type().clone()))
}

fn row_of(fields: &Fields, parts: Vec<ArrayRef>, like: &dyn Array) -> Result<StructArray> {
    let fields = fields.iter().zip(&parts).map(|(field, part)| holding(field, part)).collect();
    StructArray::try_new(fields, parts, like.nulls().cloned()).map_err(misfit)
}

/// `values`, nested as `wanted` is. What is not nested keeps its type.
pub(super) fn arranged(values: &ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    use DataType::{Dictionary, FixedSizeList, LargeList, List, Map, Struct};
    Ok(match (values.data_type(), wanted) {
        (given, wanted) if given == wanted => Arc::clone(values),
        // A data frame gives such a column whatever type it likes.
        _ if values.logical_null_count() == values.len() => new_null_array(wanted, values.len()),
        (Dictionary(_, given), _) => arranged(&reshape(values, given).map_err(misfit)?, wanted)?,
        (Struct(given), Struct(fields)) => {
            let names: Vec<_> = fields.iter().map(|field| field.name()).collect();
            let parts = places(given, &names, "the ROW has no such field")?.into_iter().zip(fields).map(
                |(place, field)| match place {
                    Some(place) => arranged(values.as_struct().column(place), field.data_type()),
                    None => Ok(new_null_array(field.data_type(), values.len())),
                },
            );
            Arc::new(row_of(fields, parts.collect::<Result<_>>()?, values)?)
        }
        (List(given) | LargeList(given) | FixedSizeList(given, _), List(element)) => {
            let lists = reshape(values, &List(Arc::clone(given))).map_err(misfit)?;
            let (_, offsets, elements, nulls) = lists.as_list::<i32>().clone().into_parts();
            let (offsets, elements) = in_use(&offsets, &elements);
            let elements = arranged(&elements, element.data_type())?;
            Arc::new(
                ListArray::try_new(holding(element, &elements), offsets, elements, nulls).map_err(misfit)?,
            )
        }
        (Map(..), Map(entry, _)) if let Struct(fields) = entry.data_type() => {
            let (_, offsets, entries, nulls, _) = values.as_map().clone().into_parts();
            let (offsets, entries) = in_use(&offsets, &entries);
            let parts = entries
                .as_struct()
                .columns()
                .iter()
                .zip(fields)
                .map(|(part, field)| arranged(part, field.data_type()));
            let entries = row_of(fields, parts.collect::<Result<_>>()?, &entries)?;
            Arc::new(
                MapArray::try_new(holding(entry, &entries), offsets, entries, nulls, false)
                    .map_err(misfit)?,
            )
        }
        (given, wanted) if wanted.is_integer() && given.is_numeric() && !given.is_integer() => {
            whole(values, wanted).map_err(misfit)?
        }
        _ => Arc::clone(values),
    })
}

/// The elements that a slice of lists holds.
fn in_use(offsets: &OffsetBuffer<i32>, elements: &dyn Array) -> (OffsetBuffer<i32>, ArrayRef) {
    let (start, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
    (OffsetBuffer::from_lengths(offsets.lengths()), elements.slice(start, end - start))
}

/// A data frame keeps integers as floats once one is missing, which rounds the large ones.
fn whole(values: &ArrayRef, wanted: &DataType) -> Result<ArrayRef, ArrowError> {
    const MAX_EXACT: f64 = (1u64 << 53) as f64;
    let integers = reshape(values, wanted)?;
    let inexact = if values.data_type().is_floating() {
        let is_inexact = |value: f64| value.fract() != 0.0 || value.abs() >= MAX_EXACT;
        reshape(values, &DataType::Float64)?
            .as_primitive::<Float64Type>()
            .iter()
            .position(|value| value.is_some_and(is_inexact))
    } else {
        neq(values, &reshape(&integers, values.data_type())?)?
            .iter()
            .position(|differs| differs == Some(true))
    };
    match inexact {
        Some(row) => Err(ArrowError::CastError(format!(
            "{} is not exactly an integer; convert it first",
            array_value_to_string(values, row)?
        ))),
        None => Ok(integers),
    }
}
