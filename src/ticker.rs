//! A thread that does something from time to time.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use tidegate_actors::{IoContext, Result, catch_panic};

const AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Dropping it waits for the thread.
pub(crate) struct Ticker(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Ticker {
    /// `tick` returns how long to wait until the next.
    pub(crate) fn start(
        name: &'static str,
        mut tick: impl FnMut() -> Result<Duration> + Send + 'static,
    ) -> Result<Self> {
        let (wake, woken) = mpsc::channel();
        let run = move || {
            let mut wait = Duration::ZERO;
            while woken.recv_timeout(wait) != Err(RecvTimeoutError::Disconnected) {
                wait = catch_panic(&mut tick).unwrap_or_else(|error| {
                    tracing::warn!("{name}: {error}");
                    AFTER_FAILURE
                });
            }
        };
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(run);
        Ok(Self(Some((wake, thread.during("start the thread", Path::new(name))?))))
    }

    /// Has it tick now.
    pub(crate) fn wake(&self) {
        self.0.iter().for_each(|(wake, _)| _ = wake.send(()));
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if let Some((wake, thread)) = self.0.take() {
            drop(wake);
            _ = thread.join();
        }
    }
}
