//! Why a flow stops, and whether starting it again can help.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::error::ArrowError;

/// The result of a runtime operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the runtime. It is cloned to everyone who waits on the flow.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The input is bad, or an expression fails on it.
    #[error("{0}")]
    Input(String),
    /// A file operation failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// A user's source or sink failed, and may not the next time.
    #[error("{0}")]
    Unavailable(String),
    /// RocksDB failed.
    #[error("the state store failed: {0}{way_out}", way_out = way_out(.0))]
    Store(#[from] rocksdb::Error),
    /// The store was closed after a failed write and has not opened again.
    #[error("the state store is closed after a failed write; check the room on its disk")]
    StoreClosed,
    /// Stored bytes are not in a format that this build reads.
    #[error("unreadable state: {0}")]
    Corrupt(String),
    /// An Arrow kernel failed.
    #[error("{0}")]
    Arrow(Arc<ArrowError>),
    /// A broken invariant or a caught panic.
    #[error("internal error, which is a bug in Tidegate: {0}")]
    Internal(String),
    /// A test asked for a crash.
    #[error("the engine crashed on request")]
    Crashed,
    /// The flow or the engine was stopped first.
    #[error("the flow was stopped")]
    Stopped,
}

fn way_out(cause: &rocksdb::Error) -> &'static str {
    match cause.kind() {
        rocksdb::ErrorKind::Corruption => "; restore a backup, or remove the state folder to start afresh",
        _ => "",
    }
}

impl Error {
    /// Whether a restart from the last commit may succeed with nothing else changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Store(cause) => cause.kind() != rocksdb::ErrorKind::Corruption,
            Self::Io { .. } | Self::Unavailable(_) | Self::StoreClosed => true,
            _ => false,
        }
    }
}

impl From<ArrowError> for Error {
    fn from(cause: ArrowError) -> Self {
        Self::Arrow(Arc::new(cause))
    }
}

/// Names the action and the path of a failed file operation.
pub trait IoContext<T> {
    /// Turns the failure into "cannot `action` `path`".
    fn during(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for std::result::Result<T, E> {
    fn during(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause: Arc::new(cause.into()) })
    }
}

/// Runs `work` and turns a panic into an error, so that none reaches the host.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}

fn panic_text(payload: &(dyn std::any::Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic with no message")
}

/// Runs a user's code. A panic in it goes on as one that names `culprit`, so that it is neither set aside as a bad row nor taken for ours.
pub fn blame_panic<T>(culprit: &str, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        resume_unwind(Box::new(Error::Input(format!("{culprit} panicked: {}", panic_text(&*panic)))))
    })
}

impl Error {
    /// The error for a caught panic's payload.
    pub fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        payload
            .downcast_ref::<Self>()
            .cloned()
            .unwrap_or_else(|| Self::Internal(panic_text(payload).to_owned()))
    }
}
