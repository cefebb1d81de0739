//! Files, on a disk or in object storage. A path of the latter starts with `s3://`, and is kept in a [`Path`] as it is written.

mod blob;
mod net;
pub(crate) mod objects;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use tidegate_actors::{IoContext, Result};

pub(crate) use blob::{Blob, Version, read_at};
pub(crate) use net::{block_on, root_cause};

const SCHEME: &str = "s3://";

pub(crate) fn is_remote(path: impl AsRef<Path>) -> bool {
    path.as_ref().as_os_str().as_encoded_bytes().starts_with(SCHEME.as_bytes())
}

/// Where a path leads that starts at `base` if it is relative.
pub(crate) fn join(base: &Path, written: impl AsRef<Path>) -> PathBuf {
    if is_remote(&written) { written.as_ref().to_owned() } else { base.join(written) }
}

/// What is at `path` now, if anything is.
pub(crate) fn version_at(path: &Path) -> io::Result<Option<Version>> {
    let found =
        if is_remote(path) { objects::head(path) } else { path.metadata().map(|own| Version::of(&own)) };
    match found {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// Makes the names in a folder durable.
pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).during("sync", path)
}
