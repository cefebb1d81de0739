//! Python's values, as the values of rows and as parameters.

use std::sync::OnceLock;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde::ser::{Error as _, Serialize, Serializer};
use tidegate::Parameter;

use crate::errors::{InvalidError, raised, unless_interrupt};

/// Deeper than any column's type. It stops a list that holds itself.
const MAX_DEPTH: usize = 70;

/// Calls a function of `tidegate/_values.py`, which knows the types that are not built in.
fn helped<'py>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static HELPERS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let py = value.py();
    HELPERS
        .get_or_try_init(py, || py.import("tidegate._values").map(Bound::unbind))?
        .bind(py)
        .call_method1(name, (value,))
}

/// An exception such as `KeyboardInterrupt`, which serde could pass on only as text.
pub type Interrupt = OnceLock<PyErr>;

pub struct Value<'a, 'py> {
    value: Bound<'py, PyAny>,
    depth: usize,
    interrupt: &'a Interrupt,
}

impl<'a, 'py> Value<'a, 'py> {
    pub fn row(value: Bound<'py, PyAny>, interrupt: &'a Interrupt) -> Self {
        Self { value, depth: 0, interrupt }
    }
}

impl Serialize for Value<'_, '_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { value, depth, interrupt } = self;
        let inner = |value| Self { value, depth: depth + 1, interrupt };
        let failed = |error: PyErr| {
            let failure = S::Error::custom(error.value(value.py()));
            if !error.is_instance_of::<PyException>(value.py()) {
                drop(interrupt.set(error));
            }
            failure
        };
        if interrupt.get().is_some() {
            // The search for the row that failed must not outlast a Ctrl-C.
            Err(S::Error::custom("interrupted"))
        } else if *depth > MAX_DEPTH {
            Err(S::Error::custom("a value is nested too deeply"))
        } else if value.is_none() {
            serializer.serialize_none()
        } else if let Ok(text) = value.cast::<PyString>() {
            serializer.serialize_str(text.to_str().map_err(failed)?)
        } else if let Ok(flag) = value.cast::<PyBool>() {
            serializer.serialize_bool(flag.is_true())
        } else if value.is_instance_of::<PyInt>() {
            match value.extract() {
                Ok(number) => serializer.serialize_i64(number),
                // Only a `DECIMAL` has room for it.
                Err(_) => serializer.collect_str(&value.str().map_err(failed)?),
            }
        } else if let Ok(number) = value.cast::<PyFloat>() {
            serializer.serialize_f64(number.value())
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            serializer.serialize_bytes(bytes.as_bytes())
        } else if let Ok(entries) = value.cast::<PyDict>() {
            serializer.collect_map(entries.iter().map(|(key, value)| (inner(key), inner(value))))
        } else if let Ok(items) = value.cast::<PyList>() {
            serializer.collect_seq(items.iter().map(inner))
        } else if let Ok(items) = value.cast_exact::<PyTuple>() {
            serializer.collect_seq(items.iter().map(inner))
        } else {
            inner(helped("plain", value).map_err(failed)?).serialize(serializer)
        }
    }
}

fn parameter(value: &Bound<'_, PyAny>) -> PyResult<Parameter> {
    Ok(if value.is_none() {
        None::<bool>.into()
    } else if let Ok(text) = value.cast::<PyString>() {
        text.to_str()?.into()
    } else if let Ok(flag) = value.cast::<PyBool>() {
        flag.is_true().into()
    } else if let Ok(number) = value.cast::<PyFloat>() {
        number.value().into()
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        bytes.as_bytes().into()
    } else if let Some(number) = value.cast::<PyInt>().ok().and_then(|number| number.extract::<i64>().ok()) {
        number.into()
    } else {
        let (value, sql_type): (Bound<'_, PyAny>, Option<String>) = helped("typed", value)?.extract()?;
        match sql_type {
            Some(sql_type) => Parameter::typed(value.extract()?, &sql_type).map_err(raised)?,
            None => parameter(&value)?,
        }
    })
}

pub fn parameters(values: &[Bound<'_, PyAny>]) -> PyResult<Vec<Parameter>> {
    let numbered = |(number, value): (usize, &Bound<'_, PyAny>)| {
        let named = |cause: &PyErr| InvalidError::new_err(format!("${number}: {}", cause.value(value.py())));
        parameter(value).map_err(|cause| unless_interrupt(value.py(), cause, named))
    };
    (1..).zip(values).map(numbered).collect()
}
