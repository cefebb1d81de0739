//! Python functions of whole columns. `tidegate/_functions.py` has made each take one Arrow stream and give another.

use std::sync::Arc;

use pyo3::prelude::*;
use tidegate::EngineBuilder;
use tidegate::arrow::array::{ArrayRef, RecordBatch};
use tidegate::extend::BoxError;

use crate::calls::call_back;
use crate::rows::Rows;
use crate::stream;

/// Signatures, each with its function.
pub type Functions = Vec<(String, Py<PyAny>)>;

pub fn with_functions(functions: Functions) -> EngineBuilder {
    functions.into_iter().fold(tidegate::Engine::builder(), |builder, (signature, function)| {
        builder.arrow_function(&signature, move |columns| apply(&function, columns))
    })
}

fn apply(function: &Py<PyAny>, columns: &[ArrayRef]) -> Result<ArrayRef, BoxError> {
    let arguments = RecordBatch::try_from_iter(columns.iter().map(|column| ("", Arc::clone(column))))?;
    let call = |py: Python<'_>| {
        let result =
            function.bind(py).call1((Rows::from(arguments),)).and_then(|result| stream::import(&result));
        result.map_err(|error| error.value(py).to_string())
    };
    let result = call_back(call).ok_or("the interpreter is ending")??;
    Ok(Arc::clone(result.column(0)))
}
