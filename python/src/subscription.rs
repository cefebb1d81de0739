//! A subscription that is polled, so that threads and event loops can each wait for it in their own way.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tidegate::ChangeKind;
use tidegate::arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use tidegate::arrow::datatypes::{DataType, Field, Schema};

use crate::calls::{call_back, detached};
use crate::errors::{InternalError, raised};
use crate::process::Threaded;
use crate::rows::Rows;

struct Callback(Py<PyAny>);

impl Wake for Callback {
    fn wake(self: Arc<Self>) {
        call_back(|py| {
            if let Err(error) = self.0.call0(py) {
                error.write_unraisable(py, None);
            }
        });
    }
}

/// It is empty once it has ended.
#[pyclass(frozen, module = "tidegate._native")]
pub struct Subscription(Threaded<Mutex<Option<tidegate::Subscription>>>);

impl Subscription {
    pub fn new(subscription: tidegate::Subscription) -> Self {
        Self(Threaded::new(Mutex::new(Some(subscription))))
    }
}

#[pymethods]
impl Subscription {
    /// Whether the wait is over, and the next changes unless it has ended. If it is not over, `wake` is called when it may be.
    fn poll(&self, py: Python<'_>, wake: Py<PyAny>) -> PyResult<(bool, Option<Changes>)> {
        let waker = Waker::from(Arc::new(Callback(wake)));
        detached(py, || {
            let mut open = self.0.get()?.lock();
            let Some(subscription) = &mut *open else { return Ok((true, None)) };
            match pin!(subscription.next()).poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(next) => Ok((true, next.map_err(raised)?.map(Changes))),
                Poll::Pending => Ok((false, None)),
            }
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || Ok(self.0.get().ok().and_then(|open| open.lock().take()))).map(drop)
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Changes(tidegate::Changes);

fn symbol(kind: ChangeKind) -> &'static str {
    match kind {
        ChangeKind::Insert => "+I",
        ChangeKind::UpdateBefore => "-U",
        ChangeKind::UpdateAfter => "+U",
        ChangeKind::Delete => "-D",
    }
}

#[pymethods]
impl Changes {
    /// The rows, after a column of their kinds. Its name is `op`, with as many underscores before it as make it new.
    fn rows_with_kinds(&self) -> PyResult<Rows> {
        let (rows, mut name) = (self.0.rows(), "op".to_owned());
        while rows.schema().fields().iter().any(|field| field.name().eq_ignore_ascii_case(&name)) {
            name.insert(0, '_');
        }
        let own = rows.schema().fields().iter().cloned();
        let schema = Arc::new(Schema::new(Vec::from_iter(
            [Field::new(name, DataType::Utf8View, false).into()].into_iter().chain(own),
        )));
        let mut kinds = self.0.kinds().iter().copied().map(symbol);
        let with_kinds = |batch: &RecordBatch| {
            let kinds: ArrayRef =
                Arc::new(StringViewArray::from_iter_values(kinds.by_ref().take(batch.num_rows())));
            RecordBatch::try_new(Arc::clone(&schema), [&[kinds], batch.columns()].concat())
        };
        let batches = rows.batches().iter().map(with_kinds).collect::<Result<_, _>>();
        Ok(Rows { batches: batches.map_err(|cause| InternalError::new_err(cause.to_string()))?, schema })
    }

    fn epoch(&self) -> Option<u64> {
        self.0.epoch().map(u64::from)
    }

    fn completed_epoch(&self) -> Option<u64> {
        self.0.completed_epoch().map(u64::from)
    }

    fn starts_epoch(&self) -> bool {
        self.0.starts_epoch()
    }
}
