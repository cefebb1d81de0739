//! Turns a program's values into columns, and back.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::message::Chunk;

use crate::catalog::{Column, SqlType};
use crate::engine::fit;
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};
use crate::sql::reshape;

/// Rows for a table: an Arrow `RecordBatch`, or a slice, a vector or an array of anything that serde serializes.
///
/// Fields and Arrow columns go by their names, in any case, and a tuple's by their places. A column that is left out is NULL, and a name that the
/// table lacks is an error. In serde, a `TIMESTAMP(3)` is an ISO 8601 string or milliseconds since 1970, and a `DECIMAL` is a string or a number.
///
/// ```
/// use tidegate::arrow::array::record_batch;
///
/// #[derive(serde::Serialize)]
/// struct Reading { sensor: &'static str, celsius: f64 }
///
/// # let engine = tidegate::Engine::builder().open_blocking()?;
/// engine.execute("CREATE TABLE readings (sensor STRING, celsius DOUBLE)").run()?;
/// let readings = engine.table("readings")?;
/// readings.append([Reading { sensor: "roof", celsius: -3.5 }])?;
/// readings.append([("hall", 19.0)])?;
/// readings.append(record_batch!(("sensor", Utf8, ["cellar"])).unwrap())?;
/// assert_eq!(engine.query("SELECT * FROM readings").run()?.len(), 3);
/// # engine.close()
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

/// For each column, the place of its name among `names`.
fn places<'a>(names: impl Iterator<Item = &'a String>, columns: &[Column]) -> Result<Vec<Option<usize>>> {
    let mut places = vec![None; columns.len()];
    for (place, name) in names.enumerate() {
        match columns.iter().position(|column| column.folded_name() == name.to_lowercase()) {
            Some(column) if places[column].replace(place).is_none() => {}
            Some(_) => refuse!("the rows have `{name}` twice (names ignore case); remove one"),
            None => refuse!(
                "the rows have `{name}`, and the table has no such column{}",
                did_you_mean(name, columns.iter().map(|column| &column.name))
            ),
        }
    }
    Ok(places)
}

impl IntoRows for RecordBatch {}

impl Sealed for RecordBatch {
    fn chunk(&self, Columns(columns): Columns<'_>) -> Result<Chunk> {
        let places = places(self.schema_ref().fields().iter().map(|field| field.name()), columns)?;
        let fitted = places
            .into_iter()
            .zip(columns)
            .map(|(place, column)| fit(place.map(|place| self.column(place)), self.num_rows(), column));
        Ok(Chunk::new(fitted.collect::<Result<_>>()?, self.num_rows())?)
    }
}

/// A type as serde_arrow should see it. A decimal goes by its text, which rounds and does not truncate.
fn serde_type(data_type: &DataType) -> DataType {
    let inner =
        |field: &FieldRef| Arc::new(Field::clone(field).with_data_type(serde_type(field.data_type())));
    match data_type {
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some("UTC".into())),
        DataType::Decimal128(..) => DataType::Utf8View,
        DataType::List(element) => DataType::List(inner(element)),
        DataType::Map(entry, sorted) => DataType::Map(inner(entry), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        other => other.clone(),
    }
}

fn serde_field(name: &str, data_type: &DataType) -> FieldRef {
    Arc::new(Field::new(name, serde_type(data_type), true))
}

fn misfit(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Data, format!("a Rust value and its column do not fit: {cause}"))
}

impl<T: Serialize> IntoRows for [T] {}

impl<T: Serialize> Sealed for [T] {
    fn chunk(&self, Columns(columns): Columns<'_>) -> Result<Chunk> {
        // serde_arrow goes by exact names, and passes over those that it does not know.
        let names: Vec<String> = match self.first().map(serde_json::to_value) {
            Some(Ok(serde_json::Value::Object(first))) => first.into_iter().map(|(name, _)| name).collect(),
            Some(Ok(serde_json::Value::Array(first))) if first.len() != columns.len() => {
                refuse!("a row has {} values, and the table {} columns", first.len(), columns.len())
            }
            _ => Vec::new(),
        };
        let field = |(place, column): (Option<usize>, &Column)| {
            serde_field(place.map_or(&column.name, |place| &names[place]), &column.sql_type.arrow())
        };
        let fields: Vec<_> = places(names.iter(), columns)?.into_iter().zip(columns).map(field).collect();
        let arrays = serde_arrow::to_arrow(&fields, self).map_err(misfit)?;
        let fitted = arrays.iter().zip(columns).map(|(values, column)| {
            fit(
                Some(
                    &reshape(values, &column.sql_type.arrow())
                        .map_err(|cause| misfit(format_args!("`{}`: {cause}", column.name)))?,
                ),
                self.len(),
                column,
            )
        });
        Ok(Chunk::new(fitted.collect::<Result<_>>()?, self.len())?)
    }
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
    let arrays =
        serde_arrow::to_arrow(&[serde_field("item", &sql_type.arrow())], serde_arrow::utils::Items(values))
            .map_err(misfit)?;
    reshape(&arrays[0], &sql_type.arrow()).map_err(misfit)
}

/// The rows for which `wanted` holds, of columns with these `names`.
pub(super) fn deserialize<'a, T: DeserializeOwned>(
    names: impl Iterator<Item = &'a str>,
    columns: &[ArrayRef],
    wanted: impl Iterator<Item = usize>,
) -> Result<Vec<T>> {
    let fields: Vec<_> =
        names.zip(columns).map(|(name, column)| serde_field(name, column.data_type())).collect();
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
