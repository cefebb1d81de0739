//! How Python calls the engine, and the engine Python, with no deadlock between them.

use std::cell::Cell;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{InternalError, InvalidError, guarded, raised};

/// How long a wait goes on between two looks for Ctrl-C.
const SLICE: Duration = Duration::from_millis(50);

thread_local! {
    static IS_CALLED_BACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs Python code for the engine, unless the interpreter is ending.
pub fn call_back<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_CALLED_BACK.set(self.0);
        }
    }

    let _restore = Restore(IS_CALLED_BACK.replace(true));
    Python::try_attach(work)
}

/// Runs short work without the GIL.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> PyResult<T> + Send) -> PyResult<T> {
    if IS_CALLED_BACK.get() {
        return Err(InvalidError::new_err(
            "a function or a log handler cannot call an engine, which may be waiting for it; hand that work to another thread",
        ));
    }
    py.detach(|| guarded(work))
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Waits for `work` without the GIL. If a signal's handler raises, as Ctrl-C's does, `work` is dropped.
pub fn wait<T: Send>(py: Python<'_>, work: impl Future<Output = tidegate::Result<T>> + Send) -> PyResult<T> {
    let (mut work, waker) = (pin!(work), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        let slice = || {
            let mut poll = || work.as_mut().poll(&mut Context::from_waker(&waker));
            Ok(match poll() {
                Poll::Pending => {
                    thread::park_timeout(SLICE);
                    poll()
                }
                ready => ready,
            })
        };
        match detached(py, slice)? {
            Poll::Ready(outcome) => return outcome.map_err(raised),
            Poll::Pending => py.check_signals()?,
        }
    }
}

/// As [`wait`], for work that blocks its thread. After Ctrl-C it goes on in the background.
pub fn wait_on_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    detached(py, || Ok(thread::Builder::new().spawn(move || drop(sender.send(guarded(work))))?))?;
    let receiver = Mutex::new(receiver);
    loop {
        match py.detach(|| receiver.lock().recv_timeout(SLICE)) {
            Ok(outcome) => return outcome,
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(cause) => return Err(InternalError::new_err(cause.to_string())),
        }
    }
}
