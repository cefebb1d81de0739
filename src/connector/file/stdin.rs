//! Standard input, as a file that grows. A thread copies it to a temporary one, so that several scans can each read all of it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use tidegate_actors::{IoContext, Result};

use super::listing::Listed;
use crate::storage::Version;

pub(super) const NAME: &str = "standard input";
/// How often a reader looks for more.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct Spool {
    file: File,
    /// No other process's is the same, so no run takes its input for an earlier one's.
    name: String,
    copied: OnceLock<Result<()>>,
}

static SPOOL: LazyLock<Result<Arc<Spool>>> = LazyLock::new(|| {
    let folder = std::env::temp_dir();
    let file = tempfile::tempfile().during("create a temporary file in", &folder)?;
    let name = format!("{NAME} {:016x}", fastrand::u64(..));
    let spool = Arc::new(Spool { file, name, copied: OnceLock::new() });
    let own = Arc::clone(&spool);
    let copy = move || {
        let copied =
            io::copy(&mut io::stdin().lock(), &mut &own.file).during("copy standard input to", &folder);
        own.copied.get_or_init(|| copied.map(drop));
    };
    let thread = std::thread::Builder::new().name("tidegate-stdin".to_owned()).spawn(copy);
    thread.during("start a thread for", Path::new(NAME)).map(|_| spool)
});

impl Spool {
    pub(super) fn get() -> Result<Arc<Self>> {
        SPOOL.clone()
    }

    pub(super) fn has_ended(&self) -> Result<bool> {
        self.copied.get().cloned().transpose().map(|end| end.is_some())
    }

    /// Waits until it has ended, or has `bytes`.
    pub(super) fn wait_for(&self, bytes: u64) -> Result<()> {
        while !self.has_ended()? && self.listed()?.version.bytes < bytes {
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    pub(super) fn listed(&self) -> Result<Listed> {
        let path = PathBuf::from(format!("/dev/fd/{}", self.file.as_raw_fd()));
        Ok(Listed {
            name: self.name.clone(),
            version: Version::of(&self.file.metadata().during("read", Path::new(NAME))?),
            path,
        })
    }
}
