//! The rows of an answer.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tidegate::arrow::array::{ArrayRef, RecordBatch};
use tidegate::arrow::datatypes::SchemaRef;
use tidegate::arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::errors::{DataError, guarded};
use crate::objects::objects;
use crate::stream;

#[pyclass(frozen, module = "tidegate._native")]
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl From<&tidegate::Rows> for Rows {
    fn from(rows: &tidegate::Rows) -> Self {
        Self { schema: Arc::clone(rows.schema()), batches: rows.batches().to_vec() }
    }
}

impl From<RecordBatch> for Rows {
    fn from(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: vec![batch] }
    }
}

#[pymethods]
impl Rows {
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The interface lets a producer pass over it.
        drop(requested_schema);
        stream::export(py, Arc::clone(&self.schema), self.batches.clone())
    }

    fn __len__(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    fn names(&self) -> Vec<&str> {
        self.schema.fields().iter().map(|field| &field.name()[..]).collect()
    }

    /// The columns of the batch at `place`, if there is one.
    fn columns<'py>(&self, py: Python<'py>, place: usize) -> PyResult<Option<Vec<Vec<Bound<'py, PyAny>>>>> {
        let columns =
            |batch: &RecordBatch| batch.columns().iter().map(|column| objects(py, column)).collect();
        guarded(|| self.batches.get(place).map(columns).transpose())
    }

    /// The text of each cell of the first rows.
    fn cells(&self, most_rows: usize) -> PyResult<Vec<Vec<String>>> {
        let options = FormatOptions::new().with_null("NULL");
        let cell = |column: &ArrayRef, row| match ArrayFormatter::try_new(column, &options) {
            Ok(formatter) => Ok(formatter.value(row).to_string()),
            Err(cause) => Err(DataError::new_err(cause.to_string())),
        };
        let rows = self.batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
        guarded(|| {
            rows.take(most_rows)
                .map(|(batch, row)| batch.columns().iter().map(|column| cell(column, row)).collect())
                .collect()
        })
    }
}
