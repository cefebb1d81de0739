//! What a fork, or the interpreter's end, does to the engine's threads.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::prelude::*;

use crate::errors::{InternalError, UnavailableError};

/// The process that first opened an engine.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Fails in a process that was forked after an engine had started. It has none of the engine's threads, nor those that
/// RocksDB shares among all engines and would wait for.
pub fn claim_process() -> PyResult<()> {
    let own = std::process::id();
    match OWNER.compare_exchange(0, own, SeqCst, SeqCst) {
        Err(owner) if owner != own => Err(UnavailableError::new_err(
            "this process was forked from one that had opened an engine, so it can use none; start it with the method `spawn`, or fork sooner",
        )),
        _ => Ok(()),
    }
}

/// At exit RocksDB joins its threads, which crashes a forked child. A handler that is added later runs sooner, and leaves first.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn let_children_exit() {
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        fn fflush(stream: *mut c_void) -> c_int;
        safe fn _exit(status: c_int) -> !;
    }

    extern "C" fn leave(status: c_int, _: *mut c_void) {
        if OWNER.load(SeqCst) != std::process::id() {
            // SAFETY: a null stream stands for all.
            unsafe { fflush(null_mut()) };
            _exit(status);
        }
    }

    static ADDED: std::sync::Once = std::sync::Once::new();
    // SAFETY: Python never unloads an extension, so the handler is still there at exit.
    ADDED.call_once(|| _ = unsafe { on_exit(leave, null_mut()) });
}

/// A value that needs the engine's threads. It is dropped without the GIL, and a forked child leaves it alone.
pub struct Threaded<T: Send>(Option<T>);

impl<T: Send> Threaded<T> {
    pub fn new(value: T) -> Self {
        #[cfg(target_env = "gnu")]
        let_children_exit();
        Self(Some(value))
    }

    pub fn get(&self) -> PyResult<&T> {
        claim_process()?;
        self.0.as_ref().ok_or_else(|| InternalError::new_err("a value was used after it was dropped"))
    }
}

impl<T: Send> Drop for Threaded<T> {
    fn drop(&mut self) {
        let mut value = self.0.take();
        if claim_process().is_ok() {
            Python::try_attach(|py| py.detach(|| drop(value.take())));
        }
        // Otherwise the threads that it would wait for are gone, or wait for an interpreter that is.
        std::mem::forget(value);
    }
}
