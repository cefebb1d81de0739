//! Columns as Python's values, so that results can be read with no Arrow library.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDate, PyDateTime, PyDelta, PyDict, PyList, PyTime, PyTzInfo};
use tidegate::arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray};
use tidegate::arrow::compute::cast;
use tidegate::arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type,
    Int64Type, Time64NanosecondType, TimeUnit,
};
use tidegate::arrow::util::display::array_value_to_string;

use crate::errors::DataError;

type Objects<'py> = PyResult<Vec<Bound<'py, PyAny>>>;

const MICROS_PER_SECOND: i128 = 1_000_000;
const MICROS_PER_DAY: i128 = 86_400 * MICROS_PER_SECOND;

fn each<'py, T: IntoPyObject<'py>>(
    py: Python<'py>,
    column: &dyn Array,
    value: impl Fn(usize) -> PyResult<T>,
) -> Objects<'py> {
    let object = |row| column.is_valid(row).then(|| value(row)).transpose()?.into_bound_py_any(py);
    (0..column.len()).map(object).collect()
}

fn numbers<'py, T: ArrowPrimitiveType<Native: IntoPyObject<'py>>>(
    py: Python<'py>,
    column: &dyn Array,
) -> Objects<'py> {
    column.as_primitive::<T>().iter().map(|number| number.into_bound_py_any(py)).collect()
}

/// A date or a time of 1970's first moment, `micros` later.
fn later<'py>(start: &Bound<'py, PyAny>, micros: i128) -> PyResult<Bound<'py, PyAny>> {
    let (days, rest) = (i32::try_from(micros.div_euclid(MICROS_PER_DAY)), micros.rem_euclid(MICROS_PER_DAY));
    let (seconds, micros) = ((rest / MICROS_PER_SECOND) as i32, (rest % MICROS_PER_SECOND) as i32);
    days.ok()
        .and_then(|days| start.add(PyDelta::new(start.py(), days, seconds, micros, false).ok()?).ok())
        .ok_or_else(|| {
            DataError::new_err("Python has no date outside the years 1 to 9999; CAST the column to STRING")
        })
}

pub fn objects<'py>(py: Python<'py>, column: &ArrayRef) -> Objects<'py> {
    let unreadable = |cause| DataError::new_err(format!("{cause}; CAST the column to STRING"));
    let span = |offsets: &[i32], row: usize| offsets[row] as usize..offsets[row + 1] as usize;
    match column.data_type() {
        DataType::Boolean => each(py, column, |row| Ok(column.as_boolean().value(row))),
        DataType::Int8 => numbers::<Int8Type>(py, column),
        DataType::Int16 => numbers::<Int16Type>(py, column),
        DataType::Int32 => numbers::<Int32Type>(py, column),
        DataType::Int64 => numbers::<Int64Type>(py, column),
        DataType::Float32 => numbers::<Float32Type>(py, column),
        DataType::Float64 => numbers::<Float64Type>(py, column),
        DataType::Utf8View => each(py, column, |row| Ok(column.as_string_view().value(row))),
        DataType::Binary => {
            each(py, column, |row| Ok(PyBytes::new(py, column.as_binary::<i32>().value(row))))
        }
        DataType::Decimal128(..) => {
            let (decimal, values) =
                (py.import("decimal")?.getattr("Decimal")?, column.as_primitive::<Decimal128Type>());
            each(py, column, |row| decimal.call1((values.value_as_string(row),)))
        }
        DataType::Date32 => {
            let (start, days) = (PyDate::new(py, 1970, 1, 1)?, column.as_primitive::<Date32Type>());
            each(py, column, |row| later(&start, i128::from(days.value(row)) * MICROS_PER_DAY))
        }
        DataType::Time64(TimeUnit::Nanosecond) => each(py, column, |row| {
            let micros = column.as_primitive::<Time64NanosecondType>().value(row) / 1000;
            let [hour, minute, second] = [3600, 60, 1].map(|unit| (micros / 1_000_000 / unit % 60) as u8);
            PyTime::new(py, hour, minute, second, (micros % 1_000_000) as u32, None)
        }),
        DataType::Timestamp(unit, zone) => {
            let zone = zone.as_ref().map(|_| PyTzInfo::utc(py)).transpose()?;
            let start = PyDateTime::new(py, 1970, 1, 1, 0, 0, 0, 0, zone.as_deref())?;
            let ticks = cast(column, &DataType::Int64).map_err(unreadable)?;
            let nanos: i128 = match unit {
                TimeUnit::Second => 1_000_000_000,
                TimeUnit::Millisecond => 1_000_000,
                TimeUnit::Microsecond => 1000,
                TimeUnit::Nanosecond => 1,
            };
            let ticks = ticks.as_primitive::<Int64Type>();
            each(py, column, |row| later(&start, (i128::from(ticks.value(row)) * nanos).div_euclid(1000)))
        }
        DataType::List(_) => {
            let lists = column.as_list::<i32>();
            each(py, column, |row| PyList::new(py, objects(py, &lists.value(row))?))
        }
        DataType::Map(..) => each(py, column, |row| {
            let (maps, entries) = (column.as_map(), PyDict::new(py));
            let span = span(maps.value_offsets(), row);
            let [keys, values] =
                [maps.keys(), maps.values()].map(|part| objects(py, &part.slice(span.start, span.len())));
            keys?
                .into_iter()
                .zip(values?)
                .try_for_each(|(key, value)| entries.set_item(key, value))
                .map(|()| entries)
        }),
        DataType::Struct(fields) => {
            let parts = column
                .as_struct()
                .columns()
                .iter()
                .map(|part| objects(py, part))
                .collect::<PyResult<Vec<_>>>()?;
            each(py, column, |row| {
                let entries = PyDict::new(py);
                fields
                    .iter()
                    .zip(&parts)
                    .try_for_each(|(field, part)| entries.set_item(field.name(), &part[row]))
                    .map(|()| entries)
            })
        }
        // An interval, which no table can hold.
        _ => each(py, column, |row| array_value_to_string(column, row).map_err(unreadable)),
    }
}
