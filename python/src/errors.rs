//! The exceptions of `tidegate/_errors.py`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tidegate::ErrorKind;

pyo3::import_exception!(tidegate._errors, DataError);
pyo3::import_exception!(tidegate._errors, GoneError);
pyo3::import_exception!(tidegate._errors, InternalError);
pyo3::import_exception!(tidegate._errors, InvalidError);
pyo3::import_exception!(tidegate._errors, UnavailableError);
pyo3::import_exception!(tidegate._errors, UnreadableError);

pub fn raised(error: tidegate::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => InvalidError::new_err(message),
        ErrorKind::Data => DataError::new_err(message),
        ErrorKind::Unavailable => UnavailableError::new_err(message),
        ErrorKind::Gone => GoneError::new_err(message),
        ErrorKind::Unreadable => UnreadableError::new_err(message),
        _ => InternalError::new_err(message),
    }
}

/// Puts another exception in the place of `cause`, unless that is one such as `KeyboardInterrupt`.
pub fn unless_interrupt(py: Python<'_>, cause: PyErr, instead: impl FnOnce(&PyErr) -> PyErr) -> PyErr {
    if !cause.is_instance_of::<PyException>(py) {
        return cause;
    }
    let error = instead(&cause);
    error.set_cause(py, Some(cause));
    error
}

/// Makes a panic an `InternalError`. PyO3's own exception for it would pass an `except Exception`.
pub fn guarded<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(InternalError::new_err(format!("this is a bug in Tidegate: {}", text.unwrap_or("a panic"))))
    })
}
