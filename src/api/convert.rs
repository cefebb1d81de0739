//! Turns a program's values into columns, and back.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::compute::kernels::numeric::add;
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};
use arrow::error::ArrowError;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::message::Chunk;

use super::batch::chunk_of_batch;
use super::shape::{Shape, wanted_names};
use crate::catalog::{Column, SqlType};
use crate::engine::fit;
use crate::error::{Error, ErrorKind, Result};
use crate::format::{reshape, reshape_with};

/// Rows for a table: an Arrow `RecordBatch`, or a slice, a vector or an array of anything that serde serializes.
///
/// Fields and Arrow columns go by their names, in any case, and a tuple's by their places. A column that is left out is NULL, and a name that the
/// table lacks is an error, as is a fraction for an integer. In serde, a `DECIMAL` is a string or a number. A timestamp is an ISO 8601 string, a `SystemTime`, or a
/// count since 1970 in its column's unit: milliseconds for a `TIMESTAMP(3)`, and microseconds for a plain `TIMESTAMP`.
///
/// ```
/// use std::sync::Arc;
/// use tidegate::arrow::array::{RecordBatch, StringArray};
///
/// #[derive(serde::Serialize)]
/// struct Reading { sensor: &'static str, celsius: f64 }
///
/// # let engine = tidegate::Engine::builder().open_blocking()?;
/// engine.execute("CREATE TABLE readings (sensor STRING, celsius DOUBLE)").run()?;
/// let readings = engine.table("readings")?;
/// readings.append([Reading { sensor: "roof", celsius: -3.5 }])?;
/// readings.append([("hall", 19.0)])?;
/// readings.append(RecordBatch::try_from_iter([("sensor", Arc::new(StringArray::from(vec!["cellar"])) as _)]).unwrap())?;
/// assert_eq!(engine.query("SELECT * FROM readings").run()?.len(), 3);
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
pub trait IntoRows: Sealed {}

/// A table's columns.
pub struct Columns<'a>(&'a [Column]);

pub trait Sealed {
    fn chunk(&self, columns: Columns<'_>) -> Result<Chunk>;
}

pub(super) fn chunk_of(rows: &(impl IntoRows + ?Sized), columns: &[Column]) -> Result<Chunk> {
    rows.chunk(Columns(columns))
}

impl IntoRows for RecordBatch {}

impl Sealed for RecordBatch {
    fn chunk(&self, Columns(columns): Columns<'_>) -> Result<Chunk> {
        chunk_of_batch(self, columns)
    }
}

/// A field as serde_arrow should read it. A decimal goes by its text.
fn readable(field: &Field) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some("UTC".into())),
        DataType::Decimal128(..) => DataType::Utf8View,
        DataType::List(element) => DataType::List(readable(element)),
        DataType::Map(entry, sorted) => DataType::Map(readable(entry), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| readable(field)).collect()),
        other => other.clone(),
    };
    Arc::new(field.clone().with_data_type(data_type))
}

/// Casts values, among which may be a `SystemTime`: seconds and nanoseconds.
fn cast_given(values: &ArrayRef, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    let (Some([seconds, nanos]), DataType::Timestamp(unit, _)) =
        (values.as_struct_opt().map(StructArray::columns), data_type)
    else {
        return reshape(values, data_type);
    };
    let ticks = add(
        &reshape(
            &reshape(seconds, &DataType::Timestamp(TimeUnit::Second, None))?,
            &DataType::Timestamp(*unit, None),
        )?,
        &reshape(&reshape(nanos, &DataType::Duration(TimeUnit::Nanosecond))?, &DataType::Duration(*unit))?,
    )?;
    reshape(&nullif(&ticks, &is_null(values)?)?, data_type)
}

/// `rows` as columns with these names and types.
fn serialize<T: Serialize>(rows: &[T], fields: Fields) -> Result<Vec<ArrayRef>> {
    let mut shape = Shape::new(&Arc::new(Field::new("", DataType::Struct(fields.clone()), false)));
    rows.iter().try_for_each(|row| shape.add(row)).map_err(misfit)?;
    let typed = |(values, field): (&ArrayRef, &FieldRef)| {
        reshape_with(values, field.data_type(), cast_given)
            .map_err(|cause| misfit(format_args!("`{}`: {cause}", field.name())))
    };
    serde_arrow::to_arrow(&shape.spelled_parts(), rows)
        .map_err(|cause| misfit(reworded(&cause)))?
        .iter()
        .zip(&fields)
        .map(typed)
        .collect()
}

/// serde_arrow speaks of its builders, and tells the field only in its text.
fn reworded(error: &serde_arrow::Error) -> String {
    let message = error.message().trim_start_matches("serialization failed: ");
    let why = match message.split_once(" does not support serialize_").map(|(_, given)| given) {
        Some("str" | "char") => "it takes no text",
        Some("f32" | "f64") => "it takes no fractional number",
        Some("i8" | "i16" | "i32" | "i64" | "u8" | "u16" | "u32" | "u64") => "it takes no whole number",
        Some("bool") => "it takes no boolean",
        Some("bytes") => "it takes no bytes",
        Some("seq" | "tuple") => "it takes no list",
        Some("map" | "struct") => "it takes no named fields",
        Some(_) => "it takes no value of this kind",
        None => message,
    };
    let text = error.to_string();
    let path = text.rsplit_once("field: \"").and_then(|(_, path)| path.strip_suffix("\")")?.split_once('.'));
    path.map_or_else(|| why.to_owned(), |(_, field)| format!("`{field}`: {why}"))
}

fn misfit(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Data, format!("a value and its column do not fit: {cause}"))
}

impl<T: Serialize> IntoRows for [T] {}

impl<T: Serialize> Sealed for [T] {
    fn chunk(&self, Columns(columns): Columns<'_>) -> Result<Chunk> {
        chunk_of_values(self, columns).map_err(|error| first_misfit(self, columns).unwrap_or(error))
    }
}

fn chunk_of_values<T: Serialize>(rows: &[T], columns: &[Column]) -> Result<Chunk> {
    let fields = columns.iter().map(|column| Field::new(&column.name, column.sql_type.arrow(), true));
    let arrays = serialize(rows, fields.collect())?;
    let fitted = arrays.iter().zip(columns).map(|(values, column)| fit(Some(values), rows.len(), column));
    Ok(Chunk::new(fitted.collect::<Result<_>>()?, rows.len())?)
}

/// The error of a row that fails by itself, with its place. Whole columns are cast at once, so it is found by halving.
fn first_misfit<T: Serialize>(mut rows: &[T], columns: &[Column]) -> Option<Error> {
    let mut place = 0;
    while rows.len() > 1 {
        let (front, back) = rows.split_at(rows.len() / 2);
        (place, rows) = match chunk_of_values(front, columns) {
            Ok(_) => (place + front.len(), back),
            Err(_) => (place, front),
        };
    }
    Some(chunk_of_values(rows, columns).err()?.about(format_args!("rows[{place}]")))
}

impl<T: Serialize> IntoRows for Vec<T> {}

impl<T: Serialize> Sealed for Vec<T> {
    fn chunk(&self, columns: Columns<'_>) -> Result<Chunk> {
        self[..].chunk(columns)
    }
}

impl<T: Serialize, const N: usize> IntoRows for [T; N] {}

impl<T: Serialize, const N: usize> Sealed for [T; N] {
    fn chunk(&self, columns: Columns<'_>) -> Result<Chunk> {
        self[..].chunk(columns)
    }
}

impl<R: IntoRows + ?Sized> IntoRows for &R {}

impl<R: IntoRows + ?Sized> Sealed for &R {
    fn chunk(&self, columns: Columns<'_>) -> Result<Chunk> {
        (**self).chunk(columns)
    }
}

/// One column of `values`.
pub(super) fn column_of<T: Serialize>(values: &[T], sql_type: &SqlType) -> Result<ArrayRef> {
    let rows: Vec<_> = values.iter().map(|value| (value,)).collect();
    Ok(serialize(&rows, [Field::new("the result", sql_type.arrow(), true)].into_iter().collect())?
        .swap_remove(0))
}

/// The rows for which `wanted` holds, of columns with these `names`.
pub(super) fn deserialize<'a, T: DeserializeOwned>(
    names: impl Iterator<Item = &'a str>,
    columns: &[ArrayRef],
    wanted: impl Iterator<Item = usize>,
) -> Result<Vec<T>> {
    let own = wanted_names::<T>();
    let spelled = |name: &'a str| {
        own.iter().copied().find(|own| own.to_lowercase() == name.to_lowercase()).unwrap_or(name)
    };
    let fields: Vec<_> = names
        .zip(columns)
        .map(|(name, column)| readable(&Field::new(spelled(name), column.data_type().clone(), true)))
        .collect();
    let arrays = columns
        .iter()
        .zip(&fields)
        .map(|(column, field)| reshape(column, field.data_type()))
        .collect::<Result<Vec<_>, _>>()
        .map_err(misfit)?;
    let rows = serde_arrow::Deserializer::from_arrow(&fields, &arrays).map_err(misfit)?;
    wanted
        .map(|row| {
            rows.get(row)
                .map_or_else(
                    || T::deserialize(serde::de::value::UnitDeserializer::new()),
                    |row| T::deserialize(row),
                )
                .map_err(misfit)
        })
        .collect()
}
