//! Threads for requests over HTTP, whose callers block.

use std::io;
use std::sync::{LazyLock, mpsc};

use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(2).thread_name("tidegate-net").enable_all().build()
});

/// Runs `work` to its end. The caller may be on any thread, also one of another runtime.
pub(crate) fn block_on<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
    let runtime = RUNTIME.as_ref().map_err(|cause| io::Error::new(cause.kind(), cause.to_string()))?;
    let (done, on_done) = mpsc::sync_channel(1);
    runtime.spawn(async move { drop(done.send(work.await)) });
    on_done.recv().map_err(|_| io::Error::other("the request panicked"))
}

/// Why a request failed. The errors around the innermost only repeat the request.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
