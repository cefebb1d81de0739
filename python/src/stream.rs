//! The Arrow C stream interface, in its Python capsules. Both ways, the columns' buffers are shared and not copied.

use std::ffi::CStr;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tidegate::arrow::array::{RecordBatch, RecordBatchIterator};
use tidegate::arrow::compute::concat_batches;
use tidegate::arrow::datatypes::SchemaRef;
use tidegate::arrow::error::ArrowError;
use tidegate::arrow::ffi_stream::FFI_ArrowArrayStream;

use crate::errors::{DataError, guarded, unless_interrupt};
use crate::reader::Reader;

const NAME: &CStr = c"arrow_array_stream";

pub fn export(
    py: Python<'_>,
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
) -> PyResult<Bound<'_, PyCapsule>> {
    let reader = RecordBatchIterator::new(batches.into_iter().map(Ok), schema);
    PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), NAME)
}

/// All that `source` streams, as one batch. Several are copied into one, and so is a buffer that is not aligned.
pub fn import(source: &Bound<'_, PyAny>) -> PyResult<RecordBatch> {
    let py = source.py();
    let capsule = source.call_method0("__arrow_c_stream__").map_err(|cause| {
        unless_interrupt(py, cause, |cause| {
            DataError::new_err(format!("the data cannot be made Arrow: {cause}"))
        })
    })?;
    let pointer = capsule.cast::<PyCapsule>()?.pointer_checked(Some(NAME))?;
    // SAFETY: a capsule of this name holds an `ArrowArrayStream`. It is moved out, and left as released.
    #[allow(unsafe_code)]
    let stream = unsafe { FFI_ArrowArrayStream::from_raw(pointer.cast().as_ptr()) };
    let (mut reader, mut batches) = (reading(py, || Reader::new(stream))?, Vec::new());
    while let Some(batch) = reading(py, || reader.next())? {
        batches.push(batch);
        py.check_signals()?;
    }
    reading(py, move || concat_batches(&reader.schema, &batches))
}

/// The stream's producer may need the GIL on threads of its own.
fn reading<T: Send>(py: Python<'_>, read: impl FnOnce() -> Result<T, ArrowError> + Send) -> PyResult<T> {
    let failed = |cause: ArrowError| match cause.to_string() {
        // What a generator behind the stream raised comes only as text.
        text if text.contains("KeyboardInterrupt") => PyKeyboardInterrupt::new_err(()),
        text => DataError::new_err(format!("the Arrow data cannot be read: {text}")),
    };
    py.detach(|| guarded(|| read().map_err(failed)))
}
