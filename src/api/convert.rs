//! Turns a program's values into columns, and back.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, is_not_null, nullif};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::message::Chunk;

use super::shape::{Shape, wanted_names};
use crate::catalog::{Column, SqlType};
use crate::engine::fit;
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};
use crate::sql::{reshape, reshape_with};

/// Rows for a table: an Arrow `RecordBatch`, or a slice, a vector or an array of anything that serde serializes.
///
/// Fields and Arrow columns go by their names, in any case, and a tuple's by their places. A column that is left out is NULL, and a name that the
/// table lacks is an error. In serde, a `TIMESTAMP(3)` is an ISO 8601 string or milliseconds since 1970, and a `DECIMAL` is a string or a number.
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

/// A type as serde_arrow should see it. A decimal goes by its text, which rounds and does not truncate. With `as_text`, so does a timestamp.
fn serde_type(data_type: &DataType, as_text: bool) -> DataType {
    let inner = |field: &FieldRef| {
        Arc::new(Field::clone(field).with_data_type(serde_type(field.data_type(), as_text)))
    };
    match data_type {
        DataType::Timestamp(..) if as_text => DataType::Utf8View,
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some("UTC".into())),
        DataType::Decimal128(..) => DataType::Utf8View,
        DataType::List(element) => DataType::List(inner(element)),
        DataType::Map(entry, sorted) => DataType::Map(inner(entry), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        other => other.clone(),
    }
}

fn serde_field(name: &str, data_type: &DataType, as_text: bool) -> FieldRef {
    Arc::new(Field::new(name, serde_type(data_type, as_text), true))
}

/// Casts values, where the text of a timestamp may also be its number.
fn cast_text(values: &ArrayRef, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    if !matches!((values.data_type(), data_type), (DataType::Utf8View, DataType::Timestamp(..))) {
        return reshape(values, data_type);
    }
    let numbers = cast(&cast(values, &DataType::Int64)?, data_type)?;
    let is_number = is_not_null(&numbers)?;
    zip(&is_number, &numbers, &reshape(&nullif(values, &is_number)?, data_type)?)
}

/// `rows` as columns with these names and types.
fn serialize(rows: &(impl Serialize + ?Sized), columns: &[(&str, DataType)]) -> Result<Vec<ArrayRef>> {
    let attempt = |as_text| {
        serde_arrow::to_arrow(
            &Vec::from_iter(columns.iter().map(|(name, data_type)| serde_field(name, data_type, as_text))),
            rows,
        )
    };
    // serde_arrow takes only an `i64` or one spelling for a timestamp, and is faster for that.
    let arrays = attempt(false).or_else(|_| attempt(true)).map_err(misfit)?;
    let typed = |(values, (name, data_type)): (&ArrayRef, &(&str, DataType))| {
        reshape_with(values, data_type, cast_text).map_err(|cause| misfit(format_args!("`{name}`: {cause}")))
    };
    arrays.iter().zip(columns).map(typed).collect()
}

fn misfit(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Data, format!("a Rust value and its column do not fit: {cause}"))
}

impl<T: Serialize> IntoRows for [T] {}

impl<T: Serialize> Sealed for [T] {
    fn chunk(&self, Columns(columns): Columns<'_>) -> Result<Chunk> {
        // serde_arrow goes by exact names, and passes over those that it does not know.
        let Shape { names, widths, .. } = Shape::of(self).map_err(misfit)?;
        if let Some(width) = widths.iter().find(|&&width| width != columns.len()) {
            refuse!("a row has {width} values, and the table {} columns", columns.len());
        }
        let named = places(names.iter(), columns)?.into_iter().zip(columns).map(|(place, column)| {
            (&place.map_or(&column.name, |place| &names[place])[..], column.sql_type.arrow())
        });
        let arrays = serialize(self, &named.collect::<Vec<_>>())?;
        let fitted = arrays.iter().zip(columns).map(|(values, column)| fit(Some(values), self.len(), column));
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
    Ok(serialize(&serde_arrow::utils::Items(values), &[("item", sql_type.arrow())])?.swap_remove(0))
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
        .map(|(name, column)| serde_field(spelled(name), column.data_type(), false))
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
